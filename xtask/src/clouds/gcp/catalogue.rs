//! What the project has before any test: two regions, and a default network.

use serde_json::{Value, json};

use super::{Gcp, url};

const ZONES: [(&str, [&str; 2]); 2] =
    [("us-central1", ["us-central1-a", "us-central1-b"]), ("us-west2", ["us-west2-b", "us-west2-c"])];

/// The name, vCPUs, GiB, accelerator, GPUs, local SSDs and MRDMA interfaces.
type Machine = (&'static str, u32, u32, &'static str, u32, u32, usize);
const MACHINES: [Machine; 10] = [
    ("e2-standard-2", 2, 8, "", 0, 0, 0),
    ("c4a-standard-2", 2, 8, "", 0, 0, 0),
    ("g2-standard-4", 4, 16, "nvidia-l4", 1, 0, 0),
    ("a3-highgpu-1g", 26, 234, "nvidia-h100-80gb", 1, 2, 0),
    ("a3-highgpu-8g", 208, 1872, "nvidia-h100-80gb", 8, 16, 0),
    ("a3-highgpu-8g-nolssd", 208, 1872, "nvidia-h100-80gb", 8, 0, 0),
    ("a3-megagpu-8g", 208, 1872, "nvidia-h100-mega-80gb", 8, 16, 0),
    ("a3-ultragpu-8g", 224, 2952, "nvidia-h200-141gb", 8, 32, 8),
    ("a4-highgpu-8g", 224, 3968, "nvidia-b200", 8, 32, 8),
    ("a4x-highgpu-4g", 140, 884, "nvidia-gb200", 4, 4, 4),
];

pub fn fill(gcp: &mut Gcp) {
    gcp.add("global/networks/default", json!({"mtu": 1460}));
    for (index, (region, zones)) in ZONES.into_iter().enumerate() {
        let urls = zones.map(|zone| url(&format!("zones/{zone}")));
        gcp.add(&format!("regions/{region}"), json!({"zones": urls}));
        let subnet = json!({"network": url("global/networks/default"), "ipCidrRange": format!("10.{}.0.0/20", 128 + index)});
        gcp.add(&format!("regions/{region}/subnetworks/default"), subnet);
        for (zone, (name, cpus, memory, gpu, gpus, ssds, rails)) in
            zones.iter().flat_map(|zone| MACHINES.map(|machine| (zone, machine)))
        {
            let accelerators = Vec::from_iter(
                (gpus > 0).then(|| json!({"guestAcceleratorType": gpu, "guestAcceleratorCount": gpus})),
            );
            let machine = json!({
                "guestCpus": cpus, "memoryMb": memory * 1024, "accelerators": accelerators,
                "bundledLocalSsds": {"partitionCount": ssds}, "_rails": rails,
            });
            gcp.add(&format!("zones/{zone}/machineTypes/{name}"), machine);
        }
    }
}

/// The prices are made up.
pub fn skus() -> Vec<Value> {
    let sku = |(description, usage, price): (&str, &str, f64)| {
        let rate = json!({"unitPrice": {"currencyCode": "USD", "units": (price as u32).to_string(), "nanos": (price.fract() * 1e9).round() as u32}});
        json!({
            "description": format!("{description} running in Americas"), "category": {"usageType": usage},
            "serviceRegions": ZONES.map(|(region, _)| region), "pricingInfo": [{"pricingExpression": {"tieredRates": [rate]}}],
        })
    };
    [
        ("Commitment v1: G2 Cpu", "Commit1Yr", 0.01),
        ("E2 Instance Core", "OnDemand", 0.02),
        ("E2 Instance Ram", "OnDemand", 0.003),
        ("G2 Instance Core", "OnDemand", 0.025),
        ("G2 Instance Ram", "OnDemand", 0.003),
        ("Nvidia L4 GPU", "OnDemand", 0.56),
        ("A3 Instance Core", "OnDemand", 0.025),
        ("A3 Instance Ram", "OnDemand", 0.002),
        ("Nvidia H100 80GB GPU", "OnDemand", 10.0),
        ("SSD backed Local Storage", "OnDemand", 0.073),
        ("Spot Preemptible A4 Nvidia B200 (1 gpu slice)", "Preemptible", 4.5),
    ]
    .map(sku)
    .into()
}
