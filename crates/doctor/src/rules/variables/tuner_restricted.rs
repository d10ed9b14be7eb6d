use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "tuner-restricted",
    severity: Warning,
    finds: "`NCCL_ALGO` or `NCCL_PROTO`",
    why: "The best algorithm and protocol depend on the size of each message. Naming one takes that \
        choice from NCCL and its tuner. `NCCL_PROTO=simple` was needed on EFA only up to aws-ofi-nccl \
        1.5.",
    fix: "remove the variable",
    silent: "The program is one of nccl-tests, the network is Google's TCPX or TCPXO, or aws-ofi-nccl is \
        1.5 or older.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-export NCCL_PROTO=simple
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if job.target.lacks_rdma || job.ofi_version().is_some_and(|ofi| ofi < Version(1, 6, 0)) {
        return;
    }
    for name in ["NCCL_ALGO", "NCCL_PROTO"] {
        for (value, workload) in job.settings(name).filter(|(value, _)| !value.is_empty()) {
            if !workload.is_benchmark() && job.reach(&workload.context) != Reach::OneNode {
                report.add(&value.place, format!("{name}={value} limits what NCCL may choose"));
            }
        }
    }
}
