use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "gpu-binding",
    severity: Warning,
    finds: "`--gpus-per-task=1`, with the device from `SLURM_LOCALID`",
    why: "Each task then sees only its own GPU, as device 0. Any other number is invalid, and NCCL \
        cannot reach the other GPUs directly.",
    fix: "ask with --gpus-per-node",
    silent: "Binding is turned off, or a node has one task.",
    example: r"
==> train.sbatch
 #!/bin/bash
-#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-task=1
+#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-node=8
 srun bash -c 'LOCAL_RANK=$SLURM_LOCALID /opt/app/train'
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let workloads = job.trace.workloads.iter();
    let of_variables =
        workloads.filter_map(|workload| Some((workload.environment.get("LOCAL_RANK")?, &workload.context)));
    let devices = job.trace.devices.iter().map(|(device, context)| (device, context)).chain(of_variables);
    for (_, context) in devices.filter(|(device, _)| *device == LOCAL_RANK) {
        let Some(allocation) = context.step.as_ref().map(|step| &step.allocation) else { continue };
        let options = &allocation.options;
        let is_unbound = options.may_have_more
            || options.has("gpu-bind")
            || options.has("tres-bind")
            || allocation.tasks_per_node == Some(1);
        let Some(request) = options.get("gpus-per-task") else { continue };
        if request.rsplit(':').next() == Some("1") && !is_unbound {
            report.add(&request.place, "each task sees one GPU, and chooses its device by SLURM_LOCALID");
        }
    }
}
