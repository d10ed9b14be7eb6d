//! What applying, cancelling and deleting do to a cloud fleet.

use std::cmp::Reverse;

use anyhow::Result;
use fabrun_protocol::api::FleetRequest;
use fabrun_spec::{Fleet, Problem};

use super::super::{Control, Controller};
use crate::refusal::conflict;
use crate::rental::{CloudFleet, Ending, Purpose, deadline_of};

/// The settings that are built into a node, so that changing one takes new nodes.
fn built_in(spec: &Fleet) -> Fleet {
    let (name, nodes, idle_duration, env, retry, max_price, ttl, check) = Default::default();
    Fleet { name, nodes, idle_duration, env, retry, max_price, ttl, check, ..spec.clone() }
}

impl Control {
    /// Rolls back the purchase that an `apply` waits for, if it is still under way.
    pub async fn cancel_purchase(&self, name: String) -> Result<()> {
        self.change(async move |mut controller| {
            let record = controller.rental_of(controller.fleet(&name)?).map(|tended| &tended.record);
            if let Some(record) =
                record.filter(|record| record.purchase.as_ref().is_some_and(|own| own.is_awaited()))
            {
                let id = record.id();
                controller.change_rental(id, |record| record.give_up(None)).await?;
                controller.settle().await;
            }
            Ok(())
        })
        .await
    }
}

impl Controller {
    /// The records that `request` changes. The last one is the fleet.
    pub(in crate::control) fn rentals_after(
        &self,
        name: &str,
        request: &FleetRequest,
        user: String,
    ) -> Result<Vec<CloudFleet>> {
        let existing = self.namesakes(name).find(|record| record.ending.is_none());
        if let Some(record) = existing.filter(|record| built_in(&record.spec) == built_in(&request.fleet)) {
            return Ok(vec![self.changed_in_place(record.clone(), request)?]);
        }
        let new = CloudFleet::new(
            self.sessions.server,
            name.to_owned(),
            request.origin.clone(),
            request.fleet.clone(),
        );
        Ok(self.rentals_without(name, &[]).into_iter().chain([CloudFleet { user, ..new }]).collect())
    }

    fn changed_in_place(&self, mut record: CloudFleet, request: &FleetRequest) -> Result<CloudFleet> {
        check_ttl(&record, &request.fleet)?;
        let previous = std::mem::replace(&mut record.spec, request.fleet.clone()).nodes;
        (record.origin, record.error, record.is_halted) = (request.origin.clone(), None, false);
        let (counts, is_resized) = (record.counts(), previous != record.spec.nodes);
        if record.purchase.is_some() && !is_resized {
            return Ok(record);
        }
        record.abandon_order();
        let purpose = match record.purchase.take().map(|purchase| purchase.purpose) {
            Some(earlier @ (Purpose::Creation | Purpose::Enlargement { .. })) => earlier,
            _ => Purpose::Enlargement { previous },
        };
        let wanted = if is_resized { counts.at_first() } else { counts.min };
        record.buy(wanted.saturating_sub(record.size()), purpose);

        let owners = self.host_owners();
        let mut nodes: Vec<_> = record.nodes().iter().map(|(_, node)| (node.host, node.number)).collect();
        nodes.sort_by_key(|(host, number)| (Reverse(owners.contains_key(host)), *number));
        let excess: Vec<_> =
            nodes.into_iter().skip(counts.max.map_or(usize::MAX, |max| max as usize)).collect();
        record.release(|node| excess.contains(&(node.host, node.number)));
        Ok(record)
    }

    /// The record once these instances are given back, and as many new ones asked for.
    pub(in crate::control) fn rental_replacing(&self, name: &str, instances: &[u32]) -> Result<CloudFleet> {
        let mut record =
            self.rental_of(self.fleet(name)?).map(|tended| tended.record.clone()).ok_or_else(|| {
                Problem::new(
                    format!("the fleet {name} has SSH hosts, which fabrun cannot replace"),
                    "cordon the host, or change the fleet's file",
                )
            })?;
        if record.purchase.is_some() {
            return Err(conflict(
                format!("the fleet {name} is buying nodes now"),
                "wait until `fabrun fleet` shows them",
            ));
        }
        record.replace(instances);
        Ok(record)
    }

    /// The records once nothing is looked for any more of a fleet that has ended.
    pub(in crate::control) fn rentals_forgetting(&self, name: &str) -> Result<Vec<CloudFleet>> {
        if self.rental_of(self.fleet(name)?).is_none_or(|tended| tended.record.ending.is_none()) {
            let message = format!("the fleet {name} is forgotten only if a cloud refuses to delete it");
            return Err(conflict(message, format!("run `fabrun fleet delete {name}` first")));
        }
        let forget = |record: &CloudFleet| CloudFleet {
            ending: Some(Ending::Deleted),
            footprints: Vec::new(),
            ..record.clone()
        };
        Ok(self.namesakes(name).map(forget).collect())
    }

    /// The records once these instances are given back, or with none named, the whole fleet.
    pub(in crate::control) fn rentals_without(&self, name: &str, instances: &[u32]) -> Vec<CloudFleet> {
        let undeleted = self.namesakes(name).filter(|record| record.ending != Some(Ending::Deleted)).cloned();
        let change = |mut record: CloudFleet| {
            match instances {
                [] => record.end(Ending::Deleted),
                _ => record.release(|node| instances.contains(&node.number)),
            }
            record
        };
        undeleted.map(change).collect()
    }
}

fn check_ttl(record: &CloudFleet, spec: &Fleet) -> Result<(), Problem> {
    let deadline = deadline_of(spec, record.created_at);
    let orders =
        record.lots.iter().map(|lot| &lot.order).chain(record.purchase.as_ref().and_then(|own| own.order()));
    let fixed =
        orders.filter(|order| order.site.fixes_deadline).filter_map(|order| order.request.deadline).min();
    let problem = match (deadline, fixed) {
        (Some(deadline), _) if deadline <= fabrun_protocol::now() => Problem::new(
            "this `ttl` has run out, since it counts from when the fleet was made",
            "raise it, or delete the fleet",
        ),
        (_, Some(fixed)) if deadline.is_none_or(|deadline| deadline > fixed) => Problem::new(
            "the cloud itself ends these instances at their first `ttl`, so it cannot be made longer",
            "keep it, or delete the fleet and apply the file again",
        ),
        _ => return Ok(()),
    };
    Err(problem.at("ttl"))
}
