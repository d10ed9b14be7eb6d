//! What a simulated node has: 8 H100s, and an InfiniBand port for each.

use std::net::Ipv4Addr;

use fabrun_protocol::hardware::Metrics;
use fabrun_protocol::inventory::Inventory;
use serde_json::{Value, from_value, json};

const GPU: &str = "NVIDIA H100 80GB HBM3";

fn eight(part: impl Fn(u32) -> Value) -> Value {
    (0..8).map(part).collect()
}

pub fn inventory(number: u32) -> Inventory {
    let address = Ipv4Addr::from(u32::from(Ipv4Addr::new(10, 128, 0, 1)) + number);
    let inventory = json!({
        "hostname": format!("node{number}"), "machine_id": format!("{number:032x}"), "arch": "x86_64", "user": "trainer",
        "uid": 1000, "cpus": 192, "memory_bytes": 2_u64 << 40, "disk_bytes": 8_u64 << 40, "shm_bytes": 1_u64 << 40,
        "has_rdma": true, "ssh_address": address,
        "addresses": [{"interface": "eth0", "address": format!("{address}/16")}],
        "gpus": eight(|index| json!({
            "index": index, "uuid": format!("GPU-{number:08x}-0000-0000-0000-{index:012x}"), "name": GPU,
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
