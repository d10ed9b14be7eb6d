//! One task file, changed only by `-b`, on SSH hosts, on Slurm and on Kubernetes.

use xtask::user::{Finished, User};

use crate::e2e::collectives::{MPI_TASK, with_mpi_program};
use crate::lab::{Lab, cached};

crate::e2e::tests![
    sixteen_ranks_sum_to_120,
    mpirun_sums_to_120,
    ray_places_actors_on_both_nodes,
    variables_and_exit_codes_are_the_same
];

const BACKENDS: [&str; 3] = ["remote", "slurm", "kubernetes"];

pub fn user_with_everything(lab: &Lab) -> User {
    let (user, (slurm, _)) = (lab.user_with(lab.plain_hosts()), lab.slurm_backend(true));
    let kubeconfig = lab.kubernetes().kubeconfig("trainer");
    let kubernetes = format!("{{type: kubernetes, kubeconfig: {{filename: {kubeconfig:?}}}}}");
    user.write_config(format!(
        "default_image: localhost/debian:1\nprojects: [{{name: main, backends: [{slurm}, {kubernetes}]}}]"
    ));
    user
}

pub fn add_fixture(lab: &Lab, user: &User, name: &str) {
    user.write(name, std::fs::read(lab.folder.join("fixtures").join(name)).unwrap());
}

pub fn torch_task(launch: &str, last_command: &str) -> String {
    format!(
        r#"
name: sum
nodes: 2
launch: {launch}
env: ["FROM_TASK=it's $HOME", OMP_NUM_THREADS=1]
files: [all_reduce.py]
volumes: ["{0}:{0}"]
resources: {{gpu: "H100:8"}}
commands:
  - . {0}/bin/activate
  - {last_command}
"#,
        cached("torch").display()
    )
}

/// Unless it finds that file in its home folder, Ray asks the clouds' metadata addresses where it is.
pub fn ray_task() -> String {
    format!(
        r#"
name: actors
nodes: 2
launch: ray
env: ["FROM_TASK=it's $HOME", "FABRUN_RAY_FLAGS=--num-cpus=1 --object-store-memory=80000000"]
files: [ray_actors.py]
volumes: ["{0}:{0}"]
resources: {{gpu: 8}}
commands:
  - export HOME=$PWD SET_UP=yes && echo {{}} >ray_bootstrap_config.yaml
  - . {0}/bin/activate
  - python ray_actors.py
"#,
        cached("ray").display()
    )
}

#[track_caller]
pub fn assert_sixteen_ranks_on_two_hosts(output: &str) {
    let results = output.lines().filter_map(|line| line.split_once("rank=")?.1.split_once(" host="));
    let mut results: Vec<(usize, _)> =
        results.map(|(rank, rest)| (rank.parse().unwrap(), rest.split_once(' ').unwrap())).collect();
    results.sort_unstable();
    assert_eq!(results.len(), 16, "{output}");
    let hosts = [results[0].1.0, results[8].1.0];
    let expected: Vec<_> = (0..16).map(|rank| (rank, (hosts[rank / 8], "sum=120 env=it's $HOME"))).collect();
    assert!(results == expected && hosts[0] != hosts[1], "{output}");
}

#[track_caller]
pub fn assert_actors_on_two_nodes(output: &str) {
    let actors: Vec<_> =
        output.lines().filter_map(|line| line.split_once("actor at ")?.1.split_once(' ')).collect();
    assert!(actors.len() == 2 && actors[0].0 != actors[1].0, "{output}");
    assert!(actors.iter().all(|(_, rest)| *rest == "env=it's $HOME setup=yes"), "{output}");
    assert!(output.contains("token token 64"), "{output}");
}

fn run_on(user: &User, task: &str, backend: &str) -> Finished {
    user.task_with(task, &["-b", backend])
}

fn sixteen_ranks_sum_to_120(lab: &Lab) {
    let user = user_with_everything(lab);
    add_fixture(lab, &user, "all_reduce.py");
    let task = torch_task("gpu", "python all_reduce.py");
    for backend in BACKENDS {
        assert_sixteen_ranks_on_two_hosts(&run_on(&user, &task, backend).exits(0).stdout);
    }
}

fn mpirun_sums_to_120(lab: &Lab) {
    let user = with_mpi_program(lab, user_with_everything(lab));
    for backend in BACKENDS {
        assert_sixteen_ranks_on_two_hosts(&run_on(&user, MPI_TASK, backend).exits(0).stdout);
    }
}

fn ray_places_actors_on_both_nodes(lab: &Lab) {
    let user = user_with_everything(lab);
    add_fixture(lab, &user, "ray_actors.py");
    user.pretend_gpus(16);
    for backend in BACKENDS.into_iter().chain(["local"]) {
        let task = format!("kubernetes: {{kuberay: false}}{}", ray_task());
        assert_actors_on_two_nodes(&run_on(&user, &task, backend).exits(0).stdout);
        assert_eq!(xtask::processes::find_below(1, "raylet"), [0; 0], "on {backend}");
    }
    for host in lab.plain_hosts() {
        assert_eq!(host.shell("ls /tmp | grep -E '^(ray|fabrun-)' || true"), "");
    }
}

fn variables_and_exit_codes_are_the_same(lab: &Lab) {
    let user = user_with_everything(lab);
    user.run_with_input(&["secret", "set", "token"], "hunter2 $(x) 'y'").exits(0);
    let task = r#"
        name: same
        nodes: 2
        launch: torchrun
        python: 3.11
        env: ["TOKEN=${{ secrets.token }}"]
        resources: {gpu: 8}
        commands:
          - echo "$TOKEN $PET_NODE_RANK/$PET_NNODES $PET_NPROC_PER_NODE $DSTACK_GPUS_NUM ${SLURM_PROCID-none} $NODE_RANK ${SLURM_NTASKS-none}"
          - env | grep -oE '^(DSTACK|FABRUN|MASTER|PET)_\w+' | sort | xargs
          - if [ $DSTACK_NODE_RANK = 0 ]; then touch said; sleep infinity; fi
          - ssh $MASTER_ADDR 'until [ -e said ]; do sleep 0.05; done'
          - echo 'torch.OutOfMemoryError:' CUDA out of memory. Tried to allocate 2.00 GiB; exit 7
    "#;
    let outputs = BACKENDS.map(|backend| {
        let finished = run_on(&user, task, backend).exits(7).prints("[1] *** 1/2 8 16 none 1 none");
        let run = user.describe("same");
        assert!(run["cause"] == "gpu-oom" && run["failed_rank"] == 1 && run["backend"] == backend, "{run:#}");
        // An interactive bash, as in a container, ends a line when it is interrupted.
        finished.sorted_lines().join("\n").replace("[0] \n", "")
    });
    assert_eq!([&outputs[1], &outputs[2]], [&outputs[0]; 2]);
}
