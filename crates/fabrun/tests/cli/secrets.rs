//! Secrets reach the job, and nothing else.

use std::path::Path;

use xtask::processes;
use xtask::team::{Receiver, Server};

use crate::user;

pub fn files_holding(folder: &Path, text: &str) -> String {
    let found = std::process::Command::new("grep")
        .args(["-rlF", "-D", "skip", "--exclude-dir=bin", text])
        .arg(folder)
        .output();
    String::from_utf8_lossy(&found.unwrap().stdout).into_owned()
}

#[test]
fn a_secret_is_in_no_file_plan_json_or_command_line() {
    // Made here, so that it is not in this test's own binary.
    let value = format!("hunter{}", std::process::id());
    let mut user = user();
    user.env.extend([("INHERITED".into(), value.clone()), ("FABRUN_LOG".into(), "debug".into())]);
    user.run_with_input(&["secret", "set", "token"], &format!("{value}\n")).exits(0);
    let task =
        "name: private\nenv: ['TOKEN=${{ secrets.token }}', INHERITED]\ncommands: [echo up, sleep 600]";
    let shown = [
        user.task_with(task, &["--dry-run", "--json", "-v"]),
        user.task_with(task, &["-d", "--json", "-v"]),
        user.run(&["ps", "--json"]),
        user.run(&["secret", "--json"]),
        user.run(&["secret", "get", "token"]),
    ];
    for finished in shown.map(|finished| finished.exits(0)) {
        assert!(!finished.stdout.contains(&value) && !finished.stderr.contains(&value), "{finished:?}");
    }
    user.wait_for_log("private", "up");
    assert_eq!(user.run(&["ssh", "private", "echo $TOKEN $INHERITED"]).stdout, format!("{value} {value}\n"));
    assert_eq!(processes::find_all(&value), [0; 0]);
    assert_eq!(files_holding(&user.home(), &value), "");
    assert_ne!(files_holding(&user.home(), "private"), "");
    let log = user.read("home/server/server.log");
    assert!(log.contains("ordering a job"), "the debug log is among those files");
}

#[test]
fn a_missing_secret_stops_the_run_before_it_starts() {
    let user = user();
    user.pretend_gpus(1);
    let task = "resources: {gpu: 1}\nenv: ['TOKEN=${{ secrets.token }}']\ncommands: [sleep 600]";
    user.task(task).exits(2).says("fabrun secret set token");

    user.run(&["secret", "set", "token", "value"]).exits(0);
    user.submit("first", task);
    user.submit("second", task);
    user.run(&["secret", "delete", "token", "-y"]).exits(0);
    user.run(&["stop", "-y", "first"]).exits(0);
    user.run(&["attach", "second"]).exits(125).says("there is no secret `token`");
}

#[test]
fn a_secret_that_a_job_prints_is_in_no_file_and_no_reply() {
    let (mut user, receiver) = (user(), Receiver::start());
    let [stored, passed] = ["hunter", "swordfish"].map(|word| format!("{word}{}", std::process::id()));
    user.env.extend([("HF_TOKEN".into(), passed.clone()), ("MODEL".into(), "a-public-name".into())]);
    user.write_config(format!("allow_local_jobs: true\n{}", receiver.setting));
    let server = Server::start(&user, &[]);
    user.run(&["secret", "set", "key", &stored]).exits(0);
    user.run(&["secret", "set", "short", "abc"]).exits(0);
    let task = r#"
        name: leaky
        nodes: 2
        shell: bash
        env: ['KEY=${{ secrets.key }}', 'SHORT=${{ secrets.short }}', HF_TOKEN, MODEL]
        commands:
          - echo whole $KEY $HF_TOKEN $SHORT $MODEL
          - printf 'split '; for byte in $(echo $KEY | fold -w1); do printf $byte; sleep 0.02; done; echo
          - 'set -x; : "Bearer $HF_TOKEN"; set +x'
          - 'echo "RuntimeError: 401 for $KEY"; exit 1'
    "#;
    let run = user.task(task).exits(1).prints("whole *** *** abc a-public-name\n").prints("split ***\n");
    let run = run.prints("Bearer ***").says("RuntimeError: 401 for ***");
    let mut replies = vec![run.stdout, run.stderr, receiver.wait_for(1)[0].to_string()];
    for command in ["logs leaky", "diagnose leaky --json", "report leaky --json", "ps -a --json", "event"] {
        replies.push(user.run(&Vec::from_iter(command.split(' '))).stdout);
    }
    replies.push(server.admin().get("/runs/leaky").is(200).holds("401 for ***").text);
    for value in [stored, passed] {
        assert!(replies.iter().all(|reply| !reply.is_empty() && !reply.contains(&value)), "{replies:#?}");
        assert_eq!(files_holding(&user.home(), &value), "");
    }
}
