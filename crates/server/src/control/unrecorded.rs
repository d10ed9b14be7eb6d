//! Runs that only their hosts know of, as after a restore. They are shown and can be stopped, and their
//! hosts count as taken, but nothing is started or ended for them otherwise.

use std::collections::BTreeMap;

use anyhow::Result;
use fabrun_engines::Want;
use fabrun_protocol::api::{ENDED_BY_FABRUN, RunStatus, RunView};
use fabrun_protocol::job::{JobId, JobState, Phase};
use fabrun_protocol::placement::HostId;
use fabrun_protocol::team::first_user;
use fabrun_protocol::{Millis, now, timestamp};
use fabrun_spec::Backend;
use uuid::Uuid;

use super::run_events::FINISHED;
use super::{Controller, run_view};
use crate::store::NewEvent;

const WHY: &str = "the server has no record of it, as after a restore, so it is only watched";

pub struct Unrecorded {
    pub name: String,
    pub jobs: BTreeMap<JobId, (HostId, JobState)>,
    seen_at: Millis,
}

impl Controller {
    pub(super) fn unrecorded_job_changed(&mut self, host: HostId, job: JobId, state: JobState) {
        // The name is a host's word, and goes into tables and metrics.
        let letters = state.run_name.iter().flat_map(|name| name.chars());
        let name: String =
            letters.filter(|own| own.is_ascii_alphanumeric() || *own == '-').take(41).collect();
        let name = if name.is_empty() { "unknown".into() } else { name };
        let run = self.unrecorded.entry(job.run).or_insert(Unrecorded {
            name,
            jobs: BTreeMap::new(),
            seen_at: now(),
        });
        if run.jobs.get(&job).is_none_or(|(known, _)| *known == host) {
            run.jobs.insert(job, (host, state));
        }
        self.unsettled_runs.insert(job.run);
    }

    pub(super) fn stop_unrecorded_run(&mut self, id: Uuid, abort: bool) {
        for (job, (host, state)) in self.unrecorded.get_mut(&id).into_iter().flat_map(|run| &mut run.jobs) {
            self.engine.want(*host, *job, if abort { OfferQuery::Killed } else { OfferQuery::Stopped });
            if abort && self.hosts.get(host).is_none_or(|host| !host.is_connected()) {
                state.end_with_error("the host was out of reach, so the job may still be running there");
            }
        }
    }

    fn unrecorded_view(&self, id: Uuid, run: &Unrecorded) -> RunView {
        let states = || run.jobs.values().map(|(_, state)| state);
        let is_member = |fleet: &&super::Fleet| {
            run.jobs.values().any(|(host, _)| fleet.members.iter().any(|member| member.id == *host))
        };
        let fleet = self.fleets.values().find(is_member);
        let is_finished = run
            .jobs
            .values()
            .all(|(host, state)| state.phase == Phase::Ended || !self.hosts.contains_key(host));
        let own_codes = states().filter(|state| state.stop.is_none()).map(|state| state.exit.as_ref()?.code);
        let (status, exit_code) = match own_codes.max_by_key(|code| *code != Some(0)) {
            _ if !is_finished => (RunStatus::Running, None),
            None => (RunStatus::Terminated, Some(ENDED_BY_FABRUN)),
            Some(Some(0)) => (RunStatus::Done, Some(0)),
            Some(code) => (RunStatus::Failed, code.or(Some(ENDED_BY_FABRUN))),
        };
        let attempts = run.jobs.keys().map(|job| job.attempt).max().unwrap_or(1);
        // Ranks that have not been heard from leave no gap, and no host can make the list long.
        let jobs = run.jobs.iter().filter(|(job, _)| job.attempt == attempts).zip(0..).map(
            |((_, (host, state)), rank)| {
                let host = self.hosts.get(host);
                run_view::job_view(
                    rank,
                    state,
                    host.map(|host| host.name.clone()),
                    host.and_then(|host| host.failure()),
                    false,
                )
            },
        );
        let started_at = states().filter_map(|state| state.started_at).min();
        RunView {
            id,
            name: run.name.clone(),
            user: fleet.map_or_else(first_user, |fleet| fleet.user.clone()),
            status,
            exit_code,
            reason: Some(WHY.into()),
            attempts,
            backend: if fleet.is_some() { Backend::Remote } else { Backend::Local }.to_string(),
            fleet: fleet.map(|fleet| fleet.name.clone()),
            submitted_at: timestamp(started_at.unwrap_or(run.seen_at)),
            started_at: started_at.map(timestamp),
            finished_at: is_finished.then(|| timestamp(now())),
            jobs: jobs.collect(),
            ..RunView::default()
        }
    }

    pub(super) async fn settle_unrecorded_run(&mut self, id: Uuid) -> Result<()> {
        // A record of an earlier attempt is shown for as long as there is one.
        let Some(run) = self.unrecorded.get(&id).filter(|_| !self.runs.contains_key(&id)) else {
            return Ok(());
        };
        let view = self.unrecorded_view(id, run);
        if view.status.is_finished() {
            self.store
                .save_unrecorded_run(
                    &view,
                    NewEvent::of_run(None, FINISHED, &view, format!("{}: {WHY}", view.status)),
                )
                .await?;
            for (job, (host, _)) in self.unrecorded.remove(&id).into_iter().flat_map(|run| run.jobs) {
                self.engine.release(host, job);
            }
            self.queue_may_move = true;
        }
        self.publish(view);
        Ok(())
    }
}
