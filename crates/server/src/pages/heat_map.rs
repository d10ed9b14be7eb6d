//! The bandwidth between each two nodes, as a check measured it.

use std::collections::{BTreeMap, HashMap};

use fabrun_fabric::bandwidth;
use fabrun_protocol::check::{CheckReport, PairResult};
use maud::{Markup, html};

use super::layout::table;
use super::words::figure;

/// A cell has the class of the first share of the best pair that it reaches.
const BANDS: [(f64, &str, &str); 4] = [
    (0.9, "heat-0", "90% of the best or more"),
    (0.8, "heat-1", "80%"),
    (0.5, "heat-2", "50%"),
    (0.0, "heat-3", "Less"),
];
const FAILED: &str = "heat-failed";
const SIDE: f64 = 440.0;
const LARGEST_CELL: f64 = 64.0;
const LABEL_LETTERS: usize = 16;
const SLOWEST_LISTED: usize = 10;

fn short(name: &str) -> String {
    let excess = |name: &str| name.chars().count().saturating_sub(LABEL_LETTERS);
    let is_long_domain = excess(name) > 0 && name.parse::<std::net::IpAddr>().is_err();
    // Hosts of one fleet differ at the end of their first label.
    let name = if is_long_domain { name.split('.').next().unwrap_or(name) } else { name };
    match excess(name) {
        0 => name.to_owned(),
        excess => "…".chars().chain(name.chars().skip(excess + 1)).collect(),
    }
}

fn outcome(pair: &PairResult) -> String {
    pair.busbw.map_or_else(|| pair.error.clone().unwrap_or("failed".into()), bandwidth)
}

pub fn of(report: &CheckReport) -> Markup {
    let places: HashMap<_, _> =
        report.nodes.iter().enumerate().map(|(index, node)| (node.instance, index)).collect();
    let mut cells = BTreeMap::new();
    // A pair that was tested again shows its last result.
    for pair in &report.pairs {
        if let [Some(one), Some(other)] = pair.instances.map(|instance| places.get(&instance)) {
            cells.insert((*one.min(other), *one.max(other)), pair);
        }
    }
    let best = cells.values().filter_map(|pair| pair.busbw).fold(f64::MIN_POSITIVE, f64::max);
    let class = |pair: &PairResult| {
        BANDS.iter().find(|(least, ..)| pair.busbw >= Some(best * least)).map_or(FAILED, |band| band.1)
    };
    let cell = (SIDE / report.nodes.len() as f64).min(LARGEST_CELL);
    let (has_labels, has_figures, gap) = (cell >= 12.0, cell >= 34.0, if cell >= 12.0 { 2.0 } else { 0.0 });
    let longest = report.nodes.iter().map(|node| short(&node.hostname).chars().count()).max().unwrap_or(0);
    let margin = if has_labels { longest as f64 * 6.6 + 12.0 } else { 0.0 };
    let (at, side) = (|index: usize| margin + index as f64 * cell, margin + cell * report.nodes.len() as f64);
    let mut slowest: Vec<_> = cells.values().collect();
    slowest.sort_by(|one, other| one.busbw.unwrap_or(-1.0).total_cmp(&other.busbw.unwrap_or(-1.0)));
    html! {
        svg #heat-map .heat width=(side) viewBox={ "0 0 " (side) " " (side) } role="img" aria-label="Bandwidth between pairs of nodes" {
            rect.untested x=(margin) y=(margin) width=(side - margin) height=(side - margin) rx="4" {}
            @for (index, node) in report.nodes.iter().enumerate().filter(|_| has_labels) {
                @let middle = at(index) + cell / 2.0 + 4.0;
                text x=(margin - 8.0) y=(middle) text-anchor="end" { (short(&node.hostname)) }
                text transform={ "translate(" (middle) " " (margin - 8.0) ") rotate(-90)" } { (short(&node.hostname)) }
            }
            @for ((one, other), pair) in &cells {
                @for (column, row) in [(one, other), (other, one)] {
                    g.cell.(class(pair)) {
                        title { (pair.hosts[0]) " and " (pair.hosts[1]) ": " (outcome(pair)) }
                        @let size = (cell - gap).max(2.0);
                        rect x=(at(*column) + gap / 2.0) y=(at(*row) + gap / 2.0) width=(size) height=(size) rx=(gap * 1.5) {}
                        @if has_figures {
                            text x=(at(*column) + cell / 2.0) y=(at(*row) + cell / 2.0 + 4.0) text-anchor="middle" {
                                (pair.busbw.map_or("✕".into(), figure))
                            }
                        }
                    }
                }
            }
        }
        ul.legend {
            @for (_, class, name) in BANDS { li { span.key.(class) {} (name) } }
            li { span.key.(FAILED) {} "Failed" }
            li { span.key.untested {} "Not tested" }
        }
        details #slowest .evidence {
            summary #slowest-toggle { "The slowest pairs, as a table" }
            (table(&["Pair", "Bandwidth"], html! {
                @for pair in slowest.iter().take(SLOWEST_LISTED) {
                    tr { th scope="row" { (pair.hosts.join(" and ")) } td.wide { (outcome(pair)) } }
                }
            }))
        }
    }
}

#[cfg(test)]
mod tests {
    use fabrun_protocol::check::CheckedNode;

    use super::*;

    #[test]
    fn hosts_with_one_name_have_cells_of_their_own() {
        let node = |instance| CheckedNode { instance, hostname: "gateway".into(), ..CheckedNode::default() };
        let pair = |instances, busbw| PairResult {
            round: 1,
            hosts: ["gateway"; 2].map(String::from),
            instances,
            busbw,
            error: None,
        };
        let report = CheckReport {
            nodes: [0, 1, 2, 5].map(node).into(),
            pairs: vec![pair([0, 1], None), pair([2, 5], Some(400.0))],
            ..CheckReport::default()
        };
        let map = of(&report).into_string();
        assert_eq!([FAILED, "heat-0"].map(|class| map.matches(&format!("cell {class}")).count()), [2, 2]);
    }
}
