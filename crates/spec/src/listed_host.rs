//! The hosts that a fleet's `ssh_config` lists.

use std::collections::HashMap;
use std::net::IpAddr;

use crate::{SshConfig, SshHostFields};

/// A host with the fleet's settings filled in where it has none of its own.
#[derive(Clone, PartialEq)]
pub struct ListedHost(pub SshHostFields);

pub fn hosts(config: &SshConfig) -> Vec<ListedHost> {
    let fill = |mut host: SshHostFields| {
        host.user = host.user.or(config.user.clone());
        host.port = host.port.or(config.port);
        host.proxy_jump = host.proxy_jump.or(config.proxy_jump.clone());
        if host.identity_file.is_none() && host.ssh_key.is_none() {
            (host.identity_file, host.ssh_key) = (config.identity_file.clone(), config.ssh_key.clone());
        }
        ListedHost(host)
    };
    config.hosts.iter().map(|host| fill(host.fields())).collect()
}

/// What each is called: its `hostname`, with its port where another host has that name too.
pub fn names(hosts: &[ListedHost]) -> Vec<String> {
    let mut counts = HashMap::<_, u32>::new();
    hosts.iter().for_each(|host| *counts.entry(host.hostname()).or_default() += 1);
    let name = |host: &ListedHost| match host.0.port.filter(|_| counts[host.hostname()] > 1) {
        Some(port) => format!("{}:{port}", host.hostname()),
        None => host.hostname().to_owned(),
    };
    hosts.iter().map(name).collect()
}

impl ListedHost {
    pub fn hostname(&self) -> &str {
        &self.0.hostname
    }

    pub fn internal_ip(&self) -> Option<IpAddr> {
        self.0.internal_ip
    }

    /// The same for two entries that lead to one machine, as far as a file can show that.
    pub fn machine(&self) -> String {
        let through =
            self.0.proxy_jump.as_ref().map(|jump| format!(" via {}", jump.hostname)).unwrap_or_default();
        format!("{}:{}{through}", self.0.hostname.to_lowercase(), self.0.port.unwrap_or(22))
    }

    /// The same for two entries that lead to one account, and so to the same jobs.
    pub fn account(&self) -> String {
        format!("{}@{}", self.0.user.as_deref().unwrap_or(""), self.machine())
    }
}
