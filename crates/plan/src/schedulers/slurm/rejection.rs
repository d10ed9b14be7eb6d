//! Which key to change when `sbatch` refuses a job.

use fabrun_spec::{Problem, Task};

/// Words of Slurm's message, the key, and the fix. The first that is found counts.
const CAUSES: [(&str, &str, &str); 13] = [
    ("unrecognized option", "slurm.directives", "correct `slurm.directives`"),
    ("invalid account", "slurm.account", "set `slurm.account`; `sacctmgr show assoc user=$USER` lists yours"),
    ("invalid partition", "slurm.partition", "set `slurm.partition`; `sinfo` lists them"),
    ("invalid qos", "slurm.qos", "set `slurm.qos`; `sacctmgr show qos` lists them"),
    (
        "reservation",
        "slurm.reservation",
        "correct `slurm.reservation`; `scontrol show reservation` lists them",
    ),
    ("time limit", "slurm.time", "set `slurm.time` within the partition's limit"),
    (
        "qos policy",
        "slurm.qos",
        "ask for less in `nodes`, `resources` or `slurm.time`, or change `slurm.qos`",
    ),
    ("partition", "slurm.partition", "set `slurm.partition`; `sinfo` lists them"),
    (
        "generic resource",
        "resources.gpu",
        "change `resources.gpu` or `slurm.gpu_option`; `sinfo -o '%P %G'` shows what there is",
    ),
    ("memory", "resources.memory", "lower `resources.memory`"),
    ("node count", "nodes", "lower `nodes`, or change `slurm.partition`"),
    ("processors", "resources.cpu", "lower `resources.cpu` or `nodes`"),
    ("node configuration", "resources", "lower `resources` or `nodes`, or change `slurm.partition`"),
];

/// `said` is all that `sbatch` printed.
pub fn explain_rejection(task: &Task, said: &str) -> Problem {
    let lines =
        said.lines().map(|line| line.trim_start_matches("sbatch: ").trim_start_matches("error: ").trim());
    let words =
        lines.filter(|line| !line.is_empty() && !line.starts_with("Try \"")).collect::<Vec<_>>().join("; ");
    let lowered = words.to_lowercase();
    let has_directives = task.slurm.as_ref().is_some_and(|options| !options.directives.is_empty());
    let otherwise =
        if has_directives { CAUSES[0] } else { ("", "slurm", "give what it asks for under `slurm`") };
    let (_, key, fix) = CAUSES.into_iter().find(|(sign, ..)| lowered.contains(sign)).unwrap_or(otherwise);
    Problem::new(format!("Slurm refuses the job: {words}"), fix).at(key)
}
