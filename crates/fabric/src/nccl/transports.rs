//! The transport that NCCL's log shows for each process.

use std::collections::{BTreeMap, BTreeSet};

use fabrun_protocol::evidence::{NodeEvidence, Transport};
use foldhash::HashMap;

use super::line::Line;
use super::settings;
use crate::lines::printable;
use crate::{leading_number, leading_version};

/// These bound the memory that a log of any size takes.
const MAX_PROCESSES: usize = 20_000;
const MAX_LINKS: usize = 4;
const MAX_DEVICES: usize = 64;
const MAX_NAME_BYTES: usize = 40;
const MAX_SETTING_BYTES: usize = 512;
/// How the names of networks start that have spaces in them. The second is that of HPC-X's plugin.
const LONG_NAMES: [&str; 2] = ["AWS ", "NCCL RDMA Plugin "];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    Rdma,
    Tcp,
    /// RDMA or TCP, so the counters must decide: UCX, or libfabric if its provider was not logged.
    Either,
    /// Google's TCPX or TCPXO, which is not RDMA and is its machine's fabric.
    GpuDirect,
    /// Neither a known fabric nor a fallback.
    Other,
}

/// A network that a process has named. `Q` is how the caller keeps a line.
pub struct Link<Q> {
    pub network: String,
    pub named_in: Q,
    /// The line that shows it in use between nodes.
    pub used_in: Option<Q>,
    /// A multi-node communicator has this network, but may use only NVLink between the nodes.
    is_on_standby: bool,
}

#[derive(Default)]
pub struct Process<Q> {
    pub host: String,
    /// In the largest communicator, with that communicator's size.
    pub rank: Option<(u32, u32)>,
    pub links: Vec<Link<Q>>,
    provider: Option<(String, Q)>,
    /// `None` inside if it found no network plugin; otherwise the version, where that was logged.
    pub plugin: Option<(Option<String>, Q)>,
    /// The most nodes in any of its communicators. NCCL says so from 2.20.
    pub nodes: Option<u32>,
    local_ranks: u32,
    /// Those of [`settings::NOTED`] that it has logged.
    settings: BTreeMap<&'static str, String>,
    /// The RDMA devices that it found.
    nics: Vec<String>,
    devices: BTreeSet<u64>,
}

impl<Q> Process<Q> {
    pub fn carrier(&self, link: &Link<Q>) -> Carrier {
        let network = link.network.to_lowercase();
        let provider = self.provider.as_ref().and_then(|(name, _)| name.split(';').next());
        match (network.as_str(), provider) {
            ("socket", _) => Carrier::Tcp,
            ("gib" | "spcx", _) => Carrier::Rdma,
            (name, _) if name.starts_with("ib") || name.starts_with("nccl rdma plugin") => Carrier::Rdma,
            (name, _) if name.starts_with("ucx") => Carrier::Either,
            (name, _) if name == "fastrak" || name.starts_with("gpudirecttcpx") => Carrier::GpuDirect,
            (name, _) if !is_libfabric(name) => Carrier::Other,
            (_, Some("tcp" | "sockets" | "udp" | "net")) => Carrier::Tcp,
            (_, Some("efa" | "verbs" | "cxi")) => Carrier::Rdma,
            (_, Some(_)) => Carrier::Other,
            (_, None) => Carrier::Either,
        }
    }

    fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }

    /// The network's name, and the lines that tell of it.
    pub fn describe<'a>(&'a self, link: &'a Link<Q>) -> (String, Vec<&'a Q>) {
        let provider = self.provider.as_ref().filter(|_| is_libfabric(&link.network.to_lowercase()));
        let name = provider.map_or(link.network.clone(), |(name, _)| format!("{} ({name})", link.network));
        let lines = provider.map(|(_, line)| line).into_iter().chain([&link.named_in]).chain(&link.used_in);
        (name, lines.collect())
    }

    /// The link for this network. The most recently named network is last in the list.
    fn link(&mut self, network: &[u8], quote: &impl Fn() -> Q) -> Option<&mut Link<Q>> {
        let network = network.trim_ascii();
        match self.links.iter().position(|link| link.network.as_bytes() == network) {
            Some(index) => self.links[index..].rotate_left(1),
            None if self.links.len() < MAX_LINKS && (1..MAX_NAME_BYTES).contains(&network.len()) => {
                let (network, named_in) = (printable(network), quote());
                self.links.push(Link { network, named_in, used_in: None, is_on_standby: false })
            }
            None => return None,
        }
        self.links.last_mut()
    }

    fn observe_communicator(&mut self, text: &[u8], rank: u32, quote: impl Fn() -> Q) {
        let Some(size) = number_after(text, " nRanks ").or_else(|| number_after(text, " nranks ")) else {
            return;
        };
        if self.rank.is_none_or(|(_, largest)| size > largest) {
            self.rank = Some((rank, size));
        }
        let bus = after(text, " busId ").and_then(|rest| rest.split(|byte| *byte == b' ').next());
        let bus = bus.and_then(|bus| u64::from_str_radix(std::str::from_utf8(bus).ok()?, 16).ok());
        if let Some(bus) = bus.filter(|_| self.devices.len() < MAX_DEVICES) {
            self.devices.insert(bus);
        }
        let (Some(nodes), Some(local_ranks)) =
            (number_after(text, " nNodes "), number_after(text, " localRanks "))
        else {
            return;
        };
        (self.nodes, self.local_ranks) = (self.nodes.max(Some(nodes)), self.local_ranks.max(local_ranks));
        if let Some(link) = self.links.last_mut().filter(|_| nodes > 1) {
            link.is_on_standby = true;
            if number_after(text, " MNNVL ") != Some(1) {
                link.used_in.get_or_insert_with(quote);
            }
        }
    }
}

fn is_libfabric(lowercase_name: &str) -> bool {
    lowercase_name.contains("libfabric") || lowercase_name == "ofi"
}

#[derive(Default)]
pub struct TransportLog<Q> {
    indexes: HashMap<Box<[u8]>, usize>,
    /// In the order of their first log line.
    pub processes: Vec<Process<Q>>,
    pub gpudirect: Option<bool>,
    nics: Option<u32>,
    nvls_channels: Option<u32>,
    is_on_nvlink: bool,
}

fn after<'a>(text: &'a [u8], word: &str) -> Option<&'a [u8]> {
    Some(&text[crate::position(text, word.as_bytes())? + word.len()..])
}

fn number_after(text: &[u8], word: &str) -> Option<u32> {
    leading_number(after(text, word)?)
}

impl<Q: Default> TransportLog<Q> {
    pub fn links(&self) -> impl Iterator<Item = (&Process<Q>, &Link<Q>)> {
        self.processes.iter().flat_map(|process| process.links.iter().map(move |link| (process, link)))
    }

    pub fn process_of(&self, line: &Line<'_>) -> Option<&Process<Q>> {
        self.indexes.get(line.process).map(|index| &self.processes[*index])
    }

    /// The value that some process has logged for one of the variables that narrow what NCCL uses.
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.processes.iter().find_map(|process| process.setting(name))
    }

    fn index_of(&mut self, line: &Line<'_>) -> Option<usize> {
        if let Some(index) = self.indexes.get(line.process) {
            return Some(*index);
        }
        (self.processes.len() < MAX_PROCESSES).then(|| {
            self.indexes.insert(line.process.into(), self.processes.len());
            self.processes.push(Process { host: printable(line.host()), ..Process::default() });
            self.processes.len() - 1
        })
    }

    /// Takes in a `Channel ... via NET/NAME/DEVICE` line, of which `route` follows `NET/`.
    pub fn observe_channel(&mut self, line: &Line<'_>, route: &[u8], quote: impl Fn() -> Q) {
        let mut parts = route.split(|byte| *byte == b'/');
        // With no device after it, the name may have been cut short.
        let (Some(network), Some(_), Some(index)) = (parts.next(), parts.next(), self.index_of(line)) else {
            return;
        };
        self.gpudirect = self.gpudirect.max(Some(parts.any(|part| part.starts_with(b"GDRDMA"))));
        let process = &mut self.processes[index];
        let is_unnamed = process.links.is_empty() && process.nodes > Some(1);
        // With shared memory off, ranks of one node use the network too.
        let leaves_node =
            is_unnamed || (process.nodes.is_none() && process.setting("NCCL_SHM_DISABLE") != Some("1"));
        if let Some(link) = process.link(network, &quote).filter(|link| leaves_node || link.is_on_standby) {
            link.used_in.get_or_insert_with(&quote);
        }
    }

    pub fn observe(&mut self, line: &Line<'_>, quote: impl Fn() -> Q) {
        let text = line.text;
        if let Some(route) = after(text, " via NET/") {
            return self.observe_channel(line, route, quote);
        }
        let Some(index) = self.index_of(line) else { return };
        let process = &mut self.processes[index];
        if let Some(network) = text.strip_prefix(b"Using network ") {
            process.link(network_name(network), &quote);
        } else if let Some(rest) =
            after(text, "rovider is ").filter(|_| text.starts_with(b"NET/OFI Selected"))
        {
            let name = rest.split(|byte| matches!(byte, b' ' | b',')).next().unwrap_or_default();
            process.provider = Some((printable(&name[..name.len().min(MAX_NAME_BYTES)]), quote()));
            self.nics = self.nics.max(number_after(rest, "(found "));
        } else if let Some(list) = text.starts_with(b"NET/").then(|| after(text, "IB : Using [")).flatten() {
            process.nics = listed_nics(list);
            self.nics = self.nics.max(Some(process.nics.len() as u32));
        } else if let Some(version) = after(text, "ing aws-ofi-nccl ") {
            process.plugin = Some((Some(leading_version(version, MAX_NAME_BYTES)), quote()));
        } else if text.starts_with(b"Plugin Path") || text.starts_with(b"NET/Plugin: Loaded net plugin") {
            process.plugin.take_if(|(version, _)| version.is_none());
            process.plugin.get_or_insert_with(|| (Some(String::new()), quote()));
        } else if text.starts_with(b"NET/Plugin")
            && after(text, "Could not find").or_else(|| after(text, "No plugin found")).is_some()
        {
            process.plugin.get_or_insert_with(|| (None, quote()));
        } else if let Some(name) = settings::NOTED
            .into_iter()
            .find(|name| text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b" set ")))
        {
            let value = after(text, " to ").unwrap_or_default();
            let value = value.strip_suffix(b".").unwrap_or(value);
            process.settings.insert(name, printable(&value[..value.len().min(MAX_SETTING_BYTES)]));
        } else if let Some(end) = crate::position(text, b" nvls channels").filter(|_| process.local_ranks > 2)
        {
            let count = text[..end].rsplit(|byte| *byte == b' ').next().and_then(leading_number);
            self.nvls_channels = self.nvls_channels.max(count);
        } else if let Some(rank) = number_after(text, " rank ") {
            // NCCL counts the hosts of one NVLink domain as one node.
            self.is_on_nvlink |= number_after(text, " MNNVL ") == Some(1);
            process.observe_communicator(text, rank, quote);
        }
    }

    /// What the processes show, taken as those of one node.
    pub fn evidence(&self, text_of: impl Fn(&Q) -> String) -> NodeEvidence {
        let all = || self.processes.iter();
        let used = |carriers: &[Carrier]| {
            let chosen = |process: &Process<Q>| settings::turning_rdma_off(|name| process.setting(name));
            // One process that asked for TCP does not excuse another that fell back.
            let (process, link) = self
                .links()
                .filter(|(process, link)| link.used_in.is_some() && carriers.contains(&process.carrier(link)))
                .min_by_key(|(process, _)| chosen(process).len())?;
            let (network, lines) = process.describe(link);
            let mut lines: Vec<_> = lines.into_iter().map(&text_of).collect();
            lines.dedup();
            // Each rank may be given its own NIC.
            let devices: BTreeSet<_> = all().flat_map(|process| process.nics.clone()).collect();
            let (devices, nodes, settings) = (devices.into_iter().collect(), process.nodes, chosen(process));
            Some(Transport { network, lines, devices, nodes, settings })
        };
        // By bus, since a process that sees only its own GPU calls it device 0.
        let buses: BTreeSet<_> = all().flat_map(|process| &process.devices).collect();
        NodeEvidence {
            rdma: used(&[Carrier::Rdma, Carrier::Either, Carrier::GpuDirect]),
            tcp: used(&[Carrier::Tcp]),
            is_on_nvlink: self.is_on_nvlink,
            gpudirect: self.gpudirect,
            nics: self.nics,
            nvls_channels: self.nvls_channels,
            gpus_in_use: all().map(|process| process.local_ranks).max().unwrap_or(0).max(buses.len() as u32),
            ..NodeEvidence::default()
        }
    }
}

/// Pasted logs may go on after the name with no line end.
fn network_name(text: &[u8]) -> &[u8] {
    let start =
        LONG_NAMES.iter().find(|start| text.starts_with(start.as_bytes())).map_or(0, |start| start.len());
    let word = text[start..].iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte));
    &text[..start + word.count()]
}

/// The device of each port in `[0]mlx5_0:1/IB [1]={[2]mlx5_2:1/RoCE, [3]mlx5_3:1/RoCE} [RO]; OOB ...`.
fn listed_nics(text: &[u8]) -> Vec<String> {
    let list = printable(text.split(|byte| *byte == b';').next().unwrap_or_default());
    let ports =
        list.split([' ', ',', ']', '{']).filter(|word| word.contains("/IB") || word.contains("/RoCE"));
    // NCCL adds this ending to a card's direct path to its GPU.
    let devices = ports.filter_map(|port| Some(port.split_once(':')?.0.trim_end_matches("_dma")));
    let devices = devices.filter(|device| (1..MAX_NAME_BYTES).contains(&device.len()));
    devices.take(MAX_DEVICES).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn evidence(messages: &[&str]) -> NodeEvidence {
        let mut transports = TransportLog::default();
        for message in messages {
            let line = format!("node:1:2 [0] NCCL INFO {message} ");
            transports.observe(&Line::parse(line.as_bytes()).unwrap(), || (*message).to_owned());
        }
        transports.evidence(String::clone)
    }

    const SOCKET: &str = "Using network Socket";
    const CHANNEL: &str = "Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0";
    const ONE_NODE: &str = "comm 0x1 rank 0 nRanks 8 nNodes 1 localRanks 8 localRank 0 MNNVL 0";
    const TWO_NODES: &str = "comm 0x1 rank 0 nRanks 16 nNodes 2 localRanks 8 localRank 0 MNNVL 0";

    #[test]
    fn only_a_communicator_over_several_nodes_falls_back() {
        let nvlink = TWO_NODES.replace("MNNVL 0", "MNNVL 1");
        for (messages, falls_back) in [
            (&[SOCKET][..], false),
            (&[SOCKET, ONE_NODE], false),
            (&[SOCKET, ONE_NODE, CHANNEL], false),
            (&["NCCL_SHM_DISABLE set by environment to 1.", SOCKET, CHANNEL], false),
            (&["Using network IB", TWO_NODES, SOCKET, ONE_NODE, CHANNEL], false),
            (&[SOCKET, &nvlink], false),
            (&["Using network FasTrak", TWO_NODES], false),
            (&[SOCKET, &nvlink, CHANNEL], true),
            (&[SOCKET, CHANNEL], true),
            (&[SOCKET, ONE_NODE, SOCKET, TWO_NODES], true),
            (
                &[
                    "NET/OFI Selected provider is tcp, fabric is 10.0.0.0/16 (found 1 nics)",
                    "Using network Libfabric",
                    TWO_NODES,
                ],
                true,
            ),
        ] {
            assert_eq!(evidence(messages).tcp.is_some(), falls_back, "{messages:?}");
        }
    }

    #[test]
    fn nics_gpudirect_and_nvls_are_counted() {
        let seen = evidence(&[
            "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>",
            "Using network IB",
            TWO_NODES,
            "24 coll channels, 24 collnet channels, 16 nvls channels, 32 p2p channels",
            "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0(1)/GDRDMA(PCI)/Shared",
        ]);
        assert_eq!(
            (seen.nics, seen.gpudirect, seen.nvls_channels, seen.gpus_in_use),
            (Some(2), Some(true), Some(16), 8)
        );
        assert_eq!(seen.rdma.unwrap().devices, ["mlx5_0", "mlx5_1"]);
    }

    #[test]
    fn plugins_are_known_by_their_whole_names() {
        for name in [
            "NCCL RDMA Plugin v10",
            "IBext_v8",
            "UCX-RMA",
            "AWS Libfabric",
            "SPCX",
            "FasTrak",
            "GPUDirectTCPX_v7",
        ] {
            let channel = CHANNEL.replace("Socket", name);
            for messages in [[&format!("Using network {name}"), TWO_NODES], ["", &channel]] {
                assert_eq!(evidence(&messages).rdma.unwrap().network, name);
            }
        }
    }

    #[test]
    fn tcp_that_was_asked_for_says_so() {
        let asked = evidence(&["NCCL_IB_DISABLE set by environment to 1.", SOCKET, TWO_NODES]);
        assert_eq!(asked.tcp.unwrap().settings, ["NCCL_IB_DISABLE=1"]);
        let unasked = evidence(&["NCCL_IB_DISABLE set by environment to 0.", SOCKET, TWO_NODES]);
        assert!(unasked.tcp.unwrap().settings.is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_listed_nic_is_found(
            devices in prop::collection::vec("[a-z]{2,5}_?[0-9]{1,2}", 1..9),
            form in prop::sample::select(&[" [0]@:1/IB", " [1]@_dma:1:0:2/RoCE", " [2]={[3]@:1/IB/SHARP,}"][..]),
        ) {
            let list: String = devices.iter().map(|device| form.replace('@', device)).collect();
            prop_assert_eq!(listed_nics(format!("{list} [RO]; OOB ib0:10.0.0.1<0>/IB").as_bytes()), devices);
        }
    }
}
