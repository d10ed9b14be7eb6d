use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "fatal-efa-variable",
    severity: Error,
    finds: "`FI_EFA_MTU_SIZE`, `FI_EFA_TX_IOV_LIMIT` or `FI_EFA_RX_IOV_LIMIT`",
    why: "libfabric has dropped these, and aborts at start if one is set.",
    fix: "remove the variable",
    silent: "The image's aws-ofi-nccl is older than 1.9, and so likely its libfabric too.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-export FI_EFA_MTU_SIZE=8192
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if job.ofi_version().is_some_and(|ofi| ofi < Version(1, 9, 0)) {
        return;
    }
    for name in ["FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"] {
        for (value, _) in job.fabric_settings(name).filter(|_| job.target.is(Fabric::Efa)) {
            report.add(&value.place, format!("{name} makes libfabric abort"));
        }
    }
}
