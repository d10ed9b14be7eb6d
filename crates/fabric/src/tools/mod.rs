//! Parsers for what a node's tools print. Inventories are built from them, and `diagnose` reads their
//! output when someone has saved it.

pub mod fi_info;
pub mod nvidia_smi;
pub mod rdma;
pub mod xid;

use fabrun_protocol::evidence::Finding;
use fabrun_protocol::hardware::{Hardware, RdmaPort};

use crate::{count, findings, ports, some_of};

/// What a tool's saved output shows.
#[derive(Debug, Default)]
pub struct Reading {
    pub facts: Vec<String>,
    pub findings: Vec<Finding>,
    /// Whether a port that may be on the fabric is down or could not be read.
    pub has_dead_port: bool,
}

/// `None` if `text` is from none of these tools.
pub fn read(text: &str) -> Option<Reading> {
    let counts = |counts: &[u32]| some_of(counts.chunk_by(|a, b| a == b).map(|same| same[0].to_string()));
    let fact = if let Some(hardware) = nvidia_smi::from_xml(text).or_else(|| nvidia_smi::from_csv(text)) {
        return Some(of_gpus(hardware));
    } else if let Some(ports) = rdma::from_listing(text).or_else(|| rdma::from_ibstat(text)) {
        return Some(of_ports(ports, text));
    } else if let Some(links) = nvidia_smi::nvlinks(text) {
        format!("nvidia-smi: {}, with {} NVLinks up on each", count(links.len(), "GPU"), counts(&links))
    } else if let Some(peers) = nvidia_smi::nvlink_peers(text) {
        let gpus = count(peers.len(), "GPU");
        format!("nvidia-smi: {gpus}, each reaching {} others over NVLink", counts(&peers))
    } else {
        format!("fi_info: EFA NICs on each host: {}", counts(&fi_info::efa_nics(text)?))
    };
    Some(Reading { facts: vec![fact], ..Reading::default() })
}

fn of_gpus(hardware: Hardware) -> Reading {
    let (gpus, driver) = (&hardware.gpus, hardware.driver.as_deref().unwrap_or("unknown"));
    let findings = findings::of_gpus(&hardware);
    let listed = format!("nvidia-smi: {} x {}, driver {driver}", gpus.len(), gpus[0].name);
    let facts = [listed].into_iter().chain(findings.iter().map(|finding| finding.message.clone())).collect();
    Reading { facts, findings, has_dead_port: false }
}

fn of_ports(all: Vec<RdmaPort>, text: &str) -> Reading {
    let kind = ports::kind(&all);
    let fabric = ports::describe(&all).unwrap_or("down".into());
    let mut facts = vec![format!("{} RDMA ports; the fabric is {fabric}", all.len())];
    let (dead, unused): (Vec<_>, Vec<_>) =
        all.iter().filter(|port| !port.is_active).partition(|port| kind.is_none_or(|kind| kind == port.kind));
    for (down, remark) in [(&dead, "down"), (&unused, "down, and of another kind than the fabric")] {
        let states = some_of(down.iter().map(|port| format!("{} ({})", port.device, port.state)));
        facts.extend((!down.is_empty()).then(|| format!("{remark}: {states}")));
    }
    let panic = text.lines().find(|line| line.starts_with("ibpanic:"));
    facts.extend(panic.map(str::to_owned));
    Reading { facts, findings: Vec::new(), has_dead_port: !dead.is_empty() || panic.is_some() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SCRAPS: [&str; 16] = [
        "CA 'a'\n",
        "Port 1:\n",
        "State: Active\n",
        "Rate: 1e999\n",
        "GPU0",
        " X ",
        " NV18",
        "\n",
        "GPU 0: a (UUID: b)\n",
        "Link 0: ",
        "provider: efa\n",
        "domain: -rdm\n",
        "name, pci.bus_id\n",
        "a/ports/1/state\t4",
        "<nvidia_smi_log><gpu>",
        "é",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn scraps_of_output_never_show_a_faulty_gpu(scraps in prop::collection::vec(prop::sample::select(&SCRAPS[..]), 0..12)) {
            prop_assert!(read(&scraps.concat()).is_none_or(|reading| reading.findings.is_empty()));
        }
    }
}
