//! What a failed attempt comes to: its kind, the nodes that it blames, and its entry in the history.

use fabrun_plan::lifecycle::Ending;
use fabrun_plan::recovery::{Failure, FailureClass, signature};
use fabrun_protocol::allocation::EvictionKind;
use fabrun_protocol::api::RunView;
use fabrun_protocol::job::{JobState, StopCause};
use fabrun_protocol::report::AttemptView;
use fabrun_protocol::{Millis, timestamp};
use fabrun_spec::Limit;

use super::super::run::Run;
use crate::diagnosis::SIGKILLED;
use crate::store::{AttemptRecord, Blame};

impl AttemptRecord {
    pub fn started_at(&self) -> Option<Millis> {
        self.jobs.iter().filter_map(|job| job.started_at).min()
    }

    pub fn highest_step(&self) -> Option<u64> {
        self.jobs.iter().filter_map(|job| job.activity.highest_step).max()
    }
}

impl Run {
    fn cause(&self) -> Option<&str> {
        self.diagnosis.as_ref().map(|diagnosis| diagnosis.cause.as_str())
    }

    /// Whether the attempt has ended, or is ending, in a way that a restart may follow.
    pub fn has_failed(&self) -> bool {
        let Some(gang) = self.gang() else { return false };
        match (gang.ending(), self.eviction.as_ref().map(|eviction| eviction.kind)) {
            (Some(Ending::Done | Ending::MaxDuration), _)
            | (_, Some(EvictionKind::Cancelled | EvictionKind::TimeLimit | EvictionKind::Finished)) => false,
            (_, Some(_)) => true,
            (ending, None) => ending.is_some_and(|ending| ending != Ending::Stopped),
        }
    }

    /// A hang and a lost node began a timeout before they were found.
    fn failed_at(&self) -> Option<Millis> {
        let (gang, now) = (self.gang().filter(|_| self.has_failed())?, fabrun_protocol::now());
        let (found_at, ending) = gang.timed_ending().unzip();
        let was_timed_out = |rank: u32| {
            gang.jobs[rank as usize].is_lost && gang.jobs.iter().any(|job| job.unheard.contains(&rank))
        };
        let timeout = self.peer_heartbeat().map_or(0, |terms| terms.timeout);
        let delay = match ending {
            Some(Ending::Hung) => {
                Limit::seconds(self.record.submission.task.hang_timeout, None).unwrap_or(0) as Millis * 1000
            }
            Some(Ending::LeaseExpired { .. }) => timeout,
            Some(Ending::Failed { rank }) if was_timed_out(rank) => timeout,
            // After a warning, the job goes on to save its work.
            Some(Ending::Preempted | Ending::Signalled { .. }) => {
                return gang.jobs.iter().filter_map(|job| Some(job.exit.as_ref()?.at)).max();
            }
            _ => 0,
        };
        Some(found_at.filter(|time| *time < Millis::MAX - 1).unwrap_or(now) - delay)
    }

    pub fn attempt_view(&self, attempt: &AttemptRecord, reason: Option<String>) -> AttemptView {
        let nodes = &attempt.placement.nodes;
        let first_failed = match self.gang().and_then(|gang| gang.ending()) {
            Some(Ending::Failed { rank }) => Some(rank as usize),
            _ => None,
        };
        AttemptView {
            number: attempt.number,
            nodes: nodes.iter().map(|node| node.name.clone()).collect(),
            placed_at: timestamp(attempt.placed_at),
            started_at: attempt.started_at().map(timestamp),
            failed_at: self.is_finished().then(|| self.failed_at()).flatten().map(timestamp),
            ended_at: self.is_finished().then(|| timestamp(fabrun_protocol::now())),
            cause: self.cause().map(str::to_owned),
            node: self.diagnosed_rank().or(first_failed).map(|rank| nodes[rank].name.clone()),
            reason,
            evidence: self.diagnosis.iter().flat_map(|diagnosis| diagnosis.evidence.clone()).collect(),
            price: attempt.placement.cloud.as_ref().and_then(|cloud| cloud.price),
        }
    }

    /// NCCL and torchrun call a node by its own host name, or by the start of that.
    fn diagnosed_rank(&self) -> Option<usize> {
        let (host, nodes) =
            (self.diagnosis.as_ref()?.host.as_ref()?, &self.record.attempt.as_ref()?.placement.nodes);
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_owned();
        nodes
            .iter()
            .position(|node| node.name == *host)
            .or_else(|| nodes.iter().position(|node| short(&node.hostname) == short(host)))
    }

    /// `None` if it has not failed in a way that a restart could follow.
    pub fn failure(&self, view: &RunView) -> Option<Failure> {
        let attempt = self.record.attempt.as_ref().filter(|_| self.has_failed())?;
        let (gang, started_at) = (self.gang()?, attempt.started_at());
        let code = view.failed_rank.and_then(|rank| view.jobs.get(rank as usize)?.exit_code);
        let blames = self.diagnosis.as_ref().and_then(|diagnosis| diagnosis.blames.as_deref());
        let harm = match (self.cause(), blames) {
            (Some("node-lost" | "preempted"), _) => FailureClass::Loss,
            _ if matches!(gang.ending(), Some(Ending::Fallback { .. })) => FailureClass::SetUp,
            // A set-up that has started once may only have had bad luck with a registry.
            (None, _) if self.record.past.iter().all(|past| past.view.started_at.is_none()) => {
                FailureClass::SetUp
            }
            (None, _) => FailureClass::Named,
            (_, Some("setup")) if code == Some(SIGKILLED) => FailureClass::Unexplained,
            (_, Some("setup")) => FailureClass::SetUp,
            (_, Some(_)) => FailureClass::Named,
            (_, None) => FailureClass::Unexplained,
        };
        let has_left_fabric = matches!(gang.ending(), Some(Ending::Fallback { .. }));
        let line = match self.diagnosis.as_ref() {
            Some(diagnosis) if diagnosis.nodes.is_empty() => diagnosis.evidence.first(),
            // Which rank hangs, and where, is chance.
            Some(_) => None,
            None => view.reason.as_ref(),
        };
        let names = attempt.placement.nodes.iter().flat_map(|node| [node.name.as_str(), &node.hostname]);
        Some(Failure {
            harm,
            is_interruption: self.cause() == Some("preempted"),
            signature: signature(
                self.cause().unwrap_or_default(),
                code,
                line.map_or("", String::as_str),
                names,
            ),
            ran_for: started_at
                .zip(self.failed_at())
                .filter(|_| !has_left_fabric)
                .map_or(0, |(from, to)| to - from),
            highest_step: attempt.highest_step().filter(|_| !has_left_fabric),
            has_wrapped: attempt.jobs.iter().any(|job| job.activity.has_wrapped) && !has_left_fabric,
        })
    }

    pub fn blames(&self) -> Vec<Blame> {
        let Some(attempt) = &self.record.attempt else { return Vec::new() };
        let is_nodes_fault =
            self.diagnosis.as_ref().is_some_and(|diagnosis| diagnosis.blames.as_deref() == Some("node"));
        let is_loss = matches!(self.cause(), Some("node-lost" | "preempted"));
        // A scheduler that takes its nodes back finds no fault in them.
        if !is_nodes_fault || (self.record.backend.is_scheduler() && self.cause() == Some("preempted")) {
            return Vec::new();
        }
        let diagnosed_rank = self.diagnosed_rank();
        let was_stopped_by = |job: &JobState, cause| job.stop.is_some_and(|stop| stop.cause == cause);
        let blame = |(rank, (job, node)): (usize, (&JobState, &fabrun_protocol::placement::PlacedNode))| {
            let is_named = diagnosed_rank == Some(rank);
            let was_lost_before =
                || self.record.past.iter().flat_map(|past| &past.blames).any(|blame| blame.node == node.name);
            let is_unfit = (is_named && !is_loss)
                || was_stopped_by(job, StopCause::Preempted)
                || (job.is_lost
                    && job.started_at.is_some()
                    && !self.record.backend.is_scheduler()
                    && was_lost_before());
            (is_named || is_unfit || job.is_lost).then(|| Blame {
                host: node.host,
                node: node.name.clone(),
                is_unfit,
            })
        };
        attempt.jobs.iter().zip(&attempt.placement.nodes).enumerate().filter_map(blame).collect()
    }
}
