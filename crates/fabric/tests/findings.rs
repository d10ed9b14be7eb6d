use fabrun_fabric::findings::{Host, of_fleet};
use fabrun_fabric::ports;
use fabrun_fabric::tools::{nvidia_smi, rdma, xid};
use fabrun_protocol::cloud::Fabric;
use fabrun_protocol::evidence::Severity::{self, Error, Warning};
use fabrun_protocol::hardware::{GpuDirect, GpuHealth, Hardware, RdmaPort};
use fabrun_protocol::inventory::{GpuInfo, Inventory};

fn sound() -> Inventory {
    let gpu = |index| GpuInfo {
        index,
        uuid: String::new(),
        name: "NVIDIA H100 80GB HBM3".into(),
        memory_mib: None,
        compute_capability: None,
    };
    let health = |index| GpuHealth {
        index,
        bus_id: format!("00000000:1{index}:00.0"),
        pcie_width: Some((16, 16)),
        nvlinks: Some(18),
        nvlink_peers: Some(7),
        fabric_state: Some("Completed".into()),
        ..GpuHealth::default()
    };
    // The last two are for storage, and one of them is unplugged.
    let port = |index| RdmaPort {
        device: format!("mlx5_{index}"),
        port: 1,
        kind: if index < 8 { Fabric::Infiniband } else { Fabric::Roce },
        is_active: index < 9,
        state: String::new(),
        gbps: Some(400.0),
        sent_bytes: None,
        received_bytes: None,
        sent_packets: None,
        received_packets: None,
        is_management: false,
        is_virtual: false,
        errors: [("link_downed".into(), 255)].into(),
    };
    let hardware = Hardware {
        driver: Some("570".into()),
        gpus: (0..8).map(health).collect(),
        rdma_ports: (0..10).map(port).collect(),
        rdma_device_nodes: 10,
        ..Hardware::default()
    };
    Inventory { uid: 1000, gpus: (0..8).map(gpu).collect(), hardware, ..Inventory::default() }
}

/// Of the first of three hosts, after `change`. The others must have none.
fn findings(change: fn(&mut Inventory)) -> Vec<(String, Severity)> {
    let mut inventories = [sound(), sound(), sound()];
    change(&mut inventories[0]);
    let found = of_fleet(&inventories.each_ref().map(|inventory| Host { inventory, offer: None }));
    assert_eq!(found[1..], [[], []]);
    found[0].iter().map(|finding| (finding.rule.to_string(), finding.severity)).collect()
}

fn log_xid(host: &mut Inventory, code: u32) {
    host.hardware.xids = Some(xid::in_log(&format!("NVRM: Xid (PCI:0000:13:00): {code}, pid=1")));
}

#[test]
fn each_fault_is_found_on_its_own_host() {
    type Case = (&'static str, Severity, fn(&mut Inventory));
    let cases: [Case; 15] = [
        ("gpu-count", Error, |host| host.gpus.truncate(7)),
        ("gpu-count", Warning, |host| host.gpus.truncate(4)),
        ("gpu-hardware", Error, |host| host.hardware.gpus[2].uncorrected_ecc_errors = Some(1)),
        ("gpu-hardware", Error, |host| log_xid(host, 79)),
        ("gpu-hardware", Warning, |host| {
            log_xid(host, 119);
            host.hardware.gpus[3].recovery_action = Some("None".into());
        }),
        ("nvls-fabric-manager", Error, |host| {
            host.hardware.gpus[0].fabric_state = Some("In Progress".into())
        }),
        ("nvlink", Error, |host| host.hardware.gpus[5].nvlinks = Some(17)),
        ("pcie-width", Warning, |host| host.hardware.gpus[5].pcie_width = Some((8, 16))),
        ("nic-count", Error, |host| host.hardware.rdma_ports[1].is_active = false),
        ("nic-count", Error, |host| host.hardware.rdma_ports[1].gbps = Some(200.0)),
        ("nic-rate", Error, |host| {
            host.hardware.rdma_ports.iter_mut().for_each(|port| port.gbps = Some(200.0))
        }),
        ("gdr-disabled", Warning, |host| host.hardware.gpudirect = Some(GpuDirect::Missing)),
        ("memlock", Warning, |host| host.hardware.memlock_bytes = Some(65536)),
        ("driver", Warning, |host| host.hardware.driver = Some("535".into())),
        ("gpu-count", Error, |host| {
            host.hardware.product = Some("p5.48xlarge".into());
            host.gpus.truncate(4);
            host.hardware.rdma_ports = vec![host.hardware.rdma_ports[0].clone(); 32];
        }),
    ];
    for (rule, severity, change) in cases {
        assert_eq!(findings(change), [(rule.to_owned(), severity)]);
    }
}

#[test]
fn what_is_unknown_unused_or_a_programs_own_fault_is_no_finding() {
    assert_eq!(findings(|_| ()), []);
    assert_eq!(findings(|host| log_xid(host, 31)), []);
    assert_eq!(findings(|host| (host.hardware.gpus, host.hardware.driver) = (Vec::new(), None)), []);
}

#[test]
fn the_fabric_is_the_ports_that_carry_the_most() {
    use Fabric::{Efa, Infiniband, Roce};
    for (groups, expected) in [
        ([(8, Roce, 400.0), (4, Infiniband, 100.0)], "8 x RoCE at 400 Gb/s"),
        ([(1, Infiniband, 100.0), (2, Roce, 100.0)], "1 x InfiniBand at 100 Gb/s"),
        ([(8, Infiniband, 200.0), (2, Infiniband, 400.0)], "8 x InfiniBand at 200 Gb/s"),
        ([(1, Efa, 100.0), (4, Infiniband, 100.0)], "1 x EFA at 100 Gb/s"),
    ] {
        let model = &sound().hardware.rdma_ports[0];
        let group = |(count, kind, gbps)| vec![RdmaPort { kind, gbps: Some(gbps), ..model.clone() }; count];
        assert_eq!(ports::describe(&groups.map(group).concat()).unwrap(), expected);
    }
}

#[test]
fn a_fabric_that_is_down_everywhere_is_not_replaced_by_another_card() {
    use Fabric::{Infiniband, Roce};
    // The kind and number of the ports that are down, and of those that are up.
    for (down, up, severity) in [
        ((Infiniband, 8), (Roce, 1), Some(Error)),
        ((Infiniband, 8), (Infiniband, 2), Some(Error)),
        ((Roce, 8), (Roce, 1), Some(Error)),
        ((Infiniband, 2), (Roce, 1), Some(Error)),
        ((Infiniband, 1), (Roce, 1), Some(Warning)),
        ((Infiniband, 4), (Infiniband, 2), Some(Error)),
        ((Roce, 5), (Roce, 1), None),
        ((Roce, 4), (Infiniband, 1), None),
        ((Infiniband, 2), (Roce, 8), None),
        ((Infiniband, 8), (Infiniband, 8), None),
    ] {
        let mut host = sound();
        let model = host.hardware.rdma_ports[0].clone();
        let group = |(kind, count), is_active| vec![RdmaPort { kind, is_active, ..model.clone() }; count];
        host.hardware.rdma_ports = [group(down, false), group(up, true)].concat();
        let found = of_fleet(&[Host { inventory: &host, offer: None }; 2]).remove(0);
        let found: Vec<_> = found.iter().map(|finding| (&*finding.rule, finding.severity)).collect();
        assert_eq!(found, Vec::from_iter(severity.map(|severity| ("nic-down", severity))), "{down:?} {up:?}");
        assert_eq!(ports::kind(&host.hardware.rdma_ports).is_none(), severity.is_some());
    }
}

#[test]
fn unassigned_virtual_functions_and_a_port_with_no_cable_are_no_fabric() {
    let up = sound().hardware.rdma_ports[0].clone();
    let idle = RdmaPort { is_active: false, state: "Down, Disabled".into(), ..up.clone() };
    let functions = vec![RdmaPort { is_virtual: true, ..idle.clone() }; 10];
    assert_eq!(ports::kind(&[functions, vec![up.clone()]].concat()), Some(Fabric::Infiniband));
    assert_eq!(ports::kind(&[idle, RdmaPort { kind: Fabric::Roce, ..up }]), Some(Fabric::Roce));
}

#[test]
fn the_nvswitches_management_ports_are_not_the_fabric() {
    let device = |number: u32, layer: &str, gbps: u32, more: &str| {
        let files = format!(
            "ports/1/state:4: ACTIVE\nports/1/link_layer:{layer}\nports/1/rate:{gbps} Gb/sec\n{more}"
        );
        files.lines().map(|line| format!("mlx5_{number}/{line}\n")).collect::<String>()
    };
    let slot = |function| format!("device/uevent:PCI_SLOT_NAME=0000:05:00.{function}");
    let fabric = |more: &dyn Fn(u32) -> String, count| {
        let bridge: String =
            (0..count).map(|function| device(function, "InfiniBand", 100, &more(function))).collect();
        ports::describe(&rdma::from_listing(&(bridge + &device(9, "Ethernet", 200, ""))).unwrap()).unwrap()
    };
    let marked = |function| slot(function) + if function == 1 { "\ndevice/vpd:MLX:SMDL=SW_MNG" } else { "" };
    assert_eq!([fabric(&slot, 4), fabric(&marked, 2)], ["1 x RoCE at 200 Gb/s"; 2]);
    assert_eq!(fabric(&slot, 2), "2 x InfiniBand at 100 Gb/s");
    let virtual_function = |function| slot(function) + "\ndevice/physfn/vendor:0x15b3";
    assert_eq!(fabric(&virtual_function, 4), "4 x InfiniBand at 100 Gb/s");
}

#[test]
fn an_nvlink_error_is_a_fault_only_if_it_is_fatal() {
    let link =
        |registers| format!("74, pid=1, NVLink: fatal error detected on link 3({registers}, 0x0, 0x0)");
    for (errors, is_fault) in [
        (vec!["145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 02 (0x1 0x8)".to_owned()], false),
        (
            vec![
                "149, NETIR Fatal XC0 i0 Link 00 (0x1)".into(),
                "149, NETIR Nonfatal XC0 i0 Link 00 (0x1)".into(),
            ],
            true,
        ),
        (vec![link("0x40800001, 0x0")], false),
        (vec![link("0x1000001, 0x0")], true),
        (vec![link("0x1, 0x4")], true),
        (vec![link("0x0, 0x0")], true),
    ] {
        let log: String =
            errors.iter().map(|error| format!("NVRM: Xid (PCI:0000:13:00): {error}\n")).collect();
        assert_eq!(xid::in_log(&log).iter().any(|error| xid::remedy(error).is_some()), is_fault, "{log}");
    }
}

#[test]
fn the_flags_of_new_drivers_are_read() {
    let found = |xml: String| {
        let hardware =
            nvidia_smi::from_xml(&format!("<nvidia_smi_log><gpu>{xml}</gpu></nvidia_smi_log>")).unwrap();
        fabrun_fabric::findings::of_gpus(&hardware).len()
    };
    for flag in
        ["channel_repair_pending", "tpc_repair_pending", "unrepairable_memory", "sram_threshold_exceeded"]
    {
        let with = |value| found(format!("<ecc_errors><{flag}>{value}</{flag}></ecc_errors>"));
        assert_eq!(["Yes", "No", "N/A"].map(with), [1, 0, 0]);
    }
    let with = |summary| found(format!("<fabric><health><summary>{summary}</summary></health></fabric>"));
    assert_eq!(["Unhealthy", "Limited Capacity", "Healthy", "N/A"].map(with), [1, 1, 0, 0]);
}

#[test]
fn a_peers_ethernet_card_is_not_missed() {
    let mut inventories = [sound(), sound()];
    inventories[0].hardware.rdma_ports.drain(..8);
    (inventories[1].hardware.rdma_ports, inventories[1].hardware.rdma_device_nodes) = (Vec::new(), 0);
    assert_eq!(of_fleet(&inventories.each_ref().map(|inventory| Host { inventory, offer: None })), [[], []]);
}
