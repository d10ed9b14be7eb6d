//! The changes that time, hosts and the queue bring to a rental.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use fabrun_clouds::{CloudError, ErrorKind};
use fabrun_protocol::Millis;
use fabrun_protocol::agent::Limits;
use fabrun_protocol::placement::HostId;
use uuid::Uuid;

use super::super::Controller;
use super::super::hosts::Contact;
use super::growth::grown;
use crate::provisioning::unclaimed_seconds;
use crate::rental::{CloudFleet, Ending, InstanceBatch, Node, Purchase, Purpose, Stage};

/// A server that is awake gives an idle node back this much before the node would end itself.
const IDLE_MARGIN_SECONDS: u64 = 20;
/// The same for a node whose job's output the server has yet to fetch.
const OUTPUT_MARGIN_SECONDS: u64 = 600;
/// A lost node gets this long to come back, since its replacement may not be there to buy.
const TIMEOUTS_BEFORE_REPLACING: u64 = 6;

impl Controller {
    /// Makes at most one change to each rental, so that the queue sees a new node before it can
    /// count as idle. Gives whether there was any.
    pub(in crate::control) async fn tend_rentals(&mut self) -> bool {
        let mut has_changed = false;
        if self.rentals.is_empty() {
            return false;
        }
        let busy: HashSet<_> = self.host_owners().into_keys().collect();
        for id in self.rentals.keys().copied().collect::<Vec<_>>() {
            match self.tend(id, &busy).await {
                Ok(true) => has_changed = true,
                Ok(false) => self.send_limits(id, &busy),
                Err(error) => tracing::error!("a change to a fleet will be tried again: {error:#}"),
            }
        }
        has_changed
    }

    async fn tend(&mut self, id: Uuid, busy: &HashSet<HostId>) -> Result<bool> {
        let (tended, now) = (&self.rentals[&id], fabrun_protocol::now());
        let record = &tended.record;
        let purchase = record.purchase.as_ref();
        let queued = |run: Uuid| self.runs.get(&run).filter(|run| run.is_queued());
        let is_stale = |node: &Node| node.idle_since.is_some() == busy.contains(&node.host);
        let (expired, unfit) = (self.idle_for_too_long(id, now), self.unfit_nodes(id, busy));

        if record.ending.is_none() && record.deadline().is_some_and(|deadline| now >= deadline) {
            self.change_rental(id, |record| record.end(Ending::Expired)).await?;
        } else if purchase.and_then(Purchase::run).is_some_and(|run| queued(run).is_none()) {
            self.change_rental(id, |record| record.give_up(None)).await?;
        } else if record.is_purchase_overdue() {
            let error = CloudError::new(
                ErrorKind::Rejected,
                "the nodes were not bought in time",
                "apply the file again",
            );
            self.fail_purchase(id, error).await?;
        } else if let Some(error) = record.incoming().and_then(|lot| self.boot_failure(id, lot)) {
            self.fail_purchase(id, error).await?;
        } else if let Some(lot) = purchase.and_then(|purchase| self.booted(purchase)) {
            let run = purchase.and_then(Purchase::run);
            if record.spec.is_cluster() && record.spec.check != Some(false) {
                self.change_standings(lot.nodes.iter().map(|node| node.host), |_, standing| {
                    standing.awaits_check = true
                })
                .await?;
            }
            self.rentals.entry(id).and_modify(|tended| {
                tended.bought_for = run;
                tended.bought.extend(run.map(|run| (run, lot.nodes.iter().map(|node| node.host).collect())));
            });
            self.change_rental(id, |record| record.joined(lot)).await?;
        } else if !unfit.is_empty() {
            // The fleet's minimum, or the run that waits, then buys the replacements.
            self.change_rental(id, |record| record.release(|node| unfit.contains(&node.host))).await?;
        } else if record.shortfall() > 0 {
            self.change_rental(id, |record| record.buy(record.shortfall(), Purpose::Replacement)).await?;
        } else if let Some((run, growth)) =
            tended.asked.clone().filter(|_| purchase.is_none() && record.ending.is_none())
            && let Some(queued) = queued(run)
        {
            self.store_rentals(vec![grown(record.clone(), run, &queued.record.submission.task, growth)])
                .await?;
        } else if record.nodes().iter().any(|(_, node)| is_stale(node)) {
            self.change_rental(id, |record| {
                for node in
                    record.lots.iter_mut().flat_map(|lot| &mut lot.nodes).filter(|node| is_stale(node))
                {
                    node.idle_since = node.idle_since.xor(Some(now));
                }
            })
            .await?;
        } else if !expired.is_empty() {
            self.change_rental(id, |record| record.release(|node| expired.contains(&node.host))).await?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// The runs on nodes that `revised` no longer has, and that were silent for long enough to end themselves.
    pub(super) fn runs_that_may_have_idled_out(&self, revised: &CloudFleet) -> Vec<Uuid> {
        let staying: HashSet<_> = revised.nodes().iter().map(|(_, node)| node.host).collect();
        let limits =
            self.rentals.get(&revised.id()).into_iter().flat_map(|before| before.record.idle_limits());
        let leaving = limits
            .filter_map(|(node, limit)| Some((node.host, limit?)))
            .filter(|(host, _)| !staying.contains(host));
        let mut runs = Vec::new();
        for (host, limit) in leaving {
            let heard_at = self.engine.last_seen(host).and_then(|last_seen| last_seen.date);
            for run in self
                .runs
                .values()
                .filter(|run| run.record.doubt.is_none() && run.hosts().any(|own| own == host))
            {
                let since =
                    heard_at.or(run.record.attempt.as_ref().map(|attempt| attempt.placed_at)).unwrap_or(0);
                let was_long =
                    fabrun_protocol::now() - since >= (limit + OUTPUT_MARGIN_SECONDS) as Millis * 1000;
                runs.extend(was_long.then_some(run.record.id));
            }
        }
        runs
    }

    /// The nodes that failed their check or that restarted runs have left, and that would otherwise be paid for in vain.
    fn unfit_nodes(&self, id: Uuid, busy: &HashSet<HostId>) -> HashSet<HostId> {
        let hosts: Vec<_> = self.rentals[&id].record.nodes().iter().map(|(_, node)| node.host).collect();
        let timeout = Duration::from_secs(self.config.node_timeout().0 * TIMEOUTS_BEFORE_REPLACING);
        // A server that reaches nobody learns nothing from one more silence.
        let is_heard = |host: &HostId| {
            self.engine
                .last_seen(*host)
                .is_some_and(|own| own.at.elapsed() < timeout / 3 && own.at - own.since > timeout)
        };
        let is_unfit = |host: &&HostId| {
            let stays_away = || {
                self.hosts[*host].missed_at.is_some_and(|time| time.elapsed() > timeout)
                    && hosts.iter().any(is_heard)
            };
            !busy.contains(*host)
                && (self.standings.get(*host).is_some_and(|own| own.is_to_be_replaced) || stays_away())
        };
        hosts.iter().filter(is_unfit).copied().collect()
    }

    fn idle_for_too_long(&self, id: Uuid, now: Millis) -> HashSet<HostId> {
        let record = &self.rentals[&id].record;
        // A run may be waiting for them, and for the nodes that are on their way.
        if record.purchase.as_ref().is_some_and(|purchase| purchase.run().is_some()) {
            return HashSet::new();
        }
        let expired = record.idle_limits().into_iter().filter(|(node, limit)| {
            node.idle_since.zip(*limit).is_some_and(|(since, limit)| now >= since + limit as Millis * 1000)
                && !matches!(self.hosts[&node.host].contact, Contact::Connecting)
        });
        expired.map(|(node, _)| node.host).collect()
    }

    /// The lot with what its nodes have reported, once they all have.
    fn booted(&self, purchase: &Purchase) -> Option<InstanceBatch> {
        let Stage::Booting(lot) = &purchase.stage else { return None };
        lot.nodes.iter().all(|node| self.hosts[&node.host].is_connected()).then(|| {
            let reported =
                |node: &Node| Node { inventory: self.hosts[&node.host].inventory.clone(), ..node.clone() };
            InstanceBatch { nodes: lot.nodes.iter().map(reported).collect(), ..lot.clone() }
        })
    }

    fn boot_failure(&self, id: Uuid, lot: &InstanceBatch) -> Option<CloudError> {
        let error = |message: String, fix: &str| CloudError::new(ErrorKind::Rejected, message, fix);
        let contacts = || {
            lot.nodes
                .iter()
                .map(|node| (&node.instance, self.hosts.get(&node.host).map(|host| &host.contact)))
        };
        for (instance, contact) in contacts() {
            if let Some(Contact::OutOfReach(failure)) = contact
                && !failure.transient
            {
                return Some(error(
                    format!("{instance} did not become a node: {failure}"),
                    "correct that, and apply the file again",
                ));
            }
        }
        let limit = self.config.boot_timeout();
        let (instance, contact) =
            contacts().find(|(_, contact)| !matches!(contact, Some(Contact::Connected)))?;
        let state = match contact {
            Some(Contact::OutOfReach(failure)) => &failure.message,
            Some(_) => "it has not answered",
            None => "the cloud has not started it",
        };
        (self.rentals[&id].launched_at.elapsed() > Duration::from_secs(limit.0)).then(|| {
            let fix = "check that this machine can reach the nodes on port 22 from an address in `ssh_sources`, or raise `boot_timeout` in config.yml";
            error(format!("{instance} was not ready after {limit} ({state})"), fix)
        })
    }

    /// Nodes end themselves by these, so they hold while the server is away.
    fn send_limits(&mut self, id: Uuid, busy: &HashSet<HostId>) {
        let record = &self.rentals[&id].record;
        let (deadline, unclaimed) = (record.deadline(), unclaimed_seconds(&self.config));
        let purchase = record.purchase.as_ref();
        for ((node, limit), (lot, _)) in record.idle_limits().into_iter().zip(record.nodes()) {
            let warn_at = lot.order.site.ends_at.map(|end| end - fabrun_plan::recovery::ADVANCE_WARNING);
            let margin = match purchase.and_then(Purchase::run) {
                Some(_) => unclaimed,
                None if busy.contains(&node.host) => OUTPUT_MARGIN_SECONDS,
                None => IDLE_MARGIN_SECONDS,
            };
            self.engine.limit(
                node.host,
                Limits { deadline, idle_seconds: limit.map(|limit| limit + margin), warn_at },
            );
        }
        for node in record.incoming().iter().flat_map(|lot| &lot.nodes).filter(|node| node.reached.is_some())
        {
            self.engine.limit(node.host, Limits { deadline, idle_seconds: Some(unclaimed), warn_at: None });
        }
    }
}
