use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "plugin-path-unsupported",
    severity: Error,
    finds: "A plugin is named in a way that this NCCL cannot read",
    why: "NCCL up to 2.20, and 2.27 before 2.27.5, put `libnccl-net-` before whatever is given, so a \
        path is never found.",
    fix: "give the plugin's short name, such as `ofi`, and put its folder on the search path",
    silent: "The NCCL that is loaded is another.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (stack, program) in job.programs() {
        if let Some((name, nccl)) = stack.environment.get("NCCL_NET_PLUGIN").zip(program.nccl_version())
            && program.cannot_read(name)
        {
            report.add(&name.place, format!("NCCL {nccl} does not take `{name}` for a plugin's name"));
        }
    }
}
