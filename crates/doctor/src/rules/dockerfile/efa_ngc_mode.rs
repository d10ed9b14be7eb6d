use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "efa-ngc-mode",
    severity: Warning,
    finds: "Installer 1.48 or later on `nvidia/cuda`",
    why: "From 1.48 the installer takes any image with NVIDIA's entry point for an NGC one, and skips \
        packages that a plain CUDA image lacks.",
    fix: "pass --disable-ngc, and with 1.48 also --disable-build-ngc",
    silent: "A flag about NGC is given, or the entry point is removed first.",
    example: r"
==> Dockerfile
 FROM nvidia/cuda:12.8.1-devel-ubuntu22.04
 RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-1.48.0.tar.gz
 RUN tar -xf aws-efa-installer-*.tar.gz && cd aws-efa-installer && \
-    ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify
+    ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify --disable-ngc
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let removes_mark = job.trace.removals.iter().any(|removal| removal.path.starts_with("/opt/nvidia"));
    let stages = efa::stages(job).into_iter().filter(|stage| stage.base.contains("nvidia/cuda"));
    for install in stages.filter_map(|stage| stage.install) {
        if install.version >= Some(stack::FIRST_WITH_NGC_MODE) && !install.may_choose_mode() && !removes_mark
        {
            report.add(&install.run.place(), "the EFA installer will take this CUDA image for an NGC one");
        }
    }
}
