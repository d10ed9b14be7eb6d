//! The inventory, the transport monitor and the verdict, on real queue pairs.

use serde_json::json;
use xtask::user::User;

use super::{NCCL, user};
use crate::e2e::monitor::{assert_verdict, gang};
use crate::lab::vm::{Change, Vm};
use crate::lab::{Lab, cached};

crate::e2e::tests![
    the_inventory_is_what_the_kernel_says,
    nccl_is_proven_and_is_stopped_when_one_host_loses_its_verbs_library,
    another_rdma_program_is_proven_and_its_neighbour_on_tcp_is_not,
    what_runs_by_hand_runs_and_each_fall_back_has_its_own_cause,
    check_and_the_doctor_miss_the_verbs_library,
    a_job_with_its_own_nccl_log_is_proven_only_on_rdma,
    plain_mpirun_trains_where_both_hosts_have_docker0,
    a_container_is_proven_from_its_queue_pairs,
];

const PORTS: &str = "packets or more (rxe0 at 2.5 Gb/s)";

fn without_verbs(vm: &Vm) -> Change<'_> {
    vm.change("mv /usr/lib/*/libibverbs.so* /opt", "mv /opt/libibverbs.so* /usr/lib/x86_64-linux-gnu")
}

/// Two ranks send each other messages. They wait for events, since polling would take a machine's only core.
fn ping_pong(flags: &str) -> String {
    let program = format!("nice -n 19 ibv_rc_pingpong -e -g 1 {flags}");
    format!("[ $FABRUN_NODE_RANK = 0 ] && exec {program}; until {program} $MASTER_ADDR; do sleep 0.2; done")
}

/// For a task that goes on until it is stopped.
#[track_caller]
fn wait_for_verdict(user: &User, name: &str, evidence: &str) {
    user.wait_for_run(name, evidence, |run| {
        assert!(run["finished_at"].is_null(), "{run:#}\n{}", user.run(&["logs", name]).stdout);
        run["fabric_evidence"][0].as_str().is_some_and(|text| text.contains(evidence))
    });
}

fn the_inventory_is_what_the_kernel_says(lab: &Lab) {
    let user = user(lab);
    let fleet = user.json(&["fleet", "--json"]);
    let hardware = &fleet["fleets"][0]["nodes"][1]["inventory"]["hardware"];
    let said = lab.vms()[1].shell(
        "cd /sys/class/infiniband; ls; cd rxe0/ports/1; cat link_layer; cut -d' ' -f1 rate; ls /dev/infiniband | grep -c uverbs
         cat hw_counters/sent_pkts; ibv_devinfo | grep -c PORT_ACTIVE",
    );
    let [device, layer, rate, nodes, packets, active] = said.lines().collect::<Vec<_>>()[..] else {
        panic!("{said}")
    };
    let port = &hardware["rdma_ports"][0];
    assert_eq!(
        [&port["device"], &port["kind"], &port["is_active"], &port["sent_bytes"]],
        [&json!(device), &json!("roce"), &json!(layer == "Ethernet" && active == "1"), &json!(null)],
        "{fleet:#}"
    );
    assert_eq!(
        [&port["gbps"], &hardware["rdma_device_nodes"], &port["sent_packets"]].map(ToString::to_string),
        [rate, nodes, packets]
    );
    user.run(&["fleet"]).exits(0).prints(&format!("1 x RoCE at {rate} Gb/s"));
}

fn nccl_is_proven_and_is_stopped_when_one_host_loses_its_verbs_library(lab: &Lab) {
    let (user, task) = (user(lab), gang("train", "", NCCL));
    user.task(&task).exits(0).prints("[1] exchanged 1 MiB over IB").says("Fabric    proven").says(PORTS);
    user.run(&["logs", "--nccl", "train"]).exits(0).prints("via NET/IB/0");

    let _gone = without_verbs(&lab.vms()[1]);
    let stopped = user.task(&task).exits(125).says("NCCL on vm2 fell back from RoCE to TCP");
    stopped.says("verbs-missing").says("host vm2").says("Failed to open libibverbs.so");
    assert_verdict(&user, "train", "failed", "NCCL uses Socket");
}

fn another_rdma_program_is_proven_and_its_neighbour_on_tcp_is_not(lab: &Lab) {
    let (neighbour, user) = (user(lab), user(lab));
    neighbour.submit("rdma", &gang("rdma", "", &ping_pong("-n 100000000")));
    wait_for_verdict(&neighbour, "rdma", PORTS);
    assert_verdict(&neighbour, "rdma", "proven", "the job uses queue pairs in ibv_rc_pingpong");
    let node = neighbour.json(&["metrics", "rdma", "--json"])["nodes"][1].clone();
    assert!(node["packet_rates"][0]["sent_per_second"].as_f64() > Some(0.0), "{node:#}");

    // It goes on until the port that they share has carried a good deal.
    let tcp = "sent=/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts; read -r from <$sent
  [ $FABRUN_NODE_RANK = 0 ] && { until [ -e sent ]; do sleep 0.5; done; exit; }
  until read -r now <$sent && ((now > from + 1000)); do echo more; sleep 0.5; done | ssh $MASTER_ADDR 'cat >received'
  ssh $MASTER_ADDR touch sent || :";
    user.task(&gang("tcp", "", tcp)).exits(0);
    assert_verdict(&user, "tcp", "unproven", "no queue pair of the job");
}

fn what_runs_by_hand_runs_and_each_fall_back_has_its_own_cause(lab: &Lab) {
    let (user, vms) = (user(lab), lab.vms());
    let cause = |name: &str| user.run(&["diagnose", name, "--json"]).json()["cause"].clone();
    let required = |before: &str| {
        user.task(&gang("required", "fabric: require", &format!("{before} {NCCL}"))).exits(125)
    };
    {
        let _set =
            vms.each_ref().map(|vm| vm.change("echo NCCL_IB_DISABLE=1 >/etc/nccl.conf", "rm /etc/nccl.conf"));
        user.task(&gang("disabled", "", NCCL)).exits(0).prints("over Socket").says("warning: NCCL uses TCP");
        assert_eq!(cause("disabled"), "ib-disabled");
    }
    required("# fabrun: allow ib-disabled\n  NCCL_IB_DISABLE=1").says("ib-disabled");
    required("NCCL_IB_HCA=mlx5").says("no-rdma-device");
    {
        let _gone = vms.each_ref().map(without_verbs);
        user.task(&gang("alone", "", "nccl_exchange 0 1 - 0")).exits(0).prints("[1] connected alone");
        // One RoCE port may be a plain Ethernet card.
        user.task(&gang("plain", "", NCCL)).exits(0).prints("over Socket");
        assert_eq!(cause("plain"), "verbs-missing");
        required("").says("verbs-missing");
    }
    let task = gang("cut", "", &format!("echo placed; until [ -e /run/go ]; do sleep 0.2; done; {NCCL}"));
    let run = user.start_task_until(&task, "[0] placed");
    let _down = vms[0].change(
        "ip link set eth1 down",
        "ip link set eth1 up; until rdma link | grep -q ACTIVE; do sleep 0.2; done",
    );
    let _go = vms.each_ref().map(|vm| vm.change("touch /run/go", "rm /run/go"));
    run.finish().exits(125).says("rdma-port-down").says("rxe0 is Down");
}

fn check_and_the_doctor_miss_the_verbs_library(lab: &Lab) {
    let (user, vms) = (user(lab), lab.vms());
    let check = || user.run(&["check", "lab", "--method", "tcp"]);
    vms[1].install(&lab.folder.join("fabrun"), "/usr/local/bin/fabrun");
    let doctor = || vms[1].shell("fabrun doctor host || :");
    check().exits(0);
    assert!(!doctor().contains("verbs-missing"));
    let _gone = vms.each_ref().map(without_verbs);
    check().exits(1).prints("on every node, a job does not find libibverbs.so.1");
    assert!(doctor().contains("verbs-missing"));
}

fn a_job_with_its_own_nccl_log_is_proven_only_on_rdma(lab: &Lab) {
    let user = user(lab);
    let silent = format!("NCCL_DEBUG=WARN NCCL_DEBUG_FILE=own.log EXCHANGE_SECONDS=1000 {NCCL}");
    user.submit("silent", &gang("silent", "", &silent));
    wait_for_verdict(&user, "silent", PORTS);
    assert_verdict(&user, "silent", "proven", "the job uses queue pairs in nccl_exchange");
    user.run(&["stop", "-y", "silent"]).exits(0);

    // As under mpirun, a little goes over RDMA while NCCL has silently fallen back.
    let little = ping_pong("-s 64 -n 1000");
    user.submit("beside", &gang("beside", "", &format!("({little}) & NCCL_IB_DISABLE=1 {silent}")));
    wait_for_verdict(&user, "beside", "over TCP, and its queue pairs show no more");
}

fn plain_mpirun_trains_where_both_hosts_have_docker0(lab: &Lab) {
    let user = user(lab);
    user.write("train.py", include_str!("../../../fixtures/mpi_train.py"));
    let mpirun = "mpirun -n 2 -N 1 --hostfile $FABRUN_MPI_HOSTFILE python3 train.py 3";
    let on_master = format!("[ $FABRUN_NODE_RANK = 0 ] || exec sleep infinity; {mpirun}");
    user.task(&gang("mpi", "files: [train.py]\nstop_criteria: master-done", &on_master))
        .exits(0)
        .prints("rank 1 of 2 trained");
    // Open MPI takes RDMA by itself only on hardware cards.
    assert_verdict(&user, "mpi", "unproven", "no queue pair of the job");
}

fn a_container_is_proven_from_its_queue_pairs(lab: &Lab) {
    let start = "mkdir -p /etc/docker; echo '{\"bridge\": \"none\", \"iptables\": false}' >/etc/docker/daemon.json; systemctl start docker";
    let _engines = lab.vms().each_ref().map(|vm| {
        vm.install(&cached("busybox.tar"), "/tmp/busybox.tar");
        let stop = "systemctl stop docker.socket docker containerd; rm -f /run/docker.sock; ip link add docker0 up type bridge && ip address add 172.17.0.1/16 dev docker0 || :";
        vm.change(&format!("{start}; docker import /tmp/busybox.tar busybox"), stop)
    });
    let user = user(lab);
    let image = "image: busybox\nuser: ada\nvolumes: [/usr:/usr, /lib:/lib, /lib64:/lib64, /etc/libibverbs.d:/etc/libibverbs.d]";
    user.submit("boxed", &gang("boxed", image, &format!("ulimit -l; {}", ping_pong("-n 100000000"))));
    wait_for_verdict(&user, "boxed", PORTS);
    user.run(&["logs", "boxed"]).exits(0).prints("[1] unlimited");
}
