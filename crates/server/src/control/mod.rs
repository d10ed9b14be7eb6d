//! The control loop. Every request and event changes the state in memory and then calls
//! [`Controller::settle`], which decides, records and only then acts. A new server loads the
//! records and calls the same function, so recovery is the everyday path.

mod allocations;
mod check;
mod diagnoses;
mod fleet_difference;
mod fleet_view;
mod fleets;
mod hosts;
mod metrics;
mod ownership;
mod planning;
mod queue;
mod recovery;
mod rentals;
pub mod restore;
mod run;
pub mod run_events;
mod run_fabric;
mod run_list;
mod run_view;
mod runs;
mod sampling;
mod standings;
mod unrecorded;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use fabrun_engines::schedulers::{SchedulerEngine, slurm};
use fabrun_engines::{AgentEngine, Context, Event, LogFolder, spawn_vital};
use fabrun_protocol::api::RunView;
use fabrun_protocol::placement::HostId;
use fabrun_providers::Dialer;
use fabrun_spec::{Backend, ServerConfig};
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc, watch};
use uuid::Uuid;

use self::allocations::{Allocation, Purpose};
use self::check::Check;
use self::fleets::Fleet;
use self::hosts::Host;
use self::recovery::Again;
use self::rentals::Tended;
use self::run::Run;
pub use self::run_list::RunPage;
use self::sampling::Sampling;
use crate::diagnosis::Case;
use crate::home::Home;
use crate::provisioning::Sessions;
use crate::store::{NodeConditions, RunRecord, Store};
use crate::uploads;

/// Backs events up: it retries failed writes, and ends waits that have a time limit.
const TICK: Duration = Duration::from_secs(2);
const EVENTS_AT_ONCE: usize = 4096;

/// The unfinished runs as last recorded, readable without waiting for the controller.
type Board = Arc<RwLock<HashMap<Uuid, Arc<RunView>>>>;

/// Work that takes too long to do while holding the controller.
enum Errand {
    CloudFleet(Uuid),
    /// Of the fleet with this name.
    Check(String),
    Diagnosis(Box<Case>),
    Resubmission(Box<(RunRecord, Again)>),
    Alarm(Uuid, Instant),
}

pub struct Controller {
    home: Home,
    config: Arc<ServerConfig>,
    store: Arc<Store>,
    dialer: Arc<Dialer>,
    engine: AgentEngine,
    schedulers: SchedulerEngine,
    logs: Arc<LogFolder>,
    board: Board,
    settled: watch::Sender<()>,
    fleets: BTreeMap<String, Fleet>,
    /// Every fleet's hosts, and this machine once it has been needed.
    hosts: HashMap<HostId, Host>,
    /// By the id in their tags.
    rentals: BTreeMap<Uuid, Tended>,
    /// By the run or the check that each is for.
    allocations: HashMap<Uuid, Allocation>,
    standings: HashMap<HostId, NodeConditions>,
    /// Each fleet's latest.
    checks: HashMap<String, Check>,
    errands: mpsc::UnboundedSender<Errand>,
    sessions: Arc<Sessions>,
    runs: HashMap<Uuid, Run>,
    unrecorded: HashMap<Uuid, unrecorded::Unrecorded>,
    /// Also the owners of allocations that are not runs, or no longer.
    unsettled_runs: BTreeSet<Uuid>,
    queue_may_move: bool,
    /// Hosts that have come back or changed their addresses, since the last batch of events.
    arrivals: Vec<HostId>,
    sampling: Sampling,
}

/// The shared handle on the controller.
#[derive(Clone)]
pub struct Control {
    controller: Arc<Mutex<Controller>>,
    pub store: Arc<Store>,
    pub dialer: Arc<Dialer>,
    pub logs: Arc<LogFolder>,
    login_agents: Arc<slurm::LoginAgents>,
    sessions: Arc<Sessions>,
    board: Board,
    settled: watch::Sender<()>,
}

impl Control {
    pub async fn start(home: Home, store: Arc<Store>) -> Result<Self> {
        let config = Arc::new(home.config()?);
        let dialer = Arc::new(Dialer::new(home.local_agent(), home.known_hosts()));
        let logs = Arc::new(LogFolder::new(home.logs()));
        let (event_sender, events) = mpsc::unbounded_channel();
        let (board, settled) = (Board::default(), watch::Sender::default());
        let sessions = Arc::new(Sessions::new(store.server_id().await?, home.prices()));
        let (errands, mut waiting_errands) = mpsc::unbounded_channel();
        let records = store.clone();
        let context = Arc::new(Context {
            dialer: dialer.clone(),
            logs: logs.clone(),
            uploads: home.uploads(),
            lease: store.lease.clone(),
            look_up: Box::new(move |job, host| {
                let store = records.clone();
                Box::pin(async move { store.look_up(job, host).await })
            }),
            events: event_sender,
        });
        let mut controller = Controller {
            engine: AgentEngine::new(context.clone()),
            schedulers: SchedulerEngine::new(context),
            allocations: HashMap::new(),
            home,
            config,
            store: store.clone(),
            dialer: dialer.clone(),
            logs: logs.clone(),
            board: board.clone(),
            settled: settled.clone(),
            fleets: BTreeMap::new(),
            hosts: HashMap::new(),
            rentals: BTreeMap::new(),
            standings: store.standings().await?,
            checks: HashMap::new(),
            errands,
            sessions: sessions.clone(),
            runs: HashMap::new(),
            unrecorded: HashMap::new(),
            unsettled_runs: BTreeSet::new(),
            queue_may_move: true,
            arrivals: Vec::new(),
            sampling: Sampling::default(),
        };
        controller.restore().await?;
        let control = Self {
            login_agents: controller.schedulers.login_agents.clone(),
            controller: Arc::new(Mutex::new(controller)),
            store,
            dialer,
            logs,
            sessions,
            board,
            settled,
        };
        spawn_vital(control.clone().follow_events(events));
        let employer = control.clone();
        spawn_vital(async move {
            while let Some(errand) = waiting_errands.recv().await {
                match errand {
                    Errand::CloudFleet(id) => spawn_vital(employer.clone().work_on_rental(id)),
                    Errand::Check(fleet) => spawn_vital(employer.clone().work_on_check(fleet)),
                    Errand::Diagnosis(case) => spawn_vital(employer.clone().work_on_diagnosis(*case)),
                    Errand::Resubmission(own) => {
                        spawn_vital(employer.clone().work_on_resubmission(own.0, own.1))
                    }
                    Errand::Alarm(id, at) => spawn_vital(employer.clone().ring_alarm(id, at)),
                };
            }
        });
        Ok(control)
    }

    async fn follow_events(self, mut events: mpsc::UnboundedReceiver<Event>) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut batch = Vec::new();
        loop {
            let is_tick = tokio::select! {
                1.. = events.recv_many(&mut batch, EVENTS_AT_ONCE) => false,
                _ = ticks.tick() => true,
            };
            let mut controller = self.controller.lock().await;
            controller.queue_may_move |= is_tick;
            for event in batch.drain(..) {
                match event {
                    Event::HostSeen { host, inventory, tried } => {
                        controller.host_seen(host, *inventory, tried)
                    }
                    Event::Allocation { id, news } => controller.allocation_changed(id, news).await,
                    Event::Measured { host, metrics } => controller.host_measured(host, metrics),
                    Event::HostOutOfReach { host, failure } => controller.host_out_of_reach(host, failure),
                    Event::Job { job, state } => controller.job_changed(job, *state),
                    Event::Unrecorded { host, job, state } => {
                        controller.unrecorded_job_changed(host, job, *state)
                    }
                    Event::LogStalled { job, why } => controller.log_stalled(job, why),
                }
            }
            controller.welcome_arrivals().await;
            if is_tick {
                controller.sample_usage();
                let watched = Vec::from_iter(controller.unrecorded.keys().copied());
                controller.unsettled_runs.extend(watched);
            }
            controller.settle().await;
        }
    }

    pub fn server_id(&self) -> Uuid {
        self.sessions.server
    }

    pub async fn read(&self) -> tokio::sync::MutexGuard<'_, Controller> {
        self.controller.lock().await
    }

    pub async fn fresh_config(&self) -> Result<Arc<ServerConfig>> {
        let mut controller = self.read().await;
        controller.refresh_config()?;
        Ok(controller.config.clone())
    }

    /// Runs `change` to its end, even if the client that asked for it goes away.
    pub async fn change<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        change: impl FnOnce(OwnedMutexGuard<Controller>) -> F,
    ) -> Result<T> {
        spawn_vital(change(self.controller.clone().lock_owned().await)).await?
    }

    /// Waits until `condition` holds, for at most `timeout`.
    pub async fn wait_until(&self, timeout: Duration, condition: impl Fn(&Controller) -> bool) {
        let mut settled = self.settled.subscribe();
        let wait = async { while !condition(&*self.read().await) && settled.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(timeout, wait).await;
    }

    pub fn unfinished_runs(&self) -> Vec<Arc<RunView>> {
        self.board.read().expect("no holder of this lock panics").values().cloned().collect()
    }

    pub fn has_runs(&self) -> bool {
        !self.board.read().expect("no holder of this lock panics").is_empty()
    }

    /// The run with this id, or the latest with this name.
    pub async fn find_run(&self, name_or_id: &str) -> Result<Option<Arc<RunView>>> {
        let board = || self.board.read().expect("no holder of this lock panics");
        // An id comes first, since a name may look like one.
        if let Ok(id) = name_or_id.parse::<Uuid>() {
            let unfinished = board().get(&id).cloned();
            if let Some(run) = unfinished {
                return Ok(Some(run));
            }
            if let Some(run) = self.store.finished_run(&id.to_string()).await?.filter(|run| run.id == id) {
                return Ok(Some(Arc::new(run)));
            }
        }
        let unfinished = board().values().find(|run| run.name == name_or_id).cloned();
        match unfinished {
            Some(run) => Ok(Some(run)),
            None => Ok(self.store.finished_run(name_or_id).await?.map(Arc::new)),
        }
    }

    /// Lets the change in progress finish, and starts no other.
    pub async fn close(&self) {
        std::mem::forget(self.controller.lock().await);
    }
}

impl Controller {
    async fn restore(&mut self) -> Result<()> {
        for record in self.store.fleets().await? {
            let routes = self.routes_of(&record)?;
            self.adopt_fleet(record, routes);
        }
        for record in self.store.rentals().await? {
            self.adopt_rental(record);
        }
        for record in self.store.unfinished_runs().await? {
            self.note_missed_hosts(record.past.last().map_or(&[], |last| &last.blames));
            self.adopt_run(Run::restored(record));
        }
        self.refresh_config()?;
        for record in self.store.allocations().await? {
            if let Some(run) = self.runs.get_mut(&record.owner).filter(|run| !run.has_spent(record.id)) {
                run.eviction.clone_from(&record.eviction);
            }
            self.adopt_allocation(record, true);
        }
        self.forget_old_standings().await?;
        self.prune_uploads();
        // After a restore, this machine may have jobs that no record leads to.
        let local_jobs = self
            .home
            .local_agent()
            .join(fabrun_protocol::allocation::host_folder(fabrun_protocol::placement::LOCAL_HOST));
        if std::fs::read_dir(local_jobs).is_ok_and(|mut jobs| jobs.next().is_some()) {
            self.know_local_host();
        }
        // Hosts are connected only once their jobs are wanted, since unwanted ones are killed.
        for id in std::mem::take(&mut self.unsettled_runs) {
            self.settle_run(id).await?;
        }
        for id in self.hosts.keys().copied().collect::<Vec<_>>() {
            self.connect(id);
        }
        Ok(())
    }

    async fn settle(&mut self) {
        if !self.store.lease.is_held() {
            return self.settled.send_replace(());
        }
        let (mut unrecorded, mut last_error) = (BTreeSet::new(), None);
        while self.queue_may_move || !self.unsettled_runs.is_empty() || self.tend_rentals().await {
            if std::mem::take(&mut self.queue_may_move) {
                self.move_queue();
            }
            for id in std::mem::take(&mut self.unsettled_runs) {
                if let Err(error) = self.settle_run(id).await {
                    last_error = Some((id, error));
                    unrecorded.insert(id);
                }
            }
        }
        if let Some((id, error)) = last_error {
            let others = unrecorded.len() - 1;
            tracing::error!(
                "run {id} and {others} others cannot be recorded, and will be tried again: {error:#}"
            );
        }
        self.tend_checks();
        self.unsettled_runs = unrecorded;
        self.settled.send_replace(());
    }

    pub fn prune_uploads(&self) {
        if self.store.lease.is_held() {
            uploads::prune(&self.home.uploads(), self.runs.values().flat_map(Run::uploads));
        }
    }

    /// Rereads `config.yml`, so that an edit needs no restart.
    fn refresh_config(&mut self) -> Result<()> {
        let mut config = self.home.config()?;
        config.agent_dir = self.agent_dir_to_use(config.agent_dir)?;
        self.config = Arc::new(config);
        self.dialer.use_config(self.config.clone());
        Ok(())
    }

    /// A change waits until no job is in the old folder, since an agent in the new one would take it for lost.
    fn agent_dir_to_use(&mut self, wanted: Option<String>) -> Result<Option<String>> {
        let note = self.home.agent_dir_in_use();
        let in_use: Option<Option<String>> =
            std::fs::read(&note).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let uses_it = |run: &Run| match run.record.backend {
            Backend::Local | Backend::Kubernetes => false,
            backend => backend == Backend::Slurm || run.record.attempt.is_some(),
        };
        match in_use {
            Some(old) if old == wanted || self.runs.values().any(uses_it) || !self.unrecorded.is_empty() => {
                return Ok(old);
            }
            Some(_) => self.log_in_again(),
            None => {}
        }
        fabrun_host::private::write(&note, &serde_json::to_vec(&wanted)?)?;
        Ok(wanted)
    }
}
