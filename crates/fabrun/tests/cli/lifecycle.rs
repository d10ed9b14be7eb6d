//! How runs start, end and are stopped.

use serde_json::json;
use xtask::Json;
use xtask::processes::{find_below, is_alive, kill_and_wait};

use crate::user;

#[test]
fn a_failed_gang_names_its_first_rank_and_passes_on_its_code() {
    let user = user();
    let task = "name: pair\nnodes: 2\ncommands: ['if [ $DSTACK_NODE_RANK = 1 ]; then echo boom; exit 7; fi', sleep 600]";
    let finished = user.task(task).exits(7);
    let ending = "node 1 (local-1) failed first: it exited with code 7. Its last output:\n  boom\n";
    assert!(finished.stderr.ends_with(ending));

    let run = user.describe("pair");
    assert_eq!(json!([run["status"], run["attempts"], run["cause"]]), json!(["failed", 1, "user-error"]));
    let job = |rank: usize| json!(["rank", "node", "status"].map(|key| &run["jobs"][rank][key]));
    assert_eq!([job(0), job(1)], [json!([0, "local-0", "terminated"]), json!([1, "local-1", "failed"])]);
    assert_eq!(run["jobs"][1]["exit_code"], 7);
    user.task("commands: [kill -KILL $$]").exits(137).says("(SIGKILL)");
}

#[test]
fn no_node_starts_unless_all_can() {
    let user = user();
    let task = json!({"type": "task", "nodes": 2, "working_dir": user.write("a file", "").join("folder"), "commands": ["echo ran"]});
    user.write("task.yml", task.to_string());
    assert_eq!(user.run(&["apply", "-y", "-f", "task.yml"]).exits(125).says("cannot create").stdout, "");
}

#[test]
fn stopping_lets_the_job_save_and_then_ends_every_process() {
    let user = user();
    let task = r#"
        stop_duration: 2
        commands:
          - setsid sh -c 'trap "" INT TERM HUP; echo $$ >~/daemon; echo daemon up; exec sleep 600' &
          - trap 'sh -c "echo saved"; exit 0' INT
          - echo trainer up; while :; do sleep 0.1; done
    "#;
    user.submit_until("train", task, "daemon up");
    user.wait_for_log("train", "trainer up");
    let daemon = user.read("daemon").trim().parse().unwrap();
    assert!(is_alive(daemon));

    user.run(&["stop", "-y", "train"]).exits(0);
    assert!(!is_alive(daemon));
    user.run(&["attach", "train"]).exits(125).prints("saved").says("terminated").says("stopped by the user");
}

#[test]
fn abort_does_not_wait_for_a_job_that_will_not_end() {
    let user = user();
    user.submit_until("deaf", "stop_duration: off\ncommands: [trap '' INT TERM, echo up, sleep 600]", "up");
    let patient = user.start(&["stop", "-y", "deaf"]);
    user.wait_for_status("deaf", "terminating");
    user.run(&["stop", "-y", "-x", "deaf"]).exits(0);
    patient.finish().exits(0);
    assert_eq!(user.describe("deaf")["jobs"][0]["status"], "aborted");
}

#[test]
fn max_duration_fails_the_run_and_terminates_its_jobs() {
    let user = user();
    user.task("name: long\nmax_duration: 1\ncommands: [sleep 600]").exits(125).says("`max_duration` of 1s");
    let run = user.describe("long");
    assert_eq!((&run["status"], &run["jobs"][0]["status"]), (&json!("failed"), &json!("terminated")));
}

#[test]
fn only_force_replaces_an_unfinished_run() {
    let user = user();
    user.submit("same", "commands: [sleep 600]");
    let first = user.describe("same")["id"].text().to_owned();
    user.task("name: same\ncommands: [echo second]").exits(2).says("--force");
    user.task_with("name: same\ncommands: [echo second]", &["--force"]).exits(0);
    user.run(&["logs", "same"]).exits(0).prints("second");
    user.run(&["attach", &first]).exits(125).says("stopped by the user");
}

#[test]
fn one_bad_reading_does_not_drop_a_queued_run() {
    let user = user();
    user.pretend_gpus(1);
    let task = "resources: {gpu: 1}\ncommands: [sleep 600]";
    user.submit("first", task);
    user.submit("second", task);
    // A task that cannot fit makes the server look at its hosts again.
    let look_again = || user.task("resources: {gpu: 9}\ncommands: [date]").exits(2);
    user.pretend_gpus(0);
    look_again();
    user.wait_for_run("second", "the bad reading", |run| run["reason"].to_string().contains("shows no GPU"));

    user.pretend_gpus(1);
    look_again();
    user.run(&["stop", "-y", "first"]).exits(0);
    user.wait_for_status("second", "running");
}

#[test]
fn output_through_a_helper_process_is_whole() {
    let finished = user().task("commands: ['exec > >(sleep 0.1; cat)', echo last words, exit 3]").exits(3);
    assert_eq!(finished.stdout, "last words\n");
}

#[test]
fn a_killed_supervisor_leaves_not_even_a_disguised_daemon() {
    let user = user();
    let run = user.start_task_until("commands: ['env -i setsid sleep 600 & echo $! up', sleep 600]", "up\n");
    let daemon = run.stdout().split(' ').next().unwrap().parse().unwrap();
    kill_and_wait(find_below(user.server_pid(), "agent supervise")[0]);
    run.finish().exits(125).says("supervisor is gone");
    assert!(!is_alive(daemon));
}

#[test]
fn what_can_never_fit_is_refused_unless_retry_says_to_wait() {
    let user = user();
    user.task("resources: {gpu: 1}\ncommands: [date]").exits(2).says("this machine shows no GPU");
    let waiting = "resources: {gpu: 1}\nretry: {on_events: [no-capacity], duration: 1}\ncommands: [date]";
    user.task(waiting).exits(125).says("retrying for up to 1s");

    user.submit("queued", &waiting.replace("duration: 1", "duration: 1h"));
    user.run(&["stop", "-y", "queued"]).exits(0).says("terminated");
}

#[test]
fn the_holder_of_a_pod_that_has_had_its_sigterm_waits_for_no_job() {
    let user = user();
    user.write("pod/terminated", "");
    user.run(&["agent", "hold", user.path("pod").to_str().unwrap()]).exits(143);
}
