//! A job's lease, and its part in the gang's roll call. They have a thread of their own, so that a
//! disk that blocks the spool neither loses the node nor keeps an expired job alive.

mod keeper;
mod line;

use std::io;
use std::net::{SocketAddr, TcpListener};

use fabrun_protocol::Millis;
use fabrun_protocol::job::JobId;
use fabrun_protocol::watchdog::PeerHeartbeat;
use nix::time::{ClockId, clock_gettime};
use tokio::sync::{mpsc, oneshot, watch};

use self::keeper::Keeper;

/// The clock of leases. It goes on while the host is suspended, and nobody can set it.
pub fn since_boot() -> Millis {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    std::time::Duration::from(time).as_millis() as Millis
}

pub enum Command {
    /// For rank 0.
    Listen(TcpListener),
    Join(SocketAddr),
    Renew(Millis),
    /// The job is about to start, so an expiry now kills it.
    Arm,
    /// The gang has this long to end in good order, however soon this node does.
    AllowGrace(Millis),
    Warn,
    /// The end of this job is the end of its gang.
    End,
    /// Slurm is about to stop every node of the gang. It keeps the job, so no other attempt can start.
    Suspend,
    Resume,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    Success,
    /// Within the grace that it was given.
    Orderly,
    Abrupt,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct News {
    pub may_start: bool,
    pub has_expired: bool,
    pub is_warned: bool,
    pub has_ended: bool,
    pub unheard: Vec<u32>,
}

/// What a node knows of its gang when it leaves the roll call.
#[derive(Default)]
pub struct Testimony {
    pub unheard: Vec<u32>,
    pub gang_lease_left: Option<Millis>,
}

pub struct Lease {
    commands: mpsc::UnboundedSender<Command>,
    pub news: watch::Receiver<News>,
    close: oneshot::Sender<Parting>,
    testimony: oneshot::Receiver<Testimony>,
}

impl Lease {
    pub fn keep(job: JobId, terms: PeerHeartbeat, peer_key: &str) -> io::Result<Self> {
        let ((commands, to_obey), (close, closed), (testify, testimony)) =
            (mpsc::unbounded_channel(), oneshot::channel(), oneshot::channel());
        let (publisher, news) = watch::channel(News { may_start: !terms.is_leased, ..News::default() });
        let password = fabrun_host::digest::of_bytes(format!("roll call {peer_key}").as_bytes());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        std::thread::Builder::new().name("lease".into()).spawn(move || {
            let _ =
                testify.send(runtime.block_on(Keeper::run(job, terms, password, publisher, to_obey, closed)));
        })?;
        Ok(Self { commands, news, close, testimony })
    }

    pub fn tell(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    /// Call once the job has no process left.
    pub async fn close(self, parting: Parting) -> Testimony {
        let _ = self.close.send(parting);
        self.testimony.await.unwrap_or_default()
    }
}
