//! Spot notices and lost instances. Each host has a stand-in for the metadata service on its own loopback.

use serde_json::{Value, json};
use xtask::{Json, processes, wait_until};

use super::super::cloud_fleets::{Account, B200S, H100S};
use super::{timeline, wait_for_attempt, waiting_gang};
use crate::lab::Lab;

crate::e2e::tests![
    a_spot_notice_saves_the_gang_and_its_node_is_replaced,
    an_instance_that_stays_away_is_replaced,
    a_second_loss_while_a_replacement_boots_is_made_good,
    the_end_of_a_capacity_block_is_a_preemption,
];

fn instances(account: &Account) -> Vec<String> {
    account.nodes().iter().map(|node| node["instance_id"].text().to_owned()).collect()
}

fn a_spot_notice_saves_the_gang_and_its_node_is_replaced(lab: &Lab) {
    for (backend, fleet) in [("aws", H100S), ("gcp", B200S)] {
        let account = Account::new(lab, backend, "");
        let user = &account.user;
        user.fleet(&format!("{fleet}nodes: 2\nspot_policy: spot\nruntime: process"), &[]).exits(0);
        let before = instances(&account);
        let on = |instance: &String, script: &str| account.machines.hosts()[instance].shell(script);
        let serve = format!(
            "ip address add 169.254.169.254/32 dev lo; python3 {}/fixtures/metadata.py >/dev/null 2>&1 &",
            lab.folder.display()
        );
        for instance in &before {
            on(instance, &serve);
        }
        let task = format!("spot_policy: spot\nretry: {{on_events: [interruption]}}{}", waiting_gang(2));
        user.submit("spot", &task);
        wait_for_attempt(user, "spot", 1);
        wait_until("the first question", || on(&before[1], "ls /tmp").contains("asked"));
        assert_eq!(user.describe("spot")["status"], "running");

        // The gang passes the notice on by itself.
        processes::kill_and_wait(user.server_pid());
        on(&before[1], "touch /tmp/notice");
        wait_until("the jobs to end", || {
            account.machines.hosts().values().all(|host| host.processes("agent supervise").is_empty())
        });
        let run = user.wait_for_status("spot", "done");
        user.run(&["logs", "spot"]).prints("saved 0 in 1").prints("saved 1 in 1");
        let first = &run["history"][0];
        assert_eq!((&first["cause"], &first["node"]), (&"preempted".into(), &first["nodes"][1]));
        let after = instances(&account);
        assert!(after.len() == 2 && after.contains(&before[0]) && !after.contains(&before[1]));
        let nodes = account.nodes();
        assert_eq!(nodes[0]["offer"], nodes[1]["offer"]);
        assert!(user.run(&["report", "spot", "--json"]).json()["cost"].as_f64() > Some(0.0));
        account.delete();
    }
}

fn an_instance_that_stays_away_is_replaced(lab: &Lab) {
    let account = Account::new(lab, "aws", "");
    let user = &account.user;
    user.add_config("node_timeout: 5s");
    user.fleet(&format!("{H100S}nodes: 0..2\nruntime: process"), &[]).exits(0);
    user.submit("cut", &waiting_gang(2));
    wait_for_attempt(user, "cut", 1);
    let is_second = |node: &Value| node["hostname"] == user.describe("cut")["jobs"][1]["node"];
    let lost = account.nodes().into_iter().find(is_second).unwrap();
    account.machines.hosts()[lost["instance_id"].text()].set_link(false);
    let run = user.wait_for_status("cut", "done");
    assert!(timeline(&run)[0].ends_with(&format!("node-lost on {}", lost["hostname"].text())), "{run:#}");
    assert!(!instances(&account).iter().any(|instance| lost["instance_id"] == **instance));
    assert_eq!((account.clouds.count("instance"), account.clouds.count("placement")), (2, 1));
    account.delete();
}

fn a_second_loss_while_a_replacement_boots_is_made_good(lab: &Lab) {
    let account = Account::new(lab, "aws", "");
    let (Account { user, clouds, .. }, gate) = (&account, lab.folder.join("slow-boot"));
    let setup = format!("setup: ['while [ -e {} ]; do sleep 0.1; done']", gate.display());
    user.fleet(&format!("{H100S}nodes: 0..2\nruntime: process\n{setup}"), &[]).exits(0);
    user.submit("unlucky", &waiting_gang(2));
    wait_for_attempt(user, "unlucky", 1);
    std::fs::write(&gate, "").unwrap();
    for lost in &instances(&account) {
        clouds.end_instance(lost);
        wait_until("the loss to be seen", || !instances(&account).contains(lost));
        wait_until("a replacement", || {
            let mut calls = clouds.calls("ec2:RunInstances");
            calls.dedup_by_key(|call| call.input.clone());
            calls.len() == 2
        });
    }
    std::fs::remove_file(gate).unwrap();
    assert_eq!(user.wait_for_status("unlucky", "done")["attempts"], 2);
    account.delete();
}

fn the_end_of_a_capacity_block_is_a_preemption(lab: &Lab) {
    let account = Account::new(lab, "aws", "");
    let Account { user, clouds, .. } = &account;
    clouds.world().aws.set("capacityReservationSet").push(json!({
        "_region": "us-west-2", "capacityReservationId": "cr-block", "instanceType": "p5.48xlarge", "state": "active",
        "availabilityZone": "us-west-2b", "availableInstanceCount": 2, "reservationType": "capacity-block",
        "endDate": "2099-01-01T00:00:00Z",
    }));
    user.fleet(&format!("{H100S}nodes: 2\nruntime: process\nreservation: cr-block"), &[]).exits(0);
    user.submit("late", &waiting_gang(9).replace("max_restarts: 5", ""));
    wait_for_attempt(user, "late", 1);
    // AWS will begin to end the instances in five minutes. A new server asks about the block at once.
    let end = jiff::Timestamp::now() + jiff::SignedDuration::from_mins(35);
    clouds.world().aws.set("capacityReservationSet")[0]["endDate"] = json!(end.to_string());
    user.run(&["server", "stop"]).exits(0);
    user.run(&["attach", "late"])
        .exits(125)
        .prints("saved 0 in 1")
        .prints("saved 1 in 1")
        .says("Capacity Block");
    assert_eq!(user.describe("late")["cause"], "preempted");
    account.delete();
}
