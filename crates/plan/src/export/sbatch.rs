//! A batch script. It runs in the folder that it is submitted from, which stands for the working folder.

use std::fmt::Display;
use std::path::Path;

use fabrun_protocol::cloud::Fabric;
use fabrun_protocol::node::GIB;
use fabrun_spec::{Launch, Mount, Problem, SlurmCluster, StopCriteria};

use super::{Export, Setting, about_the_run, both_names, in_order, quote, quote_path};
use crate::ray;
use crate::schedulers::slurm::{self, Facts, NodeKind, pyxis};

const FIRST_ADDRESS: &str = "$(hostname -I | cut -d\" \" -f1)";

/// The script so far, and the variables that it has exported.
#[derive(Default)]
struct Script {
    lines: Vec<String>,
    exported: Vec<String>,
}

impl Script {
    fn say(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }

    /// Each value is a shell expression.
    fn export(&mut self, variables: impl IntoIterator<Item = (impl Display, impl Display)>) {
        let mut assignments = String::new();
        for (name, value) in variables {
            assignments += &format!(" {name}={value}");
            self.exported.push(name.to_string());
        }
        if !assignments.is_empty() {
            self.say(format!("export{assignments}"));
        }
    }

    fn export_both(&mut self, name: &str, value: &str) {
        self.export(both_names(name).map(|name| (name, value)));
    }
}

/// `sbatch` splits a directive at spaces, and has quotes and comments of its own.
fn directive(option: &str) -> String {
    match option.split_once('=').filter(|(_, value)| value.contains([' ', '"', '\'', '#', '\\'])) {
        Some((name, value)) => {
            format!("#SBATCH {name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
        }
        None => format!("#SBATCH {option}"),
    }
}

/// Two lines, since `set -e` passes over a failure before `&&`.
fn enter(folder: &str) -> [String; 2] {
    [format!("mkdir -p {folder}"), format!("cd {folder}")]
}

fn required(variable: &str) -> String {
    format!("\"${{{variable}:?export it before sbatch}}\"")
}

impl Export<'_> {
    pub fn sbatch(&self) -> Result<String, Problem> {
        self.refuse_variables(&["RUN_ID", "JOB_ID", "REPO_ID", "VENV_DIR"])?;
        let kind = |gpus| NodeKind { partition: String::new(), is_default: true, gpu_type: None, gpus };
        let facts = Facts {
            kinds: self.machine.map(|machine| kind(machine.gpus)).into_iter().collect(),
            has_pyxis: true,
        };
        let request = slurm::request(self.task, &SlurmCluster::default(), &facts)?;
        let per_node = if self.launch() == Launch::Gpu { self.ranks_on_node() } else { 1 };
        let may_restart = self.task.max_restarts.is_some_and(|count| count > 0);
        let requeue: &[_] =
            if may_restart { &["--requeue", "--open-mode=append"] } else { &["--no-requeue"] };
        let mut script = Script::default();
        script.say("#!/bin/bash");
        script.say(format!(
            "# The task {}, exported by fabrun. Submit it with sbatch from the folder of the task's file.",
            self.name
        ));
        script.say(directive(&format!("--job-name={}", self.name)));
        script.lines.extend(request.with_tasks(self.task, per_node).iter().map(|option| directive(option)));
        script.lines.extend(requeue.iter().copied().map(directive));
        script.say("set -euo pipefail");
        self.describe_gang(&mut script, request.gpus);
        self.set_own_variables(&mut script)?;
        self.place_files(&mut script)?;
        self.start(&mut script)?;
        // sbatch refuses a file with DOS line ends. A user's text is always within single quotes here.
        Ok(script.lines.join("\n").replace("\r\n", "'$'\\r''\n"))
    }

    fn describe_gang(&self, script: &mut Script, gpus: u32) {
        script.say("\n# Where the ranks meet. The port differs between jobs that share a node.");
        script.say("nodes=$(scontrol show hostnames \"$SLURM_JOB_NODELIST\")");
        let master = if self.launch() == Launch::Ray { FIRST_ADDRESS } else { "$(head -n 1 <<<\"$nodes\")" };
        script.say(format!("master={master}"));
        script.export([("MASTER_ADDR", "$master"), ("MASTER_PORT", "$((20000 + SLURM_JOB_ID % 9000))")]);
        script.say("\n# What fabrun would set.");
        script.export_both("MASTER_NODE_IP", "$master");
        script.export_both("NODES_IPS", "$nodes");
        let variables = about_the_run(self.task, self.name, gpus);
        for prefix in ["DSTACK", "FABRUN"] {
            let own = variables.iter().filter(|(name, _)| name.starts_with(prefix));
            script.export(own.map(|(name, value)| (name, quote(value))));
        }
        script.export([("FABRUN_ATTEMPT", "$((${SLURM_RESTART_COUNT:-0} + 1))")]);
        if self.mentions("MPI_HOSTFILE") {
            script.export_both("MPI_HOSTFILE", "\"$PWD/hostfile-$SLURM_JOB_ID\"");
            let slots = self.ranks_on_node();
            script.say(format!("sed 's/$/ slots={slots}/' <<<\"$nodes\" >\"$FABRUN_MPI_HOSTFILE\""));
            script.say("trap 'rm -f \"$FABRUN_MPI_HOSTFILE\"' EXIT");
            script.say("# mpirun starts its daemons as a second step.");
            let names = ["SLURM_OVERLAP", "OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"];
            script.export(names.map(|name| (name, "1")));
        }
        if self.launch() == Launch::Ray {
            let head = "$master:$((MASTER_PORT + 1))";
            script.export([("RAY_ADDRESS", head), ("FABRUN_RAY_ADDRESS", head)]);
            script.say("token=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')");
            script.export([
                ("RAY_AUTH_MODE", "token"),
                ("RAY_AUTH_TOKEN", "$token"),
                ("RAY_USAGE_STATS_ENABLED", "0"),
            ]);
        }
        let variables = self.fabric_variables(self.fabric());
        if !variables.is_empty() {
            script.say("\n# NCCL fails to start, where it would fall back to TCP.");
            script.export(variables.into_iter().map(|(name, value)| (name, quote(value))));
        }
    }

    fn fabric(&self) -> Option<Fabric> {
        self.machine?.fabric
    }

    fn has_gib(&self) -> bool {
        self.fabric() == Some(Fabric::Roce) && self.task.node_count() > 1
    }

    fn set_own_variables(&self, script: &mut Script) -> Result<(), Problem> {
        if !self.task.env.0.is_empty() {
            script.say(
                "\n# The task's own variables. A secret comes from your environment, as sbatch passes it on.",
            );
        }
        for (name, setting) in self.settings()? {
            let value = match setting {
                Setting::Text(text) => quote(&text),
                Setting::Inherited(key) => required(&key),
                Setting::WithSecrets(parts) if parts.concat() == parts[1] => required(name),
                Setting::WithSecrets(parts) => {
                    let part = |(index, part): (usize, &String)| match index % 2 {
                        0 if part.is_empty() => String::new(),
                        0 => quote(part),
                        _ => required(&format!("SECRET_{}", part.to_uppercase().replace('-', "_"))),
                    };
                    parts.iter().enumerate().map(part).collect()
                }
            };
            script.export([(name, value)]);
        }
        Ok(())
    }

    /// A local repository is the folder itself, and so are files that keep their paths.
    fn place_files(&self, script: &mut Script) -> Result<(), Problem> {
        let folder = self.task.working_dir.as_ref().filter(|_| self.task.image.is_none());
        let repo = self.task.repos.first().and_then(|repo| Some((repo.local_path.as_ref()?, &repo.path)));
        if repo.is_some() && self.task.repos.iter().any(|repo| repo.hash.is_some() || repo.branch.is_some()) {
            let message = "a batch script runs a local repository as it is, and not its `hash` or `branch`";
            let fix = "check that out and remove the key, or name the repository's URL";
            return Err(Problem::new(message, fix).at("repos.0"));
        }
        let is_absolute = |path: &str| path.starts_with(['/', '~']);
        let mut lines = Vec::new();
        for (source, target) in self.task.files.iter().map(|file| (&file.local_path, &file.path)).chain(repo)
        {
            let (from, to) = (Path::new(".").join(source), Path::new(".").join(target));
            let is_in_place = from == to;
            if self.task.image.is_some() && (is_absolute(target) || self.task.working_dir.is_some()) {
                let message = format!("a batch script cannot put {source} at {target} in an image");
                let fix = "use paths in the working folder and no `working_dir`, or mount it with `volumes`";
                return Err(Problem::new(message, fix).at("image"));
            }
            let is_relative = !is_absolute(source) && !is_absolute(target);
            if is_relative && folder.is_none() && !is_in_place && to.starts_with(from) {
                let message =
                    format!("a batch script starts in your own folder, and cannot copy {source} into itself");
                let fix = "list the files one by one, or set `working_dir`";
                return Err(Problem::new(message, fix).at("files"));
            }
            let source = if is_absolute(source) {
                quote_path(source)
            } else {
                format!("\"$SLURM_SUBMIT_DIR\"/{}", quote(source))
            };
            // Only in `working_dir` may a differing file be from an earlier job. Elsewhere it is the user's.
            let if_it_differs = match folder.filter(|_| !is_absolute(target)) {
                Some(_) => "keep=--backup=numbered".to_owned(),
                None => format!(
                    "{{ echo {} >&2; exit 1; }}",
                    quote(&format!("{target} has other content; remove it, or send the file elsewhere"))
                ),
            };
            let target = quote_path(target);
            if !is_in_place || folder.is_some() {
                let flag = if target.ends_with('/') || target == "." { "" } else { "T" };
                lines.push(format!("keep=; [ -z \"$(LC_ALL=C diff -rq {source} {target} 2>/dev/null | grep -v '^Only in')\" ] || {if_it_differs}"));
                lines.push(format!("[ {source} -ef {target} ] || {{ mkdir -p \"$(dirname {target})\"; cp $keep -R{flag} {source} {target}; }}"));
            }
        }
        let clone = self.clone_commands()?;
        if !clone.is_empty() {
            lines.splice(0..0, enter("\"job-$SLURM_JOB_ID-$FABRUN_ATTEMPT\"").into_iter().chain(clone));
            if !self.task.files.is_empty() {
                let message = "a batch script cannot have both `files` and a repository's URL";
                return Err(Problem::new(message, "clone it, and name its folder in `repos`").at("repos.0"));
            }
        }
        lines.splice(0..0, folder.into_iter().flat_map(|folder| enter(&quote(folder))));
        if !lines.is_empty() {
            script.say("\n# The job's files.");
            script.lines.extend(lines);
        }
        Ok(())
    }

    /// What each task runs.
    fn task_script(&self) -> Result<String, Problem> {
        let (mut earlier, last) = self.commands(self.has_gib(), self.task.python.is_some())?;
        let ranks = self.ranks_on_node();
        let mut lines = self.node_rank_variables("$SLURM_NODEID");
        // Pyxis sets these in NVIDIA's PyTorch images, as if each task were a rank.
        if self.task.image.is_some() && matches!(self.launch(), Launch::Node | Launch::Ray) {
            lines.push("unset RANK LOCAL_RANK".into());
        }
        if self.mentions("MPI_HOSTFILE") {
            lines.push("# mpirun would take the one task on each node for one slot.".into());
            lines.push(format!("export SLURM_TASKS_PER_NODE=\"{ranks}(x$SLURM_JOB_NUM_NODES)\""));
        }
        match self.launch() {
            Launch::Node => lines.extend(
                ["# Lightning would take the one task on each node for one rank.", "unset SLURM_NTASKS"]
                    .map(String::from),
            ),
            Launch::Accelerate | Launch::Deepspeed => return Err(self.refuse_launch()),
            Launch::Torchrun => lines.extend(self.torchrun_variables("$SLURM_NODEID")),
            Launch::Ray => {
                lines.push(format!("export FABRUN_NODE_IP={FIRST_ADDRESS}"));
                earlier.push(ray::before_driver(false));
            }
            Launch::Gpu => {
                if !earlier.is_empty() && ranks > 1 {
                    lines.push(once_on_each_node(&std::mem::take(&mut earlier), ranks));
                }
                lines.push(format!("export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE={ranks}"));
            }
        }
        earlier.push(last);
        lines.push(in_order(&earlier));
        Ok(lines.join("\n"))
    }

    fn start(&self, script: &mut Script) -> Result<(), Problem> {
        let mut task = self.task.clone();
        task.volumes.extend(self.has_gib().then(|| Mount::Instance {
            instance_path: GIB.into(),
            path: GIB.into(),
            optional: false,
        }));
        if task.image.is_some() {
            script.say("\n# What enroot mounts of NVIDIA's driver. In the container, the job is root.");
            let as_root =
                ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1"));
            let mut variables = [&pyxis::variables(&task)[..], &as_root].concat();
            variables.retain(|(name, _)| !script.exported.iter().any(|exported| exported == name));
            script.export(variables.into_iter().map(|(name, value)| (name, quote(value))));
        }
        let names: Vec<_> =
            script.exported.iter().map(String::as_str).chain(["CUDA_VISIBLE_DEVICES"]).collect();
        let mut options = vec!["--kill-on-bad-exit=1".to_owned(), "--cpu-bind=none".to_owned()];
        let mut container: Vec<_> =
            pyxis::options(&task, None, &names)?.iter().map(|option| quote(option)).collect();
        if task.image.is_some() {
            match container.iter_mut().find(|option| option.contains("--container-mounts=")) {
                Some(mounts) => mounts.push_str(",\"$PWD:$PWD\""),
                None => container.push("--container-mounts=\"$PWD:$PWD\"".into()),
            }
            let folder = task.working_dir.as_deref().map_or("\"$PWD\"".into(), quote);
            container.push(format!("--container-workdir={folder}"));
        }
        let master_decides = task.stop_criteria() == StopCriteria::MasterDone && task.node_count() > 1;
        if master_decides && self.launch() == Launch::Gpu {
            let message = "a batch script cannot have `master-done` with `launch: gpu`";
            return Err(Problem::new(message, "remove `stop_criteria`").at("stop_criteria"));
        }
        script.say(match self.launch() {
            Launch::Gpu => "\n# One task for each GPU. Each sees all its node's GPUs, and uses the one that LOCAL_RANK names.",
            Launch::Torchrun => "\n# One task on each node, in which torchrun starts a process for each GPU.",
            Launch::Ray => "\n# One task on each node starts Ray. The first is the head, and runs the driver.",
            Launch::Node | Launch::Accelerate | Launch::Deepspeed => "\n# One task on each node.",
        });
        let mut body = self.task_script()?;
        if master_decides {
            script.say("# When the first node succeeds, srun ends the others a second later, and that is no failure.");
            script.say("export FABRUN_DONE=$PWD/.done-$SLURM_JOB_ID");
            options.push("--wait=1".into());
            body = format!(
                "(\n{body}\n)\n(exit $?) || exit\n[ \"$SLURM_NODEID\" != 0 ] || exec touch \"$FABRUN_DONE\"\nexec sleep 2147483647"
            );
        }
        let container: String = container.iter().map(|option| format!(" \\\n    {option}")).collect();
        let verdict = if master_decides {
            " || { code=$?; rm \"$FABRUN_DONE\" 2>/dev/null || exit $code; }"
        } else {
            ""
        };
        script.say(format!(
            "srun {}{container} {} -c {}{verdict}",
            options.join(" "),
            quote(&self.shell(self.has_gib())),
            quote(&format!("\n{body}\n"))
        ));
        Ok(())
    }
}

/// A node's first task runs the commands, and passes the resulting variables and folder to the others.
fn once_on_each_node(commands: &[String], tasks: u32) -> String {
    format!(
        r#"# The first task of each node runs the earlier commands, and hands on their variables.
state=${{TMPDIR:-/tmp}}/fabrun-$SLURM_JOB_ID-$SLURM_NODEID
if [ "$SLURM_LOCALID" = 0 ]; then
set -a
{}
(exit $?) || exit
slurms=$(export -p | sed -nE "s/^[a-z -]* ((SLURM|PMI)[A-Z_a-z0-9]*)=.*/\1/p")
for task in $(seq {}); do
    part=$(mktemp "$state.XXXXXX") && (unset $slurms; export -p) >"$part" && mv "$part" "$state-$task" || exit
done
else
until [ -O "$state-$SLURM_LOCALID" ]; do sleep 1; done
. "$state-$SLURM_LOCALID" && rm "$state-$SLURM_LOCALID" && cd "$PWD" || exit
fi"#,
        in_order(commands),
        tasks - 1
    )
}
