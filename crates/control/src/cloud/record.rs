//! The record of one cloud fleet, and the changes that it goes through. Nothing here calls a cloud.
//! All of it is stored, so a new field needs a serde default.

use fabrun_protocol::cloud::{FLEX_START_MAX_SECONDS, Offer};
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::purchase::{Order, Owner, Reached};
use fabrun_protocol::{FleetId, HostId, Millis};
use fabrun_spec::{Fleet, FleetNodes, Limit, Selection, SpotPolicy};
use serde::{Deserialize, Serialize};

use super::{Purchase, RegionUsage, Stage};

/// As in dstack, for the nodes that a fleet's file asks for and for those that a run adds.
const FLEET_IDLE_SECONDS: u64 = 3 * 24 * 3600;
const RUN_IDLE_SECONDS: u64 = 300;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CloudFleet {
    pub owner: Owner,
    /// Who created it.
    pub user: String,
    pub origin: Option<String>,
    pub spec: Fleet,
    pub created_at: Millis,
    /// Of the SSH key that its nodes accept.
    pub key_seed: String,
    /// The nodes that have joined.
    #[serde(rename = "lots")]
    pub batches: Vec<InstanceBatch>,
    pub purchase: Option<Purchase>,
    /// Every region in which it has or may have anything.
    #[serde(rename = "footprints")]
    pub regions: Vec<RegionUsage>,
    /// In US dollars, on instances that are gone; `None` once one had no known price.
    pub spent: Option<f64>,
    /// Why it failed, or why its last purchase did.
    pub error: Option<String>,
    /// After a failure that buying again would only repeat, it buys nothing until it is applied again.
    pub is_halted: bool,
    pub ending: Option<FleetEnding>,
    /// How many more batches it buys by itself in the place of ones that fail their check.
    pub replacements_left: u32,
    /// Set while it may have instances that a restored record lacks. Those are not taken for leftovers.
    #[serde(default)]
    pub is_restored: bool,
}

const REPLACEMENTS: u32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FleetEnding {
    Deleted,
    Failed,
    Expired,
}

/// The instances of one order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InstanceBatch {
    pub order: Order,
    pub launched_at: Millis,
    /// The `idle_duration` of the run that they were bought for.
    pub run_idle_limit: Option<Limit>,
    pub nodes: Vec<Instance>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub host: HostId,
    pub number: u32,
    pub instance: String,
    pub reached: Option<Reached>,
    /// As of when it joined.
    pub inventory: Option<std::sync::Arc<Inventory>>,
    pub idle_since: Option<Millis>,
}

impl InstanceBatch {
    pub fn offer(&self) -> &Offer {
        &self.order.request.offer
    }
}

/// GCP ends flex-start instances after a week, and their fleet must not then buy another week.
pub fn lifetime_of(spec: &Fleet) -> Option<u64> {
    let renews =
        spec.spot_policy == Some(SpotPolicy::FlexStart) && spec.nodes.is_some_and(|nodes| nodes.min > 0);
    Limit::seconds(spec.ttl, None).into_iter().chain(renews.then_some(FLEX_START_MAX_SECONDS)).min()
}

pub fn deadline_of(spec: &Fleet, created_at: Millis) -> Option<Millis> {
    lifetime_of(spec).map(|seconds| created_at + seconds as Millis * 1000)
}

/// A run's `idle_duration`, with its default filled in.
pub fn run_idle_limit(written: Option<Limit>) -> Limit {
    written
        .filter(|limit| *limit != Limit::Default)
        .unwrap_or(Limit::After(fabrun_spec::Duration(RUN_IDLE_SECONDS)))
}

impl CloudFleet {
    pub fn new(owner: Owner, user: String, spec: Fleet, key_seed: String, now: Millis) -> Self {
        Self {
            owner,
            user,
            origin: None,
            spec,
            created_at: now,
            key_seed,
            batches: Vec::new(),
            purchase: None,
            regions: Vec::new(),
            spent: Some(0.0),
            error: None,
            is_halted: false,
            ending: None,
            replacements_left: REPLACEMENTS,
            is_restored: false,
        }
    }

    pub fn id(&self) -> FleetId {
        self.owner.fleet_id
    }

    pub fn name(&self) -> &str {
        &self.owner.fleet
    }

    pub fn counts(&self) -> FleetNodes {
        self.spec.nodes.unwrap_or(FleetNodes { min: 0, target: None, max: None })
    }

    pub fn deadline(&self) -> Option<Millis> {
        deadline_of(&self.spec, self.created_at)
    }

    /// Those that have joined, by number.
    pub fn nodes(&self) -> Vec<(&InstanceBatch, &Instance)> {
        let mut nodes: Vec<_> =
            self.batches.iter().flat_map(|batch| batch.nodes.iter().map(move |node| (batch, node))).collect();
        nodes.sort_by_key(|(_, node)| node.number);
        nodes
    }

    pub fn size(&self) -> u32 {
        self.batches.iter().map(|batch| batch.nodes.len() as u32).sum()
    }

    /// The batch that has been launched, and has yet to join.
    pub fn incoming(&self) -> Option<&InstanceBatch> {
        self.purchase.as_ref()?.batch()
    }

    /// Its batches, and the one that is on its way.
    pub fn all_batches(&self) -> impl Iterator<Item = &InstanceBatch> {
        self.batches.iter().chain(self.incoming())
    }

    /// How many nodes it must buy by itself to be at its minimum again.
    pub fn shortfall(&self) -> u32 {
        let may_buy = self.ending.is_none() && !self.is_halted && self.purchase.is_none();
        if may_buy { self.counts().min.saturating_sub(self.size()) } else { 0 }
    }

    /// What it may buy. A cluster's fabric does not leave the zone of its first nodes.
    pub fn selection(&self) -> Selection {
        let own = self.spec.selection();
        match self.batches.first().map(InstanceBatch::offer).filter(|_| self.spec.is_cluster()) {
            Some(offer) => Selection {
                backends: Some(vec![offer.backend]),
                availability_zones: Some(vec![offer.place().to_owned()]),
                ..own
            },
            None => own,
        }
    }

    /// The seconds for which a node above the minimum may be idle, given the limit of the run that added it.
    pub fn idle_limit(&self, runs: Option<Limit>) -> Option<u64> {
        let written = self.spec.idle_duration.map(|idle| idle.0);
        let fleets = Limit::seconds(written, runs.is_none().then_some(FLEET_IDLE_SECONDS));
        fleets.into_iter().chain(Limit::seconds(runs, None)).min()
    }

    /// Each node with its idle limit. The first `min` of them have none.
    pub fn idle_limits(&self) -> Vec<(&Instance, Option<u64>)> {
        let is_spare = |position| position >= self.counts().min;
        let nodes = (0..).zip(self.nodes());
        nodes
            .map(|(position, (batch, node))| {
                (node, self.idle_limit(batch.run_idle_limit).filter(|_| is_spare(position)))
            })
            .collect()
    }

    /// Gives back the nodes for which `leaves` holds.
    pub fn release(&mut self, leaves: impl Fn(&Instance) -> bool) {
        for mut batch in std::mem::take(&mut self.batches) {
            let leaving: Vec<_> = batch.nodes.extract_if(.., |node| leaves(node)).collect();
            self.mark_leaving(&batch, leaving);
            self.batches.extend((!batch.nodes.is_empty()).then_some(batch));
        }
    }

    pub fn end(&mut self, ending: FleetEnding) {
        self.abandon_order();
        self.release(|_| true);
        (self.purchase, self.ending, self.is_restored) = (None, Some(ending), false);
    }

    /// Notes how its new nodes did in their check. Those that failed are given back.
    pub fn checked(&mut self, fault: Option<String>) {
        self.is_halted |= fault.is_some() && self.replacements_left == 0;
        self.replacements_left =
            if fault.is_some() && !self.is_halted { self.replacements_left - 1 } else { REPLACEMENTS };
        self.error = fault.or(self.error.take());
    }

    /// For a record from a backup. The fleet may have grown since, or have been deleted.
    pub fn restored(&mut self) {
        if self.ending.is_none() {
            // An order that may have been sent has a token, so repeating it buys nothing twice.
            self.purchase.take_if(|purchase| purchase.stage == Stage::Choosing);
            (self.is_restored, self.is_halted) = (true, true);
            self.error = Some(
                "its record is from a backup, so it replaces no node until its file is applied again".into(),
            );
        }
    }

    /// Whether it is still in `fabrun fleet`. One that ended by itself stays there to say why.
    pub fn is_shown(&self) -> bool {
        self.ending != Some(FleetEnding::Deleted) || self.has_garbage()
    }

    /// Whether its record has no use any more.
    pub fn is_over(&self) -> bool {
        self.ending == Some(FleetEnding::Deleted) && self.regions.is_empty()
    }
}
