//! Runs that outlive their nodes.

pub mod clouds;
pub mod grpo;
pub mod hosts;

use serde_json::Value;
use xtask::Json;
use xtask::user::User;

/// Each node says where it is and waits, until attempt `last`, which ends at once. SIGTERM makes it save.
pub fn waiting_gang(last: u32) -> String {
    format!(
        r#"
nodes: 2
max_restarts: 5
commands:
  - trap 'sleep 1; echo saved $DSTACK_NODE_RANK in $FABRUN_ATTEMPT; exit' TERM
  - echo rank $DSTACK_NODE_RANK of attempt $FABRUN_ATTEMPT; [ $FABRUN_ATTEMPT != {last} ] || exit 0
  - while :; do sleep 4010 & wait; done
"#
    )
}

#[track_caller]
pub fn wait_for_attempt(user: &User, name: &str, attempt: u32) {
    (0..2).for_each(|rank| user.wait_for_log(name, &format!("rank {rank} of attempt {attempt}")));
}

/// For each attempt, its nodes and how it ended, as in `gpu1 gpu2: hang on gpu2`.
pub fn timeline(run: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or("none").to_owned();
    let line = |attempt: &Value| {
        let nodes: Vec<_> = attempt["nodes"].items().iter().map(text).collect();
        format!("{}: {} on {}", nodes.join(" "), text(&attempt["cause"]), text(&attempt["node"]))
    };
    run["history"].items().iter().map(line).collect()
}
