//! Owns one job from its first order to its last byte of output. It needs nothing above it: the
//! agent, the SSH connection and the server may all come and go.

mod activity;
mod container;
mod lease;
mod mask;
mod notice;
mod remains;
mod spool;
mod vigil;
mod witness;

use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::Result;
pub use container::remove_orphans;
use fabrun_host::{private, socket};
use fabrun_protocol::agent::{SupervisorStatus, VERSION};
use fabrun_protocol::evidence::{MonitorConfig, NodeEvidence};
use fabrun_protocol::frame;
use fabrun_protocol::job::{Exit, JobSpec, JobState, Order, Phase, Start, Stop, StopCause};
use fabrun_protocol::now;
use fabrun_protocol::spool::INTERNAL;
pub use lease::since_boot;
pub use remains::clear_remains;
pub use spool::fetch_backlog;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use self::activity::Pulse;
use self::lease::Command;
use self::mask::Masker;
use self::spool::Spool;
use self::vigil::{Alert, Watch};
use self::witness::Witness;
use crate::folders::JobFolder;
use crate::rented;
use crate::runner::{self, Directive, Halt, Report, Reporter, Site};

const DISK_RETRY: Duration = Duration::from_secs(1);
/// For how long a hung job is kept for the rest of its gang to be inspected.
const INSPECTION_PATIENCE: Duration = Duration::from_secs(45);
const QUEUED_REPORTS: usize = 16;

pub async fn supervise(job: JobFolder) -> Result<()> {
    let control = UnixListener::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let (status, statuses) =
        watch::channel(SupervisorStatus { version: VERSION, ..SupervisorStatus::default() });
    let (order_sender, mut orders) = mpsc::unbounded_channel();
    tokio::spawn(accept_agents(socket::adopt(control)?, order_sender, statuses));
    let terminations = signal(SignalKind::terminate())?;
    // systemd sends this to a login's processes right after SIGTERM, and it must not cut the job's grace short.
    let _hangups = signal(SignalKind::hangup())?;
    let busy = rented::Busy::mark(&job.host);

    let mut supervisor = Supervisor {
        state: JobState::default(),
        directive: watch::Sender::default(),
        status,
        terminations,
        deadline: None,
        max_duration: None,
        guard: MonitorConfig::default(),
        witness: None,
        next_reading: None,
        watch: Watch::default(),
        masker: Masker::default(),
    };
    let mut spool = None;
    let first = orders.recv().await;
    let is_on_slurm = matches!(&first, Some(Order::Prepare(spec)) if spec.is_on_slurm);
    match (first, Spool::create(&job, !is_on_slurm)) {
        (Some(Order::Prepare(spec)), Ok(created)) => {
            supervisor.run(&job, *spec, orders, spool.insert(created)).await
        }
        (Some(Order::Prepare(_)), Err(error)) => {
            supervisor.state.end_with_error(format!("cannot write in {}: {error}", job.host.root.display()));
        }
        _ => supervisor.halt(Halt::Kill, StopCause::Ordered),
    }
    supervisor.finish(&job, spool, busy).await;
    Ok(())
}

pub fn store_status(job: &JobFolder, status: &SupervisorStatus) -> std::io::Result<()> {
    private::write(&job.final_status(), &serde_json::to_vec(status)?)
}

async fn accept_agents(
    listener: tokio::net::UnixListener,
    orders: mpsc::UnboundedSender<Order>,
    statuses: watch::Receiver<SupervisorStatus>,
) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(DISK_RETRY).await;
            continue;
        };
        let (reader, mut writer) = stream.into_split();
        let (orders, mut statuses) = (orders.clone(), statuses.clone());
        tokio::spawn(async move {
            let mut frames = frame::Reader::new(reader);
            while let Ok(Some((order, _))) = frames.next().await {
                let _ = orders.send(order);
            }
        });
        tokio::spawn(async move {
            loop {
                let status = statuses.borrow_and_update().clone();
                if frame::write(&mut writer, &status, &[]).await.is_err() || statuses.changed().await.is_err()
                {
                    return;
                }
            }
        });
    }
}

struct Supervisor {
    state: JobState,
    directive: watch::Sender<Directive>,
    status: watch::Sender<SupervisorStatus>,
    terminations: Signal,
    max_duration: Option<Duration>,
    deadline: Option<Instant>,
    guard: MonitorConfig,
    /// Set when the job is told to start.
    witness: Option<Witness>,
    next_reading: Option<Instant>,
    watch: Watch,
    masker: Masker,
}

impl Supervisor {
    async fn run(
        &mut self,
        job: &JobFolder,
        mut spec: JobSpec,
        mut orders: mpsc::UnboundedReceiver<Order>,
        spool: &mut Spool,
    ) {
        self.masker = Masker::new(&std::mem::take(&mut spec.secrets));
        self.state.run_name = Some(spec.run_name.clone());
        rented::note_lasting_folders(&job.host, &spec);
        self.max_duration = spec.max_duration_seconds.map(Duration::from_secs);
        self.guard = spec.monitor.clone().unwrap_or_default();
        match Watch::begin(&spec) {
            Ok(watch) => self.watch = watch,
            Err(error) => return self.state.end_with_error(format!("cannot join the roll call: {error}")),
        }
        let (sender, mut reports) = mpsc::channel(QUEUED_REPORTS);
        tokio::spawn(run_job(job.clone(), spec, self.directive.subscribe(), Reporter(sender)));
        let mut disk_retries = tokio::time::interval(DISK_RETRY);
        disk_retries.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                report = reports.recv() => match report {
                    Some((report, output)) => self.record(report, &output, spool),
                    None => return self.close_account(spool).await,
                },
                Some(order) = orders.recv() => self.obey(order),
                alert = self.watch.next() => match alert {
                    Alert::Notice => self.obey(Order::Preempt),
                    Alert::Overdue => self.obey(Order::Kill),
                    Alert::Change => {}
                    Alert::Resumed(pause) => self.deadline = self.deadline.map(|time| time + pause),
                },
                _ = self.terminations.recv() => self.obey(Order::Evict),
                () = sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() && !self.watch.is_suspended() => {
                    self.halt(Halt::Interrupt, StopCause::MaxDuration);
                }
                () = sleep_until(self.next_reading.unwrap_or_else(Instant::now)), if self.next_reading.is_some() => self.read_counters(),
                _ = disk_retries.tick(), if spool.has_backlog() => spool.flush(),
            }
            self.keep_watch();
            if self.state.stop.is_some() {
                self.state.stopped_at_offset.get_or_insert(spool.end());
            }
            let mut state = self.state.clone();
            state.warnings.extend(spool.warning());
            let status = SupervisorStatus {
                version: VERSION,
                state,
                spool_bytes: spool.len(),
                backlog_bytes: spool.served_bytes(),
            };
            self.status.send_if_modified(|known| std::mem::replace(known, status) != *known);
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Prepare(_) => {}
            Order::Start(start) => self.watch.hold(start),
            Order::Stop => self.halt(Halt::Interrupt, StopCause::Ordered),
            Order::Evict => self.halt(Halt::Interrupt, StopCause::Signalled),
            Order::Preempt => self.halt(Halt::Interrupt, StopCause::Preempted),
            Order::Warn => self.halt(Halt::Interrupt, StopCause::Warned),
            Order::Kill => self.halt(Halt::Kill, StopCause::Ordered),
            Order::Renew(heartbeat) => self.watch.tell(Command::Renew(heartbeat)),
            Order::Inspect => {
                self.note_stop(StopCause::Hung);
                self.watch.kill_at.get_or_insert(Instant::now() + INSPECTION_PATIENCE);
                self.directive.send_modify(|directive| directive.inspects = true);
            }
        }
    }

    fn start(&mut self, start: Start) {
        self.witness.get_or_insert_with(|| Witness::new(self.guard.clone()));
        self.directive.send_modify(|directive| {
            directive.start.get_or_insert(start);
        });
    }

    fn note_stop(&mut self, cause: StopCause) {
        self.deadline = None;
        if self.state.exit.is_none() {
            let stop = self.state.stop.get_or_insert(Stop { cause, at: now() });
            // A notice may come for several nodes at once, and each of them is to be replaced.
            if stop.cause == StopCause::Warned && matches!(cause, StopCause::Preempted | StopCause::Signalled)
            {
                stop.cause = cause;
            }
        }
        self.state.phase = Phase::Ending;
    }

    fn halt(&mut self, halt: Halt, cause: StopCause) {
        self.note_stop(cause);
        let is_warning = matches!(cause, StopCause::Signalled | StopCause::Preempted | StopCause::Warned);
        if halt == Halt::Interrupt {
            self.watch.allow_grace(is_warning);
        }
        if is_warning {
            self.watch.tell(Command::Warn);
        }
        self.directive.send_modify(|directive| {
            directive.is_warning |= is_warning && directive.halt.is_none();
            directive.halt = directive.halt.max(Some(halt));
        });
    }

    fn read_counters(&mut self) {
        let traffic = self.witness.as_ref().map(Witness::rdma_traffic).unwrap_or_default();
        (self.state.evidence.rdma_bytes, self.state.evidence.rdma_packets) = (traffic.bytes, traffic.packets);
        self.next_reading = Witness::pause(&self.state.evidence).map(|pause| Instant::now() + pause);
    }

    fn weigh(&mut self, evidence: NodeEvidence, spool: &mut Spool) {
        if evidence.tcp.is_some() && self.state.evidence.tcp.is_none() {
            self.note_ports(spool);
        }
        self.state.evidence = evidence;
        self.read_counters();
        // A job falls back as it starts, so it has nothing to save.
        if self.state.evidence.tcp.as_ref().is_some_and(|tcp| self.guard.stops(tcp)) {
            self.halt(Halt::Kill, StopCause::Fallback);
        }
    }

    fn note_ports(&self, spool: &mut Spool) {
        self.witness.iter().for_each(|witness| spool.append(INTERNAL, witness.account_of_ports().as_bytes()));
    }

    async fn close_account(&mut self, spool: &mut Spool) {
        self.masker.finish().into_iter().for_each(|(source, rest)| spool.append(source, &rest));
        self.read_counters();
        let was_signalled = self.state.stop.is_some_and(|stop| stop.cause == StopCause::Signalled);
        let has_failed = was_signalled || self.state.exit.as_ref().is_none_or(|exit| exit.code != Some(0));
        let Some(witness) = self.witness.as_ref().filter(|_| has_failed) else { return };
        // Dated back, since these came before the errors that they caused.
        let account = witness.account_of_failure(was_signalled).await;
        spool.append_at(witness.started_at_micros, INTERNAL, account.as_bytes());
        if self.state.evidence.tcp.is_none() && self.state.stop.is_none() {
            self.note_ports(spool);
        }
    }

    fn record(&mut self, report: Report, output: &[u8], spool: &mut Spool) {
        if let Report::Exited { .. } = report {
            self.keep_watch();
        }
        let (state, mask) = (&mut self.state, |text| self.masker.text(text));
        let (phase, detail) = match report {
            Report::Output(source) => {
                self.watch
                    .pulse
                    .iter_mut()
                    .filter(|_| source < INTERNAL)
                    .for_each(|pulse| pulse.hear(source, output));
                return spool.append(source, &self.masker.push(source, output));
            }
            Report::Image(image) => return state.image = Some(image),
            Report::Inspected(inspection) => return state.inspection = Some(inspection),
            Report::Evidence(evidence) => return self.weigh(*evidence, spool),
            Report::Warning(warning) => return state.warnings.push(mask(warning)),
            Report::Pulling(detail) => (Phase::Pulling, Some(mask(detail))),
            Report::Preparing(detail) => (Phase::Preparing, Some(detail)),
            Report::Ready { ports, working_dir } => {
                if let Err(error) = self.watch.listen(ports) {
                    self.record(Report::Failed(error), &[], spool);
                    return self.obey(Order::Kill);
                }
                (state.ports, state.working_dir) = (Some(ports), Some(working_dir));
                (Phase::Ready, None)
            }
            Report::Started => {
                state.started_at = Some(now());
                self.watch.pulse = Some(Pulse::new(&self.watch.terms));
                self.deadline = self.max_duration.map(|limit| Instant::now() + limit);
                (Phase::Running, None)
            }
            Report::Exited { code, process, failed_lines } => {
                state.failed_lines = failed_lines.into_iter().map(mask).collect();
                state.exit.get_or_insert(Exit { at: now(), code: Some(code), error: None, process });
                self.deadline = None;
                (Phase::Ending, None)
            }
            Report::Failed(error) => {
                state.exit.get_or_insert(Exit {
                    at: now(),
                    code: None,
                    error: Some(mask(error)),
                    process: None,
                });
                (Phase::Ending, None)
            }
        };
        if state.phase < Phase::Ending {
            (state.phase, state.detail) = (phase, detail);
        }
    }

    async fn finish(mut self, job: &JobFolder, mut spool: Option<Spool>, busy: Option<rented::Busy>) {
        self.end_watch().await;
        if self.state.stop.is_none() {
            self.state.end_with_error("the job's runner ended without a result");
        }
        (self.state.phase, self.state.detail) = (Phase::Ended, None);
        job.retire_work();
        drop(busy);
        let ended = |spool: Option<&Spool>, state| SupervisorStatus {
            version: VERSION,
            state,
            spool_bytes: spool.map_or(0, Spool::len),
            backlog_bytes: 0,
        };
        spool.iter_mut().for_each(Spool::close);
        // Before the backlog takes the room, so that the end is known even if the host restarts.
        if spool.as_ref().is_some_and(|spool| spool.served_bytes() > 0) {
            let mut status = ended(spool.as_ref(), self.state.clone());
            status.state.warnings.extend(spool.as_ref().and_then(Spool::loss));
            let _ = store_status(job, &status);
        }
        // On a full disk this process has the only copy, so it stays until the server has that.
        while job.path.exists() {
            spool.iter_mut().for_each(Spool::flush);
            let mut status = ended(spool.as_ref(), self.state.clone());
            status.backlog_bytes = spool.as_ref().map_or(0, Spool::served_bytes);
            if status.backlog_bytes == 0 {
                status.state.warnings.extend(spool.as_ref().and_then(Spool::loss));
                if store_status(job, &status).is_ok() {
                    return;
                }
            }
            self.status.send_replace(status);
            tokio::time::sleep(DISK_RETRY).await;
        }
    }
}

async fn run_job(job: JobFolder, spec: JobSpec, directives: watch::Receiver<Directive>, reporter: Reporter) {
    let run = async {
        let mounts = spec.required_mounts.clone();
        if !mounts.is_empty() {
            // A file server that is away blocks whoever looks at its mount.
            tokio::task::spawn_blocking(move || rented::check_mounts(&mounts)).await??;
        }
        match spec.container.clone() {
            Some(container) => container::run(&job, spec, container, directives, &reporter).await,
            None => {
                let site = if spec.in_image {
                    Site::in_image(&job, !spec.inputs.is_empty())
                } else {
                    Site::on_host(&job)
                }?;
                runner::run(spec, site, directives, &reporter).await
            }
        }
    };
    if let Err(error) = run.await {
        reporter.send(Report::Failed(format!("{error:#}"))).await;
    }
}
