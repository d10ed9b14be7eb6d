//! Keeping a run alive: whether it restarts, when a node is lost, and where the time went.

pub mod losses;
pub mod peer_heartbeat;
pub mod report;
mod restart;
mod steps;

use fabrun_protocol::Millis;
use fabrun_protocol::placement::{CloudPlacement, Placement};
use fabrun_protocol::watchdog::{PeerHeartbeat, WatchdogConfig};
use fabrun_spec::{Duration, Limit, RetryEvent, StopCriteria, Task};

pub use self::restart::{Failure, FailureClass, GiveUp, restart_decision, signature};
pub use self::steps::StepReader;

/// The notice that AWS gives. A job that is warned may use all of it.
const WARNED_GRACE_SECONDS: u64 = 120;
/// How long before an end that is known ahead a job is warned. AWS's own event comes as early.
pub const ADVANCE_WARNING: Millis = 600_000;

/// What `retry` and `max_restarts` allow together.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Policy {
    on_error: Option<WaitLimit>,
    on_interruption: Option<WaitLimit>,
    pub budget: Option<u32>,
}

/// For how long a restart may wait for nodes; `None` is as long as it takes.
pub type WaitLimit = Option<Duration>;

impl Policy {
    /// `None` if restarts are off.
    pub fn of(task: &Task) -> Option<Self> {
        let window = |event| task.profile.retry.as_ref()?.window(event).map(Some);
        let (on_error, on_interruption) = match (window(RetryEvent::Error), window(RetryEvent::Interruption))
        {
            (None, None) => task.max_restarts.map(|_| (Some(None), Some(None)))?,
            windows => windows,
        };
        let budget = task.max_restarts;
        (budget != Some(0)).then_some(Self { on_error, on_interruption, budget })
    }

    /// `None` if such a failure is not restarted.
    pub fn wait_limit(&self, is_interruption: bool) -> Option<WaitLimit> {
        if is_interruption { self.on_interruption } else { self.on_error }
    }

    pub fn allows_one_after(&self, attempt: u32) -> bool {
        self.budget.is_none_or(|budget| attempt <= budget)
    }

    /// As the plan shows it.
    pub fn describe(&self) -> String {
        let times = self.budget.map(|budget| format!("up to {}, ", crate::count(budget as usize, "time")));
        let events = match (self.on_error, self.on_interruption) {
            (Some(_), None) => "an error",
            (None, Some(_)) => "an interruption",
            _ => "an error or an interruption",
        };
        format!("{}after {events}", times.unwrap_or_default())
    }
}

/// Only an attempt that may be restarted has a lease, since only a restart needs its jobs to be dead. A
/// scheduler also detects lost nodes, but too slowly for a quick restart.
pub fn peer_heartbeat(task: &Task, placement: &Placement, attempt: u32) -> Option<PeerHeartbeat> {
    let may_be_interrupted =
        placement.scheduled.is_some() || placement.cloud.as_ref().is_some_and(CloudPlacement::may_be_taken);
    let may_restart = |policy: Policy| {
        policy.allows_one_after(attempt) && (policy.on_error.is_some() || may_be_interrupted)
    };
    let (nodes, is_leased) = (placement.nodes.len() as u32, Policy::of(task).is_some_and(may_restart));
    let timeout = placement.node_timeout_seconds? as Millis * 1000;
    (nodes > 1 && (placement.fleet.is_some() || (placement.scheduled.is_some() && is_leased)))
        .then_some(PeerHeartbeat { nodes, timeout, is_leased })
}

/// How long before the time limit Slurm warns a job. `None` if that limit is the task's `max_duration`.
pub fn slurm_warning_seconds(task: &Task) -> Option<u64> {
    let has_own_limit = task.slurm.as_ref().is_some_and(|options| options.time.is_some());
    Policy::of(task)?.on_interruption?;
    (has_own_limit || Limit::seconds(task.profile.max_duration, None).is_none()).then(|| {
        Limit::seconds(task.profile.stop_duration, None).unwrap_or(WARNED_GRACE_SECONDS).min(u16::MAX.into())
    })
}

pub(crate) fn watchdog(task: &Task, placement: &Placement, attempt: u32) -> WatchdogConfig {
    let spot_of = placement.cloud.as_ref().filter(|cloud| cloud.is_spot).map(|cloud| cloud.backend);
    let has_notice = spot_of.is_some() || (placement.is_on_slurm() && Policy::of(task).is_some());
    let warn_at = placement.cloud.as_ref().and_then(|cloud| cloud.ends_at).map(|end| end - ADVANCE_WARNING);
    let notice_seconds =
        warn_at.map(|_| ADVANCE_WARNING as u64 / 1000).or(has_notice.then_some(WARNED_GRACE_SECONDS));
    WatchdogConfig {
        peer_heartbeat: peer_heartbeat(task, placement, attempt),
        ends_with_master: task.stop_criteria() == StopCriteria::MasterDone,
        warn_at,
        hang_seconds: Limit::seconds(task.hang_timeout, None),
        progress: task.progress.clone(),
        spot_of,
        warned_grace_seconds: notice_seconds.filter(|_| task.profile.stop_duration.is_none()),
    }
}
