use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "ib-disabled",
    severity: Error,
    finds: "`NCCL_IB_DISABLE=1`",
    why: "NCCL then leaves InfiniBand and RoCE alone, and uses TCP.",
    fix: "remove the variable",
    silent: "The fabric is EFA, the machine has no RDMA, or a task has `fabric: warn`.",
    example: r"
==> train.sbatch --machine infiniband <BATCH_SCRIPT>
-export NCCL_IB_DISABLE=1
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if !job.wants_rdma() || job.target.is(Fabric::Efa) {
        return;
    }
    for (value, reach) in job.fabric_settings("NCCL_IB_DISABLE").filter(|(value, _)| *value == "1") {
        let is_uncertain =
            reach != Reach::SeveralNodes || job.target.fabric.is_none() || job.may_choose_tcp();
        report.add(&value.place, "NCCL_IB_DISABLE=1 turns off InfiniBand and RoCE").warning_if(is_uncertain);
    }
}
