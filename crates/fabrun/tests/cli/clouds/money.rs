use nix::sys::signal::Signal;
use xtask::clouds::{Clouds, Fault, configure};
use xtask::{Json, processes, wait_until};

use super::{B200S, H100S, assert_nothing_left, buy, delete, on, on_each, wait_for_boot, wait_for_call};

const FIRST_ZONES: [&str; 4] = ["us-east-1a", "us-east-1b", "us-central1-a", "us-central1-b"];
const OTHER_ZONES: [&str; 4] = ["us-west-2a", "us-west-2b", "us-west2-b", "us-west2-c"];

fn launch_call(fleet: &str) -> &'static str {
    if fleet.contains("H100") { "ec2:RunInstances" } else { "compute.instances.create" }
}

/// A request that is repeated because a new group is not known yet is the same request.
fn zones_asked(clouds: &Clouds, fleet: &str) -> Vec<String> {
    let mut calls = clouds.calls(launch_call(fleet));
    calls.dedup_by_key(|call| call.input.clone());
    let zone = |call: &xtask::clouds::Call| {
        call.input["Placement.AvailabilityZone"].as_str().or(call.place.split('/').nth(1)).unwrap().to_owned()
    };
    calls.iter().map(zone).collect()
}

fn fill(clouds: &Clouds, zones: &[&str]) {
    clouds.world().shared.full_zones = zones.iter().map(|zone| (*zone).to_owned()).collect();
}

#[test]
fn sixty_four_nodes_take_one_request_for_each_zone_tried() {
    on_each(|clouds, user, fleet| {
        fill(clouds, &FIRST_ZONES);
        clouds.world().shared.address_quota = 64;
        clouds.world().shared.page_size = 50;
        let view = buy(user, &fleet.replace("nodes: 2", "nodes: 64"));
        let zones = zones_asked(clouds, fleet);
        assert!(
            zones == ["us-east-1a", "us-east-1b", "us-west-2a"]
                || zones == ["us-central1-a", "us-central1-b", "us-west2-b"],
            "{zones:?}"
        );
        assert_eq!(view["nodes"].items().len(), 64);
        assert_eq!((clouds.count("instance"), clouds.count("placement")), (64, 1));
        assert!(clouds.calls("compute.subnetworks.list").len() <= 1);
        delete(clouds, user);
    });
}

#[test]
fn no_capacity_anywhere_rolls_back_unless_retry_waits() {
    on_each(|clouds, user, fleet| {
        fill(clouds, &[FIRST_ZONES, OTHER_ZONES].concat());
        user.fleet(fleet, &[]).exits(1).says("error: no capacity").says("set `retry`");
        assert_nothing_left(clouds);
        assert_eq!(user.run(&["fleet", "get", "gpus", "--json"]).json()["status"], "failed");
        user.task("commands: [date]").exits(2).says("fleet gpus has failed (no capacity");

        let zone = if fleet == H100S { "us-east-1a" } else { "us-west2-b" };
        user.fleet(fleet, &["-d", "--retry", "--zone", zone]).exits(0);
        user.wait_for_fleet("a pause", |fleet| {
            fleet["activity"].to_string().contains("waiting to try again: no capacity")
        });
        fill(clouds, &[]);
        wait_for_boot(user);
        delete(clouds, user);
    });
}

#[test]
fn a_quota_skips_its_region_and_is_named() {
    on_each(|clouds, user, fleet| {
        clouds.world().shared.regions_over_quota =
            ["us-east-1", "us-west-2", "us-central1", "us-west2"].map(String::from).into();
        let quota = if fleet == H100S {
            "ask for 384 more vCPUs of the quota L-417A185B"
        } else {
            "GPUS_PER_GPU_FAMILY"
        };
        user.fleet(fleet, &["--retry"]).exits(1).says("a quota is used up").says(quota);
        assert_eq!(zones_asked(clouds, fleet).len(), 2);
        assert_nothing_left(clouds);
    });
}

#[test]
fn a_denial_stops_at_once_and_throttling_is_waited_out() {
    on_each(|clouds, user, fleet| {
        let launch = launch_call(fleet);
        clouds.fail(launch, Fault::Denied, usize::MAX);
        user.fleet(fleet, &[]).exits(1).says(&format!("permission for {launch} was denied"));
        assert_eq!(clouds.calls(launch).len(), 1);
        assert_nothing_left(clouds);

        clouds.world().calls.clear();
        clouds.fail(launch, Fault::Throttled, usize::MAX);
        user.fleet(fleet, &["-d"]).exits(0);
        user.wait_for_fleet("throttling", |fleet| {
            fleet["activity"].to_string().contains(&format!("is throttling {launch}"))
        });
        clouds.fail(launch, Fault::AnswerLost, 4);
        wait_for_boot(user);
        assert_eq!((zones_asked(clouds, fleet).len(), clouds.count("instance")), (1, 2));
        delete(clouds, user);
    });
}

#[test]
fn ctrl_c_rolls_back() {
    on_each(|clouds, user, fleet| {
        user.write("fleet.yml", format!("type: fleet\n{fleet}"));
        let mut apply = user.start(&["apply", "-y", "-f", "fleet.yml"]);
        apply.wait_for_text("Booting");
        processes::signal(apply.child.id(), Signal::SIGINT);
        apply.finish().exits(130).says("nothing is left");
        assert_nothing_left(clouds);
    });
}

#[test]
fn nodes_that_never_answer_are_given_back() {
    let (clouds, user) = on("aws", "");
    configure(&user, "aws", "", "boot_timeout: 3s");
    user.fleet(H100S, &[]).exits(1).says("was not ready after 3s").says("raise `boot_timeout`");
    assert_nothing_left(&clouds);
}

#[test]
fn a_change_to_the_machines_gives_the_old_ones_back_first() {
    let (clouds, user) = on("aws", "");
    buy(&user, H100S);
    user.fleet(&format!("{H100S}regions: [nowhere]"), &["-d"]).exits(2);
    user.fleet(&format!("{H100S}env: [A=b]\nidle_duration: 1h"), &["-d"]).exits(0);
    assert_eq!((zones_asked(&clouds, H100S).len(), clouds.calls("ec2:TerminateInstances").len()), (1, 0));
    buy(&user, B200S);
    let calls = clouds.world().calls.clone();
    let last = |name: &str| calls.iter().rposition(|call| call.name == name);
    assert!(last("ec2:DeleteSecurityGroup").unwrap() < last("ec2:CreateSecurityGroup").unwrap());
    assert_eq!(clouds.made(), ["address", "address", "group", "instance", "instance", "placement"]);
    user.fleet("name: gpus\nssh_config: {hosts: [a]}", &[])
        .exits(2)
        .says("cannot change between SSH hosts and a cloud");
    delete(&clouds, &user);
}

#[test]
fn a_deletion_that_is_refused_says_so_and_goes_on() {
    let (clouds, user) = on("aws", "");
    buy(&user, H100S);
    clouds.fail("ec2:TerminateInstances", Fault::Denied, usize::MAX);
    user.run(&["fleet", "delete", "-y", "gpus"])
        .exits(1)
        .says("may still be billed")
        .says("allow ec2:TerminateInstances")
        .says("still billing: i-")
        .says("at $110.00 an hour");
    user.run(&["fleet"]).exits(0).prints("terminating").prints("$110.00/h");
    user.run(&["server", "stop"]).exits(0);
    clouds.fail("", Fault::Denied, 0);
    user.wait_for_fleet("the fleet to go", |fleet| fleet.is_null());
    assert_nothing_left(&clouds);
}

#[test]
fn a_run_that_is_stopped_takes_its_purchase_with_it() {
    let (clouds, user) = on("aws", "");
    user.fleet("name: pool\nnodes: 0..2\nplacement: cluster", &[])
        .exits(0)
        .says("nothing until a task adds nodes");
    let task = "nodes: 2\nresources: {gpu: 'H100:8'}\ncommands: [date]";
    user.task_with(task, &["-R"]).exits(2).says("needs 2 hosts, and fleet pool has 0");
    user.task(&task.replace("nodes: 2", "nodes: 3")).exits(2).says("raise the fleet's `nodes`");
    fill(&clouds, &[FIRST_ZONES, OTHER_ZONES].concat());
    user.task(task)
        .exits(125)
        .says("which rents 2 more")
        .says("2 nodes given back after 5m idle")
        .says("no capacity");

    clouds.world().calls.clear();
    let patient = format!("{task}\navailability_zones: [us-east-1a]\nretry: {{on_events: [no-capacity]}}");
    user.submit("train", &patient);
    wait_for_call(&clouds, "ec2:DeleteSecurityGroup", 1);
    fill(&clouds, &[]);
    wait_for_boot(&user);
    user.run(&["stop", "-y", "train"]).exits(0);
    wait_until("the rollback", || clouds.made().is_empty());
    assert_eq!(user.run(&["fleet", "get", "pool", "--json"]).json()["status"], "active");
}

#[test]
fn a_sweep_removes_only_what_this_server_made_and_a_lost_fleet_is_found_by_its_tags() {
    on_each(|clouds, user, fleet| {
        let backend = if fleet == H100S { "aws" } else { "gcp" };
        // A database from before the fleet, as from a backup.
        user.run(&["fleet"]).exits(0);
        user.run(&["server", "stop"]).exits(0);
        let backup = std::fs::read(user.path("home/server/state.db")).unwrap();
        buy(user, fleet);
        let whole = clouds.made();
        user.run(&["fleet", "sweep", "-y"]).exits(0).says("Found nothing");
        user.run(&["server", "stop"]).exits(0);
        user.write("home/server/state.db", backup);

        let other = clouds.admit(crate::user(), backend, "");
        other
            .run(&["fleet", "sweep", "-y"])
            .exits(0)
            .prints("another server")
            .prints("2 x instance")
            .says("--lost");
        let found = user.json(&["fleet", "sweep", "--dry-run", "--json"]);
        assert_eq!(found["strays"][0]["fleet"], "gpus");
        assert_eq!(found["strays"][0]["made_here"], true);
        assert_eq!(clouds.made(), whole);
        user.run(&["fleet", "sweep", "-y"]).exits(0);
        assert_nothing_left(clouds);

        buy(user, fleet);
        user.run(&["server", "stop"]).exits(0);
        other.run(&["fleet", "delete", "--lost", "-y", "other"]).exits(2).says("fleet sweep --dry-run");
        other.run(&["fleet", "delete", "--lost", "-y", "gpus"]).exits(0);
        assert_nothing_left(clouds);
    });
}

#[test]
fn only_a_fleet_that_cannot_be_deleted_can_be_forgotten() {
    let (clouds, user) = on("aws", "");
    buy(&user, H100S);
    user.run(&["fleet", "delete", "--forget", "-y", "gpus"])
        .exits(2)
        .says("run `fabrun fleet delete gpus` first");
    clouds.fail("ec2:TerminateInstances", Fault::Denied, usize::MAX);
    user.run(&["fleet", "delete", "-y", "gpus"]).exits(1).says("--forget gpus");
    user.run(&["fleet", "delete", "--forget", "-y", "gpus"]).exits(0).says("still billing");
    user.wait_for_fleet("the record to go", |fleet| fleet.is_null());
    clouds.fail("", Fault::Denied, 0);
    assert_eq!(clouds.count("instance"), 2);
    user.run(&["fleet", "sweep", "-y"]).exits(0);
    assert_nothing_left(&clouds);
}

#[test]
fn a_restored_fleet_spares_the_instances_that_it_has_gained_since() {
    let (clouds, user) = on("aws", "");
    user.fleet("name: pool\nnodes: 0..2\nplacement: cluster", &[]).exits(0);
    let task = "nodes: 2\nresources: {gpu: 'H100:8'}\ncommands: [date]";
    user.submit("first", task);
    wait_for_boot(&user);
    crate::restores::back_up(&user);
    user.run(&["stop", "-y", "first"]).exits(0);
    wait_until("the rollback", || clouds.made().is_empty());
    user.submit("second", task);
    wait_for_boot(&user);
    crate::restores::restore(&user);
    let launches = clouds.calls("ec2:RunInstances").len();
    user.wait_for_fleet("the warning", |fleet| {
        fleet["error"].to_string().contains("from a backup, which lacks i-")
    });
    assert_eq!((clouds.count("instance"), clouds.calls("ec2:RunInstances").len()), (2, launches));
    delete(&clouds, &user);
}

#[test]
fn nothing_is_rented_for_a_fleet_whose_secret_is_missing() {
    let (clouds, user) = on("aws", "");
    let env = "env: ['KEY=${{ secrets.key }}']";
    super::refused(&clouds, &user, &format!("{H100S}{env}")).says("fabrun secret set key");
    user.fleet(&format!("name: pool\nnodes: 0..2\n{env}"), &[]).exits(0);
    user.task("commands: [date]").exits(2).says("fabrun secret set key");
    assert_nothing_left(&clouds);
}
