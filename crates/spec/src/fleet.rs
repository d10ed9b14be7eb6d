//! `type: fleet`.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::file_system::FileSystem;
use crate::grammar::{Env, IdleDuration, Limit, NoLongForm, Range, Shorthand, shorthand};
use crate::problem::Problem;
use crate::profile::{Backend, BackendOptions, Retry, SpotPolicy, Tags, check_price_and_tags};
use crate::resources::Resources;

/// Hosts that tasks run on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fleet {
    /// The fleet's name. If unset, the fleet is remembered by the path of its file.
    pub name: Option<String>,
    /// `cluster` says that the hosts reach each other, which multi-node tasks need.
    pub placement: Option<Placement>,
    /// Into how many parts each host is split between jobs.
    pub blocks: Blocks,
    /// Existing hosts, reached by SSH.
    pub ssh_config: Option<SshConfig>,
    /// Environment variables for every job on these hosts.
    pub env: Env,
    /// How jobs run. By default, in Docker if the task has an image or the host has Docker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// How many cloud instances to keep.
    pub nodes: Option<FleetNodes>,
    /// What each cloud instance needs.
    pub resources: Option<Resources>,
    /// How long a cloud instance above the minimum may stay idle.
    pub idle_duration: Option<IdleDuration>,
    /// The clouds allowed.
    pub backends: Option<Vec<Backend>>,
    /// The cloud regions allowed.
    pub regions: Option<Vec<String>>,
    /// The cloud zones allowed.
    pub availability_zones: Option<Vec<String>>,
    /// The cloud machine types allowed.
    pub instance_types: Option<Vec<String>>,
    /// A cloud reservation to use.
    pub reservation: Option<String>,
    /// Whether spot instances may or must be used.
    pub spot_policy: Option<SpotPolicy>,
    /// The highest price for one instance, in US dollars an hour.
    pub max_price: Option<f64>,
    /// For how long to wait for capacity.
    pub retry: Option<Retry>,
    /// Labels for cloud resources.
    pub tags: Option<Tags>,
    /// Options that one backend alone has.
    pub backend_options: Option<Vec<BackendOptions>>,
    /// File systems to mount on every new cloud node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mounts: Option<Vec<FileSystem>>,
    /// Commands to run on every new cloud node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup: Option<Vec<String>>,
    /// The lifetime after which a cloud fleet ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Limit>,
    /// Whether a cloud cluster's new nodes are checked before they take runs. By default they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    Any,
    Cluster,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    Docker,
    Process,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Blocks {
    Auto,
    #[serde(untagged)]
    Count(u32),
}

impl Default for Blocks {
    fn default() -> Self {
        Self::Count(1)
    }
}

impl Shorthand for Blocks {
    const EXPECTED: &'static str = "a number from 1, or `auto`";
    type Long = NoLongForm;

    fn from_text(text: &str) -> Result<Self, Problem> {
        match text.parse() {
            Ok(count @ 1..) => Ok(Self::Count(count)),
            _ if text == "auto" => Ok(Self::Auto),
            _ => Err(Self::not_understood(text, "a number of blocks")),
        }
    }

    fn from_long(long: NoLongForm) -> Result<Self, Problem> {
        match long {}
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct FleetNodes {
    pub min: u32,
    /// How many to create at first, when that is more than `min`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<u32>,
    pub max: Option<u32>,
}

impl FleetNodes {
    pub fn at_first(self) -> u32 {
        self.target.unwrap_or(self.min)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FleetNodesFields {
    min: Option<u32>,
    target: Option<u32>,
    max: Option<u32>,
}

impl Shorthand for FleetNodes {
    const EXPECTED: &'static str = "a count, a range such as `0..4`, or a map of `min`, `target` and `max`";
    type Long = FleetNodesFields;

    fn from_text(text: &str) -> Result<Self, Problem> {
        let Range { min, max } = Range::from_text(text)?;
        Self::from_long(FleetNodesFields { min, target: None, max })
    }

    fn from_long(FleetNodesFields { min, target, max }: FleetNodesFields) -> Result<Self, Problem> {
        let min = min.unwrap_or(0);
        let target = target.unwrap_or(min);
        if target < min || max.is_some_and(|max| max < target) {
            let fix = "keep `min` <= `target` <= `max`";
            return Err(Problem::new("these node counts are out of order", fix));
        }
        Ok(Self { min, target: (target != min).then_some(target), max })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SshConfig {
    /// The user to log in as. If unset, your SSH configuration decides.
    pub user: Option<String>,
    /// The SSH port. If unset, your SSH configuration decides.
    pub port: Option<u16>,
    /// The private key. If unset, your SSH configuration and agent decide.
    pub identity_file: Option<String>,
    /// A private key written into the file.
    pub ssh_key: Option<SshKey>,
    /// A host to connect through.
    pub proxy_jump: Option<ProxyJump>,
    /// The network, such as `10.0.0.0/16`, on which the hosts reach each other.
    pub network: Option<String>,
    /// Names, addresses or aliases from your SSH configuration.
    pub hosts: Vec<SshHost>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SshKey {
    pub public: String,
    pub private: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProxyJump {
    pub hostname: String,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub identity_file: Option<String>,
    pub ssh_key: Option<SshKey>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SshHostFields {
    pub hostname: String,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub identity_file: Option<String>,
    pub ssh_key: Option<SshKey>,
    pub proxy_jump: Option<ProxyJump>,
    /// The address at which the other hosts reach this one.
    pub internal_ip: Option<IpAddr>,
    pub blocks: Option<Blocks>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum SshHost {
    Name(String),
    Fields(Box<SshHostFields>),
}

impl SshHost {
    pub fn fields(&self) -> SshHostFields {
        match self {
            Self::Name(hostname) => SshHostFields { hostname: hostname.clone(), ..SshHostFields::default() },
            Self::Fields(fields) => (**fields).clone(),
        }
    }
}

impl Shorthand for SshHost {
    const EXPECTED: &'static str = "a name or an address, or a map with `hostname`";
    type Long = SshHostFields;

    fn from_text(text: &str) -> Result<Self, Problem> {
        Ok(Self::Name(text.to_owned()))
    }

    fn from_long(fields: SshHostFields) -> Result<Self, Problem> {
        Ok(Self::Fields(Box::new(fields)))
    }
}

shorthand!(Blocks => "Blocks", FleetNodes => "FleetNodes", SshHost => "SshHost");

impl SshConfig {
    pub fn network(&self) -> Option<IpNet> {
        self.network.as_deref()?.parse::<IpNet>().ok().map(|network| network.trunc())
    }

    /// Every place that may name a key: its path in the file, its `identity_file` and its `ssh_key`.
    pub fn keys(&mut self) -> Vec<(String, &mut Option<String>, &mut Option<SshKey>)> {
        let mut levels =
            vec![("ssh_config".to_owned(), &mut self.identity_file, &mut self.ssh_key, &mut self.proxy_jump)];
        for (index, host) in self.hosts.iter_mut().enumerate() {
            if let SshHost::Fields(host) = host {
                let SshHostFields { identity_file, ssh_key, proxy_jump, .. } = &mut **host;
                levels.push((format!("ssh_config.hosts.{index}"), identity_file, ssh_key, proxy_jump));
            }
        }
        let mut keys = Vec::new();
        for (path, file, key, jump) in levels {
            let of_jump = format!("{path}.proxy_jump");
            keys.push((path, file, key));
            keys.extend(jump.as_mut().map(|jump| (of_jump, &mut jump.identity_file, &mut jump.ssh_key)));
        }
        keys
    }

    fn check(&self) -> Result<(), Problem> {
        if self.hosts.is_empty() {
            return Err(Problem::new("`hosts` is empty", "list at least one host").at("ssh_config.hosts"));
        }
        if self.network.is_some() && self.network().is_none() {
            let fix = "write an address and a prefix, as in `10.0.0.0/16`";
            return Err(Problem::new("this is not a network", fix).at("ssh_config.network"));
        }
        check_login("ssh_config", None, self.user.as_deref(), self.port, self.proxy_jump.as_ref())?;
        let mut seen = std::collections::HashSet::new();
        for (index, host) in self.hosts.iter().map(SshHost::fields).enumerate() {
            let key = format!("ssh_config.hosts.{index}");
            let jump = host.proxy_jump.as_ref();
            check_login(&key, Some(&host.hostname), host.user.as_deref(), host.port, jump)?;
            let jump = jump.or(self.proxy_jump.as_ref()).map(|jump| jump.hostname.clone());
            if !seen.insert((host.hostname.to_lowercase(), host.port.or(self.port), jump)) {
                return Err(Problem::new(format!("{} is listed twice", host.hostname), "remove one").at(key));
            }
        }
        Ok(())
    }
}

/// OpenSSH pastes host and user names into the user's own `ProxyCommand`, so they must be plain words.
pub(crate) fn check_login(
    key: &str,
    hostname: Option<&str>,
    user: Option<&str>,
    port: Option<u16>,
    jump: Option<&ProxyJump>,
) -> Result<(), Problem> {
    let is_word = |text: &str, others: &str| {
        !text.is_empty()
            && !text.starts_with('-')
            && text.chars().all(|c| c.is_alphanumeric() || others.contains(c))
    };
    let fail = |field: &str, message: &str, fix| Err(Problem::new(message, fix).at(format!("{key}.{field}")));
    if let Some(name) = hostname.filter(|name| !is_word(name, "._-+") && name.parse::<IpAddr>().is_err()) {
        let fix = "write a name or an address alone; `user` and `port` are keys of their own";
        return fail("hostname", &format!("`{name}` is not a host name"), fix);
    }
    if let Some(user) = user.filter(|user| !is_word(user, "._-@+")) {
        let fix = "use letters, digits and `._-@+`, or set `User` in your SSH configuration";
        return fail("user", &format!("`{user}` is not a user name"), fix);
    }
    if port == Some(0) {
        return fail("port", "0 is not a port", "write 1 to 65535");
    }
    let Some(jump) = jump else { return Ok(()) };
    check_login(&format!("{key}.proxy_jump"), Some(&jump.hostname), jump.user.as_deref(), jump.port, None)
}

impl Fleet {
    pub fn is_cluster(&self) -> bool {
        self.placement == Some(Placement::Cluster)
    }

    /// The fleet as dstack shows it, with every default filled in.
    pub fn with_defaults(&self) -> Self {
        Self { resources: self.resources.as_ref().map(Resources::with_defaults), ..self.clone() }
    }

    /// The rules between fields, which no single field's grammar can check.
    pub fn check(&self) -> Result<(), Problem> {
        check_price_and_tags(self.max_price, self.tags.as_ref())?;
        FileSystem::check_all(self.mounts.as_deref().unwrap_or_default())?;
        match (&self.ssh_config, self.nodes) {
            (Some(ssh_config), None) => ssh_config.check(),
            (None, Some(_)) => Ok(()),
            (Some(_), Some(_)) => {
                Err(Problem::new("`nodes` cannot be used with `ssh_config`", "remove `nodes`").at("nodes"))
            }
            (None, None) => {
                Err(Problem::new("the fleet has no hosts", "add `ssh_config`, or `nodes` for a cloud")
                    .at("type"))
            }
        }
    }
}
