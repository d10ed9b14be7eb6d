//! What a scheduler is asked for, on clusters that no test can start: several partitions, EKS and GKE.

use fabrun_plan::schedulers::kubernetes::{self, Claims, KnownNode, Needs};
use fabrun_plan::schedulers::slurm::{self, Facts, NodeKind, pyxis};
use fabrun_protocol::cloud::Fabric;
use fabrun_spec::{Configuration, Document, Problem, SlurmCluster, Task};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn task(lines: &str) -> Task {
    let text = format!("type: task\nnodes: 2\ncommands: [train]\n{lines}");
    let Ok(Configuration::Task(task)) = Document::read("t", text.as_bytes()).unwrap().configuration() else {
        panic!()
    };
    Task::clone(&task)
}

const SINFO: &str = "cpu*|(null)
big|gpu:nvidia_h100_80gb:8(S:0-1),nvme:1
big|gpu:a100:8(S:0,1)
small|gpu:l40s:4
spare|gpu:l40s:4";

fn options(lines: &str) -> Result<String, Problem> {
    let (task, facts) = (task(lines), Facts { kinds: NodeKind::parse_all(SINFO), has_pyxis: false });
    Ok(slurm::request(&task, &SlurmCluster::default(), &facts)?.with_tasks(&task, 1).join(" "))
}

#[test]
fn slurm_is_asked_for_the_partition_and_the_type_that_fit() {
    assert_eq!(
        options("resources: {gpu: H100:8, cpu: 32}\nmax_duration: 90m").unwrap(),
        "--nodes=2 --ntasks-per-node=1 --mincpus=32 --gpus-per-node=nvidia_h100_80gb:8 --partition=big \
         --time=0-01:30:00 --mem=0 --exclusive --propagate=NONE"
    );
    assert_eq!(
        options("resources: {gpu: L40S:2}\nslurm: {partition: spare}").unwrap(),
        "--nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --gpus-per-node=2 --partition=spare --propagate=NONE"
    );
    assert_eq!(options("").unwrap(), "--nodes=2 --ntasks-per-node=1 --propagate=NONE");
}

#[test]
fn gpus_are_asked_for_as_the_site_counts_them() {
    assert_eq!(
        options("resources: {gpu: H100:1}\nslurm: {gpu_option: gres, directives: ['--gres=nvme:1']}")
            .unwrap(),
        "--nodes=2 --ntasks-per-node=1 --gres=gpu:nvidia_h100_80gb:1,nvme:1 --partition=big --propagate=NONE"
    );
    let facts = Facts { kinds: NodeKind::parse_all("dev*|(null)"), has_pyxis: false };
    let asked =
        |lines| slurm::request(&task(lines), &SlurmCluster::default(), &facts).unwrap().options.join(" ");
    assert_eq!(asked("resources: {gpu: H100:2}"), "--nodes=2 --mem=0 --exclusive --propagate=NONE");
    assert!(asked("resources: {gpu: 2}\nslurm: {partition: hidden}").contains("--gpus-per-node=2"));
}

#[test]
fn what_slurm_cannot_give_is_refused_by_name() {
    for (lines, words) in [
        ("resources: {gpu: L40S}", "several others do: small has l40s:4, spare has l40s:4"),
        ("resources: {gpu: H100:16}", "no node fits"),
        ("resources: {gpu: amd:MI300X}", "only NVIDIA's"),
        ("image: ubuntu", "no Pyxis"),
        ("privileged: true", "`privileged`"),
        ("user: ada", "`user`"),
        ("volumes: ['/a:/b']", "under another path"),
    ] {
        let message = options(lines).unwrap_err().message;
        assert!(message.contains(words), "{lines}: {message}");
    }
}

#[test]
fn images_get_the_form_that_pyxis_reads() {
    for (image, uri) in [
        ("nvcr.io/nvidia/pytorch:25.06-py3", "nvcr.io#nvidia/pytorch:25.06-py3"),
        ("localhost:5000/a", "localhost:5000#a"),
        ("docker.io/library/ubuntu", "library/ubuntu"),
        ("team/train:1", "team/train:1"),
        ("/fsx/train.sqsh", "/fsx/train.sqsh"),
        ("nvcr.io#nvidia/cuda", "nvcr.io#nvidia/cuda"),
    ] {
        assert_eq!(pyxis::image_uri(image), uri);
    }
    assert!(pyxis::options(&task("image: a\nvolumes: ['/a,/etc:/b']"), None, &[]).is_err());
}

fn node(machine: &str, offers: &[(&str, &str)]) -> KnownNode {
    let offers = offers.iter().chain(&[("nvidia.com/gpu", "8")]);
    KnownNode {
        labels: [("node.kubernetes.io/instance-type".into(), machine.into())].into(),
        allocatable: offers.map(|(name, amount)| ((*name).into(), (*amount).into())).collect(),
    }
}

fn cluster(nodes: Option<&[KnownNode]>) -> kubernetes::Facts {
    kubernetes::Facts { nodes: nodes.map(<[_]>::to_vec), ..Default::default() }
}

fn needs_in(lines: &str, facts: &kubernetes::Facts) -> Needs {
    Needs::of(&task(&format!("resources: {{gpu: 8}}\n{lines}")), facts).unwrap()
}

fn needs(lines: &str, nodes: Option<&[KnownNode]>) -> Needs {
    needs_in(lines, &cluster(nodes))
}

#[test]
fn a_pod_takes_all_of_its_nodes_fabric() {
    let efa = |count| node("p5.48xlarge", &[("vpc.amazonaws.com/efa", count), ("hugepages-2Mi", "21122Mi")]);
    let on_eks = needs("", Some(&[efa("1"), efa("32"), efa("32")]));
    assert_eq!(
        [&on_eks.devices["vpc.amazonaws.com/efa"], &on_eks.devices["hugepages-2Mi"]],
        ["32", "5120Mi"]
    );
    assert_eq!(on_eks.fabric, Some(Fabric::Efa));
    assert_eq!(needs("fabric: off", Some(&[efa("32"), efa("32")])).devices.len(), 1);

    let on_gke = needs("instance_types: [a4-highgpu-8g]", None);
    assert!(on_gke.rdma_networks.len() == 8 && on_gke.has_gib() && on_gke.fabric == Some(Fabric::Roce));

    for (resource, offered, asked) in [("nvidia.com/hostdev", "8", "8"), ("rdma/ib", "1k", "1")] {
        let nodes = [node("own", &[(resource, offered)]), node("own", &[(resource, offered)])];
        assert_eq!(needs("", Some(&nodes)).devices[resource], asked);
    }
}

#[test]
fn huge_pages_never_keep_a_pod_from_a_node() {
    let nodes = [node("p5.48xlarge", &[("vpc.amazonaws.com/efa", "32"), ("hugepages-2Mi", "21122Mi")])];
    let with = |group: &str| kubernetes::Facts { api_groups: vec![group.into()], ..cluster(Some(&nodes)) };
    for facts in [cluster(None), cluster(Some(&[])), with("karpenter.sh"), with("kueue.x-k8s.io")] {
        let devices = needs_in("instance_types: [p5.48xlarge]", &facts).devices;
        assert_eq!(devices.keys().collect::<Vec<_>>(), ["nvidia.com/gpu", "vpc.amazonaws.com/efa"]);
    }
}

#[test]
fn gke_pods_get_their_nics_as_the_cluster_offers_them() {
    let names = ["gvnic-1", "a4-rdma-0", "a4-rdma-0.IP", "a4-rdma-1"]
        .map(|name| format!("networking.gke.io.networks/{name}"));
    let named = node("a4-highgpu-8g", &names.each_ref().map(|name| (name.as_str(), "1")));
    assert_eq!(needs("", Some(&[named])).rdma_networks, ["a4-rdma-0", "a4-rdma-1"]);
    let bare = needs("", Some(&[node("a4-highgpu-8g", &[])]));
    assert!(bare.fabric.is_none() && bare.notes[0].contains("neither DRANET"), "{bare:?}");

    let templates = [
        ("default-rdma".to_owned(), vec!["mrdma.google.com".to_owned()]),
        ("imex".to_owned(), vec!["compute-domain-default-channel.nvidia.com".to_owned()]),
    ];
    let unseen = kubernetes::Facts { claim_templates: Some(templates.into()), ..cluster(None) };
    for (keys, claims) in [
        ("", Claims { rdma_nics: Some(8), ..Claims::default() }),
        (
            "resource_claims: [imex]",
            Claims { rdma_nics: Some(8), templates: vec!["imex".into()], ..Claims::default() },
        ),
        (
            "resource_claims: [default-rdma]",
            Claims { templates: vec!["default-rdma".into()], ..Claims::default() },
        ),
    ] {
        let needs = needs_in(&format!("instance_types: [a4-highgpu-8g]\nkubernetes: {{{keys}}}"), &unseen);
        assert!(needs.claims == claims && needs.rdma_networks.is_empty() && needs.has_gib(), "{needs:?}");
    }
}

#[test]
fn a_compute_domain_is_made_only_where_it_is_needed_and_can_be() {
    let of = |model: &str, lacks_compute_domains| {
        let facts = kubernetes::Facts { lacks_compute_domains, ..cluster(None) };
        Needs::of(&task(&format!("resources: {{gpu: {model}:4}}")), &facts).unwrap()
    };
    assert!(of("GB300", false).claims.has_compute_domain && !of("B200", false).claims.has_compute_domain);
    let without = of("GB300", true);
    assert!(!without.claims.has_compute_domain && without.notes[0].contains("IMEX"), "{without:?}");
}

#[test]
fn a_fabric_that_cannot_be_asked_for_is_pointed_out() {
    assert!(needs("", None).notes[0].contains("no node that fits can be looked at"));
    assert!(needs("", Some(&[node("p5.48xlarge", &[])])).notes[0].contains("device plugin"));
    assert!(needs("", Some(&[node("own", &[])])).notes.is_empty());
}

#[test]
fn pods_keep_to_the_model_of_gpu() {
    let nodes = [node("p4d.24xlarge", &[]), node("p5.48xlarge", &[])];
    let of =
        |model: &str| Needs::of(&task(&format!("resources: {{gpu: {model}:8}}")), &cluster(Some(&nodes)));
    assert_eq!(of("H100").unwrap().choices["node.kubernetes.io/instance-type"], ["p5.48xlarge"]);
    assert!(of("B200").unwrap_err().message.contains("no node has B200"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_partition_is_read_among_other_lines(
        other: String,
        partition in "[a-z][a-z0-9_-]{0,9}",
        gpu_type in proptest::option::of("[a-z][a-z0-9_.]{0,9}"),
        gpus in 1..99_u32,
        sockets in "(\\(S:0([,-]1)?\\))?",
    ) {
        let typed = gpu_type.as_ref().map(|name| format!("{name}:")).unwrap_or_default();
        let kinds = NodeKind::parse_all(&format!("{other}\n{partition}*|nvme:1,gpu:{typed}{gpus}{sockets}"));
        prop_assert_eq!(kinds.last(), Some(&NodeKind { partition, is_default: true, gpu_type, gpus }));
    }
}
