//! Keeps records that come from a backup from starting, buying or ending anything a second time.

use std::collections::HashMap;

use anyhow::Result;
use fabrun_protocol::api::{JobStatus, RunStatus, RunView};
use fabrun_protocol::team::{EventView, RunFacts};

use super::run::Run;
use super::run_events::FINISHED;
use crate::store::{Doubt, Lost, NewEvent, RunChanges, RunRecord, Store};

pub const NOT_STARTED: &str =
    "its record is from a backup, and it may have run since; if it has not, apply its file again";

/// Changes only what is stored, so call it before the controller starts.
pub async fn catch_up(store: &Store, lost: &Lost) -> Result<()> {
    if !lost.is_any() && lost.placed.is_empty() {
        return Ok(());
    }
    let mut is_restored = lost.is_any();
    for mut record in store.unfinished_runs().await? {
        let attempts = record.past.len() as u32 + u32::from(record.attempt.is_some());
        let was_placed = lost.placed.iter().any(|(run, attempt)| *run == record.id && *attempt > attempts);
        let events = lost.events.iter().map(|event| &event.view);
        let events: Vec<_> =
            events.filter(|event| event.run.as_ref().is_some_and(|run| run.id == record.id)).collect();
        if let Some(end) = events.iter().find(|event| event.action == FINISHED) {
            finish(store, record, end).await?;
        } else if lost.is_incomplete || was_placed || !events.is_empty() {
            (record.doubt, is_restored) = (Some(Doubt::Restored), true);
            store.save_run(&record, &RunChanges { doubt: true, ..RunChanges::default() }, None).await?;
        }
    }
    for end in lost.events.iter().map(|event| &event.view).filter(|event| event.action == FINISHED) {
        let Some(facts) = &end.run else { continue };
        if store.finished_run(&facts.id.to_string()).await?.is_none() {
            let (id, name, user, attempts) =
                (facts.id, facts.name.clone(), facts.user.clone(), facts.attempts);
            let view = RunView { id, name, user, attempts, submitted_at: end.at, ..RunView::default() };
            let note =
                NewEvent::new(None, "server.restored", "", format!("again: {FINISHED} {}", facts.name));
            store.save_unrecorded_run(&ended(view, facts, end), note).await?;
        }
    }
    if is_restored {
        tracing::warn!("the database is from a backup, or has been moved");
        let mut rentals = store.rentals().await?;
        rentals.iter_mut().for_each(crate::rental::CloudFleet::restored);
        store.save_rentals(&rentals, &[], &[]).await?;
    }
    Ok(())
}

async fn finish(store: &Store, record: RunRecord, end: &EventView) -> Result<()> {
    let (run, Some(facts)) = (Run::restored(record), &end.run) else { return Ok(()) };
    let view = ended(run.view(&HashMap::new(), None), facts, end);
    store.save_run(&run.record, &RunChanges::default(), Some(&view)).await
}

fn ended(mut view: RunView, facts: &RunFacts, end: &EventView) -> RunView {
    (view.status, view.exit_code, view.finished_at) = (facts.status, facts.exit_code, Some(end.at));
    (view.fabric, view.cause) = (facts.fabric, facts.cause.clone());
    view.reason = end.detail.split_once(": ").map(|(_, reason)| reason.to_owned());
    view.warnings.push("its record is from a backup, which lacks its later output and attempts".into());
    view.history.iter_mut().for_each(|attempt| attempt.ended_at = attempt.ended_at.or(Some(end.at)));
    for job in &mut view.jobs {
        job.status = if facts.status == RunStatus::Done { JobStatus::Done } else { JobStatus::Terminated };
    }
    view
}
