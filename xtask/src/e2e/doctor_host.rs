//! `fabrun doctor host`, on a host whose sysfs tree and `nvidia-smi` are spoilt in one way at a time.

use serde_json::Value;
use xtask::Json;

use crate::lab::Lab;

super::tests![each_fault_of_a_host_is_named_and_no_other];

/// A healthy host, and the means to change what it shows.
const SET_UP: &str = r#"
    mount -t tmpfs tmpfs /sys/module; mkdir /sys/module/nvidia_peermem
    mkdir -p /tmp/bin; PATH=/tmp/bin:$PATH; port=/sys/class/infiniband/mlx5_1/ports/1; echo 7 >$port/counters/symbol_error
    answer() { printf '#!/bin/sh\n/usr/local/bin/nvidia-smi "$@" | sed "%s"\n' "$1" >/tmp/bin/nvidia-smi; chmod 755 /tmp/bin/nvidia-smi; }
    report() { answer "s,<gpu_recovery_action>,$1&,"; }
    lanes() { echo "<pci><pci_gpu_link_info><link_widths><max_link_width>16x</max_link_width><current_link_width>$1x</current_link_width></link_widths></pci_gpu_link_info></pci>"; }
    bridge() {
        mount -t tmpfs tmpfs /sys/bus; mkdir -p /sys/bus/pci/devices/0000:01:00.0
        python3 -c "import sys; sys.stdout.buffer.write(bytes(10) + b'\x04\x06' + bytes(244) + bytes([1, 0, 1, 0x11]) + bytes(12) + bytes([13, 0, 1, 0, 31, 0, $1, 0]))" >/sys/bus/pci/devices/0000:01:00.0/config
        echo "flags : $2" >/tmp/cpuinfo; mount --bind /tmp/cpuinfo /proc/cpuinfo
    }
    as="#;

fn each_fault_of_a_host_is_named_and_no_other(lab: &Lab) {
    let cases: [(&str, &[&str]); 23] = [
        ("echo DOWN >$port/state", &["nic-count"]),
        ("for rate in $port/../../../*/ports/1/rate; do echo '200 Gb/sec' >$rate; done", &["nic-rate"]),
        (
            "for state in $port/../../../*/ports/1/state; do echo DOWN >$state; done; machine=infiniband",
            &["nic-down"],
        ),
        ("rm -r /sys/class/infiniband", &["nic-unreadable"]),
        (
            "mkdir /tmp/lib; touch /tmp/lib/libibverbs.so.1; export LD_LIBRARY_PATH=/tmp/lib",
            &["verbs-missing"],
        ),
        (
            "for state in $port/../../../mlx5_[1-7]/ports/1/state; do echo INIT >$state; done; machine=infiniband",
            &["nic-down"],
        ),
        ("rm /dev/infiniband/*", &["rdma-devices"]),
        (
            "(n=8; while :; do n=$((n + 1)); echo $n >$port/next; mv $port/next $port/counters/symbol_error; done) >/dev/null 2>&1 &",
            &["nic-errors-rising"],
        ),
        ("touch /tmp/gpu-needs-reset", &["gpu-hardware"]),
        ("answer '/^7,/d'", &["gpu-count"]),
        (
            "printf '#!/bin/sh\\necho Unknown Error; exit 15' >/tmp/bin/nvidia-smi; chmod 755 /tmp/bin/nvidia-smi; machine=infiniband",
            &["nvidia-smi"],
        ),
        ("answer s,Completed,Waiting,", &["nvls-fabric-manager"]),
        ("answer '/^GPU 3/{n;s,26.562 GB/s,<inactive>,}'", &["nvlink"]),
        (
            "report '<clocks_event_reasons><clocks_event_reason_hw_slowdown>Active</clocks_event_reason_hw_slowdown></clocks_event_reasons>'",
            &["gpu-throttled"],
        ),
        ("answer \"2s,<fabric>,$(lanes 8)&,;4s,<fabric>,$(lanes 16)&,\"", &["pcie-width"]),
        ("report $(lanes 8)", &[]),
        (
            "rmdir /sys/module/nvidia_peermem; mount -t tmpfs tmpfs /proc/driver; mkdir /proc/driver/nvidia; echo NVRM >/proc/driver/nvidia/version",
            &["gdr-disabled"],
        ),
        ("ulimit -l 64; as='setpriv --reuid=trainer'", &["memlock"]),
        ("bridge 29 fpu", &["acs-enabled"]),
        ("bridge 0 fpu", &[]),
        ("bridge 29 hypervisor", &[]),
        ("export NCCL_SOCKET_IFNAME=ens", &["bad-socket-interface"]),
        ("export NCCL_SOCKET_IFNAME=eth NCCL_IB_HCA=mlx5_1", &[]),
    ];
    for (spoil, expected) in cases {
        let hosts = lab.own_hosts(1, Some(("infiniband", 8)));
        let doctor = format!(
            "$as {}/fabrun doctor host --json --machine ${{machine:-hgx-h100}} || true",
            lab.folder.display()
        );
        let report: Value =
            serde_json::from_str(&hosts[0].shell(&format!("{SET_UP}\n{spoil}\n{doctor}"))).unwrap();
        let rules: Vec<_> = report["findings"].items().iter().map(|finding| &finding["rule"]).collect();
        assert_eq!(rules, expected, "{spoil}: {report:#}");
    }
}
