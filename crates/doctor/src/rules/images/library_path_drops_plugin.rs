use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "library-path-drops-plugin",
    severity: Error,
    finds: "The launch's `LD_LIBRARY_PATH` loses the plugin",
    why: "A manifest's value replaces the image's, and does not add to it.",
    fix: "keep the image's folders in it",
    silent: "`ld.so.cache` knows the plugin too.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (stack, program) in job.programs().filter(|(stack, _)| !stack.may_have_more) {
        let Some(plugin) = &program.dropped_plugin else { continue };
        let Some(value) = stack.environment.get("LD_LIBRARY_PATH") else { continue };
        let message = format!("with this LD_LIBRARY_PATH, NCCL no longer loads {}", plugin.describe());
        report.add(&value.place, message).warning_if(stack.is_uncertain);
    }
}
