//! The agent: passes the server's orders to supervisors, and their state and output back. All that it
//! knows is on disk or in a supervisor, so it can be killed and replaced at any moment.

mod fence;
mod follow;
mod launch;

use std::collections::HashMap;
use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use fabrun_host::inventory::{self, logind};
use fabrun_host::removal::remove_tree;
use fabrun_host::{private, socket};
use fabrun_protocol::agent::{BUSY_HEARTBEAT, FromAgent, GREETING, HEARTBEAT_SECONDS, ToAgent, VERSION};
use fabrun_protocol::frame::{self, Broadcast};
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::job::{JobId, JobState, Order};
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;

use self::fence::Fence;
pub use self::follow::watch_supervisor;
pub use self::launch::start_supervisor;
use crate::folders::{HostFolder, JobFolder};
use crate::supervisor::{self, since_boot};
use crate::{pod, rented};

const INVENTORY_INTERVAL: Duration = Duration::from_secs(60);
/// Small, so that a slow connection puts backpressure on the spool's reader.
const QUEUED_FRAMES: usize = 4;

/// Queues messages for the server.
#[derive(Clone)]
pub struct Outbox(mpsc::Sender<Vec<u8>>);

impl Outbox {
    pub fn to_stdout() -> Result<Self> {
        // std's own handle would scan every frame for line ends.
        let mut stdout = std::fs::File::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdout(), 3)?);
        writeln!(stdout, "{GREETING}{VERSION}")?;
        let (sender, mut frames) = mpsc::channel::<Vec<u8>>(QUEUED_FRAMES);
        std::thread::spawn(move || {
            while frames.blocking_recv().is_some_and(|frame| stdout.write_all(&frame).is_ok()) {}
        });
        Ok(Self(sender))
    }

    pub async fn send(&self, message: &impl serde::Serialize, payload: &[u8]) {
        // The main loop sees a closed connection too, and ends the agent.
        let _ = self.0.send(frame::encode(message, payload)).await;
    }
}

pub async fn serve(host: HostFolder) -> Result<()> {
    private::create_folder(&host.path())
        .with_context(|| format!("cannot create {}", host.path().display()))?;
    let _connected = pod::mark_server_connected(&host.root);
    let outbox = Outbox::to_stdout()?;
    let inventory = take_inventory(&host, &[]).await;
    let jobs = host.jobs().filter(JobFolder::has_supervisor).map(|job| job.id).collect();
    outbox.send(&FromAgent::Hello { inventory, jobs }, &[]).await;
    let is_busy = watch::Sender::new(false);
    tokio::spawn(send_heartbeats(is_busy.subscribe(), outbox.clone()));
    let peers = watch::Sender::default();
    tokio::spawn(maintain(host.clone(), peers.subscribe(), outbox.clone()));

    let mut agent = Agent { host, peers, outbox: outbox.clone(), jobs: HashMap::new() };
    let (mut messages, mut fence) = (frame::Reader::new(tokio::io::stdin()), None);
    loop {
        let next = tokio::select! {
            next = messages.next() => next?,
            () = outbox.0.closed() => None,
        };
        let Some((message, payload)) = next else { return Ok(()) };
        if let ToAgent::Epoch(claim) = message {
            fence = Some(Fence::raise(&agent.host.root, claim)?);
        }
        if let Some(fence) = &fence {
            fence.check()?;
        }
        let is_upload = matches!(message, ToAgent::Upload { .. });
        agent.handle(message, &payload).await;
        let has_job = is_upload || !agent.jobs.is_empty();
        is_busy.send_if_modified(|known| std::mem::replace(known, has_job) != has_job);
    }
}

async fn take_inventory(host: &HostFolder, peers: &[IpAddr]) -> Box<Inventory> {
    let (inventory, wrapper) =
        tokio::join!(inventory::collect(&host.root, peers), logind::outliving_logout());
    Box::new(Inventory { kills_jobs_at_logout: wrapper.is_none(), ..inventory })
}

/// Sends one as soon as a job arrives: the server's reply is the lease that the job needs to start.
async fn send_heartbeats(mut is_busy: watch::Receiver<bool>, outbox: Outbox) {
    loop {
        let pause =
            if *is_busy.borrow_and_update() { BUSY_HEARTBEAT as u64 } else { HEARTBEAT_SECONDS * 1000 };
        if let Ok(Err(_)) = tokio::time::timeout(Duration::from_millis(pause), is_busy.changed()).await {
            return;
        }
        outbox.send(&FromAgent::Heartbeat(since_boot()), &[]).await;
    }
}

/// Periodically prunes old files and containers, and sends a new inventory.
async fn maintain(host: HostFolder, mut peers: watch::Receiver<Vec<IpAddr>>, outbox: Outbox) {
    loop {
        let (to_sweep, to_prune) = (host.clone(), host.clone());
        tokio::spawn(async move { supervisor::remove_orphans(&to_sweep).await });
        tokio::task::spawn_blocking(move || to_prune.prune());
        let _ = tokio::time::timeout(INVENTORY_INTERVAL, peers.changed()).await;
        let tried = peers.borrow_and_update().clone();
        let inventory = take_inventory(&host, &tried).await;
        outbox.send(&FromAgent::Inventory { inventory, tried }, &[]).await;
    }
}

enum Tracked {
    /// Orders go to its supervisor through here.
    Followed(mpsc::UnboundedSender<Order>, AbortHandle),
    /// It could not be given a supervisor, and the server has been told.
    Refused,
}

struct Agent {
    host: HostFolder,
    /// Any change, even to the same addresses, asks for an inventory.
    peers: watch::Sender<Vec<IpAddr>>,
    outbox: Outbox,
    jobs: HashMap<JobId, Tracked>,
}

impl Agent {
    fn order(&self, job: JobId, order: Order) {
        if let Some(Tracked::Followed(orders, _)) = self.jobs.get(&job) {
            // A job that has ended needs no more orders.
            let _ = orders.send(order);
        }
    }

    async fn handle(&mut self, message: ToAgent, payload: &[u8]) {
        let (job, result) = match message {
            ToAgent::ReadClock => {
                return self.outbox.send(&FromAgent::Clock(fabrun_protocol::now()), &[]).await;
            }
            ToAgent::Epoch(_) => return,
            ToAgent::Refresh => return self.peers.send_modify(|_| ()),
            ToAgent::Peers(peers) => return drop(self.peers.send_replace(peers)),
            ToAgent::Measure => {
                let outbox = self.outbox.clone();
                tokio::spawn(async move {
                    outbox.send(&FromAgent::Metrics(inventory::metrics::measure().await), &[]).await
                });
                return;
            }
            ToAgent::Limits(limits) => {
                if let Err(error) = rented::store_limits(&self.host, limits) {
                    // The server reports this error, and sends the limits again when it reconnects.
                    eprintln!("cannot store this node's `ttl` and `idle_duration`: {error}");
                    std::process::exit(1);
                }
                return;
            }
            ToAgent::Remove { job } => {
                self.jobs.remove(&job);
                let _ = remove_tree(&self.host.job(job).path);
                return;
            }
            ToAgent::Upload { job, .. } | ToAgent::Launch { job } if self.jobs.contains_key(&job) => return,
            ToAgent::Follow { job, .. } if matches!(self.jobs.get(&job), Some(Tracked::Refused)) => return,
            ToAgent::Upload { job, index, offset } => {
                (job, launch::store_input(&self.host.job(job), index, offset, payload))
            }
            ToAgent::Launch { job } => {
                let wrapper = logind::outliving_logout().await.unwrap_or_default();
                (job, launch::start_supervisor(&self.host.job(job), wrapper))
            }
            ToAgent::Follow { job, offset } => {
                let (orders, receiver) = mpsc::unbounded_channel();
                let task =
                    tokio::spawn(follow::follow(self.host.job(job), offset, receiver, self.outbox.clone()));
                if let Some(Tracked::Followed(_, earlier)) =
                    self.jobs.insert(job, Tracked::Followed(orders, task.abort_handle()))
                {
                    earlier.abort();
                }
                return;
            }
            ToAgent::Prepare(spec) => match Broadcast::decode(payload) {
                Ok(roster) => return self.order(spec.id, Order::Prepare(spec.with_roster(roster).into())),
                Err(error) => (spec.id, Err(error.into())),
            },
            ToAgent::Start { job } => match Broadcast::decode(payload) {
                Ok(start) => return self.order(job, Order::Start(start)),
                Err(error) => (job, Err(error.into())),
            },
            ToAgent::Order { job, order } => return self.order(job, order),
        };
        if let Err(error) = result {
            self.jobs.insert(job, Tracked::Refused);
            let mut state = JobState::default();
            state.end_with_error(format!("{error:#}"), fabrun_protocol::now());
            self.outbox.send(&FromAgent::State { job, state: Box::new(state) }, &[]).await;
        }
    }
}

pub async fn relay(job: JobFolder, socket_name: &str) -> Result<()> {
    let stream = socket::connect(&job.shared().join(socket_name)).context("the job is not running")?;
    let (mut from_job, mut to_job) = stream.into_split();
    let (mut stdin, mut stdout) = (tokio::io::stdin(), tokio::io::stdout());
    stdout.write_all(format!("{GREETING}{VERSION}\n").as_bytes()).await?;
    tokio::select! {
        copied = tokio::io::copy(&mut stdin, &mut to_job) => copied?,
        copied = tokio::io::copy(&mut from_job, &mut stdout) => copied?,
    };
    Ok(stdout.flush().await?)
}
