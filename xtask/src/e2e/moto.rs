//! The AWS path against moto, which has EC2's real machine data, and no placement groups or prices.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::Value;
use xtask::clouds::{REFUSING_SSH, configure};
use xtask::user::{Running, User};
use xtask::{Json, wait_until};

use crate::lab::{Lab, cached};

super::tests![layouts_come_from_real_machine_data_and_a_plain_fleet_comes_and_goes];

const ADDRESS: &str = "127.0.0.1:5100";
/// moto's default VPC has no way to the internet, as a real one has.
const ADD_GATEWAY: &str = "
import boto3
ec2 = boto3.client('ec2', region_name='us-east-2')
gateway = ec2.create_internet_gateway()['InternetGateway']['InternetGatewayId']
table = ec2.describe_route_tables()['RouteTables'][0]['RouteTableId']
ec2.create_route(RouteTableId=table, DestinationCidrBlock='0.0.0.0/0', GatewayId=gateway)
";

fn user(lab: &Lab) -> User {
    let mut user = lab.user();
    user.set_env("AWS_ENDPOINT_URL", format!("http://{ADDRESS}"));
    user.set_env("AWS_ACCESS_KEY_ID", "moto");
    user.set_env("AWS_SECRET_ACCESS_KEY", "moto");
    // moto makes up public addresses.
    user.install("ssh", REFUSING_SSH);
    let settings =
        "regions: [us-east-2], os_images: {nvidia: {name: 'amzn2-ami-hvm-*', owner: amazon, user: ec2-user}}";
    configure(&user, "aws", settings, "");
    user
}

fn layouts_come_from_real_machine_data_and_a_plain_fleet_comes_and_goes(lab: &Lab) {
    let mut moto = Command::new(cached("moto/bin/moto_server"));
    moto.args(["-H", "127.0.0.1", "-p", "5100"]).env("AWS_EC2_METADATA_DISABLED", "true");
    let mut moto = Running::start(moto.stdin(Stdio::null()));
    wait_until("moto", || TcpStream::connect(ADDRESS).is_ok());
    let (other, user) = (user(lab), user(lab));
    user.run_program(cached("moto/bin/python"), &["-c", ADD_GATEWAY]).exits(0);

    let offers = |flags: &[&str]| -> Vec<Value> {
        let command = ["offer", "--json", "--max-offers", "9999", "-b", "aws", "--gpu", "1.."];
        user.json(&[&command[..], flags].concat())["offers"].items().to_vec()
    };
    let (live, mut compared) = (offers(&[]), Vec::new());
    for bundled in offers(&["--offline"]) {
        if let Some(machine) =
            live.iter().find(|machine| machine["instance_type"] == bundled["instance_type"])
        {
            for key in ["interfaces", "cpus", "memory_gb", "gpu", "scratch_gb"] {
                assert_eq!(machine[key], bundled[key], "{key} of {}", machine["instance_type"]);
            }
            compared.push(machine["instance_type"].to_string());
        }
    }
    for family in ["p4d.", "p5.", "p5en.", "p6-b200.", "g5.", "g6.", "g6e."] {
        assert!(compared.iter().any(|name| name.contains(family)), "{family} is not in {compared:?}");
    }
    let cluster = "nodes: 2\nplacement: cluster\nresources: {gpu: L4}";
    let plan = user.fleet(cluster, &["--dry-run", "--json"]).exits(0).json();
    assert_eq!(plan["offers"][0]["instance_type"], "g6.8xlarge");

    user.fleet("name: gpus\nnodes: 2\nresources: {gpu: 'H100:8'}", &["-d"])
        .exits(0)
        .says("a price that is not known");
    user.wait_for_fleet("the instances", |fleet| {
        assert!(fleet["error"].is_null(), "{fleet:#}");
        fleet["activity"].to_string().contains("booting")
    });
    let sweep = || other.run(&["fleet", "sweep", "--dry-run"]).exits(1).says("ec2:DescribePlacementGroups");
    sweep().prints("2 x instance, 1 x security group");
    user.run(&["fleet", "delete", "-y", "gpus"]).exits(0);
    sweep().says("Found nothing");
    moto.child.kill().and_then(|()| moto.child.wait()).unwrap();
}
