//! Declares a silent node lost, and ends its job once that cannot be running.

use std::time::{Duration, Instant};

use fabrun_plan::lifecycle::{Ending, Gang, Step};
use fabrun_plan::recovery::losses::{self, Sight};
use fabrun_protocol::Millis;
use fabrun_protocol::agent::BEAT;
use fabrun_protocol::job::{JobState, Phase};
use fabrun_providers::ConnectError;
use fabrun_spec::Backend;
use uuid::Uuid;

use super::super::Controller;
use super::super::hosts::Contact;
use super::super::run::Run;

const LOOK: Duration = Duration::from_millis(200);
const LOST_OUTPUT: &str = "its last output is missing, and is fetched if the host comes back";

fn millis(span: Duration) -> Millis {
    span.as_millis() as Millis
}

impl Run {
    /// Whether another attempt may follow, so that a job must not be taken for ended while it may be running.
    pub fn needs_certainty(&self) -> bool {
        let is_over =
            matches!(self.gang().and_then(|gang| gang.ending()), Some(Ending::Done | Ending::MaxDuration));
        !is_over
            && !self.is_from_backup()
            && self.record.user_stop.is_none()
            && self.policy().is_some_and(|policy| policy.allows_one_after(self.past().attempts + 1))
    }

    /// Fails the job and so its gang, but leaves open whether its processes are gone.
    pub fn doubt_job(&mut self, rank: usize, why: &str) {
        self.update_job(rank, JobState { phase: Phase::Ending, ..JobState::lost(why) });
    }
}

impl Controller {
    fn sights(&mut self, id: Uuid) -> Vec<Sight> {
        let Some(run) = self.runs.get_mut(&id) else { return Vec::new() };
        let Some(attempt) = &run.record.attempt else { return Vec::new() };
        // An idle host speaks seldom, so its silence before the placement says nothing.
        let since_placed = (fabrun_protocol::now() - attempt.placed_at).max(0);
        let sight = |(rank, (node, job)): (usize, (&fabrun_protocol::placement::PlacedNode, &JobState))| {
            let last_seen = self.engine.last_seen(node.host);
            let ended_at =
                (job.phase == Phase::Ended).then(|| *run.ends_seen.entry(rank).or_insert_with(Instant::now));
            let silent_for = millis(
                last_seen
                    .map_or_else(|| *run.links_missed.entry(rank).or_insert_with(Instant::now), |own| own.at)
                    .elapsed(),
            );
            Sight {
                silent_for: if job.ports.is_none() { silent_for.min(since_placed) } else { silent_for },
                steady_for: last_seen.map_or(0, |own| millis(own.at - own.since)),
                ended_for: ended_at.map_or(0, |time| millis(time.elapsed())),
            }
        };
        attempt.placement.nodes.iter().zip(&attempt.jobs).enumerate().map(sight).collect()
    }

    /// Gives the time after which to look again, if anything hangs on the clock.
    pub(in crate::control) async fn weigh_silences(&mut self, id: Uuid) -> Option<Duration> {
        let sights = self.sights(id);
        // A Slurm job's conductor does all this there.
        let run = self.runs.get_mut(&id).filter(|run| run.record.backend != Backend::Slurm)?;
        let (task, attempt) = (&run.record.submission.task, run.record.attempt.as_ref()?);
        let mut live = attempt.jobs.iter().zip(&sights).filter(|(job, _)| job.exit.is_none());
        run.is_in_touch = live.all(|(_, sight)| sight.has_been_in_touch_for(BEAT));
        let gang = Gang::of(task, run.past(), run.record.user_stop, &attempt.jobs);
        let seems_hung = gang.is_quiet();
        let Some(terms) = run.peer_heartbeat() else {
            self.end_lost_jobs(id, &sights).await;
            return seems_hung.then_some(LOOK);
        };
        let is_troubled = gang.ending().is_some()
            || attempt.jobs.iter().any(|job| !job.unheard.is_empty() || job.started_at.is_none());
        let hosts: Vec<_> = run.hosts().collect();
        let rides_out = !terms.is_leased && gang.ending().is_none();
        let (lost, missing) =
            (losses::newly_lost(&gang, terms, &sights), losses::missing(&gang, terms, &sights));
        for rank in lost {
            run.doubt_job(rank, &format!("its host has not been heard from for {}s", terms.timeout / 1000));
        }
        for rank in missing {
            self.engine.hang_up(hosts[rank]);
            if let Some(host) = self.hosts.get_mut(&hosts[rank]).filter(|host| host.failure().is_none()) {
                host.contact = Contact::OutOfReach(Failure::transient("it has stopped answering"));
            }
        }
        self.end_lost_jobs(id, &sights).await;
        let longest = sights.iter().map(|sight| sight.silent_for).max().unwrap_or(0);
        let soonest = Duration::from_millis((terms.timeout - longest).max(0) as u64).clamp(LOOK, LOOK * 10);
        (is_troubled || seems_hung).then_some(if rides_out && longest > terms.timeout {
            LOOK * 10
        } else {
            soonest
        })
    }

    async fn end_lost_jobs(&mut self, id: Uuid, sights: &[Sight]) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let Some(attempt) = &run.record.attempt else { return };
        let is_over = |rank: &usize| {
            let is_unrenewed =
                run.asked.get(*rank).is_some_and(|asked| matches!(asked, Some((Step::Kill, _))));
            let is_fenced = || {
                is_unrenewed
                    && run
                        .peer_heartbeat()
                        .is_some_and(|terms| losses::is_fenced(&attempt.jobs, terms, sights, *rank))
            };
            attempt.jobs[*rank].is_lost
                && attempt.jobs[*rank].phase != Phase::Ended
                && (!run.needs_certainty() || is_fenced())
        };
        let over: Vec<_> = (0..attempt.jobs.len()).filter(is_over).collect();
        for rank in over {
            self.close_lost_job(id, rank).await;
        }
    }

    /// A pod and an instance that has gone take the rest of the log with them.
    pub(in crate::control) async fn close_lost_job(&mut self, id: Uuid, rank: usize) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let Some(attempt) = &run.record.attempt else { return };
        let (host, mut state) = (attempt.placement.nodes[rank].host, attempt.jobs[rank].clone());
        if run.record.backend == Backend::Kubernetes || !self.hosts.contains_key(&host) {
            self.engine.forget(host);
            let (logs, job) = (self.logs.clone(), run.job_id(rank));
            let why =
                state.exit.as_ref().and_then(|exit| exit.error.clone()).unwrap_or("its node was lost".into());
            if state.ports.is_some() {
                let _ = tokio::task::spawn_blocking(move || logs.complete(job, None, &why)).await;
            }
        } else if state.started_at.is_some() {
            state.warnings.push(LOST_OUTPUT.into());
        }
        run.update_job(rank, JobState { phase: Phase::Ended, ..state });
    }
}
