use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "socket-forced",
    severity: Error,
    finds: "`NCCL_NET=Socket`",
    why: "Every byte between the nodes goes over TCP. The job finishes, many times slower.",
    fix: "remove the variable",
    silent: "The same script also runs without it, as a baseline does; the machine has no RDMA; or a task \
        has `fabric: warn`.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-export NCCL_NET=Socket
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let is_socket = |value: &Text| value.eq_ignore_ascii_case("Socket");
    let is_launched = |context: &Context| context.step.is_some() || context.starter == Starter::Launcher;
    let mut trainings = job.trace.workloads.iter().filter(|workload| is_launched(&workload.context));
    let is_always = trainings.all(|workload| workload.environment.get("NCCL_NET").is_some_and(is_socket));
    if !job.wants_rdma() || !is_always {
        return;
    }
    for (value, reach) in job.fabric_settings("NCCL_NET").filter(|(value, _)| is_socket(value)) {
        report
            .add(&value.place, "NCCL_NET=Socket sends all traffic between nodes over TCP")
            .warning_if(reach != Reach::SeveralNodes || job.may_choose_tcp());
    }
}
