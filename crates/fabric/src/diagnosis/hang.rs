//! Names the rank that differs, from what each node's processes are doing.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fabrun_protocol::watchdog::{InspectedNode, InspectedProcess};
use regex::Regex;

use crate::some_of;

/// They only wait for the program that does a rank's work.
const WRAPPERS: [&str; 8] = ["sh", "bash", "dash", "zsh", "env", "uv", "timeout", "numactl"];
/// The innermost frames of a rank that is waiting for the others.
const WAITING: [&str; 7] = [
    "distributed_c10d.py",
    "c10d_logger.py",
    "_engine_run_backward",
    "parallel/distributed.py",
    "synchronize (",
    "barrier (",
    "rendezvous.py",
];
const COMPARED_FRAMES: usize = 4;
const SHOWN_GROUPS: usize = 6;

#[derive(Debug, PartialEq)]
pub struct Outlier {
    /// Its position among the nodes.
    pub node: usize,
    pub rank: u32,
    pub why: String,
}

struct Rank<'a> {
    node: usize,
    number: u32,
    main: &'a InspectedProcess,
    all: Vec<&'a InspectedProcess>,
}

impl Rank<'_> {
    fn halted(&self) -> Option<&InspectedProcess> {
        self.all.iter().copied().find(|process| matches!(process.state, 'T' | 't' | 'D'))
    }

    fn frames(&self) -> &[String] {
        &self.main.stack[..self.main.stack.len().min(COMPARED_FRAMES)]
    }

    fn waits_for_others(&self) -> bool {
        self.frames().iter().any(|frame| WAITING.iter().any(|sign| frame.contains(sign)))
    }

    fn describe(&self) -> String {
        let process = self.halted().unwrap_or(self.main);
        let state = match process.state {
            'R' => "running",
            'T' | 't' => "stopped by a signal",
            'D' => "blocked in the kernel",
            'Z' => "dead",
            _ => "asleep",
        };
        let place = (!self.frames().is_empty()).then(|| format!(" in {}", self.frames().join(" < ")));
        format!("{} is {state}{}", process.name, place.unwrap_or_default())
    }
}

/// If the launcher numbers no processes, the job counts as one rank on each node.
fn ranks(nodes: &[InspectedNode]) -> Vec<Rank<'_>> {
    let processes = || {
        nodes.iter().enumerate().flat_map(|(node, inspected)| {
            inspected.inspection.processes.iter().map(move |process| (node, process))
        })
    };
    let is_numbered = processes().any(|(_, process)| process.rank.is_some());
    let (mut by_rank, mut latest) = (BTreeMap::<_, Vec<_>>::new(), None);
    for (node, process) in processes() {
        // A blocked process cannot be asked for its rank.
        let blocked =
            latest.filter(|(last_node, _)| *last_node == node && process.state == 'D').map(|(_, rank)| rank);
        if let Some(number) = process.rank.or(blocked).or((!is_numbered).then_some(node as u32)) {
            latest = Some((node, number));
            by_rank.entry((number, node)).or_default().push(process);
        }
    }
    let rank = |((number, node), all): (_, Vec<_>)| {
        let works = |process: &&InspectedProcess| !WRAPPERS.contains(&process.name.as_str());
        Rank { node, number, main: all.iter().copied().find(works).unwrap_or(all[0]), all }
    };
    by_rank.into_iter().map(rank).collect()
}

/// The first rank for which `stands_out` holds, unless it holds for more than half.
fn few<'a, 'b>(ranks: &'a [Rank<'b>], stands_out: impl Fn(&Rank<'_>) -> bool) -> Option<&'a Rank<'b>> {
    let found: Vec<_> = ranks.iter().filter(|rank| stands_out(rank)).collect();
    found.first().copied().filter(|_| found.len() * 2 <= ranks.len())
}

/// The first of the smallest group, if another group has more than half of the ranks.
fn minority<'a, 'b, K: Ord>(ranks: &'a [Rank<'b>], key: impl Fn(&'a Rank<'b>) -> K) -> Option<&'a Rank<'b>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    ranks.iter().for_each(|rank| groups.entry(key(rank)).or_default().push(rank));
    let has_majority = groups.len() > 1 && groups.values().any(|group| group.len() * 2 > ranks.len());
    groups.values().min_by_key(|group| group.len()).filter(|_| has_majority).map(|group| group[0])
}

/// Whether two RAS reports name one process as behind, at the same operation. Between the ranks of a job
/// that is at work, the counts differ all the time.
pub fn is_ras_steady(earlier: &str, later: &str) -> bool {
    lagging_process(later).is_some() && lagging_process(earlier) == lagging_process(later)
}

/// The process that a RAS report names as behind or missing: its count of operations, the line that names
/// it, its id and its address.
fn lagging_process(report: &str) -> Option<(Option<u64>, &str, i32, &str)> {
    static PROCESS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("[Pp]rocess ([0-9]+) on node ([^ ]+)").unwrap());
    static COUNT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("launched up to operation ([0-9]+)|not launched any").unwrap());
    // Each communicator has a paragraph, in which a count holds for the lines that list its ranks.
    report.split("\n\n").find_map(|paragraph| {
        let (mut named, mut most, mut operations) = (Vec::new(), None, None);
        for line in paragraph.lines().map(str::trim) {
            if let Some(found) = COUNT.captures(line) {
                operations =
                    Some(found.get(1).and_then(|count| count.as_str().parse::<u64>().ok()).unwrap_or(0));
                most = most.max(operations);
            }
            if let Some((_, [pid, address])) = PROCESS.captures(line).map(|found| found.extract()) {
                named.push((operations, line, pid.parse().ok()?, address));
            }
        }
        let behind = named.into_iter().filter(|(operations, ..)| operations.is_none() || *operations < most);
        behind.min_by_key(|(operations, ..)| *operations)
    })
}

/// `addresses` are the nodes' own, in the same order.
pub fn outlier(nodes: &[InspectedNode], addresses: &[String]) -> Option<Outlier> {
    let ranks = ranks(nodes);
    let named = |rank: &Rank<'_>, why| Outlier { node: rank.node, rank: rank.number, why };
    let by_ras = || {
        let mut steady = nodes.iter().map(|node| &node.inspection).filter(|found| found.is_ras_steady);
        let (_, line, pid, address) = steady.find_map(|found| lagging_process(found.ras.as_deref()?))?;
        let with_pid: Vec<_> =
            ranks.iter().filter(|rank| rank.all.iter().any(|process| process.pid == pid)).collect();
        // Containers reuse process ids. RAS may name a node by an address that is not the gang's.
        let is_there = |rank: &&&Rank<'_>| match addresses.iter().position(|known| known == address) {
            Some(node) => node == rank.node,
            None => with_pid.len() == 1 && nodes.iter().all(|node| node.error.is_none()),
        };
        with_pid.iter().find(is_there).map(|rank| named(rank, format!("NCCL's RAS says: {line}")))
    };
    let has_stacks = ranks.iter().all(|rank| !rank.main.stack.is_empty());
    let by_stack = || {
        few(&ranks, |rank| !rank.waits_for_others())
            .or_else(|| minority(&ranks, Rank::frames))
            .filter(|_| has_stacks)
    };
    let described = |rank: &Rank<'_>| named(rank, rank.describe());
    few(&ranks, |rank| rank.halted().is_some())
        .map(described)
        .or_else(by_ras)
        .or_else(|| by_stack().or_else(|| minority(&ranks, |rank| rank.main.state)).map(described))
}

/// The ranks in groups that are doing the same, the smallest first, and what could not be collected.
pub fn summary(nodes: &[InspectedNode]) -> Vec<String> {
    let (mut groups, mut gaps) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for rank in ranks(nodes) {
        groups.entry(rank.describe()).or_default().push(rank.number.to_string());
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, numbers)| numbers.len());
    for node in nodes {
        for note in node.error.iter().chain(&node.inspection.notes) {
            gaps.entry(note).or_default().push(&node.node);
        }
    }
    let of_group = |(doing, numbers): (_, Vec<_>)| {
        format!("rank{} {}: {doing}", if numbers.len() > 1 { "s" } else { "" }, some_of(numbers))
    };
    let of_gap = |(note, names)| format!("{}: {note}", some_of(names));
    let groups = groups.into_iter().take(SHOWN_GROUPS).map(of_group);
    groups.chain(gaps.into_iter().take(SHOWN_GROUPS).map(of_gap)).collect()
}
