use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "nvls-disabled",
    severity: Warning,
    finds: "`NCCL_NVLS_ENABLE=0`",
    why: "NVLink SHARP sums inside the NVSwitches. Without it, collectives on Hopper and later GPUs lose \
        much of their bandwidth, and nothing fails to say so.",
    fix: "remove the variable; if it works around a bug, waive this with the reason",
    silent: "The machine has no NVLS, or NCCL is older than 2.18.5.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-export NCCL_NVLS_ENABLE=0
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if job.target.has_nvls == Some(false) || job.nccl_version().is_some_and(|nccl| nccl < Version(2, 18, 5)) {
        return;
    }
    for (value, _) in job.settings("NCCL_NVLS_ENABLE").filter(|(value, _)| *value == "0") {
        report.add(&value.place, "NCCL_NVLS_ENABLE=0 turns off NVLink SHARP");
    }
}
