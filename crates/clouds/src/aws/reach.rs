//! Gives new instances their addresses, and finds where they are in the network.

use std::collections::HashMap;

use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{Address, DomainType, Instance, InstanceNetworkInterface, ResourceType};

use super::errors::{self, During};
use super::garbage::{self, state};
use super::launch::Details;
use super::{Aws, tag_specification};
use crate::error::Tolerate;
use crate::{CloudError, Order, Reached, Result};

const IDS_FOR_EACH_TOPOLOGY_CALL: usize = 100;

pub async fn reach(ec2: &Client, order: &Order, ids: &[String]) -> Result<Option<Vec<Reached>>> {
    let details: Details = order.site.details()?;
    let own = garbage::own_filter(&order.request.owner);
    let mut instances = garbage::instances(ec2, own.clone()).await?;
    instances.retain(|instance| instance.instance_id.as_ref().is_some_and(|id| ids.contains(id)));
    if let Some(lost) = instances.iter().find(|instance| !matches!(state(instance), "pending" | "running")) {
        return Err(ended_at_once(lost));
    }
    if instances.len() < ids.len() || instances.iter().any(|instance| state(instance) == "pending") {
        return Ok(None);
    }
    let mut addresses = match details.needs_elastic_ips(&order.request) {
        true => Some(garbage::addresses(ec2, own).await?),
        false => None,
    };
    let mut reached = Vec::new();
    for instance in &instances {
        let id = instance.instance_id().unwrap_or_default();
        let address = match (
            &mut addresses,
            primary_interface(instance).and_then(|primary| primary.network_interface_id()),
        ) {
            (Some(addresses), Some(interface)) => {
                give_address(ec2, order, &details.border_group, interface, addresses).await?
            }
            (Some(_), None) => None,
            (None, _) if details.is_public => instance.public_ip_address.clone(),
            (None, _) => instance.private_ip_address.clone(),
        };
        let parse = |address: Option<&str>| address?.parse().ok();
        let Some((address, private_address)) =
            parse(address.as_deref()).zip(parse(instance.private_ip_address()))
        else {
            return Ok(None);
        };
        reached.push(Reached { instance: id.to_owned(), address, private_address, topology: Vec::new() });
    }
    if order.request.cluster {
        let mut topology = topology(ec2, ids).await;
        reached
            .iter_mut()
            .for_each(|node| node.topology = topology.remove(&node.instance).unwrap_or_default());
    }
    Ok(Some(reached))
}

fn ended_at_once(instance: &Instance) -> CloudError {
    let reason = instance.state_reason().and_then(|reason| reason.message()).unwrap_or("no reason was given");
    let message = format!("{} ended as it started ({reason})", instance.instance_id().unwrap_or_default());
    match reason.starts_with("Server.") {
        true => CloudError::no_capacity(message),
        false => CloudError::new(
            crate::ErrorKind::Rejected,
            message,
            "check the account's EBS encryption key, and apply again",
        ),
    }
}

/// Every further card's interface has device 0 as well.
fn primary_interface(instance: &Instance) -> Option<&InstanceNetworkInterface> {
    instance.network_interfaces().iter().find(|interface| {
        interface
            .attachment()
            .is_some_and(|at| at.device_index == Some(0) && at.network_card_index.unwrap_or(0) == 0)
    })
}

/// An allocation has no token, so one that an interrupted call left is used before another is made.
async fn give_address(
    ec2: &Client,
    order: &Order,
    border_group: &Option<String>,
    interface: &str,
    known: &mut Vec<Address>,
) -> Result<Option<String>> {
    if let Some(given) = known.iter().find(|address| address.network_interface_id() == Some(interface)) {
        return Ok(given.public_ip.clone());
    }
    let spare = known.iter().position(|address| {
        address.association_id.is_none()
            && (border_group.is_none() || address.network_border_group == *border_group)
    });
    let (allocation, ip) = match spare.map(|index| known.remove(index)) {
        Some(spare) => (spare.allocation_id, spare.public_ip),
        None => {
            let tags = tag_specification(ResourceType::ElasticIp, &order.site.tags);
            let request =
                Aws::without_retries(ec2).allocate_address().domain(DomainType::Vpc).tag_specifications(tags);
            let request = request.set_network_border_group(border_group.clone());
            let allocated = request.send().await.during("ec2:AllocateAddress")?;
            (allocated.allocation_id, allocated.public_ip)
        }
    };
    // A listing may show as spare an address that another node has just been given.
    let request = ec2
        .associate_address()
        .set_allocation_id(allocation)
        .network_interface_id(interface)
        .allow_reassociation(false);
    let associated =
        request.send().await.during("ec2:AssociateAddress").tolerate(&["Resource.AlreadyAssociated"])?;
    associated.map(|_| ip).ok_or_else(|| errors::not_yet("an address"))
}

/// It only orders the ranks, and not every machine and account has it, so a failure loses nothing else.
async fn topology(ec2: &Client, ids: &[String]) -> HashMap<String, Vec<String>> {
    let mut switches = HashMap::new();
    for ids in ids.chunks(IDS_FOR_EACH_TOPOLOGY_CALL) {
        let pages = ec2
            .describe_instance_topology()
            .set_instance_ids(Some(ids.to_vec()))
            .into_paginator()
            .items()
            .send();
        match pages.try_collect().await.during("ec2:DescribeInstanceTopology") {
            Ok(found) => {
                switches.extend(found.into_iter().filter_map(|node| node.instance_id.zip(node.network_nodes)))
            }
            Err(error) => tracing::warn!("ranks will not follow the network's layout: {error}"),
        }
    }
    switches
}
