//! `fabrun check`. The controller holds the hosts, and acts on the report; a worker does the rest.
//! Nothing of a check is stored but its cordons: a new server kills its jobs,
//! and checks again the nodes that still wait for one.

mod findings;
mod gang;
mod granted;
mod inspection;
mod programs;
mod reach;
mod rounds;

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use anyhow::Result;
use fabrun_protocol::check::{
    CheckProgress, CheckReport, CheckRequest, CheckedNode, Cordon, Method, NodeStatus,
};
use fabrun_protocol::job::{JobId, JobState};
use fabrun_protocol::placement::HostId;
use futures_util::FutureExt;
use tokio::sync::Notify;
use uuid::Uuid;

use self::inspection::Inspection;
use super::fleets::Fleet;
use super::{Control, Controller, Errand};
use crate::access::Caller;
use crate::refusal::{conflict, not_found};
use crate::store::NodeConditions;

pub struct Check {
    request: CheckRequest,
    /// Whose secrets its task may use.
    user: String,
    /// Empty once it has ended.
    hosts: Vec<HostId>,
    /// The new nodes that it was started for, if nobody asked for it.
    newcomers: Vec<HostId>,
    /// On a scheduler, what stands for a fleet: at first with no members, and then with the granted nodes.
    granted: Option<Fleet>,
    activity: String,
    jobs: Vec<Job>,
    cancel: Arc<Notify>,
    report: Option<CheckReport>,
    /// The check that this one followed, whose caller may not have seen its end yet.
    earlier: Option<CheckProgress>,
}

impl Check {
    fn progress(&self) -> CheckProgress {
        let is_waiting = self.granted.as_ref().is_some_and(|fleet| fleet.members.is_empty());
        let activity = format!("{} {}", if is_waiting { "waiting:" } else { "checking" }, self.activity);
        CheckProgress { id: self.request.id, activity, report: self.report.clone() }
    }
}

struct Job {
    host: HostId,
    id: JobId,
    state: JobState,
}

impl Controller {
    fn running_check(&self, fleet: &str) -> Option<&Check> {
        self.checks.get(fleet).filter(|check| check.report.is_none())
    }

    pub(super) fn hosts_held_for_checks(&self) -> impl Iterator<Item = HostId> {
        let waiting =
            self.standings.iter().filter(|(_, standing)| standing.awaits_check).map(|(host, _)| *host);
        self.checks.values().flat_map(|check| check.hosts.iter().copied()).chain(waiting)
    }

    pub(super) fn check_activity(&self, fleet: &str) -> Option<String> {
        self.running_check(fleet).map(|check| format!("checking {}", check.activity))
    }

    /// What the fleet is doing, if it has new nodes that have yet to pass.
    pub(super) fn awaited_check(&self, name: &str) -> Option<String> {
        let has_newcomers = self.fleets.get(name)?.members.iter().any(|member| self.awaits_check(member.id));
        has_newcomers.then(|| self.check_activity(name).unwrap_or("checking the new nodes".into()))
    }

    pub fn check_progress(&self, fleet: &str) -> Result<CheckProgress> {
        let created_at = fabrun_protocol::timestamp(self.checked_fleet(fleet)?.created_at);
        let is_of_this_fleet =
            |check: &&Check| check.report.as_ref().is_none_or(|report| report.finished_at >= created_at);
        let check = self.checks.get(fleet).filter(is_of_this_fleet).ok_or_else(|| {
            not_found(
                format!("this server has not checked the fleet {fleet}"),
                format!("run `fabrun check {fleet}`"),
            )
        })?;
        Ok(check.progress())
    }

    /// Starts the check, unless this same request already has.
    async fn ask_for_check(
        &mut self,
        fleet: &str,
        request: CheckRequest,
        user: &str,
    ) -> Result<CheckProgress> {
        let earlier = self.checks.get(fleet).and_then(|check| check.earlier.as_ref());
        if let Some(earlier) = earlier.filter(|earlier| earlier.id == request.id) {
            return Ok(earlier.clone());
        }
        if self.checks.get(fleet).is_none_or(|check| check.request.id != request.id) {
            self.refresh_config()?;
            self.fleet(fleet)?;
            if self.running_check(fleet).is_some() {
                return Err(conflict(
                    format!("the fleet {fleet} is being checked now"),
                    "wait until `fabrun fleet` no longer says so",
                ));
            }
            // Such as a secret that does not exist.
            self.launcher(&gang::submission(&request), gang::NAME, user, None).await??;
            self.start_check(fleet, (request, user.to_owned()), Vec::new());
        }
        self.check_progress(fleet)
    }

    pub fn cancel_check(&self, fleet: &str, caller: &Caller) -> Result<()> {
        let owner = self.checked_fleet(fleet).map_or(&caller.user, |fleet| &fleet.user);
        caller.check_owns(owner, format_args!("the check of {fleet}"))?;
        self.running_check(fleet)
            .iter()
            .filter(|check| check.newcomers.is_empty())
            .for_each(|check| check.cancel.notify_one());
        Ok(())
    }

    /// Cancels those that have lost a host, and starts those that new nodes wait for.
    pub(super) fn tend_checks(&mut self) {
        for check in self.checks.values() {
            if check.hosts.iter().any(|host| !self.hosts.contains_key(host)) {
                check.cancel.notify_one();
            }
        }
        if self.standings.is_empty() {
            return;
        }
        let due = self.fleets.values().filter(|fleet| self.running_check(&fleet.name).is_none()).filter_map(
            |fleet| {
                let newcomers: Vec<_> = fleet
                    .members
                    .iter()
                    .map(|member| member.id)
                    .filter(|host| self.awaits_check(*host))
                    .collect();
                // Nodes that were bought for a run are checked in its image, which they need anyway.
                let run = self
                    .rental_of(fleet)?
                    .bought_for
                    .and_then(|run| self.runs.get(&run))
                    .map(|run| &run.record);
                let user = run.map_or(&fleet.user, |run| &run.user).clone();
                let (task, origin) = run
                    .map(|run| (run.submission.task.clone(), run.submission.origin.clone()))
                    .unwrap_or_default();
                // A server that is offline would only find that they do not answer.
                newcomers.iter().any(|host| self.hosts[host].is_connected()).then(|| {
                    (
                        fleet.name.clone(),
                        (
                            CheckRequest {
                                id: Uuid::new_v4(),
                                task,
                                origin,
                                method: None,
                                scheduler_env: Default::default(),
                            },
                            user,
                        ),
                        newcomers,
                    )
                })
            },
        );
        for (fleet, request, newcomers) in due.collect::<Vec<_>>() {
            self.start_check(&fleet, request, newcomers);
        }
    }

    fn start_check(&mut self, fleet: &str, request: (CheckRequest, String), newcomers: Vec<HostId>) {
        let unrecorded = self.unrecorded.values().flat_map(|run| run.jobs.values().map(|(host, _)| *host));
        let busy: HashSet<_> = self.runs.values().flat_map(|run| run.hosts()).chain(unrecorded).collect();
        // A host that the user has cordoned may be under repair, but they may also want to know how it is.
        let is_free = |host: &HostId| {
            !busy.contains(host)
                && (newcomers.is_empty() || newcomers.contains(host) || self.cordon_of(*host).is_none())
        };
        let hosts = self.fleets[fleet].members.iter().map(|member| member.id).filter(is_free).collect();
        self.begin_check(fleet, request, hosts, newcomers, None);
    }

    fn begin_check(
        &mut self,
        fleet: &str,
        (request, user): (CheckRequest, String),
        hosts: Vec<HostId>,
        newcomers: Vec<HostId>,
        granted: Option<Fleet>,
    ) {
        let (jobs, cancel, report) = Default::default();
        let (activity, earlier) = ("the inventory".into(), self.checks.get(fleet).map(Check::progress));
        let check =
            Check { request, user, hosts, newcomers, granted, activity, jobs, cancel, report, earlier };
        self.checks.insert(fleet.to_owned(), check);
        let _ = self.errands.send(Errand::Check(fleet.to_owned()));
    }

    pub(super) fn check_job_changed(&mut self, id: JobId, state: JobState) {
        let check = self.checks.values_mut().find(|check| check.request.id == id.run);
        if let Some(job) = check.and_then(|check| check.jobs.iter_mut().find(|job| job.id == id)) {
            job.state = state;
        }
    }

    async fn finish_check(&mut self, fleet: &str, inspection: Inspection) {
        let is_void = inspection.is_void;
        let (hosts, mut report) = inspection.finish();
        let newcomers = self.checks.get(fleet).map(|check| check.newcomers.clone()).unwrap_or_default();
        let change = |host: HostId, standing: &mut NodeConditions| {
            if let Some(index) = hosts.iter().position(|own| *own == host).filter(|_| !is_void) {
                judge(standing, &report.nodes[index], &report, newcomers.contains(&host));
            }
        };
        // A scheduler's nodes are not fabrun's to cordon.
        let is_granted = self.checks.get(fleet).is_some_and(|check| check.granted.is_some());
        let present: Vec<_> =
            hosts.iter().copied().filter(|host| self.hosts.contains_key(host) && !is_granted).collect();
        if let Err(error) = self.change_standings(present, change).await {
            report.problems.push(format!("{error:#}"));
            report.passed = false;
        }
        if !is_void && let Err(error) = self.new_nodes_checked(fleet, &newcomers).await {
            report.problems.push(format!("{error:#}"));
        }
        for (node, host) in report.nodes.iter_mut().zip(hosts) {
            node.cordoned = self.cordon_of(host).is_some();
            if node.status == NodeStatus::Ok && self.cordon_of(host).is_some_and(|cordon| cordon.by_check) {
                let needs_nccl = self.standings[&host].was_faulted_with_nccl;
                let check = if needs_nccl { "a check with NCCL" } else { "a check" };
                node.evidence.push(format!("it is cordoned until {check} finds no problem in the fleet"));
            }
        }
        // One that was cut short says less than the one before it.
        if !is_void && let Err(error) = self.store.save_check_report(fleet, &report).await {
            tracing::error!("the report on {fleet} cannot be recorded: {error:#}");
        }
        self.checks
            .entry(fleet.to_owned())
            .and_modify(|check| (check.hosts, check.report) = (Vec::new(), Some(report)));
        self.unsettled_runs
            .extend(self.checks.get(fleet).filter(|_| is_granted).map(|check| check.request.id));
        self.queue_may_move = true;
        self.settle().await;
    }
}

/// A new node has to earn its place, so it is given back also for faults that may not be its own.
fn judge(standing: &mut NodeConditions, node: &CheckedNode, report: &CheckReport, is_new: bool) {
    let is_paired = report.pairs.iter().any(|pair| pair.instances.contains(&node.instance));
    let never_passed = is_new && is_paired && node.status != NodeStatus::Ok;
    let own_fault = node.evidence.first();
    let fault = own_fault
        .filter(|_| node.is_singled_out)
        .or(report.problems.first().filter(|_| is_new))
        .or(own_fault.filter(|_| never_passed));
    let used_nccl = report.method.is_some_and(Method::uses_nccl);
    let is_cleared = node.status == NodeStatus::Ok
        && report.problems.is_empty()
        && (used_nccl || !standing.was_faulted_with_nccl);
    standing.awaits_check &= !is_new;
    if standing.cordon.as_ref().is_some_and(|cordon| !cordon.by_check) {
        return;
    }
    if let Some(fault) = fault {
        standing.cordon = Some(Cordon { reason: format!("a check found: {fault}"), by_check: true });
        standing.was_faulted_with_nccl |= used_nccl && is_paired;
        standing.is_to_be_replaced |= is_new;
    } else if is_cleared {
        standing.lift_cordon();
    }
}

impl Control {
    pub(super) async fn work_on_check(self, fleet: String) {
        let granting = self.wait_for_granted_nodes(&fleet).await;
        let (mut inspection, cancel) = {
            let controller = self.read().await;
            let Some(check) = controller.checks.get(&fleet) else { return };
            (Inspection::new(self.clone(), &controller, &fleet, check), check.cancel.clone())
        };
        if let Err(why) = granting {
            inspection.abandon(&why);
            return self.read().await.finish_check(&fleet, inspection).await;
        }
        // Whatever goes wrong, the hosts must be let go.
        tokio::select! {
            result = AssertUnwindSafe(inspection.run()).catch_unwind() => if result.is_err() {
                inspection.abandon("the check broke down; the server's log says why");
            },
            () = cancel.notified() => {
                inspection.abandon("the check was cancelled, or the fleet changed while it ran");
                inspection.is_void = true;
            }
        }
        self.end_check_jobs(&fleet).await;
        self.read().await.finish_check(&fleet, inspection).await;
    }
}

#[cfg(test)]
mod tests {
    use fabrun_protocol::check::PairResult;

    use super::*;

    fn report(status: NodeStatus, method: Method, problem: Option<&str>) -> CheckReport {
        let node =
            CheckedNode { hostname: "a".into(), status, evidence: vec!["seen".into()], ..Default::default() };
        CheckReport {
            nodes: vec![node],
            method: Some(method),
            problems: problem.into_iter().map(str::to_owned).collect(),
            pairs: vec![PairResult {
                round: 1,
                hosts: ["a".into(), "b".into()],
                instances: [0, 1],
                busbw: None,
                error: None,
            }],
            ..CheckReport::default()
        }
    }

    #[test]
    fn a_cordon_stays_until_as_strong_a_check_passes() {
        let mut standing = NodeConditions { awaits_check: true, ..NodeConditions::default() };
        let together = Some("the all-reduce over 4 nodes failed");
        for (report, is_new, is_cordoned) in [
            (report(NodeStatus::Unknown, Method::Pytorch, None), true, true),
            (report(NodeStatus::Ok, Method::Pytorch, together), false, true),
            (report(NodeStatus::Ok, Method::Tcp, None), false, true),
            (report(NodeStatus::Ok, Method::NcclTests, None), false, false),
            (report(NodeStatus::Unknown, Method::Pytorch, together), false, false),
        ] {
            judge(&mut standing, &report.nodes[0], &report, is_new);
            assert_eq!(standing.cordon.is_some(), is_cordoned, "{report:?}");
        }
        assert_eq!(standing, NodeConditions::default());
    }
}
