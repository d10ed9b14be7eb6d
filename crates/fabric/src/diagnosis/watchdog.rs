//! PyTorch's watchdog. The ranks that report a timeout are the ones that were left waiting.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::quote::Quote;
use crate::{leading_number, pattern};

const MAX_RANK: u32 = 1 << 20;
const MAX_COLLECTIVES: usize = 1024;

/// A rank is numbered within its group, and only the first group is the whole job.
static TIMEOUT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?:\[rank(\d+)\].*?)?Rank (\d+)\] Watchdog caught collective operation timeout: WorkNCCL\((?:SeqNum=(\d+), )?OpType=(\w+)(?:, NumelIn=(\d+))?",
    )
});

#[derive(Default)]
pub struct Watchdog {
    waiting: BTreeSet<u32>,
    pub first: Option<Quote>,
    /// The kind and size of each collective, as the first rank to report it had it.
    collectives: HashMap<u64, (u32, Vec<u8>, Quote)>,
    pub disagreement: Option<[Quote; 2]>,
    /// Set once a rank's number in its group differs from its number in the job.
    has_subgroups: bool,
}

impl Watchdog {
    pub fn observe(&mut self, line: &[u8], quote: impl Fn() -> Quote) -> Option<()> {
        let found = TIMEOUT.captures(line)?;
        let group = |index| found.get(index).map(|group| group.as_bytes());
        let in_group: u32 = leading_number(group(2)?)?;
        let rank = group(1).map_or(Some(in_group), leading_number).filter(|rank| *rank < MAX_RANK)?;
        self.has_subgroups |= rank != in_group;
        self.disagreement.take_if(|_| self.has_subgroups);
        self.waiting.insert(rank);
        self.first.get_or_insert_with(&quote);
        let (number, kind) = (leading_number(group(3)?)?, group(4)?);
        // These take a different size on each rank, or only two ranks.
        let may_differ = kind.starts_with(b"ALLTOALL") || matches!(kind, b"SEND" | b"RECV" | b"COALESCED");
        if may_differ || self.has_subgroups {
            return None;
        }
        let shape = [kind, group(5).unwrap_or_default()].concat();
        match self.collectives.get(&number) {
            Some((other, theirs, line)) if *other != rank && *theirs != shape => {
                self.disagreement.get_or_insert_with(|| [line.clone(), quote()]);
            }
            None if self.collectives.len() < MAX_COLLECTIVES => {
                self.collectives.insert(number, (rank, shape, quote()));
            }
            _ => {}
        }
        Some(())
    }

    /// The one rank that did not time out. With no known size, the others must fill whole nodes with it.
    pub fn silent_rank(&self, world: Option<u32>) -> Option<u32> {
        let (count, last) = (self.waiting.len() as u32, *self.waiting.last()?);
        let fills_nodes = (count + 1).is_multiple_of(8) || (count, last) == (3, 3);
        let world = world.filter(|world| *world > last).or(fills_nodes.then_some(count + 1))?;
        (0..world).find(|rank| !self.waiting.contains(rank)).filter(|_| count + 1 == world && last < world)
    }
}
