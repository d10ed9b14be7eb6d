//! Output, pipes, colour and Ctrl-C.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::json;
use xtask::{wait_for, wait_until};

use crate::user;

const CTRL_C: &str = "\x03";

/// A command on a terminal of its own.
struct Screen {
    child: Child,
    keyboard: File,
    shown: Arc<Mutex<Vec<u8>>>,
}

impl Screen {
    fn start(mut command: Command) -> Self {
        let size = nix::pty::Winsize { ws_row: 40, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
        let nix::pty::OpenptyResult { master, slave } = nix::pty::openpty(&size, None).unwrap();
        command
            .stdin(slave.try_clone().unwrap())
            .stdout(slave.try_clone().unwrap())
            .stderr(slave)
            .env("TERM", "xterm");
        // SAFETY: both calls are async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::setsid().and(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
            })
        };
        let screen =
            Self { child: command.spawn().unwrap(), keyboard: File::from(master), shown: Arc::default() };
        let (mut output, shown) = (screen.keyboard.try_clone().unwrap(), screen.shown.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..length]);
            }
        });
        screen
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.shown.lock().unwrap()).into_owned()
    }

    #[track_caller]
    fn after(&mut self, text: &str, keys: &str) -> &mut Self {
        wait_until(text, || self.text().contains(text));
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    fn exit_code(&mut self) -> i32 {
        wait_for("the command to exit", || self.child.try_wait().unwrap()).code().unwrap()
    }
}

#[test]
fn one_nodes_bytes_pass_through_untouched_from_a_terminal() {
    let finished =
        user().task(r"commands: ['[ -t 1 ]', 'printf ''\r10%%\r\033[1m100%%\n\0end'' >&2']").exits(0);
    assert_eq!(finished.stdout, "\r10%\r\x1b[1m100%\n\0end");
}

#[test]
fn several_nodes_lines_are_whole_and_labelled() {
    let user = user();
    let live = user.task("name: pair\nnodes: 2\ncommands: [seq 50000, printf last]").exits(0).stdout;
    let expected: String = (1..=50_000).map(|number| format!("{number}\n")).collect::<String>() + "last";
    for output in [live, user.run(&["logs", "pair"]).stdout] {
        for label in ["[0] ", "[1] "] {
            assert!(output.lines().filter_map(|line| line.strip_prefix(label)).eq(expected.lines()));
        }
    }
    assert!(user.run(&["logs", "pair", "--job", "1"]).stdout == expected);
    assert_eq!(user.run(&["logs", "pair", "--since", "2999-01-01T00:00:00Z"]).exits(0).stdout, "");
    let objects = user.run(&["logs", "pair", "--job", "1", "--json"]).stdout;
    assert_eq!(
        objects.lines().last().unwrap(),
        json!({"attempt": 1, "rank": 1, "local_rank": null, "line": "last"}).to_string()
    );
}

#[test]
fn a_closed_pipe_ends_the_command_quietly_and_not_the_run() {
    let user = user();
    user.write("task.yml", "type: task\nname: chatty\ncommands: ['while :; do seq 1000; sleep 0.01; done']");
    let read_one_line = |arguments: &[&str]| {
        let mut child =
            user.command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "1");
        let output = child.wait_with_output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    };
    let (code, said) = read_one_line(&["apply", "-y", "-f", "task.yml"]);
    assert!(code == 141 && said.contains("chatty goes on"), "{code} {said}");
    assert_eq!(read_one_line(&["logs", "-f", "chatty"]), (0, String::new()));
    assert_eq!(user.describe("chatty")["status"], "running");
}

#[test]
fn ctrl_c_asks_then_stops_then_kills_and_with_y_only_detaches() {
    let user = user();
    user.write(
        ".dstack.yml",
        "type: task\nstop_duration: off\ncommands: [trap '' INT TERM, echo training, sleep 600]",
    );
    let mut detached = Screen::start(user.command(&["apply", "-y", "-n", "left"]));
    assert_eq!(detached.after("training", CTRL_C).after("left goes on", "").exit_code(), 130);
    assert_eq!(user.describe("left")["status"], "running");

    let mut asked = Screen::start(user.command(&["apply", "-n", "asked"]));
    asked
        .after("Run it?", "y\n")
        .after("training", CTRL_C)
        .after("Stop asked?", "y\n")
        .after("Ctrl-C again", CTRL_C);
    assert_eq!(asked.after("aborted by the user", "").exit_code(), 125);
}

#[test]
fn colour_is_for_terminals_without_no_color() {
    let mut user = user();
    let piped = user.task("name: pair\nnodes: 2\ncommands: [echo hello]").exits(0);
    assert!(!(piped.stdout + &piped.stderr).contains('\x1b'));
    for expected in [true, false] {
        for (arguments, last_word) in [(&["ps"][..], "ago"), (&["logs", "pair"], "hello")] {
            let mut screen = Screen::start(user.command(arguments));
            assert_eq!(screen.after(last_word, "").text().contains('\x1b'), expected, "{}", screen.text());
            assert_eq!(screen.exit_code(), 0);
        }
        user.set_env("NO_COLOR", "1");
    }
}

#[test]
fn ssh_gives_an_interactive_shell_in_the_job() {
    let user = user();
    user.submit_until("box", "commands: [echo up, sleep 600]", "up");
    let mut shell = Screen::start(user.command(&["ssh", "box"]));
    shell.after("", "echo $DSTACK_RUN_NAME $(stty size)\n").after("box 40 100", "exit 3\n");
    assert_eq!(shell.exit_code(), 3);
    user.run(&["completion", "bash"]).exits(0).prints("--dry-run");
}
