//! `fabrun fleet sweep` and `fabrun fleet delete --lost`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use fabrun_protocol::api::{Stray, StrayList, StrayRemoval};
use fabrun_protocol::cloud::Resource;
use fabrun_spec::Problem;
use reqwest::Method;

use crate::client::Client;
use crate::terminal::progress::Progress;
use crate::terminal::{self, table};

const PAUSE: Duration = Duration::from_secs(1);

async fn find(client: &Client) -> Result<StrayList> {
    let list: StrayList = client.get("/strays").await?;
    list.warnings.iter().for_each(terminal::warn);
    Ok(list)
}

pub async fn sweep(client: &Client, yes: bool, dry_run: bool, json: bool) -> Result<i32> {
    let list = find(client).await?;
    // A place that could not be searched may hold anything.
    let code = if list.warnings.is_empty() { 0 } else { crate::FAILURE };
    match list.strays.as_slice() {
        _ if json => terminal::print_json(&list)?,
        [] => terminal::say("Found nothing with fabrun's tags that this server has no record of."),
        strays => terminal::print(render(strays))?,
    }
    let (made_here, others): (Vec<_>, Vec<_>) = list.strays.into_iter().partition(|stray| stray.made_here);
    if !others.is_empty() {
        terminal::say(
            "What another server made is left alone. If that server is gone, run `fabrun fleet delete NAME --lost`.",
        );
    }
    if dry_run || made_here.is_empty() {
        return Ok(code);
    }
    if !terminal::confirm("Remove what this server made?", yes).await? {
        return Ok(crate::FAILURE);
    }
    remove(client, made_here, false).await.map(|()| code)
}

pub async fn delete_lost(client: &Client, name_or_id: &str, yes: bool) -> Result<i32> {
    let mut strays = find(client).await?.strays;
    strays.retain(|stray| stray.fleet == name_or_id || stray.fleet_id.to_string() == name_or_id);
    let Some(first) = strays.first() else {
        let message = format!("no cloud has a fleet `{name_or_id}` that this server has no record of");
        bail!(Problem::new(message, "`fabrun fleet sweep --dry-run` lists them"));
    };
    terminal::say(render(&strays));
    if strays.iter().any(|stray| stray.fleet_id != first.fleet_id) {
        bail!(Problem::new(format!("more than one fleet is named {name_or_id}"), "give its id instead"));
    }
    if !terminal::confirm("Delete it, and end whatever runs on it?", yes).await? {
        return Ok(crate::FAILURE);
    }
    remove(client, strays, true).await.map(|()| 0)
}

async fn remove(client: &Client, strays: Vec<Stray>, lost: bool) -> Result<()> {
    let mut progress = Progress::default();
    let mut removals: Vec<_> = strays.into_iter().map(|stray| StrayRemoval { stray, lost }).collect();
    while !removals.is_empty() {
        let mut left = Vec::new();
        for mut removal in removals {
            let Stray { resources, fleet, .. } = &removal.stray;
            progress.show(format!("Removing {} of {fleet}", describe(resources)));
            removal.stray.resources = client.call(Method::DELETE, "/strays", &removal).await?;
            left.extend((!removal.stray.resources.is_empty()).then_some(removal));
        }
        removals = left;
        tokio::time::sleep(if removals.is_empty() { Duration::ZERO } else { PAUSE }).await;
    }
    progress.hide();
    terminal::say("Removed.");
    Ok(())
}

fn describe(resources: &[Resource]) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    resources.iter().for_each(|resource| *counts.entry(&resource.kind).or_default() += 1);
    counts.iter().map(|(kind, count)| format!("{count} x {kind}")).collect::<Vec<_>>().join(", ")
}

fn render(strays: &[Stray]) -> String {
    let row = |stray: &Stray| {
        let maker = if stray.made_here { "this server" } else { "another server" };
        let place = format!("{} {}", stray.backend, stray.region);
        vec![stray.fleet.clone(), stray.fleet_id.to_string(), maker.into(), place, describe(&stray.resources)]
    };
    table::render(&["FLEET", "ID", "MADE BY", "WHERE", "RESOURCES"], strays.iter().map(row).collect())
}
