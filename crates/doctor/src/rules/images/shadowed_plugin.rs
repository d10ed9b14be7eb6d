use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "shadowed-plugin",
    severity: Warning,
    finds: "An older plugin wins over a newer one",
    why: "A base image often brings a plugin of its own. If the search finds that one first, the plugin \
        that was installed for this hardware is never loaded.",
    fix: "remove the base image's plugin, and run ldconfig",
    silent: "The one that is loaded is the newest.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (stack, program) in job.programs().filter(|_| job.may_use_efa()) {
        let plugins = stack.plugin_files.iter().filter(|file| file.is_ofi());
        let Some(newest) = plugins.max_by_key(|file| file.elf.ofi) else { continue };
        let loses = |loaded: &&Library| loaded.elf.ofi.is_some_and(|version| Some(version) < newest.elf.ofi);
        let is_chosen = stack.environment.get("NCCL_NET_PLUGIN").is_some();
        let is_foreign = |loaded: &&Library| !loaded.is_ofi() && job.target.is(Fabric::Efa) && !is_chosen;
        let network = program.network.loaded.as_ref().filter(|loaded| loses(loaded) || is_foreign(loaded));
        if let Some(loaded) = network.or(program.tuner.loaded.as_ref().filter(loses)) {
            let mut fix = newest.how_to_choose("NCCL_NET_PLUGIN", "libnccl-net");
            if loaded.is_ofi() {
                let folder = loaded.path.rsplit_once('/').unwrap_or_default().0;
                fix = format!("remove the plugin in {folder} and run ldconfig; then {fix}");
            }
            let message = format!("NCCL loads {}, and not {}", loaded.describe(), newest.describe());
            report.add(&stack.place, message).fix(fix);
        }
    }
}
