use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "network-name-unknown",
    severity: Error,
    finds: "`NCCL_NET=Libfabric` with aws-ofi-nccl before 1.13",
    why: "Those releases answer only to `AWS Libfabric`, and NCCL stops when no network has the name.",
    fix: "set NCCL_NET=\"AWS Libfabric\", which every release answers to",
    silent: "The plugin's version is not known.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let Some(ofi) = job.ofi_version().filter(|ofi| *ofi < Version(1, 13, 0)) else { return };
    let is_new_name = |name: &str| matches!(&*name.to_lowercase(), "libfabric" | "ofi");
    for (value, _) in job.fabric_settings("NCCL_NET").filter(|(value, _)| is_new_name(value)) {
        report.add(&value.place, format!("aws-ofi-nccl {ofi} does not answer to `{value}`"));
    }
}
