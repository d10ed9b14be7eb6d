//! The VPCs and subnets of a node's interfaces: those that are configured, and those that fabrun makes.

use std::sync::Arc;

use fabrun_plan::count;
use fabrun_protocol::cloud::Machine;
use futures_util::future::join_all;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::RwLock;

use super::api::Api;
use super::errors::NOT_FOUND;
use super::model::{Network, Router, UsableSubnetwork};
use super::{Gcp, description, machines, name_in};
use crate::error::Tolerate;
use crate::order::short;
use crate::{CloudError, Request, Result};

const JUMBO_MTU: i32 = 8896;
/// Two pages of GPU memory and the headers, which is what TCPX and TCPXO are tuned for.
const GPUDIRECT_MTU: i32 = 8244;
const ROCE_PROFILE_SUFFIX: &str = "-vpc-roce";
/// A4X uses only four subnets, but may share the network with a machine that uses eight.
const ROCE_SUBNETS: usize = 8;
/// A node's subnets may not overlap, so those that fabrun makes come from the first of these that is free.
const RANGES: [&str; 3] = ["192.168.0.0/16", "172.28.0.0/16", "10.252.0.0/16"];

/// Fleets share the networks that fabrun creates. A launch holds a read lock from creating them until its
/// instances are in them. Deleting a network takes the write lock.
pub static SHARED: RwLock<()> = RwLock::const_new(());

/// One of a machine's VPCs.
pub struct Role {
    pub name: String,
    /// Whether fabrun creates this VPC.
    is_own: bool,
    /// The key in `config.yml` that names it.
    key: &'static str,
    pub is_roce: bool,
    pub interfaces: usize,
}

/// In the order of the machine's interfaces. `has_default` is whether the VPC `default` can be used.
pub fn roles(gcp: &Gcp, zone: &str, has_default: bool, machine: &Machine) -> Vec<Role> {
    let (config, nics) = (&gcp.config, machine.rdma_interfaces as usize);
    let role = |purpose: &str, key, configured: Option<String>| Role {
        is_own: configured.is_none(),
        name: configured.unwrap_or_else(|| format!("fabrun-{}-{zone}-{purpose}", short(gcp.server))),
        key,
        is_roce: false,
        interfaces: 1,
    };
    let extra = |purpose: &str, index: usize| {
        role(purpose, "extra_vpcs", config.extra_vpcs.iter().flatten().nth(index).cloned())
    };
    let main = config.vpc_name.clone().or(has_default.then(|| "default".into()));
    let mut roles = vec![role("main", "vpc_name", main)];
    if machines::has_roce(machine) {
        let roce = role("roce", "roce_vpcs", config.roce_vpcs.iter().flatten().next().cloned());
        roles.extend([extra("extra", 0), Role { is_roce: true, interfaces: nics, ..roce }]);
    } else {
        roles.extend((0..nics).map(|index| extra(&format!("gpu{}", index + 1), index)));
    }
    roles
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Vpc {
    pub project: String,
    pub name: String,
    /// Whether fabrun creates this VPC.
    pub is_own: bool,
    pub is_roce: bool,
    /// Names and ranges, in the order of the interfaces.
    pub subnets: Vec<(String, Ipv4Net)>,
}

impl Vpc {
    pub fn path(&self) -> String {
        format!("projects/{}/global/networks/{}", self.project, self.name)
    }
}

async fn configured_network(gcp: &Gcp, name: &str) -> Result<Arc<Option<Network>>> {
    gcp.networks.get(name, get(gcp.api().await?, gcp.network_project(), name)).await
}

async fn get(api: &Api, project: &str, name: &str) -> Result<Option<Network>> {
    api.get(project, &format!("global/networks/{name}")).await.tolerate(&[NOT_FOUND])
}

/// The configured RoCE VPC and the one zone that its profile binds it to.
pub async fn roce_zone(gcp: &Gcp) -> Result<Option<(String, String)>> {
    let Some(name) = gcp.config.roce_vpcs.iter().flatten().next() else { return Ok(None) };
    let fix = "correct `roce_vpcs` in config.yml, or remove it so that fabrun makes one";
    let network = configured_network(gcp, name).await?;
    let Some(network) = &*network else {
        let message = format!("the project {} has no VPC {name}", gcp.network_project());
        return Err(CloudError::setup(message, fix));
    };
    let Some(zone) = name_in(&network.network_profile).strip_suffix(ROCE_PROFILE_SUFFIX) else {
        let message = format!("the VPC {name} was not created with a RoCE network profile");
        return Err(CloudError::setup(message, fix));
    };
    Ok(Some((name.clone(), zone.to_owned())))
}

/// A VPC's subnets in a region, in one order whatever order GCP lists them in.
fn subnets_of(all: &[UsableSubnetwork], vpc: &str, region: &str) -> Vec<(String, Ipv4Net)> {
    let usable = all.iter().filter(|subnet| {
        name_in(&subnet.network) == vpc
            && subnet.subnetwork.contains(&format!("/regions/{region}/"))
            && matches!(subnet.purpose.as_str(), "" | "PRIVATE" | "PRIVATE_RFC_1918")
    });
    let mut subnets: Vec<_> = usable
        .filter_map(|subnet| {
            Some((name_in(&subnet.subnetwork).to_owned(), subnet.ip_cidr_range.parse().ok()?))
        })
        .collect();
    subnets.sort_by_key(|(name, _)| (name.len(), name.clone()));
    subnets
}

/// The VPCs of the request's interfaces, the first one first.
pub async fn choose(gcp: &Gcp, request: &Request) -> Result<Vec<Vpc>> {
    let (config, region, zone) = (&gcp.config, &request.offer.region, request.zone());
    let listing = gcp.api().await?.list(gcp.network_project(), "aggregated/subnetworks/listUsable", None);
    let all = gcp.subnets.get("", listing).await?;
    let has_default = !subnets_of(&all, "default", region).is_empty();
    let roles = roles(gcp, zone, has_default, &request.offer.machine);
    let machine = &request.offer.machine.instance_type;
    let mut vpcs = Vec::new();
    for Role { name, is_own, key, is_roce, interfaces: needed } in roles {
        if is_own {
            vpcs.push(Vpc { project: config.project_id.clone(), name, is_own, is_roce, subnets: Vec::new() });
            continue;
        }
        let mut subnets = subnets_of(&all, &name, region);
        let named =
            config.subnetworks.as_ref().and_then(|named| named.get(region)).filter(|_| vpcs.is_empty());
        subnets.retain(|(subnet, _)| named.is_none_or(|named| named == subnet));
        let fix = format!("add what is missing, or correct or remove `{key}` in config.yml");
        if subnets.len() < needed {
            let found = count(subnets.len(), "usable subnet");
            let message = match named {
                Some(subnet) => format!("the VPC {name} has no usable subnet {subnet} in {region}"),
                None => format!("the VPC {name} has {found} in {region}, and {machine} needs {needed}"),
            };
            return Err(CloudError::setup(message, fix));
        } else if vpcs.iter().any(|vpc: &Vpc| vpc.name == name) {
            let message = format!("the VPC {name} is configured for two interfaces, and each needs its own");
            return Err(CloudError::setup(message, fix));
        }
        subnets.truncate(needed);
        vpcs.push(Vpc { project: gcp.network_project().to_owned(), name, is_own, is_roce, subnets });
    }
    number_own_subnets(&mut vpcs)?;
    Ok(vpcs)
}

fn number_own_subnets(vpcs: &mut [Vpc]) -> Result<()> {
    let taken: Vec<_> = vpcs.iter().flat_map(|vpc| &vpc.subnets).map(|(_, range)| *range).collect();
    let mut ranges = RANGES.iter().filter_map(|range| range.parse::<Ipv4Net>().ok());
    let free =
        ranges.find(|range| taken.iter().all(|other| !range.contains(other) && !other.contains(range)));
    let blocks: Vec<_> = free.and_then(|range| range.subnets(20).ok()).into_iter().flatten().collect();
    for (position, vpc) in vpcs.iter_mut().enumerate().filter(|(_, vpc)| vpc.is_own) {
        let Some(own) = blocks.get(position..position + if vpc.is_roce { ROCE_SUBNETS } else { 1 }) else {
            let fix = "set `extra_vpcs` and `roce_vpcs` in config.yml";
            return Err(CloudError::setup("the configured subnets leave no range for the others", fix));
        };
        vpc.subnets =
            own.iter().enumerate().map(|(index, range)| (format!("{}-{index}", vpc.name), *range)).collect();
    }
    Ok(())
}

/// A warning, if a configured VPC of a GPU NIC has small packets.
pub async fn check_mtu(gcp: &Gcp, request: &Request, vpcs: &[Vpc]) -> Result<Option<String>> {
    for vpc in vpcs.iter().skip(1).filter(|vpc| !vpc.is_own && machines::runs_cos(&request.offer.machine)) {
        let network = configured_network(gcp, &vpc.name).await?;
        if let Some(Network { mtu: Some(mtu @ ..GPUDIRECT_MTU), .. }) = &*network {
            let name = &vpc.name;
            return Ok(Some(format!(
                "the VPC {name} has an MTU of {mtu}, and GPUDirect needs {GPUDIRECT_MTU} for its full speed"
            )));
        }
    }
    Ok(None)
}

/// With no public address, a node gets its packages and images through Cloud NAT.
pub async fn check_nat(gcp: &Gcp, vpc: &Vpc, region: &str) -> Result<()> {
    let routers: Vec<Router> =
        gcp.api().await?.list(&vpc.project, &format!("regions/{region}/routers"), None).await?;
    if routers.iter().any(|router| name_in(&router.network) == vpc.name && !router.nats.is_empty()) {
        return Ok(());
    }
    let fix = "add one, remove `public_ips: false`, or set `nat_check: false` if there is another way out";
    Err(CloudError::setup(format!("the VPC {} has no Cloud NAT in {region}", vpc.name), fix))
}

/// Makes whatever of one of fabrun's own networks is missing.
pub async fn make(api: &Api, request: &Request, vpc: &Vpc) -> Result<()> {
    let (project, region) = (&vpc.project, &request.offer.region);
    let tags = description(&request.owner, region);
    let existing = get(api, project, &vpc.name).await?;
    if existing.is_none() {
        let profile =
            format!("projects/{project}/global/networkProfiles/{}{ROCE_PROFILE_SUFFIX}", request.zone());
        let mtu = if machines::runs_cos(&request.offer.machine) { GPUDIRECT_MTU } else { JUMBO_MTU };
        let network = json!({
            "name": vpc.name,
            "description": tags,
            "autoCreateSubnetworks": false,
            "mtu": mtu,
            "networkProfile": vpc.is_roce.then_some(profile),
        });
        api.insert(project, "global/networks", None, network).await?;
    }
    let present = existing.map(|network| network.subnetworks).unwrap_or_default();
    let missing =
        vpc.subnets.iter().filter(|(name, _)| !present.iter().any(|url| url.ends_with(&format!("/{name}"))));
    let path = format!("regions/{region}/subnetworks");
    let inserts = Vec::from_iter(missing.map(|(name, range)| {
        let subnet = json!({"name": name, "description": tags, "network": vpc.path(), "ipCidrRange": range});
        api.insert(project, &path, None, subnet)
    }));
    // Every call ends before an error is reported, so that none is still under way during a rollback.
    join_all(inserts).await.into_iter().collect()
}
