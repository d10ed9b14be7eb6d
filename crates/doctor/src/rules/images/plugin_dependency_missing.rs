use crate::image::stack::Broken;
use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "plugin-dependency-missing",
    severity: Error,
    finds: "A plugin is found and cannot be loaded",
    why: "NCCL takes a plugin that fails to load as it takes one that is absent.",
    fix: "install the library, and put its folder in LD_LIBRARY_PATH or run ldconfig",
    silent: "Only the driver's libraries are missing, which the container runtime brings; or another plugin \
        loads.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (stack, program) in job.programs().filter(|(stack, _)| !stack.may_have_more) {
        let is_needed = job.target.is(Fabric::Efa) || stack.environment.get("NCCL_NET_PLUGIN").is_some();
        for (plugin, is_needed) in [(&program.network, is_needed), (&program.tuner, false)] {
            for Broken { path, missing } in
                plugin.broken.iter().filter(|_| plugin.loaded.is_none() && (is_needed || job.may_use_efa()))
            {
                let message = if missing.is_empty() {
                    format!("{path} is not a library")
                } else {
                    format!("{path} needs {}, which is not found", missing.join(" and "))
                };
                report.add(&stack.place, message).warning_if(!is_needed || stack.is_uncertain);
            }
        }
    }
}
