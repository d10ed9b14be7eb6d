//! Prices from the Cloud Billing Catalog, which sells a machine as cores, memory, GPUs and disks.

use fabrun_protocol::cloud::{Market, Offer};

use super::api::Api;
use super::model::Sku;
use crate::prices::LIST_PRICES_LAST;
use crate::{PriceList, PriceQuery, Result, catalogue};

const COMPUTE_ENGINE: &str = "6F81-5844-456A";
const LOCAL_SSD: &str = "ssd backed local storage";
const HOURS_IN_A_MONTH: f64 = 730.0;
/// Words that differ between otherwise equal SKUs.
const FILLER: [&str; 13] = [
    "spot",
    "preemptible",
    "dws",
    "defined",
    "duration",
    "attached",
    "to",
    "vms",
    "instance",
    "nvidia",
    "tesla",
    "amd",
    "arm",
];

pub fn query(offer: &Offer) -> Option<PriceQuery> {
    let machine = &offer.machine;
    let family = match machine.instance_type.split('-').collect::<Vec<_>>()[..] {
        ["a3", "ultragpu", ..] => "a3ultra",
        ["a3", "megagpu", ..] => "a3plus",
        [family, ..] => family,
        [] => return None,
    };
    let mut parts = Vec::new();
    if let Some(gpu) = &machine.gpu {
        let is_this = |known: &&catalogue::GpuFacts| {
            known.model == gpu.model
                && known.memory_gb == gpu.memory_gb
                && known.sku.contains("mega") == (family == "a3plus")
        };
        parts.push((catalogue::GPUS.iter().find(is_this)?.sku.clone(), f64::from(gpu.count)));
    }
    // A slice of an A4 comes with its share of everything else.
    if family != "a4" {
        parts.push((format!("{family} core"), f64::from(machine.cpus)));
        parts.push((format!("{family} ram"), machine.memory_gb));
    }
    let item = |market: Market, part: &str| format!("{} {market} {part}", offer.region);
    let market = if offer.market == Market::Reserved { Market::OnDemand } else { offer.market };
    let mut items: Vec<_> =
        parts.into_iter().map(|(part, quantity)| (item(market, &part), quantity)).collect();
    if family != "a4" && machine.scratch_gb > 0 {
        let market = if market == Market::Spot { market } else { Market::OnDemand };
        items.push((item(market, LOCAL_SSD), f64::from(machine.scratch_gb) / HOURS_IN_A_MONTH));
    }
    Some(PriceQuery { list: "gcp".into(), lasts: LIST_PRICES_LAST, items })
}

pub async fn fetch(api: &Api) -> Result<PriceList> {
    Ok(api.skus(COMPUTE_ENGINE).await?.filter_map(|sku| entries(&sku)).flatten().collect())
}

fn entries(sku: &Sku) -> Option<Vec<(String, f64)>> {
    if !matches!(sku.category.usage_type.as_str(), "OnDemand" | "Preemptible") {
        return None;
    }
    let item = shorten(&sku.description)?;
    let money = &sku.pricing_info.first()?.pricing_expression.tiered_rates.last()?.unit_price;
    let price = money.units.parse().unwrap_or(0.0) + f64::from(money.nanos) / 1e9;
    (price > 0.0)
        .then(|| sku.service_regions.iter().map(|region| (format!("{region} {item}"), price)).collect())
}

/// The market and the part. Only the description tells the market: some spot SKUs are filed as on-demand.
fn shorten(description: &str) -> Option<String> {
    let text = description.to_lowercase().replace("plus gpu", "mega gpu");
    let market = match () {
        () if text.contains("preemptible") => Market::Spot,
        () if text.contains("dws defined duration") => Market::FlexStart,
        () => Market::OnDemand,
    };
    let words = text.split(' ').take_while(|word| !matches!(*word, "running" | "in"));
    let part = words.filter(|word| !FILLER.contains(word)).collect::<Vec<_>>().join(" ");
    let is_part =
        part == LOCAL_SSD || [" core", " ram", " gpu", " slice)"].iter().any(|end| part.ends_with(end));
    is_part.then(|| format!("{market} {part}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn descriptions_of_one_part_come_to_one_item() {
        for (description, item) in [
            (
                "Spot Preemptible A4 Nvidia B200 (1 gpu slice) running in Americas",
                Some("spot a4 b200 (1 gpu slice)"),
            ),
            (
                "Nvidia H100 80GB Plus GPU attached to Spot Preemptible VMs running in Tokyo",
                Some("spot h100 80gb mega gpu"),
            ),
            ("DWS Defined Duration A2 Core running in Americas", Some("flex-start a2 core")),
            ("SSD backed Local Storage in Los Angeles", Some("on-demand ssd backed local storage")),
            ("Reserved Nvidia L4 GPU in Americas", Some("on-demand reserved l4 gpu")),
            ("Network Internet Data Transfer Out", None),
        ] {
            assert_eq!(shorten(description).as_deref(), item);
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_place_never_changes_the_item(place in "\\PC{0,30}") {
            prop_assume!(!place.to_lowercase().contains("preemptible"));
            prop_assert_eq!(shorten(&format!("G2 Instance Ram running in {place}")).unwrap(), "on-demand g2 ram");
        }
    }
}
