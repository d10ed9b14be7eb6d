use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "unpinned-efa-installer",
    severity: Warning,
    finds: "The EFA installer's `latest`",
    why: "Each release brings another libfabric and NCCL plugin, and some move their folders. A rebuild \
        then changes the fabric stack unseen.",
    fix: "name a version",
    silent: "The download is checked against a checksum.",
    example: r"
==> Dockerfile
 FROM nvidia/cuda:12.8.1-devel-ubuntu22.04
-RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-latest.tar.gz
+RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-1.47.0.tar.gz
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let commands = &job.trace.commands;
    let checks = |command: &Command| {
        command.has("--checksum")
            || (command.program().starts_with("sha") && (command.has("-c") || command.has("--check")))
    };
    for (index, command) in commands.iter().enumerate() {
        let word =
            command.words.iter().find(|word| word.contains("://") && efa::version_in(word) == Some("latest"));
        if let Some(word) = word.filter(|_| !commands[index..].iter().take(6).any(checks)) {
            let newest = stack::installers()
                .last()
                .map(|installer| format!("name a version, such as {}", installer.version));
            report
                .add(&word.slice_of("latest").place, "the EFA installer is `latest`")
                .also_at(&word.place)
                .fix(newest.unwrap_or_default());
        }
    }
}
