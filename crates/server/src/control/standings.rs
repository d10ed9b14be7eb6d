//! What keeps a host out of placement: a cordon, or a fault in its inventory.

use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result};
use fabrun_fabric::findings;
use fabrun_protocol::check::{Cordon, HostChoice};
use fabrun_protocol::cloud::Offer;
use fabrun_protocol::evidence::{Finding, Severity};
use fabrun_protocol::placement::HostId;
use fabrun_spec::Problem;

use super::Controller;
use super::fleets::{Fleet, Member};
use crate::refusal::not_found;
use crate::store::NodeConditions;

/// When each member's inventory last changed, and what was found in them then. Every placement needs the
/// findings of the whole fleet, and they are most of its work.
type Found = (Vec<Option<Instant>>, Vec<Vec<Finding>>);

/// A fleet that changes gets a new one.
#[derive(Default)]
pub struct KnownFindings(Mutex<Found>);

impl Controller {
    pub(super) fn cordon_of(&self, host: HostId) -> Option<&Cordon> {
        self.standings.get(&host)?.cordon.as_ref()
    }

    pub(super) fn awaits_check(&self, host: HostId) -> bool {
        self.standings.get(&host).is_some_and(|standing| standing.awaits_check)
    }

    /// What each member was rented as.
    pub(super) fn offers_of(&self, fleet: &Fleet) -> Vec<Option<&Offer>> {
        match self.rental_of(fleet) {
            Some(tended) => tended.record.nodes().into_iter().map(|(lot, _)| Some(lot.offer())).collect(),
            None => vec![None; fleet.members.len()],
        }
    }

    /// For each member. A host that is out of reach has none, since its inventory is old.
    pub(super) fn findings_of(&self, fleet: &Fleet) -> Vec<Vec<Finding>> {
        let hosts = fleet
            .members
            .iter()
            .map(|member| Some(&self.hosts[&member.id]).filter(|host| host.is_connected()));
        let hosts: Vec<_> = hosts.collect();
        let grounds: Vec<_> = hosts.iter().map(|host| Some((*host)?.changed_at)).collect();
        let mut known = fleet.findings.0.lock().expect("no holder of this lock panics");
        if known.0 != grounds {
            let hosts = hosts.iter().copied().zip(self.offers_of(fleet));
            let hosts: Vec<_> = hosts
                .map(|(host, offer)| Some(findings::Host { inventory: host?.inventory.as_ref()?, offer }))
                .collect();
            let mut found = match fleet.spec.is_cluster() {
                true => findings::of_fleet(&hosts.iter().flatten().copied().collect::<Vec<_>>()),
                // Hosts that never work together need not be alike.
                false => hosts.iter().flatten().flat_map(|host| findings::of_fleet(&[*host])).collect(),
            }
            .into_iter();
            *known = (
                grounds,
                hosts.iter().map(|host| host.and_then(|_| found.next()).unwrap_or_default()).collect(),
            );
        }
        let of_member = |(member, mut findings): (&Member, Vec<Finding>)| {
            let accepted = self.standings.get(&member.id).map_or(&[][..], |standing| &standing.accepted);
            findings
                .iter_mut()
                .filter(|finding| accepted.contains(&finding.message))
                .for_each(|finding| finding.severity = Severity::Warning);
            findings
        };
        fleet.members.iter().zip(known.1.iter().cloned()).map(of_member).collect()
    }

    /// After an error, nothing has changed.
    pub(super) async fn change_standings(
        &mut self,
        hosts: impl IntoIterator<Item = HostId>,
        change: impl Fn(HostId, &mut NodeConditions),
    ) -> Result<()> {
        let changed = |host| {
            let mut standing = self.standings.get(&host).cloned().unwrap_or_default();
            change(host, &mut standing);
            (host, standing)
        };
        let changed: Vec<_> = hosts.into_iter().map(changed).collect();
        self.store.save_standings(&changed).await.context("the change cannot be recorded")?;
        self.standings.extend(changed);
        self.standings.retain(|_, standing| *standing != NodeConditions::default());
        self.queue_may_move = true;
        Ok(())
    }

    pub(super) async fn forget_old_standings(&mut self) -> Result<()> {
        let gone: Vec<_> =
            self.standings.keys().copied().filter(|host| !self.hosts.contains_key(host)).collect();
        self.change_standings(gone, |_, standing| *standing = NodeConditions::default()).await
    }

    pub(super) fn chosen(&self, name: &str, choice: &HostChoice) -> Result<Vec<&Member>> {
        let members = &self.fleet(name)?.members;
        let is_named = |member: &Member, word: &String| {
            [member.number.to_string(), format!("{name}-{}", member.number)].contains(word)
                || [&self.hosts[&member.id].name, &member.account].contains(&word)
        };
        if let Some(missing) =
            choice.hosts.iter().find(|word| !members.iter().any(|member| is_named(member, word)))
        {
            return Err(not_found(
                format!("the fleet {name} has no host `{missing}`"),
                "`fabrun fleet` lists their instance numbers and names",
            ));
        }
        let is_chosen = |member: &&Member| match &choice.hosts[..] {
            [] => self.cordon_of(member.id).is_some(),
            words => words.iter().any(|word| is_named(member, word)),
        };
        Some(members.iter().filter(is_chosen).collect::<Vec<_>>())
            .filter(|chosen| !chosen.is_empty())
            .ok_or_else(|| {
                Problem::new(
                    format!("no host of the fleet {name} is cordoned"),
                    "name a host, by its instance number or its name",
                )
                .into()
            })
    }

    /// A run that is on the host goes on.
    pub async fn cordon(&mut self, name: &str, choice: HostChoice) -> Result<()> {
        let hosts: Vec<_> = self.chosen(name, &choice)?.iter().map(|member| member.id).collect();
        let cordon = Cordon { reason: choice.reason.unwrap_or("by the user".into()), by_check: false };
        self.change_standings(hosts, |_, standing| standing.cordon = Some(cordon.clone())).await?;
        self.settle().await;
        Ok(())
    }

    /// Also accepts the faults that the host's inventory shows now.
    pub async fn uncordon(&mut self, name: &str, choice: HostChoice) -> Result<()> {
        let hosts: Vec<_> = self.chosen(name, &choice)?.iter().map(|member| member.id).collect();
        let fleet = self.fleet(name)?;
        let findings: Vec<_> =
            fleet.members.iter().map(|member| member.id).zip(self.findings_of(fleet)).collect();
        self.change_standings(hosts, |host, standing| {
            let own = findings.iter().filter(|(own, _)| *own == host).flat_map(|(_, findings)| findings);
            standing.accepted.extend(
                own.filter(|finding| finding.severity == Severity::Error)
                    .map(|finding| finding.message.clone()),
            );
            standing.lift_cordon();
        })
        .await?;
        self.settle().await;
        Ok(())
    }
}
