//! What a Slurm job's final state means for its run.

use fabrun_protocol::allocation::{Eviction, EvictionKind};

const FINAL_STATES: [(&str, EvictionKind, &str); 10] = [
    ("CANCELLED", EvictionKind::Cancelled, "was cancelled"),
    ("PREEMPTED", EvictionKind::Preempted, "was preempted"),
    ("NODE_FAIL", EvictionKind::NodeLost, "lost a node"),
    ("BOOT_FAIL", EvictionKind::NodeLost, "had a node that did not boot"),
    ("OUT_OF_MEMORY", EvictionKind::OutOfMemory, "ran out of memory; raise `resources.memory`"),
    ("TIMEOUT", EvictionKind::TimeLimit, "reached its time limit; raise `slurm.time` or `max_duration`"),
    ("DEADLINE", EvictionKind::Other, "missed its deadline"),
    ("REVOKED", EvictionKind::Other, "was revoked"),
    ("FAILED", EvictionKind::Other, "failed"),
    ("COMPLETED", EvictionKind::Other, "ended"),
];
/// What slurmstepd and srun write into a job's output. The first that is found counts.
const SIGNS: [(&str, &str); 7] = [
    ("DUE TO PREEMPTION", "PREEMPTED"),
    ("DUE TO NODE FAILURE", "NODE_FAIL"),
    ("Node failure on", "NODE_FAIL"),
    ("DUE TO TIME LIMIT", "TIMEOUT"),
    ("oom-kill event", "OUT_OF_MEMORY"),
    ("oom_kill event", "OUT_OF_MEMORY"),
    ("*** JOB ", "CANCELLED"),
];
const QUOTED_LINES: usize = 4;

/// Any other state, known or not, is one of a job that may still run.
pub fn is_final(state: &str) -> bool {
    FINAL_STATES.iter().any(|(own, ..)| *own == state)
}

/// For a job that Slurm has forgotten, on a cluster with no accounting.
pub fn state_in(log: &str) -> Option<&'static str> {
    SIGNS.into_iter().find(|(sign, _)| log.contains(sign)).map(|(_, state)| state)
}

/// Slurm gives OUT_OF_MEMORY only to the step, and a job that ends within its grace is not PREEMPTED.
/// `record` is what `scontrol show job` printed.
pub fn behind_failure(log: &str, record: &str) -> Option<&'static str> {
    let mut times = record.split_whitespace().filter_map(|field| field.strip_prefix("PreemptTime="));
    let was_chosen = times.any(|time| time != "None");
    was_chosen.then_some("PREEMPTED").or(state_in(log).filter(|state| *state != "CANCELLED"))
}

/// Whether Slurm itself ended a job that is in this state.
pub fn is_slurms_doing(state: Option<&str>) -> bool {
    !matches!(state, None | Some("COMPLETED" | "FAILED"))
}

pub fn failed_node(log: &str) -> Option<&str> {
    log.split_once("Node failure on ")?.1.split_whitespace().next()
}

pub fn eviction(job: &str, state: Option<&str>, log: &str) -> Eviction {
    let Some((state, kind, what)) = FINAL_STATES.into_iter().find(|(own, ..)| Some(*own) == state) else {
        let reason = format!("Slurm's job {job} is gone, and Slurm no longer says why{}", final_errors(log));
        return Eviction::new(EvictionKind::Other, reason);
    };
    let detail = match failed_node(log) {
        Some(node) if kind == EvictionKind::NodeLost => format!(": {node}"),
        _ if is_slurms_doing(Some(state)) => String::new(),
        _ => final_errors(log),
    };
    Eviction::new(kind, format!("Slurm's job {job} ({state}) {what}{detail}"))
}

fn final_errors(log: &str) -> String {
    let lines = log
        .lines()
        .map(|line| fabrun_fabric::lines::printable(line.trim().as_bytes()))
        .filter(|line| !line.is_empty());
    // The cause comes before srun's account of the tasks that it then ended.
    let (causes, effects): (Vec<_>, Vec<_>) =
        lines.partition(|line| !line.starts_with("srun: ") && !line.contains("CANCELLED AT"));
    let lines = if causes.is_empty() { effects } else { causes };
    let quoted = &lines[lines.len().saturating_sub(QUOTED_LINES)..];
    if quoted.is_empty() { String::new() } else { format!(": {}", quoted.join("; ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forgotten_job_is_judged_by_what_slurm_wrote() {
        let cancelled = "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-01-01T10:00:00";
        for (ending, kind, words) in [
            (" ***", EvictionKind::Cancelled, "(CANCELLED) was cancelled"),
            (" DUE TO PREEMPTION ***", EvictionKind::Preempted, "(PREEMPTED)"),
            (" DUE TO TIME LIMIT ***", EvictionKind::TimeLimit, "`slurm.time`"),
            (" ***\nsrun: error: Node failure on gpu2\n", EvictionKind::NodeLost, "lost a node: gpu2"),
            (
                " ***\nslurmstepd: error: Detected 1 oom_kill event in StepId=7.0.",
                EvictionKind::OutOfMemory,
                "`resources.memory`",
            ),
        ] {
            let log = format!("{cancelled}{ending}");
            let found = eviction("7", state_in(&log), &log);
            assert!(found.kind == kind && found.reason.contains(words), "{found:?}");
        }
        let failed = eviction(
            "7",
            Some("FAILED"),
            "pyxis: failed to import docker image\nsrun: error: gpu1: task 0: Exited with exit code 1",
        );
        assert!(failed.reason.ends_with("failed: pyxis: failed to import docker image"), "{failed:?}");
    }
}
