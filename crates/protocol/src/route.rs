//! The ways to a shell in which an agent can be started.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Routes to a scheduler's nodes are stored in the database.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Local,
    Ssh(Login),
    /// A cloud instance, which gets an agent only once its boot script has finished.
    Rented(Login),
    /// A Slurm login node, or with the words of an `srun`, a node of one of its jobs.
    Slurm {
        from: LoginNode,
        srun: Vec<String>,
    },
    Pod {
        cluster: Arc<Cluster>,
        name: String,
        container: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LoginNode {
    /// `None` is the server's own machine.
    pub login: Option<Login>,
    /// In place of the agent's usual folder.
    pub shared_dir: Option<String>,
}

impl Route {
    pub fn login(&self) -> Option<&Login> {
        match self {
            Self::Local | Self::Pod { .. } => None,
            Self::Ssh(login) | Self::Rented(login) => Some(login),
            Self::Slurm { from, .. } => from.login.as_ref(),
        }
    }

    pub fn describe(&self) -> &str {
        match self {
            Self::Pod { name, .. } => name,
            other => other.login().map_or("the local agent", |login| &login.hostname),
        }
    }
}

/// Whatever is `None` is left to the user's SSH configuration.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Login {
    pub hostname: String,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub identity_file: Option<PathBuf>,
    pub jump: Option<Box<Login>>,
    /// The name under which its key is known, for a host whose address others have had before.
    pub host_key_alias: Option<String>,
    /// Set for a login on somebody else's behalf. It uses `identity_file` and nothing of this account's.
    #[serde(default)]
    pub is_confined: bool,
}

/// A run keeps its own, so that it is found again after the user has turned to another context.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cluster {
    /// Merged as `kubectl` does. With neither these nor `data`, the server is itself in a pod.
    pub files: Vec<PathBuf>,
    pub data: Option<String>,
    pub context: String,
    pub namespace: String,
}

/// `data` holds credentials.
impl std::fmt::Debug for Cluster {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}/{}", self.context, self.namespace)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConnectError {
    pub message: String,
    /// Whether trying again may work with nothing changed. Repeating a refused login gets addresses banned.
    pub transient: bool,
}

impl ConnectError {
    pub fn transient(message: impl Into<String>) -> Self {
        Self { message: message.into(), transient: true }
    }

    pub fn lasting(message: impl Into<String>) -> Self {
        Self { message: message.into(), transient: false }
    }
}

impl std::fmt::Display for ConnectError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for ConnectError {}
