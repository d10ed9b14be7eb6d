//! A fleet's last check.

use fabrun_fabric::{bandwidth, machines, size};
use fabrun_protocol::bench::BenchResult;
use fabrun_protocol::check::{CheckReport, NodeStatus};
use maud::{Markup, html};

use super::charts::{Axis, Chart, REFERENCE, Series};
use super::layout::{empty_state, facts};
use super::words::{ago, badge, message, sentence, text};
use super::{heat_map, run};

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
            @for node in faulted.take(20) {
                p { (badge(node.status)) " " strong { (node.hostname) } " " (message(&node.evidence.join("; "))) }
            }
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
    if let Some(machine) = result.machine.as_deref().and_then(machines::named) {
        let figures = machine
            .figures_for(&result.collective, nodes)
            .map(|figure| (figure.bytes() as f64, figure.busbw));
        series.push(Series {
            name: format!("Published for {}", machine.name),
            class: REFERENCE,
            lines: vec![figures.collect()],
        });
    }
    let (chart, title) = (
        Chart { x: Axis::Bytes, unit: " GB/s", top: None, series },
        format!("{} on {nodes} nodes", result.collective),
    );
    html! {
        h3 { (title) }
        @if chart.is_empty() { p { "Its peak is " (bandwidth(result.peak_busbw)) "." } } @else { (chart.draw(&title, bandwidth)) }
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
