//! Measures the nodes of running runs from time to time, for their charts.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fabrun_protocol::api::UsageSample;
use fabrun_protocol::hardware::Metrics;
use fabrun_protocol::placement::PlacedNode;
use uuid::Uuid;

use super::Controller;
use crate::usage::{self, mean};

const INTERVAL: Duration = Duration::from_secs(10);
/// A larger gang is measured on this many of its nodes, spread over its ranks.
const MOST_NODES: usize = 16;

/// When each run's nodes were last asked, and whether their answers have been stored.
#[derive(Default)]
pub struct Sampling(HashMap<Uuid, (Instant, bool)>);

fn summarise(attempt: u32, answers: &[(&PlacedNode, &Metrics)]) -> UsageSample {
    let gpus = answers.iter().flat_map(|(node, metrics)| {
        let is_own = |index| node.gpus.iter().any(|own| own.index == index);
        metrics.gpus.iter().filter(move |gpu| is_own(gpu.index)).filter_map(|gpu| gpu.percent)
    });
    let sent = |is_rdma: bool| {
        mean(answers.iter().filter_map(|(node, metrics)| {
            let nics = metrics.nics.iter().filter(|nic| match is_rdma {
                true => nic.kind.is_some(),
                false => Some(&nic.name) == node.interface.as_ref(),
            });
            nics.map(|nic| nic.sent_gbps).reduce(|sum, gbps| sum + gbps)
        }))
    };
    UsageSample {
        at: fabrun_protocol::timestamp(fabrun_protocol::now()),
        attempt,
        nodes: answers.len() as u32,
        gpu_percent: mean(gpus.clone()),
        lowest_gpu_percent: gpus.reduce(f64::min),
        cpu_percent: mean(answers.iter().filter_map(|(_, metrics)| metrics.cpu_percent)),
        rdma_gbps: sent(true),
        tcp_gbps: sent(false),
    }
}

impl Controller {
    /// Call at each tick. Only hosts that are connected anyway are asked.
    pub(super) fn sample_usage(&mut self) {
        self.sampling.0.retain(|id, _| self.runs.contains_key(id));
        let mut samples = Vec::new();
        for (id, run) in &self.runs {
            let Some(attempt) = run.record.attempt.as_ref().filter(|own| own.started_at().is_some()) else {
                continue;
            };
            let nodes = &attempt.placement.nodes;
            let chosen = nodes.iter().step_by(nodes.len().div_ceil(MOST_NODES));
            let chosen = chosen.filter_map(|node| {
                Some((node, self.hosts.get(&node.host).filter(|host| host.is_connected())?))
            });
            let round = self.sampling.0.get_mut(id);
            let is_due = round.as_ref().is_none_or(|(asked_at, _)| asked_at.elapsed() >= INTERVAL);
            if let Some((asked_at, is_stored @ false)) = round {
                let answers = chosen.clone().filter_map(|(node, host)| {
                    host.metrics.as_ref().filter(|(at, _)| at > asked_at).map(|(_, metrics)| (node, metrics))
                });
                let answers: Vec<_> = answers.collect();
                *is_stored = !answers.is_empty() && (is_due || answers.len() == chosen.clone().count());
                samples.extend(is_stored.then(|| (*id, summarise(attempt.number, &answers))));
            }
            if is_due {
                // Local nodes are all one host.
                let mut hosts: Vec<_> = chosen.map(|(node, _)| node.host).collect();
                hosts.dedup();
                hosts.into_iter().for_each(|host| self.engine.measure(host));
                self.sampling.0.insert(*id, (Instant::now(), false));
            }
        }
        if !samples.is_empty() && self.store.lease.is_held() {
            let logs = self.logs.clone();
            // A chart with a gap is no reason to trouble anybody.
            tokio::task::spawn_blocking(move || {
                samples.iter().try_for_each(|(run, sample)| usage::append(&logs, *run, sample))
            });
        }
    }
}
