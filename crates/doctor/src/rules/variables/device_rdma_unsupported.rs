use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "device-rdma-unsupported",
    severity: Error,
    finds: "`FI_EFA_USE_DEVICE_RDMA=1` on g5",
    why: "g5's EFA cannot do RDMA reads, and libfabric aborts when it is told to use them.",
    fix: "remove the variable; aws-ofi-nccl has chosen by itself since 1.7",
    silent: "The machine is another, or is not known.",
    example: r"
==> train.sbatch --machine g5.48xlarge <BATCH_SCRIPT>
-export FI_EFA_USE_DEVICE_RDMA=1
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let settings = job.fabric_settings("FI_EFA_USE_DEVICE_RDMA").filter(|_| job.target.is_family(&["g5."]));
    for (value, _) in settings.filter(|(value, _)| is_on(value)) {
        report.add(&value.place, "FI_EFA_USE_DEVICE_RDMA asks for RDMA, which g5 does not have");
    }
}
