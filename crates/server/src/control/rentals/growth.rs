//! Cloud fleets as the queue sees them, and the nodes that they add for runs.

use std::time::{Duration, Instant};

use anyhow::Result;
use fabrun_clouds::{CloudError, ErrorKind};
use fabrun_plan::{CloudCapacity, Growth};
use fabrun_spec::{Problem, Task};
use uuid::Uuid;

use super::super::Controller;
use super::Tended;
use crate::rental::{CloudFleet, Ending, Purchase, Purpose, run_idle_limit};

/// Why a fleet does not grow for a run.
pub struct Refusal {
    problem: Problem,
    /// After a lack of capacity, a run that still waits may ask again.
    until: Option<Instant>,
}

/// The rental as it would be while it buys `growth`.
pub fn grown(mut record: CloudFleet, run: Uuid, task: &Task, growth: Growth) -> CloudFleet {
    let (selection, tags) = (Box::new(growth.selection), task.profile.tags.clone().unwrap_or_default());
    let idle_limit = run_idle_limit(task.profile.idle_duration.map(|idle| idle.0));
    record.buy(growth.count, Purpose::Run { id: run, selection, tags, idle_limit });
    record
}

impl Controller {
    pub(in crate::control) fn cloud_capacity(&self, tended: &Tended) -> CloudCapacity {
        let (record, now) = (&tended.record, Instant::now());
        let name_of = |run: &Uuid| Some(self.runs.get(run)?.record.name.clone());
        let refusals =
            tended.refusals.iter().filter(|(_, refusal)| refusal.until.is_none_or(|until| now < until));
        let is_buying = record.purchase.is_some() || record.shortfall() > 0;
        let buying = is_buying.then(|| self.activity(tended).unwrap_or_else(|| "replacing nodes".into()));
        CloudCapacity {
            selection: record.selection(),
            room: record.counts().max.map_or(u32::MAX, |max| max.saturating_sub(record.size())),
            buying: buying.or_else(|| self.awaited_check(record.name())),
            buying_for: record.purchase.as_ref().and_then(Purchase::run).and_then(|run| name_of(&run)),
            mounts: record.spec.mounts.iter().flatten().map(|mount| mount.mount_point()).collect(),
            refusals: refusals
                .filter_map(|(run, refusal)| Some((name_of(run)?, refusal.problem.clone())))
                .collect(),
            given_up: tended
                .refusals
                .iter()
                .filter(|(_, refusal)| refusal.until.is_none())
                .filter_map(|(run, _)| name_of(run))
                .collect(),
            bought: tended
                .bought
                .iter()
                .filter_map(|(run, nodes)| Some((name_of(run)?, nodes.clone())))
                .collect(),
            closed: record.ending.map(|ending| match (ending, &record.error) {
                (Ending::Failed, Some(error)) => format!("has failed ({error})"),
                (Ending::Expired, _) => "has reached its `ttl`".into(),
                _ => "is being deleted".into(),
            }),
        }
    }

    pub(in crate::control) fn forget_asked_growth(&mut self) {
        for tended in self.rentals.values_mut() {
            tended.asked = None;
            let is_queued = |run: &Uuid| self.runs.get(run).is_some_and(|run| run.is_queued());
            tended.refusals.retain(|run, _| is_queued(run));
            tended.bought.retain(|run, _| is_queued(run));
        }
    }

    pub(in crate::control) fn ask_for_growth(&mut self, run: Uuid, growth: Growth) {
        if let Some(tended) = self.fleets[&growth.fleet].rental.and_then(|id| self.rentals.get_mut(&id)) {
            tended.asked = Some((run, growth));
        }
    }

    pub(in crate::control) fn planned_growth(
        &self,
        run: Uuid,
        task: &Task,
        growth: Growth,
    ) -> Option<CloudFleet> {
        Some(grown(self.rental_of(self.fleets.get(&growth.fleet)?)?.record.clone(), run, task, growth))
    }

    /// Bounds the buying of nodes that fail their check. Their standings have them given back.
    pub(in crate::control) async fn new_nodes_checked(&mut self, fleet: &str, nodes: &[Uuid]) -> Result<()> {
        let Some(id) = self.fleets.get(fleet).and_then(|fleet| fleet.rental).filter(|_| !nodes.is_empty())
        else {
            return Ok(());
        };
        let faults: Vec<_> =
            nodes.iter().filter_map(|host| self.cordon_of(*host)).filter(|own| own.by_check).collect();
        let problem = faults.first().map(|first| {
            Problem::new(
                format!("it gives back {}, because {}", fabrun_plan::count(faults.len(), "new node"), first.reason),
                "apply the file again to rent others; with `check: false` in the fleet's file, nodes are kept as they come",
            )
        });
        self.change_rental(id, |record| record.checked(problem.as_ref().map(Problem::to_string))).await?;
        if let Some(tended) = self.rentals.get_mut(&id).filter(|tended| tended.record.is_halted) {
            tended.refusals.extend(
                tended.bought_for.zip(problem).map(|(run, problem)| (run, Refusal { problem, until: None })),
            );
        }
        Ok(())
    }

    pub(super) async fn fail_purchase(&mut self, id: Uuid, error: CloudError) -> Result<()> {
        let Some(tended) = self.rentals.get_mut(&id) else { return Ok(()) };
        tracing::warn!("fleet {} gives up a purchase: {error}", tended.record.name());
        if let Some(run) =
            tended.record.purchase.as_ref().and_then(Purchase::run).and_then(|run| self.runs.get(&run))
        {
            let pause = Duration::from_millis(CloudFleet::search_pause(run.record.submitted_at) as u64);
            let until = (error.kind == ErrorKind::Capacity).then(|| Instant::now() + pause);
            let problem = Problem::new(&error.message, &error.fix);
            tended.refusals.insert(run.record.id, Refusal { problem, until });
        }
        self.change_rental(id, |record| record.give_up(Some(error.to_string()))).await
    }
}
