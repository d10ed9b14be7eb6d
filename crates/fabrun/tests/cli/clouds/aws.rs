use serde_json::{Value, json};
use xtask::Json;
use xtask::clouds::aws::numbered;
use xtask::clouds::{Clouds, configure};

use super::{H100S, buy, delete, on, refused};

fn last_launch(clouds: &Clouds) -> Value {
    clouds.calls("ec2:RunInstances").pop().unwrap().input
}

#[test]
fn a_cluster_is_one_request_with_every_efa() {
    let (clouds, user) = on("aws", "iam_instance_profile: trainers, tags: {team: ml}");
    let fleet = buy(&user, &format!("{H100S}tags: {{job: a b}}"));
    assert_eq!(clouds.made(), ["address", "address", "group", "instance", "instance", "placement"]);
    assert_eq!(fleet["price"], 110.0);
    let launch = last_launch(&clouds);
    for (key, value) in [
        ("MinCount", "2"),
        ("ImageId", "ami-gpu"),
        ("MetadataOptions.HttpTokens", "required"),
        ("BlockDeviceMapping.1.Ebs.Encrypted", "true"),
        ("BlockDeviceMapping.1.Ebs.Throughput", "750"),
        ("IamInstanceProfile.Name", "trainers"),
        ("NetworkInterface.33.NetworkCardIndex", "31"),
    ] {
        assert_eq!(launch[key], value, "{key}");
    }
    let mut world = clouds.world();
    assert_eq!(world.aws.set("placementGroupSet")[0]["groupName"], launch["Placement.GroupName"]);
    let group = world.aws.set("securityGroupInfo")[0].clone();
    for way in ["_ingress", "_egress"] {
        assert_eq!(group[way][0], json!({"IpProtocol": "-1", "Groups.1.GroupId": group["groupId"]}));
    }
    for set in ["instancesSet", "addressesSet", "securityGroupInfo", "placementGroupSet"] {
        let tags = world.aws.set(set)[0]["tagSet"].clone();
        for (key, value) in [("fabrun-fleet", "gpus"), ("team", "ml"), ("job", "a b")] {
            assert!(tags.items().contains(&json!({"key": key, "value": value})), "{set}: {tags}");
        }
    }
    drop(world);
    delete(&clouds, &user);
}

#[test]
fn each_machine_gets_the_advised_layout() {
    let layouts = [
        ("p4d.24xlarge", 0..4),
        ("p5.48xlarge", 0..32),
        ("p5e.48xlarge", 0..32),
        ("p5en.48xlarge", 0..16),
        ("p6-b200.48xlarge", 0..8),
        ("p6-b300.48xlarge", 1..17),
        ("g6e.48xlarge", 0..4),
    ];
    let (clouds, user) = on("aws", "regions: [us-east-1], vpc_name: private, public_ips: false");
    for (index, (machine, cards)) in layouts.into_iter().enumerate() {
        let fleet = format!("name: fleet-{index}\nnodes: 1\nplacement: cluster\ninstance_types: [{machine}]");
        let offline = user.fleet(&fleet, &["--dry-run", "--offline", "--json", "-b", "aws"]).exits(0).json();
        user.fleet(&fleet, &["-d"]).exits(0);
        xtask::wait_until(machine, || clouds.count("instance") > index);
        let efas = cards.map(|card| format!("efa-only {card} {}", u8::from(card == 0)));
        let expected: Vec<_> = ["interface 0 0".to_owned()].into_iter().chain(efas).collect();
        let layout = |interfaces: &[Value], keys: [&str; 3]| -> Vec<_> {
            let describe = |one: &Value| keys.map(|key| one[key].to_string()).join(" ").replace('"', "");
            interfaces.iter().map(describe).collect()
        };
        let sent = numbered(&last_launch(&clouds), "NetworkInterface");
        let sent = layout(&sent, ["InterfaceType", "NetworkCardIndex", "DeviceIndex"]);
        assert_eq!(sent, expected, "{machine}");
        let planned = layout(offline["offers"][0]["interfaces"].items(), ["type", "card", "device"]);
        assert_eq!(planned, expected, "{machine}");
    }
    assert_eq!(clouds.count("address"), 0);
}

#[test]
fn a_single_efa_is_the_primary_interface_and_needs_no_elastic_ip() {
    let (clouds, user) = on("aws", "ssh_sources: [203.0.113.0/24]");
    let fleet = buy(&user, "nodes: 6\nplacement: cluster\ninstance_types: [g6.8xlarge]");
    assert_eq!(fleet["nodes"][0]["offer"]["rdma_interfaces"], 1, "{fleet:#}");
    let sent = numbered(&last_launch(&clouds), "NetworkInterface");
    assert_eq!((sent.len(), &sent[0]["InterfaceType"], clouds.count("address")), (1, &json!("efa"), 0));
    let ssh = clouds.world().aws.set("securityGroupInfo")[0]["_ingress"][1].clone();
    assert_eq!(ssh["IpRanges.1.CidrIp"], "203.0.113.0/24");
    assert_eq!(ssh["IpRanges.2.CidrIp"], Value::Null);
    delete(&clouds, &user);
}

#[test]
fn a_local_zone_gets_addresses_of_its_own_border_group() {
    let (clouds, user) = on("aws", "");
    clouds.world().aws.make_local("us-east-1a");
    buy(&user, H100S);
    assert_eq!(clouds.calls("ec2:AllocateAddress")[0].input["NetworkBorderGroup"], "us-east-1a-local");
    delete(&clouds, &user);
}

#[test]
fn one_interface_gets_its_address_from_ec2_and_an_own_image_is_used() {
    let (clouds, user) = on("aws", "os_images: {nvidia: {name: team-image, user: admin}}");
    buy(&user, "nodes: 1\nspot_policy: spot\nresources: {gpu: L4, disk: 500GB}");
    assert_eq!(clouds.made(), ["group", "instance"]);
    let launch = last_launch(&clouds);
    let keys = [
        "NetworkInterface.1.AssociatePublicIpAddress",
        "ImageId",
        "InstanceMarketOptions.MarketType",
        "BlockDeviceMapping.1.Ebs.VolumeSize",
    ];
    assert_eq!(keys.map(|key| &launch[key]), ["true", "ami-own", "spot", "500"]);
    delete(&clouds, &user);
}

#[test]
fn reservations_and_capacity_blocks_decide_the_machine_and_the_place() {
    let (clouds, user) = on("aws", "");
    let reservation = |id: &str, kind: &str, free: u32| {
        json!({
            "_region": "us-west-2", "capacityReservationId": id, "instanceType": "p5en.48xlarge", "state": "active",
            "availabilityZone": "us-west-2b", "availableInstanceCount": free, "reservationType": kind,
            "interruptible": id == "cr-lent", "endDate": "2099-01-01T00:00:00Z",
            "placementGroupArn": (kind == "default").then_some("arn:aws:ec2:us-west-2:1:placement-group/reserved-group"),
        })
    };
    let mut all = [
        reservation("cr-small", "default", 1),
        reservation("cr-plain", "default", 2),
        reservation("cr-lent", "default", 2),
        reservation("cr-block", "capacity-block", 2),
        reservation("cr-over", "capacity-block", 2),
    ];
    all[4]["endDate"] = json!(fabrun_protocol::timestamp(fabrun_protocol::now() + 35 * 60_000));
    clouds.world().aws.set("capacityReservationSet").extend(all);
    let fleet = |id: &str| format!("nodes: 2\nplacement: cluster\nreservation: {id}");
    refused(&clouds, &user, &fleet("cr-none")).says("there is no reservation `cr-none`");
    refused(&clouds, &user, &fleet("cr-over")).says("too soon to use it");
    refused(&clouds, &user, &fleet("cr-small")).says("has 1 free, and 2 are needed");
    user.fleet(&fleet("cr-block"), &["--dry-run"]).exits(0).says("prepaid").says("30 minutes before");
    for (id, market, group) in [
        ("cr-plain", Value::Null, json!("reserved-group")),
        ("cr-lent", json!("interruptible-capacity-reservation"), json!("reserved-group")),
        ("cr-block", json!("capacity-block"), Value::Null),
    ] {
        buy(&user, &fleet(id));
        let launch = last_launch(&clouds);
        assert_eq!(launch["InstanceMarketOptions.MarketType"], market);
        assert_eq!(launch["Placement.GroupName"], group);
        assert_eq!(launch["Placement.AvailabilityZone"], "us-west-2b");
        delete(&clouds, &user);
    }
}

#[test]
fn bad_input_fails_before_anything_is_bought() {
    let (clouds, mut user) = on("aws", "");
    let with = |line: &str| refused(&clouds, &user, &format!("{H100S}{line}"));
    with("regions: [us-eats-1]")
        .says("there is no region `us-eats-1`")
        .says("did you mean `us-east-1`?")
        .says("fleet.yml:6");
    with("availability_zones: [us-east-1z]").says("there is no zone `us-east-1z`");
    with("availability_zones: [us-east-1c]").says("`availability_zones` rules out every machine");
    with("instance_types: [p5.48xlarg]").says("did you mean `p5.48xlarge`?");
    with(&format!("setup: [{}]", "x".repeat(20_000))).says("too long for a boot script");
    refused(&clouds, &user, &H100S.replace("nodes: 2", "nodes: 6"))
        .says("the quota in us-east-1 is 5")
        .says("L-0263D0A3");
    refused(&clouds, &user, "nodes: 1\ninstance_types: [g5g.xlarge]").says("set `agent_binaries.aarch64`");
    for (settings, said) in [
        ("vpc_name: closed", "the network ACL acl-closed blocks"),
        ("vpc_name: private", "set `public_ips: false`"),
        ("public_ips: false", "add one that routes to a NAT gateway"),
        ("vpc_ids: {us-east-1: vpc-gone}, default_vpcs: false", "us-east-1 has no VPC vpc-gone"),
        ("os_images: {nvidia: {name: gone, user: admin}}", "set `os_images`"),
        ("ssh_sources: [office]", "is not a range of IPv4 addresses"),
        ("ssh_sources: []", "`ssh_sources` is empty"),
        ("regions: [us-eats-1]", "did you mean `us-east-1`?"),
    ] {
        configure(&user, "aws", settings, "");
        refused(&clouds, &user, H100S).says(said);
    }
    configure(&user, "aws", "", "");
    for (key, said) in [(Some("AKIDOLD"), "expired or wrong"), (None, "no usable AWS credentials")] {
        user.env.retain(|(name, _)| name != "AWS_ACCESS_KEY_ID");
        user.env.extend(key.map(|key| ("AWS_ACCESS_KEY_ID".into(), key.into())));
        user.run(&["server", "stop"]).exits(0);
        refused(&clouds, &user, H100S).says(said).says("aws sso login");
    }
}
