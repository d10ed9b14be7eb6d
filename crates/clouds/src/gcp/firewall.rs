//! The rules that let a fleet's nodes reach each other, and the server reach them.

use std::collections::BTreeSet;

use fabrun_host::digest;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::errors::NOT_FOUND;
use super::launch::Details;
use super::model::{Firewall, Traffic};
use super::networks::Vpc;
use super::{Gcp, description, name_in};
use crate::error::Tolerate;
use crate::order::{ANYWHERE, short};
use crate::{CloudError, Order, Owner, Request, Result};

/// Every node has this network tag, so that an administrator's rule can name them all.
const COMMON_TAG: &str = "fabrun";
const PRIORITY: i32 = 1000;

pub fn network_tags(owner: &Owner) -> [String; 2] {
    [COMMON_TAG.to_owned(), format!("fabrun-{}", short(owner.fleet_id))]
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rule {
    pub name: String,
    network: String,
    is_for_ssh: bool,
    /// Whether it keeps out all SSH that the fleet's other rules do not allow.
    #[serde(default)]
    denies: bool,
}

/// The rules to make. A RoCE VPC takes none, and those of a Shared VPC are its administrator's.
pub async fn plan(gcp: &Gcp, request: &Request, vpcs: &[Vpc]) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for (position, vpc) in vpcs.iter().enumerate().filter(|(_, vpc)| !vpc.is_roce) {
        let may_add = vpc.project == gcp.config.project_id;
        if !vpc.is_own {
            let listing = gcp.api().await?.list(&vpc.project, "global/firewalls", None);
            check(&gcp.firewalls.get("", listing).await?, vpc, may_add)?;
        }
        let place = &digest::of_bytes(format!("{} {}", vpc.name, request.offer.region).as_bytes())[..6];
        let rule = |purpose: &str, is_for_ssh, denies| {
            let name = format!("{}-{place}-{purpose}", network_tags(&request.owner)[1]);
            Rule { name, network: vpc.path(), is_for_ssh, denies }
        };
        rules.extend(may_add.then(|| rule("peers", false, false)));
        if may_add && position == 0 {
            // The VPC `default` comes with a rule that allows SSH from anywhere.
            rules.extend([rule("ssh", true, false), rule("closed", true, true)]);
        }
    }
    Ok(rules)
}

/// Fails if TCP between the nodes would be dropped, so that no rendezvous could succeed.
fn check(all: &[Firewall], vpc: &Vpc, adds_own_rule: bool) -> Result<()> {
    for is_egress in [false, true] {
        let rules = all
            .iter()
            .filter(|rule| name_in(&rule.network) == vpc.name && governs(rule, vpc.subnets[0].1, is_egress));
        // A denial wins over an allowance of the same priority.
        let deciding = rules.min_by_key(|rule| (rule.priority.unwrap_or(PRIORITY), rule.denied.is_empty()));
        let is_overruled = |rule: &Firewall| adds_own_rule && !is_egress && rule.priority > Some(PRIORITY);
        let why = match deciding {
            Some(rule) if !rule.denied.is_empty() && !is_overruled(rule) => {
                format!("its rule {} denies it", rule.name)
            }
            None if !is_egress && !adds_own_rule => "no rule allows it".to_owned(),
            _ => continue,
        };
        let fix = format!(
            "add a rule of a higher priority that allows all traffic between instances with the network tag `{COMMON_TAG}`"
        );
        return Err(CloudError::setup(format!("the VPC {} blocks internal traffic: {why}", vpc.name), fix));
    }
    Ok(())
}

/// Whether the rule applies to all TCP between nodes in `subnet`.
fn governs(rule: &Firewall, subnet: Ipv4Net, is_egress: bool) -> bool {
    let is_all_tcp = |Traffic { protocol, ports }: &Traffic| {
        matches!(protocol.as_str(), "all" | "tcp" | "6")
            && (ports.is_empty() || ports.iter().any(|range| matches!(range.as_str(), "0-65535" | "1-65535")))
    };
    let has_tag = |tags: &[String]| tags.iter().any(|tag| tag == COMMON_TAG);
    let ranges = if is_egress { &rule.destination_ranges } else { &rule.source_ranges };
    let covers_peers =
        ranges.iter().any(|range| range.parse::<Ipv4Net>().is_ok_and(|range| range.contains(&subnet)))
            || has_tag(&rule.source_tags)
            || (ranges.is_empty() && rule.source_tags.is_empty() && rule.source_service_accounts.is_empty());
    !rule.disabled
        && (rule.direction == "EGRESS") == is_egress
        && (has_tag(&rule.target_tags)
            || (rule.target_tags.is_empty() && rule.target_service_accounts.is_empty()))
        && covers_peers
        && rule.allowed.iter().chain(&rule.denied).any(is_all_tcp)
}

/// The name of the rule that goes with one for SSH, and denies all the rest. A stored order may lack it.
pub fn closing_rule(name: &str) -> String {
    name.strip_suffix("-ssh").map_or_else(String::new, |start| format!("{start}-closed"))
}

/// Makes the SSH rule accept only the server's ranges. Open connections stay open.
pub async fn admit(gcp: &Gcp, order: &Order) -> Result<()> {
    let (details, project): (Details, _) = (order.site.details()?, &order.site.account);
    let Some(rule) = details.rules.iter().find(|rule| rule.is_for_ssh && !rule.denies) else { return Ok(()) };
    let (api, ranges) = (gcp.api().await?, gcp.ssh_ranges(details.is_public).await?);
    let replace = async {
        let is_right = |existing: &Firewall| {
            existing.name == rule.name
                && BTreeSet::from_iter(&existing.source_ranges) == BTreeSet::from_iter(&ranges)
        };
        let (present, closing) = (super::garbage::rules(api, project).await?, closing_rule(&rule.name));
        if !details.rules.iter().any(|rule| rule.denies)
            && !present.iter().any(|existing| existing.name == closing)
        {
            make(gcp, order, &Rule { name: closing, denies: true, ..rule.clone() }, details.is_public)
                .await?;
        }
        if present.iter().any(is_right) {
            return Ok(());
        }
        // Delete and recreate the rule, since updating it would need one more permission.
        api.delete(project, &format!("global/firewalls/{}", rule.name)).await.tolerate(&[NOT_FOUND])?;
        make(gcp, order, rule, details.is_public).await
    };
    gcp.ssh_sources.keep(rule.name.clone(), &ranges, replace).await
}

pub async fn make(gcp: &Gcp, order: &Order, rule: &Rule, is_public: bool) -> Result<()> {
    let (api, project, request) = (gcp.api().await?, &order.site.account, &order.request);
    let [_, fleet_tag] = network_tags(&request.owner);
    let mut body = json!({
        "name": rule.name,
        "network": rule.network,
        "priority": PRIORITY + i32::from(rule.denies),
        "description": description(&request.owner, &request.offer.region),
        "targetTags": [fleet_tag],
    });
    let ssh = json!([{"IPProtocol": "tcp", "ports": ["22"]}]);
    if rule.denies {
        (body["sourceRanges"], body["denied"]) = (json!([ANYWHERE]), ssh);
    } else if rule.is_for_ssh {
        (body["sourceRanges"], body["allowed"]) = (gcp.ssh_ranges(is_public).await?.into(), ssh);
    } else {
        (body["sourceTags"], body["allowed"]) = (json!([fleet_tag]), json!([{"IPProtocol": "all"}]));
    }
    api.insert(project, "global/firewalls", None, body).await
}
