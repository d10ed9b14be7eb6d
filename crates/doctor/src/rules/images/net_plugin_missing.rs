use crate::efa::is_not_for_efa;
use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "net-plugin-missing",
    severity: Error,
    finds: "The network plugin that is named, or that EFA needs, is not found",
    why: "NCCL never tries the default name once another is set. It goes on to InfiniBand and then to \
        TCP, and says so only at `INFO`.",
    fix: "name a plugin that is on the search path",
    silent: "Another name in the list is found, or a mount or a variable that is not known may supply it. \
        It is a warning where a file that is not read may change the variables.",
    example: r"
==> Dockerfile <EFA_IMAGE>
-ENV NCCL_NET_PLUGIN=aws-ofi
+ENV NCCL_NET_PLUGIN=ofi
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (stack, program) in job.programs().filter(|(stack, _)| !stack.may_have_more && !job.target.has_gib())
    {
        let (network, setting) = (&program.network, stack.environment.get("NCCL_NET_PLUGIN"));
        let is_efa = job.target.is(Fabric::Efa) && job.wants_rdma();
        let is_explained = !network.broken.is_empty()
            || program.dropped_plugin.is_some()
            || setting.is_some_and(|name| program.cannot_read(name) || (is_efa && is_not_for_efa(name)));
        let is_turned_off =
            setting.is_some_and(|name| matches!(&*name.to_lowercase(), "" | "none" | "static_plugin"));
        let has_nccl = !stack.nccl_files.is_empty() || program.nccl.is_some();
        let has_ofi = stack.plugin_files.iter().any(Library::is_ofi);
        let (place, message) = match (&network.loaded, setting) {
            _ if is_explained => continue,
            (Some(loaded), _) if is_efa && is_not_for_efa(&loaded.path) && !has_ofi => {
                (&stack.place, format!("NCCL loads {}, which cannot use EFA", loaded.path))
            }
            (None, Some(name)) if !is_turned_off => (
                &name.place,
                format!("NCCL_NET_PLUGIN={name} finds no plugin; NCCL tries {}", network.tried.join(" and ")),
            ),
            (None, _) if is_efa && (has_nccl || !job.target.is_guessed) => {
                (&stack.place, "NCCL loads no network plugin, so it cannot use EFA".into())
            }
            _ => continue,
        };
        let usable = stack.plugin_files.iter().filter(|file| !is_efa || !is_not_for_efa(&file.path));
        let best = usable.max_by_key(|file| file.version);
        let install = if is_efa {
            "run the EFA installer in the image"
        } else {
            "install the plugin, or remove NCCL_NET_PLUGIN"
        };
        let fix = best.map_or(install.into(), |file| file.how_to_choose("NCCL_NET_PLUGIN", "libnccl-net"));
        let is_uncertain = stack.is_uncertain || (!has_nccl && setting.is_none());
        report.add(place, message).fix(fix).warning_if(is_uncertain);
    }
    // Without the image, what the installer ships is all that there is.
    if let Some(stage) = efa::stages(job).pop()
        && (stage.is_self_contained || stage.replaces_base_plugin)
        && let Some(install) = stage.install.filter(|install| install.has_own_layout())
        && let Some(plugin) = install.plugin()
        && let Some(name) = stage.environment.get("NCCL_NET_PLUGIN")
        && (name == "aws-ofi" || (name == "ofi" && plugin < Version(1, 15, 0)))
    {
        let fix = if plugin < Version(1, 15, 0) { "remove the variable" } else { "set NCCL_NET_PLUGIN=ofi" };
        let message = format!("the installer's aws-ofi-nccl {plugin} has no libnccl-net-{name}.so");
        report.add(&name.place, message).fix(fix).warning_if(!stage.is_self_contained);
    }
}
