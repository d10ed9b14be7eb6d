//! Whether the nodes reach each other, at the addresses and ports that a run would use.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fabrun_fabric::{pairing, some_of};
use fabrun_host::job_shell::HELPER;
use fabrun_protocol::check::NodeStatus;
use futures_util::future::join_all;

use super::gang::Gang;
use super::inspection::Inspection;

/// How many of the next nodes each one tries, so that the work for a node does not grow with the fleet.
const PEERS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(30);

impl Inspection {
    pub async fn test_reach(&mut self, gang: &Gang) {
        let nodes = self.remaining.clone();
        if nodes.len() < 2 {
            return;
        }
        self.announce("that the nodes reach each other");
        let address = |node: &usize| {
            SocketAddr::new(gang.members[node].placed.address, gang.members[node].ports.peer.unwrap_or(0))
        };
        let try_peers = async |position: usize| {
            let peers: Vec<_> =
                nodes.iter().cycle().skip(position + 1).take(PEERS.min(nodes.len() - 1)).copied().collect();
            let addresses: Vec<_> = peers.iter().map(|peer| format!("'{}'", address(peer))).collect();
            let script = format!("{HELPER} probe reach {}", addresses.join(" "));
            let output = gang.members[&nodes[position]].run(&script, TIMEOUT).await;
            // Anything that the job's shell prints comes before the answers.
            let lines: Vec<_> = output.text.lines().collect();
            let answers = match lines.len().checked_sub(peers.len()) {
                Some(extra) if output.failure.is_none() => lines[extra..].to_vec(),
                _ => vec!["the test did not run"; peers.len()],
            };
            let pairs = peers.into_iter().map(|peer| [nodes[position], peer]);
            Vec::from_iter(pairs.zip(answers.into_iter().map(str::to_owned)))
        };
        let mut broken = BTreeMap::new();
        let mut links = BTreeMap::new();
        for ([from, to], answer) in join_all((0..nodes.len()).map(try_peers)).await.into_iter().flatten() {
            let pair = [from.min(to), from.max(to)];
            *links.entry(pair).or_insert(true) &= answer == "ok";
            if answer != "ok" {
                let (source, target, at) = (self.name(from), self.name(to), address(&to));
                broken.entry(pair).or_insert(format!("{source} cannot reach {target} at {at} ({answer})"));
            }
        }
        for node in pairing::cut_off(links.iter().map(|(pair, works)| (*pair, *works)).collect()) {
            let own: Vec<_> = broken.extract_if(.., |pair, _| pair.contains(&node)).collect();
            let peers =
                own.iter().map(|(pair, _)| self.name(if pair[0] == node { pair[1] } else { pair[0] }));
            self.single_out(node, NodeStatus::Failed, format!("it is cut off from {}", some_of(peers)));
            if let Some((_, example)) = own.first() {
                self.add_evidence(node, example);
            }
        }
        if !broken.is_empty() {
            self.fail(format!("{}; allow all TCP ports between the nodes", some_of(broken.values())));
        }
        if broken.len() == links.len() {
            for node in std::mem::take(&mut self.remaining) {
                self.report.nodes[node].status = NodeStatus::Failed;
                self.add_evidence(node, "it reaches no other node, and nor do they");
            }
        }
    }
}
