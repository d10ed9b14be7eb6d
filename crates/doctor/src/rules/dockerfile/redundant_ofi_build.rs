use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "redundant-ofi-build",
    severity: Note,
    finds: "aws-ofi-nccl is built beside an installer that ships it",
    why: "The image then has two plugins, and the order of the search path decides which one NCCL loads.",
    fix: "use the installer's plugin, or pass --skip-plugin to the installer",
    silent: "The installer is older than 1.38, or has `--skip-plugin` or `--minimal`.",
    example: r"
==> Dockerfile <EFA_IMAGE>
-RUN git clone -b v1.18.0 https://github.com/aws/aws-ofi-nccl && make -C aws-ofi-nccl install
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for stage in efa::stages(job) {
        let Some((install, build)) = stage.install.zip(stage.plugin_build) else { continue };
        if install.ships_plugin() == Some(true) {
            let shipped = install.plugin().map_or("it".to_owned(), |version| version.to_string());
            let message =
                format!("aws-ofi-nccl is built from source, and the EFA installer ships {shipped} too");
            report.add(&build.place(), message);
        }
    }
}
