//! What a check's report does to a node's conditions.

use fabrun_protocol::check::{CheckReport, CheckedNode, Cordon, Method, NodeStatus};

use crate::NodeConditions;

/// A new node is held to a stricter standard: it is released even for faults that may not be its own.
pub fn apply_result(conditions: &mut NodeConditions, node: &CheckedNode, report: &CheckReport, is_new: bool) {
    let is_paired = report.pairs.iter().any(|pair| pair.instances.contains(&node.instance));
    let never_passed = is_new && is_paired && node.status != NodeStatus::Ok;
    let own_fault = node.evidence.first();
    let fault = own_fault
        .filter(|_| node.is_singled_out)
        .or(report.problems.first().filter(|_| is_new))
        .or(own_fault.filter(|_| never_passed));
    let used_nccl = report.method.is_some_and(Method::uses_nccl);
    let is_cleared = node.status == NodeStatus::Ok
        && report.problems.is_empty()
        && (used_nccl || !conditions.was_faulted_with_nccl);
    conditions.awaits_check &= !is_new;
    if conditions.cordon.as_ref().is_some_and(|cordon| !cordon.by_check) {
        return;
    }
    if let Some(fault) = fault {
        conditions.cordon = Some(Cordon { reason: format!("a check found: {fault}"), by_check: true });
        conditions.was_faulted_with_nccl |= used_nccl && is_paired;
        conditions.is_to_be_replaced |= is_new;
    } else if is_cleared {
        conditions.lift_cordon();
    }
}

#[cfg(test)]
mod tests {
    use fabrun_protocol::check::PairResult;

    use super::*;

    fn report(status: NodeStatus, method: Method, problem: Option<&str>) -> CheckReport {
        let node =
            CheckedNode { hostname: "a".into(), status, evidence: vec!["seen".into()], ..Default::default() };
        CheckReport {
            nodes: vec![node],
            method: Some(method),
            problems: problem.into_iter().map(str::to_owned).collect(),
            pairs: vec![PairResult {
                round: 1,
                hosts: ["a".into(), "b".into()],
                instances: [0, 1],
                busbw: None,
                error: None,
            }],
            ..CheckReport::default()
        }
    }

    #[test]
    fn a_cordon_stays_until_as_strong_a_check_passes() {
        let mut conditions = NodeConditions { awaits_check: true, ..NodeConditions::default() };
        let together = Some("the all-reduce over 4 nodes failed");
        for (report, is_new, is_cordoned) in [
            (report(NodeStatus::Unknown, Method::Pytorch, None), true, true),
            (report(NodeStatus::Ok, Method::Pytorch, together), false, true),
            (report(NodeStatus::Ok, Method::Tcp, None), false, true),
            (report(NodeStatus::Ok, Method::NcclTests, None), false, false),
            (report(NodeStatus::Unknown, Method::Pytorch, together), false, false),
        ] {
            apply_result(&mut conditions, &report.nodes[0], &report, is_new);
            assert_eq!(conditions.cordon.is_some(), is_cordoned, "{report:?}");
        }
        assert_eq!(conditions, NodeConditions::default());
    }
}
