use crate::environment::Environment;
use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "stale-version-label",
    severity: Note,
    finds: "`NCCL_VERSION` or `AWS_OFI_NCCL_VERSION` disagrees with the binary",
    why: "Nothing reads these but people, who then report and debug the wrong version. They are mostly \
        left over from the base image.",
    fix: "correct the variable, or set it to nothing",
    silent: "Only a suffix such as `-1` differs, or one of several NCCLs has that version.",
    example: r"
==> Dockerfile <EFA_IMAGE>
-ENV AWS_OFI_NCCL_VERSION=1.14.0
+ENV AWS_OFI_NCCL_VERSION=1.18.0
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let mut compare = |environment: &Environment, name: &str, real: Option<(Version, String)>| {
        let label = environment.get(name).and_then(|label| Some((label, Version::parse(label)?)));
        if let Some(((label, said), (version, what))) = label.zip(real) {
            let has_patch = label.matches('.').count() > 1;
            if said.minor() != version.minor() || (has_patch && said != version) {
                report.add(&label.place, format!("{name} says {label}, and {what}"));
            }
        }
    };
    for stack in &job.stacks {
        let Some(program) = stack.programs.first() else { continue };
        let newest = stack.plugin_files.iter().max_by_key(|file| file.elf.ofi);
        let plugin = program.network.loaded.as_ref().filter(|loaded| loaded.is_ofi()).or(newest);
        let real =
            |library: &Library| Some((library.version?, format!("the library is {}", library.describe())));
        compare(&stack.environment, "AWS_OFI_NCCL_VERSION", plugin.and_then(real));
        // The label may be about the system's package, where PyTorch has its own.
        let said = stack.environment.get("NCCL_VERSION").and_then(|label| Version::parse(label));
        let meant = stack.nccl_files.iter().find(|file| file.version == said);
        let nccl = meant.or(program.nccl.as_ref()).or(stack.nccl_files.first());
        compare(&stack.environment, "NCCL_VERSION", nccl.and_then(real));
    }
    if let Some(stage) = efa::stages(job).pop().filter(|stage| stage.is_self_contained) {
        let shipped = stage.install.and_then(|install| install.plugin());
        let real = shipped.map(|version| (version, format!("the EFA installer ships {version}")));
        compare(stage.environment, "AWS_OFI_NCCL_VERSION", real);
    }
}
