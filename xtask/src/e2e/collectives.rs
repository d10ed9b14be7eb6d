//! Sixteen ranks on two hosts sum their rank numbers, through each way of launching.

use xtask::user::{Finished, User};

use crate::lab::{Host, Lab, cached, shell_on_each};

super::tests![
    torchrun_with_dstack_flags,
    torchrun_with_no_flags,
    mpirun,
    mpirun_4_and_5_keep_the_users_own_settings,
    mpirun_in_containers_with_no_ssh,
    mpirun_on_local_nodes,
    mpi_ranks_start_in_their_own_nodes_folder,
];

pub const MPI_TASK: &str = r#"
nodes: 2
startup_order: workers-first
stop_criteria: master-done
env: ["FROM_TASK=it's $HOME"]
files: [all_reduce]
resources: {gpu: "H100:8", shm_size: 1GB}
commands:
  - |
    if [ $DSTACK_NODE_RANK = 0 ]; then
      mpirun --hostfile "$DSTACK_MPI_HOSTFILE" --bind-to none --mca mpi_yield_when_idle 1 ./all_reduce
    else
      sleep infinity
    fi
"#;

#[track_caller]
pub fn assert_sum_of_120(finished: Finished, hosts: [&str; 2]) {
    let finished = finished.exits(0);
    let results = finished.stdout.lines().filter_map(|line| line.find("rank=").map(|start| &line[start..]));
    let mut expected: Vec<_> =
        (0..16).map(|rank| format!("rank={rank} host={} sum=120 env=it's $HOME", hosts[rank / 8])).collect();
    let mut results: Vec<_> = results.collect();
    results.sort_unstable();
    expected.sort_unstable();
    assert_eq!(results, expected, "\n{}", finished.stdout);
}

fn run_with_torch(lab: &Lab, launch: &str, last_command: &str) {
    let user = lab.user_with(lab.plain_hosts());
    user.write("all_reduce.py", std::fs::read(lab.folder.join("fixtures/all_reduce.py")).unwrap());
    let task = format!(
        r#"
        nodes: 2
        launch: {launch}
        env: ["FROM_TASK=it's $HOME", OMP_NUM_THREADS=1]
        files: [all_reduce.py]
        resources: {{gpu: 8}}
        commands:
          - . {}/bin/activate
          - {last_command}
        "#,
        cached("torch").display()
    );
    assert_sum_of_120(user.task(&task), ["node1", "node2"]);
}

fn torchrun_with_dstack_flags(lab: &Lab) {
    let flags = "--nproc-per-node=$DSTACK_GPUS_PER_NODE --node-rank=$DSTACK_NODE_RANK --nnodes=$DSTACK_NODES_NUM \
                 --master-addr=$DSTACK_MASTER_NODE_IP --master-port=12345";
    run_with_torch(lab, "node", &format!("torchrun {flags} all_reduce.py"));
}

fn torchrun_with_no_flags(lab: &Lab) {
    run_with_torch(lab, "torchrun", "torchrun all_reduce.py");
}

pub fn with_mpi_program(lab: &Lab, user: User) -> User {
    lab.compile_with_mpi("all_reduce.c", &user.path("all_reduce"));
    user
}

fn assert_nothing_left(hosts: &[Host]) {
    for host in hosts {
        assert_eq!([host.processes("sleep infinity"), host.processes("orted")].concat(), [0; 0]);
        assert!(!host.folder.join("home/trainer/.ssh").exists());
    }
}

/// Gives each host the same address on a bridge of this name, until it is dropped.
struct SharedAddress<'a>(&'a [Host], &'a str);

impl<'a> SharedAddress<'a> {
    fn add(hosts: &'a [Host], name: &'a str) -> Self {
        let script = format!("ip link add {name} up type bridge; ip address add 172.17.0.1/16 dev {name}");
        shell_on_each(hosts, &script);
        Self(hosts, name)
    }
}

impl Drop for SharedAddress<'_> {
    fn drop(&mut self) {
        shell_on_each(self.0, &format!("ip link delete {}", self.1));
    }
}

fn mpirun_4_and_5_keep_the_users_own_settings(lab: &Lab) {
    let _shared = SharedAddress::add(lab.plain_hosts(), "nat0");
    let user = with_mpi_program(lab, lab.user_with(lab.plain_hosts()));
    // The program runs with the library of either. It has no `./`, as mpirun allows.
    let task = format!(
        r#"
        nodes: 2
        stop_criteria: master-done
        files: [all_reduce]
        commands:
          - mkdir .openmpi; echo btl_tcp_if_include=$GLOO_SOCKET_IFNAME >.openmpi/mca-params.conf; touch ready
          - if [ $DSTACK_NODE_RANK = 1 ]; then sleep infinity; fi
          - until ssh -n $(echo "$DSTACK_NODES_IPS" | tail -1) test -e ready; do sleep 0.05; done
          - run() {{ $prefix/bin/mpirun -x LD_LIBRARY_PATH=$prefix/lib --hostfile "$DSTACK_MPI_HOSTFILE" -N 1 --bind-to none "$@" all_reduce; }}
          - for prefix in /usr {}; do
              run; run --mca btl_tcp_if_include eth0; run --mca btl_tcp_if_exclude lo,nat0; run -x HOME=.;
            done
        "#,
        cached("openmpi5").display()
    );
    let output = user.task(&task).exits(0).stdout;
    assert_eq!(output.matches(" sum=1 ").count(), 16, "{output}");
}

fn mpirun(lab: &Lab) {
    let user = with_mpi_program(lab, lab.user_with(lab.plain_hosts()));
    assert_sum_of_120(user.task(MPI_TASK), ["node1", "node2"]);
    assert_nothing_left(lab.plain_hosts());
}

fn mpirun_in_containers_with_no_ssh(lab: &Lab) {
    let _shared = SharedAddress::add(lab.docker_hosts(), "docker0");
    let user = with_mpi_program(lab, lab.user_with(lab.docker_hosts()));
    lab.docker_hosts()[0]
        .shell("docker run --rm --network none debian sh -c '! command -v ssh && ! command -v sshd'");
    assert_sum_of_120(user.task(&format!("image: debian{MPI_TASK}")), ["dock1", "dock2"]);
    assert_nothing_left(lab.docker_hosts());
}

fn mpirun_on_local_nodes(lab: &Lab) {
    let user = with_mpi_program(lab, lab.user());
    user.pretend_gpus(16);
    assert_sum_of_120(user.task(MPI_TASK), ["head", "head"]);
}

fn mpi_ranks_start_in_their_own_nodes_folder(lab: &Lab) {
    let task = r#"
        nodes: 2
        stop_criteria: master-done
        commands:
          - mkdir sub; cd sub; echo $DSTACK_NODE_RANK >owner
          - if [ $DSTACK_NODE_RANK = 1 ]; then sleep infinity; fi
          - until ssh -n $(echo "$DSTACK_NODES_IPS" | tail -1) test -e sub/owner; do sleep 0.05; done
          - mpirun --hostfile "$DSTACK_MPI_HOSTFILE" -N 1 sh -c 'echo $DSTACK_NODE_RANK $(cat owner)'
    "#;
    let user = lab.user_with(lab.plain_hosts());
    for backend in ["remote", "local"] {
        assert_eq!(user.task_with(task, &["-b", backend]).exits(0).sorted_lines(), ["[0] 0 0", "[0] 1 1"]);
    }
}
