//! Creating, changing and deleting SSH fleets.

use serde_json::Value;
use xtask::user::User;
use xtask::{Json, processes, wait_until};

use crate::lab::{Lab, fleet_of};

super::tests![
    hosts_report_what_they_have,
    applying_again_changes_nothing_and_a_change_is_shown_first,
    a_nameless_fleet_is_remembered_by_its_file,
    a_busy_fleet_needs_force,
    once_there_is_a_fleet_only_b_local_runs_here,
    hosts_that_cannot_run_a_task_say_why,
    hosts_that_differ_by_port_have_their_own_names,
];

fn fleets(user: &User) -> Vec<Value> {
    user.json(&["fleet", "--json"])["fleets"].items().to_vec()
}

fn hosts_report_what_they_have(lab: &Lab) {
    let user = lab.user_with(lab.plain_hosts());
    user.run(&["fleet"]).exits(0).prints("H100:80GB:8").prints("idle");
    let inventory = &fleets(&user)[0]["nodes"][1]["inventory"];
    assert_eq!((&inventory["hostname"], &inventory["user"]), (&"node2".into(), &"trainer".into()));
    assert_eq!(inventory["cpus"].to_string(), lab.plain_hosts()[1].shell("nproc").trim());
    let memory_kb = lab.plain_hosts()[1].shell("awk '/MemTotal/ {print $2}' /proc/meminfo");
    assert_eq!(inventory["memory_bytes"], memory_kb.trim().parse::<u64>().unwrap() * 1024);

    let task = user.task(
        "nodes: 2\ncommands: ['echo $(id -un) $DSTACK_NODES_IPS $DSTACK_GPUS_NUM', cat $DSTACK_MPI_HOSTFILE]",
    );
    task.exits(0).prints("[1] trainer 10.77.0.11 10.77.0.12 16\n").prints("[0] 10.77.0.12 slots=8\n");
}

fn hosts_that_differ_by_port_have_their_own_names(lab: &Lab) {
    lab.plain_hosts();
    let user = lab.user();
    // Nothing listens on the second.
    user.fleet(&fleet_of("{hostname: node1, port: 22}, {hostname: node1, port: 23}, node2"), &[]).exits(1);
    let fleet = &fleets(&user)[0];
    let names = [0, 1, 2].map(|index| fleet["nodes"][index]["hostname"].clone());
    assert_eq!(names, ["node1:22", "node1:23", "node2"]);
    user.task("instances: [{hostname: node1}]\ncommands: [hostname]").exits(0).prints("node1");
}

fn applying_again_changes_nothing_and_a_change_is_shown_first(lab: &Lab) {
    let user = lab.user_with(&lab.plain_hosts()[..1]);
    let connections = processes::children(user.server_pid());
    user.run(&["apply", "-f", "fleet.yml"]).exits(0).says("nothing changes");
    assert_eq!(processes::children(user.server_pid()), connections);

    user.write("fleet.yml", format!("type: fleet\nenv: [SITE=hunter2]\n{}", fleet_of("node1, node2")));
    let declined = user.run_with_input(&["apply", "-f", "fleet.yml"], "n\n").exits(1);
    assert!(!declined.says("+ ssh_config.hosts: node2").says("+ env.SITE").stderr.contains("hunter2"));
    assert_eq!(fleets(&user)[0]["nodes"].items().len(), 1);

    user.run_with_input(&["apply", "-f", "fleet.yml"], "y\n").exits(0).prints("node2");
    assert!(processes::children(user.server_pid()).contains(&connections[0]));
    user.task("nodes: 2\ncommands: [echo $SITE]").exits(0).prints("[1] hunter2");
    user.task("env: [SITE=own]\ncommands: [echo $SITE]").exits(0).prints("own");

    user.run(&["fleet", "delete", "lab", "-i", "0", "-y"]).exits(0);
    user.run(&["server", "stop"]).exits(0);
    user.task("commands: [hostname]").exits(0).prints("node2");
}

fn a_nameless_fleet_is_remembered_by_its_file(lab: &Lab) {
    lab.plain_hosts();
    let user = lab.user();
    let nameless = |hosts| fleet_of(hosts).replace("name: lab\n", "");
    user.fleet(&nameless("node1"), &[]).exits(0);
    user.fleet(&nameless("node1, node2"), &[]).exits(0).says("+ ssh_config.hosts: node2");
    assert_eq!(fleets(&user).len(), 1);

    user.write("copy.yml", user.read("fleet.yml"));
    user.run(&["apply", "-y", "-f", "copy.yml"]).exits(2).says("node1 is already in the fleet fleet-");
    user.run(&["delete", "-y", "-f", "fleet.yml"]).exits(0);
    assert!(fleets(&user).is_empty());
    wait_until("the connections to close", || processes::children(user.server_pid()).is_empty());
}

fn a_busy_fleet_needs_force(lab: &Lab) {
    let hosts = lab.plain_hosts();
    let user = lab.user_with(hosts);
    user.submit_until("busy", "nodes: 2\ncommands: [echo started, sleep 4001]", "started");

    user.run(&["apply", "-y", "-f", "fleet.yml"]).exits(0);
    user.fleet(&fleet_of("node1"), &[]).exits(2).says("busy with busy").says("--force");
    user.run(&["fleet", "delete", "lab", "-y"]).exits(2).says("--force");
    let with_env = format!("env: [A=1]\n{}", fleet_of("node1, node2"));
    user.fleet(&with_env, &[]).exits(2);
    user.fleet(&with_env, &["--force"]).exits(0);
    assert_eq!(user.describe("busy")["status"], "running");

    user.run(&["fleet", "delete", "lab", "-y", "--force"]).exits(0);
    assert_eq!(user.describe("busy")["jobs"][1]["status"], "aborted");
    assert!(hosts.iter().all(|host| host.processes("sleep 4001").is_empty()));
    user.run(&["logs", "busy"]).exits(0).prints("started");
}

fn once_there_is_a_fleet_only_b_local_runs_here(lab: &Lab) {
    let user = lab.user_with(lab.plain_hosts());
    user.task("commands: [hostname]").exits(0).prints("node1");
    user.task("instances: [lab-1]\ncommands: [hostname]").exits(0).prints("node2");
    user.task_with("commands: [hostname]", &["-b", "local"]).exits(0).says("on this machine").prints("head");
}

fn hosts_that_cannot_run_a_task_say_why(lab: &Lab) {
    let user = lab.user_with(lab.plain_hosts());
    user.task("nodes: 3\ncommands: [date]").exits(2).says("needs 3 hosts, and fleet lab has 2");
    user.task("resources: {gpu: A100}\ncommands: [date]").exits(2).says("node1 has H100:80GB:8");
    user.task("image: debian\ncommands: [date]").exits(2).says("node1 has no Docker");
    user.task("fleets: [lob]\ncommands: [date]").exits(2).says("did you mean `lab`?");
    assert_eq!(user.run(&["ps", "-a", "--json"]).json()["runs"], serde_json::json!([]));

    user.fleet(&fleet_of("{hostname: node1, internal_ip: 10.77.0.99}"), &[])
        .exits(1)
        .says("does not have its `internal_ip`");
    user.fleet(&format!("runtime: docker\n{}", fleet_of("node1")), &[])
        .exits(1)
        .says("node1: it has no Docker");
}
