//! What to do with bad nodes: keep them out, accept them, or rent others.

use std::time::Duration;

use anyhow::{Result, anyhow};
use fabrun_fabric::some_of;
use fabrun_protocol::RunId;
use fabrun_protocol::check::{CheckReport, HostChoice};

use crate::arguments::{Consent, Format};
use crate::client::Client;
use crate::commands::check;
use crate::terminal;

const CHECK_POLL: Duration = Duration::from_secs(1);

pub async fn change(client: &Client, name: &str, action: &str, choice: &HostChoice) -> Result<()> {
    client.post(&format!("{}/{action}", super::path(name)), choice).await
}

pub async fn latest_check_id(client: &Client, name: &str) -> Option<RunId> {
    Some(check::latest(client, name).await?.id)
}

pub async fn replace(
    client: &Client,
    name: &str,
    hosts: Vec<String>,
    consent: Consent,
    format: Format,
) -> Result<i32> {
    let which = if hosts.is_empty() { "the cordoned nodes".into() } else { some_of(&hosts) };
    // The server refuses a fleet of SSH hosts, so asking first would only mislead.
    let needs_no_consent = consent.yes || !super::get(client, name).await?.is_rented();
    let question = format!("Give back {which} of {name}, and rent as many new ones?");
    if !terminal::confirm(&question, needs_no_consent).await? {
        return Ok(crate::FAILURE);
    }
    let earlier_check = latest_check_id(client, name).await;
    change(client, name, "replace", &HostChoice { hosts, reason: None, force: consent.force }).await?;
    let view = super::follow(client, name, |view| view.activity.is_none())
        .await?
        .ok_or_else(|| anyhow!("the fleet {name} was deleted"))?;
    format.print(&view, || super::render(std::slice::from_ref(&view), false))?;
    show_check(client, name, earlier_check).await;
    view.error.or(view.obstacle).map_or(Ok(0), |error| Err(anyhow!("{error}")))
}

async fn new_report(client: &Client, name: &str, earlier_check: Option<RunId>) -> Option<CheckReport> {
    check::latest(client, name).await.filter(|check| Some(check.id) != earlier_check)?.report
}

/// For a run that waits for new nodes. Only a check that fails is worth the user's attention.
pub async fn show_next_check(client: &Client, name: &str, earlier_check: Option<RunId>) {
    loop {
        match new_report(client, name, earlier_check).await {
            Some(report) if report.passed => return,
            Some(report) if report.nodes.iter().any(|node| node.cordoned) => {
                return terminal::say(format_args!("\n{}", check::render(&report, false)));
            }
            _ => tokio::time::sleep(CHECK_POLL).await,
        }
    }
}

/// Shows the check that the fleet's new nodes have had, if they have.
pub async fn show_check(client: &Client, name: &str, earlier_check: Option<RunId>) {
    if let Some(report) = new_report(client, name, earlier_check).await {
        terminal::say(format_args!("\n{}", check::render(&report, false)));
    }
}
