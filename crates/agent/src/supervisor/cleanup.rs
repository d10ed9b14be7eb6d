//! Cleans up after a job whose supervisor was killed.

use std::time::Duration;

use fabrun_host::docker;
use fabrun_protocol::job::JobId;
use rustix::process::{Signal, getpid, kill_process};

use super::container;
use crate::folders::JobFolder;
use crate::runner::{inputs, processes};

/// Enough to catch what the processes fork while they are being killed.
const ROUNDS: usize = 20;
const CREATION_TIME: Duration = Duration::from_secs(2);

/// Kills the job's processes wherever they are in the tree, and says whether it found any.
pub fn kill_marked(job: JobId) -> bool {
    let mark = processes::mark(job).to_string();
    let marked = processes::all_ids().filter(|pid| {
        let limits =
            std::fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_pid())).unwrap_or_default();
        let soft_limit =
            limits.lines().find_map(|line| line.strip_prefix("Max file locks")?.split_whitespace().next());
        soft_limit == Some(&mark) && *pid != getpid()
    });
    marked.filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).count() > 0
}

/// The supervisor was the root of the process tree, so the job's processes are now found by their mark.
pub async fn clean_up(job: &JobFolder) {
    for _ in 0..ROUNDS {
        if !kill_marked(job.id) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let remove_container = async {
        if let Ok(docker) = docker::connect().await {
            let _ = container::remove(&docker, job).await;
        }
    };
    let _ = tokio::time::timeout(Duration::from_secs(30), remove_container).await;
    let (private, run) = (job.private(), job.id.run);
    let _ = tokio::task::spawn_blocking(move || inputs::release(&private, run)).await;
    job.retire_work();
    let host = job.host.clone();
    // Docker may still be creating it, for the supervisor that asked.
    tokio::spawn(async move {
        tokio::time::sleep(CREATION_TIME).await;
        container::remove_orphans(&host).await;
    });
}
