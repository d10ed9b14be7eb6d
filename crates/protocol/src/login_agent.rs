//! What the server asks of the login agent, which runs on a Slurm login node. Both are one release. Each
//! frame has a number that its answer repeats. Paths are relative to the agent's folder.

use serde::{Deserialize, Serialize};

use crate::job::Variables;

/// For how long `Await` waits.
pub const AWAIT_SECONDS: u64 = 2 * crate::allocation::BEAT_SECONDS + 2;

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// Runs one of Slurm's commands, with the payload as its input.
    Run {
        words: Vec<String>,
        env: Variables,
    },
    /// Runs `sbatch` on the payload, unless a call for this folder already has. An `env` that has a `PATH`
    /// replaces the login agent's environment.
    Submit {
        folder: String,
        job_name: String,
        options: Vec<String>,
        env: Variables,
    },
    /// Gives the job that `Submit` made, if it did.
    Find {
        folder: String,
        job_name: String,
    },
    Write {
        path: String,
        offset: u64,
    },
    Read {
        path: String,
        offset: u64,
        length: u64,
    },
    /// Gives the whole file once it is not the payload, or after a while. It looks less often the longer
    /// the file has been quiet.
    Await {
        path: String,
        quiet_seconds: u64,
    },
    Remove {
        folders: Vec<String>,
    },
}

/// With output, a file's bytes, or a job's number as the payload.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The first frame.
    Hello(Site),
    Done,
    Missing,
    /// A command's own words.
    Refused(String),
    Failed(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Site {
    /// The agent's folder, as an absolute path.
    pub root: String,
    /// The script there that starts this version of fabrun.
    pub starter: String,
    /// Unset if Slurm's commands were not found.
    pub srun: Option<String>,
    pub uid: u32,
}

/// Whether a user's variable is passed on to `sbatch`. Other Slurm variables would filter what `squeue`
/// shows, or change the job's tasks.
pub fn is_for_sbatch(name: &str) -> bool {
    let settings = ["ACCOUNT", "QOS", "PARTITION", "RESERVATION", "TIMELIMIT", "CONSTRAINT", "WCKEY"];
    name.starts_with("SLURM_CONF")
        || name.strip_prefix("SBATCH_").is_some_and(|setting| settings.contains(&setting))
}
