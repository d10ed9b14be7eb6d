//! `launch: ray`: the shell that starts a node's part of Ray, and on the head, the driver.

use fabrun_protocol::job::Variables;

const START: &str = include_str!("ray/start.sh");
const JOIN_KUBERAY: &str = include_str!("ray/join-kuberay.sh");

/// Without the comments that are for this project's readers, since an exported file shows it.
fn code(script: &str) -> String {
    script.lines().filter(|line| !line.trim_start().starts_with('#')).collect::<Vec<_>>().join("\n")
}

/// What goes between the earlier commands and the driver. On a worker it never succeeds.
pub fn before_driver(has_kuberay: bool) -> String {
    code(if has_kuberay { JOIN_KUBERAY } else { START })
}

/// Ray's token: the same on every node, and it reveals nothing about the key that it is derived from.
pub fn token_variables(peer_key: &str) -> Variables {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("ray {peer_key}").as_bytes());
    [("RAY_AUTH_MODE".into(), "token".into()), ("RAY_AUTH_TOKEN".into(), hex::encode(digest))].into()
}
