use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "wrong-net-plugin",
    severity: Error,
    finds: "`NCCL_NET_PLUGIN` is `spcx` or `none` on EFA",
    why: "NVIDIA's PyTorch images default to their own plugin, which knows nothing of EFA, so NCCL falls \
        back to TCP.",
    fix: "set NCCL_NET_PLUGIN=ofi",
    silent: "Nothing shows that the fabric is EFA, or the launch sets another.",
    example: r"
==> train.sbatch --machine p5.48xlarge <BATCH_SCRIPT>
-export NCCL_NET_PLUGIN=spcx
+export NCCL_NET_PLUGIN=ofi
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let needs_efa = job.target.is(Fabric::Efa) && job.wants_rdma();
    let settings = job.fabric_settings("NCCL_NET_PLUGIN");
    for (value, _) in settings.filter(|(value, _)| needs_efa && efa::is_not_for_efa(value)) {
        report.add(&value.place, format!("NCCL_NET_PLUGIN={value} leaves NCCL with no plugin for EFA"));
    }
}
