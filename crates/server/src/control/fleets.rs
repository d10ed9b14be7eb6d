//! Creating, changing and deleting fleets.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fabrun_protocol::Millis;
use fabrun_protocol::api::{FleetDeletion, FleetRequest};
use fabrun_protocol::check::HostChoice;
use fabrun_protocol::placement::HostId;
use fabrun_providers::{Route, ssh};
use fabrun_spec::{Problem, closest};
use uuid::Uuid;

use super::hosts::Host;
use super::planning::{refuse_bare_names, refuse_offline};
use super::standings::KnownFindings;
use super::{Control, Controller, fleet_difference};
use crate::access::{Caller, confinement};
use crate::names::fleet_name;
use crate::refusal::{conflict, not_found};
use crate::rental::CloudFleet;
use crate::store::{FleetRecord, HostRecord};

/// Long enough to kill a job and remove its container, or to find that its host is out of reach.
const ABORT_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Fleet {
    pub name: String,
    pub user: String,
    pub is_confined: bool,
    pub origin: Option<String>,
    pub spec: fabrun_spec::Fleet,
    pub created_at: Millis,
    /// In the order of the spec's hosts.
    pub members: Vec<Member>,
    /// How many requests are waiting for its runs to end. Meanwhile it takes no new ones.
    pub changing: u32,
    /// Set for a cloud fleet, whose record everything else here is taken from.
    pub rental: Option<Uuid>,
    pub findings: KnownFindings,
}

pub struct Member {
    pub id: HostId,
    pub number: u32,
    pub account: String,
}

/// What a request makes of a fleet.
pub(super) enum Revision {
    /// `None` deletes it.
    Listed(Option<Box<FleetRecord>>),
    Rented(Vec<CloudFleet>),
}

impl Revision {
    pub fn hosts(&self) -> HashSet<HostId> {
        match self {
            Self::Listed(record) => {
                record.iter().flat_map(|record| &record.hosts).map(|host| host.id).collect()
            }
            Self::Rented(records) => {
                records.iter().flat_map(CloudFleet::nodes).map(|(_, node)| node.host).collect()
            }
        }
    }
}

pub(super) fn listed_hosts(spec: &fabrun_spec::Fleet) -> Vec<ssh::ListedHost> {
    spec.ssh_config.iter().flat_map(ssh::hosts).collect()
}

impl Control {
    pub async fn apply_fleet(&self, request: FleetRequest, caller: &Caller) -> Result<String> {
        let name = fleet_name(&request.fleet, request.origin.as_deref());
        let force = request.force;
        if request.fleet.ssh_config.is_none() {
            refuse_offline(request.offline)?;
            // No node is given back for a fleet that cannot be had.
            self.plan_fleet(&request, caller, false).await?;
        }
        self.replace_fleet(name.clone(), force, caller, move |controller, caller| {
            controller.fleet_after(&request, caller)
        })
        .await?;
        Ok(name)
    }

    pub async fn delete_fleet(&self, name: String, deletion: FleetDeletion, caller: &Caller) -> Result<()> {
        self.replace_fleet(name.clone(), deletion.force, caller, move |controller, caller| {
            controller.check_fleet_owner(&name, caller)?;
            if deletion.forget {
                return Ok(Revision::Rented(controller.rentals_forgetting(&name)?));
            }
            controller.fleet_without(&name, &deletion.instances)
        })
        .await
    }

    pub async fn replace_hosts(&self, name: String, choice: HostChoice, caller: &Caller) -> Result<()> {
        let instances: Vec<_> =
            self.read().await.chosen(&name, &choice)?.iter().map(|member| member.number).collect();
        self.replace_fleet(name.clone(), choice.force, caller, move |controller, caller| {
            controller.check_fleet_owner(&name, caller)?;
            Ok(Revision::Rented(vec![controller.rental_replacing(&name, &instances)?]))
        })
        .await
    }

    /// Makes the fleet what `replacement` gives, or deletes it, once the runs on the hosts that leave
    /// have been aborted.
    async fn replace_fleet(
        &self,
        name: String,
        force: bool,
        caller: &Caller,
        replacement: impl Fn(&mut Controller, &Caller) -> Result<Revision> + Send + Sync + 'static,
    ) -> Result<()> {
        let (control, caller) = (self.clone(), caller.clone());
        self.change(async move |mut controller| {
            let mut revision = replacement(&mut controller, &caller)?;
            let displaced = controller.displaced_runs(&name, &revision, force)?;
            for run in displaced.iter().chain(&controller.runs_cut_short(&name, &revision)) {
                let record = &controller.runs[run].record;
                caller.check_owns(
                    &record.user,
                    format_args!("the run {}, which this would end,", record.name),
                )?;
            }
            if !displaced.is_empty() {
                controller.record_stops(&displaced, true, &caller.user).await?;
                controller.fleets.entry(name.clone()).and_modify(|fleet| fleet.changing += 1);
                controller.settle().await;
                drop(controller);
                control
                    .wait_until(ABORT_TIMEOUT, |now| displaced.iter().all(|run| !now.runs.contains_key(run)))
                    .await;
                controller = control.controller.clone().lock_owned().await;
                controller
                    .fleets
                    .entry(name.clone())
                    .and_modify(|fleet| fleet.changing = fleet.changing.saturating_sub(1));
                revision = replacement(&mut controller, &caller)?;
                // The fleet may have been changed meanwhile, and other hosts then leave.
                if controller
                    .displaced_runs(&name, &revision, force)?
                    .iter()
                    .any(|run| !displaced.contains(run))
                {
                    return Err(conflict(
                        format!("the fleet {name} changed while its runs were aborted"),
                        "try again",
                    ));
                }
            }
            match revision {
                Revision::Listed(record) => {
                    controller.store_fleet(&name, record.map(|record| *record)).await?
                }
                Revision::Rented(records) => controller.store_rentals(records).await?,
            }
            controller.unsettled_runs.extend(displaced);
            controller.queue_may_move = true;
            controller.settle().await;
            Ok(())
        })
        .await
    }
}

impl Controller {
    /// Passes if there is no such fleet.
    pub fn check_fleet_owner(&self, name: &str, caller: &Caller) -> Result<()> {
        self.fleets
            .get(name)
            .map_or(Ok(()), |fleet| caller.check_owns(&fleet.user, format_args!("the fleet {name}")))
    }

    pub(super) fn fleet_after(&mut self, request: &FleetRequest, caller: &Caller) -> Result<Revision> {
        self.refresh_config()?;
        request.fleet.check()?;
        request.fleet.check_applicable()?;
        refuse_bare_names(&request.fleet.env)?;
        let (name, is_rented) =
            (fleet_name(&request.fleet, request.origin.as_deref()), request.fleet.ssh_config.is_none());
        self.check_fleet_owner(&name, caller)?;
        confinement::check_fleet(caller, &request.fleet)?;
        let user = self.fleets.get(&name).map_or(&caller.user, |fleet| &fleet.user).clone();
        if self.fleets.get(&name).is_some_and(|fleet| fleet.rental.is_some() != is_rented) {
            let message = format!("the fleet {name} cannot change between SSH hosts and a cloud");
            return Err(conflict(
                message,
                format!("run `fabrun fleet delete {name}` first, or choose another name"),
            ));
        }
        Ok(match is_rented {
            true => Revision::Rented(self.rentals_after(&name, request, user)?),
            false => Revision::Listed(Some(
                self.listed_fleet_after(name, request, user, !caller.is_admin())?.into(),
            )),
        })
    }

    /// A host that stays keeps its id, and so its jobs.
    fn listed_fleet_after(
        &self,
        name: String,
        request: &FleetRequest,
        user: String,
        is_confined: bool,
    ) -> Result<FleetRecord> {
        let listed = listed_hosts(&request.fleet);
        for other in self.fleets.values().filter(|other| other.name != name) {
            let taken: HashSet<_> = listed_hosts(&other.spec).iter().map(ssh::ListedHost::machine).collect();
            if let Some((index, host)) =
                listed.iter().enumerate().find(|(_, host)| taken.contains(&host.machine()))
            {
                let message = format!("{} is already in the fleet {}", host.hostname(), other.name);
                let fix = format!(
                    "remove it there, run `fabrun fleet delete {0}`, or set `name: {0}` here",
                    other.name
                );
                return Err(Problem::new(message, fix).at(format!("ssh_config.hosts.{index}")).into());
            }
        }
        let existing = self.fleets.get(&name);
        let kept: HashMap<_, _> = existing
            .iter()
            .flat_map(|fleet| &fleet.members)
            .map(|member| (&member.account, member.id))
            .collect();
        let host_record = |(number, host): (u32, &ssh::ListedHost)| {
            let account = host.account();
            self.host_record(kept.get(&account).copied().unwrap_or_else(Uuid::new_v4), number, account)
        };
        Ok(FleetRecord {
            hosts: (0..).zip(&listed).map(host_record).collect(),
            origin: request.origin.clone(),
            spec: request.fleet.clone(),
            created_at: existing.map_or_else(fabrun_protocol::now, |fleet| fleet.created_at),
            name,
            user,
            is_confined,
        })
    }

    /// The fleet without these instances, or with none named, without any.
    fn fleet_without(&self, name: &str, instances: &[u32]) -> Result<Revision> {
        let fleet = self.fleet(name)?;
        if let Some(missing) =
            instances.iter().find(|number| fleet.members.iter().all(|member| member.number != **number))
        {
            return Err(not_found(
                format!("the fleet {name} has no instance {missing}"),
                "`fabrun fleet` lists them",
            ));
        }
        if fleet.rental.is_some() {
            return Ok(Revision::Rented(self.rentals_without(name, instances)));
        }
        let stays = |member: &Member| !instances.is_empty() && !instances.contains(&member.number);
        let mut spec = fleet.spec.clone();
        if let Some(config) = &mut spec.ssh_config {
            let mut members = fleet.members.iter();
            config.hosts.retain(|_| members.next().is_some_and(stays));
        }
        let staying = fleet.members.iter().filter(|member| stays(member));
        let hosts: Vec<_> = staying
            .map(|member| self.host_record(member.id, member.number, member.account.clone()))
            .collect();
        let (name, origin) = (name.to_owned(), fleet.origin.clone());
        let (user, is_confined, created_at) = (fleet.user.clone(), fleet.is_confined, fleet.created_at);
        let record = FleetRecord { name, user, is_confined, origin, spec, created_at, hosts };
        Ok(Revision::Listed((!record.hosts.is_empty()).then(|| record.into())))
    }

    fn host_record(&self, id: HostId, number: u32, account: String) -> HostRecord {
        HostRecord {
            id,
            number,
            account,
            inventory: self.hosts.get(&id).and_then(|host| host.inventory.clone()),
        }
    }

    /// The runs that must end before the fleet can be revised. Without `force`, a busy fleet may lose
    /// only idle hosts, and one of SSH hosts may not change in any other way.
    fn displaced_runs(&self, name: &str, revision: &Revision, force: bool) -> Result<Vec<Uuid>> {
        let Some(fleet) = self.fleets.get(name) else { return Ok(Vec::new()) };
        let members: HashSet<_> = fleet.members.iter().map(|member| member.id).collect();
        let displaced = self.runs_on(&(&members - &revision.hosts()));
        let spares_the_rest = match revision {
            Revision::Listed(None) => false,
            Revision::Listed(Some(record)) => fleet_difference::between(&fleet.spec, &record.spec)
                .iter()
                .all(|line| line.starts_with("- ssh_config.hosts:")),
            Revision::Rented(_) => true,
        };
        let affected = if spares_the_rest { displaced.clone() } else { self.runs_on(&members) };
        if !force && !affected.is_empty() {
            let names: Vec<_> = affected.into_iter().map(|(name, _)| name).collect();
            let fix = "wait for that or stop it, or pass --force, which aborts the runs on hosts that leave";
            return Err(conflict(format!("the fleet {name} is busy with {}", names.join(", ")), fix));
        }
        Ok(displaced.into_iter().map(|(_, id)| id).collect())
    }

    /// The fleet's runs, if the revision brings the end of its `ttl` forward.
    fn runs_cut_short(&self, name: &str, revision: &Revision) -> Vec<Uuid> {
        let Revision::Rented(records) = revision else { return Vec::new() };
        let end = |record: &CloudFleet| record.deadline().unwrap_or(Millis::MAX);
        let now =
            self.fleets.get(name).and_then(|fleet| self.rental_of(fleet)).map(|tended| end(&tended.record));
        let runs =
            records.last().filter(|record| Some(end(record)) < now).map(|_| self.runs_on(&revision.hosts()));
        runs.into_iter().flatten().map(|(_, id)| id).collect()
    }

    pub(super) fn runs_on(&self, hosts: &HashSet<HostId>) -> Vec<(String, Uuid)> {
        let on_hosts = self.runs.values().filter(|run| run.hosts().any(|host| hosts.contains(&host)));
        let mut runs: Vec<_> = on_hosts.map(|run| (run.record.name.clone(), run.record.id)).collect();
        runs.sort();
        runs
    }

    async fn store_fleet(&mut self, name: &str, record: Option<FleetRecord>) -> Result<()> {
        // All that can fail comes before the first change.
        let routes = record.as_ref().map(|record| self.routes_of(record)).transpose()?;
        match &record {
            Some(record) => self.store.save_fleet(record).await,
            None => self.store.delete_fleet(name).await,
        }
        .context("the fleet cannot be recorded")?;
        let staying: Vec<_> = record.iter().flat_map(|record| &record.hosts).map(|host| host.id).collect();
        let stays: HashSet<_> = staying.iter().collect();
        let members =
            self.fleets.get(name).into_iter().flat_map(|fleet| &fleet.members).map(|member| member.id);
        Vec::from_iter(members.filter(|id| !stays.contains(id)))
            .into_iter()
            .for_each(|id| self.forget_host(id));
        match record.zip(routes) {
            Some((record, routes)) => self.adopt_fleet(record, routes),
            None => {
                self.fleets.remove(name);
                let _ = fabrun_host::removal::remove_tree(&self.home.fleet_keys(name));
            }
        }
        staying.into_iter().for_each(|host| self.connect(host));
        Ok(())
    }

    /// For each host. It writes the keys that they need.
    pub(super) fn routes_of(&self, record: &FleetRecord) -> Result<Vec<Route>> {
        let route = |host: &ssh::ListedHost| {
            host.login(&self.home.fleet_keys(&record.name), record.is_confined).map(Route::Ssh)
        };
        listed_hosts(&record.spec)
            .iter()
            .map(route)
            .collect::<Result<_, _>>()
            .context("cannot write the fleet's key")
    }

    pub(super) fn adopt_fleet(&mut self, record: FleetRecord, routes: Vec<Route>) {
        let FleetRecord { name, user, is_confined, origin, spec, created_at, hosts } = record;
        let mut members = Vec::new();
        let listed = listed_hosts(&spec);
        for (((HostRecord { id, number, account, inventory }, listed), host_name), route) in
            hosts.into_iter().zip(&listed).zip(ssh::names(&listed)).zip(routes)
        {
            let host = self
                .hosts
                .entry(id)
                .or_insert_with(|| Host { inventory, ..Host::new(&host_name, route.clone()) });
            host.name = host_name;
            (host.route, host.internal_ip, host.applied_at) = (route, listed.internal_ip(), Instant::now());
            members.push(Member { id, number, account });
        }
        let changing = self.fleets.get(&name).map_or(0, |fleet| fleet.changing);
        self.fleets.insert(
            name.clone(),
            Fleet {
                name,
                user,
                is_confined,
                origin,
                spec,
                created_at,
                members,
                changing,
                rental: None,
                findings: KnownFindings::default(),
            },
        );
    }

    pub(super) fn fleet(&self, name: &str) -> Result<&Fleet> {
        self.fleets.get(name).ok_or_else(|| {
            let meant = closest(name, self.fleets.keys().map(String::as_str));
            let fix =
                meant.map_or("`fabrun fleet` lists them".into(), |meant| format!("did you mean `{meant}`?"));
            not_found(format!("there is no fleet `{name}`"), fix)
        })
    }
}
