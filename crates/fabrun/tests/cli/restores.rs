//! A backup that is put back undoes nothing that has happened since.

use xtask::team::Server;
use xtask::user::User;
use xtask::{Json, succeed};

use crate::user;

fn shell(user: &User, script: &str) {
    succeed(&mut user.command_with("sh".as_ref(), &["-ec", script]));
}

pub fn back_up(user: &User) {
    user.run(&["server", "stop"]).exits(0);
    shell(user, "cp -a home/server backup");
}

pub fn restore(user: &User) {
    user.run(&["server", "stop"]).exits(0);
    shell(user, "rm -r home/server; cp -a backup home/server");
}

/// As when the whole machine is lost.
fn lose_journal(user: &User) {
    shell(user, "rm -r home/journal");
}

const WAITING: &str =
    r#"commands: ['echo $DSTACK_RUN_NAME >>~/starts; echo up', 'until [ -e ~/go ]; do sleep 0.05; done']"#;

#[test]
fn a_run_that_has_finished_since_is_not_run_again() {
    for has_journal in [true, false] {
        let user = user();
        user.pretend_gpus(1);
        let task = format!("resources: {{gpu: 1}}\nmax_restarts: 3\n{WAITING}");
        ["going", "queued"].into_iter().for_each(|name| user.submit(name, &task));
        user.wait_for_log("going", "up");
        back_up(&user);
        user.write("go", "");
        user.wait_for_status("queued", "done");
        restore(&user);
        if !has_journal {
            lose_journal(&user);
        }
        for name in ["going", "queued"] {
            let end = user.run(&["attach", name]);
            if has_journal {
                end.exits(0)
            } else {
                end.exits(125).says("backup")
            };
        }
        assert_eq!(user.read("starts"), "going\nqueued\n");
    }
}

#[test]
fn a_job_that_the_backup_does_not_know_goes_on_and_can_be_stopped() {
    let user = user();
    user.task("commands: [date]").exits(0);
    back_up(&user);
    for name in ["kept", "unwanted"] {
        user.submit_until(name, WAITING, "up");
    }
    user.task("name: over\ncommands: [exit 3]").exits(3);
    restore(&user);
    assert_eq!(user.describe("over")["exit_code"], 3);
    user.run(&["attach", "over"]).exits(3).says("from a backup");
    for name in ["kept", "unwanted"] {
        assert!(user.wait_for_status(name, "running")["reason"].text().contains("no record"));
    }
    let plan = user.task_with(WAITING, &["-n", "kept", "--dry-run", "--json"]).json();
    assert_eq!(plan["name_in_use"], true);
    user.run(&["stop", "-y", "unwanted"]).exits(0);
    user.write("go", "");
    user.wait_for_status("kept", "done");
    user.wait_for_status("unwanted", "terminated");
}

#[test]
fn a_token_that_has_been_revoked_since_stays_so() {
    let operator = user();
    let server = Server::start(&operator, &[]);
    let [ada, bo, cy] = ["ada", "bo", "cy"].map(|name| server.add(name, "member").1);
    drop(server);
    back_up(&operator);
    let id_of = |name: &str| {
        let all = operator.json(&["token", "--json"]);
        let token = all["tokens"].items().iter().find(|token| token["user"] == name).unwrap();
        token["id"].text().to_owned()
    };
    let statuses =
        |server: &Server| [&ada, &bo, &cy].map(|token| server.client(token).get("/api/v1/runs").status);
    operator.run(&["token", "revoke", &id_of("ada")]).exits(0);
    operator.run(&["user", "delete", "-y", "bo"]).exits(0);
    restore(&operator);
    assert_eq!(statuses(&Server::start(&operator, &[])), [401, 401, 200]);

    restore(&operator);
    lose_journal(&operator);
    let server = Server::start(&operator, &[]);
    assert_eq!(statuses(&server), [401; 3]);
    operator.run(&["token"]).prints("suspended");
    operator.run(&["token", "resume", &id_of("cy")]).exits(0);
    assert_eq!(statuses(&server), [401, 401, 200]);
    drop(server);
    assert_eq!(statuses(&Server::start(&operator, &[])), [401, 401, 200]);
}

#[test]
fn a_container_that_keeps_only_the_servers_folder_keeps_the_journal() {
    let operator = user();
    let server = Server::start(&operator, &[]);
    let tokens = ["ada", "bo"].map(|name| server.add(name, "member").1);
    drop(server);
    back_up(&operator);
    operator.run(&["user", "delete", "-y", "ada"]).exits(0);
    operator.run(&["server", "stop"]).exits(0);
    shell(&operator, "rm -r home/journal home/server/state.db*; cp backup/state.db* home/server");
    let server = Server::start(&operator, &[]);
    assert_eq!(tokens.map(|token| server.client(&token).get("/api/v1/runs").status), [401, 200]);
}
