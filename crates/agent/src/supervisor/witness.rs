//! What the host itself shows of a job: the traffic on its RDMA ports, and what the kernel noticed.

use std::time::Duration;

use fabrun_fabric::ports::Traffic;
use fabrun_fabric::tools::xid;
use fabrun_fabric::{some_of, verdict};
use fabrun_host::inventory::{gpus, kernel, logind, rdma};
use fabrun_protocol::evidence::{MonitorConfig, NodeEvidence};
use fabrun_protocol::hardware::Xid;

/// Between readings, until the counters have borne the job out, and after that.
const EAGER: Duration = Duration::from_secs(1);
const ROUTINE: Duration = Duration::from_secs(30);

/// Holds the host's counters as they were when the job started.
pub struct Witness {
    guard: MonitorConfig,
    traffic: Traffic,
    oom_kills: Option<u64>,
    uptime_seconds: Option<f64>,
    pub started_at_micros: i64,
}

fn traffic(devices: &[String]) -> Traffic {
    if devices.is_empty() { Traffic::default() } else { Traffic::of(&rdma::ports_with_traffic(), devices) }
}

impl Witness {
    pub fn new(guard: MonitorConfig) -> Self {
        let (oom_kills, uptime_seconds) = (kernel::oom_kills(), kernel::uptime_seconds());
        Self {
            traffic: traffic(&guard.rdma_devices),
            guard,
            oom_kills,
            uptime_seconds,
            started_at_micros: fabrun_protocol::now() * 1000,
        }
    }

    pub fn rdma_traffic(&self) -> Traffic {
        traffic(&self.guard.rdma_devices).since(self.traffic)
    }

    /// How long to leave the counters alone; `None` while they could prove nothing.
    pub fn pause(evidence: &NodeEvidence) -> Option<Duration> {
        (evidence.rdma.is_some() || evidence.queue_pairs.is_some())
            .then(|| if verdict::has_moved(evidence) == Some(false) { EAGER } else { ROUTINE })
    }

    /// A line for the diagnosis of a job that may have missed the fabric.
    pub fn account_of_ports(&self) -> String {
        let Some(fabric) = self.guard.fabric.filter(|_| !self.guard.rdma_devices.is_empty()) else {
            return String::new();
        };
        let mut own = rdma::ports_with_traffic();
        own.retain(|port| self.guard.rdma_devices.contains(&port.device));
        match own.iter().filter(|port| port.is_active).count() {
            0 => {
                let states = some_of(own.iter().map(|port| format!("{} is {}", port.device, port.state)));
                format!("the host has {fabric} ports, and none is up: {states}\n")
            }
            up => format!("the host has {fabric} ports, with {up} up\n"),
        }
    }

    /// Lines for the diagnosis of a job that did not succeed.
    pub async fn account_of_failure(&self, was_signalled: bool) -> String {
        let kills =
            kernel::oom_kills().zip(self.oom_kills).map_or(0, |(now, before)| now.saturating_sub(before));
        let kills = (kills > 0)
            .then(|| format!("the kernel counted {kills} out-of-memory kills on the host while the job ran"));
        let logout = (was_signalled && logind::is_ending_with_login().await).then(|| {
            "the host has KillUserProcesses=yes, and the login that started the job has ended".into()
        });
        let xids = self.own_xids().await.into_iter().map(|xid| xid.line);
        kills.into_iter().chain(logout).chain(xids).map(|line| line + "\n").collect()
    }

    /// Leaves out another job's GPUs, and faults after which the driver says that the GPU needs nothing.
    async fn own_xids(&self) -> Vec<Xid> {
        let Some(start) = self.uptime_seconds.filter(|_| self.guard.gpus > 0) else { return Vec::new() };
        let (mut xids, own) = (kernel::xids_since(start).await, &self.guard.gpu_bus_ids);
        xids.retain(|error| own.is_empty() || own.iter().any(|bus_id| xid::is_of(error, bus_id)));
        if xids.iter().any(|error| xid::remedy(error).is_some()) {
            let gpus = gpus::health().await.gpus;
            xids.retain(|error| xid::remedy(error).is_none() || !xid::is_over(error, &gpus));
        }
        xids
    }
}
