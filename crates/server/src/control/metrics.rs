//! What a run's hosts are doing, asked for when a user wants to know.

use std::time::{Duration, Instant};

use anyhow::Result;
use fabrun_protocol::api::{NodeMetrics, RunMetrics, RunView};
use fabrun_protocol::hardware::Metrics;
use fabrun_protocol::placement::{HostId, PlacedNode};
use uuid::Uuid;

use super::hosts::Host;
use super::{Control, Controller};
use crate::refusal::conflict;

/// Covers an `nvidia-smi` that hangs until its own time limit.
const TIMEOUT: Duration = Duration::from_secs(25);

impl Controller {
    pub(super) fn host_measured(&mut self, id: HostId, metrics: Metrics) {
        self.hosts.entry(id).and_modify(|host| host.metrics = Some((Instant::now(), metrics)));
    }

    /// Starts an agent on each node of a Slurm job, which has none until somebody wants to look.
    pub fn reach_nodes(&mut self, run: Uuid) {
        let attempt = self.runs.get(&run).and_then(|run| run.record.attempt.as_ref());
        let nodes = attempt.iter().flat_map(|attempt| &attempt.placement.nodes);
        let unreached =
            nodes.filter(|node| self.hosts.get(&node.host).is_none_or(|host| host.failure().is_some()));
        let host = |node: &PlacedNode| {
            Some((node.host, Host::new(&node.name, self.allocations.get(&run)?.route_to(&node.name)?)))
        };
        for (id, host) in Vec::from_iter(unreached.filter_map(host)) {
            self.hosts.insert(id, host);
            self.connect(id);
        }
    }

    /// `None` while the host may still answer.
    fn metrics_since(&self, node: &PlacedNode, asked_at: Instant) -> Option<Result<&Metrics, &str>> {
        let Some(host) = self.hosts.get(&node.host) else { return Some(Err("it is no longer in the fleet")) };
        host.metrics
            .as_ref()
            .filter(|(at, _)| *at > asked_at)
            .map(|(_, metrics)| Ok(metrics))
            .or(host.failure().map(Err))
    }
}

impl Control {
    pub async fn metrics(&self, run: &RunView) -> Result<RunMetrics> {
        let (asked_at, mut controller) = (Instant::now(), self.read().await);
        let attempt = controller.runs.get(&run.id).and_then(|run| run.record.attempt.as_ref());
        let nodes = attempt.map(|attempt| attempt.placement.nodes.clone()).ok_or_else(|| {
            conflict(
                format!("{} is {}, and has no hosts to measure", run.name, run.status),
                "only a run that has been placed and has not finished has metrics",
            )
        })?;
        controller.reach_nodes(run.id);
        for node in &nodes {
            if controller.hosts.contains_key(&node.host) {
                controller.engine.measure(node.host);
            }
        }
        drop(controller);
        self.wait_until(TIMEOUT, |now| nodes.iter().all(|node| now.metrics_since(node, asked_at).is_some()))
            .await;
        let controller = self.read().await;
        let of_node = |(rank, node): (u32, &PlacedNode)| {
            let answer = controller.metrics_since(node, asked_at).unwrap_or(Err("it has not answered"));
            let mut metrics = answer.ok().cloned().unwrap_or_default();
            metrics.gpus.retain(|gpu| node.gpus.iter().any(|own| own.index == gpu.index));
            metrics.gpu_problem.take_if(|_| node.gpus.is_empty());
            metrics.nics.retain(|nic| nic.kind.is_some() || Some(&nic.name) == node.interface.as_ref());
            NodeMetrics { rank, node: node.name.clone(), error: answer.err().map(str::to_owned), metrics }
        };
        Ok(RunMetrics { name: run.name.clone(), nodes: (0..).zip(&nodes).map(of_node).collect() })
    }
}
