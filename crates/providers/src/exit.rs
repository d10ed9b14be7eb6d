//! What carries an agent's streams, and the errors that it leaves when it ends.
//!
//! A server may hold ten thousand of these, so each child takes one file descriptor: a socket for both
//! its input and its output. Only the first so many also keep a pipe for their errors.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use kube::api::AttachedProcess;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::UnixStream;
use tokio::process::{ChildStderr, Command};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinHandle;

const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
const EXIT_POLL: Duration = Duration::from_millis(2);
const KEPT_STDERR_BYTES: usize = 8 * 1024;
static LASTING_ERROR_PIPES: Semaphore = Semaphore::const_new(1024);

/// The process or pod shell behind a connection. Dropping this kills it.
pub struct Exit {
    carrier: Carrier,
    stderr: JoinHandle<String>,
    error_pipe: Option<SemaphorePermit<'static>>,
}

enum Carrier {
    /// Not tokio's kind, which holds a descriptor of its own. It is taken only on drop.
    Child(Option<Child>),
    /// In a mutex only so that a connection can be shared between threads.
    Pod { _shell: Mutex<AttachedProcess> },
}

impl Exit {
    pub(crate) fn of_child(command: Command) -> io::Result<(UnixStream, Self)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (stream, theirs) = (UnixStream::from_std(ours)?, OwnedFd::from(theirs));
        let mut child =
            command.into_std().stdin(theirs.try_clone()?).stdout(theirs).stderr(Stdio::piped()).spawn()?;
        let stderr = child.stderr.take().expect("it was piped");
        let carrier = Carrier::Child(Some(child));
        let stderr = tokio::spawn(keep_tail(ChildStderr::from_std(stderr)?));
        Ok((stream, Self { carrier, stderr, error_pipe: None }))
    }

    pub(crate) fn of_pod(shell: AttachedProcess, stderr: impl AsyncRead + Unpin + Send + 'static) -> Self {
        let carrier = Carrier::Pod { _shell: shell.into() };
        Self { carrier, stderr: tokio::spawn(keep_tail(stderr)), error_pipe: None }
    }

    /// Call once the agent has answered. Closes the error pipe if too many are open already.
    pub(crate) fn spare_descriptors(&mut self) {
        if let Carrier::Child(_) = self.carrier {
            self.error_pipe = LASTING_ERROR_PIPES.try_acquire().inspect_err(|_| self.stderr.abort()).ok();
        }
    }

    /// Whether the other end finished by itself, as opposed to a connection that broke or went silent.
    /// Call after [`Exit::final_errors`].
    pub(crate) fn has_exited(&mut self) -> bool {
        // `ssh` has this code for its own failures.
        const SSH_FAILED: i32 = 255;
        let Carrier::Child(Some(child)) = &mut self.carrier else { return true };
        matches!(child.try_wait(), Ok(Some(status)) if status.code().is_some_and(|code| code != SSH_FAILED))
    }

    /// Waits briefly for the process to end, and gives its last errors.
    pub async fn final_errors(&mut self) -> String {
        // A pod's shell is given the same time to take in its last orders, while its errors are awaited.
        if let Carrier::Child(Some(child)) = &mut self.carrier
            && tokio::time::timeout(EXIT_TIMEOUT, wait(child, EXIT_POLL)).await.is_err()
        {
            let _ = child.kill();
        }
        let errors = tokio::time::timeout(EXIT_TIMEOUT, &mut self.stderr).await;
        errors.ok().and_then(Result::ok).unwrap_or_default()
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        let Self::Child(child) = self else { return };
        let Some(mut child) = child.take() else { return };
        let _ = child.kill();
        if let (Ok(None), Ok(runtime)) = (child.try_wait(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { wait(&mut child, EXIT_POLL * 10).await });
        }
    }
}

async fn wait(child: &mut Child, poll: Duration) {
    while matches!(child.try_wait(), Ok(None)) {
        tokio::time::sleep(poll).await;
    }
}

async fn keep_tail(mut stderr: impl AsyncRead + Unpin) -> String {
    let mut tail = Vec::new();
    while stderr.read_buf(&mut tail).await.is_ok_and(|length| length > 0) {
        tail.drain(..tail.len().saturating_sub(KEPT_STDERR_BYTES));
    }
    String::from_utf8_lossy(&tail).into_owned()
}
