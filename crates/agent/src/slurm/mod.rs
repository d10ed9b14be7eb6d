//! A Slurm job needs no server: it may start, and end, while the laptop that submitted it sleeps.
//!
//! The batch script is the gang coordinator. It starts a node task on each node with `srun`, and they talk
//! over that command's standard streams. Spools and statuses go to a folder that the nodes share with the
//! login node, where the login agent reads them for the server.

pub mod coordinator;
pub mod login_agent;
pub mod node_task;
mod submit;
mod wire;

use anyhow::{Context, Result};
use fabrun_host::sealed::Key;
use fabrun_plan::schedulers::slurm::Order;
use fabrun_protocol::allocation::{ORDER_KEY, SEALED_ORDER};

use crate::folders::HostFolder;

/// Holds the number of the one job that may run from a folder.
const CLAIM: &str = "claim";

fn open_order(folder: &HostFolder) -> Result<Order> {
    let path = folder.path().join(SEALED_ORDER);
    let mut sealed = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let hex = std::env::var(ORDER_KEY).with_context(|| format!("Slurm did not pass on {ORDER_KEY}"))?;
    let key = Key::from_hex(&hex)?;
    Ok(serde_json::from_slice(key.open(SEALED_ORDER, &mut sealed).context("the job's order is damaged")?)?)
}
