//! What a cloud has, before prices and ranking.

use fabrun_protocol::cloud::{Machine, Market, Offer};
use fabrun_spec::{Backend, Problem, Selection, closest, is_allowed};

use crate::catalogue::{self, Entry};

#[derive(Debug, Clone, Default)]
pub struct OfferQuery {
    pub selection: Selection,
    pub cluster: bool,
    /// Shows each machine with its fabric attached, even outside a cluster.
    pub is_browsing: bool,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub offers: Vec<Offer>,
    /// Offers that the cloud has and that cannot be used, each with the reason.
    pub refused: Vec<(Offer, Problem)>,
    /// Every region that the cloud has for this account.
    pub regions: Vec<String>,
    /// Every zone of the regions that were looked at; `None` where that is not known.
    pub zones: Option<Vec<String>>,
    pub warnings: Vec<String>,
}

/// `us-east-1a` is in `us-east-1`, and `us-west1-b` in `us-west1`.
pub(crate) fn is_in_region(zone: &str, region: &str) -> bool {
    let rest = zone.to_lowercase().strip_prefix(region).map(str::to_owned);
    rest.is_some_and(|rest| rest.starts_with(|first: char| !first.is_ascii_digit()))
}

impl OfferQuery {
    /// Whether machines get a fabric that they can also be rented without.
    pub(crate) fn shows_fabric(&self) -> bool {
        self.cluster || self.is_browsing
    }

    /// Those of `known` that the backend's own `regions` and the selection allow, in the backend's order.
    pub(crate) fn regions(&self, known: &[String], configured: &Option<Vec<String>>) -> Vec<String> {
        let zones = &self.selection.availability_zones;
        let mut regions: Vec<_> = known
            .iter()
            .filter(|region| {
                is_allowed(configured, region)
                    && is_allowed(&self.selection.regions, region)
                    && zones.as_ref().is_none_or(|zones| zones.iter().any(|zone| is_in_region(zone, region)))
            })
            .cloned()
            .collect();
        regions.sort_by_key(|region| {
            (
                configured.iter().flatten().position(|own| own == region),
                !region.starts_with("us-"),
                region.clone(),
            )
        });
        regions
    }
}

/// A mistyped region in `config.yml` would otherwise only narrow the search.
pub(crate) fn check_configured(
    backend: Backend,
    configured: &Option<Vec<String>>,
    known: &[String],
) -> crate::Result<()> {
    let Some(name) = configured.iter().flatten().find(|name| !known.contains(name)) else { return Ok(()) };
    let meant = closest(name, known.iter().map(String::as_str));
    let fix = meant.map_or("correct it, or turn it on for the account".into(), |meant| {
        format!("did you mean `{meant}`?")
    });
    Err(Problem::new(
        format!("there is no region `{name}`, which the `{backend}` backend in config.yml lists"),
        fix,
    )
    .into())
}

/// The ways in which a machine can be paid for.
pub(crate) struct Terms<'a> {
    pub markets: &'a [Market],
    pub reservation: Option<&'a str>,
}

pub(crate) fn offers(
    backend: Backend,
    region: &str,
    zone: Option<&str>,
    machine: &Machine,
    terms: &Terms<'_>,
) -> Vec<Offer> {
    let offer = |market: &Market| Offer {
        backend,
        region: region.to_owned(),
        zone: zone.map(str::to_owned),
        machine: machine.clone(),
        market: *market,
        has_on_demand: terms.markets.contains(&Market::OnDemand),
        reservation: terms.reservation.map(str::to_owned),
        price: None,
        price_date: None,
    };
    terms.markets.iter().map(offer).collect()
}

/// The catalogue's machines wherever the user says, and otherwise in the regions that it names.
/// `describe` gives a machine's interfaces and markets for a zone.
pub(crate) fn from_catalogue(
    backend: Backend,
    configured: &Option<Vec<String>>,
    want: &OfferQuery,
    describe: impl Fn(&Entry, Option<&str>) -> (Machine, Vec<Market>),
) -> Listing {
    let selection = &want.selection;
    let mut listing = Listing { regions: catalogue::regions(backend), ..Listing::default() };
    let names_places =
        configured.is_some() || selection.regions.is_some() || selection.availability_zones.is_some();
    for region in want.regions(&listing.regions, configured) {
        let zones: Vec<_> = match &selection.availability_zones {
            Some(zones) => zones
                .iter()
                .filter(|zone| is_in_region(zone, &region))
                .map(|zone| Some(zone.as_str()))
                .collect(),
            None => vec![None],
        };
        for entry in catalogue::machines(backend)
            .filter(|entry| names_places || entry.regions.contains(&region.as_str()))
        {
            for zone in &zones {
                let (machine, markets) = describe(entry, *zone);
                let reservation = selection.reservation.as_deref();
                let markets = if reservation.is_some() { vec![Market::Reserved] } else { markets };
                listing.offers.extend(offers(
                    backend,
                    &region,
                    *zone,
                    &machine,
                    &Terms { markets: &markets, reservation },
                ));
            }
        }
    }
    listing
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_is_not_in_a_region_that_only_starts_like_its_own() {
        assert!(is_in_region("europe-west1-b", "europe-west1") && is_in_region("US-East-1a", "us-east-1"));
        assert!(!is_in_region("europe-west10-b", "europe-west1") && !is_in_region("us-east-1", "us-east-1"));
    }
}
