//! Diagnoses a run from its stored logs, and from what fabrun saw itself.

use std::collections::BTreeMap;

use fabrun_engines::LogFolder;
use fabrun_fabric::diagnosis::{Origin, Scanner, hang};
use fabrun_protocol::api::{RunStatus, RunView};
use fabrun_protocol::evidence::{Diagnosis, Verdict};
use fabrun_protocol::job::JobId;
use fabrun_protocol::spool::{COMMANDS, INTERNAL, Source};
use fabrun_protocol::watchdog::InspectedNode;

/// A run's hosts are held until it is diagnosed, so the middle of a long log is passed over. This is
/// how much is read in all, a fifth of it from the logs' starts.
const BUDGET_BYTES: u64 = 1 << 30;
const URGENT_BUDGET_BYTES: u64 = 32 << 20;
const LEAST_BYTES_PER_JOB: u64 = 1 << 20;
pub const SIGKILLED: i32 = 128 + 9;

pub struct Case {
    pub run: RunView,
    /// One of the causes' marks, if fabrun knows more of the end than the exit code.
    pub ending: Option<(&'static str, u32)>,
    /// In rank order; empty for a run that is no longer in memory.
    pub jobs: Vec<JobCase>,
    /// In rank order, for a hang or a run that is still going.
    pub nodes: Vec<InspectedNode>,
    /// Whether a restart is waiting for the answer.
    pub is_urgent: bool,
}

pub struct JobCase {
    pub stopped_at_offset: Option<u64>,
    pub process_count: u32,
    pub address: String,
}

/// Blocks while it reads.
pub fn diagnose(logs: &LogFolder, case: &Case) -> Diagnosis {
    let (run, mut scanner) = (&case.run, Scanner::default());
    // Between lines that nothing else orders, those of the job that failed first come first.
    let mut ranks: Vec<_> = (0..run.jobs.len() as u32).collect();
    ranks.sort_by_key(|rank| Some(*rank) != run.failed_rank);
    for rank in ranks {
        read(&mut scanner, logs, case, rank);
    }
    if run.per_gpu && !case.jobs.is_empty() {
        scanner.expect_ranks(case.jobs.iter().map(|job| job.process_count).sum());
    }
    let failed = run.failed_rank.and_then(|rank| run.jobs.get(rank as usize));
    let source = failed
        .and_then(|job| job.failed_process)
        .map_or(COMMANDS, |process| process.local_rank as Source + 1);
    let mark = case.ending.or(failed
        .and_then(|job| Some((if job.exit_code? == SIGKILLED { "sigkill" } else { "exited" }, job.rank))));
    let reason = run.reason.as_deref().unwrap_or_default();
    match mark {
        Some((mark, rank)) => {
            scanner.note(mark, Origin { name: String::new(), ..case.origin(rank, source) }, reason)
        }
        None if case
            .nodes
            .iter()
            .flat_map(|node| &node.inspection.processes)
            .any(|process| process.state == 'T') =>
        {
            scanner.note("hang", Origin::default(), "a process is stopped, and the others will wait for it")
        }
        None if run.status == RunStatus::Done => {
            scanner.note("succeeded", Origin::default(), "the run is done")
        }
        None if run.status != RunStatus::Running && !reason.is_empty() => {
            scanner.note("ended-by-fabrun", Origin::default(), reason)
        }
        None => {
            if let Some(step) = run.step.filter(|_| run.status == RunStatus::Running) {
                scanner.note("progress", Origin::default(), &format!("it has reached step {step}"))
            }
        }
    }
    if run.fabric == Some(Verdict::None) {
        scanner.note("no-rdma", Origin::default(), "");
    }
    with_inspection(Diagnosis { fabric: run.fabric.unwrap_or_default(), ..scanner.conclude() }, case)
}

fn with_inspection(mut diagnosis: Diagnosis, case: &Case) -> Diagnosis {
    if case.nodes.is_empty() {
        return diagnosis;
    }
    let addresses: Vec<_> = case.jobs.iter().map(|job| job.address.clone()).collect();
    let outlier = hang::outlier(&case.nodes, &addresses);
    if diagnosis.cause == "hang" || diagnosis.blames.is_none() {
        (diagnosis.host, diagnosis.rank) =
            outlier.as_ref().map(|own| (case.nodes[own.node].node.clone(), own.rank)).unzip();
    }
    let differs = outlier.map(|own| {
        format!("rank {} on {} differs from the others: {}", own.rank, case.nodes[own.node].node, own.why)
    });
    diagnosis.evidence.extend(differs.into_iter().chain(hang::summary(&case.nodes)));
    Diagnosis { nodes: case.nodes.clone(), ..diagnosis }
}

impl Case {
    pub fn of(run: RunView) -> Self {
        Self { run, ending: None, jobs: Vec::new(), nodes: Vec::new(), is_urgent: false }
    }

    fn origin(&self, rank: u32, source: Source) -> Origin {
        let host = self.run.jobs.get(rank as usize).and_then(|job| job.node.clone());
        let first = self
            .jobs
            .get(..rank as usize)
            .map(|earlier| earlier.iter().map(|job| job.process_count).sum::<u32>());
        let process =
            first.filter(|_| (1..INTERNAL).contains(&source)).map(|first| first + u32::from(source) - 1);
        Origin { name: host.clone().unwrap_or_default(), host, rank: process.or(Some(rank)), is_file: false }
    }
}

fn read(scanner: &mut Scanner, folder: &LogFolder, case: &Case, rank: u32) {
    let job = JobId { run: case.run.id, attempt: case.run.attempts, rank };
    let Some(mut records) = folder.records(job) else { return };
    let end =
        case.jobs.get(rank as usize).and_then(|job| job.stopped_at_offset).unwrap_or(folder.length(job));
    let budget = if case.is_urgent { URGENT_BUDGET_BYTES } else { BUDGET_BYTES };
    let share = LEAST_BYTES_PER_JOB.max(budget / case.run.jobs.len() as u64);
    let is_read = |offset: u64| offset < end && (offset < share / 5 || end - offset < share - share / 5);
    let mut logs = BTreeMap::new();
    while let Some(record) = records.advance() {
        if (record.source == INTERNAL || is_read(record.offset))
            && let Ok(output) = records.output()
        {
            let log =
                logs.entry(record.source).or_insert_with(|| scanner.open(case.origin(rank, record.source)));
            scanner.read(log, output, Some(record.micros / 1000));
        }
    }
    logs.into_values().for_each(|log| scanner.close(log));
}
