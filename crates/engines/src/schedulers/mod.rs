//! The engines for sites that have a scheduler. Each allocation has one task, which submits it, follows
//! it and gives it back. Every step can be repeated, so a new server starts the same task again.

pub mod kubernetes;
pub mod slurm;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fabrun_protocol::allocation::{AllocationId, Eviction, Handover};
use fabrun_protocol::api::SchedulerJob;
use fabrun_protocol::placement::{Placement, Scheduled};
use fabrun_providers::{ConnectError, Route};
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{Context, Event};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);
/// For a refused key and the like, which trying often would only get the server banned for.
const LASTING_FAILURE_RETRY: Duration = Duration::from_secs(600);

/// All that is needed to submit, stored before anything is. It holds secrets.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Slurm(Box<slurm::Request>),
    Kubernetes(Box<kubernetes::Request>),
}

/// What has come of a request. The server stores it, and gives it to the next server's engine.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The scheduler's name for the job, once it has one.
    pub job: Option<String>,
    /// In rank order, each node that the server is to run an agent on, once it can.
    pub nodes: Vec<Option<Node>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub address: Option<IpAddr>,
    pub route: Route,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DesiredAllocation {
    Wanted,
    /// Its gang has been placed, so it can no longer be traded for another.
    Placed,
    Stopped,
    Killed,
    Released,
}

pub enum AllocationEvent {
    Progress(Progress),
    /// What it waits for, in the scheduler's words.
    Waiting(String),
    /// Why the scheduler cannot be reached, or `None` once the engine has caught up with it.
    Contact(Option<String>),
    /// By the job itself, which then also reports its jobs' states.
    Placed(Box<Placement>),
    Evicted(Eviction),
    /// This rank has finished, and its result is gone. Its `NodeGone` waits until the gang is ending.
    Finished(u32),
    /// No agent will answer there again.
    NodeGone {
        rank: u32,
        why: String,
        /// Its node may only be cut off, with the job still running.
        may_be_running: bool,
        handover: Option<(Box<Handover>, Bytes)>,
    },
    Released,
}

impl Request {
    pub fn describe(&self, progress: &Progress) -> SchedulerJob {
        let (cluster, namespace) = match self {
            Self::Slurm(request) => (request.cluster.clone(), None),
            Self::Kubernetes(request) => {
                (request.cluster.context.clone(), Some(request.cluster.namespace.clone()))
            }
        };
        SchedulerJob { cluster, namespace, id: progress.job.clone() }
    }

    pub fn scheduled(&self, progress: &Progress) -> &Scheduled {
        match self {
            Self::Slurm(request) => &request.scheduled,
            Self::Kubernetes(request) => &request.objects_for(progress).scheduled,
        }
    }
}

/// One allocation, as its task has it.
struct AllocationWorker {
    context: Arc<Context>,
    id: AllocationId,
    progress: Progress,
    desired_states: watch::Receiver<DesiredAllocation>,
    /// How often in a row the scheduler has been out of reach; unset until it has been tried.
    failures: Option<u32>,
}

impl AllocationWorker {
    fn report(&self, news: AllocationEvent) {
        self.context.emit(Event::Allocation { id: self.id, news });
    }

    fn desired(&self) -> DesiredAllocation {
        *self.desired_states.borrow()
    }

    async fn desired_changed(&mut self) {
        if self.desired_states.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// After an eviction there is nothing else to do.
    async fn wait_for_release(&mut self) {
        while self.desired() != DesiredAllocation::Released {
            self.desired_changed().await;
        }
    }

    fn advance(&mut self, progress: Progress) {
        if self.progress != progress {
            self.progress = progress.clone();
            self.report(AllocationEvent::Progress(progress));
        }
    }

    fn is_in_contact(&mut self) {
        if self.failures.replace(0) != Some(0) {
            self.report(AllocationEvent::Contact(None));
        }
    }

    async fn back_off(&mut self, failure: ConnectError) {
        let failures = self.failures.unwrap_or(0);
        self.failures = Some(failures + 1);
        let delay = if failure.transient {
            SLOWEST_RETRY.min(FIRST_RETRY * (1 << failures.min(8)))
        } else {
            LASTING_FAILURE_RETRY
        };
        if failures == 0 {
            tracing::info!("the scheduler of allocation {} is out of reach: {failure}", self.id);
        }
        self.report(AllocationEvent::Contact(Some(failure.message)));
        let _ = tokio::time::timeout(delay, self.desired_changed()).await;
    }
}

pub struct SchedulerEngine {
    context: Arc<Context>,
    pub login_agents: Arc<slurm::LoginAgents>,
    desired_states: HashMap<AllocationId, watch::Sender<DesiredAllocation>>,
}

impl SchedulerEngine {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            login_agents: Arc::new(slurm::LoginAgents::new(context.dialer.clone())),
            context,
            desired_states: HashMap::new(),
        }
    }

    /// `request` and `progress` count only the first time. A desired never goes back.
    pub fn want(
        &mut self,
        id: AllocationId,
        request: &Request,
        progress: &Progress,
        desired: DesiredAllocation,
    ) {
        let start = || {
            let (sender, desired_states) = watch::channel(desired);
            let worker = AllocationWorker {
                context: self.context.clone(),
                id,
                progress: progress.clone(),
                desired_states,
                failures: None,
            };
            let manage = match request.clone() {
                Request::Slurm(request) => {
                    slurm::manage(worker, self.login_agents.at(&request.from), *request).boxed()
                }
                Request::Kubernetes(request) => kubernetes::manage(worker, *request).boxed(),
            };
            // A scheduler cannot refuse a server that has been replaced, as an agent does.
            let lease = self.context.lease.clone();
            crate::spawn_vital(async move { lease.while_held(manage).await });
            sender
        };
        self.desired_states
            .entry(id)
            .or_insert_with(start)
            .send_if_modified(|known| desired > std::mem::replace(known, desired.max(*known)));
    }

    /// Has those that wait to try again do so now.
    pub fn prompt(&self) {
        self.desired_states.values().for_each(|desired| desired.send_modify(|_| ()));
    }

    /// Once it has been released.
    pub fn forget(&mut self, id: AllocationId) {
        self.desired_states.remove(&id);
    }
}
