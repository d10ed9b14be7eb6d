//! Two servers on PostgreSQL, a database that is down, and a disk that is full.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;
use xtask::processes::{self, kill_and_wait};
use xtask::team::{ADMIN_TOKEN, Client, Receiver, Server};
use xtask::user::User;
use xtask::{Json, succeed, wait_until};

use crate::lab::postgres::Postgres;
use crate::lab::{Host, Lab, fleet_of, shell_on_each};

crate::e2e::tests![
    killing_the_active_server_loses_nothing,
    a_frozen_server_is_replaced_and_refused,
    a_server_that_alone_loses_the_database_gives_way,
    a_server_that_may_have_been_replaced_renews_no_lease,
    jobs_go_on_while_the_database_is_down,
    jobs_go_on_while_the_disk_is_full,
];

/// Counts until `release` is called, and says how far it came. It holds leases.
const COUNTING: &str = "nodes: 2\nmax_restarts: 1\ncommands:
- n=0; until [ -e /tmp/$DSTACK_RUN_ID ]; do n=$((n + 1)); echo $n; echo $n >/tmp/count; sleep 0.02; done; echo counted to $n";

fn release(user: &User, hosts: &[Host]) {
    let id = user.describe("train")["id"].text().to_owned();
    shell_on_each(hosts, &format!("touch /tmp/{id}"));
}

fn wait_for_progress(hosts: &[Host]) {
    let count = || hosts[1].shell("cat /tmp/count").trim().parse::<u32>().ok();
    let before = xtask::wait_for("a count", count);
    wait_until("the job to go on", || count() > Some(before + 50));
}

#[track_caller]
fn assert_whole(user: &User, output: &str) {
    for label in ["[0] ", "[1] "] {
        let lines: Vec<_> = output.lines().filter_map(|line| line.strip_prefix(label)).collect();
        let last = lines.len() - 1;
        let expected = (1..=last).map(|n| n.to_string()).chain([format!("counted to {last}")]);
        assert_eq!(lines, Vec::from_iter(expected));
    }
    assert_eq!(user.describe("train")["attempts"], 1);
}

#[track_caller]
fn wait_until_replaced(server: &mut Server) {
    let status = xtask::wait_for("the old server to exit", || server.process.child.try_wait().unwrap());
    assert_eq!(status.code(), Some(1));
    server.process.wait_for_text("this one stands by if it is started again");
}

fn two_servers(operator: &User) -> (Server, Server, User) {
    let (active, standby) = (Server::start(operator, &[]), Server::start_until(operator, &[], "standing by"));
    let mut ada = active.add("ada", "member").0;
    ada.set_env("FABRUN_SERVER", format!("{},{}", standby.url, active.url));
    (active, standby, ada)
}

fn killing_the_active_server_loses_nothing(lab: &Lab) {
    let (hosts, receiver) = (lab.plain_hosts(), Receiver::start());
    // It begins on SQLite, and brings its fleet and its history along.
    let mut operator = lab.user_with(hosts);
    operator.task("name: earlier\ncommands: [echo from SQLite]").exits(0);
    operator.run(&["server", "stop"]).exits(0);
    operator.write_config(&receiver.setting);
    let _postgres = Postgres::for_user(lab, &mut operator);
    let (active, mut standby, ada) = two_servers(&operator);
    Client::new(&standby.url).get("/health").is(503);
    ada.run(&["logs", "earlier"]).exits(0).prints("from SQLite");
    let mut stranger = lab.user();
    stranger.env.clone_from(&operator.env);
    stranger.run(&["server", "--port", "0"]).exits(1).says("give it the same FABRUN_HOME");

    let mut attached = ada.start_task(COUNTING, &["-n", "train"]);
    attached.wait_for_text("[1] 20\n");
    ada.write("code.txt", "sent before the crash");
    ada.submit("queued", "files: [code.txt]\ncommands: [cat code.txt]");
    kill_and_wait(active.pid());
    standby.process.wait_for_text("it is active at");
    wait_for_progress(hosts);
    release(&ada, hosts);
    assert_whole(&ada, &attached.finish().exits(0).stdout);
    ada.run(&["attach", "queued"]).exits(0).prints("sent before the crash");
    let subjects = Vec::from_iter(receiver.wait_for(2).iter().map(|event| event["subject"].clone()));
    assert_eq!(subjects, ["train", "queued"]);

    // An upgrade: the new server stands by, and takes over as the old one stops.
    let mut next = Server::start_until(&operator, &[], "standing by");
    operator.run(&["server", "stop"]).exits(0);
    next.process.wait_for_text("it is active at");
    assert_eq!(operator.server_pid(), next.pid());
    drop(next);
    operator.set_env("FABRUN_DATABASE_URL", "postgres://postgres@127.0.0.1/template1");
    operator.run(&["server", "--port", "0"]).exits(1).says("not the database that this home has used");
    operator.env.clear();
    operator.run(&["server", "--port", "0"]).exits(2).says("belongs to a server with PostgreSQL");
}

fn a_frozen_server_is_replaced_and_refused(lab: &Lab) {
    let (hosts, mut operator) = (lab.plain_hosts(), lab.user());
    let mut postgres = Postgres::for_user(lab, &mut operator);
    let (mut old, mut new, mut ada) = two_servers(&operator);
    operator.fleet(&fleet_of("node1, node2"), &[]).exits(0);
    ada.submit_until("train", COUNTING, "[1] 20\n");
    processes::signal(old.pid(), Signal::SIGSTOP);
    new.process.wait_for_text("it is active at");
    ada.set_env("FABRUN_SERVER", &new.url);
    operator.wait_for_fleet("the hosts", |fleet| {
        fleet["nodes"].items().iter().all(|node| node["status"] == "busy")
    });

    // With no database and no epoch file, only the agents can tell the server that it was replaced.
    postgres.crash();
    let _ = std::fs::remove_file(operator.home().join("server/logs/epoch"));
    processes::signal(old.pid(), Signal::SIGCONT);
    old.process.wait_for_text("this one is refused");
    old.admin().post("/api/v1/runs/train/stop", json!({"abort": true})).is(503);
    postgres.start();
    wait_until_replaced(&mut old);
    wait_for_progress(hosts);
    release(&ada, hosts);
    assert_whole(&ada, &ada.run(&["attach", "train"]).exits(0).stdout);
    assert_eq!(operator.server_pid(), new.pid());
    // `server stop` waits on this lock, which the old server held during the takeover.
    let lock = operator.home().join("server/server.lock");
    wait_until("the lock", || std::fs::File::open(&lock).unwrap().try_lock_shared().is_err());
}

fn a_server_that_alone_loses_the_database_gives_way(lab: &Lab) {
    let (hosts, mut operator) = (lab.plain_hosts(), lab.user());
    let postgres = Postgres::for_user(lab, &mut operator);
    postgres.sql("CREATE ROLE unlucky LOGIN SUPERUSER");
    operator.set_env("FABRUN_DATABASE_URL", "postgres://unlucky@127.0.0.1/postgres");
    let mut old = Server::start(&operator, &[]);
    operator.env.pop();
    let new = Server::start_until(&operator, &[], "standing by");
    operator.fleet(&fleet_of("node1, node2"), &[]).exits(0);
    let mut ada = old.add("ada", "member").0;
    ada.set_env("FABRUN_SERVER", format!("{},{}", old.url, new.url));
    let mut attached = ada.start_task(COUNTING, &["-n", "train"]);
    attached.wait_for_text("[1] 20\n");

    // A folder in its place fails the first writes of the epoch file, as a full disk would.
    let note = operator.home().join("server/logs/epoch");
    std::fs::remove_file(&note).and_then(|()| std::fs::create_dir(&note)).unwrap();
    postgres.sql("ALTER ROLE unlucky NOLOGIN");
    wait_until("the takeover", || {
        // A login may have been under way.
        postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'unlucky'");
        new.process.stderr().contains("it is active at")
    });
    std::fs::remove_dir(note).unwrap();
    // The old server must exit, or it would keep showing old state and accepting revoked tokens.
    wait_until_replaced(&mut old);
    wait_for_progress(hosts);
    release(&ada, hosts);
    assert_whole(&ada, &attached.finish().exits(0).stdout);
}

fn a_server_that_may_have_been_replaced_renews_no_lease(lab: &Lab) {
    let (hosts, mut operator) = (lab.own_hosts(2, None), lab.user());
    operator.write_config("node_timeout: 5s");
    let mut postgres = Postgres::for_user(lab, &mut operator);
    let _server = Server::start(&operator, &[]);
    operator.fleet(&fleet_of("gpu1, gpu2"), &[]).exits(0);
    operator.submit_until("train", COUNTING, "[1] 20\n");
    let peer = operator.describe("train")["jobs"][0]["address"].text().to_owned();
    // The old server still reaches both hosts, while a successor elsewhere would start the next attempt.
    postgres.crash();
    hosts[1].shell(&format!("ip route add blackhole {peer}"));
    wait_until("the lease to run out", || hosts[1].processes("counted to").is_empty());
    postgres.start();
}

fn jobs_go_on_while_the_database_is_down(lab: &Lab) {
    let (hosts, mut operator) = (lab.plain_hosts(), lab.user());
    let mut postgres = Postgres::for_user(lab, &mut operator);
    let (active, standby, ada) = two_servers(&operator);
    operator.fleet(&fleet_of("node1, node2"), &[]).exits(0);
    let mut attached = ada.start_task(COUNTING, &["-n", "train"]);
    attached.wait_for_text("[1] 20\n");
    let id = ada.describe("train")["id"].text().to_owned();
    postgres.crash();
    active.admin().get("/health").is(503);
    ada.task_with("commands: [date]", &["-d", "-n", "refused"]).exits(1).says("database");
    ada.run(&["ps"]).exits(0).prints("running");
    // Only the database could say whose this job is, and the host must reconnect all the same.
    let job_folder =
        hosts[1].shell(&format!("find /home -type d -name {}.1.1 ! -path '*/work/*'", id.replace('-', "")));
    let job_folder = job_folder.trim();
    let leftover = job_folder.replace(&id.replace('-', ""), &"7".repeat(32));
    hosts[1].shell(&format!(
        "mkdir {leftover}; cp {job_folder}/*spool {leftover}; chown -R --reference {job_folder} {leftover}"
    ));
    hosts[1].processes("agent serve").into_iter().for_each(kill_and_wait);
    shell_on_each(hosts, &format!("touch /tmp/{id}"));
    attached.wait_for_text("[1] counted to");

    postgres.start();
    assert_whole(&ada, &attached.finish().exits(0).stdout);
    active.admin().get("/health").is(200);
    wait_until("the leftover to go", || {
        hosts[1].shell(&format!("test -e {leftover} || echo gone")).contains("gone")
    });
    assert!(ada.describe("refused").is_null() && !standby.process.stderr().contains("it is active at"));
}

fn jobs_go_on_while_the_disk_is_full(lab: &Lab) {
    let (hosts, operator) = (lab.plain_hosts(), lab.user());
    std::fs::create_dir(operator.home()).unwrap();
    succeed(Command::new("mount").args(["-t", "tmpfs", "-o", "size=64m", "tmpfs"]).arg(operator.home()));
    let server = Server::start(&operator, &[]);
    operator.fleet(&fleet_of("node1, node2"), &[]).exits(0);
    let admin = server.user_with(ADMIN_TOKEN);
    let mut attached = admin.start_task(COUNTING, &["-n", "train"]);
    attached.wait_for_text("[1] 20\n");
    let ballast = operator.home().join("ballast");
    std::fs::write(&ballast, vec![1; 64 << 20]).unwrap_err();
    wait_until("the warning", || {
        admin.describe("train")["warnings"].to_string().contains("cannot store more")
    });
    server.admin().send("POST", "/api/v1/uploads", vec![1; 1 << 20]).is(503).holds("make room");
    wait_for_progress(hosts);
    admin.run(&["stop", "-y", "train"]).exits(0);
    assert!(hosts.iter().all(|host| host.processes("counted to").is_empty()));

    std::fs::remove_file(ballast).unwrap();
    for (rank, host) in hosts.iter().enumerate() {
        let count: usize = host.shell("cat /tmp/count").trim().parse().unwrap_or(0);
        let all: String = (1..=count).map(|number| format!("{number}\n")).collect();
        wait_until("the rest of the log", || {
            admin.run(&["logs", "train", "--job", &rank.to_string()]).stdout.starts_with(&all)
        });
    }
    attached.finish().exits(125);
    drop(server);
    succeed(Command::new("umount").arg("--lazy").arg(operator.home()));
}
