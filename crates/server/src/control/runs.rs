//! Submitting, driving and stopping runs.

use std::sync::Arc;

use anyhow::{Context, Result};
use fabrun_engines::Want;
use fabrun_plan::lifecycle::UserStop;
use fabrun_plan::{Decision, Launcher, image_needs};
use fabrun_protocol::api::{PurchasePlan, RunPlan, RunStatus, RunView, Submission};
use fabrun_protocol::job::{JobId, JobState, Phase, Stop, StopCause};
use fabrun_protocol::placement::{LOCAL_HOST, Placement};
use fabrun_providers::{AgentProcess, Failure};
use fabrun_spec::{Backend, BackendConfig, Env, ImageNeeds, Problem, Runtime, Task};
use uuid::Uuid;

use super::allocations::Draft;
use super::fleets::Fleet;
use super::planning::{refuse_bare_names, refuse_offline};
use super::run::{Asked, Run};
use super::{Controller, Errand, run_events};
use crate::access::{Caller, confinement};
use crate::refusal::conflict;
use crate::rental::{CloudFleet, Ending};
use crate::store::{NewEvent, RunRecord};
use crate::{names, uploads};

impl Controller {
    /// Checks a submission, decides its backend, and starts reaching the hosts that it may need.
    pub(super) fn admit(&mut self, mut submission: Submission, caller: &Caller) -> Result<RunRecord> {
        self.refresh_config()?;
        confinement::confine_submission(caller, &mut submission);
        let task = &submission.task;
        task.check()?;
        task.check_applicable()?;
        refuse_bare_names(&task.env)?;
        let profile = &task.profile;
        for project in profile.fleets.iter().flatten().filter_map(|fleet| fleet.project.as_ref()) {
            self.config.check_project(project).map_err(|problem| problem.at("fleets"))?;
        }
        let backend = self.backend_for(task);
        confinement::check_backend(caller, &self.config, backend, task)?;
        if backend != Backend::Kubernetes {
            task.refuse_named_volumes()?;
        }
        if backend == Backend::Local && !self.know_local_host().is_connected() {
            self.connect(LOCAL_HOST);
        }
        let name = task.name.clone().unwrap_or_else(names::random_run_name);
        let submitted_at = fabrun_protocol::now();
        Ok(RunRecord {
            id: submission.id,
            name,
            user: caller.user.clone(),
            backend,
            submission,
            submitted_at,
            user_stop: None,
            attempt: None,
            past: Vec::new(),
            doubt: None,
        })
    }

    /// A scheduler is used if it is all that the task allows, or all that there is.
    fn backend_for(&self, task: &Task) -> Backend {
        let profile = &task.profile;
        let configured: Vec<_> = self.config.backends().map(BackendConfig::backend).collect();
        let names_a_fleet = profile.fleets.is_some() || profile.instances.is_some();
        let allowed = profile.backends.as_ref().unwrap_or(&configured);
        let allows_fleets =
            profile.backends.is_none() || allowed.iter().any(|own| *own == Backend::Remote || own.is_cloud());
        let has_own_key = |own: &Backend| {
            if *own == Backend::Slurm { task.slurm.is_some() } else { task.kubernetes.is_some() }
        };
        let schedulers = allowed.iter().copied().filter(|own| own.is_scheduler());
        match schedulers.min_by_key(|own| (!configured.contains(own), !has_own_key(own))) {
            _ if profile.asks_for_local() => Backend::Local,
            Some(scheduler) if !allows_fleets || (self.fleets.is_empty() && !names_a_fleet) => scheduler,
            _ if profile.backends.is_none()
                && !names_a_fleet
                && self.fleets.is_empty()
                && configured.is_empty() =>
            {
                Backend::Local
            }
            _ => Backend::Remote,
        }
    }

    fn is_name_in_use(&self, name: &str) -> bool {
        self.runs.values().any(|run| run.record.name == name)
            || self.unrecorded.values().any(|run| run.name == name)
    }

    pub(super) fn plan_allocated_run(&self, record: &RunRecord, draft: &Draft) -> RunPlan {
        let task = &record.submission.task;
        RunPlan {
            name: record.name.clone(),
            backend: record.backend.to_string(),
            nodes: task.node_count(),
            resources: task.resources.to_string(),
            image: draft.record.request.scheduled(&draft.record.progress).image.clone(),
            placement: None,
            waiting: None,
            env: task.env.0.keys().cloned().collect(),
            notes: [task.notes(record.backend), draft.notes.clone()].concat(),
            name_in_use: self.is_name_in_use(&record.name),
            grows: None,
            scheduler: Some(draft.plan.clone()),
            purchase: PurchasePlan::default(),
        }
    }

    /// The plan, and the fleet as it would be while it grows for the run.
    pub(super) async fn plan_run(&mut self, record: &RunRecord) -> Result<(RunPlan, Option<CloudFleet>)> {
        let (task, mut grown) = (&record.submission.task, None);
        let (placement, waiting) = match self.preview(record) {
            Decision::Place(placement) => (Some(placement), None),
            Decision::Grow(growth) => {
                grown = self.planned_growth(record.id, task, *growth);
                (None, None)
            }
            Decision::Wait(reason) | Decision::Busy(reason) => (None, Some(reason)),
            Decision::Never(problem) => {
                if fabrun_plan::may_pass(&problem) {
                    self.look_again_at_idle_hosts(record);
                }
                return Err(problem.into());
            }
        };
        self.launcher(&record.submission, &record.name, &record.user, placement.as_ref()).await??;
        if let Some(fleet) = grown.as_ref().and_then(|rental| self.fleets.get(rental.name())) {
            self.launcher_with(
                &record.submission,
                &record.name,
                &record.user,
                Some(fleet),
                ImageNeeds::default(),
            )
            .await??;
        }
        let mut notes = task.notes(record.backend);
        notes.extend(placement.iter().flat_map(|placement| placement.notes.clone()));
        let fleet = placement.as_ref().and_then(|placement| self.fleets.get(placement.fleet.as_ref()?));
        if let Some(deadline) = fleet.and_then(|fleet| self.rental_of(fleet)?.record.deadline()) {
            let left = fabrun_protocol::span((deadline - fabrun_protocol::now()).max(0) / 1000);
            notes.push(format!("the fleet reaches its `ttl` in {left}, which ends the run"));
        }
        if record.backend != Backend::Local {
            let unsupported = self
                .config
                .backends()
                .map(|backend| backend.backend())
                .filter(|backend| !backend.is_cloud() && !backend.is_scheduler());
            notes.extend(
                unsupported.map(|name| format!("the `{name}` backend in config.yml is not supported yet")),
            );
        }
        let in_docker = placement.as_ref().is_some_and(|placement| placement.runtime == Runtime::Docker);
        let default_image =
            || in_docker.then(|| self.config.default_image(image_needs(task, placement.as_ref())).to_owned());
        let plan = RunPlan {
            name: record.name.clone(),
            backend: placement.as_ref().and_then(Placement::backend).unwrap_or(record.backend).to_string(),
            nodes: task.node_count(),
            resources: task.resources.to_string(),
            image: task.image.clone().or_else(default_image),
            placement,
            waiting,
            env: task.env.0.keys().cloned().collect(),
            notes,
            name_in_use: self.is_name_in_use(&record.name),
            grows: None,
            scheduler: None,
            purchase: PurchasePlan::default(),
        };
        Ok((plan, grown))
    }

    /// The user may be about to correct something on one of them. An inventory disturbs a busy host.
    fn look_again_at_idle_hosts(&mut self, record: &RunRecord) {
        let (owners, named) = (self.host_owners(), &record.submission.task.profile.fleets);
        let is_allowed = |fleet: &&Fleet| {
            record.backend != Backend::Local
                && named.as_ref().is_none_or(|all| all.iter().any(|own| own.name == fleet.name))
        };
        let members =
            self.fleets.values().filter(is_allowed).flat_map(|fleet| &fleet.members).map(|member| member.id);
        let idle = members
            .filter(|id| !owners.contains_key(id))
            .chain((record.backend == Backend::Local).then_some(LOCAL_HOST));
        for id in Vec::from_iter(idle.filter(|id| self.hosts.get(id).is_some_and(|host| host.is_connected())))
        {
            self.connect(id);
        }
    }

    pub async fn knows_run(&self, id: Uuid) -> Result<bool> {
        Ok(self.runs.contains_key(&id)
            || self.store.finished_run(&id.to_string()).await?.is_some_and(|run| run.id == id))
    }

    /// A run on a scheduler comes with its `draft`.
    pub async fn submit(&mut self, record: RunRecord, draft: Option<Draft>) -> Result<Uuid> {
        if self.knows_run(record.id).await? {
            return Ok(record.id);
        }
        self.store.check_lease()?;
        if self.has_check(record.id) {
            return Err(conflict("a check has this id", "leave `id` out, or make a new one"));
        }
        if draft.is_none() {
            let (_, grown) = self.plan_run(&record).await?;
            refuse_offline(record.submission.offline && grown.is_some())?;
        }
        if self.is_name_in_use(&record.name) {
            let fix = "stop it first, choose another name with -n, or pass --force to replace it";
            return Err(conflict(format!("the run {} has not finished", record.name), fix));
        }
        let (id, run) = (record.id, Run::submitted(record));
        if let Some(missing) = run.uploads().find(|id| !uploads::path(&self.home.uploads(), *id).exists()) {
            return Err(Problem::new(format!("there is no upload {missing}"), "apply the file again").into());
        }
        // A host that refused a key earlier may take it now that the user is here with an agent.
        let away = self.hosts.iter().filter(|(_, host)| host.failure().is_some() && host.inventory.is_some());
        for host in away.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.engine.connect(host, self.hosts[&host].route.clone());
        }
        self.schedulers.prompt();
        self.adopt_run(run);
        // A submission that was cut off between its two records may have left the first.
        match (draft, self.allocations.contains_key(&id)) {
            (Some(_), true) => {
                self.runs.remove(&id);
                return Err(conflict(
                    "an earlier try at this submission is being withdrawn",
                    "apply the file again",
                ));
            }
            (Some(draft), false) => self.adopt_allocation(draft.record, false),
            (None, _) => {}
        }
        self.move_queue();
        // The submission and its placement go to disk together, and only then is it acknowledged.
        self.unsettled_runs.remove(&id);
        if let Err(error) = self.settle_run(id).await {
            self.runs.remove(&id);
            self.board.write().expect("no holder of this lock panics").remove(&id);
            self.unsettled_runs.insert(id);
            return Err(error.context("the run cannot be recorded"));
        }
        self.settle().await;
        Ok(id)
    }

    pub(super) fn adopt_run(&mut self, run: Run) {
        if run.record.backend == Backend::Local {
            self.know_local_host();
        }
        self.unsettled_runs.insert(run.record.id);
        self.runs.insert(run.record.id, run);
    }

    /// All of them, or after an error none. It takes effect as they settle.
    pub(super) async fn record_stops(&mut self, runs: &[Uuid], abort: bool, user: &str) -> Result<()> {
        let stop = |run: &Run| {
            let (id, at) =
                (run.record.id, run.record.user_stop.map_or_else(fabrun_protocol::now, |earlier| earlier.at));
            let action = if abort { "run.aborted" } else { "run.stopped" };
            let view = run.view(&self.hosts, self.allocations.get(&id));
            ((id, UserStop { abort, at }), NewEvent::done_to_run(Some(user), action, &view, ""))
        };
        let is_news = |run: &&Run| run.record.user_stop.is_none_or(|earlier| abort && !earlier.abort);
        let (stops, events): (Vec<_>, Vec<_>) =
            runs.iter().filter_map(|id| self.runs.get(id)).filter(is_news).map(stop).unzip();
        self.store.save_stops(&stops, &events).await.context("the request to stop cannot be recorded")?;
        for (id, stop) in stops {
            self.runs.entry(id).and_modify(|run| run.record.user_stop = Some(stop));
        }
        self.unsettled_runs.extend(runs);
        Ok(())
    }

    pub async fn stop_run(&mut self, id: Uuid, abort: bool, user: &str) -> Result<()> {
        self.record_stops(&[id], abort, user).await?;
        self.stop_unrecorded_run(id, abort);
        self.schedulers.prompt();
        self.settle().await;
        Ok(())
    }

    pub(super) fn log_stalled(&mut self, job: JobId, why: Option<String>) {
        let Some(run) = self.runs.get_mut(&job.run).filter(|run| run.job_id(job.rank as usize) == job) else {
            return;
        };
        if run.stalled_logs.remove(&job.rank) != why {
            self.unsettled_runs.insert(job.run);
        }
        run.stalled_logs.extend(why.map(|why| (job.rank, why)));
    }

    pub(super) fn job_changed(&mut self, job: JobId, state: JobState) {
        if let Some(run) = self.runs.get_mut(&job.run).filter(|run| run.job_id(job.rank as usize) == job) {
            run.update_job(job.rank as usize, state);
            self.unsettled_runs.insert(job.run);
        } else {
            self.check_job_changed(job, state);
        }
    }

    pub fn open_stream(
        &self,
        role: &'static str,
        id: Uuid,
        rank: usize,
    ) -> Option<impl Future<Output = Result<AgentProcess, Failure>> + use<>> {
        let run = self.runs.get(&id)?;
        let (node, job) = (run.record.attempt.as_ref()?.placement.nodes.get(rank)?, run.job_id(rank));
        let in_slurm_job =
            self.allocations.get(&id).and_then(|own| Some((own.record.id, own.route_to(&node.name)?)));
        Some(match in_slurm_job {
            Some((folder, route)) => self.engine.open_stream(role, Some(route), folder, job),
            None => self.engine.open_stream(
                role,
                self.hosts.get(&node.host).map(|host| host.route.clone()),
                node.host,
                job,
            ),
        })
    }

    /// The outer error is the database's, and the inner one the user's.
    pub(super) async fn launcher(
        &self,
        submission: &Submission,
        name: &str,
        user: &str,
        placement: Option<&Placement>,
    ) -> Result<Result<Launcher, Problem>> {
        let fleet = placement.and_then(|placement| self.fleets.get(placement.fleet.as_ref()?));
        self.launcher_with(submission, name, user, fleet, image_needs(&submission.task, placement)).await
    }

    pub(super) async fn launcher_with(
        &self,
        submission: &Submission,
        name: &str,
        user: &str,
        fleet: Option<&Fleet>,
        needs: ImageNeeds,
    ) -> Result<Result<Launcher, Problem>> {
        let (no_env, image) = (Env::default(), self.config.default_image(needs));
        let (secrets, env) = (
            self.secrets_for(&submission.task, user, fleet).await?,
            fleet.map_or(&no_env, |own| &own.spec.env),
        );
        Ok(secrets.and_then(|secrets| Launcher::new(submission, name, env, &secrets, image)))
    }

    /// Decides, records, and then acts, for one run. After an error nothing has been done.
    pub(super) async fn settle_run(&mut self, id: Uuid) -> Result<()> {
        self.keep_from_starting_again(id);
        self.place_allocated_run(id);
        self.record_allocation(id).await?;
        self.drive_run(id).await?;
        self.direct_allocation(id).await?;
        if let Some(pause) = self.resubmit(id).or_else(|| self.runs.get(&id)?.pause()) {
            self.set_alarm(id, pause);
        }
        self.settle_unrecorded_run(id).await
    }

    /// A job that a scheduler had taken by the time of the backup is followed, and so runs only once.
    fn keep_from_starting_again(&mut self, id: Uuid) {
        let is_taken = self.allocations.get(&id).is_some_and(|own| own.record.progress.job.is_some());
        if let Some(run) = self
            .runs
            .get_mut(&id)
            .filter(|run| run.is_from_backup() && run.record.attempt.is_none() && !is_taken)
        {
            run.rejection = Some(super::restore::NOT_STARTED.into());
        }
    }

    async fn drive_run(&mut self, id: Uuid) -> Result<()> {
        self.end_jobs_of_lost_instances(id).await;
        self.give_up_on_absent_hosts(id);
        self.leave_logs_on_hosts(id);
        self.limit_wait(id);
        if let Some(delay) = self.weigh_silences(id).await {
            self.set_alarm(id, delay);
        }
        let wants = self.next_wants(id).await?;
        let Some(run) = self.runs.get(&id) else { return Ok(()) };
        let mut view = run.view(&self.hosts, self.allocations.get(&id));
        let case = run.hold_for_diagnosis(&mut view);
        if view.status == RunStatus::Failed && run.policy().is_some() {
            self.restart(id, &view).await?;
            view = self.runs[&id].view(&self.hosts, self.allocations.get(&id));
        }
        let (run, allocation) =
            (self.runs.get_mut(&id).expect("it was there just now"), self.allocations.get(&id));
        allocation.into_iter().for_each(|own| {
            own.hold_until_released(&mut view, run.record.user_stop.is_some_and(|stop| stop.abort))
        });
        let is_finished = view.status.is_finished();

        let mut changes = run.unrecorded.clone();
        let before = self.board.read().expect("no holder of this lock panics").get(&id).cloned();
        changes.events.extend(run_events::between(before.as_deref(), &view, changes.submitted));
        self.store.save_run(&run.record, &changes, is_finished.then_some(&view)).await?;
        run.unrecorded = Default::default();
        if let Some(case) = case.filter(|_| !std::mem::replace(&mut run.is_diagnosing, true)) {
            let _ = self.errands.send(Errand::Diagnosis(Box::new(case)));
        }

        let hosts: Vec<_> = run.hosts().collect();
        let is_leased = run.peer_heartbeat().is_some_and(|terms| terms.is_leased);
        for (rank, asked, want) in wants {
            run.asked[rank] = Some(asked);
            self.engine.want(hosts[rank], run.job_id(rank), want);
            if is_leased {
                self.engine.lease(hosts[rank], run.job_id(rank));
            }
        }
        // A pod that is being deleted waits to hear that its log is safe.
        for rank in changes.jobs.into_iter().map(|rank| rank as usize).filter(|_| allocation.is_some()) {
            if run.record.attempt.as_ref().is_some_and(|attempt| attempt.jobs[rank].phase == Phase::Ended) {
                self.engine.release(hosts[rank], run.job_id(rank));
            }
        }
        if is_finished {
            for (rank, host) in hosts.into_iter().enumerate() {
                self.engine.release(host, run.job_id(rank));
            }
            // A script may have submitted one upload with several runs.
            for upload in self.runs.remove(&id).iter().flat_map(Run::uploads) {
                if !self.runs.values().flat_map(Run::uploads).any(|other| other == upload) {
                    let _ = std::fs::remove_file(uploads::path(&self.home.uploads(), upload));
                }
            }
            self.queue_may_move = true;
        }
        self.publish(view);
        Ok(())
    }

    pub(super) fn publish(&self, view: RunView) {
        let id = view.id;
        let mut board = self.board.write().expect("no holder of this lock panics");
        if view.status.is_finished() {
            board.remove(&id);
        } else if board.get(&id).is_none_or(|published| **published != view) {
            board.insert(id, Arc::new(view));
        }
        self.logs.notify(id);
    }

    async fn end_jobs_of_lost_instances(&mut self, id: Uuid) {
        let Some(run) = self.runs.get(&id) else { return };
        let placement = run.record.attempt.as_ref().map(|attempt| &attempt.placement);
        let Some(fleet) =
            placement.filter(|placement| placement.cloud.is_some()).and_then(|own| own.fleet.as_ref())
        else {
            return;
        };
        let rental = self.fleets.get(fleet).and_then(|fleet| self.rental_of(fleet));
        let has_expired = rental.and_then(|tended| tended.record.ending) == Some(Ending::Expired);
        let error = if has_expired {
            format!("the fleet {fleet} reached its `ttl`")
        } else {
            "its instance has ended".to_owned()
        };
        // One that has been given back, or is shutting down, may still be running its job.
        let is_unconfirmed = run.needs_certainty()
            && !has_expired
            && rental.is_some_and(|tended| tended.record.leaving().next().is_some());
        let is_live = |rank: usize| run.gang().is_some_and(|gang| gang.jobs[rank].phase != Phase::Ended);
        let lost =
            run.hosts().enumerate().filter(|(rank, host)| !self.hosts.contains_key(host) && is_live(*rank));
        for (rank, _) in lost.collect::<Vec<_>>() {
            let state = JobState { is_lost: !has_expired, phase: Phase::Ending, ..JobState::lost(&error) };
            self.runs.entry(id).and_modify(|run| run.update_job(rank, state));
            match is_unconfirmed {
                true => self.set_alarm(id, std::time::Duration::from_millis(500)),
                false => self.close_lost_job(id, rank).await,
            }
        }
    }

    /// A job on a host that is out of reach may well be running, so only `--abort` ends the wait for
    /// it. Should the host come back, the engine kills the job and fetches the rest of its log.
    fn give_up_on_absent_hosts(&mut self, id: Uuid) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let Some(stop) = run.record.user_stop.filter(|stop| stop.abort) else { return };
        for (rank, host) in run.hosts().enumerate().collect::<Vec<_>>() {
            let is_away = match self.allocations.get(&id).filter(|_| run.record.backend == Backend::Slurm) {
                Some(allocation) => allocation.failure.is_some(),
                None => self.hosts.get(&host).is_none_or(|host| host.failure().is_some()),
            };
            if is_away {
                let warnings =
                    vec!["the host was out of reach, so the job may still be running there".into()];
                let stop = Some(Stop { cause: StopCause::Ordered, at: stop.at });
                run.update_job(rank, JobState { phase: Phase::Ended, stop, warnings, ..JobState::default() });
            }
        }
    }

    /// A stopped run does not wait for room on the server. A pod or a rented node may take the log along, so
    /// there it takes an abort.
    fn leave_logs_on_hosts(&mut self, id: Uuid) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let (Some(stop), Some(attempt)) = (run.record.user_stop, &run.record.attempt) else { return };
        let may_leave =
            stop.abort || (attempt.placement.cloud.is_none() && attempt.placement.scheduled.is_none());
        let waiting = attempt
            .jobs
            .iter()
            .enumerate()
            .filter(|(_, job)| may_leave && job.awaits_room && job.phase != Phase::Ended);
        for (rank, mut state) in Vec::from_iter(waiting.map(|(rank, job)| (rank, job.clone()))) {
            state
                .warnings
                .push("its last output is still on its host, and is fetched once the server has room".into());
            run.update_job(rank, JobState { phase: Phase::Ended, ..state });
        }
    }

    /// What the engine has yet to be asked, by rank.
    async fn next_wants(&mut self, id: Uuid) -> Result<Vec<(usize, Asked, OfferQuery)>> {
        // A Slurm job's conductor gives the orders there.
        let run = self.runs.get(&id).filter(|run| run.record.backend != Backend::Slurm);
        let Some((run, attempt)) = run.and_then(|run| Some((run, run.record.attempt.as_ref()?))) else {
            return Ok(Vec::new());
        };
        let needs_launcher = run.launcher.is_none() && attempt.jobs.iter().any(|job| job.ports.is_none());
        let new_launcher = match needs_launcher {
            true => Some(
                self.launcher(
                    &run.record.submission,
                    &run.record.name,
                    &run.record.user,
                    Some(&attempt.placement),
                )
                .await?,
            ),
            false => None,
        };
        let run = self.runs.get_mut(&id).expect("it was there just now");
        let wants = new_launcher.transpose().and_then(|launcher| {
            run.launcher = run.launcher.take().or(launcher);
            run.wants()
        });
        Ok(wants.or_else(|problem| {
            // Such as a secret that was deleted while the run was queued.
            run.fail_before_start(&problem);
            run.wants()
        })?)
    }
}
