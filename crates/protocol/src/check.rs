//! `fabrun check`: what is asked for, and the report. What `--json` prints is public.

use crate::RunId;
use fabrun_spec::Task;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::SchedulerEnv;
use crate::bench::BenchResult;
use crate::evidence::{Diagnosis, Finding, Verdict};
use crate::inventory::Inventory;

/// What the all-reduce runs with, best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// It comes first because it loads the NCCL that training will.
    Pytorch,
    NcclTests,
    Mpi,
    Gloo,
    Tcp,
}

impl Method {
    pub const ALL: [Self; 5] = [Self::Pytorch, Self::NcclTests, Self::Mpi, Self::Gloo, Self::Tcp];

    pub fn uses_nccl(self) -> bool {
        matches!(self, Self::Pytorch | Self::NcclTests)
    }
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CheckRequest {
    /// A caller that got no answer asks again, and gets the same check.
    #[serde(default = "RunId::random")]
    #[schemars(skip_serializing_if = "crate::always")]
    pub id: RunId,
    /// Gives the image, `env`, `python`, `volumes` and user. Its commands are not run.
    /// On a scheduler, it also says what to ask for.
    #[serde(default)]
    pub task: Task,
    /// The path of the task's file, by which its virtual environment is found.
    #[serde(default)]
    pub origin: Option<String>,
    #[serde(default)]
    pub method: Option<Method>,
    #[serde(default)]
    pub scheduler_env: SchedulerEnv,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct CheckProgress {
    pub id: RunId,
    pub activity: String,
    /// Set at the end.
    pub report: Option<CheckReport>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CheckReport {
    pub fleet: String,
    pub passed: bool,
    pub fabric: Verdict,
    /// What the verdict rests on.
    pub evidence: Vec<String>,
    /// Unset if nothing was measured.
    pub method: Option<Method>,
    pub image: Option<String>,
    pub nodes: Vec<CheckedNode>,
    /// Why it did not pass, beyond what single nodes are to blame for.
    pub problems: Vec<String>,
    pub diagnosis: Option<Diagnosis>,
    pub notes: Vec<String>,
    pub rounds: u32,
    pub pairs: Vec<PairResult>,
    pub untested_pair_count: u64,
    /// The first thousand.
    pub untested_pairs: Vec<[String; 2]>,
    /// The middle one of the good pairs, and all the good nodes together.
    pub results: Vec<BenchResult>,
    #[schemars(with = "crate::TimeSchema")]
    pub finished_at: Timestamp,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeStatus {
    Ok,
    Slow,
    Failed,
    #[default]
    Unknown,
}

display_as_serialized!(Method, NodeStatus);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CheckedNode {
    pub instance: u32,
    pub hostname: String,
    pub status: NodeStatus,
    pub evidence: Vec<String>,
    pub findings: Vec<Finding>,
    /// The best of its pairs, in GB/s.
    pub busbw: Option<f64>,
    /// Whether the fault was shown to be this node's own.
    pub is_singled_out: bool,
    pub cordoned: bool,
    pub inventory: Option<Inventory>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PairResult {
    pub round: u32,
    pub hosts: [String; 2],
    /// Their numbers in the fleet, since hosts on different ports may have one name.
    #[serde(default)]
    pub instances: [u32; 2],
    pub busbw: Option<f64>,
    pub error: Option<String>,
}

/// Keeps a host out of placement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cordon {
    pub reason: String,
    /// Only a cordon that a check set is lifted by a check.
    pub by_check: bool,
}

/// Names hosts of a fleet, each by its instance number or its name. None means every cordoned one.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HostChoice {
    pub hosts: Vec<String>,
    /// For `cordon`.
    pub reason: Option<String>,
    /// For `replace`: aborts the runs on them.
    pub force: bool,
}
