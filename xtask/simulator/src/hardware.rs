//! What a simulated node has: 8 H100s, and an InfiniBand port for each.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use fabrun_protocol::hardware::Metrics;
use fabrun_protocol::inventory::Inventory;
use serde_json::{Value, from_value, json};

const GPU: &str = "NVIDIA H100 80GB HBM3";

fn eight(part: impl Fn(u32) -> Value) -> Value {
    (0..8).map(part).collect()
}

/// Copied from one template, since building JSON would be most of what a benchmark measures.
pub fn inventory(number: u32) -> Inventory {
    static TEMPLATE: LazyLock<Inventory> = LazyLock::new(template);
    let (mut inventory, address) =
        (TEMPLATE.clone(), Ipv4Addr::from(u32::from(Ipv4Addr::new(10, 128, 0, 1)) + number));
    (inventory.hostname, inventory.machine_id) = (format!("node{number}"), format!("{number:032x}").into());
    inventory.ssh_address = Some(address.into());
    inventory.addresses[0].address = format!("{address}/9").parse().expect("it is a network");
    for gpu in &mut inventory.gpus {
        gpu.uuid = format!("GPU-{number:08x}-0000-0000-0000-{:012x}", gpu.index);
    }
    inventory
}

fn template() -> Inventory {
    let inventory = json!({
        "hostname": "", "machine_id": "", "arch": "x86_64", "user": "trainer",
        "uid": 1000, "cpus": 192, "memory_bytes": 2_u64 << 40, "disk_bytes": 8_u64 << 40, "shm_bytes": 1_u64 << 40,
        "has_rdma": true,
        "addresses": [{"interface": "eth0", "address": "10.128.0.1/9"}],
        "gpus": eight(|index| json!({
            "index": index, "uuid": "", "name": GPU,
            "memory_mib": 81_559, "compute_capability": [9, 0],
        })),
        "hardware": {
            "driver": "570.86.15", "fabric_manager": true, "rdma_device_nodes": 8, "gpudirect": "dma-buf", "xids": [],
            "gpus": eight(|index| json!({
                "index": index, "name": GPU, "bus_id": format!("00000000:1{index}:00.0"), "pcie_width": [16, 16],
                "uncorrected_ecc_errors": 0, "fabric_state": "Completed", "fabric_status": "Success", "nvlinks": 18,
                "nvlink_peers": 7,
            })),
            "rdma_ports": eight(|index| json!({
                "device": format!("mlx5_{index}"), "port": 1, "kind": "infiniband", "is_active": true,
                "state": "Active, LinkUp", "gbps": 400, "sent_bytes": 1, "received_bytes": 1, "errors": {},
            })),
        },
    });
    from_value(inventory).expect("it is an inventory")
}

pub fn metrics() -> Metrics {
    let metrics = json!({
        "cpu_percent": 31, "memory_used_bytes": 1_u64 << 38,
        "gpus": eight(|index| json!({"index": index, "percent": 97, "memory_used_mib": 70_000, "throttling": []})),
        "nics": eight(|index| json!({
            "name": format!("mlx5_{index}:1"), "kind": "infiniband", "sent_gbps": 150, "received_gbps": 150,
        })),
    });
    from_value(metrics).expect("they are metrics")
}
