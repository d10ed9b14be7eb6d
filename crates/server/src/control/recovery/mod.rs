//! Restarts. An attempt is put behind a run only once all its jobs are over and it has been diagnosed.
//! The run then waits like a new one, ahead of the queue, or for a new allocation.

mod failure;
mod losses;
mod resubmission;

use std::time::{Duration, Instant};

use anyhow::Result;
use fabrun_plan::recovery::losses::MARGIN;
use fabrun_plan::recovery::{GiveUp, judge};
use fabrun_protocol::Millis;
use fabrun_protocol::api::{RunStatus, RunView};
use fabrun_protocol::check::Cordon;
use fabrun_protocol::job::JobState;
use uuid::Uuid;

pub use self::resubmission::Again;
use super::run::Run;
use super::{Control, Controller, Errand, run_events};
use crate::store::{Blame, Doubt, PastAttempt};

impl Run {
    /// For how much longer its next attempt must wait.
    pub fn pause(&self) -> Option<Duration> {
        let left = self.record.past.last().filter(|_| self.record.attempt.is_none())?.not_before
            - fabrun_protocol::now();
        (left > 0).then(|| Duration::from_millis(left as u64))
    }

    /// A scheduler may give up a node, or forget a pod, whose job is still running.
    fn wait_for_leases(&self) -> Millis {
        let jobs = self.record.attempt.iter().flat_map(|attempt| &attempt.jobs);
        let has_lost_node = self.record.backend.is_scheduler() && jobs.clone().any(|job| job.is_lost);
        let left = jobs.filter_map(|job| job.gang_lease_left).min();
        self.peer_heartbeat()
            .filter(|_| has_lost_node)
            .map_or(0, |terms| left.unwrap_or(terms.timeout) + MARGIN)
    }
}

impl Controller {
    /// If `view` is of a failed attempt that is to be followed by another, this makes it so.
    pub(super) async fn restart(&mut self, id: Uuid, view: &RunView) -> Result<()> {
        let run = &self.runs[&id];
        let is_open =
            view.status == RunStatus::Failed && run.give_up.is_none() && run.record.user_stop.is_none();
        let Some((policy, failure)) = run.policy().filter(|_| is_open).zip(run.failure(view)) else {
            return Ok(());
        };
        let failures: Vec<_> =
            run.record.past.iter().map(|past| past.failure.clone()).chain([failure.clone()]).collect();
        let is_unseen = |job: &JobState| {
            job.stop.is_none() && (job.is_lost || job.exit.as_ref().is_some_and(|exit| exit.code == Some(0)))
        };
        let verdict = match run.record.doubt {
            Some(Doubt::IdledOut) if run.gang().is_some_and(|gang| gang.jobs.iter().all(is_unseen)) => {
                Err(GiveUp::MayHaveFinished)
            }
            Some(Doubt::Restored) => Err(GiveUp::Restored),
            _ => judge(&policy, &failures),
        };
        // That a host no longer has a job which may have ended long ago says nothing against it.
        let blames = if run.is_from_backup() { Vec::new() } else { run.blames() };
        self.keep_out(&blames, view).await?;
        let run = self.runs.get_mut(&id).expect("it was there just now");
        let (pause, attempt) = match (verdict, view.history.last()) {
            (Ok(pause), Some(attempt)) => (pause, attempt.clone()),
            (verdict, _) => {
                run.give_up = verdict.err();
                return Ok(());
            }
        };
        let now = fabrun_protocol::now();
        let past = PastAttempt {
            not_before: (attempt.failed_at.map_or(now, |time| time.as_millisecond().min(now)) + pause)
                .max(now + run.wait_for_leases()),
            view: attempt,
            failure,
            diagnosis: run.diagnosis.clone(),
            fleet: view.fleet.clone(),
            hosts: run.hosts().collect(),
            image: run.record.attempt.iter().flat_map(|own| &own.jobs).find_map(|job| job.image.clone()),
            allocation: self.allocations.get(&id).map(|own| own.record.id),
            blames,
        };
        self.store.save_run(&run.record, &run.unrecorded, None).await?;
        run.unrecorded = Default::default();
        self.store.end_attempt(id, &past, run_events::restarting(view)).await?;

        for (rank, host) in past.hosts.iter().enumerate() {
            self.engine.release(*host, run.job_id(rank));
        }
        let mut record = run.record.clone();
        (record.attempt, record.doubt, record.past) = (None, None, [record.past, vec![past]].concat());
        *run = Run::restored(record);
        self.queue_may_move = true;
        Ok(())
    }

    async fn keep_out(&mut self, blames: &[Blame], view: &RunView) -> Result<()> {
        if view.fleet.is_none() {
            return Ok(());
        }
        let cause = view.cause.as_deref().unwrap_or("a fault");
        let cordon = Cordon {
            reason: format!("{cause} in attempt {} of {}", view.attempts, view.name),
            by_check: true,
        };
        let is_rented =
            self.runs[&view.id].record.attempt.as_ref().is_some_and(|own| own.placement.cloud.is_some());
        let unfit: Vec<_> = blames
            .iter()
            .filter(|blame| blame.is_unfit && self.hosts.contains_key(&blame.host))
            .map(|blame| blame.host)
            .collect();
        if !unfit.is_empty() {
            self.change_standings(unfit, |_, standing| {
                standing.cordon.get_or_insert(cordon.clone());
                standing.is_to_be_replaced = is_rented;
                standing.was_faulted_with_nccl |= !matches!(cause, "node-lost" | "preempted");
            })
            .await?;
        }
        self.note_missed_hosts(blames);
        Ok(())
    }

    pub(super) fn note_missed_hosts(&mut self, blames: &[Blame]) {
        for blame in blames {
            if let Some(host) = self.hosts.get_mut(&blame.host).filter(|host| !host.is_connected()) {
                host.missed_at.get_or_insert_with(Instant::now);
            }
        }
    }

    /// Ends a wait for nodes that has outlasted `retry`. A scheduler's queue takes as long as it takes.
    pub(super) fn limit_wait(&mut self, id: Uuid) {
        let Some(run) =
            self.runs.get_mut(&id).filter(|run| run.record.attempt.is_none() && !run.is_finished())
        else {
            return;
        };
        let Some(last) = run.record.past.last().filter(|_| !self.allocations.contains_key(&id)) else {
            return;
        };
        let timeout = run.policy().and_then(|policy| policy.timeout(last.failure.is_interruption)?);
        let since = last.not_before.max(last.view.ended_at.map_or(0, |time| time.as_millisecond()));
        if let Some((timeout, why)) = timeout.zip(run.waiting.as_ref())
            && fabrun_protocol::now() > since + timeout.0.max(1) as Millis * 1000
        {
            run.rejection =
                Some(format!("it found no nodes within its `retry` duration of {timeout}: {why}"));
        }
    }

    /// Has the run settled again after `delay`, unless that is going to happen sooner.
    pub(super) fn set_alarm(&mut self, id: Uuid, delay: Duration) {
        let at = Instant::now() + delay;
        if let Some(run) = self.runs.get_mut(&id).filter(|run| run.alarm.is_none_or(|known| at < known)) {
            run.alarm = Some(at);
            let _ = self.errands.send(Errand::Alarm(id, at));
        }
    }
}

impl Control {
    pub(super) async fn ring_alarm(self, id: Uuid, at: Instant) {
        tokio::time::sleep_until(at.into()).await;
        let mut controller = self.read().await;
        let Some(run) = controller.runs.get_mut(&id).filter(|run| run.alarm == Some(at)) else { return };
        run.alarm = None;
        controller.queue_may_move |= run.is_queued();
        controller.unsettled_runs.insert(id);
        controller.settle().await;
    }
}
