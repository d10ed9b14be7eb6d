use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "shadowed-libfabric",
    severity: Warning,
    finds: "A distribution's libfabric wins over AWS's",
    why: "Without support for EFA and CUDA, the plugin uses TCP or copies through host memory.",
    fix: "put /opt/amazon/efa/lib first in LD_LIBRARY_PATH, or remove the other package",
    silent: "The one that is loaded supports both.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (stack, program) in job.programs().filter(|(stack, _)| stack.has_aws_libfabric) {
        let Some(library) = &program.libfabric else { continue };
        let has_efa = library.elf.needed.iter().any(|name| name.starts_with("libefa."));
        let is_able = has_efa && library.elf.mentions_cuda;
        if !library.path.starts_with("/opt/amazon/") && !is_able {
            report.add(&stack.place, format!("the plugin loads {}, and not AWS's libfabric", library.path));
        }
    }
}
