//! One run of a benchmark as it is read, and what its numbers reveal where its header is missing.

use fabrun_protocol::bench::{BenchResult, BenchRow};

const MAX_ROWS: usize = 4096;
const MAX_HOSTS: usize = 4096;
const COLLECTIVES: [&str; 11] = [
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "alltoallv",
    "alltoall",
    "broadcast",
    "hypercube",
    "sendrecv",
    "scatter",
    "gather",
    "reduce",
];

/// What a row says beside its measurements.
#[derive(Default)]
pub struct Operation {
    pub count: u64,
    pub data_type: String,
    /// `None` where the layout has no such column, and empty where it was left blank.
    pub reduction: Option<String>,
    pub root: Option<i64>,
    /// Out-of-place and in-place; `None` for `N/A`.
    pub wrong: [Option<u64>; 2],
}

#[derive(Default)]
pub struct Sweep {
    pub result: BenchResult,
    devices: u32,
    /// With `NCCL_TESTS_SPLIT`, the devices form several communicators.
    is_split: bool,
    /// Of the largest row, whose bandwidths have the most digits.
    largest: Option<(BenchRow, Operation)>,
}

impl Sweep {
    /// Takes the collective from a program's name, such as `all_reduce_perf_mpi`.
    pub fn name(&mut self, program: &str) {
        let program = program.rsplit('/').next().unwrap_or(program);
        let name = COLLECTIVES.into_iter().find(|name| program.starts_with(name));
        self.result.collective = name.unwrap_or_default().to_owned();
    }

    pub fn add_device(&mut self, rank: u32, group: u32, host: &str, gpu: &str) {
        self.devices = self.devices.max(rank.saturating_add(1));
        self.is_split |= group > 0;
        let hosts = &mut self.result.hosts;
        if hosts.len() < MAX_HOSTS && hosts.iter().rev().all(|known| known != host) {
            hosts.push(host.to_owned());
        }
        self.result.gpu.get_or_insert_with(|| gpu.to_owned());
    }

    pub fn add_row(&mut self, row: BenchRow, operation: Operation) {
        self.add_wrong(operation.wrong.into_iter().flatten().reduce(u64::saturating_add));
        if self.result.rows.len() < MAX_ROWS {
            self.result.rows.push(row);
        }
        self.result.peak_busbw = self.result.peak_busbw.max(row.busbw);
        if self.largest.as_ref().is_none_or(|(largest, _)| row.bytes >= largest.bytes) {
            self.largest = Some((row, operation));
        }
    }

    pub fn add_wrong(&mut self, wrong: Option<u64>) {
        self.result.wrong = self.result.wrong.into_iter().chain(wrong).reduce(u64::saturating_add);
    }

    /// `None` if it has no rows.
    pub fn finish(mut self) -> Option<BenchResult> {
        let (row, operation) = self.largest?;
        let parts = element_bytes(&operation.data_type)
            .and_then(|bytes| row.bytes.checked_div(operation.count.checked_mul(bytes)?));
        let parts = parts.and_then(|parts| u32::try_from(parts).ok()).filter(|parts| *parts > 1);
        let ratio = Some(row.busbw / row.algbw).filter(|_| row.algbw >= 0.5);
        let listed = Some(self.devices).filter(|devices| *devices > 0 && !self.is_split);
        let result = &mut self.result;
        if result.collective.is_empty() {
            result.collective = collective(&operation, parts.is_some(), ratio).to_owned();
        }
        // busbw is algbw x 2(n-1)/n. The printed digits tell n only while it is small.
        let by_ratio = |ratio: f64| {
            let ranks = 2.0 / (2.0 - ratio);
            let doubt = ranks * ranks / 2.0 * 0.015 / row.algbw;
            let step = if doubt < 0.5 { 1.0 } else { 8.0 };
            (ratio < 2.0 && doubt < 4.0)
                .then(|| ((ranks / step).round() * step) as u32)
                .filter(|ranks| *ranks > 0)
        };
        let implied =
            parts.or_else(|| ratio.filter(|_| result.collective == "all_reduce").and_then(by_ratio));
        // People shorten the list of devices when they paste it.
        let is_shortened = listed.zip(implied).is_some_and(|(listed, implied)| listed <= implied / 2);
        result.ranks = if is_shortened { implied } else { listed.or(implied) };
        result.nodes = Some(result.hosts.len() as u32)
            .filter(|hosts| *hosts > 0 && (result.ranks == listed || self.is_split));
        Some(self.result)
    }
}

fn element_bytes(data_type: &str) -> Option<u64> {
    match data_type {
        "int8" | "uint8" | "f8e4m3" | "f8e5m2" => Some(1),
        "half" | "bfloat16" => Some(2),
        "float" | "int32" | "uint32" => Some(4),
        "double" | "int64" | "uint64" => Some(8),
        _ => None,
    }
}

/// `is_shared_out` is whether each rank has only a part of the message.
fn collective(operation: &Operation, is_shared_out: bool, ratio: Option<f64>) -> &'static str {
    let reduces = operation.reduction.as_deref().is_some_and(|name| !matches!(name, "" | "none"));
    let has_root = operation.root >= Some(0);
    // These two have no in-place form to check.
    let is_exchange = matches!(operation.wrong, [Some(_), None]);
    match (is_shared_out, reduces, has_root) {
        (true, false, false) if is_exchange || operation.reduction.as_deref() == Some("") => "alltoall",
        (true, false, false) => "all_gather",
        (true, true, false) => "reduce_scatter",
        (false, true, false) if is_exchange && ratio.is_none_or(|ratio| ratio < 1.1) => "sendrecv",
        (false, true, false) => "all_reduce",
        (false, true, true) => "reduce",
        (false, false, true) => "broadcast",
        // A gather and a scatter print the same.
        _ => "unknown",
    }
}
