//! What NCCL says of its own transport, process by process.

use std::collections::BTreeSet;

use fabrun_protocol::evidence::{NodeEvidence, Transport};
use foldhash::HashMap;
use memchr::memmem;

use super::line::Line;
use crate::leading_number;
use crate::lines::printable;

/// These bound the memory that a log of any size takes.
const MAX_PROCESSES: usize = 20_000;
const MAX_LINKS: usize = 4;
const MAX_DEVICES: usize = 64;
const MAX_NAME_BYTES: usize = 40;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    Rdma,
    Tcp,
    /// Libfabric, whose provider was not logged.
    Libfabric,
    /// Such as GCP's TCPX, which is neither RDMA nor a fallback.
    Other,
}

/// A network that a process has named. `Q` is how the caller keeps a line.
pub struct Link<Q> {
    pub network: String,
    pub named_in: Q,
    /// The line that shows it in use between nodes.
    pub used_in: Option<Q>,
    /// A communicator over several nodes has it, but may keep to NVLink between them.
    is_on_standby: bool,
}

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
    /// With shared memory off, ranks of one node use the network too.
    has_shm_off: bool,
    devices: BTreeSet<u64>,
}

impl<Q> Process<Q> {
    pub fn carrier(&self, link: &Link<Q>) -> Carrier {
        let network = link.network.to_lowercase();
        let provider = self.provider.as_ref().and_then(|(name, _)| name.split(';').next());
        match (network.as_str(), provider) {
            ("socket", _) => Carrier::Tcp,
            _ if !is_libfabric(&network) => {
                match network.starts_with("ib") || matches!(&*network, "gib" | "spcx") {
                    true => Carrier::Rdma,
                    false => Carrier::Other,
                }
            }
            (_, Some("tcp" | "sockets" | "udp" | "net")) => Carrier::Tcp,
            (_, Some("efa" | "verbs" | "cxi")) => Carrier::Rdma,
            (_, Some(_)) => Carrier::Other,
            (_, None) => Carrier::Libfabric,
        }
    }

    /// The network's name, and the lines that tell of it.
    pub fn describe<'a>(&'a self, link: &'a Link<Q>) -> (String, Vec<&'a Q>) {
        let provider = self.provider.as_ref().filter(|_| is_libfabric(&link.network.to_lowercase()));
        let name = provider.map_or(link.network.clone(), |(name, _)| format!("{} ({name})", link.network));
        (
            name,
            provider.map(|(_, line)| line).into_iter().chain([&link.named_in]).chain(&link.used_in).collect(),
        )
    }

    /// The one that it named last is the last in the list.
    fn link(&mut self, network: &[u8], quote: &impl Fn() -> Q) -> Option<&mut Link<Q>> {
        let network = network.trim_ascii();
        match self.links.iter().position(|link| link.network.as_bytes() == network) {
            Some(index) => self.links[index..].rotate_left(1),
            None if self.links.len() < MAX_LINKS && (1..MAX_NAME_BYTES).contains(&network.len()) => {
                self.links.push(Link {
                    network: printable(network),
                    named_in: quote(),
                    used_in: None,
                    is_on_standby: false,
                })
            }
            None => return None,
        }
        self.links.last_mut()
    }
}

fn is_libfabric(lowercase_name: &str) -> bool {
    lowercase_name.contains("libfabric") || lowercase_name == "ofi"
}

pub struct Account<Q> {
    indexes: HashMap<Box<[u8]>, usize>,
    /// In the order in which they first spoke.
    pub processes: Vec<Process<Q>>,
    pub gpudirect: Option<bool>,
    nics: Option<u32>,
    nvls_channels: Option<u32>,
}

impl<Q> Default for Account<Q> {
    fn default() -> Self {
        Self {
            indexes: HashMap::default(),
            processes: Vec::new(),
            gpudirect: None,
            nics: None,
            nvls_channels: None,
        }
    }
}

fn after<'a>(text: &'a [u8], word: &str) -> Option<&'a [u8]> {
    Some(&text[crate::position(text, word.as_bytes())? + word.len()..])
}

fn number_after(text: &[u8], word: &str) -> Option<u32> {
    leading_number(after(text, word)?)
}

impl<Q> Account<Q> {
    pub fn process_of(&self, line: &Line<'_>) -> Option<&Process<Q>> {
        self.indexes.get(line.process).map(|index| &self.processes[*index])
    }

    fn index_of(&mut self, line: &Line<'_>) -> Option<usize> {
        if let Some(index) = self.indexes.get(line.process) {
            return Some(*index);
        }
        (self.processes.len() < MAX_PROCESSES).then(|| {
            self.indexes.insert(line.process.into(), self.processes.len());
            self.processes.push(Process {
                host: printable(line.host()),
                rank: None,
                links: Vec::new(),
                provider: None,
                plugin: None,
                nodes: None,
                local_ranks: 0,
                has_shm_off: false,
                devices: BTreeSet::new(),
            });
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
        let leaves_node = is_unnamed || (process.nodes.is_none() && !process.has_shm_off);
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
        } else if text.starts_with(b"NET/") && after(text, "IB : Using [").is_some() {
            // Each port is `NAME:NUMBER/LINK`, also where NCCL lists two as one device.
            let ports = text.split(|byte| *byte == b';').next().unwrap_or_default();
            let count = memmem::find_iter(ports, b"/IB")
                .chain(memmem::find_iter(ports, b"/RoCE"))
                .filter(|at| ports[at - 1].is_ascii_digit())
                .count();
            self.nics = self.nics.max(Some(count as u32));
        } else if let Some(version) = after(text, "ing aws-ofi-nccl ") {
            let number = version
                .iter()
                .take(MAX_NAME_BYTES)
                .take_while(|byte| byte.is_ascii_digit() || **byte == b'.');
            process.plugin = Some((Some(number.map(|byte| char::from(*byte)).collect()), quote()));
        } else if text.starts_with(b"Plugin Path") || text.starts_with(b"NET/Plugin: Loaded net plugin") {
            process.plugin.take_if(|(version, _)| version.is_none());
            process.plugin.get_or_insert_with(|| (Some(String::new()), quote()));
        } else if text.starts_with(b"NET/Plugin")
            && after(text, "Could not find").or_else(|| after(text, "No plugin found")).is_some()
        {
            process.plugin.get_or_insert_with(|| (None, quote()));
        } else if text.starts_with(b"NCCL_SHM_DISABLE set by environment to 1") {
            process.has_shm_off = true;
        } else if let Some(end) = crate::position(text, b" nvls channels").filter(|_| process.local_ranks > 2)
        {
            let count = text[..end].rsplit(|byte| *byte == b' ').next().and_then(leading_number);
            self.nvls_channels = self.nvls_channels.max(count);
        } else if let Some(rank) = number_after(text, " rank ") {
            process.observe_communicator(text, rank, quote);
        }
    }

    /// What the processes show, taken as those of one node.
    pub fn evidence(&self, text_of: impl Fn(&Q) -> String) -> NodeEvidence {
        let own = || self.processes.iter();
        let used = |carriers: &[Carrier]| {
            let mut links = own().flat_map(|process| process.links.iter().map(move |link| (process, link)));
            let (process, link) = links.find(|(process, link)| {
                link.used_in.is_some() && carriers.contains(&process.carrier(link))
            })?;
            let (network, lines) = process.describe(link);
            let mut lines: Vec<_> = lines.into_iter().map(&text_of).collect();
            lines.dedup();
            Some(Transport { network, lines })
        };
        // By bus, since a process that sees only its own GPU calls it device 0.
        let buses: BTreeSet<_> = own().flat_map(|process| &process.devices).collect();
        NodeEvidence {
            rdma: used(&[Carrier::Rdma, Carrier::Libfabric]),
            tcp: used(&[Carrier::Tcp]),
            gpudirect: self.gpudirect,
            nics: self.nics,
            nvls_channels: self.nvls_channels,
            gpus_in_use: own().map(|process| process.local_ranks).max().unwrap_or(0).max(buses.len() as u32),
            ..NodeEvidence::default()
        }
    }
}

/// Pasted logs may go on after the name with no line end.
fn network_name(text: &[u8]) -> &[u8] {
    let vendor = if text.starts_with(b"AWS ") { 4 } else { 0 };
    let word = text[vendor..].iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_');
    &text[..vendor + word.count()]
}

impl<Q> Process<Q> {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn evidence(messages: &[&str]) -> NodeEvidence {
        let mut account = Account::default();
        for message in messages {
            let line = format!("node:1:2 [0] NCCL INFO {message}");
            account.observe(&Line::parse(line.as_bytes()).unwrap(), || (*message).to_owned());
        }
        account.evidence(String::clone)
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
        assert_eq!(seen.rdma.unwrap().network, "IB");
    }
}
