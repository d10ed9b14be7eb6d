//! A job outlives everything above it, and its log keeps every line exactly once.

use std::time::Duration;

use xtask::user::{Running, User};
use xtask::{processes, wait_for, wait_until};

use crate::lab::{Host, Lab, fleet_of, shell_on_each};

super::tests![
    the_command_line_is_killed,
    the_server_is_killed,
    the_ssh_connections_are_killed,
    the_agents_are_killed,
    the_server_is_killed_under_docker,
    a_kill_at_any_moment_of_a_run_starts_each_job_once,
    a_run_ends_while_the_server_is_away,
    max_duration_holds_with_no_server,
    a_killed_supervisor_leaves_no_process,
    a_host_that_restarts_fails_the_run,
    a_failure_ends_the_gang_with_no_server,
    a_login_that_is_cut_midway_is_tried_again,
    an_aborted_job_on_a_lost_host_is_killed_when_the_host_is_back,
];

/// Each node counts without a pause until it finds /tmp/finish. Node 1 then exits with 42, once node 0 has ended.
const COUNTING: &str = "
name: count
nodes: 2
volumes: [/tmp:/tmp]
commands:
  - |
    n=0
    while [ ! -e /tmp/finish ]; do seq $((n + 1)) $((n + 100)); n=$((n + 100)); echo $n >/tmp/count; sleep 0.01; done
    echo total $n
    if [ $DSTACK_NODE_RANK = 1 ]; then while ssh -n $MASTER_ADDR true 2>/dev/null; do sleep 0.05; done; exit 42; fi
";

fn count_on(host: &Host) -> u64 {
    let text = std::fs::read_to_string(host.folder.join("tmp/count")).unwrap_or_default();
    text.trim().parse().unwrap_or(0)
}

fn wait_for_more_output(hosts: &[Host]) {
    for host in hosts {
        let before = wait_for("the job to count", || Some(count_on(host)).filter(|count| *count > 0));
        wait_until("the job to go on counting", || count_on(host) > before + 1000);
    }
}

#[track_caller]
fn assert_every_line_once(lines: Vec<&str>, host: &Host) {
    let total = count_on(host);
    let expected = (1..=total).map(|number| number.to_string()).chain([format!("total {total}")]);
    assert_eq!(lines.iter().zip(expected).position(|(line, expected)| *line != expected), None);
    assert_eq!(lines.len() as u64, total + 1);
}

fn start_counting(user: &User, hosts: &[Host], extra: &str) -> Running {
    shell_on_each(hosts, "rm -f /tmp/finish /tmp/count");
    user.start_task_until(&format!("{extra}{COUNTING}"), "[1] 100\n")
}

fn finish_counting(hosts: &[Host]) {
    shell_on_each(hosts, "touch /tmp/finish");
}

fn check_result(user: &User, hosts: &[Host], attached: Running) {
    let attached = attached.finish().exits(42).says("node 1 (");
    for (rank, host) in hosts.iter().enumerate() {
        let label = format!("[{rank}] ");
        let shown = attached.stdout.lines().filter_map(|line| line.strip_prefix(&label));
        assert_every_line_once(shown.collect(), host);
        let logs = user.run(&["logs", "count", "--job", &rank.to_string()]).exits(0);
        assert_every_line_once(logs.stdout.lines().collect(), host);
    }
    let jobs = &user.describe("count")["jobs"];
    assert_eq!((&jobs[0]["exit_code"], &jobs[1]["exit_code"]), (&0.into(), &42.into()));
}

/// Kills what `victims` finds, three times over, while a terminal stays attached.
fn survives(lab: &Lab, hosts: &[Host], extra: &str, victims: impl Fn(&User) -> Vec<u32>) {
    let user = lab.user_with(hosts);
    let attached = start_counting(&user, hosts, extra);
    for _ in 0..3 {
        wait_for_more_output(hosts);
        let shown = attached.stdout().len();
        wait_until("output to flow", || attached.stdout().len() > shown);
        wait_for("something to kill", || Some(victims(&user)).filter(|found| !found.is_empty()))
            .into_iter()
            .for_each(processes::kill_and_wait);
    }
    wait_for_more_output(hosts);
    finish_counting(hosts);
    check_result(&user, hosts, attached);
}

fn the_command_line_is_killed(lab: &Lab) {
    let hosts = lab.plain_hosts();
    let user = lab.user_with(hosts);
    let attached = start_counting(&user, hosts, "");
    processes::kill_and_wait(attached.child.id());
    wait_for_more_output(hosts);
    finish_counting(hosts);
    check_result(&user, hosts, user.start(&["attach", "count"]));
}

fn the_server_is_killed(lab: &Lab) {
    survives(lab, lab.plain_hosts(), "", |user| vec![user.server_pid()]);
}

fn the_ssh_connections_are_killed(lab: &Lab) {
    survives(lab, lab.plain_hosts(), "", |user| processes::find_below(user.server_pid(), "ssh -o"));
}

fn the_agents_are_killed(lab: &Lab) {
    let hosts = lab.plain_hosts();
    survives(lab, hosts, "", |_| hosts.iter().flat_map(|host| host.processes("agent serve")).collect());
}

fn the_server_is_killed_under_docker(lab: &Lab) {
    survives(lab, lab.docker_hosts(), "image: busybox", |user| vec![user.server_pid()]);
}

fn a_kill_at_any_moment_of_a_run_starts_each_job_once(lab: &Lab) {
    let hosts = lab.plain_hosts();
    let user = lab.user_with(hosts);
    user.write("input", vec![b'x'; 1_000_000]);
    let task = "
        nodes: 2
        startup_order: workers-first
        files: [input]
        commands: ['echo $DSTACK_RUN_NAME >>/tmp/starts', wc -c <input]
    ";
    let mut names = String::new();
    for (number, moment) in (0..60).map(|step| Duration::from_micros(700 * step)).enumerate() {
        let (name, server) = (format!("run-{number}"), user.server_pid());
        let victims = match number % 3 {
            0 => vec![server],
            1 => processes::find_below(server, "ssh -o"),
            _ => hosts.iter().flat_map(|host| host.processes("agent serve")).collect(),
        };
        let run = user.start_task(task, &["-n", &name]);
        // The delay varies, to sweep the kill across the run's short life.
        std::thread::sleep(moment);
        victims.into_iter().for_each(processes::kill_and_wait);
        assert_eq!(run.finish().exits(0).sorted_lines(), ["[0] 1000000", "[1] 1000000"], "{name}");
        names += &format!("{name}\n");
        wait_until("the hosts to be back", || user.run(&["fleet"]).stdout.matches("idle").count() == 2);
    }
    for host in hosts {
        assert_eq!(host.shell("cat /tmp/starts"), names);
    }
}

fn a_run_ends_while_the_server_is_away(lab: &Lab) {
    let hosts = lab.plain_hosts();
    let user = lab.user_with(hosts);
    processes::kill_and_wait(start_counting(&user, hosts, "").child.id());
    processes::kill_and_wait(user.server_pid());
    wait_for_more_output(hosts);
    finish_counting(hosts);
    wait_until("the jobs to end", || hosts.iter().all(|host| host.processes("agent supervise").is_empty()));
    check_result(&user, hosts, user.start(&["attach", "count"]));
}

fn max_duration_holds_with_no_server(lab: &Lab) {
    let hosts = lab.plain_hosts();
    let user = lab.user_with(hosts);
    user.submit_until("bounded", "max_duration: 3\ncommands: [echo started, sleep 4003]", "started");
    processes::kill_and_wait(user.server_pid());
    wait_until("the job to end", || hosts[0].processes("sleep 4003").is_empty());
    user.run(&["attach", "bounded"]).exits(125).says("it reached its `max_duration` of 3s");
}

fn a_killed_supervisor_leaves_no_process(lab: &Lab) {
    for (hosts, image) in [(lab.plain_hosts(), ""), (lab.docker_hosts(), "image: busybox")] {
        let user = lab.user_with(hosts);
        let task = format!("{image}\nnodes: 2\ncommands: [(setsid sleep 4004 &), echo started, sleep 4004]");
        let run = user.start_task_until(&task, "[1] started");
        processes::kill_and_wait(hosts[1].processes("agent supervise")[0]);
        run.finish().exits(125).says("node 1 (").says("supervisor is gone");
        assert!(hosts.iter().all(|host| host.processes("sleep 4004").is_empty()));
    }
    assert_eq!(lab.docker_hosts()[1].shell("docker ps -aq"), "");
}

fn a_host_that_restarts_fails_the_run(lab: &Lab) {
    lab.plain_hosts();
    let spare = Host::start(&lab.folder, "spare", 31, "plain");
    let user = lab.user();
    user.fleet(&fleet_of("node1, spare"), &[]).exits(0);
    let run = user.start_task_until("nodes: 2\ncommands: [echo started, sleep infinity]", "[1] started");
    drop(spare);
    let _restarted = Host::start(&lab.folder, "spare", 31, "plain");
    run.finish().exits(125).says("node 1 (spare) failed first").says("the host restarted");
}

fn an_aborted_job_on_a_lost_host_is_killed_when_the_host_is_back(lab: &Lab) {
    let hosts = [Host::start(&lab.folder, "spare", 31, "plain")];
    let (user, host) = (lab.user_with(&hosts), &hosts[0]);
    let task =
        "commands: [echo before, 'until [ -e /tmp/cut ]; do sleep 0.1; done', echo during, sleep 4005]";
    user.submit_until("lost", task, "before");
    host.set_link(false);
    host.shell("touch /tmp/cut");
    wait_until("the cut to be noticed", || user.describe("lost")["jobs"][0]["reachable"] == false);
    assert_eq!(user.describe("lost")["status"], "running");
    user.run(&["server", "stop"]).exits(0);
    assert_eq!(user.describe("lost")["jobs"][0]["status"], "running");

    user.run(&["stop", "-y", "lost"]).exits(1).says("spare is out of reach").says("fabrun stop -x lost");
    user.run(&["stop", "-y", "-x", "lost"]).exits(0).says("may still be running");
    assert!(!host.processes("sleep 4005").is_empty());
    host.set_link(true);
    wait_until("the job to be killed", || host.processes("sleep 4005").is_empty());
    wait_until("the rest of the log", || user.run(&["logs", "lost"]).stdout == "before\nduring\n");
}

fn a_failure_ends_the_gang_with_no_server(lab: &Lab) {
    let hosts = lab.plain_hosts();
    let user = lab.user_with(hosts);
    let commands = "[echo started, '[ $DSTACK_NODE_RANK = 1 ] || exec sleep 4013', 'until rm /tmp/fail 2>&-; do sleep 0.1; done', exit 7]";
    user.submit("brittle", &format!("nodes: 2\ncommands: {commands}"));
    (0..2).for_each(|rank| user.wait_for_log("brittle", &format!("[{rank}] started")));
    processes::kill_and_wait(user.server_pid());
    hosts[1].shell("install -o trainer /dev/null /tmp/fail");
    wait_until("the other rank to end", || hosts[0].processes("sleep 4013").is_empty());
    user.run(&["attach", "brittle"]).exits(7).says("node 1 (node2)");
}

fn a_login_that_is_cut_midway_is_tried_again(lab: &Lab) {
    let user = lab.user_with(lab.plain_hosts());
    user.install(
        "ssh",
        r#"#!/bin/sh
        case " $* " in *" -G "*) ;; *) if rm ~/cut 2>&-; then echo Loading module cuda; echo Connection closed by remote host. >&2; exit 255; fi ;; esac
        PATH=${PATH#*:} exec ssh "$@""#,
    );
    user.write("cut", "");
    processes::find_below(user.server_pid(), "ssh -o").into_iter().for_each(processes::kill_and_wait);
    wait_until("the cut login", || !user.path("cut").exists());
    wait_until("the hosts to be back", || user.run(&["fleet"]).stdout.matches("idle").count() == 2);
}
