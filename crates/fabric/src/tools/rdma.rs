//! RDMA ports, from `/sys/class/infiniband`, `ibstat` or `ibstatus`.

use std::collections::{BTreeMap, BTreeSet};

use fabrun_protocol::cloud::Fabric;
use fabrun_protocol::hardware::RdmaPort;

use crate::leading_number;
use crate::lines::unlabelled;

const AMAZON: &str = "0x1d0f";
const ERROR_COUNTERS: [&str; 10] = [
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
    "hw_counters/out_of_sequence",
    "hw_counters/rx_drops",
    "hw_counters/retrans_timeout_events",
    "hw_counters/unresponsive_remote_events",
];

/// `4: ACTIVE` and `Active` are one state.
fn word(state: &str) -> String {
    let word = state.rsplit(": ").next().unwrap_or(state).trim();
    if word.chars().any(char::is_lowercase) {
        word.into()
    } else {
        word.chars().take(1).chain(word.to_lowercase().chars().skip(1)).collect()
    }
}

/// One port. `read` gives a file by its path under the device's folder.
pub fn from_sysfs(device: &str, port: u32, read: impl Fn(&str) -> Option<String>) -> Option<RdmaPort> {
    let of_port = |name: &str| read(&format!("ports/{port}/{name}")).map(|value| value.trim().to_owned());
    let count = |name: &str| leading_number::<u64>(of_port(name)?.as_bytes());
    let state = word(&of_port("state")?);
    let is_efa = read("device/vendor").is_some_and(|vendor| vendor.trim() == AMAZON);
    let kind = match of_port("link_layer").as_deref() {
        _ if is_efa => Fabric::Efa,
        Some("InfiniBand") => Fabric::Infiniband,
        Some("Ethernet") => Fabric::Roce,
        _ if device.starts_with("efa") || device.starts_with("rdmap") => Fabric::Efa,
        _ => return None,
    };
    // The standard counters are in words of four bytes. EFA has only its own, in bytes.
    let bytes = |standard: &str, hardware: &str| match kind {
        Fabric::Efa => count(hardware),
        _ => count(standard).map(|words| words.saturating_mul(4)).or_else(|| count(hardware)),
    };
    let error =
        |path: &str| Some((path.rsplit('/').next()?.to_owned(), count(path).filter(|count| *count > 0)?));
    let sent_bytes = bytes("counters/port_xmit_data", "hw_counters/tx_bytes");
    // Soft-RoCE has only these.
    let packets = |path: &str| sent_bytes.is_none().then(|| count(path))?;
    Some(RdmaPort {
        device: device.to_owned(),
        port,
        kind,
        is_active: state == "Active",
        state: of_port("phys_state")
            .map_or(state.clone(), |physical| format!("{state}, {}", word(&physical))),
        gbps: of_port("rate")
            .and_then(|rate| rate.split(' ').next()?.parse().ok())
            .filter(|rate: &f64| rate.is_normal()),
        sent_bytes,
        received_bytes: bytes("counters/port_rcv_data", "hw_counters/rx_bytes"),
        sent_packets: packets("hw_counters/sent_pkts"),
        received_packets: packets("hw_counters/rcvd_pkts"),
        is_management: false,
        is_virtual: read("device/physfn/vendor").is_some(),
        errors: ERROR_COUNTERS.into_iter().filter_map(error).collect(),
    })
}

/// Marks the ports of the ConnectX bridge through which an HGX B200 or B300 manages its NVSwitches. Only some
/// of its functions say so, and only to root, but no card that has cables has four InfiniBand functions.
/// `read` gives a file by its device and its path under that device's folder.
pub fn mark_management(ports: &mut [RdmaPort], read: impl Fn(&str, &str) -> Option<String>) {
    let slot_of = |port: &RdmaPort| {
        let uevent = read(&port.device, "device/uevent").unwrap_or_default();
        let address = uevent.lines().find_map(|line| line.strip_prefix("PCI_SLOT_NAME="));
        let slot = address.filter(|_| !port.is_virtual).and_then(|address| Some(address.rsplit_once('.')?.0));
        slot.unwrap_or(&port.device).to_owned()
    };
    let mut slots = BTreeMap::<_, Vec<_>>::new();
    for port in ports.iter_mut().filter(|port| port.kind == Fabric::Infiniband && port.port == 1) {
        slots.entry(slot_of(port)).or_default().push(port);
    }
    for functions in slots.into_values() {
        let says_so =
            |device: &str| read(device, "device/vpd").is_some_and(|vpd| vpd.contains("SMDL=SW_MNG"));
        let is_management = (functions.len() == 4 && functions.iter().all(|port| port.gbps <= Some(100.0)))
            || functions.iter().any(|port| says_so(&port.device));
        functions.into_iter().for_each(|port| port.is_management = is_management);
    }
}

/// The values are by their path under the tree.
#[derive(Default)]
struct Files<'a> {
    ports: BTreeSet<(&'a str, u32)>,
    values: BTreeMap<String, &'a str>,
}

impl Files<'_> {
    fn ports(&self) -> Option<Vec<RdmaPort>> {
        let read = |device: &str, path: &str| {
            self.values.get(&format!("{device}/{path}")).map(|value| (*value).to_owned())
        };
        let port = |(device, number): &(&str, u32)| from_sysfs(device, *number, |path| read(device, path));
        let mut ports: Vec<_> = self.ports.iter().filter_map(port).collect();
        mark_management(&mut ports, read);
        (!ports.is_empty()).then_some(ports)
    }
}

/// The tree as lines of a path and its value, as `grep -r .` prints them or with a tab between.
pub fn from_listing(text: &str) -> Option<Vec<RdmaPort>> {
    let mut files = Files::default();
    for (path, value) in text.lines().filter_map(|line| line.split_once(['\t', ':'])) {
        let Some((device, path)) = path.trim_start_matches("/sys/class/infiniband/").split_once('/') else {
            continue;
        };
        let port = path.strip_prefix("ports/").and_then(|rest| leading_number(rest.as_bytes()));
        files.ports.extend(port.map(|port| (device, port)));
        files.values.insert(format!("{device}/{path}"), value);
    }
    files.ports()
}

/// Both tools print what is in the tree, under other names.
pub fn from_ibstat(text: &str) -> Option<Vec<RdmaPort>> {
    let (mut files, mut device, mut port) = (Files::default(), None, 1);
    for line in text.lines().map(unlabelled) {
        if let Some(rest) = line.strip_prefix("CA '").or_else(|| line.strip_prefix("Infiniband device '")) {
            device = rest.split('\'').next();
        }
        let number = line.strip_prefix("Port ").or_else(|| Some(line.split_once("' port ")?.1));
        port = number.and_then(|number| leading_number(number.as_bytes())).unwrap_or(port);
        let (Some(device), Some((key, value))) = (device, line.split_once(':')) else { continue };
        let name = match key {
            "State" | "state" => "state",
            "Physical state" | "phys state" => "phys_state",
            "Rate" | "rate" => "rate",
            "Link layer" | "link_layer" => "link_layer",
            _ => continue,
        };
        files.ports.insert((device, port));
        files.values.insert(format!("{device}/ports/{port}/{name}"), value);
    }
    files.ports()
}
