//! The changes that time, hosts and the queue bring to a cloud fleet.

use std::collections::BTreeSet;

use fabrun_protocol::agent::Limits;
use fabrun_protocol::purchase::{CloudError, ErrorKind};
use fabrun_protocol::{FleetId, HostId, Millis};
use fabrun_spec::ServerConfig;

use super::{CloudFleet, CloudFleetState, FleetEnding, Instance, InstanceBatch, Purchase, Purpose, Stage};
use crate::executor::Command;
use crate::host::Contact;
use crate::run::Doubt;
use crate::state::Edit;
use crate::{Step, Write};

/// The server releases an idle node this long before the node would shut itself down.
const IDLE_MARGIN_SECONDS: u64 = 20;
/// The same margin for a node that has job output which the server has yet to fetch.
const OUTPUT_MARGIN_SECONDS: u64 = 600;
/// How many node timeouts a lost node gets to return, since a replacement may not be available.
const TIMEOUTS_BEFORE_REPLACING: u64 = 6;

/// For how long a new node waits for its server before it ends itself.
pub fn unclaimed_seconds(config: &ServerConfig) -> u64 {
    config.boot_timeout().0 + 15 * 60
}

impl Step<'_> {
    /// Makes at most one change to each fleet, and returns whether it made any.
    pub(crate) fn reconcile_cloud_fleets(&mut self) -> bool {
        let mut has_changed = false;
        for id in Vec::from_iter(self.cloud_fleets.keys().copied()) {
            let Some(cloud) = self.cloud_fleets.get(&id).cloned() else { continue };
            if self.reconcile_cloud_fleet(id, &cloud) {
                has_changed = true;
            } else {
                self.send_limits(&cloud.record);
            }
        }
        has_changed
    }

    fn is_claimed(&self, host: HostId) -> bool {
        !self.claims.on(host).is_empty()
    }

    fn reconcile_cloud_fleet(&mut self, id: FleetId, cloud: &CloudFleetState) -> bool {
        let (record, now) = (&*cloud.record, self.now.wall);
        let purchase = record.purchase.as_ref();
        let nodes_where = |holds: &dyn Fn(&Instance) -> bool| {
            BTreeSet::from_iter(
                record
                    .batches
                    .iter()
                    .flat_map(|batch| &batch.nodes)
                    .filter(|node| holds(node))
                    .map(|node| node.host),
            )
        };
        let (unfit, expired) =
            (nodes_where(&|node| self.is_unfit(record, node.host)), self.idle_for_too_long(record));
        let turned = nodes_where(&|node| node.idle_since.is_some() == self.is_claimed(node.host));
        if record.ending.is_none() && record.deadline().is_some_and(|deadline| now >= deadline) {
            self.change_cloud_fleet(id, |record| record.end(FleetEnding::Expired));
        } else if purchase.and_then(Purchase::run).is_some_and(|run| self.queued_run(run).is_none()) {
            self.change_cloud_fleet(id, |record| record.give_up(None));
        } else if record.is_purchase_overdue(now) {
            self.fail_purchase(
                id,
                CloudError::new(
                    ErrorKind::Rejected,
                    "the nodes were not bought in time",
                    "apply the file again",
                ),
            );
        } else if let Some(error) = record.incoming().and_then(|batch| self.boot_failure(cloud, batch)) {
            self.fail_purchase(id, error);
        } else if let Some(batch) = purchase.and_then(|purchase| self.booted(purchase)) {
            let (run, hosts) =
                (purchase.and_then(Purchase::run), Vec::from_iter(batch.nodes.iter().map(|node| node.host)));
            for host in hosts.iter().filter(|_| record.spec.is_cluster() && record.spec.check != Some(false))
            {
                self.change_conditions(*host, |conditions| conditions.awaits_check = true);
            }
            if let Some(cloud) = self.state.cloud_fleets.edit(&id) {
                cloud.bought_for = run;
                cloud.bought.extend(run.map(|run| (run, hosts)));
            }
            self.change_cloud_fleet(id, |record| record.joined(batch));
        } else if !unfit.is_empty() {
            // The fleet's minimum, or the run that waits, then buys the replacements.
            self.change_cloud_fleet(id, |record| record.release(|node| unfit.contains(&node.host)));
        } else if record.shortfall() > 0 {
            let purchase = self.new_id();
            self.change_cloud_fleet(id, |record| {
                record.buy(record.shortfall(), Purpose::Replacement, purchase, now)
            });
        } else if let Some((run, growth)) =
            cloud.growth_request.as_ref().filter(|_| purchase.is_none() && record.ending.is_none())
            && let Some(grown) =
                self.queued_run(*run).and_then(|run| self.grown_fleet(&run.record, growth.clone()))
        {
            self.store_cloud_fleet(grown);
        } else if !turned.is_empty() {
            self.change_cloud_fleet(id, |record| {
                for node in record
                    .batches
                    .iter_mut()
                    .flat_map(|batch| &mut batch.nodes)
                    .filter(|node| turned.contains(&node.host))
                {
                    node.idle_since = node.idle_since.xor(Some(now));
                }
            });
        } else if !expired.is_empty() {
            self.change_cloud_fleet(id, |record| record.release(|node| expired.contains(&node.host)));
        } else {
            return false;
        }
        true
    }

    /// Marks runs whose node `after` lacks: it may have finished its job unseen, then shut down as idle.
    pub(super) fn doubt_runs_that_may_have_idled_out(&mut self, before: &CloudFleet, after: &CloudFleet) {
        let staying: BTreeSet<_> = after.nodes().iter().map(|(_, node)| node.host).collect();
        for (node, limit) in before.idle_limits() {
            let Some(limit) = limit.filter(|_| !staying.contains(&node.host)) else { continue };
            let Some(run) = self
                .claims
                .on(node.host)
                .iter()
                .find_map(|claim| self.run(claim.holder.run()?.id))
                .filter(|run| run.record.doubt.is_none() && run.is_stored())
            else {
                continue;
            };
            let heard_at = self
                .environment
                .last_seen(node.host)
                .and_then(|seen| seen.date)
                .or(run.attempt().map(|attempt| attempt.record.placed_at));
            let id = run.record.id;
            if self.now.wall - heard_at.unwrap_or(0) >= (limit + OUTPUT_MARGIN_SECONDS) as Millis * 1000
                && let Some(run) = self.edit_run(id)
            {
                run.record.doubt = Some(Doubt::IdledOut);
                self.write(Write::RunDoubt(id, Some(Doubt::IdledOut)));
            }
        }
    }

    /// Whether the node failed its check or a restarted run left it, so that paying for it is a waste.
    fn is_unfit(&self, record: &CloudFleet, host: HostId) -> bool {
        let (now, timeout) =
            (self.now.steady, (self.config.node_timeout().0 * TIMEOUTS_BEFORE_REPLACING) as Millis * 1000);
        // If no node is reachable, the fault may be the server's, so silence does not prove a node lost.
        let is_heard = |(_, node): (_, &Instance)| {
            self.environment
                .last_seen(node.host)
                .is_some_and(|seen| now - seen.at < timeout / 3 && seen.at - seen.since > timeout)
        };
        let stays_away = || {
            self.hosts[&host].missed_at.is_some_and(|time| now - time > timeout)
                && record.nodes().into_iter().any(is_heard)
        };
        !self.is_claimed(host)
            && (self.conditions.get(&host).is_some_and(|conditions| conditions.is_to_be_replaced)
                || stays_away())
    }

    fn idle_for_too_long(&self, record: &CloudFleet) -> BTreeSet<HostId> {
        // A run may be waiting for these nodes together with those that are being bought.
        let is_awaited = record.purchase.as_ref().is_some_and(|purchase| purchase.run().is_some());
        let is_expired = |(node, limit): &(&Instance, Option<u64>)| {
            !is_awaited
                && node
                    .idle_since
                    .zip(*limit)
                    .is_some_and(|(since, limit)| self.now.wall >= since + limit as Millis * 1000)
                && self.hosts[&node.host].contact != Contact::Connecting
        };
        record.idle_limits().into_iter().filter(is_expired).map(|(node, _)| node.host).collect()
    }

    /// The batch with what its nodes have reported, once they all have.
    fn booted(&self, purchase: &Purchase) -> Option<InstanceBatch> {
        let Stage::Booting(batch) = &purchase.stage else { return None };
        let reported = |node: &Instance| Instance {
            inventory: self.hosts[&node.host].inventory.clone(),
            ..node.clone()
        };
        batch
            .nodes
            .iter()
            .all(|node| self.is_connected(node.host))
            .then(|| InstanceBatch { nodes: batch.nodes.iter().map(reported).collect(), ..batch.clone() })
    }

    fn boot_failure(&self, cloud: &CloudFleetState, batch: &InstanceBatch) -> Option<CloudError> {
        let error = |message: String, fix: &str| CloudError::new(ErrorKind::Rejected, message, fix);
        let mut contacts =
            batch.nodes.iter().map(|node| (&node.instance, self.host(node.host).map(|host| &host.contact)));
        for (instance, contact) in contacts.clone() {
            if let Some(Contact::Unreachable(failure)) = contact
                && !failure.transient
            {
                return Some(error(
                    format!("{instance} did not become a node: {failure}"),
                    "correct that, and apply the file again",
                ));
            }
        }
        let (limit, (instance, contact)) = (
            self.config.boot_timeout(),
            contacts.find(|(_, contact)| *contact != Some(&Contact::Connected))?,
        );
        let state = match contact {
            Some(Contact::Unreachable(failure)) => &failure.message,
            Some(_) => "it has not answered",
            None => "the cloud has not started it",
        };
        (self.now.steady - cloud.launched_at > limit.0 as Millis * 1000).then(|| {
            let fix = "check that this machine can reach the nodes on port 22 from an address in `ssh_sources`, or raise `boot_timeout` in config.yml";
            error(format!("{instance} was not ready after {limit} ({state})"), fix)
        })
    }

    /// Nodes enforce these limits themselves, so they hold while the server is down.
    fn send_limits(&mut self, record: &CloudFleet) {
        let (deadline, unclaimed) = (record.deadline(), unclaimed_seconds(&self.config));
        for ((node, limit), (batch, _)) in record.idle_limits().into_iter().zip(record.nodes()) {
            let warn_at = batch.order.site.ends_at.map(|end| end - fabrun_plan::recovery::ADVANCE_WARNING);
            let margin = match record.purchase.as_ref().and_then(Purchase::run) {
                Some(_) => unclaimed,
                None if self.is_claimed(node.host) => OUTPUT_MARGIN_SECONDS,
                None => IDLE_MARGIN_SECONDS,
            };
            self.set_limits(
                node.host,
                Limits { deadline, idle_seconds: limit.map(|limit| limit + margin), warn_at },
            );
        }
        for node in record.incoming().iter().flat_map(|batch| &batch.nodes) {
            self.set_limits(node.host, Limits { deadline, idle_seconds: Some(unclaimed), warn_at: None });
        }
    }

    fn set_limits(&mut self, id: HostId, limits: Limits) {
        if self.host(id).is_some_and(|host| host.limits != Some(limits))
            && let Some(host) = self.state.hosts.edit(&id)
        {
            host.limits = Some(limits);
            self.command(Command::SetLimits(id, limits));
        }
    }
}
