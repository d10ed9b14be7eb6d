use serde_json::{Value, from_value, json};

use super::*;

const HOUR: Millis = 3_600_000;

fn rental(spec: Value) -> CloudFleet {
    CloudFleet::new(Uuid::nil(), "gpus".into(), None, from_value(spec).unwrap())
}

/// With its first purchase made, of nodes at $10 an hour, an hour ago.
fn with_nodes(spec: Value) -> CloudFleet {
    let mut rental = rental(spec);
    let offer = json!({
        "backend": "aws", "region": "r", "instance_type": "p5", "arch": "x86", "cpus": 1, "memory_gb": 1, "scratch_gb": 0,
        "rdma_interfaces": 0, "interfaces": [], "market": "on-demand", "has_on_demand": true, "price": 10,
    });
    let count = rental.counts().at_first();
    let request = json!({"owner": rental.owner, "offer": offer, "count": count, "cluster": true, "disk_gb": 1, "tags": {}});
    let order = Order {
        token: Uuid::nil(),
        request: from_value(request).unwrap(),
        site: Default::default(),
        boot_script: String::new(),
    };
    rental.ordered(order, Vec::new());
    rental.launched((0..count).map(|index| format!("i-{index}")).collect());
    let lot = rental.all_lots().next().unwrap().clone();
    rental.joined(InstanceBatch { launched_at: lot.launched_at - HOUR, ..lot });
    rental
}

#[test]
fn a_flex_start_fleet_ends_with_its_instances() {
    let days = |spec| lifetime_of(&rental(spec).spec).map(|seconds| seconds / 86_400);
    assert_eq!(days(json!({"nodes": 2, "spot_policy": "flex-start"})), Some(7));
    assert_eq!(days(json!({"nodes": 2, "spot_policy": "flex-start", "ttl": "2d"})), Some(2));
    assert_eq!(days(json!({"nodes": "0..2", "spot_policy": "flex-start"})), None);
}

#[test]
fn a_purchase_that_nobody_expects_any_more_is_overdue() {
    let after = |hours: Millis| {
        let mut rental = rental(json!({"nodes": 2, "retry": {"duration": "2h"}}));
        rental.purchase.as_mut().unwrap().began_at -= hours * HOUR;
        (rental.waits_for_capacity(), rental.is_purchase_overdue())
    };
    assert_eq!([after(1), after(2), after(4)], [(true, false), (false, false), (false, true)]);
}

#[test]
fn a_failed_enlargement_undoes_only_the_count() {
    let mut rental = with_nodes(json!({"nodes": 2, "ttl": "1h"}));
    let previous =
        std::mem::replace(&mut rental.spec, from_value(json!({"nodes": 4, "ttl": "1d"})).unwrap()).nodes;
    rental.buy(2, Purpose::Enlargement { previous });
    rental.give_up(Some("no capacity".into()));
    assert_eq!((rental.counts().min, lifetime_of(&rental.spec), rental.is_halted), (2, Some(86_400), false));
}

#[test]
fn an_instance_is_billed_until_it_is_seen_gone_and_its_region_is_watched_after_that() {
    let mut rental = with_nodes(json!({"nodes": 2}));
    let (before, scope) = (rental.clone(), rental.footprints[0].scope.clone());
    rental.end(Ending::Deleted);
    rental.note_what_is_unneeded(&before);
    assert!(rental.is_shown() && rental.hourly_price() == Some(20.0));
    rental.vacated(&scope);
    assert_eq!((rental.hourly_price(), rental.spent_so_far().map(f64::round)), (Some(0.0), Some(20.0)));
    rental.tidied(&scope);
    rental.tidied(&scope);
    assert!(!rental.is_shown() && !rental.is_over());
    rental.footprints[0].tidied_at -= HOUR;
    rental.tidied(&scope);
    assert!(rental.is_over());
}

#[test]
fn a_replacement_is_the_same_machine_with_the_same_idle_limit() {
    let mut rental = with_nodes(json!({"nodes": {"min": 0, "target": 2, "max": 4}}));
    let limit = Some(run_idle_limit(None));
    rental.lots[0].run_idle_limit = limit;
    rental.replace(&[0, 1]);
    assert_eq!(rental.wanted().instance_types, Some(vec!["p5".into()]));
    assert_eq!(rental.purchase.unwrap().run_idle_limit(), limit);
}
