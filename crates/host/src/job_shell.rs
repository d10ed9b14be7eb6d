//! A client for the SSH server that every job has. It serves `fabrun ssh`, `cp`, forwarded ports, and
//! the `ssh` command between a run's nodes.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use russh::client::{self, Msg};
use russh::keys::ssh_key::LineEnding;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::keys::{PrivateKey, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate};
use russh::{ChannelMsg, ChannelStream, ChannelWriteHalf};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::signal::unix::{SignalKind, signal};

/// The name on a job's PATH of the fabrun binary that runs the job.
pub const HELPER: &str = "fabrun-helper";
/// The job's one account; the name that a client sends is not used.
const USER: &str = "job";
const WRITE_ROOM_BYTES: usize = 8 * 1024 * 1024;
const COPY_BYTES: usize = 64 * 1024;
/// Large, so that the job's output seldom waits for a grant that is queued behind its input.
const WINDOW_BYTES: u32 = 64 * 1024 * 1024;

pub fn new_key_seed() -> String {
    let mut seed = [0; 32];
    aws_lc_rs::rand::fill(&mut seed).expect("the system has a random number source");
    hex::encode(seed)
}

/// A run's key, which is both every node's host key and the one key that they accept.
pub fn key_from_seed(seed: &str) -> Result<PrivateKey> {
    let mut bytes = [0; 32];
    hex::decode_to_slice(seed, &mut bytes).context("the run's key is damaged")?;
    Ok(Ed25519Keypair::from_seed(&bytes).into())
}

/// The same key as OpenSSH's two files hold it.
pub struct KeyText {
    pub private: String,
    pub public: String,
}

pub fn openssh_key(seed: &str) -> Result<KeyText> {
    let key = key_from_seed(seed)?;
    Ok(KeyText {
        private: key.to_openssh(LineEnding::LF)?.to_string(),
        public: key.public_key().to_openssh()?,
    })
}

struct HostKeyCheck(Option<PublicKey>);

impl client::Handler for HostKeyCheck {
    type Error = russh::Error;

    async fn check_server_key(&mut self, offered: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        Ok(self.0.as_ref().is_none_or(|expected| {
            matches!(offered, PublicKeyOrCertificate::PublicKey { key, .. } if key.key_data() == expected.key_data())
        }))
    }
}

pub struct JobShell(client::Handle<HostKeyCheck>);

impl JobShell {
    /// `key` is `None` on a stream that reaches the job's own Unix socket, which needs no proof either way.
    pub async fn connect(
        mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        key: Option<PrivateKey>,
    ) -> Result<Self> {
        let check = HostKeyCheck(key.as_ref().map(|key| key.public_key().clone()));
        // russh does not read while it writes, so two ends that both write would wait for each other.
        // With room here for more than the job's window allows, this end never waits to write.
        let (near, mut far) = tokio::io::duplex(WRITE_ROOM_BYTES);
        tokio::spawn(async move {
            copy_bidirectional_with_sizes(&mut far, &mut stream, COPY_BYTES, COPY_BYTES).await
        });
        let config = Arc::new(client::Config { window_size: WINDOW_BYTES, ..client::Config::default() });
        let mut handle = client::connect_stream(config, near, check).await?;
        let result = match key {
            Some(key) => {
                handle.authenticate_publickey(USER, PrivateKeyWithHashAlg::new(Arc::new(key), None)).await?
            }
            None => handle.authenticate_none(USER).await?,
        };
        if !result.success() {
            bail!("the job refused the run's key");
        }
        Ok(Self(handle))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// A connection to a port on the job's own node.
    pub async fn forward(&self, port: u16) -> Result<ChannelStream<Msg>> {
        Ok(self.0.channel_open_direct_tcpip("localhost", port.into(), "127.0.0.1", 0).await?.into_stream())
    }

    /// Runs `command`, or a shell, and gives its exit code. Its errors go to this process's own.
    pub async fn run(
        &self,
        command: Option<&str>,
        with_terminal: bool,
        input: impl AsyncRead + Unpin,
        mut output: impl AsyncWrite + Unpin,
    ) -> Result<i32> {
        let (mut incoming, outgoing) = self.0.channel_open_session().await?.split();
        if with_terminal {
            let (columns, rows) = terminal_size();
            let kind = std::env::var("TERM").unwrap_or_else(|_| "xterm".into());
            outgoing.request_pty(false, &kind, columns, rows, 0, 0, &[]).await?;
        }
        match command {
            Some(command) => outgoing.exec(false, command).await?,
            None => outgoing.request_shell(false).await?,
        }
        let _raw_mode = with_terminal.then(RawMode::enter);
        let send = async {
            let send_input = async { outgoing.data(input).await.and(outgoing.eof().await) };
            // A command may end without reading its input, which is no error.
            let _ = tokio::join!(send_input, follow_resizes(&outgoing, with_terminal));
            std::future::pending().await
        };
        let receive = async {
            let (mut errors, mut code) = (tokio::io::stderr(), None);
            while let Some(message) = incoming.wait().await {
                match message {
                    ChannelMsg::Data { data } => write_now(&mut output, &data).await?,
                    ChannelMsg::ExtendedData { data, .. } => write_now(&mut errors, &data).await?,
                    ChannelMsg::ExitStatus { exit_status } => code = Some(exit_status as i32),
                    ChannelMsg::Close => break,
                    _ => {}
                }
            }
            code.context("the connection to the job closed")
        };
        tokio::select! {
            code = receive => code,
            never = send => never,
        }
    }
}

async fn write_now(output: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> std::io::Result<()> {
    output.write_all(bytes).await?;
    output.flush().await
}

async fn follow_resizes(channel: &ChannelWriteHalf<Msg>, with_terminal: bool) -> Result<()> {
    if with_terminal {
        let mut resizes = signal(SignalKind::window_change())?;
        while resizes.recv().await.is_some() {
            let (columns, rows) = terminal_size();
            channel.window_change(columns, rows, 0, 0).await?;
        }
    }
    Ok(())
}

fn terminal_size() -> (u32, u32) {
    termios::tcgetwinsize(std::io::stdin()).map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
}

/// Passes every key to the job until dropped.
struct RawMode(Option<Termios>);

impl RawMode {
    fn enter() -> Self {
        let stdin = std::io::stdin();
        let saved = termios::tcgetattr(&stdin).ok();
        if let Some(mut raw) = saved.clone() {
            raw.make_raw();
            let _ = termios::tcsetattr(&stdin, OptionalActions::Now, &raw);
        }
        Self(saved)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if let Some(saved) = &self.0 {
            let _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Drain, saved);
        }
    }
}
