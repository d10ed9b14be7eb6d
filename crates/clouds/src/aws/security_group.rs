//! The group that lets a fleet's nodes reach each other, and the server reach them.

use serde_json::{Value, json};

use super::model::{CreateSecurityGroupResult, IpPermission, SecurityGroup};
use super::query::{Ec2, filters};
use super::{errors, tag_specification};
use crate::error::Tolerate;
use crate::{Order, Result};

/// The group's id, and the ranges from which it takes SSH.
async fn find(ec2: &Ec2<'_>, order: &Order, name: &str) -> Result<(String, Vec<String>)> {
    let input = filters(&[("group-name", json!([name])), ("vpc-id", json!([order.site.network]))]);
    let group = ec2.describe::<SecurityGroup>(input).await?.pop().ok_or_else(|| errors::not_yet(name))?;
    let is_ssh = |rule: &IpPermission| {
        (rule.ip_protocol.as_deref(), rule.from_port, rule.to_port) == (Some("tcp"), Some(22), Some(22))
    };
    let ranges = group.ip_permissions.0.into_iter().filter(is_ssh).flat_map(|rule| rule.ip_ranges.0);
    Ok((group.group_id, ranges.filter_map(|range| range.cidr_ip).collect()))
}

/// Creates the group, and returns its id.
pub async fn make(ec2: &Ec2<'_>, order: &Order, name: &str, ranges: &[String]) -> Result<String> {
    let input = json!({
        "GroupName": name,
        "GroupDescription": "Nodes of a fabrun fleet",
        "VpcId": order.site.network,
        "TagSpecification": [tag_specification("security-group", &order.site.tags)],
    });
    let created = ec2.call("CreateSecurityGroup", input).await.tolerate(&["InvalidGroup.Duplicate"])?;
    let (id, present) = match created {
        Some(CreateSecurityGroupResult { group_id }) => (group_id, Vec::new()),
        None => find(ec2, order, name).await?,
    };
    // EFA's packets are not IP, so only a rule that names the group itself lets them pass, each way.
    let peers = Some(json!({"IpProtocol": "-1", "Groups": [{"GroupId": id}]}));
    change(ec2, "AuthorizeSecurityGroupIngress", &id, peers.clone()).await?;
    change(ec2, "AuthorizeSecurityGroupEgress", &id, peers).await?;
    change(ec2, "AuthorizeSecurityGroupIngress", &id, ssh_rule(ranges, &present)).await?;
    Ok(id)
}

/// Makes the group accept SSH from only these ranges. Open connections stay open.
pub async fn admit(ec2: &Ec2<'_>, order: &Order, name: &str, ranges: &[String]) -> Result<()> {
    let (id, present) = find(ec2, order, name).await?;
    change(ec2, "AuthorizeSecurityGroupIngress", &id, ssh_rule(ranges, &present)).await?;
    change(ec2, "RevokeSecurityGroupIngress", &id, ssh_rule(&present, ranges)).await
}

/// Adds or removes the rule, if there is one and that has not been done yet.
async fn change(ec2: &Ec2<'_>, action: &str, group: &str, rule: Option<Value>) -> Result<()> {
    let Some(rule) = rule else { return Ok(()) };
    let done = if action.starts_with("Revoke") {
        "InvalidPermission.NotFound"
    } else {
        "InvalidPermission.Duplicate"
    };
    ec2.execute(action, json!({"GroupId": group, "IpPermissions": [rule]})).await.tolerate(&[done]).map(drop)
}

/// `None` if no range is left.
fn ssh_rule(ranges: &[String], except: &[String]) -> Option<Value> {
    let ranges = ranges.iter().filter(|range| !except.contains(range));
    let ranges: Vec<_> = ranges.map(|range| json!({"CidrIp": range})).collect();
    (!ranges.is_empty())
        .then(|| json!({"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": ranges}))
}
