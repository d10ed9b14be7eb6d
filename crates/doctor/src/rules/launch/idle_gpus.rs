use crate::rules::prelude::*;
use crate::trace::Launch;

pub static RULE: Rule = Rule {
    name: "idle-gpus",
    severity: Warning,
    finds: "torchrun starts fewer processes than a node has GPUs",
    why: "Each process drives one GPU, and the others are paid for and do nothing. \
        `SLURM_NTASKS_PER_NODE` is a common cause, since it must be 1 for torchrun.",
    fix: "set --nproc-per-node to the number of GPUs, as with \"$SLURM_GPUS_ON_NODE\"",
    silent: "`CUDA_VISIBLE_DEVICES` lists no more than that, or another launch in the job may use the rest.",
    example: r#"
==> train.sbatch
 #!/bin/bash
 #SBATCH --nodes=2 --gpus-per-node=8 --ntasks-per-node=1
-srun torchrun --nproc-per-node="$SLURM_NTASKS_PER_NODE" \
+srun torchrun --nproc-per-node="$SLURM_GPUS_ON_NODE" \
   --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint="$HEAD" -m train
"#,
    check,
};

/// The launch with its processes and its node's GPUs, if it is known to leave some of those idle.
fn leaves_idle<'a>(job: &Job, launch: &'a Launch) -> Option<(&'a Launch, u32, u32)> {
    let tasks = match &launch.context.step {
        Some(step) => step.allocation.tasks_per_node.or(job.batch.is_none().then_some(1))?,
        None => 1,
    };
    let processes = launch.processes.as_ref().map_or(Some(1), Text::number)?;
    let gpus = job.gpus_in(&launch.context)?;
    let visible = match &launch.visible_devices {
        Some(list) => list.known()?.split(',').count(),
        None => usize::MAX,
    };
    (processes.saturating_mul(tasks) < gpus && visible > processes as usize)
        .then_some((launch, processes, gpus))
}

fn check(job: &Job, report: &mut Report) {
    for launch in job.trace.launches.iter().filter(|launch| job.gpus_in(&launch.context).is_none()) {
        let has_whole_node =
            launch.context.step.as_ref().is_some_and(|step| step.allocation.options.has("exclusive"));
        let counts_tasks =
            |count: &&Text| *count == "1" && count.place.written().contains("SLURM_NTASKS_PER_NODE");
        if let Some(count) = launch.processes.as_ref().filter(counts_tasks).filter(|_| has_whole_node) {
            report.add(&count.place, "torchrun is given 1 GPU of each whole node");
        }
    }
    let idle: Vec<_> = job.trace.launches.iter().filter_map(|launch| leaves_idle(job, launch)).collect();
    for (launch, processes, gpus) in idle.iter().filter(|_| idle.len() == job.trace.launches.len()) {
        let place = launch.processes.as_ref().map_or(&launch.place, |count| &count.place);
        let finding = report.add(place, format!("torchrun is given {processes} of each node's {gpus} GPUs"));
        if job.batch.is_none() {
            finding.fix(format!("pass --nproc-per-node={gpus}"));
        }
    }
}
