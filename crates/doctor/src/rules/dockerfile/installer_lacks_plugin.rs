use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "installer-lacks-plugin",
    severity: Error,
    finds: "An installer before 1.38, and no aws-ofi-nccl",
    why: "Those releases have libfabric and no NCCL plugin, so NCCL cannot use EFA and falls back to \
        TCP.",
    fix: "use installer 1.38.0 or later",
    silent: "The plugin is built from source, or the base image may have it.",
    example: r"
==> Dockerfile
 FROM nvidia/cuda:12.8.1-devel-ubuntu22.04
-RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-1.37.0.tar.gz
+RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-1.47.0.tar.gz
 RUN tar -xf aws-efa-installer-*.tar.gz && cd aws-efa-installer && \
     ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if let Some(stage) = efa::stages(job).pop().filter(|stage| stage.is_self_contained && stage.has_cuda)
        && let Some(install) = stage.install
        && let Some(version) = install.version.filter(|version| *version < stack::FIRST_WITH_PLUGIN)
    {
        let message = format!("EFA installer {version} has no NCCL plugin, and none is built");
        let may_build_it = job.trace.commands.iter().any(|command| command.program() == "make");
        report.add(&install.run.place(), message).warning_if(may_build_it);
    }
}
