//! A check's report, for people.

use fabrun_fabric::{bandwidth, ports, size, some_of};
use fabrun_protocol::bench::BenchResult;
use fabrun_protocol::check::{CheckReport, CheckedNode, Method};
use fabrun_protocol::hardware::GpuDirect;
use fabrun_protocol::inventory::describe_gpus;

use crate::commands::diagnose;
use crate::terminal::{style, table};

pub fn render(report: &CheckReport, verbose: bool) -> String {
    let titles = ["INSTANCE", "NODE", "STATUS", "GPU", "FABRIC", "EVIDENCE"];
    let mut parts = vec![table::render(&titles, report.nodes.iter().map(node_row).collect())];
    if verbose {
        let titles =
            ["NODE", "DRIVER", "NVLINKS", "FABRIC MANAGER", "GPUDIRECT", "MEMLOCK", "XIDS", "PORT ERRORS"];
        parts.push(table::render(&titles, report.nodes.iter().filter_map(hardware_row).collect()));
        let pairs = report.pairs.iter().map(|pair| {
            let result = pair.busbw.map(bandwidth).or(pair.error.clone()).unwrap_or_default();
            vec![pair.round.to_string(), pair.hosts.join(" - "), result]
        });
        if !report.pairs.is_empty() {
            parts.push(table::render(&["ROUND", "PAIR", "RESULT"], pairs.collect()));
        }
    }
    parts.push(summary(report, verbose));
    parts.extend(report.diagnosis.as_ref().filter(|_| !report.passed).map(diagnose::render));

    let mut findings = std::collections::BTreeMap::<_, Vec<_>>::new();
    for node in &report.nodes {
        for finding in &node.findings {
            findings.entry((&finding.message, &finding.fix)).or_default().push(&node.hostname);
        }
    }
    let findings =
        findings.into_iter().map(|((message, fix), hosts)| format!("{}: {message}; {fix}", some_of(hosts)));
    let notes = findings
        .chain(report.notes.iter().cloned())
        .map(|note| format!("{} {note}", style::notable("note:")));
    let problems = report.problems.iter().map(|problem| format!("{} {problem}", style::bad("error:")));
    let cordoned: Vec<_> =
        report.nodes.iter().filter(|node| node.cordoned).map(|node| &node.hostname).collect();
    let kept_out = (!cordoned.is_empty()).then(|| {
        let (hosts, fleet) = (some_of(cordoned), &report.fleet);
        format!("Cordoned: {hosts}. To accept them as they are, run `fabrun fleet uncordon {fleet}`.")
    });
    let outcome = if report.passed { style::good("passed") } else { style::bad("failed") };
    let outcome = format!("{} {outcome}", style::strong(&report.fleet));
    parts.push(notes.chain(problems).chain(kept_out).chain([outcome]).collect::<Vec<_>>().join("\n"));
    parts.join("\n\n")
}

fn node_row(node: &CheckedNode) -> Vec<String> {
    let inventory = node.inventory.as_ref();
    vec![
        node.instance.to_string(),
        node.hostname.clone(),
        style::status(node.status),
        inventory.and_then(|inventory| describe_gpus(&inventory.gpus)).unwrap_or_default(),
        inventory.and_then(|inventory| ports::describe(&inventory.hardware.rdma_ports)).unwrap_or_default(),
        node.evidence.join("\n"),
    ]
}

fn hardware_row(node: &CheckedNode) -> Option<Vec<String>> {
    let hardware = &node.inventory.as_ref()?.hardware;
    let manager = hardware.fabric_manager.map(|runs| if runs { "running" } else { "not running" }.to_owned());
    let gpudirect = hardware.gpudirect.map(|kind| match kind {
        GpuDirect::Peermem => "nvidia_peermem",
        GpuDirect::DmaBuf => "DMA-BUF",
        GpuDirect::Missing => "missing",
    });
    let xids = hardware.xids.as_ref().map(|xids| {
        if xids.is_empty() { "none".into() } else { some_of(xids.iter().map(|xid| xid.code.to_string())) }
    });
    let errors = hardware
        .rdma_ports
        .iter()
        .flat_map(|port| port.errors.iter().map(|(name, count)| format!("{} {name}={count}", port.device)));
    let nvlinks = hardware.gpus.iter().filter_map(|gpu| gpu.nvlinks).min();
    Some(vec![
        node.hostname.clone(),
        hardware.driver.clone().unwrap_or_default(),
        nvlinks.map(|least| least.to_string()).unwrap_or_default(),
        hardware.gpus.iter().find_map(|gpu| gpu.fabric_state.clone()).or(manager).unwrap_or_default(),
        gpudirect.unwrap_or_default().to_owned(),
        hardware.memlock_bytes.map_or("unlimited".into(), size),
        xids.unwrap_or_default(),
        some_of(errors),
    ])
}

fn measured(result: &BenchResult) -> String {
    let (nodes, ranks) = (result.nodes.unwrap_or(0), result.ranks.unwrap_or(0));
    let beside = match &result.published {
        Some(share) => format!(
            "{:.0}% of the published {} at {}",
            share.share * 100.0,
            bandwidth(share.published_busbw),
            size(share.bytes)
        ),
        None => "with no published figure to compare with".into(),
    };
    match result.collective.as_str() {
        "tcp" => format!("{} in one stream, for the middle pair", bandwidth(result.peak_busbw)),
        _ => format!("{} on {ranks} ranks of {nodes} nodes, {beside}", bandwidth(result.peak_busbw)),
    }
}

fn summary(report: &CheckReport, verbose: bool) -> String {
    let place = report.image.as_ref().map_or("as plain processes".into(), |image| format!("in {image}"));
    let method = report.method.map_or("only the inventory".into(), |method| match method {
        Method::Tcp => "only TCP between pairs: no collective library and no RDMA".into(),
        Method::Mpi | Method::Gloo => format!("an all-reduce with {method} on the CPUs, over TCP, {place}"),
        Method::Pytorch | Method::NcclTests => format!("an all-reduce with {method} on every GPU, {place}"),
    });
    let untested = report.untested_pairs.iter().map(|pair| pair.join(" - "));
    let untested = match report.untested_pair_count {
        0 => String::new(),
        count if verbose => format!("{count} pairs: {}", untested.collect::<Vec<_>>().join(", ")),
        count @ ..=6 => format!("{count} pairs: {}", some_of(untested)),
        count => format!("{count} pairs, such as {}; -v lists them", some_of(untested.take(2))),
    };
    let rows = [
        ("Measured", method),
        ("Bandwidth", report.results.iter().map(measured).collect::<Vec<_>>().join("\n")),
        ("Not tested", untested),
        ("Fabric", format!("{}: {}", style::status(report.fabric), report.evidence.join("\n"))),
    ];
    let rows = rows.into_iter().filter(|(_, text)| !text.is_empty());
    table::render(&["", ""], rows.map(|(title, text)| vec![style::strong(title), text]).collect())
}
