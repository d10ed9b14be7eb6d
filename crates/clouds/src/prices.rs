//! Price lists, kept on disk with their dates.

use std::collections::BTreeMap;
use std::path::Path;

use fabrun_host::private;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{Cloud, Result};

pub(crate) const LIST_PRICES_LAST: SignedDuration = SignedDuration::from_hours(24);
pub(crate) const SPOT_PRICES_LAST: SignedDuration = SignedDuration::from_hours(1);

/// US dollars an hour, by item.
pub type PriceList = BTreeMap<String, f64>;

pub struct PriceQuery {
    /// The list's name, which is also its file name.
    pub list: String,
    pub lasts: SignedDuration,
    /// Each item, and how many of it one node has.
    pub items: Vec<(String, f64)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Dated {
    pub date: Timestamp,
    prices: PriceList,
}

impl Dated {
    /// `None` if any item has no price, since a partial sum would be too low.
    pub fn total(&self, query: &PriceQuery) -> Option<f64> {
        let parts = query.items.iter().map(|(item, quantity)| Some(self.prices.get(item)? * quantity));
        parts.sum::<Option<f64>>().map(|total| (total * 1e4).round() / 1e4)
    }

    /// A file that cannot be read is fetched again.
    pub fn stored(folder: &Path, query: &PriceQuery) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(folder.join(&query.list).with_extension("json")).ok()?).ok()
    }

    pub fn is_fresh(&self, query: &PriceQuery) -> bool {
        Timestamp::now().duration_since(self.date) < query.lasts
    }

    pub async fn fetch(cloud: &dyn Cloud, folder: &Path, query: &PriceQuery) -> Result<Self> {
        let prices = cloud.price_list(&query.list).await?;
        let list =
            Self { date: Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default(), prices };
        let store = || {
            private::create_folder(folder)?;
            private::write(&folder.join(&query.list).with_extension("json"), &serde_json::to_vec(&list)?)
        };
        if let Err(error) = store() {
            tracing::warn!("the price list {} cannot be kept: {error}", query.list);
        }
        Ok(list)
    }
}
