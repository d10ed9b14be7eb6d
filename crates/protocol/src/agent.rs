//! What the server and an agent say over the agent's standard streams, and what a supervisor tells
//! its agent.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::hardware::Metrics;
use crate::inventory::Inventory;
use crate::job::{JobId, JobSpec, JobState, Order};

pub const VERSION: u32 = 5;
/// Starts the line that an agent prints before its first frame; the version follows.
pub const GREETING: &str = "fabrun-agent-protocol ";
pub const HEARTBEAT_SECONDS: u64 = 5;
/// Between heartbeats while the agent has a job, and between the peer heartbeats of a gang.
pub const BUSY_HEARTBEAT: Millis = 1000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToAgent {
    /// A piece of a job's input number `index`, as the payload.
    Upload { job: JobId, index: usize, offset: u64 },
    /// Starts the job's supervisor, unless it has had one.
    Launch { job: JobId },
    /// For a job that is being followed.
    Order { job: JobId, order: Order },
    /// [`Order::Prepare`], with the [`crate::job::Roster`] as a [`crate::frame::Broadcast`] in the payload.
    Prepare(Box<JobSpec>),
    /// [`Order::Start`], with its content as a [`crate::frame::Broadcast`] in the payload.
    Start { job: JobId },
    /// Asks for the job's state, now and whenever it changes, and for its spool from `offset`. It replaces an
    /// earlier one.
    Follow { job: JobId, offset: u64 },
    /// The server has stored everything, so the ended job's folder can go.
    Remove { job: JobId },
    /// Asks for a fresh inventory now.
    Refresh,
    /// Answered at once with `Clock`.
    ReadClock,
    /// For a rented node's watchdog.
    Limits(Limits),
    /// Peers' addresses to try, now and with every later inventory.
    Peers(Vec<IpAddr>),
    /// Answered with `Metrics`, after about a second.
    Measure,
    /// Comes first, and only from a server that may have a standby.
    Epoch(LeaderEpoch),
}

/// An agent that has seen a higher `epoch` of the same `server` refuses this one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderEpoch {
    /// The same for all servers on one database.
    pub server: uuid::Uuid,
    pub epoch: i64,
}

/// When a rented node ends itself, with or without its server.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub deadline: Option<Millis>,
    /// For how long it may have no job, from its last job or from when these limits changed.
    pub idle_seconds: Option<u64>,
    /// When its jobs are warned that the cloud is about to take it. A Capacity Block can be extended.
    pub warn_at: Option<Millis>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromAgent {
    /// The first frame. `jobs` have had a supervisor on this host.
    Hello {
        inventory: Box<Inventory>,
        jobs: Vec<JobId>,
    },
    Clock(Millis),
    /// With the time since the host booted, from which a lease is renewed.
    Heartbeat(Millis),
    /// `tried` lists the peer addresses that this inventory probed.
    Inventory {
        inventory: Box<Inventory>,
        tried: Vec<IpAddr>,
    },
    Metrics(Metrics),
    /// `Ended` is sent only after the whole spool.
    State {
        job: JobId,
        state: Box<JobState>,
    },
    /// A piece of the spool, as the payload.
    Spool {
        job: JobId,
        offset: u64,
    },
}

/// Sent by a supervisor on every change, and kept in its folder at the end.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SupervisorStatus {
    /// The protocol version of the supervisor, which may be older than its agent.
    pub version: u32,
    pub state: JobState,
    pub spool_bytes: u64,
    /// Output that the supervisor holds only in memory, because the disk is full.
    #[serde(default)]
    pub backlog_bytes: u64,
}
