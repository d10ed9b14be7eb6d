//! `fabrun bench`.

mod chart;
mod runs;

use std::path::Path;

use anyhow::{Result, bail};
use fabrun_fabric::bench::{self, Comparison, TableReader};
use fabrun_fabric::lines::{Splitter, printable};
use fabrun_fabric::machines::{self, Machine};
use fabrun_fabric::{bandwidth, count, size};
use fabrun_protocol::bench::BenchResult;
use fabrun_spec::{Problem, did_you_mean};
use serde_json::json;

use super::log_file;
use crate::arguments::{Bench, BenchAction};
use crate::client::Client;
use crate::terminal::{style, table};

const MAX_JSON_BYTES: usize = 32 << 20;

pub async fn run(Bench { action, svg, machine, format }: Bench, project: Option<&str>) -> Result<i32> {
    if let BenchAction::Compare { old, new, threshold } = &action
        && let Some(names) = super::run_named(old).zip(super::run_named(new))
    {
        if svg.is_some() || machine.is_some() {
            let message = "--svg and --machine are for bandwidths, which runs do not have";
            bail!(Problem::new(message, "remove them"));
        }
        return runs::compare(&Client::connect(project).await?, names.into(), *threshold, format).await;
    }
    let machine = machine.as_deref().map(find_machine).transpose()?;
    let (curves, text, json, has_failed): (Vec<_>, _, _, _) = match action {
        BenchAction::Show { file } => {
            let results = read(&file, machine)?;
            let text = results.iter().map(|result| show(result, machine)).collect::<Vec<_>>().join("\n\n");
            let json = json!({ "results": results });
            let is_wrong = results.iter().any(|result| result.wrong > Some(0));
            (results.into_iter().map(|result| (title(&result), result)).collect(), text, json, is_wrong)
        }
        BenchAction::Compare { old, new, threshold } => {
            let (old, new) = (read(&old, machine)?, read(&new, machine)?);
            let (comparisons, missing) = pair_up(&old, &new, threshold)?;
            let has_failed =
                !missing.is_empty() || comparisons.iter().any(|comparison| comparison.is_regression);
            let lost =
                missing.iter().map(|title| format!("{} the new file has no {title}", style::bad("missing:")));
            let shown = comparisons.iter().map(|one| show_comparison(one, threshold));
            let text = shown.chain(lost).collect::<Vec<_>>().join("\n\n");
            let json = json!({ "passed": !has_failed, "threshold_percent": threshold, "comparisons": comparisons, "missing": missing });
            let labelled = |age: &'static str, results: Vec<BenchResult>| {
                results.into_iter().map(move |result| (format!("{age}: {}", title(&result)), result))
            };
            (labelled("old", old).chain(labelled("new", new)).collect(), text, json, has_failed)
        }
    };
    if let Some(path) = svg {
        let fix = "give --svg a path in a folder that exists";
        std::fs::write(&path, chart::svg(&curves))
            .map_err(|error| Problem::new(format!("cannot write {}: {error}", path.display()), fix))?;
    }
    format.print(&json, || text).map(|()| has_failed.into())
}

fn find_machine(name: &str) -> Result<&'static Machine, Problem> {
    let names = || machines::all().iter().map(|machine| machine.name.as_str());
    machines::named(name).ok_or_else(|| {
        let fix = did_you_mean(name, names())
            .unwrap_or_else(|| format!("use one of {}", names().collect::<Vec<_>>().join(", ")));
        Problem::new(format!("there are no published figures for `{name}`"), fix)
    })
}

fn read(path: &Path, machine: Option<&Machine>) -> Result<Vec<BenchResult>, Problem> {
    let (mut splitter, mut reader, mut start) = (Splitter::default(), TableReader::default(), Vec::new());
    let mut read_lines = |block: &[u8]| {
        for line in String::from_utf8_lossy(block).split(['\n', '\r']) {
            reader.read(line);
        }
    };
    log_file::read(path, |piece| {
        start.extend_from_slice(&piece[..piece.len().min(MAX_JSON_BYTES - start.len())]);
        splitter.push(piece, &mut read_lines);
    })?;
    splitter.finish(read_lines);
    let mut results = bench::from_json(&start).unwrap_or_else(|| reader.finish());
    results.retain(|result| !result.rows.is_empty());
    if results.is_empty() {
        let fix = "give the output of nccl-tests, or of `fabrun check --json`";
        return Err(Problem::new(format!("{} holds no benchmark result", log_file::name(path)), fix));
    }
    if let Some(machine) = machine {
        for result in &mut results {
            (result.machine, result.published) = (Some(machine.name.clone()), machine.share(result));
        }
    }
    Ok(results)
}

/// Gives the comparisons, and the titles of the old results that have no new one.
fn pair_up(
    old: &[BenchResult],
    new: &[BenchResult],
    threshold: f64,
) -> Result<(Vec<Comparison>, Vec<String>), Problem> {
    let [old, new] = [old, new].map(bench::slowest_of_repeats);
    let (mut unpaired, mut comparisons, mut missing) = (Vec::from_iter(&new), Vec::new(), Vec::new());
    for result in &old {
        let compare =
            |(index, new): (_, &&BenchResult)| Some((index, bench::compare(result, new, threshold)?));
        let Some((index, comparison)) = unpaired.iter().enumerate().find_map(compare) else {
            missing.push(title(result));
            continue;
        };
        let [before, after] = [result, unpaired.remove(index)]
            .map(|result| result.rows.iter().map(|row| row.bytes).max().unwrap_or(0));
        missing.extend((after < before).then(|| format!("{} above {}", title(result), size(after))));
        comparisons.push(comparison);
    }
    if comparisons.is_empty() {
        let (old, new) = (title(&old[0]), title(&new[0]));
        let message = format!("the files have nothing in common: one has {old}, and the other {new}");
        return Err(Problem::new(message, "run the same collective on as many ranks, with the same sizes"));
    }
    Ok((comparisons, missing))
}

fn on_ranks(collective: &str, ranks: Option<u32>) -> String {
    printable(collective.as_bytes()) + &ranks.map(|ranks| format!(" on {ranks} ranks")).unwrap_or_default()
}

fn title(result: &BenchResult) -> String {
    on_ranks(&result.collective, result.ranks)
}

fn show(result: &BenchResult, machine: Option<&Machine>) -> String {
    let nodes = result.nodes.map(|nodes| count(nodes as usize, "node"));
    let heading =
        [Some(style::strong(title(result))), nodes, result.gpu.as_ref().map(|gpu| printable(gpu.as_bytes()))];
    let rows = result.rows.iter().filter(|row| row.bytes > 0).map(|row| {
        let [time, algbw, busbw] =
            [row.microseconds, row.algbw, row.busbw].map(|figure| format!("{figure:.2}"));
        vec![size(row.bytes), time, algbw, busbw, chart::bar(row.busbw / result.peak_busbw)]
    });
    let beside = match (&result.published, machine) {
        (Some(share), _) => format!(
            "At {}, {} is {:.0}% of the {} published for {} ({}).",
            size(share.bytes),
            bandwidth(share.busbw),
            share.share * 100.0,
            bandwidth(share.published_busbw),
            result.machine.as_deref().unwrap_or("this machine"),
            share.source
        ),
        (None, Some(machine)) => {
            let known = machine.figures.iter().map(|figure| {
                format!("{} on {} nodes at {}", figure.collective, figure.nodes, size(figure.bytes()))
            });
            let known = known.reduce(|all, next| format!("{all}; {next}")).unwrap_or("none".into());
            format!("No figure is published for this on {}; there is: {known}.", machine.name)
        }
        (None, None) => "--machine TYPE compares it with the published figure.".into(),
    };
    let wrong = match result.wrong {
        Some(wrong @ 1..) => format!("\n{} {wrong} values came out wrong", style::bad("error:")),
        _ => String::new(),
    };
    format!(
        "{}\n{}\nPeak bus bandwidth {}. {beside}{wrong}",
        heading.into_iter().flatten().collect::<Vec<_>>().join(", "),
        table::render(&["SIZE", "TIME (us)", "ALGBW", "BUSBW (GB/s)", ""], rows.collect()),
        style::strong(bandwidth(result.peak_busbw)),
    )
}

fn show_comparison(comparison: &Comparison, threshold: f64) -> String {
    let peak = comparison.old_peak_busbw.max(comparison.new_peak_busbw);
    let rows = comparison.rows.iter().map(|row| {
        let change = format!("{:+.1}%", row.change_percent);
        let change = match (row.is_regression, row.is_judged) {
            (true, _) => style::bad(change + " slower"),
            (false, true) => change,
            (false, false) => style::faint(format!("({change})")),
        };
        let [old, new] = [row.old_busbw, row.new_busbw].map(|figure| format!("{figure:.2}"));
        vec![size(row.bytes), old, new, change, chart::bar(row.new_busbw / peak)]
    });
    let outcome = match (comparison.wrong, comparison.is_regression) {
        (Some(wrong @ 1..), _) => style::bad(format!("{wrong} values came out wrong.")),
        (_, true) => style::bad(format!("It is more than {threshold}% slower.")),
        (_, false) => style::good(format!("No large size is more than {threshold}% slower.")),
    };
    format!(
        "{}\n{}\nPeak bus bandwidth {} before, {} after ({:+.1}%). {outcome}",
        style::strong(on_ranks(&comparison.collective, comparison.ranks)),
        table::render(&["SIZE", "OLD", "NEW (GB/s)", "CHANGE", ""], rows.collect()),
        bandwidth(comparison.old_peak_busbw),
        bandwidth(comparison.new_peak_busbw),
        comparison.change_percent
    )
}
