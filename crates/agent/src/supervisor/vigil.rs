//! The supervisor's part in recovery: its lease, the job's activity, and warnings of preemption.

use std::net::{IpAddr, TcpListener};
use std::time::Duration;

use fabrun_protocol::job::{JobSpec, Ports, Start, StopCause};
use fabrun_protocol::watchdog::WatchdogConfig;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use super::activity::Pulse;
use super::lease::{Command, Lease, Parting};
use super::{Supervisor, notice};
use crate::runner::Halt;

/// For `stop_duration: off`.
const LONGEST_GRACE_SECONDS: u64 = 3600;

#[derive(Default)]
pub struct Watch {
    pub terms: WatchdogConfig,
    address: Option<IpAddr>,
    stop_grace_seconds: Option<u64>,
    /// Whether its success ends the gang.
    decides_the_end: bool,
    pub lease: Option<Lease>,
    /// The order to start, while the job has no lease yet.
    held_start: Option<Start>,
    /// Set once the job has started.
    pub pulse: Option<Pulse>,
    next_pulse: Option<Instant>,
    notice: Option<JoinHandle<()>>,
    /// When a hung job is killed with no further order.
    pub kill_at: Option<Instant>,
    /// On Slurm, which sends SIGTSTP ahead of suspending a job, and SIGCONT as it resumes it.
    suspensions: Option<Signal>,
    resumptions: Option<Signal>,
    suspended_at: Option<Instant>,
}

pub enum Alert {
    Notice,
    Overdue,
    /// The lease's news or the job's activity may have changed.
    Change,
    /// After being suspended for this long.
    Resumed(Duration),
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

async fn changed<T>(news: Option<&mut watch::Receiver<T>>) {
    if let Some(news) = news
        && news.changed().await.is_ok()
    {
        return;
    }
    std::future::pending().await
}

impl Watch {
    pub fn begin(spec: &JobSpec) -> std::io::Result<Self> {
        let keep = |(terms, key): (_, &str)| Lease::keep(spec.id, terms, key);
        let on_slurm = |number| spec.is_on_slurm.then(|| signal(SignalKind::from_raw(number))).transpose();
        let (cloud, warn_at) = (spec.watchdog.spot_of, spec.watchdog.warn_at);
        Ok(Self {
            suspensions: on_slurm(nix::libc::SIGTSTP)?,
            resumptions: on_slurm(nix::libc::SIGCONT)?,
            lease: spec.watchdog.peer_heartbeat.zip(spec.peer_key.as_deref()).map(keep).transpose()?,
            notice: match (cloud, warn_at) {
                (Some(cloud), _) => Some(tokio::spawn(notice::wait(cloud))),
                (None, time) => time.map(|time| tokio::spawn(notice::wait_until(time))),
            },
            address: Some(spec.address),
            decides_the_end: spec.watchdog.ends_with_master && spec.id.rank == 0,
            stop_grace_seconds: spec.stop_grace_seconds,
            terms: spec.watchdog.clone(),
            ..Self::default()
        })
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended_at.is_some()
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Alert {
        tokio::select! {
            biased;
            Some(()) = async { self.suspensions.as_mut()?.recv().await } => {
                (self.suspended_at, self.next_pulse) = (self.suspended_at.or(Some(Instant::now())), None);
                self.tell(Command::Suspend);
                Alert::Change
            }
            Some(()) = async { self.resumptions.as_mut()?.recv().await } => {
                // Slurm also sends it ahead of SIGTERM.
                let Some(since) = self.suspended_at.take() else { return Alert::Change };
                self.pulse.iter_mut().for_each(|pulse| pulse.skip(since.elapsed()));
                self.tell(Command::Resume);
                Alert::Resumed(since.elapsed())
            }
            Some(_) = async { Some(self.notice.as_mut()?.await) } => {
                self.notice = None;
                Alert::Notice
            }
            () = until(self.kill_at) => {
                self.kill_at = None;
                Alert::Overdue
            }
            () = until(self.next_pulse) => Alert::Change,
            () = changed(self.lease.as_mut().map(|lease| &mut lease.news)) => Alert::Change,
        }
    }

    pub fn tell(&self, command: Command) {
        if let Some(lease) = &self.lease {
            lease.tell(command);
        }
    }

    /// A worker often exits at once while rank 0 saves, and with no server that would end rank 0's lease.
    pub fn allow_grace(&self, is_warning: bool) {
        let seconds = self.terms.warned_grace_seconds.filter(|_| is_warning).or(self.stop_grace_seconds);
        self.tell(Command::AllowGrace(seconds.unwrap_or(LONGEST_GRACE_SECONDS).max(1) as i64 * 1000));
    }

    pub fn listen(&self, ports: Ports) -> Result<(), String> {
        let Some(address) = self.address.zip(ports.peer_heartbeat) else { return Ok(()) };
        let listener = TcpListener::bind(address)
            .map_err(|error| format!("cannot listen on port {}: {error}", address.1))?;
        self.tell(Command::Listen(listener));
        Ok(())
    }

    pub fn hold(&mut self, start: Start) {
        start.peer_heartbeat.into_iter().for_each(|address| self.tell(Command::Join(address)));
        self.held_start = Some(start);
    }
}

impl Supervisor {
    /// Acts on the lease's news, and brings the state up to date.
    pub(super) fn keep_watch(&mut self) {
        let news = self.watch.lease.as_ref().map(|lease| lease.news.borrow().clone());
        if let Some(start) =
            self.watch.held_start.take_if(|_| news.as_ref().is_none_or(|news| news.may_start))
        {
            self.watch.tell(Command::Arm);
            self.start(start);
        }
        let (news, halt) = (news.unwrap_or_default(), self.directive.borrow().halt);
        if news.has_expired && halt != Some(Halt::Kill) {
            self.halt(Halt::Kill, StopCause::LeaseExpired);
        } else if news.is_warned && halt.is_none() {
            self.halt(Halt::Interrupt, StopCause::Warned);
        } else if news.has_ended && halt.is_none() && self.state.exit.is_none() {
            self.halt(Halt::Interrupt, StopCause::Ordered);
        }
        self.state.unheard = news.unheard;
        if let Some(pulse) = self.watch.pulse.as_mut().filter(|_| self.watch.suspended_at.is_none()) {
            (self.state.activity, self.watch.next_pulse) = pulse.read();
        }
    }

    pub(super) async fn end_watch(&mut self) {
        self.state.activity.highest_step = self.watch.pulse.as_ref().and_then(|pulse| pulse.highest_step);
        if let Some(lease) = self.watch.lease.take() {
            let has_succeeded = self.state.stop.is_none()
                && self.state.exit.as_ref().is_some_and(|exit| exit.code == Some(0));
            let is_orderly =
                self.state.started_at.is_some() && self.directive.borrow().halt == Some(Halt::Interrupt);
            // After a failure, leases end by themselves, and the server kills what would hold up a restart.
            let has_failed = !has_succeeded && self.state.stop.is_none() && self.state.started_at.is_some();
            let is_leased = self.watch.terms.peer_heartbeat.is_some_and(|terms| terms.is_leased);
            if (has_failed && !is_leased) || (has_succeeded && self.watch.decides_the_end) {
                lease.tell(Command::End);
            }
            let parting = match (has_succeeded, is_orderly) {
                (true, _) => Parting::Success,
                (_, true) => Parting::Orderly,
                _ => Parting::Abrupt,
            };
            let testimony = lease.close(parting).await;
            (self.state.unheard, self.state.gang_lease_left) = (testimony.unheard, testimony.gang_lease_left);
        }
    }
}
