//! Finds what has fabrun's tags, and removes what a fleet no longer needs.

use std::collections::BTreeSet;

use fabrun_spec::Backend;
use futures_util::future::join_all;
use google_cloud_compute_v1::model::{Firewall, Instance, Network, ResourcePolicy};

use super::api::{Api, list_all};
use super::errors::{IN_USE, NOT_FOUND, NOT_READY};
use super::{described, name_in, networks, region_of};
use crate::error::Tolerate;
use crate::order::{FLEET_ID_TAG, SERVER_TAG, resource};
use crate::{CloudError, Collected, DesiredResources, ErrorKind, Owner, Result, Scope, Tagged};

const OWN_NAMES: &str = "name eq \"fabrun-.*\"";
/// A later pass sees what became of it.
const FOR_A_LATER_PASS: [&str; 3] = [NOT_FOUND, IN_USE, NOT_READY];

pub fn status(instance: &Instance) -> &str {
    instance.status.as_ref().and_then(|status| status.name()).unwrap_or_default()
}

pub fn is_alive(instance: &Instance) -> bool {
    matches!(status(instance), "PENDING" | "PROVISIONING" | "STAGING" | "RUNNING" | "REPAIRING")
}

fn place_of(instance: &Instance) -> Option<(Owner, String)> {
    let owner = Owner::from_tags(|key| instance.labels.get(key).map(String::as_str))?;
    Some((owner, region_of(name_in(&instance.zone)).to_owned()))
}

fn is_in(scope: &Scope, place: Option<(Owner, String)>) -> bool {
    place.is_some_and(|(owner, region)| owner == scope.owner && region == scope.region)
}

/// What an aggregated listing found. A zone that did not answer must never be taken for empty.
struct Partial<T> {
    items: Vec<T>,
    /// The zones and regions that did not answer.
    unreachable: Vec<String>,
}

impl<T> Partial<T> {
    /// `pages` has each page's items, and its unreachable scopes.
    fn new(pages: Vec<(Vec<T>, Vec<String>)>) -> Self {
        let (items, scopes): (Vec<_>, Vec<_>) = pages.into_iter().unzip();
        let places = scopes.into_iter().flatten().map(|scope| name_in(&Some(scope)).to_owned());
        Self { items: items.into_iter().flatten().collect(), unreachable: places.collect() }
    }

    /// The items, provided that they are all of those in `region`.
    fn whole_in(self, region: &str) -> Result<Vec<T>> {
        match self.unreachable.iter().find(|place| *place == region || region_of(place) == region) {
            Some(place) => {
                Err(CloudError::new(ErrorKind::Unanswered, format!("{place} did not answer"), "try again"))
            }
            None => Ok(self.items),
        }
    }
}

async fn instances(api: &Api, project: &str, filter: Option<String>) -> Result<Partial<Instance>> {
    let request = api.instances.aggregated_list().set_project(project).set_or_clear_filter(filter);
    let pages = list_all!("compute.instances.list", request, |page| {
        [(page.items.into_values().flat_map(|zone| zone.instances).collect(), page.unreachables)]
    });
    pages.await.map(Partial::new)
}

pub async fn instances_of(api: &Api, scope: &Scope) -> Result<Vec<Instance>> {
    let filter = format!("labels.{FLEET_ID_TAG} = \"{}\"", scope.owner.fleet_id);
    let mut own = instances(api, &scope.account, Some(filter)).await?.whole_in(&scope.region)?;
    own.retain(|instance| is_in(scope, place_of(instance)));
    Ok(own)
}

pub async fn rules(api: &Api, project: &str) -> Result<Vec<Firewall>> {
    list_all!("compute.firewalls.list", api.firewalls.list().set_project(project).set_filter(OWN_NAMES)).await
}

async fn policies(api: &Api, project: &str) -> Result<Partial<ResourcePolicy>> {
    let request = api.policies.aggregated_list().set_project(project).set_filter(OWN_NAMES);
    let pages = list_all!("compute.resourcePolicies.list", request, |page| {
        [(page.items.into_values().flat_map(|region| region.resource_policies).collect(), page.unreachables)]
    });
    pages.await.map(Partial::new)
}

async fn own_networks(api: &Api, project: &str) -> Result<Vec<Network>> {
    list_all!("compute.networks.list", api.networks.list().set_project(project).set_filter(OWN_NAMES)).await
}

/// Of `networks`, those that no instance is in. Someone else's instance keeps a network too.
async fn without_instances(api: &Api, project: &str, mut networks: Vec<Network>) -> Result<Partial<Network>> {
    let Partial { items, unreachable } = instances(api, project, None).await?;
    let interfaces = || items.iter().flat_map(|instance| &instance.network_interfaces);
    networks.retain(|network| {
        interfaces().all(|interface| name_in(&interface.network) != name_in(&network.name))
    });
    Ok(Partial { items: networks, unreachable })
}

async fn all<F: Future<Output = Result<()>>>(deletions: Vec<F>) -> Result<()> {
    join_all(deletions).await.into_iter().try_for_each(|result| result.tolerate(&FOR_A_LATER_PASS).map(drop))
}

/// What costs most goes first, and each kind only once what depends on it is gone.
pub async fn garbage_collect(api: &Api, scope: &Scope, keep: &DesiredResources) -> Result<Collected> {
    let (project, mut tidied) = (&scope.account, Collected::default());
    let (kept, mut unwanted): (Vec<_>, Vec<_>) = instances_of(api, scope)
        .await?
        .into_iter()
        .partition(|instance| keep.instances.contains(name_in(&instance.name)));
    tidied.running = kept
        .iter()
        .filter(|instance| is_alive(instance))
        .filter_map(|instance| instance.name.clone())
        .collect();
    let spared =
        unwanted.extract_if(.., |instance| is_alive(instance) && keep.spares(name_in(&instance.name)));
    tidied.spared = spared.filter_map(|instance| instance.name).collect();
    tidied
        .found
        .extend(unwanted.iter().map(|instance| resource(ResourceKind::Instance, name_in(&instance.name))));
    all(unwanted
        .iter()
        .map(|instance| {
            let delete = api
                .instances
                .delete()
                .set_project(project)
                .set_zone(name_in(&instance.zone))
                .set_instance(name_in(&instance.name));
            api.complete(project, "compute.instances.delete", move || delete.clone().send())
        })
        .collect())
    .await?;

    if !tidied.spared.is_empty() {
        return Ok(tidied);
    }
    let is_unwanted = |name: &Option<String>, description: &Option<String>| {
        is_in(scope, described(description)) && !keep.parts.contains(name_in(name))
    };
    let mut policies = policies(api, project).await?.whole_in(&scope.region)?;
    policies.retain(|policy| is_unwanted(&policy.name, &policy.description));
    tidied
        .found
        .extend(policies.iter().map(|policy| resource(ResourceKind::PlacementPolicy, name_in(&policy.name))));
    all(policies
        .iter()
        .map(|policy| {
            let delete = api
                .policies
                .delete()
                .set_project(project)
                .set_region(&scope.region)
                .set_resource_policy(name_in(&policy.name));
            api.complete(project, "compute.resourcePolicies.delete", move || delete.clone().send())
        })
        .collect())
    .await?;

    let mut rules = rules(api, project).await?;
    let is_kept = |name: &str| keep.parts.iter().any(|part| super::firewall::closing_rule(part) == name);
    rules.retain(|rule| is_unwanted(&rule.name, &rule.description) && !is_kept(name_in(&rule.name)));
    tidied.found.extend(rules.iter().map(|rule| resource(ResourceKind::FirewallRule, name_in(&rule.name))));
    all(rules
        .iter()
        .map(|rule| {
            let delete = api.firewalls.delete().set_project(project).set_firewall(name_in(&rule.name));
            api.complete(project, "compute.firewalls.delete", move || delete.clone().send())
        })
        .collect())
    .await?;

    // A fleet that still needs its rules and policy here is between two calls of a launch, or has instances.
    if tidied.running.is_empty() && keep.parts.is_empty() {
        delete_unused_networks(api, scope, &mut tidied).await?;
    }
    Ok(tidied)
}

/// Whichever fleet is the last to leave removes a network, whichever of the server's fleets made it.
async fn delete_unused_networks(api: &Api, scope: &Scope, tidied: &mut Collected) -> Result<()> {
    let project = &scope.account;
    let unused = async || {
        let mut networks = own_networks(api, project).await?;
        networks.retain(|network| {
            described(&network.description)
                .is_some_and(|(owner, region)| owner.server == scope.owner.server && region == scope.region)
        });
        if networks.is_empty() {
            Ok(networks)
        } else {
            without_instances(api, project, networks).await?.whole_in(&scope.region)
        }
    };
    // Waiting for another fleet's launch is worth it only if there may be something to remove.
    let _alone = match networks::SHARED.try_write() {
        Ok(guard) => guard,
        Err(_) if unused().await?.is_empty() => return Ok(()),
        Err(_) => networks::SHARED.write().await,
    };
    let mut networks = unused().await?;
    if networks.is_empty() {
        return Ok(());
    }
    // Another fleet's rule shows that it has yet to launch there or to leave, and so may its RoCE network.
    let others: Vec<_> = rules(api, project)
        .await?
        .into_iter()
        .filter(|rule| !is_in(scope, described(&rule.description)))
        .collect();
    let zone_of = |name: &str| name.rsplit_once('-').map(|(zone, _)| zone.to_owned());
    networks.retain(|network| {
        others.iter().all(|rule| zone_of(name_in(&rule.network)) != zone_of(name_in(&network.name)))
    });
    tidied
        .found
        .extend(networks.iter().map(|network| resource(ResourceKind::Network, name_in(&network.name))));
    let subnets =
        networks.iter().flat_map(|network| &network.subnetworks).filter_map(|url| url.rsplit('/').next());
    all(subnets
        .map(|name| {
            let delete =
                api.subnetworks.delete().set_project(project).set_region(&scope.region).set_subnetwork(name);
            api.complete(project, "compute.subnetworks.delete", move || delete.clone().send())
        })
        .collect())
    .await?;
    all(networks
        .iter()
        .map(|network| {
            let delete = api.networks.delete().set_project(project).set_network(name_in(&network.name));
            api.complete(project, "compute.networks.delete", move || delete.clone().send())
        })
        .collect())
    .await
}

pub async fn tagged(api: &Api, project: &str) -> Result<Tagged> {
    let (instances, rules, policies, networks) = tokio::try_join!(
        instances(api, project, Some(format!("labels.{SERVER_TAG}:*"))),
        rules(api, project),
        policies(api, project),
        async { without_instances(api, project, own_networks(api, project).await?).await },
    )?;
    let found = (instances.items.iter().map(|one| ("instance", &one.name, place_of(one))))
        .chain(rules.iter().map(|one| ("firewall rule", &one.name, described(&one.description))))
        .chain(policies.items.iter().map(|one| ("placement policy", &one.name, described(&one.description))))
        .chain(networks.items.iter().map(|one| ("network", &one.name, described(&one.description))));
    let silent: BTreeSet<_> = instances.unreachable.iter().chain(&policies.unreachable).collect();
    let warnings = silent.into_iter().map(|place| format!("{place} did not answer, and was left out"));
    let mut tagged = Tagged { warnings: warnings.collect(), ..Tagged::default() };
    for (kind, name, place) in found {
        let Some((owner, region)) = place else { continue };
        let scope = Scope { owner, backend: Backend::Gcp, account: project.to_owned(), region };
        tagged.resources.entry(scope).or_default().push(resource(kind, name_in(name)));
    }
    Ok(tagged)
}
