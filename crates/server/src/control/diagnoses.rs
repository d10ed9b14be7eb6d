//! A run that fails is diagnosed before it counts as finished, so that its end and its cause come together.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use fabrun_fabric::diagnosis::UNKNOWN;
use fabrun_plan::lifecycle::Ending;
use fabrun_protocol::allocation::EvictionKind;
use fabrun_protocol::api::{JobStatus, JobView, RunStatus, RunView};
use fabrun_protocol::evidence::Diagnosis;
use fabrun_protocol::job::{JobState, StopCause};
use fabrun_protocol::placement::PlacedNode;
use fabrun_protocol::watchdog::{InspectedNode, Inspection};
use futures_util::StreamExt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};

use super::Control;
use super::run::Run;
use crate::diagnosis::{Case, JobCase, diagnose};

const INSPECTION_TIMEOUT: Duration = Duration::from_secs(30);
const INSPECTIONS_AT_ONCE: usize = 32;
const MAX_INSPECTION_BYTES: u64 = 4 << 20;

impl Run {
    /// If `view` is of a failure that has no diagnosis yet, this takes its end back and gives the case.
    pub fn hold_for_diagnosis(&self, view: &mut RunView) -> Option<Case> {
        let has_run = self.record.attempt.iter().flat_map(|attempt| &attempt.jobs).any(|job| {
            job.started_at.is_some()
                || job.is_lost
                || job
                    .stop
                    .is_some_and(|stop| matches!(stop.cause, StopCause::Preempted | StopCause::Signalled))
        });
        let case = (view.status == RunStatus::Failed && self.diagnosis.is_none() && has_run)
            .then(|| self.case(view.clone()))?;
        let status = if self.is_restarting() { RunStatus::Pending } else { RunStatus::Terminating };
        (view.status, view.exit_code, view.finished_at) = (status, None, None);
        Some(case)
    }

    fn case(&self, run: RunView) -> Case {
        let Some(attempt) = &self.record.attempt else { return Case::of(run) };
        let loss = if attempt.placement.cloud.as_ref().is_some_and(|cloud| cloud.may_be_taken()) {
            "preempted"
        } else {
            "node-lost"
        };
        // A lost node is noticed only after its peers have failed for the lack of it.
        let lost = attempt.jobs.iter().position(|job| job.is_lost).map(|rank| (loss, rank as u32));
        let ending = match self.gang().and_then(|gang| gang.ending()) {
            Some(Ending::Signalled { rank }) => Some((loss, rank)),
            Some(Ending::Fallback { rank }) => Some(("left-fabric", rank)),
            Some(Ending::Failed { .. }) => lost,
            Some(Ending::Hung) => lost.or(Some(("hang", 0))),
            Some(Ending::Preempted) => {
                let has_notice =
                    |job: &JobState| job.stop.is_some_and(|stop| stop.cause == StopCause::Preempted);
                Some((
                    "preempted",
                    attempt
                        .jobs
                        .iter()
                        .position(has_notice)
                        .map(|rank| rank as u32)
                        .or(lost.map(|(_, rank)| rank))
                        .unwrap_or(0),
                ))
            }
            Some(Ending::LeaseExpired { rank }) => {
                // Rank 0 knows who is missing, and any other rank only whether rank 0 is.
                let missed =
                    attempt.jobs[0].unheard.first().filter(|rank| (**rank as usize) < attempt.jobs.len());
                lost.or(Some(("node-lost", missed.copied().unwrap_or(rank))))
            }
            _ => None,
        };
        let ending = self.eviction.as_ref().map_or(ending, |eviction| {
            let mark = match eviction.kind {
                EvictionKind::Preempted => "preempted",
                EvictionKind::NodeLost => "node-lost",
                EvictionKind::OutOfMemory => "out-of-memory",
                EvictionKind::Cancelled
                | EvictionKind::TimeLimit
                | EvictionKind::Finished
                | EvictionKind::Other => return None,
            };
            Some((mark, eviction.rank.or(run.failed_rank).unwrap_or(0)))
        });
        let jobs = attempt.jobs.iter().zip(&attempt.placement.nodes);
        let jobs = jobs.map(|(job, node)| JobCase {
            stopped_at_offset: job.stopped_at_offset,
            process_count: node.gpus.len().max(1) as u32,
            address: node.address.to_string(),
        });
        let inspected = |(job, node): (&JobState, &PlacedNode)| InspectedNode {
            node: node.name.clone(),
            error: (job.inspection.is_none() && job.exit.as_ref().is_none_or(|exit| exit.code != Some(0)))
                .then(|| "it was not inspected".into()),
            inspection: job.inspection.as_deref().cloned().unwrap_or_default(),
        };
        let is_hang = ending.is_some_and(|(mark, _)| mark == "hang");
        let nodes =
            attempt.jobs.iter().zip(&attempt.placement.nodes).filter(|_| is_hang).map(inspected).collect();
        Case { run, ending, jobs: jobs.collect(), nodes, is_urgent: self.is_restarting() }
    }
}

impl Control {
    async fn diagnose_case(&self, case: Case) -> Result<Diagnosis> {
        let logs = self.logs.clone();
        Ok(tokio::task::spawn_blocking(move || diagnose(&logs, &case)).await?)
    }

    /// For any run, finished or not.
    pub async fn diagnose(&self, run: RunView) -> Result<Diagnosis> {
        if let Some(diagnosis) = run.diagnosis {
            return Ok(diagnosis);
        }
        let nodes = if run.status == RunStatus::Running { self.inspect(&run).await } else { Vec::new() };
        let case = match self.read().await.runs.get(&run.id) {
            Some(unfinished) => unfinished.case(run),
            None => Case::of(run),
        };
        self.diagnose_case(if nodes.is_empty() { case } else { Case { nodes, ..case } }).await
    }

    /// Looks at a running gang's processes, and changes nothing.
    async fn inspect(&self, run: &RunView) -> Vec<InspectedNode> {
        let inspect = |job: &JobView| {
            let (rank, node, is_running, is_reachable) = (
                job.rank,
                job.node.clone().unwrap_or_default(),
                job.status == JobStatus::Running,
                job.reachable,
            );
            async move {
                let ask = async {
                    ensure!(is_reachable, "it is out of reach");
                    let opening = self.read().await.open_stream("inspect", run.id, rank as usize);
                    let Some(opening) = opening.filter(|_| is_running) else {
                        return Ok(Inspection::default());
                    };
                    let (mut process, mut json) = (opening.await?, Vec::new());
                    (&mut process.output).take(MAX_INSPECTION_BYTES).read_until(b'\n', &mut json).await?;
                    serde_json::from_slice(&json).context("its job gave no answer")
                };
                let result = tokio::time::timeout(INSPECTION_TIMEOUT, ask)
                    .await
                    .unwrap_or_else(|_| Err(anyhow!("it did not answer in time")));
                let error = result.as_ref().err().map(|error| format!("it was not inspected: {error}"));
                InspectedNode { node, error, inspection: result.unwrap_or_default() }
            }
        };
        let all: Vec<_> = run.jobs.iter().map(inspect).collect();
        futures_util::stream::iter(all).buffered(INSPECTIONS_AT_ONCE).collect().await
    }

    pub(super) async fn work_on_diagnosis(self, case: Case) {
        let id = case.run.id;
        let diagnosis = self.diagnose_case(case).await.unwrap_or_else(|error| Diagnosis {
            cause: UNKNOWN.into(),
            summary: format!("The logs could not be read: {error}"),
            ..Diagnosis::default()
        });
        let mut controller = self.read().await;
        controller.runs.entry(id).and_modify(|run| run.diagnosis = Some(diagnosis));
        controller.unsettled_runs.insert(id);
        controller.settle().await;
    }
}
