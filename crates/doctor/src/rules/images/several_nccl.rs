use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "several-nccl",
    severity: Note,
    finds: "The image has NCCL in more than one version",
    why: "A PyTorch wheel loads its own NCCL whatever `LD_LIBRARY_PATH` says, and other programs load \
        the system's. nccl-tests may then measure a library that training never uses.",
    fix: "keep one version; LD_PRELOAD is the only variable that overrides a wheel's",
    silent: "The copies have the same version.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for stack in &job.stacks {
        let mut others: Vec<_> = stack.nccl_files.iter().collect();
        if others.iter().all(|file| file.elf.nccl == others[0].elf.nccl) {
            continue;
        }
        let mut parts = Vec::new();
        for program in &stack.programs {
            let Some(nccl) = &program.nccl else { continue };
            others.retain(|file| file.path != nccl.path);
            let who = if program.is_spare { "a PyTorch that is not on the PATH" } else { program.name };
            parts.push(format!("{who} loads {}", nccl.describe()));
        }
        let not = if parts.is_empty() { "" } else { "not " };
        parts.extend(others.iter().map(|file| format!("{not}{}", file.describe())));
        report.add(&stack.place, format!("there are several NCCLs: {}", parts.join("; ")));
    }
}
