use serde_json::{Value, from_value, json};

use fabrun_protocol::Millis;
use fabrun_protocol::purchase::{Order, Owner};
use uuid::Uuid;

use super::*;

const HOUR: Millis = 3_600_000;

fn record(spec: Value) -> CloudFleet {
    let owner = Owner { server: Uuid::nil(), fleet_id: FleetId::default(), fleet: "gpus".into() };
    let mut record = CloudFleet::new(owner, "ada".into(), from_value(spec).unwrap(), String::new(), 0);
    record.buy(record.counts().at_first(), Purpose::Creation, Uuid::nil(), 0);
    record
}

/// With its first purchase made, of nodes at $10 an hour.
fn with_nodes(spec: Value) -> CloudFleet {
    let mut record = record(spec);
    let offer = json!({
        "backend": "aws", "region": "r", "instance_type": "p5", "arch": "x86", "cpus": 1, "memory_gb": 1, "scratch_gb": 0,
        "rdma_interfaces": 0, "interfaces": [], "market": "on-demand", "has_on_demand": true, "price": 10,
    });
    let count = record.counts().at_first();
    let request = json!({"owner": record.owner, "offer": offer, "count": count, "cluster": true, "disk_gb": 1, "tags": {}});
    let order = Order {
        token: Uuid::nil(),
        request: from_value(request).unwrap(),
        site: Default::default(),
        boot_script: String::new(),
    };
    record.ordered(order, Vec::new());
    record.launched(
        (0..count).map(|index| (HostId(Uuid::from_u128(index.into())), format!("i-{index}"))).collect(),
        0,
    );
    let batch = record.all_batches().next().unwrap().clone();
    record.joined(batch);
    record
}

#[test]
fn a_flex_start_fleet_ends_with_its_instances() {
    let days = |spec| lifetime_of(&record(spec).spec).map(|seconds| seconds / 86_400);
    assert_eq!(days(json!({"nodes": 2, "spot_policy": "flex-start"})), Some(7));
    assert_eq!(days(json!({"nodes": 2, "spot_policy": "flex-start", "ttl": "2d"})), Some(2));
    assert_eq!(days(json!({"nodes": "0..2", "spot_policy": "flex-start"})), None);
}

#[test]
fn a_purchase_that_nobody_expects_any_more_is_overdue() {
    let after = |hours: Millis| {
        let record = record(json!({"nodes": 2, "retry": {"duration": "2h"}}));
        (record.waits_for_capacity(hours * HOUR), record.is_purchase_overdue(hours * HOUR))
    };
    assert_eq!([after(1), after(2), after(4)], [(true, false), (false, false), (false, true)]);
}

#[test]
fn a_failed_enlargement_undoes_only_the_count() {
    let mut record = with_nodes(json!({"nodes": 2, "ttl": "1h"}));
    let previous =
        std::mem::replace(&mut record.spec, from_value(json!({"nodes": 4, "ttl": "1d"})).unwrap()).nodes;
    record.buy(2, Purpose::Enlargement { previous }, Uuid::nil(), 0);
    record.give_up(Some("no capacity".into()));
    assert_eq!((record.counts().min, lifetime_of(&record.spec), record.is_halted), (2, Some(86_400), false));
}

#[test]
fn an_instance_is_billed_until_it_is_seen_gone_and_its_region_is_watched_after_that() {
    let mut record = with_nodes(json!({"nodes": 2}));
    let (before, scope) = (record.clone(), record.regions[0].scope.clone());
    record.end(FleetEnding::Deleted);
    record.mark_garbage(&before, HOUR);
    assert!(record.is_shown() && record.hourly_price() == Some(20.0));
    record.vacated(&scope, HOUR);
    assert_eq!((record.hourly_price(), record.spent_so_far(HOUR).map(f64::round)), (Some(0.0), Some(20.0)));
    record.found_clean(&scope, HOUR);
    record.found_clean(&scope, HOUR);
    assert!(!record.is_shown() && !record.is_over());
    record.found_clean(&scope, 2 * HOUR);
    assert!(record.is_over());
}

#[test]
fn a_replacement_is_the_same_machine_with_the_same_idle_limit() {
    let mut record = with_nodes(json!({"nodes": {"min": 0, "target": 2, "max": 4}}));
    let limit = Some(run_idle_limit(None));
    record.batches[0].run_idle_limit = limit;
    record.replace(&[0, 1], Uuid::nil(), 0);
    assert_eq!(record.wanted().instance_types, Some(vec!["p5".into()]));
    assert_eq!(record.purchase.unwrap().run_idle_limit(), limit);
}
