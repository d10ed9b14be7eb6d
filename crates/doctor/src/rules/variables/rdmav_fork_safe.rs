use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "rdmav-fork-safe",
    severity: Warning,
    finds: "`RDMAV_FORK_SAFE` on EFA",
    why: "AWS advises against it. Current kernels and libfabric keep registered memory safe across \
        `fork` by themselves, and the variable makes rdma-core use an older and slower way.",
    fix: "remove the variable",
    silent: "Nothing shows that the fabric is EFA.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
 export FI_PROVIDER=efa
-export RDMAV_FORK_SAFE=1
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for name in ["RDMAV_FORK_SAFE", "RDMAV_HUGEPAGES_SAFE"] {
        for (value, _) in job.fabric_settings(name).filter(|_| job.target.is(Fabric::Efa)) {
            report.add(&value.place, format!("{name} should not be set on EFA"));
        }
    }
}
