//! Runs that restart on Slurm and Kubernetes.

use xtask::{Json, processes, wait_until};

use super::super::recovery::{timeline, wait_for_attempt, waiting_gang};
use super::kubernetes::BUSYBOX;
use crate::lab::Lab;
use crate::lab::slurm::{ask, wait_for_idle_nodes};

crate::e2e::tests![
    slurm_resubmits_after_a_warning_a_preemption_and_a_lost_node,
    a_broken_node_is_left_out_of_the_next_submission,
    kubernetes_resubmits_after_a_deleted_pod_a_hang_and_a_lost_node,
];

fn slurm_resubmits_after_a_warning_a_preemption_and_a_lost_node(lab: &Lab) {
    let (user, _) = lab.slurm_user(false);
    user.add_config("node_timeout: 5s");
    let task = waiting_gang(5).replace("echo rank", "echo step $FABRUN_ATTEMPT; echo rank");
    let task = format!("resources: {{gpu: 8}}\nslurm: {{time: 30m}}\nprogress: 'step (\\d+)'{task}");
    user.submit("lasting", &task);
    let job = || user.describe("lasting")["scheduler"]["id"].text().to_owned();

    wait_for_attempt(&user, "lasting", 1);
    // Slurm looks at time limits twice a minute, and then finds this one within the warning's two minutes.
    ask(&format!("scontrol update job={} TimeLimit=2", job()));
    wait_for_attempt(&user, "lasting", 2);
    ask("sbatch --nodes=2 --partition=urgent --exclusive --output=/dev/null --chdir=/ --wrap true");
    // The first is cut off. The second has the coordinator, and dies, since the shared folder cannot be cut off here.
    for (attempt, host) in [(3, 1), (4, 0)] {
        wait_for_attempt(&user, "lasting", attempt);
        let lost = &lab.plain_hosts()[host];
        lost.set_link(false);
        if host == 0 {
            let victims = ["agent conduct", "agent supervise", "sleep 4010"].map(|text| lost.processes(text));
            victims.concat().into_iter().for_each(processes::kill_and_wait);
        }
        wait_until("the loss", || {
            user.describe("lasting")["history"][attempt as usize - 1]["cause"] == "node-lost"
        });
        lost.set_link(true);
    }
    processes::kill_and_wait(user.server_pid());

    let run = user.wait_for_status("lasting", "done");
    let causes: Vec<_> =
        timeline(&run).iter().map(|line| line.split(' ').nth(2).unwrap().to_owned()).collect();
    assert_eq!(causes, ["preempted", "preempted", "node-lost", "node-lost", "none"]);
    assert!(run["history"][2]["node"] == "node2" && run["history"][3]["node"] == "node1");
    user.run(&["logs", "lasting"])
        .prints("saved 0 in 1")
        .prints("saved 1 in 1")
        .prints("saved 0 in 2")
        .prints("saved 1 in 2");
    wait_for_idle_nodes();
}

fn a_broken_node_is_left_out_of_the_next_submission(lab: &Lab) {
    let task = "name: moving\nmax_restarts: 1\ncommands: ['[ $FABRUN_ATTEMPT = 2 ] || { echo CUDA error: uncorrectable ECC error encountered; exit 1; }']";
    for (user, lines) in [(lab.slurm_user(false).0, ""), (lab.kubernetes_user(), BUSYBOX)] {
        user.task(&format!("{lines}{task}")).exits(0);
        let run = user.describe("moving");
        let [first, second] = run["history"].items() else { panic!("{run:#}") };
        assert!(first["cause"] == "gpu-hardware" && first["nodes"] != second["nodes"], "{run:#}");
    }
}

fn kubernetes_resubmits_after_a_deleted_pod_a_hang_and_a_lost_node(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    user.add_config("node_timeout: 5s");
    let task =
        waiting_gang(4).replace("sleep 4010 & wait", "[ $FABRUN_ATTEMPT = 2 ] || echo .; sleep 0.5 & wait");
    user.submit("lasting", &format!("{BUSYBOX}resources: {{gpu: 8}}\nhang_timeout: 4{task}"));
    wait_for_attempt(&user, "lasting", 1);
    let second_pod = "-l batch.kubernetes.io/job-completion-index=1";
    // A job can start before its pod's keep-alive, which cannot catch a signal while it is being loaded.
    wait_until("the holder", || cluster.kubectl(&format!("logs {second_pod}")).contains("runs a job"));
    cluster.kubectl(&format!("delete pod --wait=false {second_pod}"));
    wait_for_attempt(&user, "lasting", 3);
    cluster.without_kube2(|| {
        wait_until("the loss", || user.describe("lasting")["history"][2]["cause"] == "node-lost");
        assert!(cluster.processes("sleep 0.5").is_empty(), "the lost pod's job has outlived its lease");
    });
    let run = user.wait_for_status("lasting", "done");
    let causes: Vec<_> = run["history"].items().iter().map(|attempt| attempt["cause"].as_str()).collect();
    assert_eq!(causes, [Some("node-lost"), Some("hang"), Some("node-lost"), None]);
    user.run(&["logs", "lasting"]).prints("saved 0 in 1").prints("saved 1 in 1");
    assert_eq!(cluster.kubectl("get jobs,pods,services,secrets --ignore-not-found -o name"), "");
}
