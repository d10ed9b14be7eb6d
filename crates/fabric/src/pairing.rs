//! Finds bad nodes by testing disjoint pairs at once, and then the suspects against good nodes. A
//! fleet of any size takes at most five rounds.

use std::collections::{BTreeMap, HashSet};

const RETEST_ROUNDS: u32 = 2;
/// One bad result may be a fluke, or the fault of the path between the two.
const FAILURES_TO_BLAME: usize = 2;

pub type Pair = [usize; 2];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PairResult {
    /// From 1.
    pub round: u32,
    pub pair: Pair,
    /// `None` if the test failed.
    pub bandwidth: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeResult {
    Good,
    /// Every pair with this node was bad, including pairs with good nodes.
    SingledOut,
    /// Every pair with this node was bad, but that may be its partners' fault.
    Suspect,
    Untested,
}

pub struct PairTests {
    nodes: usize,
    /// The bandwidth that a pair must reach, whatever the others do.
    floor: f64,
    /// The share of the better pairs' bandwidth that a pair must reach.
    share: f64,
    pub rounds: u32,
    pub results: Vec<PairResult>,
}

impl PairTests {
    pub fn new(nodes: usize, floor: f64, share: f64) -> Self {
        Self { nodes, floor, share, rounds: 0, results: Vec::new() }
    }

    /// Enough for every node to meet two others.
    fn opening_rounds(&self) -> u32 {
        match self.nodes {
            0 | 1 => 0,
            2 => 1,
            nodes => 2 + nodes as u32 % 2,
        }
    }

    /// The pairs to test at once now; none at the end.
    pub fn next_round(&mut self) -> Vec<Pair> {
        let pairs = match self.rounds.checked_sub(self.opening_rounds()) {
            None => round_robin(self.nodes, self.rounds as usize),
            Some(..RETEST_ROUNDS) => self.retests(),
            Some(_) => Vec::new(),
        };
        self.rounds += u32::from(!pairs.is_empty());
        pairs
    }

    pub fn record(&mut self, pair: Pair, bandwidth: Option<f64>) {
        self.results.push(PairResult { round: self.rounds, pair, bandwidth });
    }

    /// The upper quartile of the opening rounds, since each bad node spoils a good one's result too.
    pub fn usual(&self) -> Option<f64> {
        let opening = self.results.iter().filter(|result| result.round <= self.opening_rounds());
        let mut measured: Vec<_> = opening.filter_map(|result| result.bandwidth).collect();
        measured.sort_by(f64::total_cmp);
        measured.get(measured.len() * 3 / 4).copied()
    }

    /// The lowest bandwidth that passes.
    pub fn bar(&self) -> f64 {
        self.floor.max(self.usual().unwrap_or(0.0) * self.share)
    }

    pub fn results(&self) -> Vec<NodeResult> {
        let (bar, mut results) = (self.bar(), vec![NodeResult::Untested; self.nodes]);
        for result in self.results.iter().filter(|result| result.bandwidth >= Some(bar)) {
            result.pair.into_iter().for_each(|node| results[node] = NodeResult::Good);
        }
        let mut failures = vec![0; self.nodes];
        let pairs = self.results.iter().map(|result| result.pair);
        for [node, partner] in pairs.flat_map(|[one, other]| [[one, other], [other, one]]) {
            if results[node] != NodeResult::Good {
                failures[node] += usize::from(results[partner] == NodeResult::Good);
                let is_to_blame = failures[node] >= FAILURES_TO_BLAME;
                results[node] = if is_to_blame { NodeResult::SingledOut } else { NodeResult::Suspect };
            }
        }
        results
    }

    fn retests(&self) -> Vec<Pair> {
        let results = self.results();
        let with = |wanted| (0..self.nodes).filter(|node| results[*node] == wanted).collect::<Vec<_>>();
        let mut good = with(NodeResult::Good);
        if good.is_empty() {
            // Two nodes have had only one try.
            return Vec::from_iter((self.nodes == 2 && self.rounds == 1).then_some([0, 1]));
        }
        let tested_pairs: HashSet<_> = self.results.iter().map(|result| ordered(result.pair)).collect();
        // Nodes that were singled out are retested too, since these rounds have less other traffic.
        let suspects = with(NodeResult::Suspect).into_iter().chain(with(NodeResult::SingledOut));
        let partnered = |suspect: usize| {
            let new_partner = good.iter().position(|node| !tested_pairs.contains(&ordered([suspect, *node])));
            (!good.is_empty()).then(|| ordered([suspect, good.swap_remove(new_partner.unwrap_or(0))]))
        };
        suspects.map_while(partnered).collect()
    }
}

/// The nodes that fail with most of their peers while those reach each other. Each link is a pair, and
/// whether it worked.
pub fn cut_off(mut links: Vec<(Pair, bool)>) -> Vec<usize> {
    let mut nodes = Vec::new();
    loop {
        // Its broken links, and all its links.
        let mut counts = BTreeMap::<usize, (usize, usize)>::new();
        for (node, works) in links.iter().flat_map(|(pair, works)| pair.map(|node| (node, works))) {
            let (broken, all) = counts.entry(node).or_default();
            (*broken, *all) = (*broken + usize::from(!works), *all + 1);
        }
        let failing =
            counts.into_iter().filter(|(_, (broken, all))| *broken >= FAILURES_TO_BLAME && broken * 2 > *all);
        let Some((node, _)) = failing.max_by_key(|(_, (broken, _))| *broken) else { return nodes };
        links.retain(|(pair, _)| !pair.contains(&node));
        if !links.iter().any(|(_, works)| *works) {
            return nodes;
        }
        nodes.push(node);
    }
}

fn ordered([first, second]: Pair) -> Pair {
    [first.min(second), first.max(second)]
}

/// No two rounds share a pair, and with an odd number a different node rests in each.
fn round_robin(nodes: usize, round: usize) -> Vec<Pair> {
    let circle = nodes + nodes % 2 - 1;
    let across = (1..=circle / 2).map(|step| [(round + step) % circle, (round + circle - step) % circle]);
    across.chain([[round % circle, circle]]).filter(|pair| pair[1] < nodes).map(ordered).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn play(nodes: usize, floor: f64, mut measure: impl FnMut(Pair) -> Option<f64>) -> PairTests {
        let mut tests = PairTests::new(nodes, floor, 0.5);
        while let pairs @ [_, ..] = &tests.next_round()[..] {
            assert_eq!(pairs.iter().flatten().collect::<HashSet<_>>().len(), pairs.len() * 2, "{pairs:?}");
            pairs.iter().for_each(|pair| tests.record(*pair, measure(*pair)));
        }
        tests
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn up_to_a_quarter_of_bad_nodes_are_all_found_and_no_other(
            nodes in 3..200usize,
            picks in prop::collection::vec((any::<prop::sample::Index>(), prop::option::of(0.1..30.0)), 0..50),
            noise in prop::collection::vec(70.0..130.0, 50),
        ) {
            let bad: std::collections::HashMap<_, _> = picks.iter().take((nodes / 4).max(1)).map(|(pick, speed)| (pick.index(nodes), *speed)).collect();
            let mut noise = noise.into_iter().cycle();
            let tests = play(nodes, 0.0, |pair| pair.iter().find_map(|node| bad.get(node)).copied().unwrap_or(noise.next()));
            prop_assert!(tests.rounds <= 5);
            for (node, result) in tests.results().into_iter().enumerate() {
                prop_assert_eq!(result, if bad.contains_key(&node) { NodeResult::SingledOut } else { NodeResult::Good });
            }
        }
    }

    #[test]
    fn with_no_good_node_nobody_is_singled_out() {
        assert_eq!(play(2, 100.0, |_| Some(10.0)).results(), [NodeResult::Suspect; 2]);
        assert_eq!(play(5, 0.0, |_| None).results(), [NodeResult::Suspect; 5]);
        assert_eq!(play(1, 0.0, |_| None).results(), [NodeResult::Untested]);
    }

    #[test]
    fn a_node_is_cut_off_only_if_the_others_are_not() {
        let mesh = |works: fn(Pair) -> bool| {
            cut_off(
                (0..5)
                    .flat_map(|second| (0..second).map(move |first| [first, second]))
                    .map(|pair| (pair, works(pair)))
                    .collect(),
            )
        };
        assert_eq!(mesh(|pair| !pair.contains(&1) && !pair.contains(&3)), [3, 1]);
        assert_eq!([mesh(|pair| pair != [0, 1]), mesh(|_| false)], [[0; 0]; 2]);
    }

    #[test]
    fn two_unlucky_rounds_convict_nobody() {
        let mut flukes = 2;
        let tests = play(8, 0.0, |pair| {
            flukes -= i32::from(pair[0] == 0);
            Some(if pair[0] == 0 && flukes >= 0 { 1.0 } else { 100.0 })
        });
        assert_eq!((tests.results(), tests.rounds), (vec![NodeResult::Good; 8], 3));
    }
}
