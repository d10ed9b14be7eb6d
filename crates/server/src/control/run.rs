//! An unfinished run in memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use fabrun_engines::{OfferQuery, StartOrder};
use fabrun_plan::lifecycle::{Gang, Past, Step};
use fabrun_plan::recovery::{self, GiveUp, Policy};
use fabrun_plan::{Launcher, Roster};
use fabrun_protocol::allocation::{Eviction, EvictionKind};
use fabrun_protocol::evidence::{Diagnosis, NodeEvidence};
use fabrun_protocol::job::{JobId, JobState, Phase, StopCause};
use fabrun_protocol::placement::{HostId, Placement};
use fabrun_protocol::watchdog::PeerHeartbeat;
use fabrun_spec::Problem;
use uuid::Uuid;

use crate::store::{AttemptRecord, Doubt, RunChanges, RunRecord};

/// A step, and whether the job was ready when it was asked for.
pub type Asked = (Step, bool);

pub struct Run {
    pub record: RunRecord,
    pub unrecorded: RunChanges,
    /// Why it is still queued.
    pub waiting: Option<String>,
    /// Whether it may have been found to fit. One bad reading from a host then does not end its wait.
    pub has_fitted: bool,
    /// Why it will never leave the queue.
    pub rejection: Option<String>,
    /// A copy of its allocation's.
    pub eviction: Option<Eviction>,
    pub launcher: Option<Launcher>,
    /// What the engine was last asked of each rank.
    pub asked: Vec<Option<Asked>>,
    /// Whether its failure is being diagnosed, or has been. It counts as finished only after that.
    pub is_diagnosing: bool,
    pub diagnosis: Option<Diagnosis>,
    /// Why its failure is not followed by a restart, although restarts are on.
    pub give_up: Option<GiveUp>,
    /// When this server learnt of each rank's end, or took over.
    pub ends_seen: HashMap<usize, Instant>,
    /// The same for the removal of its host, after which nothing renews its lease.
    pub links_missed: HashMap<usize, Instant>,
    /// Whether every host has been heard of late, so that what their jobs last said still holds.
    pub is_in_touch: bool,
    /// By rank, why the server cannot store a job's log.
    pub stalled_logs: std::collections::BTreeMap<u32, String>,
    /// When it is next looked at, if nothing else happens.
    pub alarm: Option<Instant>,
    /// Whether its next attempt is being drafted for a scheduler.
    pub is_drafting: bool,
}

impl Run {
    pub fn restored(record: RunRecord) -> Self {
        Self {
            record,
            unrecorded: RunChanges::default(),
            waiting: None,
            has_fitted: true,
            rejection: None,
            eviction: None,
            launcher: None,
            asked: Vec::new(),
            is_diagnosing: false,
            diagnosis: None,
            give_up: None,
            ends_seen: HashMap::new(),
            links_missed: HashMap::new(),
            is_in_touch: false,
            stalled_logs: Default::default(),
            alarm: None,
            is_drafting: false,
        }
    }

    pub fn submitted(record: RunRecord) -> Self {
        Self {
            unrecorded: RunChanges { submitted: true, ..RunChanges::default() },
            has_fitted: false,
            ..Self::restored(record)
        }
    }

    pub fn is_queued(&self) -> bool {
        self.record.attempt.is_none() && !self.is_finished() && !self.record.backend.is_scheduler()
    }

    pub fn place(&mut self, placement: Placement, peer_key: String) {
        let jobs = vec![JobState::default(); placement.nodes.len()];
        self.record.attempt = Some(AttemptRecord {
            number: self.past().attempts + 1,
            placement,
            peer_key,
            placed_at: fabrun_protocol::now(),
            jobs,
        });
        (self.waiting, self.unrecorded.placed) = (None, true);
    }

    pub fn is_finished(&self) -> bool {
        match self.gang() {
            Some(gang) => gang.is_finished(),
            None => {
                self.record.user_stop.is_some()
                    || self.rejection.is_some()
                    || (self.eviction.is_some() && !self.is_to_be_resubmitted())
            }
        }
    }

    pub fn policy(&self) -> Option<Policy> {
        Policy::of(&self.record.submission.task)
    }

    /// Whether it lost its scheduler's nodes before anything ran on them, which costs no restart.
    pub fn is_to_be_resubmitted(&self) -> bool {
        let is_passing =
            |eviction: &Eviction| matches!(eviction.kind, EvictionKind::Preempted | EvictionKind::NodeLost);
        self.record.attempt.is_none()
            && self.eviction.as_ref().is_some_and(is_passing)
            && self.policy().is_some()
            && !self.is_from_backup()
    }

    pub fn is_from_backup(&self) -> bool {
        self.record.doubt == Some(Doubt::Restored)
    }

    pub fn past(&self) -> Past {
        let past = &self.record.past;
        Past {
            attempts: past.len() as u32,
            has_stepped: past.iter().any(|own| own.failure.highest_step.is_some()),
        }
    }

    pub fn peer_heartbeat(&self) -> Option<PeerHeartbeat> {
        let attempt = self.record.attempt.as_ref()?;
        recovery::peer_heartbeat(&self.record.submission.task, &attempt.placement, attempt.number)
    }

    pub fn gang(&self) -> Option<Gang<'_>> {
        let attempt = self.record.attempt.as_ref()?;
        let gang = Gang::of(&self.record.submission.task, self.past(), self.record.user_stop, &attempt.jobs);
        let hang_sign = if self.is_in_touch { gang.hang_sign } else { Default::default() };
        Some(Gang { hang_sign, now: fabrun_protocol::now(), ..gang })
    }

    /// In rank order.
    pub fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.record.attempt.iter().flat_map(|attempt| &attempt.placement.nodes).map(|node| node.host)
    }

    pub fn job_id(&self, rank: usize) -> JobId {
        JobId { run: self.record.id, attempt: self.record.past.len() as u32 + 1, rank: rank as u32 }
    }

    pub fn uploads(&self) -> impl Iterator<Item = Uuid> {
        self.record.submission.inputs.iter().map(|input| input.upload)
    }

    /// Takes in a job's state. What is known stays known, even if its supervisor has since been lost.
    pub fn update_job(&mut self, rank: usize, mut state: JobState) {
        let Some(known) = self.record.attempt.as_mut().and_then(|attempt| attempt.jobs.get_mut(rank)) else {
            return;
        };
        if known.phase == Phase::Ended {
            return;
        }
        // A node lets a job go once its end is on record, so this attempt had not been seen to its end.
        if self.record.doubt == Some(Doubt::Restored) && state.phase == Phase::Running && !state.is_lost {
            (self.record.doubt, self.unrecorded.doubt) = (None, true);
        }
        // That a job was ready must be on record before it starts, so that it is never created again.
        // That it started, and on what network, keeps its view true while its host is away. A node repeats all the rest.
        let milestones = |job: &JobState| {
            (
                job.ports.is_some(),
                job.started_at.is_some(),
                job.evidence.rdma.is_some(),
                job.evidence.tcp.is_some(),
                job.is_lost,
            )
        };
        let recorded = milestones(known);
        state.ports = known.ports.or(state.ports);
        state.image = known.image.take().or(state.image);
        state.working_dir = known.working_dir.take().or(state.working_dir);
        state.started_at = known.started_at.or(state.started_at);
        // A node that was warned by its peers may then get a notice of its own.
        state.stop = known.stop.filter(|stop| stop.cause != StopCause::Warned).or(state.stop).or(known.stop);
        state.is_lost |= known.is_lost;
        state.activity.highest_step = state.activity.highest_step.max(known.activity.highest_step);
        if known.is_lost {
            // It was lost before whatever it may now tell of.
            (state.stop, state.phase) = (known.stop, state.phase.max(Phase::Ending));
        }
        state.exit = known.exit.take().or(state.exit);
        state.stopped_at_offset = known.stopped_at_offset.or(state.stopped_at_offset);
        if state.evidence == NodeEvidence::default() {
            state.evidence = std::mem::take(&mut known.evidence);
        }
        if state.phase == Phase::Ended || milestones(&state) != recorded {
            self.unrecorded.jobs.insert(rank as u32);
        }
        *known = state;
    }

    /// What the engine has yet to be asked, by rank, with the value for `asked` once it has been.
    pub fn wants(&mut self) -> Result<Vec<(usize, Asked, OfferQuery)>, Problem> {
        let steps = self.gang().map(|gang| gang.steps()).unwrap_or_default();
        self.asked.resize(steps.len(), None);
        let Some(attempt) = &self.record.attempt else { return Ok(Vec::new()) };
        let (mut wants, mut start, mut roster) = (Vec::new(), None, None);
        for (rank, (step, job)) in steps.into_iter().zip(&attempt.jobs).enumerate() {
            // Killing it also ends the renewal of its lease.
            let step = if job.is_lost { Step::Kill } else { step };
            let asked = (step, job.ports.is_some());
            if self.asked[rank] == Some(asked) || job.phase == Phase::Ended {
                continue;
            }
            let want = match (step, &self.launcher) {
                (Step::Prepare, Some(launcher)) if job.ports.is_none() && !self.is_from_backup() => {
                    let roster = roster.get_or_insert_with(|| Roster::of(&attempt.placement));
                    let mut spec = launcher.job_spec_from(roster, self.job_id(rank), &attempt.peer_key)?;
                    // A host that joins now would pull whatever the tag has moved to.
                    let pinned = self.record.past.iter().find_map(|past| past.image.clone());
                    spec.container
                        .iter_mut()
                        .zip(pinned)
                        .for_each(|(container, image)| container.image = image);
                    OfferQuery::Prepared(Arc::new(spec))
                }
                (Step::Prepare, _) => OfferQuery::Watched,
                (Step::Start, _) => {
                    let order = || {
                        let ports: Vec<_> = attempt.jobs.iter().filter_map(|job| job.ports).collect();
                        StartOrder::from(fabrun_plan::start(
                            &self.record.submission.task,
                            &attempt.placement,
                            &ports,
                        ))
                    };
                    OfferQuery::Started(start.get_or_insert_with(order).clone())
                }
                (Step::Inspect, _) => OfferQuery::Inspected,
                // Such an attempt was placed by a release whose supervisors know no warning.
                (Step::Warn, _) if attempt.placement.node_timeout_seconds.is_none() => OfferQuery::Stopped,
                (Step::Warn, _) => OfferQuery::Warned,
                (Step::Stop, _) => OfferQuery::Stopped,
                (Step::Kill, _) => OfferQuery::Killed,
            };
            wants.push((rank, asked, want));
        }
        Ok(wants)
    }

    /// Fails the first job that is not ready, which ends the gang.
    pub fn fail_before_start(&mut self, problem: &Problem) {
        let Some(attempt) = &self.record.attempt else { return };
        if let Some(rank) = attempt.jobs.iter().position(|job| job.ports.is_none()) {
            let mut state = JobState::default();
            state.end_with_error(problem.to_string());
            self.update_job(rank, state);
        }
    }
}
