//! The debug log of what goes into the core and comes out of it. It names things, and never prints a value that
//! may be a secret: no task, no variable and no key.

use fabrun_control::executor::{AllocationEvent, Command, DesiredJob, ExecutorEvent};
use fabrun_control::{Effect, Event, Write};
use tracing::debug;

pub fn event(event: &Event) {
    match event {
        Event::Executor(
            ExecutorEvent::Job { job, state } | ExecutorEvent::UnrecordedJob { job, state, .. },
        ) => {
            debug!(%job, phase = ?state.phase, exit = ?state.exit.as_ref().map(|exit| exit.code), stop = ?state.stop.map(|stop| stop.cause), unheard = ?state.unheard, "job reports")
        }
        Event::Executor(ExecutorEvent::HostUnreachable { host, error }) => {
            debug!(%host, %error, "host is out of reach")
        }
        Event::Executor(ExecutorEvent::LogStalled { job, why: Some(why) }) => {
            debug!(%job, why, "log cannot be stored")
        }
        Event::Executor(ExecutorEvent::Allocation {
            id,
            event: AllocationEvent::Waiting(why) | AllocationEvent::NodeGone { why, .. },
        }) => debug!(allocation = %id, why, "scheduler reports"),
        Event::Diagnosed { run, attempt, diagnosis } => {
            debug!(%run, attempt, cause = %diagnosis.cause, "diagnosed")
        }
        _ => {}
    }
}

pub fn write(write: &Write) {
    match write {
        Write::RunPlaced(run, attempt) => {
            debug!(%run, attempt = attempt.number, nodes = fabrun_fabric::some_of(attempt.placement.nodes.iter().map(|node| &node.name)), "placed")
        }
        Write::Job(job, state) if state.is_lost => debug!(%job, phase = ?state.phase, "job is lost"),
        Write::RunDoubt(run, doubt) => debug!(%run, ?doubt, "run may have finished unseen"),
        Write::NodeConditions(host, conditions) => debug!(%host, ?conditions, "conditions change"),
        Write::CloudFleet(record) => {
            debug!(fleet = record.name(), nodes = record.size(), buying = record.purchase.as_ref().map(|purchase| purchase.count), leaving = record.leaving().count(), ending = ?record.ending, "cloud fleet changes")
        }
        Write::AllocationChanged(record) => {
            debug!(allocation = %record.id, run = %record.owner, job = record.grant.job, eviction = ?record.eviction.as_ref().map(|eviction| eviction.kind), "allocation changes")
        }
        Write::Audit(event) => debug!(
            subject = event.view.subject,
            run = event.view.run.as_ref().map(|run| run.id.to_string()),
            detail = event.view.detail,
            "{}",
            event.view.action
        ),
        _ => {}
    }
}

pub fn effect(effect: &Effect) {
    match effect {
        Effect::Execute(Command::Job { host, job, desired, is_leased }) => {
            let order = match desired {
                DesiredJob::Prepared(..) => "prepare",
                DesiredJob::Watched => "watch",
                DesiredJob::Started(_) => "start",
                DesiredJob::Inspected => "inspect",
                DesiredJob::Warned => "warn",
                DesiredJob::Stopped => "stop",
                DesiredJob::Killed => "kill",
            };
            debug!(%job, %host, order, is_leased, "ordering a job");
        }
        Effect::Execute(Command::Allocation(record, desired)) => {
            debug!(allocation = %record.id, run = %record.owner, ?desired, "directing an allocation")
        }
        Effect::Execute(Command::Disconnect(host) | Command::Reconnect(host)) => {
            debug!(%host, "closing a connection")
        }
        Effect::Execute(Command::SetLimits(host, limits)) => {
            debug!(%host, ?limits, "setting a node's limits")
        }
        _ => {}
    }
}
