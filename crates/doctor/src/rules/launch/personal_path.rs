use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "personal-path",
    severity: Note,
    finds: "Someone's home folder is written in",
    why: "It works for that person alone.",
    fix: "use a variable, or a folder that the team shares",
    silent: "The account is an image's or a cloud's own, such as `ubuntu`.",
    example: r#"
==> train.sbatch <BATCH_SCRIPT>
-cd /home/ada/project
+cd "$PROJECT_DIR"
 srun /opt/app/train
"#,
    check,
};

fn check(job: &Job, report: &mut Report) {
    for word in job.trace.home_paths.iter().filter(|_| job.is_entry_point() && job.kind != Kind::Image) {
        report.add(&word.place, "this path is in one person's home folder");
    }
}
