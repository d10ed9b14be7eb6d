use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "weak-shell-flags",
    severity: Note,
    finds: "`set -e` alone",
    why: "A misspelled variable is then empty and a failure inside a pipeline goes unseen, so `train | \
        tee log` succeeds when training fails.",
    fix: "write `set -euo pipefail`",
    silent: "The script also has `set -u` or `pipefail`.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-set -e
+set -euo pipefail
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for script in job.trace.scripts.iter().filter(|script| !script.is_stricter && job.is_entry_point()) {
        if let Some(place) = script.exits_on_error.as_ref().filter(|_| script.start.file.path.is_some()) {
            let finding = report.add(place, "`set -e` misses unset variables and failures in pipelines");
            if script.start.written().ends_with("/sh") {
                finding.fix("write `set -eu`");
            }
        }
    }
}
