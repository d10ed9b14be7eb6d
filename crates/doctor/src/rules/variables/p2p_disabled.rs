use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "p2p-disabled",
    severity: Warning,
    finds: "`NCCL_P2P_DISABLE=1` or `NCCL_SHM_DISABLE=1`",
    why: "GPUs of one node then talk through host memory or the NIC, and not over NVLink.",
    fix: "remove the variable",
    silent: "The program is one of nccl-tests, which is how NICs are tested; a node has one GPU; or the \
        machine has no NVLink.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-export NCCL_P2P_DISABLE=1
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if job.target.is_family(&["g5", "g6"]) {
        return;
    }
    for name in ["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"] {
        for (value, workload) in job.settings(name).filter(|(value, _)| *value == "1") {
            let context = &workload.context;
            let has_peers = job.gpus_in(context) != Some(1) && job.reach(context) != Reach::OneNode;
            if has_peers && !workload.is_benchmark() {
                report
                    .add(&value.place, format!("{name}=1 turns off a fast path between the GPUs of a node"));
            }
        }
    }
}
