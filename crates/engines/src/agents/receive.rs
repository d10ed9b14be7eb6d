//! What comes from an agent.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fabrun_protocol::agent::{FromAgent, HEARTBEAT_SECONDS};
use fabrun_protocol::frame;
use fabrun_protocol::job::Phase;
use tokio::io::AsyncRead;

use super::link::Link;
use crate::Event;

pub const SILENCE_LIMIT: Duration = Duration::from_secs(HEARTBEAT_SECONDS * 6);

/// Ends with the stream. On an error, nothing is lost: the node keeps its spool, and the next
/// connection resumes from what is on disk here.
pub async fn receive(
    link: &Link,
    frames: &mut frame::Reader<impl AsyncRead + Unpin, FromAgent>,
    clock_offset: i64,
) -> Result<()> {
    let (context, host) = (&link.context, link.host);
    let is_hearsay = |job| link.state().jobs.get(&job).is_none_or(|own| own.is_hearsay);
    loop {
        let next = tokio::time::timeout(SILENCE_LIMIT, frames.next())
            .await
            .ok()
            .context("the agent has stopped answering")?;
        let Some((message, payload)) = next? else { return Ok(()) };
        link.state().hearing.note();
        match message {
            FromAgent::Hello { .. } | FromAgent::Clock(_) => {}
            FromAgent::Heartbeat(time) => link.update(|state| state.heartbeat = Some(time)),
            FromAgent::Inventory { inventory, tried } => {
                context.emit(Event::HostSeen { host, inventory, tried })
            }
            FromAgent::Metrics(metrics) => context.emit(Event::Measured { host, metrics }),
            // A host speaks only for its own jobs.
            FromAgent::Spool { job, .. } | FromAgent::State { job, .. }
                if !link.state().jobs.contains_key(&job) => {}
            FromAgent::Spool { job, .. } if is_hearsay(job) => {}
            // The server may be ending that log from another source.
            FromAgent::Spool { .. } if link.state().closing => {}
            FromAgent::Spool { job, offset } => {
                // What came before was passed over as hearsay, or has been removed since.
                ensure!(offset <= context.logs.length(job), "the log of {job} must be copied again");
                // It is not kept open, since a server may have more jobs than file descriptors.
                let log = context.logs.open_for_writing(job);
                log.and_then(|log| log.write_all_at(&payload, offset)).with_context(|| {
                    format!("the server cannot write {}", context.logs.path(job).display())
                })?;
                context.logs.notify(job.run);
            }
            FromAgent::State { job, mut state } => {
                let is_believed = !is_hearsay(job);
                if state.phase == Phase::Ended {
                    link.update(|link| link.jobs.get_mut(&job).map(|job| job.ended = true));
                }
                state.shift_clock(clock_offset);
                if is_believed {
                    context.emit(Event::Job { job, state });
                }
            }
        }
    }
}
