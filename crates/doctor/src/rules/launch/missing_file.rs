use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "missing-file",
    severity: Error,
    finds: "A script that the launch names is not in the project",
    why: "The job fails at its first second, after its wait in the queue.",
    fix: "correct the name, or add the file",
    silent: "An earlier command may fetch or write it, a test guards its use, or the path is outside the \
        project. It is a warning where an image or `--repo` may supply it.",
    example: r#"
==> train.sbatch
 #!/bin/bash
 #SBATCH --nodes=2
-srun python all_reduce.py
+srun python all-reduce.py
==> all-reduce.py
 print("hello")
"#,
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (path, absence) in &job.trace.missing {
        let message = if absence.is_unsent {
            format!("the task does not send {path}")
        } else {
            format!("{path} is not in the project")
        };
        let finding =
            report.add(&path.place, message).warning_if(!absence.is_certain || job.kind == Kind::Script);
        if absence.is_unsent {
            finding.fix("list it under `files`");
        } else if let Some(meant) = &absence.meant {
            finding.fix(format!("did you mean {meant}?"));
        }
    }
}
