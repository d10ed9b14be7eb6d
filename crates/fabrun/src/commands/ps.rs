//! `fabrun ps`.

use anyhow::Result;
use fabrun_protocol::Cause;
use fabrun_protocol::api::{JobView, RunList, RunStatus, RunView};
use fabrun_protocol::team::FIRST_USER;

use crate::arguments::Ps;
use crate::attach::{fabric_verdict, waiting_for, warnings};
use crate::client::Client;
use crate::terminal::{style, table};

const TITLES: [&str; 9] =
    ["NAME", "USER", "BACKEND", "NODES", "GPU", "FABRIC", "STATUS", "SUBMITTED", "NOTE"];

pub async fn run(client: &Client, arguments: Ps) -> Result<i32> {
    let Ps { all, last, listing } = arguments;
    let finished =
        last.or(all.then_some(u32::MAX)).map(|count| format!("&finished={count}")).unwrap_or_default();
    let query = format!("?brief={}{finished}", !listing.verbose && !listing.format.is_json());
    super::show(listing.watch, async || {
        let mut list: RunList = client.get(&format!("/runs{query}")).await?;
        list.runs.truncate(last.map_or(usize::MAX, |count| count as usize));
        if listing.format.is_json() {
            return Ok(serde_json::to_string_pretty(&list)?);
        }
        let is_shared = list.runs.iter().any(|run| run.user != FIRST_USER);
        let rows = list.runs.iter().flat_map(|run| {
            let jobs = run.jobs.iter().filter(|_| listing.verbose).map(job_row);
            std::iter::once(run_row(run, listing.verbose, is_shared)).chain(jobs)
        });
        Ok(table::render(&TITLES, rows.collect()))
    })
    .await
}

fn run_row(run: &RunView, verbose: bool, shows_user: bool) -> Vec<String> {
    let backend =
        run.fleet.as_ref().map_or(run.backend.clone(), |fleet| format!("{} ({fleet})", run.backend));
    let code = run.failed_rank.and_then(|rank| run.jobs.iter().find(|job| job.rank == rank)?.exit_code);
    let status = style::status(run.status) + &code.map(|code| format!(" ({code})")).unwrap_or_default();
    let status = if run.attempts > 1 { format!("{status}, attempt {}", run.attempts) } else { status };
    let in_progress = || waiting_for(run).filter(|_| run.status != RunStatus::Submitted);
    let verdict = fabric_verdict(run);
    let reason = run.reason.as_ref().map(|reason| {
        match run.cause.as_ref().filter(|cause| **cause != Cause::UNKNOWN) {
            Some(cause) => format!("{cause}: {reason}"),
            None => reason.clone(),
        }
    });
    let note =
        reason.or_else(in_progress).or_else(|| warnings(run).into_iter().find(|_| !run.status.is_finished()));
    let note = note.or(run.step.map(|step| format!("step {step}")));
    let evidence = run.fabric_evidence.iter().filter(|_| verdict.is_some()).cloned();
    let note = note.into_iter().chain(evidence).collect::<Vec<_>>().join("\n");
    vec![
        run.name.clone(),
        if shows_user { run.user.clone() } else { String::new() },
        backend,
        run.node_count().to_string(),
        run.jobs.first().and_then(|job| job.gpus.clone()).unwrap_or_default(),
        verdict.map(style::status).unwrap_or_default(),
        status,
        table::ago(run.submitted_at),
        if verbose { note } else { note.lines().next().unwrap_or("").to_owned() },
    ]
}

fn job_row(job: &JobView) -> Vec<String> {
    let note = job.error.iter().chain(&job.detail).chain(&job.warnings).chain(&job.working_dir).next();
    vec![
        format!("  job={}", job.rank),
        String::new(),
        job.node.clone().unwrap_or_default(),
        String::new(),
        job.gpus.clone().unwrap_or_default(),
        String::new(),
        style::status(job.status) + &job.exit_code.map(|code| format!(" ({code})")).unwrap_or_default(),
        String::new(),
        note.cloned().unwrap_or_default(),
    ]
}

/// One run with all its jobs.
pub fn details(run: &RunView) -> String {
    let rows =
        std::iter::once(run_row(run, true, run.user != FIRST_USER)).chain(run.jobs.iter().map(job_row));
    table::render(&TITLES, rows.collect())
}
