use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "nic-errors-rising",
    severity: Warning,
    finds: "An RDMA port's error counters rise while they are watched",
    why: "A link that loses packets slows every collective, and may time one out.",
    fix: "check the cable and the switch port",
    silent: "The counters are not zero, and stand still for the second that they are watched.",
    example: "",
    check,
};

fn check(job: &Job, report: &mut Report) {
    if let Some(host) = job.host.as_ref().filter(|host| !host.rising_errors.is_empty()) {
        report.add(&job.place, format!("errors are rising: {}", some_of(&host.rising_errors)));
    }
}
