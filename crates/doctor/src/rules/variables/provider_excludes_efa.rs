use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "provider-excludes-efa",
    severity: Error,
    finds: "`FI_PROVIDER` leaves out `efa`",
    why: "libfabric then gives NCCL its TCP provider, or none. NCCL still reports `Using network \
        Libfabric`.",
    fix: "set FI_PROVIDER=efa, or remove it",
    silent: "Nothing shows that the fabric is EFA.",
    example: r"
==> train.sbatch --machine p5.48xlarge <BATCH_SCRIPT>
-export FI_PROVIDER=tcp
+export FI_PROVIDER=efa
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let needs_efa = job.target.is(Fabric::Efa) && job.wants_rdma();
    for (value, reach) in job.fabric_settings("FI_PROVIDER").filter(|_| needs_efa) {
        let names_efa =
            value.trim_start_matches('^').split([',', ';']).any(|name| name.eq_ignore_ascii_case("efa"));
        if names_efa == value.starts_with('^') && !value.is_empty() {
            report
                .add(&value.place, format!("FI_PROVIDER={value} leaves out EFA"))
                .warning_if(reach != Reach::SeveralNodes || job.target.is_guessed);
        }
    }
}
