//! The executor: it carries out the core's [`Command`]s on hosts, Slurm and Kubernetes, across lost connections,
//! and reports back in [`ExecutorEvent`]s and in the [`LogFolder`].
//!
//! This crate's Rust API is internal to fabrun and may change in any release.

mod agents;
mod leader_lease;
mod logs;
pub mod schedulers;
mod vital;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, RwLock};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use fabrun_control::executor::{Command, DesiredAllocation, ExecutorEvent};
use fabrun_control::{Instant, Time};
use fabrun_protocol::job::JobId;
use fabrun_protocol::{AllocationId, HostId};
use fabrun_providers::Dialer;
use futures_util::future::BoxFuture;
pub use leader_lease::{Deadline, LeaderLease};
pub use logs::{LogFolder, Records};
use tokio::sync::{Notify, watch};
pub use vital::spawn_vital;

use crate::agents::{Job, Link};
use crate::schedulers::slurm::LoginAgents;

static STARTED_AT: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);

/// The time, as the core takes it.
pub fn now() -> Time {
    Time { wall: fabrun_protocol::now(), steady: Instant(STARTED_AT.elapsed().as_millis() as i64) }
}

/// Delays that double for ever, up to `longest`. Jitter keeps hosts that were lost together from retrying together.
pub fn backoff(first: Duration, longest: Duration) -> impl Iterator<Item = Duration> {
    // Jitter can up to double each delay.
    ExponentialBuilder::new()
        .with_min_delay(first * 2 / 3)
        .with_max_delay(longest / 2)
        .without_max_times()
        .with_jitter()
        .build()
}

/// What the records say of a job that a host has, and that the server has not asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnRecord {
    /// The job was placed on this host, by an attempt that has ended.
    Placed,
    /// The records may be missing the job, as after a restore.
    Missing,
    /// The records have the job's run, and never placed it on this host.
    Denied,
}

pub struct Context {
    pub dialer: Arc<Dialer>,
    pub logs: Arc<LogFolder>,
    /// Holds each input's archive under its upload id.
    pub uploads: PathBuf,
    /// Holds a folder of SSH keys for each fleet.
    pub keys: PathBuf,
    pub lease: Arc<LeaderLease>,
    pub look_up: Box<dyn Fn(JobId, HostId) -> BoxFuture<'static, anyhow::Result<OnRecord>> + Send + Sync>,
    pub emit: Box<dyn Fn(ExecutorEvent) + Send + Sync>,
}

impl Context {
    fn emit(&self, event: ExecutorEvent) {
        (self.emit)(event);
    }
}

pub struct Executor {
    context: Arc<Context>,
    links: RwLock<HashMap<HostId, Arc<Link>>>,
    allocations: Mutex<HashMap<AllocationId, watch::Sender<DesiredAllocation>>>,
    /// Cuts short the wait of every link whose host has joined before.
    retry_now: Arc<Notify>,
    pub login_agents: LoginAgents,
}

impl Executor {
    pub fn new(context: Context) -> Self {
        Self {
            login_agents: LoginAgents::new(context.dialer.clone()),
            context: context.into(),
            links: RwLock::default(),
            allocations: Mutex::default(),
            retry_now: Arc::default(),
        }
    }

    /// Returns at once; the work goes on in the background.
    pub fn execute(&self, command: Command) {
        let allocations = || self.allocations.lock().expect("no holder of this lock panics");
        match command {
            Command::Connect { host, endpoint, has_joined } => {
                self.link_to(host).connect(endpoint, has_joined)
            }
            Command::Disconnect(host) => {
                if let Some(link) = self.links.write().expect("no holder of this lock panics").remove(&host) {
                    link.close()
                }
            }
            Command::Reconnect(host) => {
                if let Some(link) = self.link(host) {
                    link.hang_up.notify_waiters()
                }
            }
            Command::RetryNow => {
                self.retry_now.notify_waiters();
                allocations().values().for_each(|desired| desired.send_modify(|_| ()));
            }
            Command::SetLimits(host, limits) => {
                self.link_to(host).update(|state| state.limits = Some(limits))
            }
            Command::ProbePeers(host, peers) => self.link_to(host).update(|state| state.peers = peers),
            Command::Job { host, job, desired, is_leased } => self
                .link_to(host)
                .update(|state| state.jobs.entry(job).or_insert_with(Job::unwanted).set(desired, is_leased)),
            Command::Release(host, job) => {
                if let Some(link) = self.link(host) {
                    link.update_job(job, Job::release);
                }
            }
            Command::CloseLog { job, mut state, why, tail } => {
                let context = self.context.clone();
                tokio::task::spawn_blocking(move || {
                    let tail = tail.as_ref().map(|(offset, tail)| (*offset, &tail[..]));
                    if let Err(error) = context.logs.complete(job, tail, &why) {
                        state.warnings.push(format!("the server cannot write the end of the log: {error}"));
                    }
                    context.emit(ExecutorEvent::Job { job, state });
                });
            }
            Command::Allocation(record, desired) => {
                let mut allocations = allocations();
                let known =
                    allocations.entry(record.id).or_insert_with(|| self.manage_allocation(record, desired));
                known.send_if_modified(|known| desired > std::mem::replace(known, desired.max(*known)));
            }
            Command::ForgetAllocation(id) => drop(allocations().remove(&id)),
        }
    }
}
