use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "plugin-folder-mismatch",
    severity: Warning,
    finds: "A variable has the folder of another installer's plugin",
    why: "The plugin moved in installer 1.44, from `/opt/amazon/ofi-nccl/lib/ARCH-linux-gnu` to \
        `/opt/amazon/ofi-nccl/lib`. `/opt/aws-ofi-nccl` is only where source builds go.",
    fix: "use this installer's folder",
    silent: "The right folder is listed too, or the base image or a source build may fill the other. In \
        `LD_LIBRARY_PATH` it is a note, since the installer also tells `ldconfig`.",
    example: r"
==> Dockerfile <EFA_IMAGE>
-ENV NCCL_TUNER_PLUGIN=/opt/aws-ofi-nccl/lib/libnccl-ofi-tuner.so
+ENV NCCL_TUNER_PLUGIN=/opt/amazon/ofi-nccl/lib/libnccl-ofi-tuner.so
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let Some(stage) = efa::stages(job).pop().filter(|stage| stage.is_self_contained) else { return };
    let Some(install) = stage.install.filter(|install| install.has_own_layout()) else { return };
    let Some(version) = install.version else { return };
    let right = stack::plugin_folder(version, "x86_64");
    // Amazon Linux has `lib64` for every version.
    let is_right = |folder: &str| {
        [&*right, "/opt/amazon/ofi-nccl/lib64"]
            .contains(&&*folder.trim_end_matches('/').replace("aarch64", "x86_64"))
    };
    for name in ["LD_LIBRARY_PATH", "NCCL_NET_PLUGIN", "NCCL_TUNER_PLUGIN"] {
        let Some(value) = stage.environment.get(name) else { continue };
        let is_search_path = name == "LD_LIBRARY_PATH";
        let folders: Vec<_> = value
            .split([':', ','])
            .map(|path| if is_search_path { path } else { path.rsplit_once('/').unwrap_or_default().0 })
            .filter(|folder| folder.starts_with("/opt/") && folder.contains("ofi-nccl"))
            .collect();
        let Some(wrong) = folders.first() else { continue };
        if !folders.iter().any(|folder| is_right(folder) || folder.contains(is_unknown)) {
            let finding =
                report.add(&value.place, format!("EFA installer {version} puts nothing in {wrong}"));
            finding.fix(format!("use {right}")).severity = if is_search_path { Note } else { Warning };
        }
    }
}
