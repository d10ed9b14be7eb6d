//! A fleet's last check.

use fabrun_fabric::{bandwidth, size};
use fabrun_protocol::bench::BenchResult;
use fabrun_protocol::check::{CheckReport, NodeStatus};
use maud::{Markup, html};

use super::charts::{Axis, Chart, REFERENCE, Series};
use super::layout::{empty_state, facts};
use super::words::{ago, badge, message, sentence, text};
use super::{heat_map, run};

const MOST_FAULTED: usize = 20;

pub fn section(fleet: &str, report: Option<&CheckReport>) -> Markup {
    let Some(report) = report else {
        let advice = html! {
            p { "A check measures the bandwidth between the nodes, and names the slow and the broken ones." }
            p { code { "fabrun check " (fleet) } }
        };
        return html! { section.card { (empty_state("Not checked yet", advice)) } };
    };
    let faulted =
        report.nodes.iter().filter(|node| matches!(node.status, NodeStatus::Slow | NodeStatus::Failed));
    html! {
        section.card {
            h2 { "Last check" }
            (facts([
                ("Result", Some(badge(if report.passed { "passed" } else { "failed" }))),
                ("Fabric", Some(badge(report.fabric))),
                ("Method", report.method.map(text)),
                ("Pair tests", Some(text(report.pairs.len()))),
                ("Finished", Some(ago(report.finished_at))),
            ]))
            @if let Some(evidence) = report.evidence.first() { p.muted { (sentence(evidence)) } }
            @for node in faulted.clone().take(MOST_FAULTED) {
                p { (badge(node.status)) " " strong { (node.hostname) } " " (message(&node.evidence.join("; "))) }
            }
            @if let more @ 1.. = faulted.count().saturating_sub(MOST_FAULTED) { p.muted { "And " (more) " more." } }
            @for problem in &report.problems { p.notice.bad { (sentence(problem)) } }
        }
        @if let Some(found) = &report.diagnosis { section.card { (run::diagnosis(found)) } }
        div.pair {
            section.card {
                h2 { "Pairwise bandwidth" span.muted { " in GB/s" } }
                @if report.pairs.is_empty() {
                    (empty_state("No pair was tested", html! { p { "That takes two nodes that are idle and in reach." } }))
                } @else { (heat_map::of(report)) }
            }
            section.card {
                h2 { "Bandwidth by message size" span.muted { " in GB/s" } }
                @for result in &report.results { (curve(result)) }
                @if report.results.is_empty() {
                    (empty_state("Nothing was measured", html! { p { "No pair of nodes finished its test." } }))
                }
            }
        }
    }
}

fn curve(result: &BenchResult) -> Markup {
    let nodes = result.nodes.unwrap_or(result.hosts.len() as u32);
    let measured = result.rows.iter().filter(|row| row.bytes > 0).map(|row| (row.bytes as f64, row.busbw));
    let mut series =
        vec![Series { name: "Measured".into(), class: "first", lines: vec![measured.collect()] }];
    if let Some((machine, own)) = result.machine.as_ref().zip(result.published.as_ref()) {
        let lines = vec![vec![(own.bytes as f64, own.published_busbw)]];
        series.push(Series { name: format!("Published for {machine}"), class: REFERENCE, lines });
    }
    let chart = Chart { x: Axis::Bytes, unit: " GB/s", top: None, series };
    let title = format!("{} on {nodes} nodes", result.collective);
    html! {
        h3 { (title) }
        // A stream has no message size.
        @if chart.is_empty() || result.collective == "tcp" { p { "Its peak is " (bandwidth(result.peak_busbw)) "." } } @else { (chart.draw(&title, bandwidth)) }
        p.muted {
            @match &result.published {
                Some(own) => {
                    strong { (format!("{:.0}%", own.share * 100.0)) } " of the published figure at " (size(own.bytes)) " (" (own.source) ")."
                },
                None => "No published figure fits these machines, this method and this many nodes.",
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fabrun_protocol::bench::BenchRow;

    use super::*;

    #[test]
    fn the_curve_shows_only_the_figure_that_was_compared_with() {
        let machine = fabrun_fabric::machines::named("p5.48xlarge").unwrap();
        let figures = Vec::from_iter(machine.figures_for("all_reduce", 2));
        let mut result = BenchResult {
            collective: "all_reduce".into(),
            ranks: Some(16),
            nodes: Some(2),
            machine: Some(machine.name.clone()),
            rows: vec![BenchRow { bytes: figures[0].bytes(), busbw: 100.0, ..BenchRow::default() }],
            ..BenchResult::default()
        };
        assert!(!curve(&result).into_string().contains("Published"));
        result.published = machine.share(&result);
        let page = curve(&result).into_string();
        assert!(page.contains(&bandwidth(figures[0].busbw)) && !page.contains(&bandwidth(figures[1].busbw)));
        result.collective = "tcp".into();
        assert!(!curve(&result).into_string().contains("<svg"));
    }
}
