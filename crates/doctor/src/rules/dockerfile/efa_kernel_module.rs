use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "efa-kernel-module",
    severity: Error,
    finds: "The EFA installer runs without `--skip-kmod`",
    why: "It then tries to build the kernel module, which is the host's business, and the build fails.",
    fix: "pass --skip-kmod",
    silent: "Its flags come from a variable that is not known.",
    example: r"
==> Dockerfile
 FROM nvidia/cuda:12.8.1-devel-ubuntu22.04
 RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-1.47.0.tar.gz
 RUN tar -xf aws-efa-installer-*.tar.gz && cd aws-efa-installer && \
-    ./efa_installer.sh -y
+    ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for run in job.trace.commands.iter().filter(|run| job.kind == Kind::Build && efa::is_installer(run)) {
        if efa::has_flag(run, 'k', "--skip-kmod") == Some(false) {
            let place = &run.words[0].place;
            let finding = report.add(place, "the EFA installer would build a kernel module in a container");
            // A script of its own may also be run on hosts, and in the exec form a word ends at a quote.
            if place.written().ends_with("efa_installer.sh")
                && place.file.name == job.place.file.name
                && place.file.text[place.span.end..].starts_with([' ', '\t'])
            {
                finding.edit(Edit::Replace(vec![(place.span.end..place.span.end, " --skip-kmod".into())]));
            }
        }
    }
}
