use crate::rules::prelude::*;
use crate::trace::Starter;

pub static RULE: Rule = Rule {
    name: "socket-forced",
    severity: Error,
    finds: "`NCCL_NET=Socket`",
    why: "Every byte between the nodes goes over TCP. The job finishes, many times slower.",
    fix: "remove the variable",
    silent: "The same script also runs without it, as a baseline does; the machine has no RDMA; or a task \
        has `fabric: warn`.",
    example: r"
==> train.sbatch
 #!/bin/bash
 #SBATCH --nodes=2 --gpus-per-node=8
-export NCCL_NET=Socket
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let is_socket = |value: &Text| value.eq_ignore_ascii_case("Socket");
    let mut trainings =
        job.trace.workloads.iter().filter(|workload| {
            workload.context.step.is_some() || workload.context.starter == Starter::Launcher
        });
    if !job.wants_rdma()
        || trainings.any(|workload| !workload.environment.get("NCCL_NET").is_some_and(is_socket))
    {
        return;
    }
    for (value, reach) in job.fabric_settings("NCCL_NET").filter(|(value, _)| is_socket(value)) {
        report
            .add(&value.place, "NCCL_NET=Socket sends all traffic between nodes over TCP")
            .warning_if(reach != Reach::SeveralNodes || job.may_choose_tcp());
    }
}
