use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "unread-variable",
    severity: Note,
    finds: "`NCCL_TIMEOUT`",
    why: "Neither NCCL nor PyTorch reads it, so the timeout is still the default.",
    fix: "pass `timeout` to init_process_group",
    silent: "Python that the launch leads to reads it.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-export NCCL_TIMEOUT=1800
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let is_read = job.trace.modules.iter().any(|module| module.written().contains("NCCL_TIMEOUT"));
    for (value, _) in job.settings("NCCL_TIMEOUT").filter(|_| !is_read) {
        report.add(&value.place, "NCCL does not read NCCL_TIMEOUT");
    }
}
