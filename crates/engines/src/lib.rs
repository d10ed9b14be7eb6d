//! What runs a gang. The server says what it wants of each job, as often as it likes; an engine makes
//! it so, across lost connections, and reports back in [`Event`]s and in the [`LogFolder`].
//!
//! This crate's Rust API is internal to fabrun and may change in any release.

mod agents;
mod logs;
pub mod schedulers;
mod tenure;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

pub use agents::{AgentEngine, Hearing};
use fabrun_protocol::allocation::AllocationId;
use fabrun_protocol::hardware::Metrics;
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::job::{JobId, JobSpec, JobState, Order, Start};
use fabrun_protocol::placement::HostId;
use fabrun_providers::{Dialer, Failure};
use futures_util::future::BoxFuture;
pub use logs::{LogFolder, Records};
pub use tenure::{Deadline, Tenure};
use tokio::sync::mpsc;

/// What every engine works with.
pub struct Context {
    pub dialer: Arc<Dialer>,
    pub logs: Arc<LogFolder>,
    /// Holds each input's archive under its upload id.
    pub uploads: PathBuf,
    pub tenure: Arc<Tenure>,
    /// Whether the records have placed a job on a host.
    pub was_placed: Box<dyn Fn(JobId, HostId) -> BoxFuture<'static, anyhow::Result<bool>> + Send + Sync>,
    pub events: mpsc::UnboundedSender<Event>,
}

impl Context {
    fn emit(&self, event: Event) {
        // Nobody listens only while the server exits.
        let _ = self.events.send(event);
    }
}

#[derive(Clone)]
pub enum Want {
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
        news: schedulers::News,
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
        failure: Failure,
    },
    /// With times on the server's clock. `Ended` comes only once the job's whole log is in the folder.
    Job {
        job: JobId,
        state: Box<JobState>,
    },
}
