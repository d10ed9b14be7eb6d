//! The findings of a host's inventory, which `fabrun check` reports too.

use fabrun_protocol::evidence;

use crate::rules::prelude::*;

const fn rule(
    name: &'static str,
    severity: Severity,
    finds: &'static str,
    why: &'static str,
    fix: &'static str,
    silent: &'static str,
) -> Rule {
    Rule { name, severity, finds, why, fix, silent, example: "", check }
}

pub static RULES: [Rule; 14] = [
    rule(
        "nvidia-smi",
        Error,
        "`nvidia-smi` hangs or fails",
        "The driver is stuck, or a GPU has left the bus.",
        "look for Xids in `dmesg`, and restart or replace the node",
        "It is not installed.",
    ),
    rule(
        "gpu-count",
        Error,
        "Fewer GPUs than the machine has",
        "A GPU has failed or left the bus.",
        "repair or replace the node",
        "The machine is not known.",
    ),
    rule(
        "gpu-hardware",
        Error,
        "A hardware Xid, uncorrectable ECC errors, or a failed or pending row remap",
        "The GPU will fail a run, or give wrong results.",
        "reset the GPU, or replace the node",
        "The Xid is from an earlier boot, or is one that programs cause.",
    ),
    rule(
        "gpu-throttled",
        Warning,
        "A hardware slowdown",
        "Every rank waits for the slowest GPU.",
        "check the node's cooling and power",
        "Only the power cap holds the clocks down.",
    ),
    rule(
        "pcie-width",
        Warning,
        "A GPU's PCIe link is narrower than the others'",
        "Its traffic to the NIC is slower in proportion.",
        "reseat the GPU, or replace the node",
        "Every GPU is wired that way.",
    ),
    rule(
        "nvlink",
        Error,
        "A GPU has fewer NVLinks up than the others",
        "Collectives inside the node slow down or fail.",
        "reset the GPUs, or replace the node",
        "The GPUs all have the same number.",
    ),
    rule(
        "nvls-fabric-manager",
        Error,
        "A GPU is not registered with the NVSwitches",
        "CUDA fails to start, or NCCL cannot use NVLS.",
        "restart Fabric Manager, and reset the GPUs",
        "The machine has no NVSwitch.",
    ),
    rule(
        "nic-count",
        Error,
        "Fewer RDMA ports up than the machine has",
        "Bandwidth between the nodes falls in proportion.",
        "check the cable and the switch port, or replace the node",
        "The port that is down is not one of the fabric.",
    ),
    rule(
        "nic-rate",
        Error,
        "RDMA ports below the machine's rate",
        "Every collective runs at the slowest link.",
        "check the cable and the switch port, or replace the node",
        "The machine is not known.",
    ),
    rule(
        "nic-down",
        Warning,
        "No RDMA port is up, or only those for management or storage",
        "NCCL will use TCP, or a card that is many times slower than the fabric.",
        "check the cables, the switches and the subnet manager",
        "The host has no RDMA device.",
    ),
    rule(
        "nic-unreadable",
        Warning,
        "RDMA devices that sysfs does not show",
        "Their state and their traffic cannot be checked.",
        "mount sysfs",
        "There is no RDMA device.",
    ),
    rule(
        "rdma-devices",
        Warning,
        "No `/dev/infiniband/uverbs*`",
        "Programs cannot open the RDMA ports.",
        "run `modprobe ib_uverbs`",
        "No RDMA port is up.",
    ),
    rule(
        "gdr-disabled",
        Warning,
        "Neither `nvidia_peermem` nor DMA-BUF",
        "RDMA then goes through host memory.",
        "run `modprobe nvidia_peermem`, or install NVIDIA's open driver",
        "The fabric is EFA, whose driver reaches GPU memory itself.",
    ),
    rule(
        "memlock",
        Warning,
        "Locked memory is limited",
        "RDMA pins its buffers, and registering them fails.",
        "set `memlock` to `unlimited`",
        "The user is root, or jobs run in Docker.",
    ),
];

fn check(job: &Job, report: &mut Report) {
    let name = report.rule.name;
    for finding in job.host.iter().flat_map(|host| &host.findings).filter(|finding| finding.rule == name) {
        let lacks_subject = ["has ", "shows ", "lets "].iter().any(|verb| finding.message.starts_with(verb));
        let subject = if lacks_subject { "it " } else { "" };
        let added = report.add(&job.place, format!("{subject}{}", finding.message)).fix(finding.fix.clone());
        added.severity = if finding.severity == evidence::Severity::Error { Error } else { Warning };
    }
}
