//! Tells an agent whatever it has not yet been told on this connection.

use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::{Discriminant, discriminant};
use std::net::IpAddr;

use fabrun_control::executor::{DesiredJob, ExecutorEvent};
use fabrun_protocol::Millis;
use fabrun_protocol::agent::{Limits, ToAgent};
use fabrun_protocol::frame::{self, CHUNK_BYTES};
use fabrun_protocol::job::{JobId, JobSpec, JobState, Order, Phase, Stop, StopCause};
use fabrun_providers::Input;
use tokio::io::AsyncReadExt;

use super::link::{Copying, Job, Link};

pub struct Sender<'a> {
    link: &'a Link,
    input: Input,
    /// The jobs that have had a supervisor on the host.
    on_host: HashSet<JobId>,
    /// For each job being followed, the kind of desired state that was last sent.
    sent: HashMap<JobId, Discriminant<DesiredJob>>,
    /// For each job, the heartbeat from which its lease was last renewed.
    renewed: HashMap<JobId, Millis>,
    sent_limits: Option<Limits>,
    sent_peers: Vec<IpAddr>,
}

impl<'a> Sender<'a> {
    pub fn new(link: &'a Link, input: Input, on_host: HashSet<JobId>) -> Self {
        Self {
            link,
            input,
            on_host,
            sent: HashMap::new(),
            renewed: HashMap::new(),
            sent_limits: None,
            sent_peers: Vec::new(),
        }
    }

    /// Ends when the connection breaks or is to be closed.
    pub async fn run(mut self) {
        loop {
            let closing = self.link.state().closing;
            if self.catch_up().await.is_err() || closing {
                return;
            }
            self.link.changed.notified().await;
        }
    }

    async fn catch_up(&mut self) -> io::Result<()> {
        let (jobs, messages) = {
            let mut state = self.link.state();
            let new_limits = state.limits.filter(|limits| self.sent_limits.replace(*limits) != Some(*limits));
            let messages = [
                new_limits.map(ToAgent::Limits),
                (self.sent_peers != state.peers).then(|| ToAgent::Peers(state.peers.clone())),
                std::mem::take(&mut state.wants_inventory).then_some(ToAgent::Refresh),
                std::mem::take(&mut state.wants_metrics).then_some(ToAgent::Measure),
            ];
            self.sent_peers.clone_from(&state.peers);
            (Vec::from_iter(state.jobs.iter().map(|(id, job)| (*id, job.ended, job.released))), messages)
        };
        for message in messages.into_iter().flatten() {
            self.send(message).await?;
        }
        // Removals wait for the disk, so they come after what others are waiting for.
        for &(id, ..) in jobs.iter().filter(|(_, ended, _)| !ended) {
            // An upload for an earlier job may have taken a while.
            let Some(job) = self.link.state().jobs.get(&id).filter(|job| !job.ended).cloned() else {
                continue;
            };
            self.advance(id, &job).await?;
        }
        for &(id, ..) in jobs.iter().filter(|(_, ended, released)| *ended && *released) {
            self.remove(id).await?;
        }
        Ok(())
    }

    async fn advance(&mut self, job: JobId, wanted: &Job) -> io::Result<()> {
        if !self.on_host.contains(&job) {
            let DesiredJob::Prepared(spec, _) = &wanted.desired else {
                self.report_absent(job, &wanted.desired);
                return Ok(());
            };
            if !self.upload(spec).await? {
                return Ok(());
            }
            self.send(ToAgent::Launch { job }).await?;
            self.on_host.insert(job);
        }
        if wanted.copying == Copying::Due || !self.sent.contains_key(&job) {
            // Replacing the follower drops the orders that it had not passed on, so send them again.
            self.sent.remove(&job);
            let logs = self.link.context.logs.clone();
            let offset = tokio::task::spawn_blocking(move || logs.length(job)).await?;
            if wanted.copying != Copying::InStep {
                self.link.state().jobs.entry(job).and_modify(|job| job.copying = Copying::Asked);
            }
            self.send(ToAgent::Follow { job, offset }).await?;
        }
        self.send_order(job, &wanted.desired).await
    }

    /// Keeps a long upload from delaying the start or the stop of the host's other jobs.
    async fn order_followed_jobs(&mut self) -> io::Result<()> {
        let jobs = self.link.state().jobs.clone();
        for (id, job) in jobs {
            if !job.ended && self.sent.contains_key(&id) {
                self.send_order(id, &job.desired).await?;
            }
        }
        Ok(())
    }

    /// The renewal comes second, since a supervisor's first order must be its job.
    async fn send_order(&mut self, job: JobId, desired: &DesiredJob) -> io::Result<()> {
        self.send_desired(job, desired).await?;
        let heartbeat = {
            let state = self.link.state();
            let is_renewed =
                |job: &Job| job.is_leased && job.desired.is_renewed(self.link.context.lease.is_held());
            state.heartbeat.filter(|_| state.jobs.get(&job).is_some_and(is_renewed))
        };
        match heartbeat.filter(|time| self.renewed.insert(job, *time) != Some(*time)) {
            Some(time) => self.send(ToAgent::Order { job, order: Order::Renew(time) }).await,
            None => Ok(()),
        }
    }

    async fn send_desired(&mut self, job: JobId, desired: &DesiredJob) -> io::Result<()> {
        let kind = discriminant(desired);
        if self.sent.insert(job, kind) == Some(kind) {
            return Ok(());
        }
        let order = match desired {
            DesiredJob::Watched => return Ok(()),
            DesiredJob::Prepared(spec, roster) => {
                let message = ToAgent::Prepare(Box::new((**spec).clone()));
                return frame::write(&mut self.input, &message, roster.payload()).await;
            }
            DesiredJob::Started(start) => {
                return frame::write(&mut self.input, &ToAgent::Start { job }, start.payload()).await;
            }
            DesiredJob::Inspected => Order::Inspect,
            DesiredJob::Warned => Order::Warn,
            DesiredJob::Stopped => Order::Stop,
            DesiredJob::Killed => Order::Kill,
        };
        self.send(ToAgent::Order { job, order }).await
    }

    /// A job is never created twice: its commands may already have run.
    fn report_absent(&self, job: JobId, desired: &DesiredJob) {
        let at = fabrun_protocol::now();
        let state = if matches!(desired, DesiredJob::Stopped | DesiredJob::Killed) {
            let stop = Some(Stop { cause: StopCause::Ordered, at });
            JobState { phase: Phase::Ended, stop, ..JobState::default() }
        } else {
            let why = "the host no longer has the job: it was replaced, or the agent's folder was removed";
            JobState::lost(why, at)
        };
        self.report_ended(job, state);
    }

    fn report_ended(&self, job: JobId, state: JobState) {
        self.link.update_job(job, |job| job.ended = true);
        self.link.report(job, Box::new(state));
    }

    /// Says whether all the inputs were sent, and the job is still wanted.
    async fn upload(&mut self, spec: &JobSpec) -> io::Result<bool> {
        let (job, mut chunk) = (spec.id, Vec::new());
        for (index, input) in spec.inputs.iter().enumerate() {
            let mut archive =
                tokio::fs::File::open(self.link.context.uploads.join(input.upload.to_string())).await;
            let mut offset = 0;
            loop {
                let is_wanted = |job: &Job| !job.ended && matches!(job.desired, DesiredJob::Prepared(..));
                if !self.link.state().jobs.get(&job).is_some_and(is_wanted) {
                    return Ok(false);
                }
                self.order_followed_jobs().await?;
                chunk.resize(CHUNK_BYTES, 0);
                let read = match &mut archive {
                    Ok(file) => file.read(&mut chunk).await.map_err(|error| error.to_string()),
                    Err(error) => Err(error.to_string()),
                };
                let length = match read {
                    Ok(0) => break,
                    Ok(length) => length,
                    Err(error) => {
                        let why = format!("the server cannot read the files for {}: {error}", input.path);
                        let mut state = JobState::default();
                        state.end_with_error(why, fabrun_protocol::now());
                        self.report_ended(job, state);
                        return Ok(false);
                    }
                };
                frame::write(&mut self.input, &ToAgent::Upload { job, index, offset }, &chunk[..length])
                    .await?;
                offset += length as u64;
                // About every 8 MB.
                if offset % (32 * CHUNK_BYTES as u64) == 0 {
                    let detail = Some(format!("sending {}: {} MB", input.path, offset / 1_000_000));
                    let state = Box::new(JobState { detail, ..JobState::default() });
                    self.link.context.emit(ExecutorEvent::Job { job, state });
                }
            }
        }
        Ok(true)
    }

    async fn remove(&mut self, job: JobId) -> io::Result<()> {
        // The host's copy goes only once ours would survive a power cut.
        if let Ok(log) = tokio::fs::File::open(self.link.context.logs.path(job)).await {
            log.sync_data().await?;
        }
        self.send(ToAgent::Remove { job }).await?;
        self.link.state().jobs.remove(&job);
        self.on_host.remove(&job);
        self.sent.remove(&job);
        self.renewed.remove(&job);
        Ok(())
    }

    async fn send(&mut self, message: ToAgent) -> io::Result<()> {
        frame::write(&mut self.input, &message, &[]).await
    }
}
