//! What the controller knows about each host.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabrun_plan::Reach;
use fabrun_protocol::hardware::Metrics;
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::placement::{HostId, LOCAL_HOST};
use fabrun_providers::{Failure, Route};

use super::Controller;
use super::fleets::Fleet;

/// For how long a host that has never answered counts as still coming up.
const JOIN_TIMEOUT: Duration = Duration::from_secs(300);

pub enum Contact {
    Connecting,
    Connected,
    OutOfReach(Failure),
    /// Its scheduler has said that it will not answer again.
    Gone(Failure),
}

pub struct Host {
    pub name: String,
    pub route: Route,
    pub internal_ip: Option<IpAddr>,
    pub contact: Contact,
    /// Unset until it has joined.
    pub inventory: Option<Arc<Inventory>>,
    /// When that last changed in a way that findings could depend on.
    pub changed_at: Instant,
    pub applied_at: Instant,
    pub seen_at: Option<Instant>,
    /// Since when a restarted run has missed it.
    pub missed_at: Option<Instant>,
    pub metrics: Option<(Instant, Metrics)>,
    /// The peers' addresses that it is to try, and those that its inventory has.
    pub to_try: Vec<IpAddr>,
    pub tried: Vec<IpAddr>,
}

impl Host {
    pub fn new(name: &str, route: Route) -> Self {
        let (contact, applied_at) = (Contact::Connecting, Instant::now());
        Self {
            name: name.to_owned(),
            route,
            internal_ip: None,
            contact,
            inventory: None,
            changed_at: applied_at,
            applied_at,
            seen_at: None,
            missed_at: None,
            metrics: None,
            to_try: Vec::new(),
            tried: Vec::new(),
        }
    }

    pub fn reach(&self) -> Reach<'_> {
        match &self.contact {
            Contact::Connecting => Reach::Connecting,
            // Until then, a gang might be given a network that does not work.
            Contact::Connected if self.tried != self.to_try => Reach::Connecting,
            Contact::Connected => Reach::Connected,
            Contact::Gone(failure) => Reach::Failed(&failure.message),
            Contact::OutOfReach(failure) => {
                let is_booting = failure.transient
                    && self.route != Route::Local
                    && self.applied_at.elapsed() < JOIN_TIMEOUT;
                if self.inventory.is_some() || is_booting || matches!(self.route, Route::Rented(_)) {
                    Reach::Away(&failure.message)
                } else {
                    Reach::Failed(&failure.message)
                }
            }
        }
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.contact, Contact::Connected)
    }

    pub fn failure(&self) -> Option<&str> {
        match &self.contact {
            Contact::OutOfReach(failure) | Contact::Gone(failure) => Some(&failure.message),
            _ => None,
        }
    }
}

impl Controller {
    /// Connects to the host now, or asks a connected one for a fresh inventory.
    pub(super) fn connect(&mut self, id: HostId) {
        if let Some(host) = self.present_host(id) {
            if let Contact::OutOfReach(_) = host.contact {
                host.contact = Contact::Connecting;
            }
            let route = host.route.clone();
            self.engine.connect(id, route);
        }
    }

    /// Starts a new agent on each SSH host that has one.
    pub(super) fn log_in_again(&mut self) {
        let connected =
            self.hosts.iter().filter(|(_, host)| host.is_connected() && matches!(host.route, Route::Ssh(_)));
        for id in Vec::from_iter(connected.map(|(id, _)| *id)) {
            self.engine.forget(id);
            self.hosts.entry(id).and_modify(|host| host.contact = Contact::Connecting);
            self.connect(id);
        }
    }

    fn present_host(&mut self, id: HostId) -> Option<&mut Host> {
        self.hosts.get_mut(&id).filter(|host| !matches!(host.contact, Contact::Gone(_)))
    }

    pub(super) fn forget_host(&mut self, id: HostId) {
        self.hosts.remove(&id);
        self.engine.forget(id);
        self.unsettle_runs_on(id);
    }

    /// Adds this machine as a host, which costs nothing until it is connected.
    pub(super) fn know_local_host(&mut self) -> &Host {
        self.hosts.entry(LOCAL_HOST).or_insert_with(|| Host::new("local", Route::Local))
    }

    /// Whether a host that has answered before has yet to answer this server, as just after a start.
    pub fn is_reconnecting(&self) -> bool {
        self.awaits_allocations()
            || self
                .hosts
                .values()
                .any(|host| matches!(host.contact, Contact::Connecting) && host.inventory.is_some())
    }

    pub fn is_starting_local_agent(&self) -> bool {
        self.hosts.get(&LOCAL_HOST).is_some_and(|host| matches!(host.contact, Contact::Connecting))
    }

    pub(super) fn host_seen(&mut self, id: HostId, inventory: Inventory, tried: Vec<IpAddr>) {
        let Some(host) = self.present_host(id) else { return };
        let is_back = !matches!(std::mem::replace(&mut host.contact, Contact::Connected), Contact::Connected);
        let has_moved = host.inventory.as_ref().is_none_or(|known| known.addresses != inventory.addresses);
        // Each host sends one every minute, and the next tick is soon enough for what else it may have changed.
        let is_awaited = is_back || has_moved || host.tried != tried;
        (host.seen_at, host.tried, host.missed_at) = (Some(Instant::now()), tried, None);
        if host.inventory.as_ref().is_none_or(|known| known.at_rest() != inventory.at_rest()) {
            host.changed_at = Instant::now();
        }
        host.inventory = Some(Arc::new(inventory));
        self.queue_may_move |= is_awaited;
        self.arrivals.extend((is_back || has_moved).then_some(id));
    }

    /// Does once for all of them what takes a look at every host.
    pub(super) async fn welcome_arrivals(&mut self) {
        let arrivals: HashSet<_> = self.arrivals.drain(..).collect();
        if arrivals.is_empty() {
            return;
        }
        // The stored copy only describes a host that is out of reach, so it need not be fresh.
        let inventories =
            arrivals.iter().filter_map(|id| Some((*id, self.hosts.get(id)?.inventory.clone()?)));
        if let Err(error) = self.store.save_inventories(&inventories.collect::<Vec<_>>()).await {
            tracing::error!("the inventories of {} hosts cannot be recorded: {error:#}", arrivals.len());
        }
        self.unsettle_runs_where(|host| arrivals.contains(&host));
        let has_choice = |fleet: &&Fleet| {
            fleet.spec.is_cluster()
                && fleet.spec.ssh_config.as_ref().is_some_and(|ssh| ssh.network().is_none())
                && fleet.members.iter().any(|member| arrivals.contains(&member.id))
        };
        for name in Vec::from_iter(self.fleets.values().filter(has_choice).map(|fleet| fleet.name.clone())) {
            self.introduce_peers(&name);
        }
    }

    /// Has each host of a cluster try the next two.
    fn introduce_peers(&mut self, fleet: &str) {
        let members = self.fleets[fleet].members.iter().map(|member| (member.id, &self.hosts[&member.id]));
        let ring: Vec<_> = members
            .filter(|(_, host)| host.is_connected())
            .filter_map(|(id, host)| Some((id, host, host.inventory.as_ref()?)))
            .collect();
        let lists = ring.iter().enumerate().map(|(position, (id, _, own))| {
            let next = (1..ring.len().min(3))
                .map(|step| &ring[(position + step) % ring.len()])
                .filter(|(_, peer, _)| peer.internal_ip.is_none());
            (*id, next.flat_map(|(.., peer)| fabrun_plan::worth_trying(own, peer)).collect())
        });
        for (id, addresses) in lists.collect::<Vec<(_, Vec<_>)>>() {
            if let Some(host) = self.hosts.get_mut(&id).filter(|host| host.to_try != addresses) {
                host.to_try.clone_from(&addresses);
                self.engine.try_peers(id, addresses);
            }
        }
    }

    pub(super) fn host_out_of_reach(&mut self, id: HostId, failure: Failure) {
        if let Some(host) = self.present_host(id) {
            host.contact = Contact::OutOfReach(failure);
            // Each try would be a step of the job, and a call to Slurm's controller.
            if matches!(host.route, Route::Slurm { .. }) {
                self.engine.forget(id);
            }
            self.queue_may_move = true;
            self.unsettle_runs_on(id);
        }
    }

    fn unsettle_runs_on(&mut self, host: HostId) {
        self.unsettle_runs_where(|id| id == host);
    }

    fn unsettle_runs_where(&mut self, is_affected: impl Fn(HostId) -> bool) {
        let on_host = self.runs.values().filter(|run| run.hosts().any(&is_affected));
        self.unsettled_runs.extend(on_host.map(|run| run.record.id));
        let on_host = self.allocations.iter().filter(|(_, own)| own.nodes().any(|(id, _)| is_affected(id)));
        self.unsettled_runs.extend(on_host.map(|(owner, _)| *owner));
    }
}
