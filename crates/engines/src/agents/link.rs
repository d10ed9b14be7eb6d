//! One host's connection, and what is wanted of that host whether or not it is connected.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fabrun_host::openssh;
use fabrun_protocol::agent::{FromAgent, HEARTBEAT_SECONDS, Limits, ToAgent};
use fabrun_protocol::job::{CHECK_ATTEMPTS, JobId};
use fabrun_protocol::placement::HostId;
use fabrun_protocol::{Millis, frame};
use fabrun_providers::{AgentProcess, ConnectError, Input, Route};
use futures_util::FutureExt;
use tokio::io::AsyncRead;
use tokio::sync::Notify;

use super::receive::{SILENCE_LIMIT, receive};
use super::send::Sender;
use crate::{Context, DesiredJob, Event, OnRecord};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);
/// For a refused key and the like, which trying often would only get the server banned for.
const LASTING_FAILURE_RETRY: Duration = Duration::from_secs(600);
/// A host that has worked gets there by steps, since what looks lasting may be a moment's fault.
const FIRST_LASTING_FAILURE_RETRY: Duration = Duration::from_secs(15);
const CLOCK_READINGS: usize = 3;
/// For how long a new connection waits for the database, and the pause before that is asked again.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Job {
    pub want: DesiredJob,
    pub released: bool,
    pub ended: bool,
    pub is_leased: bool,
    /// Set if only the host says that the job is its own. It is killed like any other, but not listened to.
    pub is_unverified: bool,
    pub is_unrecorded: bool,
    pub copying: Copying,
}

/// How the job's log is coming along.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Copying {
    InStep,
    /// A piece could not be stored, so those after it are passed over.
    Stalled,
    /// It is to be asked for again, from where the copy ends.
    Due,
    Asked,
}

impl Job {
    /// A job that nobody is waiting for: it is killed, its log is copied, and it is removed.
    pub fn unwanted() -> Self {
        Self {
            want: DesiredJob::Killed,
            released: true,
            ended: false,
            is_leased: false,
            is_unverified: false,
            is_unrecorded: false,
            copying: Copying::InStep,
        }
    }

    pub fn set(&mut self, want: DesiredJob) {
        (self.want, self.released, self.is_unverified) = (want, false, false);
    }

    pub fn release(&mut self) {
        (self.want, self.released) = (DesiredJob::Killed, true);
    }
}

#[derive(Default)]
pub struct State {
    pub route: Option<Route>,
    pub jobs: BTreeMap<JobId, Job>,
    pub limits: Option<Limits>,
    pub wants_inventory: bool,
    pub wants_metrics: bool,
    pub peers: Vec<IpAddr>,
    pub closing: bool,
    /// The latest of this connection.
    pub heartbeat: Option<Millis>,
    pub last_seen: LastSeen,
}

/// When anything last came from a host, and since when it had been coming with no break. No lease that
/// this server has renewed counts from later than `at`.
#[derive(Clone, Copy)]
pub struct LastSeen {
    pub at: Instant,
    pub since: Instant,
    /// By the wall clock, which also counts a laptop's sleep. Unset until the host has been heard.
    pub date: Option<Millis>,
}

impl Default for LastSeen {
    /// An earlier server may have renewed a lease just before this one began.
    fn default() -> Self {
        Self { at: Instant::now(), since: Instant::now(), date: None }
    }
}

impl LastSeen {
    pub fn note(&mut self) {
        let is_break = self.at.elapsed().as_secs() > HEARTBEAT_SECONDS;
        (self.at, self.date) = (Instant::now(), Some(fabrun_protocol::now()));
        self.since = if is_break { self.at } else { self.since };
    }
}

pub struct Link {
    pub host: HostId,
    pub context: Arc<Context>,
    state: Mutex<State>,
    pub changed: Notify,
    retry_now: Notify,
    pub hang_up: Notify,
}

impl Link {
    pub fn new(host: HostId, context: Arc<Context>) -> Self {
        Self {
            host,
            context,
            state: Mutex::default(),
            changed: Notify::new(),
            retry_now: Notify::new(),
            hang_up: Notify::new(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of this lock panics")
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_one();
        result
    }

    /// Tells the server of a job's state, unless that is hearsay.
    pub fn report(&self, job: JobId, state: Box<fabrun_protocol::job::JobState>) {
        let Some(own) =
            self.state().jobs.get(&job).filter(|own| !own.is_unverified).map(|own| own.is_unrecorded)
        else {
            return;
        };
        self.context.emit(if own {
            Event::Unrecorded { host: self.host, job, state }
        } else {
            Event::Job { job, state }
        });
    }

    pub fn prompt(&self) {
        self.update(|state| state.wants_inventory = true);
        self.retry_now.notify_one();
    }

    pub async fn keep_connected(self: Arc<Self>) {
        let (mut delay, mut last_failure, mut lasting_delay) = (FIRST_RETRY, None, LASTING_FAILURE_RETRY);
        loop {
            let Some(route) = self.route() else { return };
            let started = Instant::now();
            // On the heap, so that a lasting connection does not keep room for all the steps of a login.
            let dialled = Box::pin(self.context.dialer.dial(&route, "serve", &[self.host.to_string()])).await;
            let failure = match dialled {
                Ok(process) => {
                    let failure = self.serve(process).await;
                    lasting_delay = FIRST_LASTING_FAILURE_RETRY;
                    if started.elapsed() > SLOWEST_RETRY {
                        (delay, last_failure) = (FIRST_RETRY, None);
                    }
                    failure
                }
                Err(failure) => failure,
            };
            match self.route() {
                None => return,
                // The failure was about settings that the user has since corrected.
                Some(newer) if newer != route => continue,
                Some(_) => {}
            }
            if last_failure.replace(failure.clone()).is_none_or(|last| last != failure) {
                tracing::info!("{} is out of reach: {failure}", route.describe());
            }
            let has_jobs = !self.state().jobs.is_empty();
            let wait = match failure.transient {
                true => delay,
                false if has_jobs => lasting_delay.min(FIRST_LASTING_FAILURE_RETRY * 8),
                false => lasting_delay,
            };
            lasting_delay =
                LASTING_FAILURE_RETRY.min(if failure.transient { lasting_delay } else { lasting_delay * 2 });
            self.context.emit(Event::HostOutOfReach { host: self.host, failure });
            let _ = tokio::time::timeout(wait, self.retry_now.notified()).await;
            delay = SLOWEST_RETRY.min(delay * 2);
        }
    }

    /// `None` once the host has been forgotten.
    fn route(&self) -> Option<Route> {
        let state = self.state();
        state.route.clone().filter(|_| !state.closing)
    }

    /// Takes on the jobs that only the host knows of. Whoever owns a host or has run a job
    /// there could have it name the job of anybody's run, so each waits until the database has answered.
    async fn adopt(&self, unknown: Vec<JobId>) {
        for job in unknown {
            let record = loop {
                match (self.context.look_up)(job, self.host).await {
                    Ok(record) => break record,
                    Err(_) => tokio::time::sleep(LOOK_UP_TIMEOUT).await,
                }
            };
            let adopted = match record {
                OnRecord::Placed => Job::unwanted(),
                OnRecord::Missing if job.attempt < CHECK_ATTEMPTS => {
                    Job { want: DesiredJob::Watched, released: false, is_unrecorded: true, ..Job::unwanted() }
                }
                OnRecord::Missing | OnRecord::Denied => Job { is_unverified: true, ..Job::unwanted() },
            };
            self.update(|state| {
                state.jobs.entry(job).or_insert(adopted);
            });
        }
    }

    /// Works with a connected agent until the connection ends, and says why it did.
    async fn serve(&self, AgentProcess { mut input, output, mut exit, .. }: AgentProcess) -> ConnectError {
        let mut frames = frame::Reader::new(output);
        let conversation = async {
            let greet = async {
                let (FromAgent::Hello { inventory, jobs }, _) = frames.next().await.ok()?? else {
                    return None;
                };
                if let Some(claim) = self.context.lease.claim {
                    frame::write(&mut input, &ToAgent::Epoch(claim), &[]).await.ok()?;
                }
                Some((inventory, jobs, clock_offset(&mut input, &mut frames).await?))
            };
            let Ok(Some((inventory, jobs, clock_offset))) =
                tokio::time::timeout(SILENCE_LIMIT * 2, greet).await
            else {
                return Ok(());
            };
            let unknown = jobs.iter().copied().filter(|job| !self.state().jobs.contains_key(job));
            // With the database down, the host's other jobs must go on being followed.
            let mut adoption = pin!(self.adopt(unknown.collect()).fuse());
            let _ = tokio::time::timeout(LOOK_UP_TIMEOUT, &mut adoption).await;
            self.update(|state| {
                (state.wants_inventory, state.heartbeat, state.last_seen) =
                    (false, None, LastSeen::default());
            });
            self.context.emit(Event::HostSeen { host: self.host, inventory, tried: Vec::new() });
            tokio::select! {
                result = receive(self, &mut frames, clock_offset) => result,
                () = Sender::new(self, input, HashSet::from_iter(jobs)).run() => Ok(()),
                result = adoption.then(|()| std::future::pending()) => result,
                () = self.hang_up.notified() => Err(anyhow::anyhow!("it has stopped answering")),
            }
        };
        let result = conversation.await;
        let said = exit.last_words().await;
        result
            .err()
            .map_or_else(|| openssh::explain(&said), |error| ConnectError::transient(format!("{error:#}")))
    }
}

/// The milliseconds to add to the host's times. It is the smallest correction that the quickest round
/// trip proves necessary, so clocks that agree are left alone.
async fn clock_offset(
    input: &mut Input,
    frames: &mut frame::Reader<impl AsyncRead + Unpin, FromAgent>,
) -> Option<i64> {
    let mut readings = Vec::new();
    while readings.len() < CLOCK_READINGS {
        let asked = fabrun_protocol::now();
        frame::write(input, &ToAgent::ReadClock, &[]).await.ok()?;
        let theirs = loop {
            if let (FromAgent::Clock(time), _) = frames.next().await.ok()?? {
                break time;
            }
        };
        let answered = fabrun_protocol::now().max(asked);
        readings.push((answered - asked, theirs.clamp(asked, answered) - theirs));
    }
    readings.into_iter().min().map(|(_, offset)| offset)
}
