//! Nodes on the server's own machine. They share its CPUs and memory, and divide its GPUs.

use std::net::Ipv4Addr;

use fabrun_protocol::api::Submission;
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::placement::{PlacedNode, Placement};
use fabrun_spec::{Launch, Problem, Runtime, Task};

use super::{Decision, LocalCapacity, host_notes, node_on};
use crate::{count, fabric, fit, gpus};

/// Each takes one address of 127.0.0.0/24.
const MAX_LOCAL_NODES: usize = 250;

impl LocalCapacity<'_> {
    pub(super) fn place(
        &mut self,
        run: &str,
        submission: &Submission,
        inventory: &Inventory,
    ) -> Result<Decision, Problem> {
        let task = &submission.task;
        let node_count = task.node_count() as usize;
        let runtime = if task.image.is_some() { Runtime::Docker } else { Runtime::Process };
        check_local_gang(task, runtime)?;
        fit::resources(task, inventory)?;
        fit::runtime(task, inventory, runtime)?;
        let visible = gpus::visible(&inventory.gpus, submission.local_gpus.as_deref());
        fit::gpus(task, inventory, &visible, node_count).map(drop)?;

        if let Some((port, owner)) =
            task.ports.iter().find_map(|port| self.ports_taken.get_key_value(&port.container_port))
        {
            return Ok(Decision::Busy(format!("port {port} of this machine is in use by {owner}")));
        }
        let (free, taken): (Vec<_>, Vec<_>) =
            visible.iter().cloned().partition(|gpu| !self.gpus_taken.contains_key(&gpu.index));
        let mut owners: Vec<_> = taken.iter().map(|gpu| self.gpus_taken[&gpu.index].as_str()).collect();
        owners.sort_unstable();
        owners.dedup();
        let in_use = format!(
            "{} of this machine's {} are in use by {}",
            taken.len(),
            count(visible.len(), "GPU"),
            owners.join(", ")
        );
        let Ok(shares) = fit::gpus(task, inventory, &free, node_count).map(Vec::from_iter) else {
            self.gpus_taken.extend(free.iter().map(|gpu| (gpu.index, format!("{run} (ahead in the queue)"))));
            return Ok(Decision::Busy(in_use));
        };

        let mut notes: Vec<_> = host_notes("this machine", task, inventory).collect();
        let declined = task.resources.gpu.as_ref().is_some_and(|gpu| gpu.count.max == Some(0));
        if shares[0].is_empty() && !visible.is_empty() && !declined {
            let why =
                if taken.is_empty() { "there is not one that fits for each".to_owned() } else { in_use };
            notes.push(format!("the nodes get no GPU, because {why}"));
        }
        if runtime == Runtime::Process {
            notes.extend(fit::process_notes(task));
            if let Some(folder) = task.working_dir.as_ref().filter(|_| node_count > 1) {
                notes.push(format!("the local nodes share `working_dir` {folder}"));
            }
        }
        self.gpus_taken.extend(shares.iter().flatten().map(|gpu| (gpu.index, run.to_owned())));
        self.ports_taken.extend(task.ports.iter().map(|port| (port.container_port, run.to_owned())));
        // Ray takes 127.0.0.1 to mean the machine's outside address.
        let first_address = if task.launch == Some(Launch::Ray) { 2 } else { 1 };
        let nodes = shares.into_iter().enumerate().map(|(rank, gpus)| PlacedNode {
            name: format!("local-{rank}"),
            address: Ipv4Addr::new(127, 0, 0, rank as u8 + first_address).into(),
            interface: Some("lo".into()),
            gpus,
            ..node_on(inventory)
        });
        let mut placement = Placement {
            fleet: None,
            runtime,
            nodes: nodes.collect(),
            notes,
            cloud: None,
            fabric: None,
            policy: None,
            scheduled: None,
            node_timeout_seconds: None,
        };
        fabric::equip(&mut placement, task, &vec![inventory; node_count]);
        Ok(Decision::Place(placement))
    }
}

fn check_local_gang(task: &Task, runtime: Runtime) -> Result<(), Problem> {
    if task.node_count() as usize > MAX_LOCAL_NODES {
        return Err(
            Problem::new(format!("runs at most {MAX_LOCAL_NODES} local nodes"), "lower `nodes`").at("nodes")
        );
    }
    if runtime == Runtime::Process && task.node_count() > 1 && fit::has_fixed_checkout(task) {
        let message = "cannot give each local node its own copy of `repos` at one absolute path";
        return Err(Problem::new(message, "use a relative path and no `working_dir`").at("repos"));
    }
    Ok(())
}
