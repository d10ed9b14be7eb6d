//! Keeps jobs alive past the login that started them. With `KillUserProcesses=yes`, logind ends all that is
//! in a session's control group at logout. The account's own service manager lasts, if the account lingers.

use std::sync::atomic::{AtomicBool, Ordering};

use super::tool::{self, ToolError};

/// Without these, one worker that is killed for memory would end the whole scope, and threads would be few.
/// Scopes have an `OOMPolicy` from systemd 253.
const SCOPE_PROPERTIES: [&[&str]; 2] =
    [&["--property=TasksMax=infinity", "--property=OOMPolicy=continue"], &["--property=TasksMax=infinity"]];

/// Each refusal goes into the host's security log.
static HAS_TRIED_SUDO: AtomicBool = AtomicBool::new(false);

/// The login session whose control group this process is in.
pub fn session() -> Option<String> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    groups.lines().find_map(|line| Some(line.rsplit_once("/session-")?.1.strip_suffix(".scope")?.to_owned()))
}

async fn ask(program: &str, arguments: &[&str]) -> String {
    match tool::output(program, arguments).await {
        Ok(said) | Err(ToolError::Failed(said)) => said.trim().to_owned(),
        Err(ToolError::Absent | ToolError::Hung) => String::new(),
    }
}

/// `settings` is what `loginctl` shows of logind itself.
fn kills(settings: &str, user: &str) -> bool {
    let value = |name: &str| {
        let value = settings.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value.filter(|value| !value.is_empty())
    };
    let is_listed = |list: &str| list.split(' ').any(|listed| listed == user);
    !is_listed(value("KillExcludeUsers").unwrap_or("root"))
        && value("KillOnlyUsers").map_or(value("KillUserProcesses") == Some("yes"), is_listed)
}

/// This process's session and user, if it is to be killed at logout.
async fn session_killed_at_logout() -> Option<(String, String)> {
    let session = session()?;
    let whose = ["show-session", &session, "--property=Name", "--value"];
    let (settings, user) = tokio::join!(ask("loginctl", &["show-session"]), ask("loginctl", &whose));
    kills(&settings, &user).then_some((session, user))
}

/// A command prefix that makes a command outlive this login, empty if it would anyway. Enables lingering if
/// needed, and gives `None` if the account may not linger.
pub async fn outliving_logout() -> Option<Vec<String>> {
    let Some((_, user)) = session_killed_at_logout().await else { return Some(Vec::new()) };
    let linger = ["-n", "loginctl", "--no-ask-password", "enable-linger", &user];
    // polkit lets an account do this for itself, but a minimal server has no polkit.
    let lingers = ask("loginctl", &["show-user", &user, "--property=Linger", "--value"]).await == "yes"
        || tool::output("loginctl", &linger[2..]).await.is_ok()
        || (!HAS_TRIED_SUDO.swap(true, Ordering::Relaxed) && tool::output("sudo", &linger).await.is_ok());
    for properties in SCOPE_PROPERTIES.into_iter().filter(|_| lingers) {
        let words =
            [&["systemd-run", "--user", "--scope", "--quiet", "--collect"], properties, &["--"]].concat();
        if tool::output(words[0], &[&words[1..], &["true"]].concat()).await.is_ok() {
            return Some(words.into_iter().map(str::to_owned).collect());
        }
    }
    None
}

/// Whether this process is being ended because its login has, and not because the host shuts down.
pub async fn is_ending_with_login() -> bool {
    let Some((session, _)) = session_killed_at_logout().await else { return false };
    ask("loginctl", &["show-session", &session, "--property=State", "--value"]).await == "closing"
        && ask("systemctl", &["is-system-running"]).await != "stopping"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_of_users_come_before_the_switch() {
        for (settings, killed) in [
            ("KillUserProcesses=no", [false, false]),
            ("KillOnlyUsers=\nKillUserProcesses=yes", [true, false]),
            ("KillUserProcesses=yes\nKillExcludeUsers=eve ada", [false, true]),
            ("KillUserProcesses=no\nKillOnlyUsers=ada", [true, false]),
            ("KillUserProcesses=yes\nKillOnlyUsers=adam", [false, false]),
        ] {
            assert_eq!(["ada", "root"].map(|user| kills(settings, user)), killed, "{settings}");
        }
    }
}
