//! Gangs on a fleet: queueing, failing together, and reaching each other.

use crate::lab::{Lab, fleet_of};

super::tests![
    gangs_wait_whole_and_in_order_of_priority,
    one_machine_under_two_names_is_given_to_one_run,
    a_failure_ends_the_gang_and_is_named,
    peers_are_reached_only_with_the_runs_own_key,
];

fn gangs_wait_whole_and_in_order_of_priority(lab: &Lab) {
    let user = lab.user_with(lab.plain_hosts());
    user.submit("holder", "commands: [sleep infinity]");
    user.submit("low", "nodes: 2\ncommands: [date +%s%N]");
    user.submit("high", "nodes: 2\npriority: 50\ncommands: [date +%s%N]");
    let high = user.describe("high");
    assert_eq!((&high["status"], &high["jobs"][0]["node"]), (&"submitted".into(), &().into()));
    user.run(&["ps"])
        .prints("needs 2 hosts of fleet lab, which has 1 free; in use by holder")
        .prints("high (ahead in the queue)");

    user.run(&["server", "stop"]).exits(0);
    user.run(&["stop", "-y", "holder"]).exits(0);
    let started =
        |name| user.run(&["attach", name, "--job", "0"]).exits(0).stdout.trim().parse::<u128>().unwrap();
    assert!(started("high") < started("low"));
}

fn one_machine_under_two_names_is_given_to_one_run(lab: &Lab) {
    // Both names also share the agent's folder, and copy the binary there at once.
    lab.plain_hosts()[0].shell("rm -rf /home/trainer/.fabrun/agent/bin");
    let user = lab.user();
    user.fleet(&fleet_of("node1, 10.77.0.11"), &[]).exits(0);
    user.task("nodes: 2\ncommands: [hostname]").exits(0).says("are one machine");
    user.submit("first", "commands: [sleep infinity]");
    user.submit("second", "commands: [hostname]");
    assert_eq!(
        user.describe("second")["reason"],
        "needs 1 host of fleet lab, which has 0 free; in use by first"
    );
}

fn a_failure_ends_the_gang_and_is_named(lab: &Lab) {
    let hosts = lab.plain_hosts();
    let user = lab.user_with(hosts);
    let task = "
        nodes: 2
        launch: gpu
        commands:
          - |
            (setsid sleep 4002 &)
            echo working
            if [ $RANK = 11 ]; then echo 'ValueError: bad batch' >&2; exit 7; fi
            sleep 4002
    ";
    let failed = user
        .task(task)
        .exits(7)
        .says("node 1 (node2) failed first: its process with RANK=11 exited with code 7");
    failed.says("Its last output:\n  working\n  ValueError: bad batch\nCause     user-error");
    assert!(hosts.iter().all(|host| host.processes("sleep 4002").is_empty()));
}

fn peers_are_reached_only_with_the_runs_own_key(lab: &Lab) {
    let user = lab.user_with(lab.plain_hosts());
    user.submit("pair", "nodes: 2\nresources: {gpu: 2}\ncommands: [echo started, sleep infinity]");
    user.wait_for_status("pair", "running");
    let on_master = |script: &str| user.run(&["ssh", "pair", script]);
    on_master("ssh node2 'echo $(hostname) $DSTACK_NODE_RANK $CUDA_VISIBLE_DEVICES; exit 9'")
        .exits(9)
        .prints("node2 1 0,1\n");
    on_master("head -c 20000000 /dev/urandom >data && rsync data 10.77.0.12:copy && ssh -n node2 cat copy | cmp - data").exits(0);

    // OpenSSH with a key that the host's own sshd accepts.
    let listening = lab.plain_hosts()[1].shell("ss -Hltn src 10.77.0.12");
    let port = listening.split_whitespace().nth(3).unwrap().rsplit(':').next().unwrap();
    let login =
        ["-p", port, "-i", "key", "-oStrictHostKeyChecking=no", "-oBatchMode=yes", "trainer@node2", "true"];
    user.run_program("ssh", &login).exits(255).says("Permission denied");

    // OpenSSH through `fabrun ssh --stdio`, as an editor would connect.
    let proxy = format!("-oProxyCommand={}/fabrun ssh pair --job 1 --stdio", lab.folder.display());
    user.run_program("ssh", &[&proxy, "-oStrictHostKeyChecking=no", "pair", "hostname"])
        .exits(0)
        .prints("node2");
}
