//! Published output of real tools, from `FABRUN_CORPUS`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fabrun_fabric::tools::{self, fi_info, nvidia_smi, rdma, xid};
use fabrun_fabric::{bench, diagnosis, machines, ports};
use fabrun_protocol::evidence::Verdict;

/// Every file of a folder, by name. Each test's table must cover them all.
fn captures(folder: &str) -> BTreeMap<String, String> {
    let folder = PathBuf::from(std::env::var_os("FABRUN_CORPUS").unwrap()).join("captures").join(folder);
    let read = |entry: std::fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), std::fs::read_to_string(entry.path()).unwrap())
    };
    std::fs::read_dir(folder).unwrap().flatten().map(read).collect()
}

#[track_caller]
fn assert_read_as(folder: &str, expected: &[(&str, &str)], read: impl Fn(&str, &str) -> String) {
    let found: BTreeMap<_, _> =
        captures(folder).into_iter().map(|(name, text)| (name.clone(), read(&name, &text))).collect();
    assert_eq!(
        found,
        expected.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect()
    );
}

#[test]
#[ignore = "needs FABRUN_CORPUS"]
fn every_benchmark_has_its_collective_ranks_and_peak() {
    let expected = [
        ("a100-1n-allgather-oldformat.txt", "all_gather 8 223.39"),
        ("a100-1n-allreduce-oldformat.txt", "all_reduce 8 235.26"),
        ("a100-1n-alltoall-oldformat.txt", "alltoall 8 224.31"),
        ("a100-1n-broadcast-oldformat.txt", "broadcast 8 232.81"),
        ("a100-1n-reduce-oldformat.txt", "reduce 8 230.99"),
        ("a100-1n-reducescatter-oldformat.txt", "reduce_scatter 8 231.52"),
        ("aws-2x1gpu-allreduce-efa.txt", "all_reduce 2 2.84"),
        ("aws-2x1gpu-allreduce-socket.txt", "all_reduce 2 2.03"),
        ("aws-efa-2x1gpu-allreduce-nccl2.12-info.txt", "all_reduce 2 3.15"),
        ("aws-p4d-2n-allreduce-nccl2.9-info.txt", "all_reduce 16 43.81"),
        ("aws-p4de-2n-allreduce.txt", "all_reduce 16 78.33"),
        ("aws-p5-2n-allreduce-nccl2.18.txt", "all_reduce 16 437.79"),
        ("aws-p5-2n-allreduce.txt", "all_reduce 16 487.09"),
        ("aws-p5-batch-allreduce.txt", "all_reduce 8 483.05"),
        ("aws-p5en-allreduce-elided.txt", "all_reduce 128 369.86"),
        ("gcp-a3high-2n-allgather-nohash.txt", "all_gather 16 50.19"),
        ("gcp-a3high-2n-allgather.txt", "all_gather 16 70.9"),
        ("gcp-a3ultra-2n-allgather.txt", "all_gather 16 328.85"),
        ("gcp-a4-2n-allreduce.txt", "all_reduce 16 683.52"),
        ("gh200-2n-allreduce-v2.17.1-a.txt", "all_reduce 8 122.57"),
        ("gh200-2n-allreduce-v2.17.1-b.txt", "all_reduce 8 6.02"),
        (
            "h100-10n-5collectives-v2.17.8.txt",
            "all_reduce 80 344.87, all_gather 80 324.29, reduce_scatter 80 323.4, alltoall 80 50.54, sendrecv 80 15.23",
        ),
        (
            "h100-1n-v2.17.txt",
            "all_reduce 8 482.27, all_gather 8 361.86, reduce_scatter 8 364.76, alltoall 8 348.03, sendrecv 8 367.25",
        ),
        ("h100-2n-pair.txt", "alltoall 16 23.62, sendrecv 16 15.15"),
        ("lambda-b200-2n-allreduce.txt", "all_reduce 16 696.06"),
    ];
    assert_read_as("nccl-tests", &expected, |_, text| {
        let describe = |result: &fabrun_protocol::bench::BenchResult| {
            format!("{} {} {}", result.collective, result.ranks.unwrap(), result.peak_busbw)
        };
        bench::from_text(text).iter().map(describe).collect::<Vec<_>>().join(", ")
    });
}

#[test]
#[ignore = "needs FABRUN_CORPUS"]
fn only_the_run_on_socket_is_at_fault_wherever_its_log_is_cut() {
    for (name, text) in captures("nccl-tests") {
        let expected = match name.as_str() {
            "aws-2x1gpu-allreduce-socket.txt" => ("socket-fallback", Verdict::Failed),
            _ if text.contains("Provider is efa") => ("healthy", Verdict::Proven),
            _ => ("healthy", Verdict::Unproven),
        };
        let found = diagnosis::of_text(&name, text.as_bytes());
        assert_eq!((&*found.cause, found.fabric), expected, "{name}");
        for cut in (0..text.len()).step_by(text.len() / 23 + 1) {
            let cause = diagnosis::of_text(&name, &text.as_bytes()[..cut]).cause;
            assert!(cause == expected.0 || cause == "unknown", "{name} cut at {cut} is {cause}");
        }
    }
}

#[test]
#[ignore = "needs FABRUN_CORPUS"]
fn the_machine_table_agrees_with_its_sources() {
    let files = captures("nccl-tests");
    for (name, machine) in [
        ("aws-p4d-2n-allreduce-nccl2.9-info.txt", "p4d.24xlarge"),
        ("aws-p4de-2n-allreduce.txt", "p4de.24xlarge"),
        ("aws-p5-2n-allreduce.txt", "p5.48xlarge"),
        ("aws-p5en-allreduce-elided.txt", "p5en.48xlarge"),
        ("gcp-a3high-2n-allgather.txt", "a3-highgpu-8g"),
        ("gcp-a3ultra-2n-allgather.txt", "a3-ultragpu-8g"),
        ("gcp-a4-2n-allreduce.txt", "a4-highgpu-8g"),
    ] {
        let share =
            machines::named(machine).unwrap().share(&bench::from_text(&files[name])[0]).unwrap().share;
        assert!((share - 1.0).abs() < 0.01, "{name}: {share}");
    }
}

#[test]
#[ignore = "needs FABRUN_CORPUS"]
fn rdma_ports_are_read() {
    let expected = [
        ("ibstat.39.0.a100.failed.ibpanic.exit-255.0.txt", "8 x InfiniBand at 200 Gb/s of 8, suspect"),
        ("ibstat.47.0.a100.all.active.0.txt", "8 x InfiniBand at 200 Gb/s of 9"),
        ("ibstat.47.0.h100.all.active.0.txt", "8 x RoCE at 400 Gb/s of 12"),
        ("ibstat.47.0.h100.some.down.0.txt", "8 x InfiniBand at 400 Gb/s of 12"),
        ("ibstat.47.0.h100.some.down.with.polling.1.txt", "6 x RoCE at 400 Gb/s of 12, suspect"),
        ("ibstatus.a100.txt", "8 x InfiniBand at 200 Gb/s of 9"),
        ("sysfs-h100.tsv", "8 x InfiniBand at 400 Gb/s of 9"),
    ];
    assert_read_as("ib", &expected, |_, text| {
        let all = rdma::from_listing(text).or_else(|| rdma::from_ibstat(text)).unwrap();
        let suspect = if tools::read(text).unwrap().has_dead_port { ", suspect" } else { "" };
        format!("{} of {}{suspect}", ports::describe(&all).unwrap(), all.len())
    });
    let port = &rdma::from_listing(&captures("ib")["sysfs-h100.tsv"]).unwrap()[1];
    assert_eq!((port.sent_bytes, port.errors["link_downed"]), (Some(4 * 230_442_669_431_839), 255));
    let expected = [
        ("efa-libfabric1.13.txt", "[1]"),
        ("efa-mpirun-2hosts.txt", "[1, 1]"),
        ("efa-mpirun-elided.txt", "[1, 1]"),
        ("efa-p4d-4nics.txt", "[4]"),
    ];
    assert_read_as("fi_info", &expected, |_, text| format!("{:?}", fi_info::efa_nics(text).unwrap()));
}

#[test]
#[ignore = "needs FABRUN_CORPUS"]
fn gpus_are_read() {
    let expected = [
        ("a100-sxm4-v12-q-x.xml", "1 x NVIDIA A100-SXM4-80GB 535.54.03 Some((16, 16)) Some(0) None None"),
        ("a100x8-nvlink-s.txt", "[12, 12, 12, 12, 12, 12, 12, 12]"),
        ("a100x8-topo-m.txt", "[7, 7, 7, 7, 7, 7, 7, 7]"),
        ("a10g-q-x.xml", "1 x NVIDIA A10G 515.105.01 Some((8, 16)) Some(0) None None"),
        (
            "h100-query-gpu.csv",
            r#"1 x NVIDIA H100 80GB HBM3 590.48.01 Some((16, 16)) Some(0) Some("Completed") Some("None")"#,
        ),
        (
            "h100x8-q-x.xml",
            r#"8 x NVIDIA H100 80GB HBM3 570.86.15 Some((16, 16)) Some(0) Some("Completed") Some("None")"#,
        ),
        ("h100x8-topo-m.txt", "[7, 7, 7, 7, 7, 7, 7, 7]"),
        ("h200-nvlink-s.txt", "[18]"),
        (
            "h200-query-gpu.csv",
            r#"1 x NVIDIA H200 590.48.01 Some((16, 16)) Some(0) Some("Completed") Some("None")"#,
        ),
        ("h200-topo-m.txt", "[0]"),
        ("l40s-query-gpu.csv", r#"1 x NVIDIA L40S 595.80 Some((16, 16)) Some(0) None Some("None")"#),
    ];
    assert_read_as("nvidia-smi", &expected, |name, text| {
        assert_eq!(tools::read(text).unwrap().findings, [], "{name}");
        let Some(hardware) = nvidia_smi::from_xml(text).or_else(|| nvidia_smi::from_csv(text)) else {
            let links = nvidia_smi::nvlinks(text).or_else(|| nvidia_smi::nvlink_peers(text)).unwrap();
            return format!("{links:?}");
        };
        let (gpu, driver) = (&hardware.gpus[0], hardware.driver.unwrap());
        let health = format!(
            "{:?} {:?} {:?} {:?}",
            gpu.pcie_width, gpu.uncorrected_ecc_errors, gpu.fabric_state, gpu.recovery_action
        );
        format!("{} x {} {driver} {health}", hardware.gpus.len(), gpu.name)
    });
    assert_read_as("kernel", &[("dmesg-xid119.txt", "119 on 0000:9b:00 is gpu-hardware")], |name, text| {
        let [error] = &xid::in_log(text)[..] else { panic!() };
        format!("{} on {} is {}", error.code, error.bus_id, diagnosis::of_text(name, text.as_bytes()).cause)
    });
}
