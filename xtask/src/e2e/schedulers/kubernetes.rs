//! Runs on real Kubernetes, mostly with only a namespace's rights.

use serde_json::{Value, json};
use xtask::user::User;
use xtask::{Json, processes, wait_for, wait_until};

use super::exported::install_ray_job_definition;
use super::one_file::{add_fixture, assert_actors_on_two_nodes};
use super::slurm::{assert_ends, assert_numbered_lines, start_waiting_gang};
use crate::lab::kubernetes::Cluster;
use crate::lab::{Lab, cached};

crate::e2e::tests![
    the_objects_have_what_the_task_asks_for,
    every_ending_has_its_status_and_its_whole_log,
    logs_outlive_pods_that_end_with_no_server,
    pods_that_cannot_start_are_explained,
    the_monitor_and_check_work_in_pods,
    kuberay_gets_a_ray_job,
    a_run_outlives_the_api_server_but_not_its_node,
];

pub const BUSYBOX: &str = "backends: [kubernetes]\nimage: localhost/busybox:1\n";

#[track_caller]
pub fn assert_nothing_left(cluster: &Cluster) {
    assert_eq!(cluster.kubectl("get jobs,pods,services,secrets --ignore-not-found -o name"), "");
    wait_until("the pods' processes to end", || {
        cluster.processes("fabrun").iter().all(|pid| !processes::command_line(*pid).contains(" agent "))
    });
}

pub fn wait_for_reason(user: &User, name: &str, words: &str) {
    user.wait_for_run(name, words, |run| {
        assert!(run["finished_at"].is_null(), "{run:#}");
        run["reason"].as_str().is_some_and(|reason| reason.contains(words))
    });
}

fn the_objects_have_what_the_task_asks_for(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user_as("admin"));
    user.run_with_input(&["secret", "set", "token"], "hunter2").exits(0);
    user.write("note", "sent");
    let data = lab.shared_folder("data-");
    let disk = json!({"accessModes": ["ReadWriteMany"], "storageClassName": ""});
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": {"accessModes": disk["accessModes"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": data}}},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "results"}, "spec": {"accessModes": disk["accessModes"], "volumeName": "disk", "resources": {"requests": {"storage": "1Gi"}}}},
    ]});
    std::fs::write(data.join("objects.json"), objects.to_string()).unwrap();
    cluster.kubectl(&format!("apply -f {}/objects.json", data.display()));
    let task = r#"
nodes: 2
user: "1234:100"
env: ["TOKEN=${{ secrets.token }}"]
registry_auth: {username: ada, password: "${{ secrets.token }}"}
files: [note]
volumes: [results:/results]
resources: {gpu: 8, shm_size: 200MB}
kubernetes: {namespace: team, node_selector: {kubernetes.io/os: linux}, tolerations: [{key: team, operator: Exists}], labels: {team: vision}}
commands:
  - echo "$(id -u) $TOKEN $FROM_IMAGE $(cat note) $(stat -f -c %T /dev/shm)" | tee /results/$DSTACK_NODE_RANK
  - sleep 600
"#;
    user.submit_until("shape", &format!("{BUSYBOX}{task}"), "[1] 1234 *** yes sent tmpfs");
    user.run(&["ssh", "shape", "--job", "1", "--", "cat /results/1"]).exits(0).prints("1234 hunter2");

    let job = &cluster.items("jobs")[0];
    let (spec, pod) = (&job["spec"], &job["spec"]["template"]["spec"]);
    assert_eq!((&spec["completionMode"], &spec["backoffLimit"]), (&json!("Indexed"), &json!(0)));
    assert_eq!(pod["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
    assert_eq!(pod["tolerations"][0]["key"], "team");
    assert_eq!(
        pod["containers"][0]["resources"]["limits"],
        json!({"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "32"})
    );
    assert!(!job.to_string().contains("hunter2") && !job.to_string().contains("privileged"));
    let others = cluster.items("pods,services,secrets");
    let is_owned = |object: &Value| {
        let metadata = &object["metadata"];
        metadata["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
            && metadata["labels"]["fabrun/run"] == "shape"
            && metadata["labels"]["team"] == "vision"
    };
    assert!(
        others.len() == 5 && others.iter().all(is_owned) && others[2]["spec"]["clusterIP"] == "None",
        "{others:#?}"
    );
    user.run(&["stop", "-y", "--abort", "shape"]).exits(0);
    assert_nothing_left(cluster);
}

fn every_ending_has_its_status_and_its_whole_log(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    let whole = |name: &str| {
        (0..2).for_each(|rank| assert_eq!(assert_numbered_lines(&user, name, rank, "farewell"), ""))
    };

    start_waiting_gang(&user, "stopped", BUSYBOX);
    processes::kill_and_wait(user.server_pid());
    user.run(&["stop", "-y", "stopped"]).exits(0);
    assert_ends(&user, "stopped", "terminated", "stopped by the user", None);
    whole("stopped");
    assert_nothing_left(cluster);

    start_waiting_gang(&user, "deleted", BUSYBOX);
    cluster.kubectl("delete pods --wait=false --selector batch.kubernetes.io/job-completion-index=1");
    assert_eq!(assert_ends(&user, "deleted", "failed", "was deleted", Some("node-lost"))["failed_rank"], 1);
    whole("deleted");
    assert_nothing_left(cluster);

    cluster.kubectl(&format!("delete {}", start_waiting_gang(&user, "cancelled", BUSYBOX)));
    assert_ends(&user, "cancelled", "terminated", "was deleted", None);
    whole("cancelled");
    assert_nothing_left(cluster);
}

fn logs_outlive_pods_that_end_with_no_server(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    let gate = lab.shared_folder("gate-");
    let commands = "['echo waiting $DSTACK_NODE_RANK >&2', 'until [ -e /gate/open ]; do sleep 0.1; done', 'seq 20000; echo end; exit $((DSTACK_NODE_RANK * 3))']";
    let task = format!("{BUSYBOX}nodes: 2\nvolumes: ['{}:/gate']\ncommands: {commands}", gate.display());
    user.submit("alone", &task);
    (0..2).for_each(|rank| user.wait_for_log("alone", &format!("waiting {rank}")));
    processes::kill_and_wait(user.server_pid());
    std::fs::write(gate.join("open"), "").unwrap();
    wait_until("the pods to give their nodes back", || {
        cluster.items("pods").iter().all(|pod| pod["status"]["phase"] == "Succeeded")
    });

    assert_eq!(user.wait_for_status("alone", "failed")["exit_code"], 3);
    let logs = user.run(&["logs", "alone"]).exits(0).prints("[0] end").prints("[1] end");
    assert_eq!((logs.stdout.lines().count(), logs.stderr.as_str()), (2 * 20002, ""));
    assert_nothing_left(cluster);
}

fn pods_that_cannot_start_are_explained(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    let task = |lines: &str| format!("{BUSYBOX}{lines}\ncommands: [echo started]");
    for (lines, words, key) in [
        ("kubernetes: {namespace: default}", "cannot create resource \"jobs\"", "kubernetes.namespace"),
        (
            "kubernetes: {tolerations: [{key: a, operator: Maybe}]}",
            "Unsupported value: \"Maybe\"",
            "kubernetes.tolerations",
        ),
        ("kubernetes: {node_selector: {a: \"b\\nc: d\"}}", "Invalid value", "kubernetes.node_selector"),
        ("privileged: true", "disallowed by cluster policy", "`privileged`"),
        ("user: ada", "only by number", "user"),
    ] {
        user.task(&task(lines)).exits(2).says(words).says(key);
    }

    user.submit("large", &task("resources: {gpu: 9}"));
    wait_for_reason(&user, "large", "2 Insufficient nvidia.com/gpu");
    user.run(&["stop", "-y", "large"]).exits(0);

    let partial =
        user.task(&task("nodes: 3\nresources: {gpu: 8}\nkubernetes: {gang_timeout: 2s}")).exits(125);
    assert_eq!(partial.says("was released: 2 of its 3 pods have a node").stdout, "");
    user.task("backends: [kubernetes]\nimage: head:5000/missing:1\nkubernetes: {gang_timeout: 2s}\ncommands: [echo]").exits(125).says("its image cannot be pulled").says("head:5000/missing:1");
    user.task(&task("kubernetes: {secrets: [absent]}")).exits(125).says("secret \"absent\" not found");
    user.task(&task("kubernetes: {service_account: absent}")).exits(125).says("kubernetes.service_account");
    assert_nothing_left(cluster);

    // With `retry`, a gang that was released is submitted again, and runs once there is room.
    cluster.kubectl("cordon kube2");
    user.submit("patient", &task("nodes: 2\nresources: {gpu: 8}\nretry: {on_events: [no-capacity]}\nkubernetes: {gang_timeout: 2s}"));
    wait_for_reason(&user, "patient", "it is submitted again");
    cluster.kubectl("uncordon kube2");
    assert_eq!(user.run(&["attach", "patient"]).exits(0).sorted_lines(), ["[0] started", "[1] started"]);
    assert_nothing_left(cluster);
}

fn the_monitor_and_check_work_in_pods(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    // The pods are shown their hosts' stand-ins, where a device plugin and a toolkit would put the real ones.
    cluster.on_each_node(|host| host.present_rdma(&lab.folder, "efa", 4));
    let gang = |name: &str, devices: &str, command: &str| {
        format!(
            "name: {name}\nbackends: [kubernetes]\nimage: localhost/debian:1\nnodes: 2\nresources: {{gpu: 8}}\ncommands: [\"{command}\"]\n\
             volumes: [/sys/class:/sys/class, /usr/local/bin:/usr/local/bin{devices}]"
        )
    };
    let devices = ", /dev/infiniband:/dev/infiniband";
    user.task(&gang("slow", devices, "NCCL_NET= stand-in-nccl Socket 2; sleep 600"))
        .exits(125)
        .says("fell back from EFA to TCP");
    user.task(&gang("blind", "", "echo"))
        .exits(125)
        .says("has no device for them")
        .says("kubernetes.resources");
    cluster.on_each_node(|host| drop(host.shell("umount /sys/class; rm -r /dev/infiniband")));

    let report =
        user.json(&["check", "kubernetes", "--image", "localhost/busybox:1", "--gpu", "8", "--json"]);
    let statuses: Vec<_> = report["nodes"].items().iter().map(|node| &node["status"]).collect();
    assert!(statuses == ["ok", "ok"] && report["pairs"][0]["busbw"].as_f64() > Some(0.0), "{report:#}");
    wait_until("the check's objects to go", || cluster.items("jobs,pods").is_empty());
    assert_nothing_left(cluster);
}

fn kuberay_gets_a_ray_job(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    install_ray_job_definition(lab);
    cluster.kubectl("create role ray --verb='*' --resource=rayjobs.ray.io");
    cluster.kubectl("create rolebinding ray --role=ray --user=trainer");
    add_fixture(lab, &user, "ray_actors.py");
    let task = format!(
        r#"
        backends: [kubernetes]
        image: localhost/debian:1
        nodes: 2
        launch: ray
        env: ["FROM_TASK=it's $HOME", SET_UP=yes, "PATH={0}/bin:/usr/bin:/bin"]
        files: [ray_actors.py]
        volumes: ["{0}:{0}"]
        resources: {{gpu: 8, cpu: 1..}}
        commands: [echo set up $DSTACK_NODE_RANK, python ray_actors.py]
        "#,
        cached("ray").display()
    );
    let plan = |task: &str| user.task_with(task, &["--dry-run", "--json"]).exits(0).json();
    assert_eq!(plan(&task.replace("echo set up", "export A=b; echo"))["scheduler"]["kind"], "Job");
    let attached = user.start_task(&task, &[]);
    let job = wait_for("the RayJob", || cluster.items("rayjobs").pop());
    let (name, ray) = (job["metadata"]["name"].text(), &job["spec"]["rayClusterSpec"]);
    assert_eq!(ray["headGroupSpec"]["template"], ray["workerGroupSpecs"][0]["template"]);
    cluster.kubectl(&format!(r#"patch rayjob {name} --subresource=status --type=merge -p '{{"status": {{"jobDeploymentStatus": "Initializing"}}}}'"#));
    cluster.kubectl(&format!(
        "get rayjob {name} -o json | python3 {0}/fixtures/kuberay.py >{0}/pods.json",
        lab.folder.display()
    ));
    let pods = std::fs::read_to_string(lab.folder.join("pods.json")).unwrap();
    assert!(!pods.contains("--num-cpus"), "Ray is held to the least that the task asks for: {pods}");
    cluster.kubectl(&format!("create -f {}/pods.json", lab.folder.display()));
    assert_actors_on_two_nodes(&attached.finish().exits(0).prints("[1] set up 1").stdout);
    assert!(cluster.items("rayjobs,pods,secrets").is_empty());
    wait_until("the operator's Service to go", || cluster.items("services").is_empty());
    cluster.kubectl("delete rolebinding ray");
}

fn a_run_outlives_the_api_server_but_not_its_node(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    start_waiting_gang(&user, "downed", BUSYBOX);
    cluster.without_api_server(|| wait_for_reason(&user, "downed", "kubernetes is out of reach"));
    let run = user.wait_for_run("downed", "contact", |run| run["reason"].is_null());
    assert_eq!(run["status"], "running");

    let lost = u32::from(run["jobs"][1]["node"] == "kube2");
    cluster.without_kube2(|| {
        let reason = "on kube2 is on a node that has stopped answering";
        assert_ends(&user, "downed", "failed", reason, Some("node-lost"));
        assert_eq!(assert_numbered_lines(&user, "downed", 1 - lost, "farewell"), "");
        let gaps = assert_numbered_lines(&user, "downed", lost, "waiting");
        assert!(gaps.contains("any later output is missing"));
        assert_nothing_left(cluster);
    });
}
