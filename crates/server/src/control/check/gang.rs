//! A check's jobs: one on each node, set up as training's would be, which only wait. Each test is a
//! command that the server runs in them over their own SSH, so an image is pulled and started once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use fabrun_engines::Want;
use fabrun_host::job_shell::{HELPER, JobShell, new_key_seed};
use fabrun_plan::{Capacity, Decision};
use fabrun_protocol::api::Submission;
use fabrun_protocol::check::CheckRequest;
use fabrun_protocol::job::{CHECK_ATTEMPTS, JobId, JobState, Phase, Ports};
use fabrun_protocol::placement::{PlacedNode, Placement};
use fabrun_providers::{AgentProcess, Exit};
use fabrun_spec::{FabricPolicy, Resources, Runtime, Task};
use futures_util::future::join_all;
use tokio::io::AsyncReadExt;

use super::super::{Control, Controller};
use super::inspection::Inspection;
use super::{Job, programs};

pub const NAME: &str = "check";
/// For pulling an image.
const START_TIMEOUT: Duration = Duration::from_secs(3600);
const END_TIMEOUT: Duration = Duration::from_secs(15);
/// Ends the jobs of a server that has gone, so that a rented node can count as idle again.
const LIFETIME_SECONDS: u64 = 2400;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const MAX_OUTPUT_BYTES: u64 = 16 << 20;

pub struct Member {
    pub placed: PlacedNode,
    pub ports: Ports,
    shell: JobShell,
    _connection: Exit,
    is_lost: AtomicBool,
}

/// By node.
pub struct Gang {
    pub members: BTreeMap<usize, Member>,
    pub placement: Placement,
}

pub struct Output {
    pub text: String,
    /// Unset if it ran to its end and succeeded.
    pub failure: Option<String>,
}

impl Member {
    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Relaxed)
    }

    pub async fn run(&self, script: &str, timeout: Duration) -> Output {
        let (writer, reader) = tokio::io::duplex(64 * 1024);
        let (script, mut bytes) = (format!("exec 2>&1\n{script}"), Vec::new());
        let run =
            tokio::time::timeout(timeout, self.shell.run(Some(&script), false, tokio::io::empty(), writer));
        let (code, _) =
            tokio::join!(run, async { reader.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await });
        let failure = match code {
            Ok(Ok(0)) => None,
            // As `timeout` exits.
            Err(_) | Ok(Ok(124)) => Some("it did not finish in time".into()),
            Ok(Ok(code)) => Some(format!("it exited with code {code}")),
            Ok(Err(error)) => {
                self.is_lost.store(true, Ordering::Relaxed);
                Some(format!("{error:#}"))
            }
        };
        Output { text: String::from_utf8_lossy(&bytes).into_owned(), failure }
    }
}

/// Of the user's task, only what makes its surroundings.
pub fn submission(request: &CheckRequest) -> Submission {
    let Task {
        image, python, nvcc, user, privileged, registry_auth, env, volumes, fabric, resources, ..
    } = request.task.clone();
    let commands = vec![format!("exec {HELPER} probe hold")];
    // A fleet with no fabric can still be checked.
    let fabric = fabric.filter(|policy| *policy != FabricPolicy::Require);
    let task = Task {
        image,
        python,
        nvcc,
        user,
        privileged,
        registry_auth,
        env,
        volumes,
        fabric,
        commands,
        resources: Resources { shm_size: resources.shm_size, ..Resources::default() },
        ..Task::default()
    };
    Submission { id: request.id, origin: request.origin.clone(), ..Submission::of(task) }
}

impl Inspection {
    /// Starts a job on each remaining node. `None` if too few could be started.
    pub async fn start_gang(&mut self) -> Option<Gang> {
        let mut submission = submission(&self.request);
        let may_do_without = self.is_automatic || submission.task.image.is_none();
        let mut result = self.try_gang(&submission, None).await;
        let was_in_docker = self.report.image.is_some() || submission.task.image.is_some();
        if let (Err(error), true) = (&result, may_do_without && was_in_docker) {
            let said = format!("the tests ran as plain processes, and not in an image: {error:#}");
            // Training would not start in it either. That is no reason to keep new nodes out.
            match self.is_automatic {
                true => self.report.notes.push(said),
                false => self
                    .report
                    .problems
                    .push(format!("{said}; name training's image with --image, or its task with -f")),
            }
            self.control.end_check_jobs(&self.report.fleet).await;
            submission.task =
                Task { env: submission.task.env, commands: submission.task.commands, ..Task::default() };
            result = self.try_gang(&submission, Some(Runtime::Process)).await;
        }
        result
            .inspect_err(|error| {
                self.report.problems.push(format!("the tests could not be started: {error:#}"))
            })
            .ok()
    }

    async fn try_gang(&mut self, submission: &Submission, runtime: Option<Runtime>) -> Result<Gang> {
        self.gangs += 1;
        let (control, fleet) = (self.control.clone(), self.report.fleet.clone());
        self.report.image = None;
        let placement = self.prepare(&mut *control.read().await, submission.clone(), runtime).await?;
        let is_settled = |now: &Controller, job: &Job| {
            job.state.phase >= Phase::Ready
                || now.hosts.get(&job.host).is_none_or(|host| host.failure().is_some())
        };
        let all_settled = |now: &Controller| now.check_jobs(&fleet).iter().all(|job| is_settled(now, job));
        let wait = async {
            while !all_settled(&*control.read().await) {
                let detail =
                    control.read().await.check_jobs(&fleet).iter().find_map(|job| job.state.detail.clone());
                self.announce(format!(
                    "that jobs start{}",
                    detail.map(|detail| format!(" ({detail})")).unwrap_or_default()
                ))
                .await;
                control.wait_until(PROGRESS_INTERVAL, all_settled).await;
            }
        };
        let _ = tokio::time::timeout(START_TIMEOUT, wait).await;

        let mut controller = control.read().await;
        let jobs: Vec<_> =
            controller.check_jobs(&fleet).iter().map(|job| (job.host, job.id, job.state.clone())).collect();
        let ports: Vec<_> = jobs.iter().map(|(.., state)| state.ports.unwrap_or_default()).collect();
        let start =
            fabrun_engines::StartOrder::from(fabrun_plan::start(&submission.task, &placement, &ports));
        let joins = jobs.into_iter().map(|(host, id, state)| {
            let is_ready = state.phase == Phase::Ready && controller.hosts.contains_key(&host);
            let opening = is_ready.then(|| {
                controller.engine.want(host, id, OfferQuery::Started(start.clone()));
                controller.engine.open_stream("relay", Some(controller.hosts[&host].route.clone()), host, id)
            });
            async move {
                let error =
                    state.exit.and_then(|exit| exit.error).unwrap_or("its job did not get ready".into());
                let AgentProcess { input, output, exit, .. } = opening.context(error)?.await?;
                anyhow::Ok((JobShell::connect(tokio::io::join(output, input), None).await?, exit))
            }
        });
        let joins: Vec<_> = joins.collect();
        drop(controller);

        let (mut members, mut faults) = (BTreeMap::new(), Vec::new());
        for ((placed, ports), joined) in placement.nodes.iter().cloned().zip(ports).zip(join_all(joins).await)
        {
            let Some(node) = self.hosts.iter().position(|host| *host == placed.host) else { continue };
            match joined {
                Ok((shell, connection)) => {
                    let is_lost = AtomicBool::new(false);
                    members.insert(node, Member { placed, ports, shell, _connection: connection, is_lost });
                }
                Err(error) => faults.push((node, format!("{error:#}"))),
            }
        }
        if members.is_empty() {
            return Err(anyhow!(faults.pop().map(|(_, fault)| fault).unwrap_or_default()));
        }
        self.was_disturbed |= !faults.is_empty();
        self.blame(
            faults.into_iter().map(|(node, fault)| (node, format!("a job cannot start: {fault}"))).collect(),
        );
        Ok(Gang { members, placement })
    }

    fn place_on_fleet(
        &mut self,
        controller: &Controller,
        task: &mut Task,
        runtime: Option<Runtime>,
    ) -> Result<Placement> {
        let mut fleet = controller.fleet_capacity(controller.fleet(&self.report.fleet)?);
        fleet.hosts.retain(|host| self.remaining.iter().any(|node| self.hosts[*node] == host.id));
        ensure!(fleet.hosts.len() == self.remaining.len(), "a host has left the fleet");
        // Rented machines of two types are never in one gang. The newest are the least known.
        let instance_type = |host: &fabrun_plan::HostCapacity<'_>| {
            host.rented.map(|rented| rented.offer.machine.instance_type.clone())
        };
        let newest =
            fleet.hosts.iter().max_by_key(|host| controller.awaits_check(host.id)).and_then(instance_type);
        for other in fleet.hosts.extract_if(.., |host| instance_type(host) != newest) {
            for node in self.remaining.extract_if(.., |node| self.hosts[*node] == other.id) {
                self.report.nodes[node]
                    .evidence
                    .push("it is another kind of machine than those that were tested".into());
            }
        }
        fleet.hosts.iter_mut().for_each(|host| (host.cordon, host.findings) = (None, Vec::new()));
        fleet.cloud.iter_mut().for_each(|cloud| (cloud.room, cloud.buying) = (0, None));
        (fleet.runtime, task.nodes) = (runtime.or(fleet.runtime), Some(fleet.hosts.len() as u32));
        match (Capacity { fleets: vec![fleet], ..Capacity::default() }).place_on_fleets(NAME, task) {
            Decision::Place(placement) => Ok(placement),
            Decision::Never(problem) => Err(problem.into()),
            Decision::Busy(why) | Decision::Wait(why) => Err(anyhow!(why)),
            Decision::Grow(_) => Err(anyhow!("the fleet has too few nodes")),
        }
    }

    fn place_on_granted_nodes(&self, controller: &Controller, task: &mut Task) -> Result<Placement> {
        let mut nodes = controller.granted_nodes(self.request.id).context("a node has stopped answering")?;
        nodes.retain(|own| self.remaining.iter().any(|node| self.hosts[*node] == own.host));
        task.nodes = Some(nodes.len() as u32);
        Ok(controller.place_on(self.request.id, task, &nodes)?)
    }

    /// Places the remaining nodes as a run would be, and has each get a job ready.
    async fn prepare(
        &mut self,
        controller: &mut Controller,
        mut submission: Submission,
        runtime: Option<Runtime>,
    ) -> Result<Placement> {
        let placement = match controller.allocations.contains_key(&self.request.id) {
            true => self.place_on_granted_nodes(controller, &mut submission.task),
            false => self.place_on_fleet(controller, &mut submission.task, runtime),
        }?;
        let user = controller.checks.get(&self.report.fleet).map_or("", |check| &check.user);
        let (launcher, key) =
            (controller.launcher(&submission, NAME, user, Some(&placement)).await??, new_key_seed());
        for (rank, node) in (0..).zip(&placement.nodes) {
            let id = JobId { run: submission.id, attempt: CHECK_ATTEMPTS + self.gangs, rank };
            let mut spec = launcher.job_spec(&placement, id, &key)?;
            // The server reads NCCL's lines itself, from each test's output.
            (spec.monitor, spec.may_lead, spec.max_duration_seconds) = (None, true, Some(LIFETIME_SECONDS));
            spec.shell = Some("/bin/sh".into());
            spec.env.extend(programs::variables());
            self.report.image = spec
                .container
                .as_ref()
                .map(|container| container.image.clone())
                .or(placement.scheduled.as_ref().and_then(|own| own.image.clone()));
            controller.engine.want(node.host, id, OfferQuery::Prepared(Arc::new(spec)));
            let job = Job { host: node.host, id, state: JobState::default() };
            controller.checks.entry(self.report.fleet.clone()).and_modify(|check| check.jobs.push(job));
        }
        Ok(placement)
    }
}

impl Controller {
    fn check_jobs(&self, fleet: &str) -> &[Job] {
        self.checks.get(fleet).map_or(&[], |check| &check.jobs)
    }
}

impl Control {
    /// Waits for them, so that the next run finds the GPUs free.
    pub(super) async fn end_check_jobs(&self, fleet: &str) {
        let mut controller = self.read().await;
        let jobs: Vec<_> = controller.check_jobs(fleet).iter().map(|job| (job.host, job.id)).collect();
        jobs.iter().for_each(|(host, id)| controller.engine.release(*host, *id));
        drop(controller);
        let is_gone = |now: &Controller, job: &Job| {
            job.state.phase == Phase::Ended
                || now.hosts.get(&job.host).is_none_or(|host| !host.is_connected())
        };
        self.wait_until(END_TIMEOUT, |now| now.check_jobs(fleet).iter().all(|job| is_gone(now, job))).await;
        self.read().await.checks.entry(fleet.to_owned()).and_modify(|check| check.jobs.clear());
        jobs.first().iter().for_each(|(_, id)| self.logs.remove(id.run));
    }
}
