//! What comes from an agent.

use std::time::Duration;

use anyhow::{Context, Result};
use fabrun_control::executor::ExecutorEvent;
use fabrun_protocol::agent::{FromAgent, HEARTBEAT_SECONDS};
use fabrun_protocol::frame;
use fabrun_protocol::job::{JobId, Phase};
use tokio::io::AsyncRead;

use super::link::{Copying, Job, Link};

pub const SILENCE_LIMIT: Duration = Duration::from_secs(HEARTBEAT_SECONDS * 6);

/// Ends with the stream. On an error, nothing is lost: the node keeps its spool, and the next
/// connection resumes from what is on disk here.
pub async fn receive(
    link: &Link,
    frames: &mut frame::Reader<impl AsyncRead + Unpin, FromAgent>,
    clock_offset: i64,
) -> Result<()> {
    let (context, host) = (&link.context, link.host);
    let is_unverified = |job| link.state().jobs.get(&job).is_none_or(|job| job.is_unverified);
    loop {
        let next = tokio::time::timeout(SILENCE_LIMIT, frames.next()).await;
        let next = next.ok().context("the agent has stopped answering")?;
        let Some((message, payload)) = next? else { return Ok(()) };
        link.state().last_seen.note(crate::now());
        match message {
            FromAgent::Hello { .. } | FromAgent::Clock(_) => {}
            FromAgent::Heartbeat(time) => {
                resume_copies(link).await;
                let mut state = link.state();
                state.heartbeat = Some(time);
                // A heartbeat matters only for renewing leases and retrying stalled logs.
                if state.jobs.values().any(|job| job.is_leased || job.copying == Copying::Due) {
                    link.changed.notify_one();
                }
            }
            FromAgent::Inventory { inventory, tried } => {
                context.emit(ExecutorEvent::HostSeen { host, inventory: inventory.into(), tried })
            }
            FromAgent::Metrics(metrics) => {
                let metrics = std::sync::Arc::new(metrics);
                for sender in std::mem::take(&mut link.state().awaiting_metrics) {
                    let _ = sender.send(metrics.clone());
                }
            }
            // Ignore messages about jobs that are not on this host.
            FromAgent::Spool { job, .. } | FromAgent::State { job, .. }
                if !link.state().jobs.contains_key(&job) => {}
            FromAgent::Spool { job, .. } if is_unverified(job) => {}
            // The server may be completing that log from another source.
            FromAgent::Spool { .. } if link.state().closing => {}
            FromAgent::Spool { job, offset } => copy(link, job, offset, payload).await,
            FromAgent::State { job, mut state } => {
                let is_whole = link.state().jobs.get(&job).is_some_and(|job| job.copying == Copying::InStep);
                if state.phase == Phase::Ended && !is_whole {
                    (state.phase, state.awaits_room) = (Phase::Ending, true);
                } else if state.phase == Phase::Ended {
                    link.update_job(job, |job| job.ended = true);
                }
                state.shift_clock(clock_offset);
                link.report(job, state);
            }
        }
    }
}

/// A log that cannot be stored must not cost the connection, which also carries the order to stop.
async fn copy(link: &Link, job: JobId, offset: u64, piece: bytes::Bytes) {
    let Some(before) = link.state().jobs.get(&job).map(|job| job.copying) else { return };
    if matches!(before, Copying::Stalled | Copying::Due) {
        return;
    }
    let (copying, why) = match link.context.logs.store(job, offset, piece).await {
        Ok(true) => (Copying::InStep, None),
        // Skip pieces that were already in flight when the log was requested again.
        Ok(false) if before == Copying::Asked => return,
        // Earlier pieces were skipped while the job was unverified, or have been removed since.
        Ok(false) => (Copying::Due, None),
        Err(error) => (Copying::Stalled, Some(error.to_string())),
    };
    if copying != before {
        link.update_job(job, |job| job.copying = copying);
        link.context.emit(ExecutorEvent::LogStalled { job, why });
    }
}

async fn resume_copies(link: &Link) {
    let is_stalled = link.state().jobs.values().any(|job| job.copying == Copying::Stalled);
    let has_room = is_stalled && link.context.logs.has_room().await;
    let is_due = |job: &&mut Job| job.copying == Copying::Stalled && has_room;
    link.state().jobs.values_mut().filter(is_due).for_each(|job| job.copying = Copying::Due);
}
