use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use xtask::succeed;

use crate::user;

const OOM: &str = "[rank9]: torch.OutOfMemoryError: CUDA out of memory.\n";

fn gzipped(text: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_log_is_read_however_it_was_saved_and_with_no_server() {
    let user = user();
    let steps = (0..9000).map(|step| format!("step {step} loss 1.5\n")).collect::<String>();
    let utf16: Vec<_> =
        "\u{feff}".encode_utf16().chain(OOM.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let long_line = [&[b'x'; 3_000_000][..], OOM.trim().as_bytes(), &[0xff; 3_000_000]].concat();
    let cut_short = gzipped((steps + OOM).as_bytes());
    for (content, cause) in [
        (gzipped(OOM.as_bytes()), "gpu-oom"),
        (utf16, "gpu-oom"),
        (long_line, "gpu-oom"),
        (OOM.replace("CUDA", "\x1b[31mCUDA\x1b[0m").into_bytes(), "gpu-oom"),
        (cut_short[..cut_short.len() / 2].to_vec(), "unknown"),
        (b"\x1f\x8b not gzip".to_vec(), "unknown"),
        ((0..=255).cycle().take(100_000).collect(), "unknown"),
        (Vec::new(), "unknown"),
    ] {
        user.write("log", content);
        let found = user.run(&["diagnose", "--json", "log"]).exits((cause != "unknown").into());
        assert!(found.json()["cause"] == cause && found.stdout.len() < 3000, "{}", found.stdout);
    }
    user.run_with_input(&["diagnose", "-"], OOM)
        .exits(1)
        .prints("rank 9")
        .prints("stdin:1: [rank9]")
        .prints("smaller batch");
    user.write("logs/0/stderr", "RuntimeError: Connection closed by peer\n");
    user.write("logs/1/stderr", OOM);
    user.run(&["diagnose", "logs"]).exits(1).prints("logs/1/stderr:1");
    user.run(&["diagnose", "absent.log"]).exits(2).says("cannot read absent.log");
    assert!(!user.home().exists());
}

#[test]
fn a_failed_run_names_its_first_cause_unasked() {
    let user = user();
    // Node 0 fails first, but only because node 1 is gone.
    let task = format!(
        r#"
        name: train
        nodes: 2
        env: ["OOM={}", "FLAG={}"]
        commands:
          - if [ $DSTACK_NODE_RANK = 1 ]; then echo "$OOM"; touch "$FLAG"; sleep infinity; fi
          - until [ -e "$FLAG" ]; do sleep 0.01; done; echo 'RuntimeError:' 'Connection closed by peer'; exit 7
        "#,
        &OOM.trim()[9..],
        user.path("flag").display()
    );
    user.task(&task)
        .exits(7)
        .says("node 0 (local-0) failed first")
        .says("gpu-oom")
        .says("host local-1, rank 1");
    user.write("train/log", "KeyError: 'labels'\n");
    user.run(&["diagnose", "./train"]).exits(1).prints("user-error");
    user.run(&["diagnose", "train"]).exits(1).prints("gpu-oom");
    assert_eq!(user.describe("train")["cause"], "gpu-oom");
    user.run(&["ps"]).exits(0).prints("gpu-oom: node 0");
    user.run(&["server", "stop"]).exits(0);
    assert_eq!(user.run(&["diagnose", "train", "--json"]).exits(1).json()["host"], "local-1");
}

#[test]
fn an_exit_code_or_a_signal_alone_claims_no_more_than_it_shows() {
    let user = user();
    for (name, command, code, cause) in [
        ("exits", "exit 3", 3, "user-error"),
        ("killed", "kill -9 $$", 137, "unknown"),
        ("done", "echo ValueError':' caught", 0, "healthy"),
    ] {
        user.task(&format!("name: {name}\ncommands:\n- {command}")).exits(code);
        assert_eq!(user.run(&["diagnose", name, "--json"]).json()["cause"], cause);
    }
    user.run(&["diagnose", "absent"]).exits(2).says("there is no run `absent`");
}

#[test]
fn the_manual_lists_every_cause() {
    let manual = include_str!("../../../../docs/reference/diagnose.md");
    for cause in fabrun_fabric::diagnosis::causes() {
        assert!(manual.contains(&format!("`{}`", cause.name)), "{}", cause.name);
    }
}

#[test]
fn a_log_that_expands_past_the_limit_is_refused() {
    let user = user();
    let pack = "head -c 16000000 /dev/zero | gzip >part; for i in $(seq 500); do cat part; done >log.gz";
    succeed(&mut user.command_with("sh".as_ref(), &["-c", pack]));
    user.run(&["diagnose", "log.gz"]).exits(2).says("more than 1 GiB");
}
