use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "acs-enabled",
    severity: Warning,
    finds: "PCI bridges have Access Control Services on",
    why: "Traffic between a GPU and its NIC then goes through the CPU, which slows GPUDirect or stalls \
        it.",
    fix: "turn ACS off in the firmware, or with setpci",
    silent: "The host is a virtual machine, which needs it; has no GPU; or the user is not root, and so \
        cannot read it.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if let Some(host) = job.host.as_ref().filter(|host| !host.bridges_with_acs.is_empty()) {
        report.add(&job.place, format!("ACS is on at {}", some_of(&host.bridges_with_acs)));
    }
}
