//! On-demand prices from the Price List API, and spot prices from EC2. Each list covers one region.

use fabrun_protocol::cloud::{Market, Offer};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Aws;
use super::model::{GetProductsResponse, SpotPrice};
use crate::prices::{LIST_PRICES_LAST, SPOT_PRICES_LAST};
use crate::{PriceList, PriceQuery, Result, http};

const SPOT: &str = "aws-spot-";
const ON_DEMAND_GPU: &str = "aws-gpu-";
const ON_DEMAND: &str = "aws-all-";
/// The API has endpoints in only three regions, and each serves the prices of all.
const PRICING_REGION: &str = "us-east-1";

pub fn query(offer: &Offer) -> Option<PriceQuery> {
    let machine = &offer.machine.instance_type;
    let (list, lasts, item) = match offer.market {
        Market::Spot => (SPOT, SPOT_PRICES_LAST, format!("{machine} {}", offer.zone.as_ref()?)),
        Market::OnDemand | Market::Reserved => {
            let list = if offer.machine.gpu.is_some() { ON_DEMAND_GPU } else { ON_DEMAND };
            (list, LIST_PRICES_LAST, machine.clone())
        }
        Market::CapacityBlock | Market::FlexStart => return None,
    };
    Some(PriceQuery { list: format!("{list}{}", offer.region), lasts, items: vec![(item, 1.0)] })
}

pub async fn fetch(aws: &Aws, list: &str) -> Result<PriceList> {
    match (list.strip_prefix(SPOT), list.strip_prefix(ON_DEMAND_GPU)) {
        (Some(region), _) => spot(aws, region).await,
        (_, Some(region)) => on_demand(aws, region, Some(("instanceFamily", "GPU instance"))).await,
        _ => on_demand(aws, list.trim_start_matches(ON_DEMAND), None).await,
    }
}

async fn spot(aws: &Aws, region: &str) -> Result<PriceList> {
    let input =
        json!({"ProductDescription": ["Linux/UNIX"], "StartTime": format!("{:.0}", Timestamp::now())});
    let mut history = aws.ec2(region).describe::<SpotPrice>(input).await?;
    history.sort_by_key(|entry| entry.timestamp);
    let latest = history.into_iter().filter_map(|entry| {
        Some((format!("{} {}", entry.instance_type, entry.availability_zone?), entry.spot_price?))
    });
    Ok(latest.collect())
}

async fn on_demand(aws: &Aws, region: &str, only: Option<(&str, &str)>) -> Result<PriceList> {
    let terms = [
        ("regionCode", region),
        ("operatingSystem", "Linux"),
        ("tenancy", "Shared"),
        ("preInstalledSw", "NA"),
        ("capacitystatus", "Used"),
        ("marketoption", "OnDemand"),
    ];
    let filter = |(field, value)| json!({"Type": "TERM_MATCH", "Field": field, "Value": value});
    let filters: Value = terms.into_iter().chain(only).map(filter).collect();
    let (mut input, mut prices) = (json!({"ServiceCode": "AmazonEC2", "Filters": filters}), PriceList::new());
    loop {
        let body = aws.client.send("pricing", PRICING_REGION, "GetProducts", &input).await?;
        let page: GetProductsResponse = serde_json::from_str(&body)
            .map_err(|error| http::unanswered("AWS", "pricing:GetProducts", error))?;
        prices.extend(page.price_list.iter().filter_map(|product| hourly_price(product)));
        match page.next_token.filter(|token| !token.is_empty() && input["NextToken"] != *token) {
            Some(token) => input["NextToken"] = token.into(),
            None => return Ok(prices),
        }
    }
}

/// A machine that is sold only by reservation is listed at $0, which is no price.
fn hourly_price(product: &str) -> Option<(String, f64)> {
    let product: Value = serde_json::from_str(product).ok()?;
    let terms = product["terms"]["OnDemand"].as_object()?.values();
    let mut dimensions =
        terms.filter_map(|term| term["priceDimensions"].as_object()).flat_map(|all| all.values());
    let price = dimensions.find(|dimension| dimension["unit"] == "Hrs")?["pricePerUnit"]["USD"].as_str()?;
    let price = price.parse().ok().filter(|price| *price > 0.0)?;
    Some((product["product"]["attributes"]["instanceType"].as_str()?.to_owned(), price))
}
