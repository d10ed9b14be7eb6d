//! What a task's `commands` run, and what the summary says of them.

use xtask::Json;

use crate::user;

#[test]
fn a_line_that_fails_unnoticed_is_named_and_keeps_the_exit_code() {
    let user = user();
    let task =
        "name: quiet\ncommands:\n  - date\n  - |\n    echo first\n    ls /no/such/folder\n    echo last";
    user.task(task)
        .exits(0)
        .prints("last")
        .says("line 2 of command 2 (`ls /no/such/folder`) exited with code 2");
    assert!(user.describe("quiet")["reason"].text().contains("line 2 of command 2"));
    user.task(&format!("{task}\n  - exit 3")).exits(3).says("before that, line 2 of command 2");
    user.task("commands: ['sh -c \"exit 4\" | tee log']").exits(0).says("before `tee`");
    user.task("name: clean\ncommands: [\"ls /none || true\\necho\"]").exits(0);
    assert!(user.describe("clean")["reason"].is_null());
}

#[test]
fn set_e_holds_in_a_command_that_is_not_the_last() {
    let run = user().task("commands: [\"set -e\\nfalse\\necho went on\", echo next]").exits(1);
    assert_eq!(run.stdout, "");
}

#[test]
fn an_argument_is_never_run() {
    let (user, argument) = (user(), "a 'b' \"$(echo ran)\" `echo ran`; echo ran");
    for quotes in ["", "'", "\""] {
        let task = format!("commands:\n  - printf '<%s>' {quotes}${{{{ run.args }}}}{quotes}");
        assert_eq!(user.task_with(&task, &["--", argument]).exits(0).stdout.trim(), format!("<{argument}>"));
    }
}

#[test]
fn a_launcher_that_never_got_its_flags_is_reported() {
    let user = user();
    user.install("accelerate", "#!/bin/sh\nPYTHONPATH=src true");
    user.task("nodes: 2\nlaunch: accelerate\ncommands: [accelerate launch train.py]")
        .exits(0)
        .says("may have trained its own copy");
}
