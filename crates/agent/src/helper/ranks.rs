//! Starts a task's last command once for each rank. The job's shell starts this, so the ranks
//! inherit the folder, variables and limits that the earlier commands set up.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fabrun_protocol::job::FailedProcess;
use rustix::process::{Pid, WaitOptions, wait};
use serde::{Deserialize, Serialize};

use crate::runner::processes::exit_code;

#[derive(Serialize, Deserialize)]
pub struct RanksPlan {
    pub shell: String,
    pub command: String,
    pub first_rank: u32,
    /// One for each local rank, so that their lines never mix.
    pub terminals: Vec<PathBuf>,
}

impl RanksPlan {
    fn failure_path(plan: &Path) -> PathBuf {
        plan.with_file_name("first-failure.json")
    }

    pub fn first_failure(plan: &Path) -> Option<FailedProcess> {
        serde_json::from_slice(&fs::read(Self::failure_path(plan)).ok()?).ok()
    }
}

/// Exits with the code of the first rank that fails, and leaves it to the runner to end the others.
pub fn run(plan_path: &Path) -> Result<i32> {
    let plan: RanksPlan = serde_json::from_slice(&fs::read(plan_path)?)?;
    let mut running = HashMap::new();
    for (local_rank, terminal) in (0..).zip(&plan.terminals) {
        let rank = plan.first_rank + local_rank;
        let terminal =
            File::options().read(true).write(true).custom_flags(nix::libc::O_NOCTTY).open(terminal)?;
        let mut command = super::job_command(&plan.shell);
        command.args(["-c", &plan.command]);
        command.env("RANK", rank.to_string()).env("LOCAL_RANK", local_rank.to_string());
        let child = command.stdout(terminal.try_clone()?).stderr(terminal).spawn();
        let child = child.with_context(|| format!("cannot start rank {rank}"))?;
        running.insert(Pid::from_child(&child), FailedProcess { rank, local_rank });
    }
    while !running.is_empty() {
        // A background process of an earlier command may be a child too, if the shell replaced itself.
        if let Some((pid, status)) = wait(WaitOptions::empty())?
            && let Some(process) = running.remove(&pid)
            && exit_code(status) != 0
        {
            // On a full disk, the exit code is still reported, without the rank.
            let _ = fs::write(RanksPlan::failure_path(plan_path), serde_json::to_vec(&process)?);
            return Ok(exit_code(status));
        }
    }
    Ok(0)
}
