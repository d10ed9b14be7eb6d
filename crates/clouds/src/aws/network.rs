//! Finds the subnet for a zone, and checks that nodes in it can be reached and can reach out.

use fabrun_spec::AwsConfig;
use serde_json::json;

use super::errors::ADDRESS_QUOTA_FIX;
use super::model::{
    AccountAttribute, Address, AvailabilityZone, NetworkAcl, NetworkAclAssociation, NetworkAclEntry, Route,
    RouteTable, RouteTableAssociation, Subnet, Vpc,
};
use super::query::{Ec2, filters};
use crate::order::ANYWHERE;
use crate::{CloudError, ErrorKind, Result};

pub struct Network {
    pub vpc: String,
    subnets: Vec<Subnet>,
    routes: Vec<RouteTable>,
    acls: Vec<NetworkAcl>,
}

async fn find_vpc(ec2: &Ec2<'_>, config: &AwsConfig) -> Result<String> {
    let region = ec2.region;
    let (wanted, what) = match (config.vpc_ids.as_ref().and_then(|ids| ids.get(region)), &config.vpc_name) {
        (Some(id), _) => (("vpc-id", json!([id])), format!("VPC {id}")),
        (None, Some(name)) => (("tag:Name", json!([name])), format!("VPC named `{name}`")),
        (None, None) if config.default_vpcs == Some(false) => {
            let message = format!("config.yml names no VPC for {region}");
            return Err(CloudError::setup(message, "add it to `vpc_ids`"));
        }
        (None, None) => (("is-default", json!(["true"])), "default VPC".to_owned()),
    };
    let fix = "name one in `vpc_ids` in config.yml";
    match &ec2.describe::<Vpc>(filters(&[wanted])).await?[..] {
        [vpc] => Ok(vpc.vpc_id.clone()),
        [] => Err(CloudError::setup(format!("{region} has no {what}"), fix)),
        _ => Err(CloudError::setup(format!("{region} has more than one {what}"), fix)),
    }
}

impl Network {
    pub async fn describe(ec2: &Ec2<'_>, config: &AwsConfig) -> Result<Self> {
        let vpc = find_vpc(ec2, config).await?;
        let in_vpc = || filters(&[("vpc-id", json!([vpc]))]);
        let (subnets, routes, acls) =
            tokio::join!(ec2.describe(in_vpc()), ec2.describe(in_vpc()), ec2.describe(in_vpc()));
        Ok(Self { subnets: subnets?, routes: routes?, acls: acls?, vpc })
    }

    /// The suitable subnet with the most free addresses. `efa-only` interfaces take no address.
    pub fn subnet(&self, zone: &str, is_public: bool, nodes: u32) -> Result<String> {
        let mut subnets: Vec<_> =
            self.subnets.iter().filter(|subnet| subnet.availability_zone.as_deref() == Some(zone)).collect();
        subnets
            .sort_by_key(|subnet| (std::cmp::Reverse(subnet.available_ip_address_count), &subnet.subnet_id));
        subnets.retain(|subnet| {
            self.default_route(subnet).is_some_and(|route| leads_to_internet_gateway(route) == is_public)
        });
        let mut checked = subnets.iter().map(|subnet| self.check(subnet, nodes));
        checked.clone().find(Result::is_ok).or_else(|| checked.next()).unwrap_or_else(|| {
            let (kind, fix) = if is_public {
                let fix =
                    "add one that routes to an internet gateway, or set `public_ips: false` in config.yml";
                ("public subnet", fix)
            } else {
                let fix = "add one that routes to a NAT gateway, or remove `public_ips: false`";
                ("private subnet with a route out", fix)
            };
            Err(CloudError::setup(format!("{} has no {kind} in {zone}", self.vpc), fix))
        })
    }

    fn default_route(&self, subnet: &Subnet) -> Option<&Route> {
        let table_with = |wanted: &dyn Fn(&RouteTableAssociation) -> bool| {
            self.routes.iter().find(|table| table.association_set.iter().any(wanted))
        };
        let explicit = table_with(&|link| link.subnet_id.as_ref() == Some(&subnet.subnet_id));
        explicit.or_else(|| table_with(&|link| link.main == Some(true)))?.route_set.iter().find(|route| {
            route.destination_cidr_block.as_deref() == Some(ANYWHERE)
                && route.state.as_ref().is_none_or(|state| state == "active")
        })
    }

    fn check(&self, subnet: &Subnet, nodes: u32) -> Result<String> {
        let id = &subnet.subnet_id;
        let free = subnet.available_ip_address_count.unwrap_or(0);
        if i64::from(free) < i64::from(nodes) {
            let message = format!("{id} has {free} free addresses, and the nodes need {nodes}");
            return Err(CloudError::setup(message, "add a larger subnet in that zone"));
        }
        let is_its = |link: &NetworkAclAssociation| link.subnet_id.as_ref() == Some(id);
        let acl = self.acls.iter().find(|acl| acl.association_set.iter().any(is_its));
        for (is_egress, port, what) in [(false, 22, "SSH into"), (true, 50_000, "answers out of")] {
            if let Some(acl) = acl.filter(|acl| blocks(&acl.entry_set, is_egress, port)) {
                let message = format!("the network ACL {} blocks {what} {id}", acl.network_acl_id);
                let fix = "allow TCP port 22 in and the ephemeral ports out, or use another VPC";
                return Err(CloudError::setup(message, fix));
            }
        }
        Ok(id.to_owned())
    }
}

fn leads_to_internet_gateway(route: &Route) -> bool {
    route.gateway_id.as_ref().is_some_and(|gateway| gateway.starts_with("igw-"))
}

/// Whether TCP to `port` is denied for every address. An ACL does not filter within its subnet, so it
/// cannot touch EFA.
fn blocks(entries: &[NetworkAclEntry], is_egress: bool, port: i32) -> bool {
    let is_allow = |entry: &NetworkAclEntry| entry.rule_action.as_deref() == Some("allow");
    let covers = |entry: &NetworkAclEntry| match (entry.protocol.as_deref(), entry.port_range.as_ref()) {
        (Some("-1"), _) => true,
        (Some("6"), range) => range.is_none_or(|range| range.from <= Some(port) && Some(port) <= range.to),
        _ => false,
    };
    let deciding = entries.iter().filter(|entry| {
        entry.egress == Some(is_egress)
            && covers(entry)
            && entry.cidr_block.as_ref().is_some_and(|block| is_allow(entry) || block == ANYWHERE)
    });
    !deciding.min_by_key(|entry| entry.rule_number).is_some_and(is_allow)
}

/// A Local Zone has public addresses of its own, and takes none of its region's.
pub async fn border_group(ec2: &Ec2<'_>, zone: &str) -> Result<Option<String>> {
    let zones = ec2.describe::<AvailabilityZone>(json!({"ZoneName": [zone]})).await?;
    Ok(zones.into_iter().find(|found| found.zone_name == zone).and_then(|found| found.network_border_group))
}

pub async fn check_address_quota(ec2: &Ec2<'_>, region: &str, needed: u32) -> Result<()> {
    let (attributes, addresses) =
        tokio::join!(ec2.describe::<AccountAttribute>(json!({})), ec2.describe::<Address>(json!({})));
    let limit = attributes?.into_iter().find(|attribute| attribute.attribute_name == "vpc-max-elastic-ips");
    let limit =
        limit.and_then(|limit| limit.attribute_value_set.first()?.attribute_value.as_ref()?.parse().ok());
    // Addresses that the customer brought do not count.
    let is_amazons =
        |address: &&Address| address.public_ipv4_pool.as_ref().is_none_or(|pool| pool == "amazon");
    let used = addresses?.iter().filter(is_amazons).count();
    match limit {
        Some(limit) if used as u32 + needed > limit => {
            let message = format!(
                "{needed} nodes with several EFAs need an Elastic IP each, and the quota in {region} is {limit}, with {used} in use"
            );
            Err(CloudError::new(ErrorKind::Quota, message, ADDRESS_QUOTA_FIX))
        }
        _ => Ok(()),
    }
}
