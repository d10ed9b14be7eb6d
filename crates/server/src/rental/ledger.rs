//! What a fleet has in each region, what of that must go, and what it all costs.

use fabrun_clouds::{DesiredResources, Scope};
use fabrun_protocol::Millis;
use fabrun_protocol::cloud::Offer;
use serde::{Deserialize, Serialize};

use super::{CloudFleet, InstanceBatch, Node, Stage};

/// For how long a cloud's listings may leave out what was just made.
const LISTING_LAG: Millis = 5 * 60_000;
/// For how long a region is still looked at once it is empty, for what a lost call makes late.
const WATCH: Millis = 10 * 60_000;
const HOUR: f64 = 3_600_000.0;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RegionUsage {
    pub scope: Scope,
    /// Whether something there may have to be removed.
    pub is_untidy: bool,
    /// Whether that may be the instances of a failed order.
    pub is_rolling_back: bool,
    pub leaving: Vec<Leaving>,
    pub tidied_at: Millis,
}

/// An instance that has been given back, and counts as billed until the cloud shows it gone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Leaving {
    pub number: u32,
    pub instance: String,
    pub offer: Offer,
    pub launched_at: Millis,
}

impl CloudFleet {
    pub fn footprint(&mut self, scope: &Scope) -> &mut RegionUsage {
        let index =
            self.footprints.iter().position(|footprint| footprint.scope == *scope).unwrap_or_else(|| {
                let (scope, leaving) = (scope.clone(), Vec::new());
                self.footprints.push(RegionUsage {
                    scope,
                    is_untidy: false,
                    is_rolling_back: false,
                    leaving,
                    tidied_at: 0,
                });
                self.footprints.len() - 1
            });
        &mut self.footprints[index]
    }

    pub(super) fn send_off(&mut self, lot: &InstanceBatch, nodes: Vec<Node>) {
        let leaving = |node: Node| Leaving {
            number: node.number,
            instance: node.instance,
            offer: lot.offer().clone(),
            launched_at: lot.launched_at,
        };
        self.footprint(&lot.order.scope()).leaving.extend(nodes.into_iter().map(leaving));
    }

    pub fn leaving(&self) -> impl Iterator<Item = &Leaving> {
        self.footprints.iter().flat_map(|footprint| &footprint.leaving)
    }

    pub fn has_footprint(&self, scope: &Scope) -> bool {
        self.footprints.iter().any(|footprint| footprint.scope == *scope)
    }

    pub fn is_untidy(&self) -> bool {
        self.footprints.iter().any(|footprint| footprint.is_untidy)
    }

    /// Whether instances may be on their way out. Nothing is bought meanwhile, so that there are never
    /// two clusters, and the new one gets the old one's quota.
    pub fn is_vacating(&self) -> bool {
        self.footprints.iter().any(|footprint| footprint.is_rolling_back || !footprint.leaving.is_empty())
    }

    /// What must stay in a region. All else there that has the fleet's tags is removed.
    pub fn keep(&self, scope: &Scope) -> DesiredResources {
        let purchase = self.purchase.as_ref();
        let orders =
            self.lots.iter().map(|lot| &lot.order).chain(purchase.and_then(|purchase| purchase.order()));
        let orders: Vec<_> = orders.filter(|order| order.scope() == *scope).collect();
        let lots = || self.all_lots().filter(|lot| lot.order.scope() == *scope);
        let nodes = || lots().flat_map(|lot| &lot.nodes);
        let leaving = self.footprints.iter().filter(|own| own.scope == *scope).flat_map(|own| &own.leaving);
        let staying = lots().flat_map(|lot| lot.nodes.iter().map(|node| (&node.instance, lot.launched_at)));
        let launches = staying.chain(leaving.map(|node| (&node.instance, node.launched_at)));
        let recent = launches.filter(|(_, launched_at)| fabrun_protocol::now() < launched_at + LISTING_LAG);
        DesiredResources {
            instances: nodes().map(|node| node.instance.clone()).collect(),
            addresses: nodes().filter_map(|node| Some(node.reached.as_ref()?.address)).collect(),
            parts: orders.iter().flat_map(|order| order.site.parts.clone()).collect(),
            goes_on: !orders.is_empty() || purchase.is_some_and(|purchase| purchase.stage == Stage::Choosing),
            is_ungrouped: !self.spec.is_cluster(),
            expected: recent.map(|(instance, _)| instance.clone()).collect(),
            only_ends: self.is_restored.then(|| self.leaving().map(|node| node.instance.clone()).collect()),
        }
    }

    /// Marks each region in which the fleet needs less than it did. Every change passes through
    /// here, so none can forget to clean up.
    pub fn note_what_is_unneeded(&mut self, before: &Self) {
        for index in 0..self.footprints.len() {
            let scope = &self.footprints[index].scope;
            let (old, new) = (before.keep(scope), self.keep(scope));
            self.footprints[index].is_untidy |= !new.instances.is_superset(&old.instances)
                || !new.parts.is_superset(&old.parts)
                || (old.goes_on && !new.goes_on);
        }
    }

    /// The cloud has shown that nothing billed is left over in the region.
    pub fn vacated(&mut self, scope: &Scope) {
        let footprint = self.footprint(scope);
        footprint.is_rolling_back = false;
        for node in std::mem::take(&mut footprint.leaving) {
            self.spent =
                self.spent.zip(self.cost(&node.offer, node.launched_at)).map(|(spent, cost)| spent + cost);
        }
    }

    /// The cloud has shown that nothing at all is left over there.
    pub fn tidied(&mut self, scope: &Scope) {
        let (is_in_use, now) = (self.keep(scope).goes_on, fabrun_protocol::now());
        let footprint = self.footprint(scope);
        if std::mem::take(&mut footprint.is_untidy) {
            footprint.tidied_at = now;
        } else if !is_in_use && now > footprint.tidied_at + WATCH {
            self.footprints.retain(|footprint| footprint.scope != *scope);
        }
    }

    /// A node ends itself at the deadline, whenever the server comes to see it.
    fn cost(&self, offer: &Offer, launched_at: Millis) -> Option<f64> {
        let until = fabrun_protocol::now().min(self.deadline().unwrap_or(Millis::MAX));
        Some(offer.price? * (until - launched_at).max(0) as f64 / HOUR)
    }

    fn billed(&self) -> impl Iterator<Item = (&Offer, Millis)> {
        let own = self.all_lots().flat_map(|lot| lot.nodes.iter().map(|_| (lot.offer(), lot.launched_at)));
        own.chain(self.leaving().map(|node| (&node.offer, node.launched_at)))
    }

    pub fn hourly_price(&self) -> Option<f64> {
        self.billed().try_fold(0.0, |sum, (offer, _)| Some(sum + offer.price?))
    }

    pub fn spent_so_far(&self) -> Option<f64> {
        self.billed()
            .try_fold(self.spent?, |sum, (offer, launched_at)| Some(sum + self.cost(offer, launched_at)?))
    }
}
