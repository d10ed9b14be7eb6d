//! Cloud fleets in the control loop. The controller changes and records a [`CloudFleet`]; a worker for
//! each makes the calls that its record asks for.

mod calendar;
mod growth;
mod looks;
mod revise;
mod strays;
mod tend;
mod view;
mod worker;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use fabrun_host::job_shell::openssh_key;
use fabrun_plan::Growth;
use fabrun_providers::Route;
use fabrun_providers::ssh::ListedHost;
use fabrun_spec::{SshHostFields, SshKey};
use tokio::sync::Notify;
use uuid::Uuid;

use self::calendar::Calendar;
use self::growth::Refusal;
use super::fleets::{Fleet, Member};
use super::hosts::Host;
use super::{Controller, Errand};
use crate::rental::{CloudFleet, InstanceBatch, Stage};
use crate::store::{Doubt, NewEvent};

/// A rental, and what the controller knows of it that a new server can do without.
pub struct Tended {
    pub record: CloudFleet,
    wake: Arc<Notify>,
    calendar: Calendar,
    /// The growth that the queue asks for, and for which run.
    asked: Option<(Uuid, Growth)>,
    /// By run.
    refusals: HashMap<Uuid, Refusal>,
    /// Or when this server started. A boot is not timed while the server's machine sleeps.
    launched_at: Instant,
    /// The run that its latest nodes were bought for.
    pub bought_for: Option<Uuid>,
    /// By run, the nodes that were last bought for it.
    bought: HashMap<Uuid, Vec<Uuid>>,
    /// The running instances with its tags that its record lacks.
    unrecorded: Vec<String>,
}

impl Controller {
    /// Whether anything is rented, or may be. The server does not exit by itself meanwhile.
    pub fn has_cloud_business(&self) -> bool {
        self.rentals
            .values()
            .any(|tended| tended.record.purchase.is_some() || !tended.record.footprints.is_empty())
    }

    pub(super) fn rental_of(&self, fleet: &Fleet) -> Option<&Tended> {
        self.rentals.get(&fleet.rental?)
    }

    async fn change_rental(&mut self, id: Uuid, change: impl FnOnce(&mut CloudFleet)) -> Result<()> {
        let Some(mut record) = self.rentals.get(&id).map(|tended| tended.record.clone()) else {
            return Ok(());
        };
        change(&mut record);
        self.store_rentals(vec![record]).await
    }

    /// After an error, nothing has changed.
    pub(super) async fn store_rentals(&mut self, mut records: Vec<CloudFleet>) -> Result<()> {
        for record in &mut records {
            if let Some(before) = self.rentals.get(&record.id()) {
                record.note_what_is_unneeded(&before.record);
            }
        }
        let idled_out: Vec<_> =
            records.iter().flat_map(|record| self.runs_that_may_have_idled_out(record)).collect();
        let ordered = records.iter().filter_map(|record| match &record.purchase.as_ref()?.stage {
            Stage::Ordered(order) => {
                let detail = format!("{} x {}", order.request.count, order.request.offer);
                Some(NewEvent::new(None, "fleet.ordered", record.name(), detail).once(order.token))
            }
            _ => None,
        });
        self.store
            .save_rentals(&records, &idled_out, &Vec::from_iter(ordered))
            .await
            .context("the fleet cannot be recorded")?;
        for id in idled_out {
            self.runs.entry(id).and_modify(|run| run.record.doubt = Some(Doubt::IdledOut));
        }
        for record in records {
            let new_hosts = self.adopt_rental(record);
            new_hosts.into_iter().for_each(|host| self.connect(host));
        }
        // A fleet may be waiting for the one that it replaces.
        self.rentals.values().for_each(|tended| tended.wake.notify_one());
        Ok(())
    }

    /// Makes the hosts and the fleet agree with the record, and gives the hosts that need connecting.
    pub(super) fn adopt_rental(&mut self, record: CloudFleet) -> Vec<Uuid> {
        let (id, name) = (record.id(), record.name().to_owned());
        let hosts_of = |record: &CloudFleet| -> HashSet<_> {
            record.all_lots().flat_map(|lot| &lot.nodes).map(|node| node.host).collect()
        };
        let before = self.rentals.get(&id).map(|tended| hosts_of(&tended.record)).unwrap_or_default();
        for host in &before - &hosts_of(&record) {
            self.forget_host(host);
        }
        let new_hosts = record.all_lots().flat_map(|lot| self.adopt_lot(&record, lot)).collect();
        if record.ending.is_some() {
            let _ = fabrun_host::removal::remove_tree(&self.home.fleet_keys(&id.to_string()));
        }
        match self.rentals.get_mut(&id) {
            _ if record.is_over() => {
                self.rentals.remove(&id).into_iter().for_each(|tended| tended.wake.notify_one())
            }
            Some(tended) => {
                if tended.record.incoming().is_none() {
                    tended.launched_at = Instant::now();
                }
                tended.record = record;
            }
            None => {
                let (wake, calendar, refusals, bought, unrecorded) = Default::default();
                self.rentals.insert(
                    id,
                    Tended {
                        record,
                        wake,
                        calendar,
                        asked: None,
                        refusals,
                        launched_at: Instant::now(),
                        bought_for: None,
                        bought,
                        unrecorded,
                    },
                );
                let _ = self.errands.send(Errand::CloudFleet(id));
            }
        }
        self.show_rental(&name);
        self.queue_may_move = true;
        new_hosts
    }

    fn adopt_lot(&mut self, record: &CloudFleet, lot: &InstanceBatch) -> Vec<Uuid> {
        let backend = self.config.backends().find(|backend| backend.backend() == lot.offer().backend);
        let login = openssh_key(&record.key_seed).and_then(|key| {
            let fields = SshHostFields {
                user: Some(lot.order.site.user.clone()),
                port: Some(22),
                ssh_key: Some(SshKey { public: key.public, private: Some(key.private) }),
                proxy_jump: backend.and_then(|backend| backend.proxy_jump().cloned()),
                ..SshHostFields::default()
            };
            Ok(ListedHost(fields).login(&self.home.fleet_keys(&record.id().to_string()), false)?)
        });
        // The nodes are then out of reach, and are still given back in time.
        let mut login = login
            .inspect_err(|error| tracing::error!("the key of {} cannot be written: {error:#}", record.name()))
            .unwrap_or_default();
        let mut new_hosts = Vec::new();
        for (node, reached) in lot.nodes.iter().filter_map(|node| Some((node, node.reached.as_ref()?))) {
            (login.hostname, login.host_key_alias) =
                (reached.address.to_string(), Some(node.instance.clone()));
            let route = Route::Rented(login.clone());
            if self.hosts.get(&node.host).is_none_or(|host| host.route != route) {
                let (inventory, internal_ip) = (node.inventory.clone(), Some(reached.private_address));
                let new = || Host { inventory, internal_ip, ..Host::new(&login.hostname, Route::Local) };
                self.hosts.entry(node.host).or_insert_with(new).route = route;
                new_hosts.push(node.host);
            }
        }
        new_hosts
    }

    /// Of the rentals with one name, the latest is the fleet.
    fn show_rental(&mut self, name: &str) {
        let shown = self.namesakes(name).filter(|record| record.is_shown());
        let Some(record) = shown.max_by_key(|record| (record.ending.is_none(), record.created_at)) else {
            return self.fleets.retain(|own, fleet| own != name || fleet.rental.is_none());
        };
        let members = record.nodes().into_iter().map(|(_, node)| Member {
            id: node.host,
            number: node.number,
            account: node.instance.clone(),
        });
        let fleet = Fleet {
            name: name.to_owned(),
            user: record.user.clone(),
            is_confined: false,
            origin: record.origin.clone(),
            spec: record.spec.clone(),
            created_at: record.created_at,
            members: members.collect(),
            changing: self.fleets.get(name).map_or(0, |fleet| fleet.changing),
            rental: Some(record.id()),
            findings: Default::default(),
        };
        self.fleets.insert(name.to_owned(), fleet);
    }

    fn namesakes(&self, name: &str) -> impl Iterator<Item = &CloudFleet> {
        self.rentals.values().map(|tended| &tended.record).filter(move |record| record.name() == name)
    }
}
