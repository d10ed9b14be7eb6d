//! Nodes that Slurm or Kubernetes grants to a run or a check. A record is stored before the scheduler
//! is asked, and goes only once the scheduler has everything back.

mod drafts;
mod news;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use fabrun_engines::schedulers::{Node, Request, Wish};
use fabrun_host::job_shell::new_key_seed;
use fabrun_plan::{GrantedNode, place_granted};
use fabrun_protocol::allocation::{AllocationId, Eviction, EvictionKind, host_of};
use fabrun_protocol::api::{RunStatus, RunView};
use fabrun_protocol::job::Phase;
use fabrun_protocol::placement::{HostId, Placement};
use fabrun_providers::Route;
use fabrun_spec::{Backend, Problem, Task};
use uuid::Uuid;

pub use self::drafts::{Draft, Purpose};
use super::Controller;
use super::hosts::{Contact, Host};
use super::run::Run;
use crate::store::AllocationRecord;

/// For how long a running pod may refuse a shell while its API server answers.
const SHELL_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Allocation {
    pub record: AllocationRecord,
    is_recorded: bool,
    pub waiting: Option<String>,
    /// Why its scheduler is out of reach.
    pub failure: Option<String>,
    /// Whether this server has heard of it at all.
    has_answered: bool,
    is_released: bool,
    /// Their jobs ended unseen, and will never say so.
    finished_ranks: BTreeSet<u32>,
}

impl Allocation {
    pub fn nodes(&self) -> impl Iterator<Item = (HostId, &Node)> {
        (0..)
            .zip(&self.record.progress.nodes)
            .filter_map(|(rank, node)| Some((host_of(self.record.id, rank), node.as_ref()?)))
    }

    /// The way to a node of a Slurm job, which has no agent until somebody wants one.
    pub fn route_to(&self, node: &str) -> Option<Route> {
        let Request::Slurm(request) = &self.record.request else { return None };
        Some(request.route_to(self.record.progress.job.as_ref()?, node))
    }

    /// A run counts as finished only once it has left nothing behind, unless the user gives up on that.
    pub fn hold_until_released(&self, view: &mut RunView, is_aborted: bool) {
        if view.status.is_finished() && !self.is_released && !(is_aborted && self.failure.is_some()) {
            (view.status, view.exit_code, view.finished_at) = (RunStatus::Terminating, None, None);
        }
    }
}

impl Run {
    /// Whether the allocation was for an earlier attempt, or has been lost before its own began.
    pub fn has_spent(&self, allocation: AllocationId) -> bool {
        self.is_to_be_resubmitted() || self.record.past.iter().any(|past| past.allocation == Some(allocation))
    }
}

impl Controller {
    fn is_spent(&self, owner: Uuid) -> bool {
        self.runs
            .get(&owner)
            .zip(self.allocations.get(&owner))
            .is_some_and(|(run, own)| run.has_spent(own.record.id))
    }

    pub fn has_allocations(&self) -> bool {
        !self.allocations.is_empty()
    }

    pub(super) fn adopt_allocation(&mut self, record: AllocationRecord, is_recorded: bool) {
        let allocation = Allocation {
            record,
            is_recorded,
            waiting: None,
            failure: None,
            has_answered: !is_recorded,
            is_released: false,
            finished_ranks: BTreeSet::new(),
        };
        // Those of a check that an earlier server left are only given back.
        if self.runs.get(&allocation.record.owner).is_some_and(|run| !run.has_spent(allocation.record.id)) {
            self.hosts
                .extend(allocation.nodes().map(|(id, node)| (id, Host::new(&node.name, node.route.clone()))));
        }
        self.unsettled_runs.insert(allocation.record.owner);
        self.allocations.insert(allocation.record.owner, allocation);
    }

    /// Whether a run that an earlier server placed has yet to be heard of.
    pub(super) fn awaits_allocations(&self) -> bool {
        let is_connecting = |(id, _): (HostId, &Node)| {
            self.hosts.get(&id).is_some_and(|host| matches!(host.contact, Contact::Connecting))
        };
        let is_placed = |owner: &Uuid| self.runs.get(owner).is_some_and(|run| run.record.attempt.is_some());
        self.allocations
            .iter()
            .any(|(owner, own)| !own.has_answered || (is_placed(owner) && own.nodes().any(is_connecting)))
    }

    /// The allocation's nodes, once the server has an agent on each.
    pub(super) fn granted_nodes(&self, owner: Uuid) -> Option<Vec<GrantedNode<'_>>> {
        let allocation = self.allocations.get(&owner)?;
        let granted = allocation.nodes().filter_map(|(id, node)| {
            let inventory = self.hosts.get(&id).filter(|host| host.is_connected())?.inventory.as_ref()?;
            Some(GrantedNode { host: id, name: &node.name, address: node.address, inventory })
        });
        Some(granted.collect::<Vec<_>>())
            .filter(|nodes| !nodes.is_empty() && nodes.len() == allocation.record.progress.nodes.len())
    }

    pub(super) fn place_on(
        &self,
        owner: Uuid,
        task: &Task,
        nodes: &[GrantedNode<'_>],
    ) -> Result<Placement, Problem> {
        let record = &self.allocations[&owner].record;
        place_granted(task, record.request.scheduled(&record.progress).clone(), nodes)
    }

    /// Why an agent will never run on one of its nodes.
    pub(super) fn unusable_node(&self, owner: Uuid) -> Option<String> {
        let allocation = self.allocations.get(&owner)?;
        allocation.nodes().find_map(|(id, node)| {
            let host = self.hosts.get(&id)?;
            let Contact::OutOfReach(failure) = &host.contact else { return None };
            let has_had_time = host.inventory.is_none()
                && host.applied_at.elapsed() > SHELL_TIMEOUT
                && allocation.failure.is_none();
            (!failure.transient || has_had_time)
                .then(|| format!("fabrun cannot start on {}: {failure}", node.name))
        })
    }

    /// Places a run whose pods are all there.
    pub(super) fn place_allocated_run(&mut self, id: Uuid) {
        let Some(run) = self
            .runs
            .get(&id)
            .filter(|run| run.record.attempt.is_none() && !run.is_finished() && !self.is_spent(id))
        else {
            return;
        };
        let placed = match (self.granted_nodes(id), self.unusable_node(id)) {
            (Some(nodes), _) => {
                self.place_on(id, &run.record.submission.task, &nodes).map_err(|problem| problem.to_string())
            }
            (None, Some(why)) => Err(why),
            (None, None) => return,
        };
        match placed {
            Ok(placement) => {
                let placement =
                    Placement { node_timeout_seconds: Some(self.config.node_timeout().0), ..placement };
                self.runs.entry(id).and_modify(|run| run.place(placement, new_key_seed()));
            }
            Err(why) => self.evict(id, Eviction::new(EvictionKind::Other, why)),
        }
    }

    pub(super) async fn record_allocation(&mut self, owner: Uuid) -> Result<()> {
        if let Some(allocation) = self.allocations.get_mut(&owner).filter(|own| !own.is_recorded) {
            self.store.save_allocation(&allocation.record).await?;
            allocation.is_recorded = true;
        }
        Ok(())
    }

    fn wish_for(&self, owner: Uuid) -> Wish {
        let Some(run) = self.runs.get(&owner).filter(|run| !run.is_finished() && !self.is_spent(owner))
        else {
            return if self.is_being_checked(owner) { Wish::Wanted } else { Wish::Released };
        };
        let has_finished =
            |rank| self.allocations.get(&owner).is_some_and(|own| own.finished_ranks.contains(&rank));
        // A Slurm job's conductor ends its gang by itself.
        let is_ending = run.record.backend == Backend::Kubernetes
            && run.gang().is_some_and(|gang| {
                gang.ending().is_some()
                    || (0..).zip(gang.jobs).all(|(rank, job)| job.phase == Phase::Ended || has_finished(rank))
            });
        match run.record.user_stop {
            Some(stop) if stop.abort => Wish::Killed,
            Some(_) => Wish::Stopped,
            None if is_ending => Wish::Stopped,
            None if run.record.attempt.is_some() => Wish::Placed,
            None => Wish::Wanted,
        }
    }

    /// Call once all that the wish rests on has been recorded.
    pub(super) async fn direct_allocation(&mut self, owner: Uuid) -> Result<()> {
        let wish = self.wish_for(owner);
        let Some(Allocation { record, is_released, .. }) = self.allocations.get(&owner) else {
            return Ok(());
        };
        let id = record.id;
        let is_spent = self.is_spent(owner);
        if *is_released && (is_spent || !self.runs.contains_key(&owner)) {
            self.store.delete_allocation(id).await?;
            self.schedulers.forget(id);
            self.allocations.remove(&owner);
            if let Some(run) = self.runs.get_mut(&owner) {
                run.eviction = None;
                self.unsettled_runs.insert(owner);
            }
            return Ok(());
        }
        self.schedulers.want(id, &record.request, &record.progress, wish);
        if wish == Wish::Released {
            self.forget_nodes(owner);
        }
        Ok(())
    }

    fn forget_nodes(&mut self, owner: Uuid) {
        let Some(allocation) = self.allocations.get(&owner) else { return };
        let placed = self.runs.get(&owner).into_iter().flat_map(|run| run.hosts());
        for host in allocation.nodes().map(|(id, _)| id).chain(placed) {
            self.hosts.remove(&host);
            self.engine.forget(host);
        }
    }
}
