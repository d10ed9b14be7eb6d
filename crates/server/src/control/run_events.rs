//! The events that a change to a run comes to. They are stored in one write with the change itself.

use fabrun_plan::count;
use fabrun_protocol::api::{RunStatus, RunView};
use fabrun_protocol::evidence::Verdict;

use crate::store::NewEvent;

pub const FINISHED: &str = "run.finished";
pub const RESTARTING: &str = "run.restarting";
pub const LEFT_FABRIC: &str = "run.left_fabric";

/// `before` is unset for a run that is new, or that this server has just loaded.
pub fn between(before: Option<&RunView>, now: &RunView, is_new: bool) -> Vec<NewEvent> {
    let has_become = |holds: fn(&RunView) -> bool| holds(now) && before.is_some_and(|before| !holds(before));
    let mut events = Vec::new();
    if is_new {
        let detail =
            format!("{} on {}", count(now.jobs.len(), "node"), now.fleet.as_ref().unwrap_or(&now.backend));
        events.push(NewEvent::of_run(Some(&now.user), "run.submitted", now, detail));
    }
    if has_become(|run| run.status == RunStatus::Running) {
        events.push(NewEvent::of_run(None, "run.started", now, format!("attempt {}", now.attempts)));
    }
    if has_become(|run| run.fabric == Some(Verdict::Failed)) {
        let evidence = now.fabric_evidence.first().cloned().unwrap_or_default();
        events.push(NewEvent::of_run(None, LEFT_FABRIC, now, evidence));
    }
    if now.status.is_finished() {
        let detail =
            now.reason.as_ref().map_or(now.status.to_string(), |why| format!("{}: {why}", now.status));
        events.push(NewEvent::of_run(None, FINISHED, now, detail));
    }
    events
}

/// `failed` shows the attempt that is being put behind the run.
pub fn restarting(failed: &RunView) -> NewEvent {
    let detail =
        format!("attempt {} failed: {}", failed.attempts, failed.reason.as_deref().unwrap_or_default());
    let pending = RunView { status: RunStatus::Pending, exit_code: None, ..failed.clone() };
    NewEvent::of_run(None, RESTARTING, &pending, detail)
}
