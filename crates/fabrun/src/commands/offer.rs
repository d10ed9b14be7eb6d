//! `fabrun offer`, and the table of offers that plans show too.

use anyhow::Result;
use fabrun_protocol::api::{OfferList, OfferRequest};
use fabrun_protocol::cloud::{Market, Offer};
use fabrun_spec::{Backend, Task};
use serde::Serialize;

use super::overrides;
use crate::arguments::{self, Grouping};
use crate::client::Client;
use crate::terminal::{self, style, table};

const OFFERS_SHOWN: usize = 50;

pub async fn run(arguments: arguments::Offer, project: Option<&str>) -> Result<i32> {
    let mut task = Task::default();
    overrides::on_choice(&mut task, &arguments.choice, &arguments.run)?;
    let request = OfferRequest {
        selection: task.selection(),
        cluster: arguments.cluster,
        fleets: task.profile.fleets.iter().flatten().map(|fleet| fleet.name.clone()).collect(),
        offline: arguments.offline,
    };
    let mut list: OfferList = Client::connect(project).await?.post("/offers", &request).await?;
    list.warnings.iter().for_each(terminal::warn);
    let shown = arguments.shown.max_offers.unwrap_or(OFFERS_SHOWN);
    match (arguments.group_by.as_slice(), arguments.format.is_json()) {
        ([], true) => {
            list.offers.truncate(shown);
            terminal::print_json(&list)
        }
        ([], false) => terminal::print(render(&by_region(list.offers), shown, "--max-offers shows more")),
        (fields, true) => terminal::print_json(&serde_json::json!({"gpus": groups(&list.offers, fields)})),
        (fields, false) => terminal::print(render_groups(&groups(&list.offers, fields))),
    }?;
    Ok(0)
}

/// One offer for all the zones of a region that have a machine at one price.
fn by_region(offers: Vec<Offer>) -> Vec<Offer> {
    let mut merged: Vec<Offer> = Vec::new();
    for offer in offers {
        let key = |one: &Offer| {
            (one.backend, one.region.clone(), one.machine.instance_type.clone(), one.market, one.price)
        };
        let mut at_its_price = merged.iter_mut().rev().take_while(|last| last.price == offer.price);
        match at_its_price.find(|last| key(last) == key(&offer)) {
            Some(same) => same.zone = None,
            None => merged.push(offer),
        }
    }
    merged
}

pub fn dollars(amount: Option<f64>) -> String {
    amount.map_or("not known".into(), fabrun_fabric::dollars)
}

/// `more` says how to see those that are left out.
pub fn render(offers: &[Offer], shown: usize, more: &str) -> String {
    let listed = &offers[..offers.len().min(shown)];
    let row = |(index, offer): (usize, &Offer)| {
        let machine = &offer.machine;
        let only = if offer.market == Market::Spot && !offer.has_on_demand { " (no on-demand)" } else { "" };
        vec![
            (index + 1).to_string(),
            offer.backend.to_string(),
            offer.place().to_owned(),
            machine.instance_type.clone(),
            machine.describe_gpus().unwrap_or_else(|| "none".into()),
            format!("cpu={} mem={:.0}GB", machine.cpus, machine.memory_gb),
            machine.describe_fabric(),
            format!("{}{only}", offer.market),
            if offer.market == Market::CapacityBlock { "prepaid".into() } else { dollars(offer.price) },
        ]
    };
    let titles = ["#", "BACKEND", "REGION", "MACHINE", "GPU", "RESOURCES", "FABRIC", "MARKET", "PRICE"];
    let table = table::render(&titles, listed.iter().enumerate().map(row).collect());
    let oldest = listed.iter().filter_map(|offer| offer.price_date).min();
    let notes = [
        (offers.len() > shown).then(|| format!("{} more, {more}.", offers.len() - shown)),
        oldest.map(|date| {
            format!("Prices are for one node for an hour, as of {}.", date.strftime("%Y-%m-%d %H:%M UTC"))
        }),
    ];
    notes.into_iter().flatten().fold(table, |text, note| format!("{text}\n{}", style::faint(note)))
}

/// The offers of one GPU model. A field that was not asked for is unset.
#[derive(Serialize, PartialEq)]
struct Key {
    name: String,
    memory_gb: f64,
    backend: Option<Backend>,
    region: Option<String>,
    count: Option<u32>,
}

#[derive(Serialize)]
struct Group {
    #[serde(flatten)]
    key: Key,
    offers: usize,
    /// For one GPU for an hour.
    min_price: Option<f64>,
    max_price: Option<f64>,
}

fn groups(offers: &[Offer], fields: &[Grouping]) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for (offer, gpu) in offers.iter().filter_map(|offer| Some((offer, offer.machine.gpu.as_ref()?))) {
        let key = Key {
            name: gpu.model.clone(),
            memory_gb: gpu.memory_gb,
            backend: fields.contains(&Grouping::Backend).then_some(offer.backend),
            region: fields.contains(&Grouping::Region).then(|| offer.region.clone()),
            count: fields.contains(&Grouping::Count).then_some(gpu.count),
        };
        let price = offer.price.map(|price| price / f64::from(gpu.count));
        match groups.iter_mut().find(|group| group.key == key) {
            Some(group) => {
                group.offers += 1;
                group.min_price = group.min_price.into_iter().chain(price).reduce(f64::min);
                group.max_price = group.max_price.into_iter().chain(price).reduce(f64::max);
            }
            None => groups.push(Group { key, offers: 1, min_price: price, max_price: price }),
        }
    }
    groups
}

fn render_groups(groups: &[Group]) -> String {
    let row = |Group { key, offers, min_price, max_price }: &Group| {
        let count = key.count.map(|count| format!(":{count}")).unwrap_or_default();
        let range =
            if max_price == min_price { String::new() } else { format!(" to {}", dollars(*max_price)) };
        vec![
            format!("{}:{:.0}GB{count}", key.name, key.memory_gb),
            key.backend.map(|backend| backend.to_string()).unwrap_or_default(),
            key.region.clone().unwrap_or_default(),
            offers.to_string(),
            format!("{}{range}", dollars(*min_price)),
        ]
    };
    table::render(&["GPU", "BACKEND", "REGION", "OFFERS", "PRICE PER GPU"], groups.iter().map(row).collect())
}
