//! A job's lease, and the peer heartbeat that renews it. They have their own thread, so that a disk that
//! blocks the spool neither loses the node nor keeps an expired job alive.

mod connection;
mod manager;

use std::io;
use std::net::{SocketAddr, TcpListener};

use fabrun_protocol::Millis;
use fabrun_protocol::job::JobId;
use fabrun_protocol::watchdog::PeerHeartbeat;
use nix::time::{ClockId, clock_gettime};
use tokio::sync::{mpsc, oneshot, watch};

use self::manager::LeaseManager;

/// The clock of leases. It goes on while the host is suspended, and nobody can set it.
pub fn since_boot() -> Millis {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    std::time::Duration::from(time).as_millis() as Millis
}

pub enum Command {
    /// Node 0 accepts its peers here.
    Listen(TcpListener),
    Join(SocketAddr),
    Renew(Millis),
    /// The job is about to start, so an expiry now kills it.
    Arm,
    /// Gives the peers this long to stop cleanly, however soon this node exits.
    AllowGrace(Millis),
    Warn,
    /// The end of this job is the end of its gang.
    End,
    /// Slurm is about to stop every node of the gang. It keeps the job, so no other attempt can start.
    Suspend,
    Resume,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitKind {
    Success,
    /// It was asked to stop, and did so within its grace period.
    Orderly,
    Abrupt,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct LeaseStatus {
    pub may_start: bool,
    pub has_expired: bool,
    pub is_warned: bool,
    pub has_ended: bool,
    pub unheard: Vec<u32>,
}

/// What a node knows of its peers when it leaves the heartbeat group.
#[derive(Default)]
pub struct FinalLeaseReport {
    pub unheard: Vec<u32>,
    pub gang_lease_left: Option<Millis>,
}

pub struct Lease {
    commands: mpsc::UnboundedSender<Command>,
    pub status: watch::Receiver<LeaseStatus>,
    close: oneshot::Sender<ExitKind>,
    final_report: oneshot::Receiver<FinalLeaseReport>,
}

impl Lease {
    pub fn start(job: JobId, config: PeerHeartbeat, peer_key: &str) -> io::Result<Self> {
        let (commands, received) = mpsc::unbounded_channel();
        let (close, closed) = oneshot::channel();
        let (send_report, final_report) = oneshot::channel();
        let (publisher, status) =
            watch::channel(LeaseStatus { may_start: !config.is_leased, ..LeaseStatus::default() });
        let password = fabrun_host::digest::of_bytes(format!("roll call {peer_key}").as_bytes());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        std::thread::Builder::new().name("lease".into()).spawn(move || {
            let manager = LeaseManager::run(job, config, password, publisher, received, closed);
            let _ = send_report.send(runtime.block_on(manager));
        })?;
        Ok(Self { commands, status, close, final_report })
    }

    pub fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    /// Call once the job has no process left.
    pub async fn close(self, exit_kind: ExitKind) -> FinalLeaseReport {
        let _ = self.close.send(exit_kind);
        self.final_report.await.unwrap_or_default()
    }
}
