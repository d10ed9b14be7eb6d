//! What is known of a run's use of the fabric, and of why it failed.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::vigil::InspectedNode;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Proven,
    Failed,
    #[default]
    Unproven,
    /// There is no RDMA hardware to use.
    None,
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What a job's supervisor is to watch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Guard {
    pub stops_on_fallback: bool,
    /// The devices whose counters count.
    pub rdma_devices: Vec<String>,
    pub gpus: u32,
}

/// What NCCL and the counters have shown on one node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeEvidence {
    /// Set once a communicator over several nodes has used RDMA.
    pub rdma: Option<Transport>,
    /// Set once one has used TCP.
    pub tcp: Option<Transport>,
    /// Whether any channel over the network uses GPUDirect; `None` before the first.
    pub gpudirect: Option<bool>,
    /// How many NICs NCCL found.
    pub nics: Option<u32>,
    /// The most in any communicator with more than two ranks on the node.
    pub nvls_channels: Option<u32>,
    /// 0 until a communicator is up.
    pub gpus_in_use: u32,
    /// Set once `gpus_in_use` has stayed too low for a while.
    pub has_idle_gpus: bool,
    /// Sent and received by the host's RDMA devices since the job started.
    pub rdma_bytes: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Transport {
    /// NCCL's name for it, with libfabric's provider.
    pub network: String,
    /// NCCL's own words.
    pub lines: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Diagnosis {
    pub cause: String,
    pub summary: String,
    /// `node`, `link`, `setup`, `job` or `unknown`; unset when there is no fault.
    pub blames: Option<String>,
    pub host: Option<String>,
    pub rank: Option<u32>,
    /// Quoted lines, each after the place where it stands.
    pub evidence: Vec<String>,
    pub fix: String,
    /// Other causes that fit.
    pub alternatives: Vec<String>,
    /// For each alternative, what would show it.
    pub to_tell_apart: BTreeMap<String, String>,
    /// What NCCL's lines alone say, with no counters to bear them out.
    pub fabric: Verdict,
    /// What the processes were doing, for a hang or a run that is still going.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<InspectedNode>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

/// Something wrong in a host's inventory.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub rule: String,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
}

/// A variable that fabrun sets for the fabric's sake.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Setting {
    pub name: String,
    pub value: String,
    pub why: String,
}
