//! Starts agents, on this machine, over SSH, in a Slurm job or in a pod. All go through the same shell steps.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use fabrun_host::openssh::{ConnectError, Login, OpenSsh};
use fabrun_protocol::allocation::POD_ROOT;
use fabrun_spec::ServerConfig;
use tokio::process::Command;
use tokio::sync::Semaphore;

use crate::agent_binary::AgentBinary;
use crate::bootstrap::{AgentProcess, BINARY_SETTING};
use crate::kubernetes::{self, Clients, Cluster};
use crate::{LoginNode, Route};

const DEFAULT_AGENT_DIR: &str = "~/.fabrun/agent";
const LOGINS_AT_ONCE: usize = 64;
/// sshd starts to drop logins when ten are in progress.
const LOGINS_AT_ONCE_PER_JUMP_HOST: usize = 8;

/// The binary for a host, by what `uname -m` prints there.
pub fn agent_path(config: &ServerConfig, arch: &str) -> Result<PathBuf, ConnectError> {
    config.agent_binaries.get(arch).map_or_else(|| own_binary_for(arch), |path| Ok(path.into()))
}

fn own_binary_for(arch: &str) -> Result<PathBuf, ConnectError> {
    if cfg!(target_os = "linux") && arch == std::env::consts::ARCH {
        return Ok(AgentBinary::own_path());
    }
    // A release archive carries an agent for each kind of Linux host.
    let is_word = arch.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let carried = AgentBinary::beside_own(&format!("fabrun-agent-linux-{arch}"));
    if let Some(path) = carried.filter(|path| is_word && path.is_file()) {
        return Ok(path);
    }
    let own = format!("{} {}", std::env::consts::OS, std::env::consts::ARCH);
    Err(ConnectError::lasting(format!(
        "it is linux {arch}, and this fabrun binary is for {own}; {BINARY_SETTING}"
    )))
}

/// What this process has loaded. A binary from `agent_binaries` must do with what its host has.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn libraries_of(binary: &Path) -> Vec<PathBuf> {
    #[cfg(target_os = "linux")]
    if binary == AgentBinary::own_path() {
        return fabrun_host::own_binary::OwnBinary::find().map(|found| found.libraries).unwrap_or_default();
    }
    Vec::new()
}

async fn open_local_shell() -> Result<(AgentProcess, String, String), ConnectError> {
    let mut shell = Command::new("/bin/sh");
    // Out of reach of a Ctrl-C that is meant for a server in the foreground.
    shell.process_group(0);
    AgentProcess::open_shell(shell).await
}

#[derive(Default)]
struct Settings {
    config: Arc<ServerConfig>,
    ssh_agent: Option<OsString>,
    /// By jump host.
    login_slots: HashMap<Option<String>, Arc<Semaphore>>,
}

#[derive(Default)]
pub struct Dialer {
    local_agent_dir: PathBuf,
    known_hosts: PathBuf,
    settings: Mutex<Settings>,
    binaries: tokio::sync::Mutex<HashMap<PathBuf, Arc<AgentBinary>>>,
    small_agent: tokio::sync::OnceCell<Option<AgentBinary>>,
    clients: Clients,
}

impl Dialer {
    pub fn new(local_agent_dir: PathBuf, known_hosts: PathBuf) -> Self {
        Self { local_agent_dir, known_hosts, ..Self::default() }
    }

    fn settings(&self) -> std::sync::MutexGuard<'_, Settings> {
        self.settings.lock().expect("no holder of this lock panics")
    }

    pub fn use_config(&self, config: Arc<ServerConfig>) {
        self.settings().config = config;
    }

    pub fn config(&self) -> Arc<ServerConfig> {
        self.settings().config.clone()
    }

    pub fn use_ssh_agent(&self, socket: OsString) {
        self.settings().ssh_agent = Some(socket);
    }

    /// Starts `fabrun agent ROLE <its folder> ARGUMENTS...` at the end of `route`.
    pub async fn dial(
        &self,
        route: &Route,
        role: &str,
        arguments: &[String],
    ) -> Result<AgentProcess, ConnectError> {
        let config = self.config();
        let remote_root = || config.agent_dir.clone().unwrap_or_else(|| DEFAULT_AGENT_DIR.into());
        let local_root = || self.local_agent_dir.to_string_lossy().into_owned();
        let ((mut process, system, arch), root) = match route {
            Route::Local => (open_local_shell().await?, local_root()),
            Route::Slurm { from: LoginNode { login: None, shared_dir }, .. } => {
                (open_local_shell().await?, shared_dir.clone().unwrap_or_else(local_root))
            }
            Route::Slurm { from: LoginNode { login: Some(login), shared_dir }, .. } => {
                (self.log_in(login).await?, shared_dir.clone().unwrap_or_else(remote_root))
            }
            Route::Pod { cluster, name, container } => {
                let shell = kubernetes::open_shell(self.kubernetes(cluster).await?, name, container).await?;
                (AgentProcess::in_pod(shell).await?, POD_ROOT.into())
            }
            Route::Ssh(login) => (self.log_in(login).await?, remote_root()),
            Route::Rented(login) => {
                // A new instance refuses its key until its boot script has run.
                let mut shell =
                    self.log_in(login).await.map_err(|failure| ConnectError::transient(failure.message))?;
                shell.0.check_boot().await?;
                (shell, remote_root())
            }
        };
        if system != "Linux" {
            return Err(ConnectError::lasting(format!("it runs {system}, and jobs run only on Linux")));
        }
        let path = if *route == Route::Local { own_binary_for(&arch) } else { agent_path(&config, &arch) }?;
        let binary = self.binary(path.clone()).await.map_err(|error| {
            let path = path.display();
            ConnectError::lasting(format!("cannot read the agent binary {path}: {error}; {BINARY_SETTING}"))
        })?;
        let small_agent = match route {
            Route::Pod { .. } | Route::Ssh(_) | Route::Rented(_) if path == AgentBinary::own_path() => {
                self.small_agent.get_or_init(AgentBinary::small_agent).await.as_ref()
            }
            _ => None,
        };
        process.install(small_agent.unwrap_or(&binary), &root).await?;
        if let Route::Slurm { .. } | Route::Pod { .. } = route {
            let mut libraries = Vec::new();
            for library in libraries_of(&path) {
                let unreadable =
                    |error| ConnectError::lasting(format!("cannot read {}: {error}", library.display()));
                let name = library.file_name().unwrap_or_default().to_string_lossy().into_owned();
                libraries.push((name, self.binary(library.clone()).await.map_err(unreadable)?));
            }
            process.install_starter(&libraries, &root).await?;
        }
        let launcher = if let Route::Slurm { srun, .. } = route { &srun[..] } else { &[] };
        process.become_agent(launcher, role, arguments).await?;
        process.exit.spare_descriptors();
        Ok(process)
    }

    pub async fn kubernetes(&self, cluster: &Cluster) -> Result<kube::Client, ConnectError> {
        self.clients.of(cluster).await
    }

    async fn log_in(&self, login: &Login) -> Result<(AgentProcess, String, String), ConnectError> {
        let jump_host = login.jump.as_ref().map(|jump| jump.hostname.clone());
        let limit = if jump_host.is_some() { LOGINS_AT_ONCE_PER_JUMP_HOST } else { LOGINS_AT_ONCE };
        let new_slots = || Arc::new(Semaphore::new(limit));
        let slots = self.settings().login_slots.entry(jump_host).or_insert_with(new_slots).clone();
        let agent_socket = self.settings().ssh_agent.clone();
        let ssh = OpenSsh { known_hosts: self.known_hosts.clone(), agent_socket };
        let _slot = slots.acquire().await;
        let mut command =
            ssh.command(login, "sh").await.map_err(|error| ConnectError::lasting(format!("{error:#}")))?;
        command.process_group(0);
        AgentProcess::open_shell(command).await.map_err(|failure| match &login.jump {
            Some(jump) => {
                ConnectError { message: format!("through {}: {}", jump.hostname, failure.message), ..failure }
            }
            None => failure,
        })
    }

    async fn binary(&self, path: PathBuf) -> std::io::Result<Arc<AgentBinary>> {
        let mut binaries = self.binaries.lock().await;
        let modified = path.metadata()?.modified()?;
        if let Some(binary) = binaries.get(&path).filter(|binary| binary.modified == modified) {
            return Ok(binary.clone());
        }
        let to_open = path.clone();
        let binary = Arc::new(tokio::task::spawn_blocking(move || AgentBinary::open(&to_open)).await??);
        binaries.insert(path, binary.clone());
        Ok(binary)
    }
}
