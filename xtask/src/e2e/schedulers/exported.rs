//! Exported files under plain `sbatch` and `kubectl apply`, and under the doctor.

use std::path::PathBuf;

use xtask::succeed;
use xtask::user::User;

use super::one_file::{add_fixture, assert_actors_on_two_nodes, assert_sixteen_ranks_on_two_hosts, ray_task};
use super::slurm::{DRIVER, path_with_pyxis};
use crate::e2e::collectives::{MPI_TASK, with_mpi_program};
use crate::lab::Lab;
use crate::lab::slurm::ask;

crate::e2e::tests![
    scripts_run_under_sbatch,
    manifests_run_under_kubectl,
    the_ray_job_passes_strict_validation
];

/// Each rank says what it was told, which costs far less than PyTorch does.
const RANKS_TASK: &str = r#"
name: ranks
nodes: 2
launch: gpu
env: ["FROM_TASK=it's $(HOME) $$", "LOGIN=me:${{ secrets.token }}@host", "TOKEN=${{ secrets.token }}", LEARNING_RATE=task]
files: [say.sh]
resources: {gpu: 8}
commands:
  - mkdir -p sub && cd sub && echo once >>setups-$DSTACK_NODE_RANK; export SET_UP=yes
  - sh ../say.sh && [ $RANK != "${FAILING_RANK-}" ] || exit 9
"#;
const SAY: &str = r#"echo "said $RANK/$WORLD_SIZE $LOCAL_RANK $DSTACK_NODE_RANK $SET_UP $(cat setups-$DSTACK_NODE_RANK) $FROM_TASK $LOGIN $TOKEN""#;

#[track_caller]
fn assert_every_rank_spoke(output: &str) {
    for rank in 0..16 {
        let (local, node) = (rank % 8, rank / 8);
        let line =
            format!("said {rank}/16 {local} {node} yes once it's $(HOME) $$ me:hunter2@host hunter2\n");
        assert!(output.contains(&line), "no {line:?} in:\n{output}");
    }
}

fn torchrun_task() -> String {
    super::one_file::torch_task("torchrun", "torchrun all_reduce.py").replace("H100:8", "2")
}

#[track_caller]
fn assert_four_ranks_sum_to_6(output: &str) {
    assert_eq!(output.matches(" sum=6 env=it's $HOME").count(), 4, "{output}");
}

/// Gives the exported file, which the doctor has passed.
#[track_caller]
fn export(user: &User, task: &str, kind: &str, flags: &[&str]) -> PathBuf {
    user.write("task.yml", format!("type: task\n{task}"));
    let text = user.run(&[&["export", "-f", "task.yml", "--to", kind], flags].concat()).exits(0).stdout;
    assert!(!text.contains("hunter2"));
    let file = user.write(if kind == "sbatch" { "job.sbatch" } else { "job.yaml" }, &text);
    let audit = user.run(&[&["doctor", file.to_str().unwrap()], flags].concat());
    assert_eq!(audit.code, Some(0), "{text}\n{}{}", audit.stdout, audit.stderr);
    file
}

fn user_with_files(lab: &Lab) -> User {
    let user = lab.user();
    user.run_with_input(&["secret", "set", "token"], "hunter2").exits(0);
    user.write_config("default_image: localhost/debian:1");
    user.write("say.sh", SAY);
    ["all_reduce.py", "ray_actors.py"].iter().for_each(|name| add_fixture(lab, &user, name));
    user
}

fn scripts_run_under_sbatch(lab: &Lab) {
    lab.slurm();
    let user = with_mpi_program(lab, user_with_files(lab));
    let submit = |task: &str, variables: &str| {
        export(&user, task, "sbatch", &[]);
        let folder = lab.shared_folder("submit-");
        succeed(std::process::Command::new("cp").arg("-R").arg(user.path(".")).arg(&folder));
        let secrets = "TOKEN=hunter2 SECRET_TOKEN=hunter2 HOME=/tmp";
        let job =
            ask(&format!("cd {} && {secrets} {variables} sbatch --parsable job.sbatch", folder.display()));
        let state = xtask::wait_for("the job's end", || {
            Some(ask(&format!("scontrol show job {job}")))
                .filter(|shown| shown.contains("=COMPLETED") || shown.contains("=FAILED"))
        });
        let output = std::fs::read_to_string(folder.join(format!("slurm-{job}.out"))).unwrap();
        (state.contains("ExitCode=0:0"), output)
    };
    let output_of = |task: &str, variables: &str| {
        let (is_done, output) = submit(task, variables);
        assert!(is_done, "{}\n{output}", user.read("job.sbatch"));
        output
    };
    assert_every_rank_spoke(&output_of(RANKS_TASK, ""));
    assert!(!submit(RANKS_TASK, "FAILING_RANK=11").0);
    assert_four_ranks_sum_to_6(&output_of(&torchrun_task(), ""));
    assert_sixteen_ranks_on_two_hosts(&output_of(MPI_TASK, ""));
    assert_actors_on_two_nodes(&output_of(&ray_task(), ""));
    let in_image = "image: head:5000/team/busybox:1\nenv: [LEARNING_RATE=task]\nresources: {gpu: 1}\ncommands: ['echo $FROM_IMAGE $LEARNING_RATE $CUDA_VISIBLE_DEVICES $(id -u) $(ls /driver); ls say.sh']";
    let output = output_of(in_image, &format!("PATH={}", path_with_pyxis(lab)));
    assert!(output.ends_with(&format!("yes task 0 0 {DRIVER}\nsay.sh\n")), "{output}");
}

fn manifests_run_under_kubectl(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), user_with_files(lab));
    cluster.kubectl("create secret generic ranks --from-literal=token=hunter2");
    let apply = |task: &str, name: &str, condition: &str| {
        let file = lab.shared_folder("manifest-").join("job.yaml");
        std::fs::copy(export(&user, task, "kubernetes", &[]), &file).unwrap();
        cluster.kubectl(&format!("apply --validate=strict -f {}", file.display()));
        let ended = xtask::wait_for("the Job's end", || {
            Some(cluster.kubectl(&format!("get job {name} -o 'jsonpath={{.status.conditions[*].type}}'")))
                .filter(|types| types.contains("Complete") || types.contains("Failed"))
        });
        let output = cluster.kubectl(&format!("logs --tail=-1 --selector job-name={name}")) + "\n";
        cluster.kubectl(&format!("delete --cascade=foreground -f {}", file.display()));
        assert!(ended.contains(condition), "{}\n{output}", user.read("job.yaml"));
        output
    };
    let in_busybox = format!("image: localhost/busybox:1{RANKS_TASK}");
    assert_every_rank_spoke(&apply(&in_busybox, "ranks", "Complete"));
    apply(&in_busybox.replace("LEARNING_RATE=task", "FAILING_RANK=11"), "ranks", "Failed");
    let torchrun = format!("image: localhost/debian:1{}", torchrun_task());
    assert_four_ranks_sum_to_6(&apply(&torchrun, "sum", "Complete"));
    cluster.kubectl("delete secret ranks");

    super::sites::install_definitions(lab);
    let dranet = "kubernetes: {node_selector: {cloud.google.com/gke-networking-dra-driver: 'true'}}";
    for (machine, lines, kinds) in [
        ("p5.48xlarge", "", "Service Job"),
        ("a4-highgpu-8g", "", "Service Job"),
        ("a4x-highgpu-4g", dranet, "ResourceClaimTemplate ComputeDomain Service Job"),
    ] {
        let task = format!("max_restarts: 2\n{lines}\n{}", in_busybox.replace("gpu: 8", "gpu: 4"));
        let file = export(&user, &task, "kubernetes", &["--machine", machine]);
        std::fs::copy(file, lab.folder.join("job.yaml")).unwrap();
        let made = cluster.kubectl(&format!(
            "apply --dry-run=server --validate=strict -f {}/job.yaml -o 'jsonpath={{.items[*].kind}} {{..backoffLimit}}'",
            lab.folder.display()
        ));
        assert_eq!(made, format!("ConfigMap {kinds} 2"));
    }
}

/// KubeRay's own definition, which is not part of this repository.
pub fn install_ray_job_definition(lab: &Lab) {
    let cluster = lab.kubernetes();
    cluster.kubectl(&format!("apply --server-side -f {}", lab.corpus().join("rayjob-crd.yaml").display()));
    xtask::wait_until("the definition", || cluster.try_kubectl("get rayjobs").code == Some(0));
}

fn the_ray_job_passes_strict_validation(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), user_with_files(lab));
    install_ray_job_definition(lab);
    let task = format!(
        "image: localhost/debian:1\nmax_restarts: 1\nmax_duration: 1h\nkubernetes: {{queue: main}}{}",
        ray_task()
    );
    let text =
        std::fs::read_to_string(export(&user, &task, "rayjob", &["--machine", "p5en.48xlarge"])).unwrap();
    let file = lab.folder.join("rayjob.yaml");
    let validate = |text: &str| {
        std::fs::write(&file, text).unwrap();
        cluster.try_kubectl(&format!("apply --dry-run=server --validate=strict -f {}", file.display()))
    };
    validate(&text).exits(0).prints("rayjob.ray.io/actors created");
    validate(&text.replace("shutdownAfterJobFinishes", "shutdownAfterJob")).exits(1).says("unknown field");
}
