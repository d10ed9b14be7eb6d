use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "untested-nccl",
    severity: Note,
    finds: "NCCL is newer than the plugin was tested with",
    why: "It most likely works, over an older interface and without what is new.",
    fix: "use a newer EFA installer",
    silent: "Only the patch level is newer.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (stack, program) in job.programs() {
        let Some((nccl, ofi)) = program.nccl_version().zip(program.ofi_version()) else { continue };
        if let Some(tested) = stack::tested_nccl(ofi).filter(|tested| tested.minor() < nccl.minor()) {
            let message =
                format!("aws-ofi-nccl {ofi} was tested with NCCL {tested}, and runs here with {nccl}");
            report.add(&stack.place, message);
        }
    }
}
