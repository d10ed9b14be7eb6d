use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "plugin-abi-mismatch",
    severity: Error,
    finds: "NCCL and the plugin share no interface",
    why: "NCCL loads the file, finds no symbol that it knows, and goes on without it.",
    fix: "upgrade whichever of the two is older",
    silent: "The plugin's symbols cannot be read, or this NCCL is not in the table.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (stack, program) in job.programs() {
        let Some(nccl) = program.nccl_version() else { continue };
        let Some(known) = stack::network_interfaces(nccl) else { continue };
        let Some(Library { path, elf, .. }) = &program.network.loaded else { continue };
        let offered = &elf.network_interfaces;
        if !offered.is_empty() && !offered.iter().any(|version| known.contains(version)) {
            let (first, last) = known.into_inner();
            let knows = format!("NCCL {nccl} knows versions {first} to {last} of the network interface");
            report.add(&stack.place, format!("{knows}, and {path} has none of them"));
        }
    }
}
