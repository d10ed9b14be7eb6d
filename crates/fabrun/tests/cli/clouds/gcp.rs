use serde_json::{Value, json};
use xtask::Json;
use xtask::clouds::gcp::key_file;
use xtask::clouds::{Clouds, configure};

use super::{B200S, H100S, buy, delete, on, refused, wait_for_boot};

const CONFIGURED: &str = "vpc_name: main, extra_vpcs: [extra], roce_vpcs: [roce]";

fn with_networks(roce_subnets: usize) -> (Clouds, xtask::user::User) {
    let (clouds, user) = on("gcp", CONFIGURED);
    for (name, subnets) in [("main", 1), ("extra", 1), ("roce", roce_subnets)] {
        clouds.world().gcp.add_network(name, "us-west2-c", subnets);
    }
    (clouds, user)
}

fn last_properties(clouds: &Clouds) -> Value {
    clouds.calls("compute.instances.create").pop().unwrap().input["body"]["instanceProperties"].take()
}

/// Of each instance, each interface's type and subnet.
fn interfaces(clouds: &Clouds) -> Vec<Vec<String>> {
    let describe = |one: &Value| {
        format!("{} {}", one["nicType"].text(), one["subnetwork"].text().rsplit('/').next().unwrap())
    };
    let of_instance =
        |(_, instance): (_, &Value)| instance["networkInterfaces"].items().iter().map(describe).collect();
    clouds.world().gcp.all("instances").map(of_instance).collect()
}

fn subnet_listings(clouds: &Clouds) -> usize {
    clouds.calls("compute.subnetworks.list").iter().filter(|call| call.input["pageToken"].is_null()).count()
}

#[test]
fn a_nameless_file_gives_ten_interfaces_and_is_bought_once() {
    let (clouds, user) = on("gcp", "");
    let fleet = "nodes: 2\nplacement: cluster\navailability_zones: [us-west2-c]\nbackends: [gcp]\nresources: {gpu: '8:b200'}";
    user.fleet(fleet, &["-d"]).exits(0).says("-us-west2-c-roce with 8 subnets");
    wait_for_boot(&user);
    user.fleet(fleet, &["-d"]).exits(0).says("nothing changes");
    assert_eq!(interfaces(&clouds).iter().map(Vec::len).collect::<Vec<_>>(), [10, 10]);
    assert_eq!((clouds.calls("compute.instances.create").len(), subnet_listings(&clouds)), (1, 1));
    assert_eq!(["network", "subnetwork", "placement"].map(|kind| clouds.count(kind)), [2, 9, 1]);
    delete(&clouds, &user);
}

#[test]
fn configured_networks_give_the_zone_and_one_subnet_order() {
    let (clouds, user) = with_networks(11);
    buy(&user, B200S);
    let rails = (0..8).map(|rail| format!("MRDMA roce-{rail}"));
    let expected: Vec<_> = ["GVNIC main-0".into(), "GVNIC extra-0".into()].into_iter().chain(rails).collect();
    assert_eq!(interfaces(&clouds), [expected.clone(), expected]);
    assert_eq!(clouds.calls("compute.instances.create")[0].place, "zones/us-west2-c/instances/bulkInsert");
    assert!(subnet_listings(&clouds) == 1 && clouds.calls("compute.subnetworks.list").len() > 3);
    assert_eq!(clouds.count("network"), 0);
    delete(&clouds, &user);
    assert_eq!(clouds.world().gcp.all("networks").count(), 4);
}

#[test]
fn an_h100_cluster_gets_a_vpc_for_each_gpu_nic_and_an_image_with_gpudirect() {
    let (clouds, user) = on("gcp", "extra_vpcs: [own], vm_service_account: nodes@training.iam");
    clouds.world().gcp.add_network("own", "us-central1-a", 1);
    for (line, machine, fabric, nics) in [
        ("", "a3-highgpu-8g", "4 x TCPX", 4),
        ("instance_types: [a3-highgpu-8g-nolssd]", "a3-highgpu-8g-nolssd", "4 x TCPX", 4),
        ("instance_types: [a3-megagpu-8g]", "a3-megagpu-8g", "8 x TCPXO", 8),
    ] {
        user.fleet(&format!("{H100S}{line}"), &["-d"]).exits(0).says(fabric).says("own has an MTU of 1460");
        wait_for_boot(&user);
        let (properties, interfaces) = (last_properties(&clouds), interfaces(&clouds).remove(0));
        let disk = &properties["disks"][0]["initializeParams"];
        assert_eq!([&properties["machineType"], &disk["diskType"]], [machine, "pd-balanced"]);
        assert_eq!(disk["sourceImage"], "projects/cos-cloud/global/images/family/cos-121-lts");
        assert_eq!(interfaces[..2], ["GVNIC default", "GVNIC own-0"]);
        assert!(interfaces.len() == nics + 1 && interfaces[nics].ends_with(&format!("-a-gpu{nics}-0")));
        assert_eq!(["network", "firewall"].map(|kind| clouds.count(kind)), [nics - 1, nics + 3]);
        delete(&clouds, &user);
    }
    assert!(clouds.calls("compute.networks.create").iter().all(|call| call.input["body"]["mtu"] == 8244));
}

#[test]
fn networks_go_with_the_last_fleet_that_uses_them() {
    let (clouds, user) = on("gcp", "");
    buy(&user, B200S);
    user.fleet("name: more\nnodes: 1\nplacement: cluster\nresources: {gpu: 'H200:8'}", &["-d"]).exits(0);
    xtask::wait_until("the second fleet", || clouds.count("instance") == 3);
    user.run(&["fleet", "delete", "-y", "gpus"]).exits(0);
    assert_eq!(["instance", "network", "subnetwork"].map(|kind| clouds.count(kind)), [1, 2, 9]);
    delete(&clouds, &user);
}

#[test]
fn each_way_of_paying_is_asked_for_as_gcp_wants_it() {
    let (clouds, user) = on("gcp", "");
    clouds.world().gcp.add("zones/us-central1-b/reservations/rack", json!({
        "status": "READY", "specificReservationRequired": true, "deploymentType": "DENSE",
        "specificReservation": {"count": "18", "inUseCount": "16", "instanceProperties": {"machineType": "a4x-highgpu-4g"}},
    }));
    let a4x = "nodes: 2\nplacement: cluster\nresources: {gpu: 'GB200:4'}\n";
    refused(&clouds, &user, a4x).says("sold only by reservation");
    refused(&clouds, &user, &format!("{a4x}reservation: rack")).says("there is no agent binary for aarch64");
    user.write("home/server/arm", "");
    configure(&user, "gcp", "", "agent_binaries: {aarch64: arm}");
    for (fleet, model, interfaces) in [
        (format!("{a4x}reservation: rack"), "RESERVATION_BOUND", 6),
        (format!("{B200S}spot_policy: flex-start\nttl: 2d"), "FLEX_START", 10),
        ("nodes: 1\nresources: {gpu: L4}\nttl: 2d".into(), "STANDARD", 1),
    ] {
        buy(&user, &fleet);
        let properties = last_properties(&clouds);
        assert_eq!(properties["scheduling"]["provisioningModel"], model);
        assert_eq!(properties["scheduling"]["instanceTerminationAction"], "DELETE");
        assert_eq!(properties["networkInterfaces"].items().len(), interfaces);
        if fleet.contains("ttl") {
            user.fleet(&fleet.replace("2d", "3d"), &[]).exits(2).says("cannot be made longer");
        }
        delete(&clouds, &user);
    }
    let policies = clouds.calls("compute.resourcePolicies.create");
    assert_eq!(
        policies[0].input["body"]["groupPlacementPolicy"],
        json!({"collocation": "COLLOCATED", "gpuTopology": "1x72"})
    );
}

#[test]
fn a_machine_is_asked_for_only_as_it_is_sold() {
    let (clouds, user) = on("gcp", "");
    user.write("home/server/arm", "");
    configure(&user, "gcp", "", "agent_binaries: {aarch64: arm}");
    for (fleet, machine, model) in [
        ("nodes: 1\nresources: {gpu: 'H100:1'}", "a3-highgpu-1g", "SPOT"),
        ("nodes: 1\nresources: {gpu: 'H100:8'}", "a3-highgpu-8g", "STANDARD"),
        ("nodes: 2\nplacement: cluster\ninstance_types: [c4a-standard-2]", "c4a-standard-2", "STANDARD"),
    ] {
        buy(&user, fleet);
        let properties = last_properties(&clouds);
        assert_eq!(properties["machineType"], machine);
        assert_eq!(properties["scheduling"]["provisioningModel"], model);
        assert_eq!(properties["networkInterfaces"].items().len(), 1);
        delete(&clouds, &user);
    }
}

#[test]
fn a_zone_that_does_not_answer_is_not_taken_for_empty_and_holds_up_no_other_region() {
    let (clouds, user) = on("gcp", "");
    clouds.world().gcp.unreachable = vec!["us-west2-c"];
    buy(&user, "name: gpus\nnodes: 1\nregions: [us-central1]\nresources: {gpu: L4}");
    clouds.world().gcp.unreachable = vec!["us-central1-a"];
    user.run(&["fleet", "sweep", "--dry-run"]).exits(1).says("us-central1-a did not answer");
    let listings = || clouds.calls("compute.instances.list").len();
    let before = listings();
    let deleting = user.start(&["fleet", "delete", "-y", "gpus"]);
    xtask::wait_until("several passes", || listings() > before + 3);
    assert_eq!(user.run(&["fleet", "get", "gpus", "--json"]).json()["status"], "terminating");
    assert_eq!(clouds.made(), ["firewall", "firewall", "firewall", "instance"]);
    clouds.world().gcp.unreachable.clear();
    deleting.finish().exits(0);
    super::assert_nothing_left(&clouds);
}

#[test]
fn ssh_sources_also_overrule_the_default_networks_own_rule() {
    let (clouds, user) = on("gcp", "ssh_sources: [203.0.113.0/24]");
    buy(&user, "nodes: 1\nresources: {gpu: L4}");
    let rule = |end: &str| {
        let rule =
            clouds.world().gcp.all("firewalls").find(|(path, _)| path.ends_with(end)).unwrap().1.clone();
        json!([rule["sourceRanges"], rule["priority"], rule["denied"][0]["ports"]])
    };
    assert_eq!(rule("-ssh"), json!([["203.0.113.0/24"], 1000, null]));
    assert_eq!(rule("-closed"), json!([["0.0.0.0/0"], 1001, ["22"]]));
    delete(&clouds, &user);
}

#[test]
fn bad_input_fails_before_anything_is_bought() {
    let (clouds, mut user) = with_networks(7);
    let apply = |line: &str| refused(&clouds, &user, &format!("{B200S}{line}"));
    apply("").says("the VPC roce has 7 usable subnets in us-west2, and a4-highgpu-8g needs 8");
    apply("availability_zones: [us-west2-b]").says("the RoCE VPC roce works only in us-west2-c");
    apply("regions: [us-west9]").says("there is no region `us-west9`");
    apply("instance_types: [a4-highgpu-9g]").says("did you mean `a4-highgpu-8g`?");
    apply("tags: {Team: ML}").says("cannot be a GCP label");
    let h100s = |line: &str| refused(&clouds, &user, &format!("{H100S}regions: [us-west2]\n{line}"));
    h100s("instance_types: [a3-megagpu-8g]").says("set `vm_service_account`");
    h100s("mounts: [{type: nfs, source: 'a:/', path: /data}]").says("where /data is read-only");
    h100s("mounts: [{type: lustre, source: 'a@tcp:/b', path: /mnt/b}]").says("no Lustre client");
    for (settings, said) in [
        ("roce_vpcs: [extra]", "was not created with a RoCE network profile"),
        ("roce_vpcs: [gone]", "has no VPC gone"),
        ("public_ips: false", "has no Cloud NAT"),
    ] {
        configure(&user, "gcp", settings, "");
        apply("").says(said);
    }
    configure(&user, "gcp", "", "");
    refused(&clouds, &user, &B200S.replace("nodes: 2", "nodes: 6")).says("IN_USE_ADDRESSES");
    clouds.world().gcp.add("global/firewalls/lockdown", json!({
        "network": "global/networks/default", "priority": 10, "sourceRanges": ["0.0.0.0/0"], "denied": [{"IPProtocol": "all"}],
    }));
    apply("").says("the VPC default blocks internal traffic: its rule lockdown denies it");
    user.write("gcp-key.json", key_file("revoked"));
    apply("").says("expired or wrong").says("gcloud auth application-default login");
    user.env.retain(|(name, _)| name != "GOOGLE_APPLICATION_CREDENTIALS");
    user.run(&["server", "stop"]).exits(0);
    refused(&clouds, &user, B200S).says("no usable GCP credentials");
}
