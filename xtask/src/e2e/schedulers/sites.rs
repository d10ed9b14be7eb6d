//! Real Kubernetes with what sites add to it: Kueue, DRA drivers, Pod Security and autoscalers.

use serde_json::{Value, json};
use xtask::user::User;
use xtask::{Json, processes, wait_for, wait_until};

use super::kubernetes::{BUSYBOX, assert_nothing_left, wait_for_reason};
use super::slurm::assert_ends;
use crate::lab::Lab;
use crate::lab::kubernetes::Cluster;

crate::e2e::tests![
    a_finished_run_whose_pods_have_gone_is_not_run_again,
    a_queue_admits_a_job_or_says_why_not,
    efa_pods_need_no_huge_pages,
    gb200_pods_claim_their_nics_and_an_imex_channel,
    pods_get_what_their_namespace_allows,
];

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
const DRANET: &str = "cloud.google.com/gke-networking-dra-driver";
const CHANNEL_CLASS: &str = "compute-domain-default-channel.nvidia.com";

pub fn install_definitions(lab: &Lab) {
    let cluster = lab.kubernetes();
    cluster.kubectl(&format!("apply -f {}/fixtures/definitions.yaml", lab.folder.display()));
    let may_list = "auth can-i list workloads.kueue.x-k8s.io --as trainer";
    wait_until("the definitions", || {
        ["get workloads,computedomains", may_list]
            .iter()
            .all(|command| cluster.try_kubectl(command).code == Some(0))
    });
}

/// What Kueue does with the one Job, given the local queue `main`, whose cluster queue has these
/// resources and device classes.
fn judge_as_kueue(cluster: &Cluster, job: &Value, covered: &[&str], has_room: bool) {
    let (metadata, pod) = (&job["metadata"], &job["spec"]["template"]["spec"]);
    let name = metadata["name"].text();
    let queue = &metadata["labels"]["kueue.x-k8s.io/queue-name"];
    let asked = ["limits", "requests"].map(|key| pod["containers"][0]["resources"][key].as_object());
    let uncovered =
        asked.into_iter().flatten().flat_map(|map| map.keys()).find(|name| !covered.contains(&name.as_str()));
    let claimed = pod["resourceClaims"].as_array().into_iter().flatten().map(|claim| {
        let template = claim["resourceClaimTemplateName"].text();
        let request =
            cluster.kubectl(&format!("get resourceclaimtemplate {template} -o 'jsonpath={{..exactly}}'"));
        let request: Value = serde_json::from_str(&request).unwrap();
        assert_eq!(request["allocationMode"], "ExactCount", "Kueue takes no other mode");
        request["deviceClassName"].text().to_owned()
    });
    let unmapped = claimed.into_iter().find(|class| !covered.contains(&class.as_str()));
    let flavors = "couldn't assign flavors to pod set main";
    let message = match (unmapped, uncovered) {
        _ if queue != "main" => format!("LocalQueue {} doesn't exist", queue.text()),
        (Some(class), _) => format!("DeviceClass {class} is not mapped in DRA configuration for podset main"),
        (_, Some(resource)) => format!("{flavors}: resource {resource} unavailable in ClusterQueue"),
        _ if !has_room => format!("{flavors}: insufficient unused quota for nvidia.com/gpu in flavor h100"),
        _ => {
            cluster.kubectl(&format!(r#"patch job {name} -p '{{"spec": {{"suspend": false}}}}'"#));
            return;
        }
    };
    cluster.create(&json!({
        "apiVersion": "kueue.x-k8s.io/v1beta2",
        "kind": "Workload",
        "metadata": {
            "generateName": format!("job-{name}-"),
            "labels": {"kueue.x-k8s.io/job-uid": metadata["uid"]},
            "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": metadata["uid"]}],
        },
        "status": {"conditions": [{"type": "QuotaReserved", "status": "False", "message": message}]},
    }));
}

fn next_job(cluster: &Cluster, earlier: &Value) -> Value {
    wait_for("the Job", || {
        cluster.items("jobs").pop().filter(|job| job["metadata"]["uid"] != earlier["metadata"]["uid"])
    })
}

fn a_queue_admits_a_job_or_says_why_not(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user_as("admin"));
    install_definitions(lab);
    let submit = |user: &User, name: &str, queue: &str, nodes: u32, has_room: bool| {
        let lines =
            format!("nodes: {nodes}\nresources: {{gpu: 8}}\nkubernetes: {{namespace: team, queue: {queue}}}");
        user.submit(name, &format!("{BUSYBOX}{lines}\ncommands: [echo admitted, sleep 600]"));
        let job = next_job(cluster, &Value::Null);
        judge_as_kueue(cluster, &job, &["nvidia.com/gpu"], has_room);
        job
    };
    submit(&user, "uncovered", "main", 2, true);
    let run = assert_ends(&user, "uncovered", "failed", "vpc.amazonaws.com/efa unavailable", None);
    assert!(run["reason"].text().contains("kubernetes.resources"), "{run:#}");

    let user = lab.kubernetes_user();
    submit(&user, "misspelt", "mian", 1, true);
    assert_ends(&user, "misspelt", "failed", "LocalQueue mian doesn't exist", None);

    let job = submit(&user, "queued", "main", 1, false);
    wait_for_reason(&user, "queued", "until the queue main admits it: couldn't assign flavors");
    judge_as_kueue(cluster, &job, &["nvidia.com/gpu"], true);
    user.wait_for_log("queued", "admitted");
    let name = job["metadata"]["name"].text();
    cluster.kubectl(&format!(r#"patch job {name} -p '{{"spec": {{"suspend": true}}}}'"#));
    assert_ends(&user, "queued", "failed", "was suspended", Some("preempted"));
    assert_nothing_left(cluster);
}

/// An autoscaler removes a node whose pods have ended, and Kubernetes then deletes those pods.
fn a_finished_run_whose_pods_have_gone_is_not_run_again(lab: &Lab) {
    let (cluster, user, gate) = (lab.kubernetes(), lab.kubernetes_user(), lab.shared_folder("gate-"));
    // Both nodes of `whole` end unseen. Node 0 of `partly` is still running when the server is back.
    for (name, waits_for) in [("whole", "open"), ("partly", "open$DSTACK_NODE_RANK")] {
        let commands = format!(
            "['echo waiting $DSTACK_NODE_RANK', 'until [ -e /gate/{waits_for} ]; do sleep 0.1; done', echo saved]"
        );
        let lines = format!("nodes: 2\nmax_restarts: 3\nvolumes: ['{}:/gate']", gate.display());
        user.submit(name, &format!("{BUSYBOX}{lines}\ncommands: {commands}"));
    }
    for name in ["whole", "partly"] {
        (0..2).for_each(|rank| user.wait_for_log(name, &format!("waiting {rank}")));
    }
    processes::kill_and_wait(user.server_pid());
    ["open", "open1"].iter().for_each(|name| std::fs::write(gate.join(name), "").unwrap());
    wait_until("three pods to end", || {
        cluster.items("jobs").iter().filter_map(|job| job["status"]["succeeded"].as_u64()).sum::<u64>() == 3
    });
    cluster.kubectl("delete pods --field-selector status.phase=Succeeded");

    let assert_unknown = |name: &str| {
        let run = user.wait_for_run(name, "the end, or a restart", |run| {
            !run["finished_at"].is_null() || run["attempts"] != 1
        });
        assert!(run["attempts"] == 1 && run["cause"] != "node-lost", "{run:#}");
        assert_ends(&user, name, "failed", "its result is not known", None);
    };
    assert_unknown("whole");
    assert_eq!(user.describe("partly")["status"], "running");
    std::fs::write(gate.join("open0"), "").unwrap();
    assert_unknown("partly");
    user.run(&["logs", "partly"]).prints("[0] saved");
    assert_nothing_left(cluster);
}

fn pods_get_what_their_namespace_allows(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    let resource = r#"patch node kube1 kube2 --subresource=status --type=merge -p '{"status": {"capacity": {"rdma/ib": "1"}}}'"#;
    cluster.kubectl(resource);
    // The bits of IPC_LOCK and SYS_NICE.
    let report =
        "bits=0x$(grep CapBnd /proc/self/status | cut -f2); echo $((bits >> 14 & 1)) $((bits >> 23 & 1))";
    let granted = |lines: &str| {
        let command = format!("{report} $NVIDIA_DRIVER_CAPABILITIES $NCCL_CUMEM_HOST_ENABLE");
        let task = format!("{BUSYBOX}resources: {{gpu: 1}}\ncommands: ['{command}']\n{lines}");
        user.task(&task).exits(0).stdout.trim().to_owned()
    };
    let infiniband = "kubernetes: {resources: {rdma/ib: 1}}";
    let driver = "compute,utility,graphics,video,compat32";
    let enforce = |level: &str| {
        cluster
            .kubectl(&format!("label namespace team --overwrite pod-security.kubernetes.io/enforce{level}"))
    };
    let open = granted(infiniband);
    enforce("=baseline");
    let baseline = granted(infiniband);
    enforce("=restricted");
    let restricted = granted("user: '1234'");
    enforce("-");
    assert_eq!(
        [open, baseline, restricted],
        [format!("1 1 {driver}"), format!("0 0 {driver}"), format!("0 0 {driver} 0")]
    );
    cluster.kubectl(&resource.replace(r#""1""#, r#""0""#));
    assert_nothing_left(cluster);
}

/// Karpenter starts no node for a pod that asks for huge pages. These nodes have none, to the same effect.
fn efa_pods_need_no_huge_pages(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user());
    cluster.kubectl(&format!("label nodes --all {INSTANCE_TYPE}=p5.48xlarge"));
    let lines = "nodes: 2\ninstance_types: [p5.48xlarge]\nresources: {gpu: 8}\nfabric: warn";
    user.submit("paged", &format!("{BUSYBOX}{lines}\ncommands: ['echo pages $FI_EFA_USE_HUGE_PAGE']"));
    let reason = wait_for("the scheduler's word", || {
        let run = user.describe("paged");
        let reason = run["reason"].as_str().unwrap_or_default().to_owned();
        (run["status"] == "done" || reason.contains("Insufficient")).then_some(reason)
    });
    user.run(&["stop", "-y", "paged"]);
    cluster.kubectl(&format!("label nodes --all {INSTANCE_TYPE}-"));
    assert_eq!(reason, "");
    user.run(&["logs", "paged"]).prints("[1] pages 0");
    assert_nothing_left(cluster);
}

/// What NVIDIA's controller does with the one ComputeDomain.
fn make_channel_template(cluster: &Cluster) {
    let domain = wait_for("the ComputeDomain", || cluster.items("computedomains").pop());
    let (name, uid) = (&domain["metadata"]["name"], &domain["metadata"]["uid"]);
    assert_eq!(domain["spec"]["numNodes"], 2);
    cluster.create(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {
            "name": domain["spec"]["channel"]["resourceClaimTemplate"]["name"],
            "ownerReferences": [{"apiVersion": domain["apiVersion"], "kind": "ComputeDomain", "name": name, "uid": uid}],
        },
        "spec": {"spec": {"devices": {"requests": [{"name": "channel", "exactly": {"deviceClassName": CHANNEL_CLASS}}]}}},
    }));
}

/// The real scheduler allocates the devices. No driver prepares them, so the pods never start.
fn gb200_pods_claim_their_nics_and_an_imex_channel(lab: &Lab) {
    let (cluster, user) = (lab.kubernetes(), lab.kubernetes_user_as("admin"));
    install_definitions(lab);
    for node in ["kube1", "kube2"] {
        for (driver, count) in [("dra.net", 4), ("compute-domain.nvidia.com", 1)] {
            let devices: Vec<_> =
                (0..count).map(|index| json!({"name": format!("device-{index}")})).collect();
            cluster.create(&json!({
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceSlice",
                "metadata": {"generateName": "lab-"},
                "spec": {"driver": driver, "nodeName": node, "devices": devices, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}},
            }));
        }
    }
    cluster.kubectl(&format!("label nodes --all {INSTANCE_TYPE}=a4x-highgpu-4g {DRANET}=true"));
    let task = format!("{BUSYBOX}nodes: 2\nresources: {{gpu: 4}}\ncommands: [echo]\n");
    let with = |keys: &str| format!("{task}kubernetes: {{namespace: team, {keys}}}");
    let allocated_devices = || {
        wait_until("the pods to have nodes", || {
            cluster.items("pods").iter().filter(|pod| pod["spec"]["nodeName"].is_string()).count() == 2
        });
        let devices = cluster.kubectl("get resourceclaims -o 'jsonpath={..results[*].driver}'");
        ["dra.net", "compute-domain"].map(|driver| devices.matches(driver).count())
    };
    let stop = |name: &str| {
        user.run(&["stop", "-y", name]).exits(0);
        wait_until("the claims to go", || {
            cluster.items("computedomains,resourceclaimtemplates,resourceclaims").is_empty()
        });
    };

    user.submit("linked", &with(""));
    assert!(!next_job(cluster, &Value::Null).to_string().contains("rdma-0"));
    make_channel_template(cluster);
    assert_eq!(allocated_devices(), [8, 2]);
    stop("linked");

    // A queue that knows the NICs' class and not the channel's.
    user.submit("queued", &with("queue: main"));
    let (first, covered) = (next_job(cluster, &Value::Null), ["nvidia.com/gpu", "mrdma.google.com"]);
    make_channel_template(cluster);
    judge_as_kueue(cluster, &first, &covered, true);
    let second = next_job(cluster, &first);
    assert_eq!([&first, &second].map(|job| job.to_string().contains("NCCL_MNNVL_ENABLE")), [false, true]);
    judge_as_kueue(cluster, &second, &covered, true);
    assert_eq!(allocated_devices(), [8, 0]);
    stop("queued");

    user.task(&with("resource_claims: [absent]"))
        .exits(2)
        .says("`absent`")
        .says("kubernetes.resource_claims");
    cluster.kubectl(&format!("label nodes --all {INSTANCE_TYPE}- {DRANET}-"));
    cluster.kubectl("delete resourceslices --all");
    assert_nothing_left(cluster);
}
