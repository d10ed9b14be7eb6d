use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "tuner-missing",
    severity: Warning,
    finds: "aws-ofi-nccl is loaded, and its tuner is not",
    why: "On p5 and later, NCCL's own choice of algorithm is slower for many message sizes. The tuner is \
        a file of its own up to aws-ofi-nccl 1.15, and NCCL before 2.21 loads only one that is named.",
    fix: "set NCCL_TUNER_PLUGIN to the tuner's file, such as libnccl-ofi-tuner.so",
    silent: "aws-ofi-nccl is 1.16 or later and NCCL 2.21 or later; the machine is one that the tuner leaves \
        alone; or it is turned off with `none`.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if !job.may_use_efa() || job.target.name.is_some() && !job.target.is_family(&["p5", "p6"]) {
        return;
    }
    let untuned = job.programs().filter(|(_, program)| program.tuner.loaded.is_none());
    for (stack, program) in untuned.filter(|(stack, _)| !stack.may_have_more) {
        let setting = stack.environment.get("NCCL_TUNER_PLUGIN");
        let has_tuners = program.nccl_version().is_none_or(|nccl| nccl >= Version(2, 19, 0))
            && program.ofi_version() >= Some(Version(1, 9, 0));
        let (place, message) = match setting {
            _ if !has_tuners || !program.tuner.broken.is_empty() => continue,
            Some(name) if name.eq_ignore_ascii_case("none") => continue,
            Some(name) => (&name.place, format!("NCCL_TUNER_PLUGIN={name} finds no tuner")),
            None => (&stack.place, "NCCL finds no tuner for aws-ofi-nccl".into()),
        };
        // With no prefix, its whole name is given, which every NCCL takes.
        let choice = stack.tuner_files.first().map(|file| file.how_to_choose("NCCL_TUNER_PLUGIN", "/"));
        let fix = choice.unwrap_or("use EFA installer 1.43.0 or later, with NCCL 2.21 or later".into());
        report.add(place, message).fix(fix);
    }
}
