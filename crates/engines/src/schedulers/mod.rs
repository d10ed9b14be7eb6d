//! Sites that have a scheduler. Each allocation has one task, which submits it, follows
//! it and gives it back. Every step can be repeated, so a new server starts the same task again.

pub mod kubernetes;
pub mod slurm;

use std::sync::Arc;
use std::time::Duration;

use fabrun_control::allocation::{AllocationRecord, AllocationRequest, Grant, GrantedHost};
use fabrun_control::executor::{AllocationEvent, DesiredAllocation, ExecutorEvent};
use fabrun_protocol::AllocationId;
use fabrun_providers::ConnectError;
use futures_util::FutureExt;
use tokio::sync::watch;
use tracing::Instrument;

use crate::{Context, Executor};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);
/// For lasting errors such as a refused key, where frequent retries would get the server banned.
const LASTING_FAILURE_RETRY: Duration = Duration::from_secs(600);

/// The state of the task that manages one allocation.
struct AllocationWorker {
    context: Arc<Context>,
    id: AllocationId,
    grant: Grant,
    desired_states: watch::Receiver<DesiredAllocation>,
    /// How often in a row the scheduler has been out of reach; unset until it has been tried.
    failures: Option<u32>,
}

impl AllocationWorker {
    fn report(&self, event: AllocationEvent) {
        self.context.emit(ExecutorEvent::Allocation { id: self.id, event });
    }

    fn desired(&self) -> DesiredAllocation {
        *self.desired_states.borrow()
    }

    async fn desired_changed(&mut self) {
        if self.desired_states.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Waits for the release, which is all that is left to do after an eviction.
    async fn wait_for_release(&mut self) {
        while self.desired() != DesiredAllocation::Released {
            self.desired_changed().await;
        }
    }

    fn advance(&mut self, grant: Grant) {
        if self.grant != grant {
            self.grant = grant.clone();
            self.report(AllocationEvent::Granted(grant));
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
        let delay = crate::backoff(FIRST_RETRY, SLOWEST_RETRY)
            .nth(failures.min(8) as usize)
            .filter(|_| failure.transient)
            .unwrap_or(LASTING_FAILURE_RETRY);
        if failures == 0 {
            tracing::info!("the scheduler is out of reach: {failure}");
        }
        self.report(AllocationEvent::Contact(Some(failure.message)));
        let _ = tokio::time::timeout(delay, self.desired_changed()).await;
    }
}

impl Executor {
    pub(crate) fn manage_allocation(
        &self,
        AllocationRecord { id, owner, request, grant, .. }: AllocationRecord,
        desired: DesiredAllocation,
    ) -> watch::Sender<DesiredAllocation> {
        let (sender, desired_states) = watch::channel(desired);
        let worker =
            AllocationWorker { context: self.context.clone(), id, grant, desired_states, failures: None };
        let work = match Arc::unwrap_or_clone(request) {
            AllocationRequest::Slurm(request) => {
                slurm::manage(worker, self.login_agents.at(&request.from), *request).boxed()
            }
            AllocationRequest::Kubernetes(request) => kubernetes::manage(worker, *request).boxed(),
        };
        // Unlike an agent, a scheduler cannot refuse a replaced server, so calls need the leader lease.
        let lease = self.context.lease.clone();
        let span = tracing::info_span!("allocation", %id, run = %owner);
        crate::spawn_vital(async move { lease.while_held(work).await }.instrument(span));
        sender
    }
}
