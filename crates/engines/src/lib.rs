//! What runs a gang. The server says what it wants of each job, as often as it likes; an engine makes
//! it so, across lost connections, and reports back in [`Event`]s and in the [`LogFolder`].
//!
//! This crate's Rust API is internal to fabrun and may change in any release.

mod agents;
mod leader_lease;
mod logs;
pub mod schedulers;
mod vital;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

pub use agents::{AgentEngine, LastSeen};
use fabrun_protocol::allocation::AllocationId;
use fabrun_protocol::hardware::Metrics;
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::job::{JobId, JobSpec, JobState, Order, Start};
use fabrun_protocol::placement::HostId;
use fabrun_providers::{ConnectError, Dialer};
use futures_util::future::BoxFuture;
pub use leader_lease::{Deadline, LeaderLease};
pub use logs::{LogFolder, Records};
use tokio::sync::mpsc;
pub use vital::spawn_vital;

/// What the records say of a job that a host has, and that the server has not asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnRecord {
    /// It is left over from an attempt that has ended.
    Placed,
    /// They may well lack it, as after a restore.
    Missing,
    /// They know its run, and have never placed it there.
    Denied,
}

/// What every engine works with.
pub struct Context {
    pub dialer: Arc<Dialer>,
    pub logs: Arc<LogFolder>,
    /// Holds each input's archive under its upload id.
    pub uploads: PathBuf,
    pub lease: Arc<LeaderLease>,
    pub look_up: Box<dyn Fn(JobId, HostId) -> BoxFuture<'static, anyhow::Result<OnRecord>> + Send + Sync>,
    pub events: mpsc::UnboundedSender<Event>,
}

impl Context {
    fn emit(&self, event: Event) {
        // Nobody listens only while the server exits.
        let _ = self.events.send(event);
    }
}

#[derive(Clone)]
pub enum DesiredJob {
    /// Create the job if the host does not have it, and get it ready.
    Prepared(Arc<JobSpec>),
    /// Only watch it. It has been ready before, so a host without it has lost it.
    Watched,
    Started(StartOrder),
    Inspected,
    Warned,
    Stopped,
    Killed,
}

/// It lists every peer and is the same for each of them, so it is encoded once.
#[derive(Clone)]
pub struct StartOrder(Arc<serde_json::value::RawValue>);

impl From<Start> for StartOrder {
    fn from(start: Start) -> Self {
        Self(serde_json::value::to_raw_value(&Order::Start(start)).expect("it has only text keys").into())
    }
}

pub enum Event {
    Allocation {
        id: AllocationId,
        news: schedulers::AllocationEvent,
    },
    /// On connecting, and again from time to time.
    HostSeen {
        host: HostId,
        inventory: Box<Inventory>,
        /// The peers' addresses that the inventory took in.
        tried: Vec<IpAddr>,
    },
    Measured {
        host: HostId,
        metrics: Metrics,
    },
    HostOutOfReach {
        host: HostId,
        failure: ConnectError,
    },
    /// Why the job's log cannot be stored, or `None` once it can again. It waits on its host meanwhile.
    LogStalled {
        job: JobId,
        why: Option<String>,
    },
    /// As `Job`, for one that is missing from the records. It runs on until it is stopped.
    Unrecorded {
        host: HostId,
        job: JobId,
        state: Box<JobState>,
    },
    /// With times on the server's clock. `Ended` comes only once the job's whole log is in the folder.
    Job {
        job: JobId,
        state: Box<JobState>,
    },
}
