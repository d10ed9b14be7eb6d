//! The machines that each zone has.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{CapacityReservation, InstanceTypeInfo, LocationType};
use fabrun_protocol::cloud::{Machine, Market};
use fabrun_spec::{Arch, Backend};
use futures_util::future::join_all;

use super::errors::During;
use super::interfaces::{self, Card};
use super::{Aws, filter};
use crate::error::Tolerate;
use crate::listing::{self, Terms};
use crate::{Listing, OfferQuery, Result, catalogue};

const GPU_FAMILIES: [&str; 2] = ["g*", "p*"];
/// EC2 has about a thousand types. Others are found when `instance_types` names them.
const CPU_FAMILIES: [&str; 6] = ["c7i.*", "m7i.*", "r7i.*", "c7g.*", "m7g.*", "t3.*"];
const VALUES_FOR_EACH_FILTER: usize = 200;

pub struct RegionMachines {
    types: Vec<InstanceTypeInfo>,
    /// By machine.
    zones: BTreeMap<String, BTreeSet<String>>,
    all_zones: Vec<String>,
}

pub fn bundled(aws: &Aws, want: &OfferQuery) -> Listing {
    listing::from_catalogue(Backend::Aws, &aws.config.regions, want, |entry, _| {
        let cards: Vec<_> =
            (0..entry.cards).map(|index| Card { index, max_interfaces: 2, takes_efa: None }).collect();
        let efas = if want.shows_fabric() { entry.machine.rdma_interfaces } else { 0 };
        (interfaces::attach(entry.machine.clone(), &cards, efas), vec![Market::OnDemand, Market::Spot])
    })
}

pub async fn list(aws: &Aws, want: &OfferQuery) -> Result<Listing> {
    let mut listing =
        Listing { regions: aws.regions().await?.to_vec(), zones: Some(Vec::new()), ..Listing::default() };
    let regions = want.regions(&listing.regions, &aws.config.regions);
    let results =
        join_all(regions.iter().map(|region| list_region(aws, region, want)).collect::<Vec<_>>()).await;
    let mut failures = Vec::new();
    for (region, result) in regions.iter().zip(results) {
        match result {
            Ok(own) => {
                listing.offers.extend(own.offers);
                listing.zones.get_or_insert_default().extend(own.zones.unwrap_or_default());
            }
            Err(error) => failures.push((region, error)),
        }
    }
    // An organisation may deny some regions, and that is no reason to give up the others.
    listing
        .warnings
        .extend(failures.iter().map(|(region, error)| format!("{region} was left out: {}", error.message)));
    match failures.into_iter().next() {
        Some((_, error)) if listing.offers.is_empty() => Err(error),
        _ => Ok(listing),
    }
}

async fn list_region(aws: &Aws, region: &str, want: &OfferQuery) -> Result<Listing> {
    let (ec2, selection) = (aws.ec2(region).await, &want.selection);
    let reserved = match &selection.reservation {
        Some(id) => match reservation(&ec2, id).await? {
            None => return Ok(Listing::default()),
            found => found,
        },
        None => None,
    };
    let patterns: Vec<String> = match (&reserved, &selection.instance_types) {
        (Some(reserved), _) => reserved.instance_type.iter().cloned().collect(),
        (None, Some(names)) => names.iter().map(|name| name.to_lowercase()).collect(),
        (None, None) => {
            let families = GPU_FAMILIES.iter().chain(CPU_FAMILIES.iter().filter(|_| !selection.needs_gpus()));
            let more =
                aws.config.experimental_instance_types.iter().flatten().map(|prefix| format!("{prefix}*"));
            families.map(|pattern| (*pattern).to_owned()).chain(more).collect()
        }
    };
    let known = aws.machines.get(&format!("{region} {patterns:?}"), describe(&ec2, &patterns)).await?;
    let mut listing = Listing { zones: Some(known.all_zones.clone()), ..Listing::default() };
    for info in &known.types {
        let Some(machine) = machine(info, want.shows_fabric()) else { continue };
        let classes = [("on-demand", Market::OnDemand), ("spot", Market::Spot)];
        let is_sold = |class: &str| info.supported_usage_classes().iter().any(|own| own.as_str() == class);
        let (markets, zones): (Vec<_>, Vec<_>) = match &reserved {
            Some(reserved) => (vec![market_of(reserved)], reserved.availability_zone.iter().collect()),
            None => (
                classes.into_iter().filter_map(|(class, market)| is_sold(class).then_some(market)).collect(),
                known.zones.get(&machine.instance_type).into_iter().flatten().collect(),
            ),
        };
        let terms = Terms { markets: &markets, reservation: selection.reservation.as_deref() };
        for zone in zones {
            listing.offers.extend(listing::offers(Backend::Aws, region, Some(zone), &machine, &terms));
        }
    }
    Ok(listing)
}

async fn describe(ec2: &Client, patterns: &[String]) -> Result<RegionMachines> {
    let types =
        ec2.describe_instance_types().filters(filter("instance-type", patterns)).into_paginator().items();
    let (types, all_zones) =
        tokio::join!(types.send().try_collect(), ec2.describe_availability_zones().send());
    let types = types.during("ec2:DescribeInstanceTypes")?;
    let names: Vec<_> = types.iter().filter_map(|info| Some(info.instance_type()?.as_str())).collect();
    let mut zones = BTreeMap::<_, BTreeSet<_>>::new();
    for names in names.chunks(VALUES_FOR_EACH_FILTER) {
        let request = ec2.describe_instance_type_offerings().location_type(LocationType::AvailabilityZone);
        let pages =
            request.filters(filter("instance-type", names.iter().copied())).into_paginator().items().send();
        for offering in pages.try_collect().await.during("ec2:DescribeInstanceTypeOfferings")? {
            if let (Some(machine), Some(zone)) = (offering.instance_type, offering.location) {
                zones.entry(machine.as_str().to_owned()).or_default().insert(zone);
            }
        }
    }
    let all_zones = all_zones.during("ec2:DescribeAvailabilityZones")?.availability_zones.unwrap_or_default();
    let all_zones = all_zones.into_iter().filter_map(|zone| zone.zone_name).collect();
    Ok(RegionMachines { types, zones, all_zones })
}

/// `None` for a machine that fabrun cannot train on: one with part of a GPU, or with another vendor's.
fn machine(info: &InstanceTypeInfo, with_efa: bool) -> Option<Machine> {
    let count = |number: Option<i32>| number.and_then(|number| u32::try_from(number).ok());
    let gpu = match info.gpu_info().and_then(|info| info.gpus().first()) {
        Some(gpu) => {
            let gpus = count(gpu.count).filter(|gpus| *gpus > 0 && gpu.manufacturer() == Some("NVIDIA"))?;
            let model = gpu.name()?.replace("Server", "").replace(' ', "");
            Some(catalogue::machine_gpus(&model, gpus, f64::from(gpu.memory_info()?.size_in_mib?) / 1024.0))
        }
        None => None,
    };
    let is_arm = info.processor_info()?.supported_architectures().iter().any(|arch| arch.as_str() == "arm64");
    let storage = info
        .instance_storage_info()
        .filter(|storage| storage.nvme_support().is_some_and(|nvme| nvme.as_str() != "unsupported"));
    let machine = Machine {
        instance_type: info.instance_type()?.as_str().to_owned(),
        arch: if is_arm { Arch::Arm } else { Arch::X86 },
        cpus: count(info.v_cpu_info()?.default_v_cpus)?,
        memory_gb: info.memory_info()?.size_in_mib? as f64 / 1024.0,
        gpu,
        scratch_gb: storage.and_then(|storage| storage.total_size_in_gb).unwrap_or(0) as u32,
        fabric: None,
        rdma_interfaces: 0,
        interfaces: Vec::new(),
    };
    let network = info.network_info()?;
    let mut cards: Vec<_> = network
        .network_cards()
        .iter()
        .map(|card| Card {
            index: count(card.network_card_index).unwrap_or(0),
            max_interfaces: count(card.maximum_network_interfaces).unwrap_or(1),
            takes_efa: card
                .interface_types
                .as_ref()
                .map(|kinds| kinds.iter().any(|kind| kind.as_str() == "efa-only")),
        })
        .collect();
    cards.sort_by_key(|card| card.index);
    let efas = network.efa_info().filter(|_| with_efa).and_then(|efa| count(efa.maximum_efa_interfaces));
    Some(interfaces::attach(machine, &cards, efas.unwrap_or(0)))
}

/// The reservation, if this region has it and it has not ended.
pub async fn reservation(ec2: &Client, id: &str) -> Result<Option<CapacityReservation>> {
    let answer = ec2.describe_capacity_reservations().capacity_reservation_ids(id).send().await;
    let absent = ["InvalidCapacityReservationId.NotFound", "InvalidCapacityReservationId.Malformed"];
    let answer = answer.during("ec2:DescribeCapacityReservations").tolerate(&absent)?;
    let has_ended = |state: &str| matches!(state, "expired" | "cancelled" | "failed" | "payment-failed");
    let mut found = answer.and_then(|answer| answer.capacity_reservations).into_iter().flatten();
    Ok(found.find(|reserved| reserved.state().is_some_and(|state| !has_ended(state.as_str()))))
}

fn market_of(reserved: &CapacityReservation) -> Market {
    let is_block = reserved.reservation_type().is_some_and(|kind| kind.as_str() == "capacity-block");
    if is_block { Market::CapacityBlock } else { Market::Reserved }
}
