//! The system's `ssh`, so that the user's own configuration, keys and agent all apply.

mod failure;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
pub use fabrun_protocol::route::{ConnectError, Login};
pub use failure::explain;
use tokio::process::Command;

pub struct OpenSsh {
    /// Where keys of hosts that the user's own files do not know are recorded.
    pub known_hosts: PathBuf,
    pub agent_socket: Option<OsString>,
}

const OPTIONS: [&str; 10] = [
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
    // A connection that the user has open, perhaps with a second factor, is used; none is left behind.
    "ControlMaster=no",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "LogLevel=ERROR",
];

const CONFINING_OPTIONS: [&str; 5] = [
    "IdentityAgent=none",
    "PreferredAuthentications=publickey",
    "ControlPath=none",
    "StrictHostKeyChecking=accept-new",
    "UpdateHostKeys=no",
];

impl OpenSsh {
    /// A command that runs `program`, a single plain word, on the host.
    pub async fn command(&self, login: &Login, program: &str) -> Result<Command> {
        let mut command = Command::new("ssh");
        command.args(self.options(login).await?);
        if let Some(jump) = &login.jump {
            // ProxyJump cannot take a key or options for the jump host.
            let options = self.options(jump).await?;
            let words = options.iter().map(|word| word.replace('%', "%%"));
            let words: Vec<_> =
                words.chain(["-W", "[%h]:%p", "--", &jump.hostname].map(String::from)).collect();
            let proxy = shlex::try_join(words.iter().map(String::as_str))?;
            command.args(["-o", &format!("ProxyCommand=ssh {proxy}")]);
        }
        command.args(["--", &login.hostname, program]).env("SSH_ASKPASS_REQUIRE", "never");
        if let Some(socket) = &self.agent_socket {
            command.env("SSH_AUTH_SOCK", socket);
        }
        Ok(command)
    }

    async fn options(&self, login: &Login) -> Result<Vec<String>> {
        let mut options = Vec::from(OPTIONS.map(String::from));
        options.extend(login.port.map(|port| format!("Port={port}")));
        options.extend(login.user.as_ref().map(|user| format!("User={user}")));
        options.extend(login.host_key_alias.as_ref().map(|alias| format!("HostKeyAlias={alias}")));
        if let Some(key) = &login.identity_file {
            options.extend([format!("IdentityFile={}", quoted(key)), "IdentitiesOnly=yes".into()]);
        }
        let flags =
            |options: &[String]| options.iter().flat_map(|option| ["-o".into(), option.clone()]).collect();
        let mut arguments: Vec<String> = flags(&options);
        if login.is_confined {
            let key = login.identity_file.as_ref().context("this host has no key of its own")?;
            // A file of its own, so that it cannot record a false key for another fleet's host.
            let known_hosts = format!("UserKnownHostsFile={}", quoted(&key.with_file_name("known_hosts")));
            arguments.extend(["-F".into(), "/dev/null".into(), "-o".into(), known_hosts]);
            arguments.extend(flags(&CONFINING_OPTIONS.map(String::from)));
            return Ok(arguments);
        }
        let configured = match login.host_key_alias {
            // Nobody can have known the key of a new instance, however strictly the user checks.
            Some(_) => String::new(),
            None => effective_configuration(&arguments, &login.hostname).await?,
        };
        arguments.extend(flags(&self.host_key_options(&configured)));
        arguments.extend(flags(faster_ciphers(&configured).as_slice()));
        Ok(arguments)
    }

    /// Host keys are always checked. A new host's key is recorded, unless the user has asked for
    /// strict checking, and never in the user's own files.
    fn host_key_options(&self, configured: &str) -> Vec<String> {
        if matches!(setting(configured, "stricthostkeychecking"), Some("true" | "yes")) {
            return vec!["UpdateHostKeys=no".into()];
        }
        let users_files = split_paths(setting(configured, "userknownhostsfile").unwrap_or(""));
        let files: Vec<_> =
            [self.known_hosts.clone()].iter().chain(&users_files).map(|path| quoted(path)).collect();
        let files = format!("UserKnownHostsFile={}", files.join(" "));
        vec!["StrictHostKeyChecking=accept-new".into(), "UpdateHostKeys=no".into(), files]
    }
}

fn setting<'a>(configured: &'a str, name: &str) -> Option<&'a str> {
    configured.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
}

/// OpenSSH prefers ChaCha20, which is slower than AES on a processor that has instructions for that. This only
/// reorders what the user allows.
fn faster_ciphers(configured: &str) -> Option<String> {
    let mut ciphers = Vec::from_iter(setting(configured, "ciphers")?.split(','));
    ciphers.first().filter(|first| first.starts_with("chacha20"))?;
    ciphers.sort_by_key(|cipher| !cipher.contains("-gcm"));
    Some(format!("Ciphers={}", ciphers.join(",")))
}

async fn effective_configuration(arguments: &[String], hostname: &str) -> Result<String> {
    let mut command = Command::new("ssh");
    command.arg("-G").args(arguments).args(["--", hostname]).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.context("cannot run `ssh`; install the OpenSSH client")?;
    if !output.status.success() {
        bail!("ssh refuses its configuration: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// `ssh -G` joins paths with spaces and does not quote them, so a new one starts only at `/` or `~`.
fn split_paths(list: &str) -> Vec<PathBuf> {
    let mut paths: Vec<String> = Vec::new();
    for word in list.split(' ').filter(|word| !matches!(*word, "" | "none")) {
        match paths.last_mut() {
            Some(path) if !word.starts_with(['/', '~']) => path.extend([" ", word]),
            _ => paths.push(word.to_owned()),
        }
    }
    paths.into_iter().map(PathBuf::from).collect()
}

/// A path as one word of ssh_config, in which `%` starts a token.
fn quoted(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_keys_are_checked_whatever_the_users_setting() {
        let ssh = OpenSsh { known_hosts: "/a 100%/hosts".into(), agent_socket: None };
        let options =
            ssh.host_key_options("stricthostkeychecking false\nuserknownhostsfile /home/a b/one ~/two\n");
        assert_eq!(options[0], "StrictHostKeyChecking=accept-new");
        assert_eq!(options[2], r#"UserKnownHostsFile="/a 100%%/hosts" "/home/a b/one" "~/two""#);
        assert_eq!(ssh.host_key_options("stricthostkeychecking true\n"), ["UpdateHostKeys=no"]);
    }

    #[test]
    fn aes_comes_first_only_where_the_user_allows_it_and_chacha20_leads() {
        let ordered = |ciphers: &str| faster_ciphers(&format!("user ada\nciphers {ciphers}\n"));
        assert_eq!(
            ordered("chacha20,aes128-ctr,aes128-gcm").unwrap(),
            "Ciphers=aes128-gcm,chacha20,aes128-ctr"
        );
        assert_eq!(ordered("chacha20").unwrap(), "Ciphers=chacha20");
        assert_eq!(ordered("aes256-ctr,aes128-gcm"), None);
    }
}
