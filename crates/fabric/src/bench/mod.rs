//! The results of collective benchmarks: nccl-tests' tables and JSON, and fabrun's own checks.

mod json;
mod sweep;
mod table;

use fabrun_protocol::bench::{BenchResult, BenchRow};
pub use json::from_json;
use serde::Serialize;
pub use table::TableReader;

/// Below this size a message measures latency, which varies too much between runs to judge by.
const LEAST_JUDGED_BYTES: u64 = 64 << 20;

/// Every result in a text that is small enough to hold.
pub fn from_text(text: &str) -> Vec<BenchResult> {
    let mut reader = TableReader::default();
    for line in text.lines() {
        reader.read(line);
    }
    reader.finish()
}

/// One result for each collective and number of ranks, with the slowest row of each size.
pub fn slowest_of_repeats(results: &[BenchResult]) -> Vec<BenchResult> {
    let mut merged: Vec<BenchResult> = Vec::new();
    for result in results {
        let is_repeated =
            |known: &&mut BenchResult| (&known.collective, known.ranks) == (&result.collective, result.ranks);
        match merged.iter_mut().find(is_repeated) {
            Some(known) => {
                known.rows.extend(&result.rows);
                known.wrong = known.wrong.max(result.wrong);
            }
            None => merged.push(result.clone()),
        }
    }
    for BenchResult { rows, .. } in &mut merged {
        rows.sort_by(|one, other| {
            one.bytes.cmp(&other.bytes).then(other.microseconds.total_cmp(&one.microseconds))
        });
        rows.dedup_by_key(|row| row.bytes);
    }
    merged
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub collective: String,
    pub ranks: Option<u32>,
    /// Over the sizes that both have.
    pub old_peak_busbw: f64,
    pub new_peak_busbw: f64,
    pub change_percent: f64,
    /// Whether a judged size fell by more than the threshold, or a value came out wrong.
    pub is_regression: bool,
    pub wrong: Option<u64>,
    pub rows: Vec<ComparedRow>,
}

#[derive(Debug, Serialize)]
pub struct ComparedRow {
    pub bytes: u64,
    pub old_busbw: f64,
    pub new_busbw: f64,
    pub change_percent: f64,
    pub is_judged: bool,
    pub is_regression: bool,
}

/// `None` unless both are of one collective on as many ranks, and share a size.
pub fn compare(old: &BenchResult, new: &BenchResult, threshold_percent: f64) -> Option<Comparison> {
    if old.collective != new.collective || old.ranks.zip(new.ranks).is_some_and(|(old, new)| old != new) {
        return None;
    }
    let is_measured = |row: &&BenchRow| row.bytes > 0 && row.microseconds > 0.0;
    let twin = |row: &BenchRow| {
        Some((*row, *new.rows.iter().filter(is_measured).find(|new| new.bytes == row.bytes)?))
    };
    let shared: Vec<_> = old.rows.iter().filter(is_measured).filter_map(twin).collect();
    let judged_from = shared.iter().map(|(old, _)| old.bytes).max()?.min(LEAST_JUDGED_BYTES);
    let row = |(old, new): &(BenchRow, BenchRow)| {
        // A small bandwidth is printed with too few digits.
        let ratio = if old.busbw.min(new.busbw) >= 1.0 {
            new.busbw / old.busbw
        } else {
            old.microseconds / new.microseconds
        };
        let (change_percent, is_judged) = ((ratio - 1.0) * 100.0, old.bytes >= judged_from);
        let is_regression = is_judged && change_percent < -threshold_percent;
        ComparedRow {
            bytes: old.bytes,
            old_busbw: old.busbw,
            new_busbw: new.busbw,
            change_percent,
            is_judged,
            is_regression,
        }
    };
    let rows: Vec<_> = shared.iter().map(row).collect();
    let peak = |busbw: fn(&ComparedRow) -> f64| rows.iter().map(busbw).fold(0.0, f64::max);
    let (old_peak_busbw, new_peak_busbw) = (peak(|row| row.old_busbw), peak(|row| row.new_busbw));
    let peak_ratio = if old_peak_busbw > 0.0 { new_peak_busbw / old_peak_busbw } else { 1.0 };
    Some(Comparison {
        collective: new.collective.clone(),
        ranks: new.ranks.or(old.ranks),
        old_peak_busbw,
        new_peak_busbw,
        change_percent: (peak_ratio - 1.0) * 100.0,
        is_regression: new.wrong > Some(0) || rows.iter().any(|row| row.is_regression),
        wrong: new.wrong,
        rows,
    })
}
