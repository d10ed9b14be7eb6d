//! Turns what `ssh` printed into a cause and a fix.

use super::ConnectError;

pub fn explain(stderr: &str) -> ConnectError {
    let lines = || stderr.lines().map(str::trim).filter(|line| !line.is_empty());
    let line_with = |text: &str| lines().find(|line| line.contains(text));
    if line_with("IDENTIFICATION HAS CHANGED").is_some() {
        let place = line_with("Offending")
            .and_then(|line| line.split_once(" in "))
            .map_or("known_hosts", |(_, at)| at);
        let which = line_with("Host key for").map_or("the host key has changed".into(), |line| {
            line.replace(" and you have requested strict checking.", "").replacen("Host", "the host", 1)
        });
        return ConnectError::lasting(format!("{which}; if you expect that, remove the old key at {place}"));
    }
    if line_with("Host key verification failed").is_some() {
        let whose = match line_with("you have requested strict checking") {
            Some(_) => "the host key is not known, and your SSH configuration checks strictly",
            None => "the key of a jump host in your SSH configuration is not known",
        };
        return ConnectError::lasting(format!(
            "{whose}; connect once with `ssh`, or add the key to known_hosts"
        ));
    }
    if let Some(line) = line_with("bad permissions").or_else(|| line_with("Load key")) {
        return ConnectError::lasting(format!(
            "the private key cannot be used ({line}); check the file and `chmod 600` it"
        ));
    }
    if let Some(line) =
        line_with("Permission denied (").or_else(|| line_with("Too many authentication failures"))
    {
        let fix = "check `user` and `identity_file`, and `ssh-add` a key that has a passphrase";
        return ConnectError::lasting(format!("the key was refused ({}); {fix}", line.trim_end_matches('.')));
    }
    let cause = line_with("ssh: ").or_else(|| line_with("open failed")).or_else(|| lines().next_back());
    ConnectError::transient(cause.map_or("the connection closed", |line| line.trim_start_matches("ssh: ")))
}
