use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "bad-efa-installer",
    severity: Warning,
    finds: "Installer 1.40.0 with its debug packages",
    why: "That install is reported to fail (mosaicml/composer, pull request 3844).",
    fix: "use 1.41.0 or later, or leave out -d",
    silent: "It is another version, or has no debug flag.",
    example: r"
==> Dockerfile
 FROM nvidia/cuda:12.8.1-devel-ubuntu22.04
-RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-1.40.0.tar.gz
+RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-1.41.0.tar.gz
 RUN tar -xf aws-efa-installer-*.tar.gz && cd aws-efa-installer && \
     ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify -d
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for install in efa::installs(&job.trace.commands) {
        if install.version == Some(stack::BAD_WITH_DEBUG)
            && efa::has_flag(install.run, 'd', "--debug-p") == Some(true)
        {
            report.add(&install.run.place(), "EFA installer 1.40.0 fails with its debug packages");
        }
    }
}
