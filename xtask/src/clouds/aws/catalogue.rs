//! What the account has before any test: two regions of three zones, each with a default VPC.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::super::{Call, Shared, list};

const REGIONS: [&str; 2] = ["us-east-1", "us-west-2"];

/// The name, vCPUs, GiB, GPU, GPUs, MiB for each, network cards, EFAs and hourly price. The prices are made up.
type Machine = (&'static str, u32, u32, &'static str, u32, u32, u32, u32, f64);
const MACHINES: [Machine; 12] = [
    ("c7i.xlarge", 4, 8, "", 0, 0, 1, 0, 0.2),
    ("g5.48xlarge", 192, 768, "A10G", 8, 22_888, 1, 1, 16.0),
    ("g6.xlarge", 4, 16, "L4", 1, 22_888, 1, 0, 0.8),
    ("g6.8xlarge", 32, 128, "L4", 1, 22_888, 1, 1, 2.0),
    ("g6e.48xlarge", 192, 1536, "L40S", 8, 45_776, 4, 4, 30.0),
    ("g5g.xlarge", 4, 8, "T4g", 1, 16_384, 1, 0, 0.4),
    ("p4d.24xlarge", 96, 1152, "A100", 8, 40_960, 4, 4, 22.0),
    ("p5.48xlarge", 192, 2048, "H100", 8, 81_920, 32, 32, 55.0),
    ("p5e.48xlarge", 192, 2048, "H200", 8, 144_384, 32, 32, 0.0),
    ("p5en.48xlarge", 192, 2048, "H200", 8, 144_384, 16, 16, 63.0),
    ("p6-b200.48xlarge", 192, 2048, "B200", 8, 183_359, 8, 8, 114.0),
    ("p6-b300.48xlarge", 192, 4096, "B300", 8, 275_040, 17, 16, 142.0),
];

fn instance_type((name, cpus, memory, gpu, gpus, gpu_memory, cards, efas, _): Machine) -> Value {
    let gpu = json!({"name": gpu, "manufacturer": "NVIDIA", "count": gpus, "memoryInfo": {"sizeInMiB": gpu_memory}});
    let card = |index| json!({"networkCardIndex": index, "maximumNetworkInterfaces": if cards == 32 { 2 } else { 4 }});
    json!({
        "instanceType": name,
        "supportedUsageClasses": ["on-demand", "spot"],
        "processorInfo": {"supportedArchitectures": [if name.starts_with("g5g") { "arm64" } else { "x86_64" }]},
        "vCpuInfo": {"defaultVCpus": cpus},
        "memoryInfo": {"sizeInMiB": memory * 1024},
        "gpuInfo": (gpus > 0).then(|| json!({"gpus": [gpu]})),
        "instanceStorageInfo": (gpus > 0).then(|| json!({"totalSizeInGB": 900, "nvmeSupport": "required"})),
        "networkInfo": {
            "efaSupported": efas > 0,
            "efaInfo": (efas > 0).then(|| json!({"maximumEfaInterfaces": efas})),
            "networkCards": (0..cards).map(card).collect::<Value>(),
        },
    })
}

pub fn account() -> BTreeMap<&'static str, Vec<Value>> {
    let mut sets = BTreeMap::from([("instanceTypeSet", Vec::from(MACHINES.map(instance_type)))]);
    let mut add = |set, item| sets.entry(set).or_default().push(item);
    for (id, name, date) in [
        ("ami-old", "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) 20260101", "2026-01-01"),
        ("ami-gpu", "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) 20260601", "2026-06-01"),
        ("ami-next", "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 26.04) 20261008", "2026-10-08"),
        ("ami-cpu", "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-20260601", "2026-06-01"),
        ("ami-own", "team-image", "2025-01-01"),
    ] {
        let image = json!({
            "imageId": id, "name": name, "creationDate": date, "architecture": "x86_64", "imageState": "available",
            "rootDeviceName": "/dev/sda1", "blockDeviceMapping": [{"deviceName": "/dev/sda1", "ebs": {"volumeSize": 75}}],
        });
        add("imagesSet", image);
    }
    for region in REGIONS {
        add("regionInfo", json!({"regionName": region}));
        let mut add_here = |set, mut item: Value| {
            item["_region"] = region.into();
            add(set, item);
        };
        // The VPC `private` has a NAT gateway and no public subnet, and `closed` denies all traffic.
        for (name, gateway, action) in [
            ("default", "gatewayId", "allow"),
            ("private", "natGatewayId", "allow"),
            ("closed", "gatewayId", "deny"),
        ] {
            let (vpc, is_default) = (format!("vpc-{name}"), (name == "default").to_string());
            let tags = json!([{"key": "Name", "value": name}]);
            add_here("vpcSet", json!({"vpcId": vpc, "isDefault": is_default, "tagSet": tags}));
            let route = json!({"destinationCidrBlock": "0.0.0.0/0", gateway: if gateway == "gatewayId" { "igw-1" } else { "nat-1" }, "state": "active"});
            let table = json!({"vpcId": vpc, "associationSet": [{"main": true}], "routeSet": [route]});
            add_here("routeTableSet", table);
            let subnets = ["a", "b", "c"].map(|zone| {
                json!({"vpcId": vpc, "subnetId": format!("subnet-{name}-{region}{zone}"),
                       "availabilityZone": format!("{region}{zone}"), "availableIpAddressCount": 4000})
            });
            let entries = [false, true].map(|egress| json!({"ruleNumber": 100, "protocol": "-1", "ruleAction": action, "egress": egress, "cidrBlock": "0.0.0.0/0"}));
            let acl = json!({"vpcId": vpc, "networkAclId": format!("acl-{name}"), "associationSet": subnets, "entrySet": entries});
            add_here("networkAclSet", acl);
            subnets.into_iter().for_each(|subnet| add_here("subnetSet", subnet));
        }
        for zone in ["a", "b", "c"].map(|letter| format!("{region}{letter}")) {
            add_here("availabilityZoneInfo", json!({"zoneName": zone, "networkBorderGroup": region}));
            // Zone c has no P machines.
            for (name, .., price) in
                MACHINES.into_iter().filter(|machine| !(zone.ends_with('c') && machine.0.starts_with('p')))
            {
                add_here("instanceTypeOfferingSet", json!({"instanceType": name, "location": zone}));
                if price > 0.0 {
                    let spot = json!({"instanceType": name, "availabilityZone": zone,
                        "spotPrice": (price / 2.0).to_string(), "timestamp": "2026-01-01T00:00:00Z"});
                    add_here("spotPriceHistorySet", spot);
                }
            }
        }
    }
    sets
}

impl super::Aws {
    /// Makes `zone` a Local Zone, which has public addresses of its own.
    pub fn make_local(&mut self, zone: &str) {
        let own = self.set("availabilityZoneInfo").iter_mut().find(|own| own["zoneName"] == zone);
        own.unwrap()["networkBorderGroup"] = format!("{zone}-local").into();
    }
}

/// The second region costs a tenth more.
pub fn products(call: &Call, shared: &Shared) -> Value {
    let term = |field: &str| {
        list(&call.input["Filters"]).iter().find(|term| term["Field"] == field).map(|term| &term["Value"])
    };
    let factor = if term("regionCode").is_some_and(|region| region == REGIONS[0]) { 1.0 } else { 1.1 };
    let machines = MACHINES.iter().filter(|machine| machine.4 > 0 || term("instanceFamily").is_none());
    let products = machines.map(|(name, .., price)| {
        let dimension = json!({"unit": "Hrs", "pricePerUnit": {"USD": format!("{:.10}", price * factor)}});
        let terms = json!({"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": dimension}}}});
        json!({"product": {"attributes": {"instanceType": name}}, "terms": terms}).to_string().into()
    });
    let (page, next) = shared.page(products.collect(), &call.input["NextToken"]);
    json!({"FormatVersion": "aws_v1", "PriceList": page, "NextToken": next})
}
