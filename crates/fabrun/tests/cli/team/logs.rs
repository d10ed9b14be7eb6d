//! Retention, the quota, and readers that do not keep up.

use std::io::Read;
use std::os::unix::fs::MetadataExt;

use xtask::user::User;
use xtask::{Json, wait_until};

use super::{LOCAL_JOBS, Team, team};
use crate::user;

/// About 8 MB.
const FLOOD: &str = "seq -f %200.0f 40000";

fn bytes_of_logs(user: &User) -> u64 {
    let children = |path| std::fs::read_dir(path).into_iter().flatten().flatten();
    let files = children(user.home().join("server/logs")).flat_map(|run| children(run.path()));
    files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

fn run_until_expired(user: &User, name: &str) {
    user.task(&format!("name: {name}\ncommands: [date]")).exits(0);
    wait_until("its logs to go", || user.run(&["logs", name]).stderr.contains("`log_retention`"));
}

#[test]
fn a_reader_that_has_stopped_reading_stalls_no_job() {
    let Team { server, operator } = &team(LOCAL_JOBS);
    operator
        .submit("loud", &format!("commands: ['until [ -e ~/go ]; do sleep 0.05; done', {FLOOD}, {FLOOD}]"));
    let mut stalled = server.admin().open("GET", "/api/v1/runs/loud/stream");
    stalled.read_exact(&mut [0; 12]).unwrap();
    operator.write("go", "");
    operator.wait_for_status("loud", "done");
    assert_eq!(operator.run(&["logs", "loud"]).stdout.lines().count(), 80_000);
}

#[test]
fn the_tail_of_many_ranks_has_no_gap_although_one_prints_most() {
    let Team { server, operator } = &team(LOCAL_JOBS);
    // Node 0 waits for node 1, and its last lines are longer than the first read from the end.
    let rank_0 = "until [ -e ~/go ]; do sleep 0.05; done; seq -f %5000.0f 40";
    let task = format!("nodes: 2\ncommands: ['[ $DSTACK_NODE_RANK = 0 ] || exec seq 30', '{rank_0}']");
    operator.submit_until("uneven", &task, "[1] 30");
    operator.write("go", "");
    operator.wait_for_status("uneven", "done");
    let lines = server.admin().get("/api/v1/runs/uneven/stream?tail=20").events(Some("line"));
    let numbers = lines.iter().map(|line| line["text"].text().trim().parse::<u32>().unwrap());
    assert!(numbers.eq(21..=40));
}

#[test]
fn the_quota_cuts_the_middle_of_a_flood_before_it_takes_another_runs_log() {
    let user = user();
    user.write_config("log_quota: 4MB");
    user.task("name: small\ncommands: [echo kept]").exits(0);
    let commands =
        format!("[echo first, {FLOOD}, echo flooded, 'until [ -e ~/go ]; do sleep 0.05; done', echo last]");
    user.submit_until("loud", &format!("commands: {commands}"), "flooded");
    wait_until("the quota to hold", || bytes_of_logs(&user) < 4 << 20);
    // Copying still resumes by the log's length.
    user.run(&["server", "stop"]).exits(0);
    user.write("go", "");
    let attached = user.run(&["attach", "loud"]).exits(0);
    assert!(attached.stdout.starts_with("first\n") && attached.stdout.ends_with(" 40000\nflooded\nlast\n"));
    let said = attached.stdout + &attached.stderr;
    assert_eq!(said.matches("to keep within the server's `log_quota`").count(), 1);
    user.run(&["diagnose", "loud"]).exits(0);
    user.run(&["logs", "small"]).exits(0).prints("kept");

    for number in 0..6 {
        user.task(&format!("name: later-{number}\ncommands: [seq -f %200.0f 4000]")).exits(0);
    }
    wait_until("the oldest to go", || {
        user.run(&["logs", "small"]).stderr.contains("`log_quota` of 4MB was reached")
    });
    wait_until("the quota to hold", || bytes_of_logs(&user) <= 4 << 20);
    assert_eq!(user.run(&["logs", "later-5"]).stdout.lines().count(), 4000);
}

#[test]
fn retention_takes_only_the_logs_of_finished_runs() {
    let user = user();
    user.write_config("log_retention: 90");
    user.run(&["ps"]).exits(2).says("`90d`");
    user.write_config("log_retention: 1s");
    user.submit_until("going", "commands: [echo still here, sleep infinity]", "still here");
    user.task("name: old\ncommands: [echo gone, exit 3]").exits(3);
    wait_until("its logs to go", || user.run(&["logs", "old"]).stderr.contains("`log_retention` of 1s"));
    assert!(user.run(&["logs", "old"]).stdout.is_empty() && user.describe("old")["exit_code"] == 3);
    user.run(&["logs", "going"]).exits(0).prints("still here");

    // As when a lost host comes back with its output.
    let late = format!("home/server/logs/{}", user.describe("old")["id"].text());
    user.run(&["server", "stop"]).exits(0);
    let output = user.write(&format!("{late}/output"), "late");
    std::fs::File::open(output).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    user.run(&["ps"]).exits(0);
    wait_until("them to go again", || !user.path(&late).exists());
    user.run(&["logs", "going"]).exits(0).prints("still here");
}

#[test]
fn a_late_log_pushes_no_other_out_of_the_quota() {
    let user = user();
    user.write_config("log_retention: 1s");
    run_until_expired(&user, "late");
    user.run(&["server", "stop"]).exits(0);
    user.write_config("log_quota: 4MB");
    user.task("name: older\ncommands: [date]").exits(0);
    user.task("name: newer\ncommands: [echo kept]").exits(0);

    let ids = ["late", "older"].map(|name| user.describe(name)["id"].text().to_owned());
    user.run(&["server", "stop"]).exits(0);
    for id in ids {
        user.write(&format!("home/server/logs/{id}/output"), "x".repeat(5 << 20));
    }
    wait_until("the older to go", || user.run(&["logs", "older"]).stderr.contains("`log_quota`"));
    user.run(&["logs", "newer"]).exits(0).prints("kept");
}

#[test]
fn a_late_log_cuts_no_other_that_fits_into_the_quota() {
    let user = user();
    user.write_config("log_retention: 1s\nlog_quota: 4MB");
    user.submit_until("large", "commands: [seq -f %200.0f 10000, echo flooded, sleep infinity]", "flooded");
    run_until_expired(&user, "late");
    let late = user.describe("late")["id"].text().to_owned();
    user.write(&format!("home/server/logs/{late}/output"), "x".repeat(5 << 20));
    // The quota has been applied between these two.
    run_until_expired(&user, "first");
    run_until_expired(&user, "second");
    assert_eq!(user.run(&["logs", "large"]).stdout.lines().count(), 10_001);
}
