//! The bodies of the HTTP API under `/api/v1`. What `--json` prints is public; add fields, and
//! never rename or remove one.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use fabrun_spec::{Backend, Fleet, PortMapping, Runtime, Selection, Task};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::check::Cordon;
use crate::cloud::{Offer, Resource};
use crate::evidence::{Diagnosis, Finding, Verdict};
use crate::hardware::Metrics;
use crate::inventory::Inventory;
use crate::job::{FailedProcess, Input, Variables};
use crate::placement::Placement;
use crate::report::AttemptView;
use crate::spool::Source;

pub const PREFIX: &str = "/api/v1";
/// The exit code of an attached run that fabrun itself ended.
pub const ENDED_BY_FABRUN: i32 = 125;
/// The most that one entry of `files` or `repos` may come to.
pub const MAX_UPLOAD_BYTES: u64 = 1 << 30;
/// The most that any other request's body may come to.
pub const MAX_JSON_BYTES: usize = 16 << 20;
/// Marks the answer of a server that is not the active one.
pub const STANDBY_HEADER: &str = "fabrun-standby";
/// Carries the caller's `SSH_AUTH_SOCK`, because a server outlives the login that started it.
pub const SSH_AGENT_HEADER: &str = "fabrun-ssh-agent";

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    pub error: String,
    pub fix: Option<String>,
    /// The key in the user's file that is at fault.
    pub key: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServerInfo {
    pub version: String,
    /// When its binary was written, which orders two builds of one version.
    #[schemars(with = "crate::TimeSchema")]
    pub built_at: Timestamp,
    pub pid: u32,
    /// Where it can be reached over TCP.
    #[serde(default)]
    pub url: Option<String>,
    #[serde(default)]
    pub project: Option<String>,
    /// Whether it was started by `fabrun server`, and so gives way to no other.
    #[serde(default)]
    pub is_lasting: bool,
}

/// A task to run. It holds the values of `env`, so it is stored encrypted and never sent back.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Submission {
    /// Becomes the run's id. A caller that got no answer submits it again, and gets the same run.
    #[serde(default = "Uuid::new_v4")]
    #[schemars(skip_serializing_if = "crate::always")]
    pub id: Uuid,
    pub task: Task,
    /// What `${{ run.args }}` stands for.
    #[serde(default)]
    pub args: Vec<String>,
    /// The path of the task's file, by which its virtual environment is cached.
    #[serde(default)]
    pub origin: Option<String>,
    #[serde(default)]
    pub inputs: Vec<Input>,
    #[serde(default)]
    pub repo_id: Option<String>,
    /// The part of the caller's environment that a job on the caller's own machine starts from.
    #[serde(default)]
    pub local_env: Variables,
    #[serde(default)]
    pub local_umask: Option<u32>,
    /// The caller's `CUDA_VISIBLE_DEVICES`, which bounds the local GPUs.
    #[serde(default)]
    pub local_gpus: Option<String>,
    #[serde(default)]
    pub terminal_columns: Option<u16>,
    /// Plans from the bundled catalogue.
    #[serde(default)]
    pub offline: bool,
    #[serde(default)]
    pub scheduler_env: SchedulerEnv,
}

/// The caller's own settings for `kubectl` and `sbatch`, which a server that started earlier may not share.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SchedulerEnv {
    /// `KUBECONFIG`, as absolute paths.
    pub kubeconfig: Vec<String>,
    /// `SBATCH_ACCOUNT` and the like.
    pub sbatch: Variables,
}

impl Submission {
    /// With no files, and nothing of a caller's.
    pub fn of(task: Task) -> Self {
        let (args, origin, inputs, repo_id, local_env, local_umask, local_gpus, terminal_columns, offline) =
            Default::default();
        Self {
            id: Uuid::new_v4(),
            task,
            args,
            origin,
            inputs,
            repo_id,
            local_env,
            local_umask,
            local_gpus,
            terminal_columns,
            offline,
            scheduler_env: SchedulerEnv::default(),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Upload {
    pub id: Uuid,
}

/// What submitting a task now would do.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunPlan {
    pub name: String,
    pub backend: String,
    pub nodes: u32,
    pub resources: String,
    /// Unset while the run would wait.
    pub placement: Option<Placement>,
    pub image: Option<String>,
    /// Why the run would wait.
    pub waiting: Option<String>,
    /// The names of the variables that the task sets, without their values.
    pub env: Vec<String>,
    pub notes: Vec<String>,
    /// Whether an unfinished run has this name.
    pub name_in_use: bool,
    /// The fleet that would grow for it.
    #[serde(default)]
    pub grows: Option<String>,
    /// Set if a scheduler will choose the nodes.
    #[serde(default)]
    pub scheduler: Option<SchedulerPlan>,
    #[serde(flatten)]
    pub purchase: PurchasePlan,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SchedulerPlan {
    /// Slurm's cluster, or the context of Kubernetes.
    pub cluster: String,
    pub namespace: Option<String>,
    /// `job` on Slurm; `Job` or `RayJob` on Kubernetes.
    pub kind: String,
    /// For each node.
    pub gpus: u32,
    /// The options of `sbatch`, or each pod's resources.
    pub request: Vec<String>,
}

/// A run's job in its scheduler.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SchedulerJob {
    pub cluster: String,
    pub namespace: Option<String>,
    /// Slurm's number, or the object's kind and name; unset until it has been submitted.
    pub id: Option<String>,
}

/// What would be rented.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PurchasePlan {
    /// How many instances are bought now.
    pub buys: u32,
    /// In the order in which they are tried.
    pub offers: Vec<Offer>,
    /// What is created beside the instances.
    pub creates: Vec<String>,
    /// What is charged for, and until when.
    pub billing: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OfferRequest {
    pub selection: Selection,
    /// Puts machines with RDMA first.
    pub cluster: bool,
    /// Only what one of these fleets may rent.
    pub fleets: Vec<String>,
    pub offline: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct OfferList {
    pub offers: Vec<Offer>,
    pub warnings: Vec<String>,
}

macro_rules! statuses {
    ($name:ident { $($variant:ident),* }) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "lowercase")]
        pub enum $name { $($variant),* }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(&format!("{self:?}").to_lowercase())
            }
        }
    };
}

statuses!(RunStatus { Submitted, Pending, Provisioning, Running, Terminating, Done, Failed, Terminated });
statuses!(JobStatus {
    Submitted,
    Provisioning,
    Pulling,
    Running,
    Terminating,
    Done,
    Failed,
    Terminated,
    Aborted
});
statuses!(FleetStatus { Submitted, Active, Failed, Terminating, Terminated });
statuses!(HostStatus { Provisioning, Idle, Busy, Unreachable, Failed, Terminating, Cordoned });

impl RunStatus {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Terminated)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RunView {
    pub id: Uuid,
    pub name: String,
    /// Who submitted it.
    #[serde(default = "crate::team::first_user")]
    pub user: String,
    pub status: RunStatus,
    /// Why it waits, or why it ended.
    pub reason: Option<String>,
    pub attempts: u32,
    /// Each of them, from the first.
    #[serde(default)]
    pub history: Vec<AttemptView>,
    /// The task's pattern for steps.
    #[serde(default)]
    pub progress: Option<String>,
    /// The highest of the latest attempt, a few seconds ago.
    #[serde(default)]
    pub step: Option<u64>,
    /// Unset until the run is placed.
    pub fabric: Option<Verdict>,
    /// What that verdict rests on.
    #[serde(default)]
    pub fabric_evidence: Vec<String>,
    /// The diagnosed cause of a failure.
    pub cause: Option<String>,
    #[serde(default)]
    pub diagnosis: Option<Diagnosis>,
    /// Those about the whole run; each job has its own too.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// What an attached `apply` exits with; set once the run has finished.
    pub exit_code: Option<i32>,
    /// The rank that failed first.
    pub failed_rank: Option<u32>,
    pub backend: String,
    pub fleet: Option<String>,
    #[serde(default)]
    pub scheduler: Option<SchedulerJob>,
    pub runtime: Option<Runtime>,
    pub resources: String,
    pub priority: u8,
    pub ports: Vec<PortMapping>,
    pub tags: BTreeMap<String, String>,
    /// Whether several processes of one node write to its log.
    pub per_gpu: bool,
    #[schemars(with = "crate::TimeSchema")]
    pub submitted_at: Timestamp,
    #[schemars(with = "Option<crate::TimeSchema>")]
    pub started_at: Option<Timestamp>,
    #[schemars(with = "Option<crate::TimeSchema>")]
    pub finished_at: Option<Timestamp>,
    pub jobs: Vec<JobView>,
    /// How many jobs a `brief` list has left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jobs_left_out: Option<u32>,
}

impl RunView {
    pub fn node_count(&self) -> usize {
        self.jobs.len() + self.jobs_left_out.unwrap_or(0) as usize
    }

    /// With no history, and of its jobs only the first and those that have something to tell.
    pub fn brief(&self) -> Self {
        let is_told = |job: &&JobView| {
            job.rank == 0
                || Some(job.rank) == self.failed_rank
                || !job.reachable
                || job.detail.is_some()
                || !job.warnings.is_empty()
        };
        let jobs: Vec<_> = self.jobs.iter().filter(is_told).cloned().collect();
        let jobs_left_out = Some((self.node_count() - jobs.len()) as u32);
        // Copying every job, only to drop most, would be much of the work of `ps`.
        Self {
            jobs,
            jobs_left_out,
            history: Vec::new(),
            name: self.name.clone(),
            user: self.user.clone(),
            reason: self.reason.clone(),
            progress: self.progress.clone(),
            fabric_evidence: self.fabric_evidence.clone(),
            cause: self.cause.clone(),
            diagnosis: self.diagnosis.clone(),
            warnings: self.warnings.clone(),
            backend: self.backend.clone(),
            fleet: self.fleet.clone(),
            scheduler: self.scheduler.clone(),
            resources: self.resources.clone(),
            ports: self.ports.clone(),
            tags: self.tags.clone(),
            ..*self
        }
    }

    /// An estimate in US dollars, up to its end or `now`; `None` unless every attempt's price is known.
    /// Between two attempts, the fleet goes on paying for the nodes.
    pub fn cost(&self, now: Timestamp) -> Option<f64> {
        let ends =
            self.history.iter().skip(1).map(|next| next.placed_at).chain([self.finished_at.unwrap_or(now)]);
        let costs = self.history.iter().zip(ends).map(|(attempt, end)| {
            let held = (end.as_millisecond() - attempt.placed_at.as_millisecond()).max(0);
            Some(attempt.price? * held as f64 / 3_600_000.0)
        });
        costs.sum::<Option<f64>>().filter(|_| !self.history.is_empty())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobView {
    pub rank: u32,
    pub node: Option<String>,
    pub status: JobStatus,
    pub exit_code: Option<i32>,
    /// False while its host is out of reach. The job itself goes on.
    pub reachable: bool,
    pub address: Option<IpAddr>,
    pub gpus: Option<String>,
    pub working_dir: Option<String>,
    pub detail: Option<String>,
    pub error: Option<String>,
    pub failed_process: Option<FailedProcess>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunMetrics {
    pub name: String,
    pub nodes: Vec<NodeMetrics>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeMetrics {
    pub rank: u32,
    pub node: String,
    /// Why it has no figures.
    pub error: Option<String>,
    #[serde(flatten)]
    pub metrics: Metrics,
}

/// A run's nodes taken together, at one moment.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UsageSample {
    #[schemars(with = "crate::TimeSchema")]
    pub at: Timestamp,
    pub attempt: u32,
    /// How many nodes answered.
    pub nodes: u32,
    /// The mean over the run's GPUs.
    pub gpu_percent: Option<f64>,
    /// The least busy GPU, which is the one that the others wait for or that has dropped out.
    pub lowest_gpu_percent: Option<f64>,
    pub cpu_percent: Option<f64>,
    /// What a node's RDMA ports send, as the mean over the nodes.
    pub rdma_gbps: Option<f64>,
    /// The same for the interface that reaches its peers over TCP.
    pub tcp_gbps: Option<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunUsage {
    /// The oldest first. In a long run, each is the mean of several.
    pub samples: Vec<UsageSample>,
}

/// One line of output as text, without its colours.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogLine {
    pub attempt: u32,
    pub rank: u32,
    /// Under `launch: gpu`, the process that wrote it.
    pub local_rank: Option<u16>,
    pub text: String,
    /// Whether this is fabrun's own note that output is missing.
    pub is_notice: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunList {
    pub runs: Vec<Arc<RunView>>,
    /// The `cursor` of the next page, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct StopRequest {
    /// Kills at once, and gives up on hosts that are out of reach.
    #[serde(default)]
    pub abort: bool,
}

/// Which of a run's output to stream.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LogRequest {
    /// The spool offset to read each wanted rank from; 0 is its start. Empty gives only the run's state.
    pub offsets: BTreeMap<u32, u64>,
    /// Keeps the stream open until the run has finished.
    pub follow: bool,
    #[schemars(with = "Option<crate::TimeSchema>")]
    pub since: Option<Timestamp>,
    /// Gives NCCL's whole log, as the guard read it, in place of the output.
    pub backstage: bool,
    /// The attempt that `offsets` are in. By default, the latest.
    pub attempt: Option<u32>,
    /// Ends with that attempt, and does not go on to the next.
    pub only_attempt: bool,
}

/// A frame of a log stream.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogEvent {
    Run(Box<RunView>),
    /// Output as the payload. A stream that is asked for from `next_offset` goes on after it.
    Output {
        rank: u32,
        source: Source,
        next_offset: u64,
    },
    /// The output that follows is of this attempt, with offsets from 0 again.
    Attempt(u32),
    /// The last frame of a stream that was not cut.
    End,
    Error(String),
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct FleetRequest {
    pub fleet: Fleet,
    /// The path of the fleet's file, by which a nameless fleet is found again.
    pub origin: Option<String>,
    #[serde(default)]
    pub force: bool,
    /// Plans from the bundled catalogue.
    #[serde(default)]
    pub offline: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FleetAction {
    Create,
    Update,
    None,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FleetPlan {
    pub name: String,
    pub action: FleetAction,
    pub hosts: Vec<String>,
    /// Lines that start with `-` or `+`.
    pub difference: Vec<String>,
    /// The runs on the fleet now.
    pub busy_with: Vec<String>,
    /// How many of its instances would be given back.
    #[serde(default)]
    pub returns: u32,
    #[serde(flatten)]
    pub purchase: PurchasePlan,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FleetView {
    pub name: String,
    /// Who created it.
    #[serde(default = "crate::team::first_user")]
    pub user: String,
    pub status: FleetStatus,
    pub backend: String,
    pub cluster: bool,
    pub runtime: Option<Runtime>,
    pub origin: Option<String>,
    #[schemars(with = "crate::TimeSchema")]
    pub created_at: Timestamp,
    pub nodes: Vec<HostView>,
    /// What is being bought or given back now.
    #[serde(default)]
    pub activity: Option<String>,
    /// Why it failed or ended, or why its last purchase failed.
    #[serde(default)]
    pub error: Option<String>,
    /// Why the cloud keeps refusing a call. The server goes on trying.
    #[serde(default)]
    pub obstacle: Option<String>,
    /// US dollars an hour for all its instances; unset if any price is not known.
    #[serde(default)]
    pub price: Option<f64>,
    /// An estimate in US dollars; unset if any price is not known.
    #[serde(default)]
    pub spent: Option<f64>,
    /// When its `ttl` runs out.
    #[serde(default)]
    #[schemars(with = "Option<crate::TimeSchema>")]
    pub ends_at: Option<Timestamp>,
}

impl FleetView {
    pub fn is_rented(&self) -> bool {
        self.backend != Backend::Remote.to_string()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostView {
    pub instance: u32,
    pub hostname: String,
    pub status: HostStatus,
    pub error: Option<String>,
    /// The run that has it.
    pub run: Option<String>,
    pub inventory: Option<Arc<Inventory>>,
    /// The cloud's own name for it.
    #[serde(default)]
    pub instance_id: Option<String>,
    #[serde(default)]
    pub offer: Option<Offer>,
    #[serde(default)]
    pub cordon: Option<Cordon>,
    /// Such as `8 x InfiniBand at 400 Gb/s`.
    #[serde(default)]
    pub fabric: Option<String>,
    #[serde(default)]
    pub findings: Vec<Finding>,
}

/// Cloud resources with fabrun's tags that no record of this server explains.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stray {
    /// The name of the fleet that they were made for.
    pub fleet: String,
    /// Tells two fleets of one name apart.
    pub fleet_id: Uuid,
    /// The server that made them.
    pub server_id: Uuid,
    pub made_here: bool,
    pub backend: Backend,
    /// The AWS account or the GCP project.
    pub account: String,
    pub region: String,
    pub resources: Vec<Resource>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StrayRemoval {
    pub stray: Stray,
    /// Allows it even though another server made it.
    #[serde(default)]
    pub lost: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StrayList {
    pub strays: Vec<Stray>,
    /// Where it was not possible to look.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FleetList {
    pub fleets: Vec<FleetView>,
    /// The `cursor` of the next page, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FleetDeletion {
    pub force: bool,
    /// Only these hosts; none means the whole fleet.
    pub instances: Vec<u32>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretValue {
    pub value: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretView {
    pub name: String,
    /// Who first set it.
    #[serde(default = "crate::team::first_user")]
    pub user: String,
    #[schemars(with = "crate::TimeSchema")]
    pub updated_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretList {
    pub secrets: Vec<SecretView>,
}
