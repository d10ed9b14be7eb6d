use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "hidden-export",
    severity: Warning,
    finds: "The image's own value replaces an exported variable",
    why: "Under Pyxis, an image's `ENV` wins over the script's exports unless `--container-env` lists \
        them.",
    fix: "add its name to --container-env",
    silent: "The image is not among the targets, or the two values are the same.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (name, exported, theirs) in job.trace.steps.iter().flat_map(|step| &step.hidden) {
        // A search path that is exported for the host's sake is rightly left behind.
        if !name.ends_with("PATH") && !name.starts_with("SLURM_") && exported.known().is_some() {
            report
                .add(&exported.place, format!("in the container, {name} is the image's `{theirs}`"))
                .fix(format!("pass --container-env={name}"));
        }
    }
}
