//! The engine for hosts that run fabrun's own agent, each over one lasting connection.

mod link;
mod receive;
mod send;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use fabrun_protocol::agent::Limits;
use fabrun_protocol::job::JobId;
use fabrun_protocol::placement::HostId;
use fabrun_providers::{AgentProcess, ConnectError, Route};

pub use self::link::LastSeen;
use self::link::{Job, Link};
use crate::{Context, DesiredJob};

pub struct AgentEngine {
    context: Arc<Context>,
    links: HashMap<HostId, Arc<Link>>,
}

impl AgentEngine {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, links: HashMap::new() }
    }

    fn link(&mut self, host: HostId) -> &Arc<Link> {
        self.links.entry(host).or_insert_with(|| Arc::new(Link::new(host, self.context.clone())))
    }

    /// Connects to the host and keeps connecting. If it is waiting to try again, it tries now; if it
    /// is connected, it sends a fresh inventory.
    ///
    /// A recorded job on the host that is not wanted by then is killed, so say what is wanted first.
    pub fn connect(&mut self, host: HostId, route: Route) {
        let link = self.link(host);
        if link.update(|state| state.route.replace(route)).is_none() {
            crate::spawn_vital(link.clone().keep_connected());
        } else {
            link.prompt();
        }
    }

    /// Tells a rented node when to end itself, now or as soon as it is connected.
    pub fn limit(&mut self, host: HostId, limits: Limits) {
        let link = self.link(host);
        if link.state().limits != Some(limits) {
            link.update(|state| state.limits = Some(limits));
        }
    }

    /// Has the host try these addresses with each inventory, starting now.
    pub fn try_peers(&mut self, host: HostId, peers: Vec<IpAddr>) {
        self.link(host).update(|state| state.peers = peers);
    }

    /// Asks for one [`crate::Event::Measured`].
    pub fn measure(&mut self, host: HostId) {
        self.link(host).update(|state| state.wants_metrics = true);
    }

    /// Closes the connection, after any last orders.
    pub fn forget(&mut self, host: HostId) {
        if let Some(link) = self.links.remove(&host) {
            link.update(|state| state.closing = true);
            link.prompt();
        }
    }

    pub fn want(&mut self, host: HostId, job: JobId, want: DesiredJob) {
        self.link(host).update(|state| state.jobs.entry(job).or_insert_with(Job::unwanted).set(want));
    }

    /// Renews the job's lease at each heartbeat of its host, until it is to be killed.
    pub fn lease(&mut self, host: HostId, job: JobId) {
        self.link(host).update(|state| state.jobs.get_mut(&job).map(|job| job.is_leased = true));
    }

    pub fn last_seen(&self, host: HostId) -> Option<LastSeen> {
        Some(self.links.get(&host)?.state().last_seen)
    }

    /// Gives up a connection that has gone silent, and makes another.
    pub fn hang_up(&self, host: HostId) {
        self.links.get(&host).into_iter().for_each(|link| link.hang_up.notify_waiters());
    }

    /// The server has stored the job's end, or has given up on it, so the host may let it go.
    pub fn release(&mut self, host: HostId, job: JobId) {
        if let Some(link) = self.links.get(&host) {
            link.update(|state| state.jobs.get_mut(&job).map(Job::release));
        }
    }

    /// A stream to the job's SSH server (`relay`), or from its runner (`inspect`). It has a connection
    /// of its own, so that a large copy never
    /// holds up logs.
    pub fn open_stream(
        &self,
        role: &'static str,
        route: Option<Route>,
        host: HostId,
        job: JobId,
    ) -> impl Future<Output = Result<AgentProcess, ConnectError>> + use<> {
        let dialer = self.context.dialer.clone();
        async move {
            let route = route.ok_or_else(|| ConnectError::lasting("the host is no longer in a fleet"))?;
            dialer.dial(&route, role, &[host.to_string(), job.to_string()]).await
        }
    }
}
