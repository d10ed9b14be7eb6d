//! Takes in what an engine has learnt of an allocation.

use bytes::Bytes;
use fabrun_engines::schedulers::{News, Progress, Request};
use fabrun_plan::lifecycle::Ending;
use fabrun_protocol::allocation::{AllocationId, Eviction, EvictionKind, Handover, host_of};
use fabrun_protocol::job::{JobState, Phase, StopCause};
use fabrun_providers::ConnectError;
use fabrun_spec::Backend;
use uuid::Uuid;

use super::super::Controller;
use super::super::hosts::{Contact, Host};
use super::super::run::Run;

impl Run {
    fn has_own_end_before(&self, eviction: &Eviction) -> bool {
        let Some(gang) = self.gang().filter(|_| self.record.user_stop.is_none()) else {
            return self.record.user_stop.is_some();
        };
        let had_ended = eviction
            .rank
            .and_then(|rank| gang.jobs.get(rank as usize))
            .is_some_and(|job| job.phase == Phase::Ended && job.stop.is_none());
        // A rank fails when its peer is lost or killed, and under Slurm also of the signal that ends the job.
        let explains_failures = self.record.backend == Backend::Slurm
            || matches!(eviction.kind, EvictionKind::NodeLost | EvictionKind::OutOfMemory);
        match gang.ending() {
            _ if had_ended || gang.is_finished() => true,
            Some(Ending::Failed { .. }) => !explains_failures,
            Some(Ending::Done | Ending::Fallback { .. } | Ending::MaxDuration | Ending::Hung) => true,
            Some(Ending::Preempted) => {
                gang.jobs.iter().any(|job| job.stop.is_some_and(|stop| stop.cause == StopCause::Preempted))
                    && eviction.kind != EvictionKind::Cancelled
            }
            Some(Ending::Signalled { .. } | Ending::LeaseExpired { .. } | Ending::Stopped) | None => false,
        }
    }
}

impl Controller {
    pub(in crate::control) async fn allocation_changed(&mut self, id: AllocationId, news: News) {
        let Some((owner, allocation)) = self.allocations.iter_mut().find(|(_, own)| own.record.id == id)
        else {
            return;
        };
        let owner = *owner;
        self.unsettled_runs.insert(owner);
        let is_spent = self.runs.get(&owner).is_some_and(|run| run.has_spent(id));
        match news {
            News::Waiting(_) | News::Placed(_) | News::Evicted(_) | News::NodeGone { .. } if is_spent => {}
            News::Progress(progress) => self.take_progress(owner, progress),
            News::Waiting(why) => allocation.waiting = Some(why),
            News::Contact(failure) => (allocation.failure, allocation.has_answered) = (failure, true),
            News::Placed(placement) => {
                if let Request::Slurm(request) = &allocation.record.request
                    && let Some(order) = &request.order
                    && let Some(run) = self.runs.get_mut(&owner).filter(|run| run.record.attempt.is_none())
                {
                    run.place(*placement, order.peer_key.clone());
                }
            }
            News::Finished(rank) => drop(allocation.finished_ranks.insert(rank)),
            News::Evicted(eviction) => self.evict(owner, eviction),
            News::NodeGone { rank, why, may_be_running: true, .. }
                if self.runs.get(&owner).is_some_and(Run::needs_certainty) =>
            {
                self.runs.entry(owner).and_modify(|run| run.doubt_job(rank as usize, &why));
            }
            News::NodeGone { rank, why, handover, .. } => {
                self.node_gone(owner, host_of(id, rank), rank as usize, why, handover).await
            }
            News::Released => (allocation.is_released, allocation.has_answered) = (true, true),
        }
    }

    fn take_progress(&mut self, owner: Uuid, progress: Progress) {
        let is_in_use = self
            .runs
            .get(&owner)
            .map_or(self.is_being_checked(owner), |run| !run.is_finished() && !self.is_spent(owner));
        let Some(allocation) = self.allocations.get_mut(&owner) else { return };
        // The engine may have given those nodes back just before it heard that the gang was placed on them.
        if let Some(run) = self
            .runs
            .get_mut(&owner)
            .filter(|run| run.record.attempt.is_some() && !allocation.record.progress.nodes.is_empty())
        {
            let lost = (0..allocation.record.progress.nodes.len())
                .filter(|rank| progress.nodes.get(*rank).is_none_or(Option::is_none));
            return lost.for_each(|rank| {
                run.update_job(rank, JobState::lost("its pod was taken back as the job began"))
            });
        }
        let (id, earlier) =
            (allocation.record.id, std::mem::replace(&mut allocation.record.progress, progress.clone()));
        allocation.is_recorded = false;
        for rank in 0..earlier.nodes.len().max(progress.nodes.len()) {
            let (host, [was, is]) = (
                host_of(id, rank as u32),
                [&earlier, &progress].map(|own| own.nodes.get(rank).and_then(Option::as_ref)),
            );
            if was != is {
                self.forget_host(host);
                if let Some(node) = is.filter(|_| is_in_use) {
                    self.hosts.insert(host, Host::new(&node.name, node.route.clone()));
                    self.connect(host);
                }
            }
        }
    }

    /// The first one that bears on the run stands.
    pub(super) fn evict(&mut self, owner: Uuid, eviction: Eviction) {
        let run = self.runs.get_mut(&owner);
        let is_decided = run.as_ref().is_some_and(|run| run.has_own_end_before(&eviction));
        let allocation =
            self.allocations.get_mut(&owner).filter(|own| own.record.eviction.is_none() && !is_decided);
        if let Some(allocation) = allocation {
            run.into_iter().for_each(|run| run.eviction = Some(eviction.clone()));
            (allocation.record.eviction, allocation.is_recorded) = (Some(eviction), false);
        }
    }

    async fn node_gone(
        &mut self,
        owner: Uuid,
        host: Uuid,
        rank: usize,
        why: String,
        handover: Option<(Box<Handover>, Bytes)>,
    ) {
        self.engine.forget(host);
        self.hosts.entry(host).and_modify(|host| host.contact = Contact::Gone(Failure::lasting(&why)));
        let Some(run) = self.runs.get_mut(&owner) else { return };
        let known = run.record.attempt.as_ref().and_then(|attempt| attempt.jobs.get(rank));
        let (job, Some(known)) = (run.job_id(rank), known.filter(|state| state.phase != Phase::Ended)) else {
            return;
        };
        let handover = handover.filter(|(own, _)| own.job == job);
        let mut state =
            handover.as_ref().map_or_else(|| JobState::lost(&why), |(own, _)| own.status.state.clone());
        if handover.is_some() || known.ports.is_some() {
            let logs = self.logs.clone();
            let complete = move || {
                logs.complete(job, handover.as_ref().map(|(own, tail)| (own.offset, &tail[..])), &why)
            };
            if let Ok(Err(error)) = tokio::task::spawn_blocking(complete).await {
                state.warnings.push(format!("the server cannot write the end of the log: {error}"));
            }
        }
        run.update_job(rank, state);
    }
}
