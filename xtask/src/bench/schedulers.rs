//! From submission to the first output, through fabrun and with each scheduler's own tools.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xtask::user::User;

use super::{Row, median};
use crate::lab::{Lab, cached, slurm};

const TURNS: usize = 11;

const GREETING: &str = "hello";
const JOB: &str = "{apiVersion: batch/v1, kind: Job, metadata: {name: own}, spec: {completionMode: Indexed, completions: 2, \
    parallelism: 2, template: {spec: {restartPolicy: Never, containers: [{name: own, image: 'localhost/busybox:1', \
    command: [echo, hello], resources: {limits: {nvidia.com/gpu: 8}}}]}}}}";

/// Until the command's first line, after which it is left to end.
fn first_output(command: &mut Command) -> Result<f64> {
    let (started, mut line) = (Instant::now(), String::new());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut output = BufReader::new(child.stdout.take().expect("it was piped"));
    output.read_line(&mut line)?;
    let milliseconds = started.elapsed().as_secs_f64() * 1000.0;
    std::io::copy(&mut output, &mut std::io::sink())?;
    ensure!(child.wait()?.success() && line.contains(GREETING), "{command:?} printed {line:?}");
    Ok(milliseconds)
}

fn row(
    work: &'static str,
    peer_name: &'static str,
    user: &User,
    lines: &str,
    script: &str,
    tidy: impl Fn(),
) -> Result<Row> {
    user.write(
        "task.yml",
        format!("type: task\nnodes: 2\nresources: {{gpu: 8}}\ncommands: [echo {GREETING}]\n{lines}"),
    );
    let mut commands = [
        user.command(&["apply", "-y", "-f", "task.yml"]),
        user.command_with("bash".as_ref(), &["-ec", script]),
    ];
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..=TURNS {
        for (command, times) in commands.iter_mut().zip(&mut times) {
            // Both schedulers act once a second, so each turn starts at another point of that second.
            std::thread::sleep(Duration::from_millis(1000 + 1000 * turn as u64 / TURNS as u64));
            let milliseconds = first_output(command)?;
            times.extend((turn > 0).then_some(milliseconds));
            tidy();
        }
    }
    let [own, peer] = times.map(median);
    Ok(Row { work, unit: "ms", own, peer_name, peer, highest_ratio: 1.3 })
}

pub fn measure(lab: &Lab) -> Result<[Row; 2]> {
    let (user, folder) = lab.slurm_user(false);
    let output = folder.join("output").display().to_string();
    let sbatch = format!(
        "rm -f {output}; sbatch --quiet --nodes=2 --gpus-per-node=8 --chdir=/ --output={output} --wrap 'srun echo {GREETING}'
         until [ -s {output} ]; do sleep 0.005; done; cat {output}"
    );
    let on_slurm = row("First output on Slurm", "`sbatch`", &user, "", &sbatch, slurm::wait_for_idle_nodes)?;

    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    let kubectl = format!(
        "PATH={}:$PATH; kubectl create -f job.yml >&2
         exec 3< <(exec kubectl get pods --watch --no-headers); watch=$!
         while read -r pod _ state _ <&3 && [[ $state != Running && $state != Completed ]]; do :; done
         kubectl logs $pod; kill $watch",
        cached("kubernetes/bin").display()
    );
    user.write("job.yml", JOB);
    let tidy = || drop(cluster.kubectl("delete job own --ignore-not-found --cascade=foreground"));
    let lines = "backends: [kubernetes]\nimage: localhost/busybox:1";
    Ok([on_slurm, row("First output on Kubernetes", "`kubectl`", &user, lines, &kubectl, tidy)?])
}
