//! The server that commands start for themselves.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use xtask::processes::{is_alive, kill_and_wait};
use xtask::succeed;

use crate::user;

#[test]
fn twenty_commands_started_together_get_one_server() {
    let user = user();
    let commands: Vec<_> =
        (0..20).map(|number| user.start_task(&format!("commands: [echo {number}]"), &[])).collect();
    let outputs: BTreeSet<_> = commands.into_iter().map(|command| command.finish().exits(0).stdout).collect();
    assert_eq!(outputs.len(), 20);
    let log = user.read("home/server/server.log");
    assert_eq!(log.lines().count(), 1, "{log}");
    assert!(log.ends_with(&format!("as process {}\n", user.server_pid())));
    assert_eq!(user.home().metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn an_attached_run_loses_nothing_when_the_server_is_killed() {
    let user = user();
    let task = "commands: [seq 1000, 'until [ -e ~/go ]; do sleep 0.05; done', seq 1001 2000, exit 4]";
    let attached = user.start_task_until(task, "1000\n");
    kill_and_wait(user.server_pid());
    user.write("go", "");
    let numbers: String = (1..=2000).map(|number| format!("{number}\n")).collect();
    assert_eq!(attached.finish().exits(4).stdout, numbers);
}

#[test]
fn a_server_gives_way_to_a_newer_binary_and_its_jobs_go_on() {
    let user = user();
    let task = "commands: [echo before, 'until [ -e ~/go ]; do sleep 0.05; done', echo after]";
    user.submit_until("long", task, "before");
    let (old, newer) = (user.server_pid(), user.path("newer"));
    succeed(Command::new("cp").arg(env!("CARGO_BIN_EXE_fabrun")).arg(&newer));

    user.run_program(&newer, &["ps"]).exits(0).prints("long");
    xtask::wait_until("the old server to exit", || !is_alive(old));
    let new = user.server_pid();
    user.write("go", "");
    assert_eq!(user.run(&["attach", "long"]).exits(0).stdout, "before\nafter\n");
    assert_eq!(user.server_pid(), new);
}

#[test]
fn a_home_too_long_for_a_socket_address_works() {
    let mut user = user();
    user.set_env("FABRUN_HOME", user.path(&"long/".repeat(30)));
    user.task("nodes: 2\ncommands: [echo fine]").exits(0).prints("[1] fine");
    user.run(&["server", "stop"]).exits(0).says("Stopped");
}

#[test]
fn a_damaged_database_is_reported_and_left_alone() {
    let user = user();
    user.write("home/server/state.db", "not a database, but somebody's only copy of something");
    user.run(&["ps"]).exits(1).says("state.db");
    assert!(user.read("home/server/state.db").starts_with("not a database"));
}
