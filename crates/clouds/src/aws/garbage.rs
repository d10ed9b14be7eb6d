//! Finds what has fabrun's tags, and removes what a fleet no longer needs.

use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{Address, Filter, Instance, PlacementGroup, SecurityGroup, Tag};
use fabrun_protocol::cloud::Resource;
use fabrun_spec::{Backend, is_allowed};
use futures_util::future::join_all;

use super::errors::During;
use super::{Aws, filter, tag};
use crate::error::Tolerate;
use crate::order::{FLEET_ID_TAG, SERVER_TAG, resource};
use crate::{Collected, DesiredResources, Owner, Result, Scope, Tagged};

pub fn own_filter(owner: &Owner) -> Filter {
    filter(&format!("tag:{FLEET_ID_TAG}"), [owner.fleet_id])
}

pub fn state(instance: &Instance) -> &str {
    instance.state().and_then(|state| state.name()).map_or("", |name| name.as_str())
}

pub async fn instances(ec2: &Client, wanted: Filter) -> Result<Vec<Instance>> {
    let pages = ec2.describe_instances().filters(wanted).into_paginator().items().send();
    let reservations = pages.try_collect().await.during("ec2:DescribeInstances")?;
    Ok(reservations.into_iter().flat_map(|reservation| reservation.instances.unwrap_or_default()).collect())
}

pub async fn addresses(ec2: &Client, wanted: Filter) -> Result<Vec<Address>> {
    let answer = ec2.describe_addresses().filters(wanted).send().await.during("ec2:DescribeAddresses")?;
    Ok(answer.addresses.unwrap_or_default())
}

async fn placement_groups(ec2: &Client, wanted: Filter) -> Result<Vec<PlacementGroup>> {
    let answer =
        ec2.describe_placement_groups().filters(wanted).send().await.during("ec2:DescribePlacementGroups")?;
    let mut groups = answer.placement_groups.unwrap_or_default();
    groups.retain(|group| group.state().is_none_or(|state| state.as_str() != "deleted"));
    Ok(groups)
}

async fn security_groups(ec2: &Client, wanted: Filter) -> Result<Vec<SecurityGroup>> {
    let pages = ec2.describe_security_groups().filters(wanted).into_paginator().items().send();
    pages.try_collect().await.during("ec2:DescribeSecurityGroups")
}

fn owner_of(tags: &[Tag]) -> Option<Owner> {
    Owner::from_tags(|key| tag(tags, key))
}

/// What costs most goes first, and a failure with one kind does not spare the others.
pub async fn garbage_collect(ec2: &Client, owner: &Owner, keep: &DesiredResources) -> Result<Collected> {
    let mut pass = Pass { ec2, owner, keep, tidied: Collected::default() };
    let instances = pass.end_instances().await;
    if !pass.tidied.spared.is_empty() {
        return instances.map(|()| pass.tidied);
    }
    let has_instances_to_end = !pass.tidied.found.is_empty();
    let addresses = pass.release_addresses().await;
    instances?;
    // Groups cannot be deleted until their instances are gone.
    let groups = if has_instances_to_end {
        Ok(())
    } else {
        pass.delete_security_groups().await.and(pass.delete_placement_groups().await)
    };
    addresses.and(groups).map(|()| pass.tidied)
}

struct Pass<'a> {
    ec2: &'a Client,
    owner: &'a Owner,
    keep: &'a DesiredResources,
    tidied: Collected,
}

impl Pass<'_> {
    fn owns(&self, tags: &[Tag]) -> bool {
        owner_of(tags).as_ref() == Some(self.owner)
    }

    async fn end_instances(&mut self) -> Result<()> {
        let (mut unseen, mut unwanted) = (self.keep.expected.clone(), Vec::new());
        for instance in instances(self.ec2, own_filter(self.owner)).await? {
            let Some(id) = instance.instance_id().filter(|_| self.owns(instance.tags())) else { continue };
            unseen.remove(id);
            match (state(&instance), self.keep.instances.contains(id)) {
                ("pending" | "running", true) => drop(self.tidied.running.insert(id.to_owned())),
                ("terminated", _) | (_, true) => {}
                ("pending" | "running", false) if self.keep.spares(id) => {
                    self.tidied.spared.push(id.to_owned())
                }
                (state, false) => {
                    self.tidied.found.push(resource(ResourceKind::Instance, id));
                    unwanted.extend((state != "shutting-down").then(|| id.to_owned()));
                }
            }
        }
        self.tidied.running.extend(unseen.intersection(&self.keep.instances).cloned());
        self.tidied
            .found
            .extend(unseen.difference(&self.keep.instances).map(|id| resource(ResourceKind::Instance, id)));
        if !unwanted.is_empty() {
            self.ec2
                .terminate_instances()
                .set_instance_ids(Some(unwanted))
                .send()
                .await
                .during("ec2:TerminateInstances")?;
        }
        Ok(())
    }

    async fn release_addresses(&mut self) -> Result<()> {
        for address in addresses(self.ec2, own_filter(self.owner)).await? {
            // In a default VPC, releasing an address takes it from its instance.
            let is_kept = address.instance_id().is_some_and(|id| self.keep.instances.contains(id))
                || address
                    .public_ip()
                    .and_then(|ip| ip.parse().ok())
                    .is_some_and(|ip| self.keep.addresses.contains(&ip));
            let Some(id) = address.allocation_id().filter(|_| self.owns(address.tags()) && !is_kept) else {
                continue;
            };
            self.tidied.found.push(resource(ResourceKind::Address, address.public_ip().unwrap_or(id)));
            // An instance that ends lets go of its address, which a later pass then releases.
            if address.association_id.is_none() {
                let request = self.ec2.release_address().allocation_id(id);
                let request = request.set_network_border_group(address.network_border_group.clone());
                let released = request.send().await.during("ec2:ReleaseAddress");
                released.tolerate(&["InvalidAllocationID.NotFound", "InvalidIPAddress.InUse"])?;
            }
        }
        Ok(())
    }

    async fn delete_placement_groups(&mut self) -> Result<()> {
        if self.keep.is_ungrouped {
            return Ok(());
        }
        for group in placement_groups(self.ec2, own_filter(self.owner)).await? {
            let is_unwanted = |name: &&str| self.owns(group.tags()) && !self.keep.parts.contains(*name);
            let Some(name) = group.group_name().filter(is_unwanted) else { continue };
            self.tidied.found.push(resource(ResourceKind::PlacementGroup, name));
            let deleted = self
                .ec2
                .delete_placement_group()
                .group_name(name)
                .send()
                .await
                .during("ec2:DeletePlacementGroup");
            deleted.tolerate(&["InvalidPlacementGroup.Unknown", "InvalidPlacementGroup.InUse"])?;
        }
        Ok(())
    }

    async fn delete_security_groups(&mut self) -> Result<()> {
        if self.keep.goes_on {
            return Ok(());
        }
        for group in security_groups(self.ec2, own_filter(self.owner)).await? {
            let Some(id) = group.group_id().filter(|_| self.owns(group.tags())) else { continue };
            self.tidied.found.push(resource(ResourceKind::SecurityGroup, id));
            let deleted =
                self.ec2.delete_security_group().group_id(id).send().await.during("ec2:DeleteSecurityGroup");
            deleted.tolerate(&["InvalidGroup.NotFound", "DependencyViolation"])?;
        }
        Ok(())
    }
}

pub async fn tagged(aws: &Aws) -> Result<Tagged> {
    let account = aws.account().await?;
    let regions: Vec<_> =
        aws.regions().await?.iter().filter(|region| is_allowed(&aws.config.regions, region)).collect();
    let mut tagged = Tagged::default();
    let results = join_all(regions.iter().map(|region| tagged_in(aws, region)).collect::<Vec<_>>()).await;
    for (region, kinds) in regions.into_iter().zip(results) {
        let mut failure = None;
        // A kind that cannot be listed does not hide the others.
        for (owner, resource) in
            kinds.into_iter().filter_map(|kind| kind.map_err(|error| failure = Some(error)).ok()).flatten()
        {
            let scope =
                Scope { owner, backend: Backend::Aws, account: account.to_owned(), region: region.clone() };
            tagged.resources.entry(scope).or_default().push(resource);
        }
        tagged.warnings.extend(failure.map(|error| format!("{region} was not searched in full: {error}")));
    }
    Ok(tagged)
}

async fn tagged_in(aws: &Aws, region: &str) -> [Result<Vec<(Owner, Resource)>>; 4] {
    fn owned<T>(
        kind: &str,
        listed: Result<Vec<T>>,
        identify: impl Fn(&T) -> (Option<&str>, &[Tag]),
    ) -> Result<Vec<(Owner, Resource)>> {
        Ok(listed?
            .iter()
            .map(identify)
            .filter_map(|(id, tags)| Some((owner_of(tags)?, resource(kind, id?))))
            .collect())
    }
    let (ec2, any) = (&aws.ec2(region).await, || filter("tag-key", [SERVER_TAG]));
    let (instances, addresses, placement_groups, security_groups) = tokio::join!(
        instances(ec2, any()),
        addresses(ec2, any()),
        placement_groups(ec2, any()),
        security_groups(ec2, any())
    );
    [
        owned("instance", instances, |one| {
            (one.instance_id().filter(|_| state(one) != "terminated"), one.tags())
        }),
        owned("address", addresses, |one| (one.public_ip(), one.tags())),
        owned("placement group", placement_groups, |one| (one.group_name(), one.tags())),
        owned("security group", security_groups, |one| (one.group_id(), one.tags())),
    ]
}
