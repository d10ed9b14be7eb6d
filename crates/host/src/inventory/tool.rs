//! Runs the programs that an inventory asks, any of which may be missing or may hang.

use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

/// Without persistence mode, eight GPUs take several seconds to answer.
pub const TIMEOUT: Duration = Duration::from_secs(20);

pub enum ToolError {
    Absent,
    Hung,
    /// It failed, with this output.
    Failed(String),
}

pub async fn output(program: &str, arguments: &[&str]) -> Result<String, ToolError> {
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
    let output = match tokio::time::timeout(TIMEOUT, command.output()).await {
        Ok(Ok(output)) => output,
        Ok(Err(error)) if error.kind() == ErrorKind::NotFound => return Err(ToolError::Absent),
        Ok(Err(error)) => return Err(ToolError::Failed(format!("it cannot be run: {error}"))),
        Err(_) => return Err(ToolError::Hung),
    };
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        Ok(text)
    } else {
        Err(ToolError::Failed(format!("{text}\n{}", String::from_utf8_lossy(&output.stderr))))
    }
}
