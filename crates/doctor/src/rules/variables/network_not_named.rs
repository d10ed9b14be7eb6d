use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "network-not-named",
    severity: Note,
    finds: "`NCCL_NET` is not set on EFA",
    why: "With the network named, NCCL fails to start when that network is missing. Without it, NCCL \
        falls back to TCP.",
    fix: "set NCCL_NET=\"AWS Libfabric\" and FI_PROVIDER=efa",
    silent: "The machine is not known; an image or a file that is not read may set it; or it is a task, which \
        fabrun monitors. On InfiniBand and RoCE, a name would turn NVIDIA's own plugins off.",
    example: r"
==> train.sbatch --machine efa <BATCH_SCRIPT>
+export NCCL_NET='AWS Libfabric' FI_PROVIDER=efa
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if job.target.fabric != Some(Fabric::Efa) || job.target.is_guessed {
        return;
    }
    let is_unnamed = |workload: &Workload| {
        let environment = &workload.environment;
        job.reach(&workload.context) == Reach::SeveralNodes
            && !environment.may_have_more
            && environment.get("NCCL_NET").is_none()
    };
    if matches!(job.kind, Kind::Batch | Kind::Kubernetes) && job.trace.workloads.iter().all(is_unnamed) {
        report.add(&job.place, "nothing stops NCCL from falling back to TCP");
    }
}
