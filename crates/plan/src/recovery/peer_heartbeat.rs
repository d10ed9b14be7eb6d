//! The peer heartbeat: how a gang renews its leases without the server, and finds missing nodes.
//!
//! Node 0, the leader, calls each follower once a beat. Its own lease runs from the latest call that all have
//! answered, and theirs end no later than its own. So once any node stops answering, every lease in the gang
//! ends within the timeout. Each time is on the clock of the node that holds it, and is counted from before a
//! message was sent, so no delay or clock offset can lengthen a lease.

use fabrun_protocol::Millis;
use serde::{Deserialize, Serialize};

pub const FOREVER: Millis = Millis::MAX;
/// Before any clock's start.
pub const NEVER: Millis = -1;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Call {
    pub sent_at: Millis,
    /// On the clock of the node that is called.
    pub lease_end: Millis,
    /// Node 0's job has succeeded, and it asks the others to continue without it.
    pub is_leaving: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Answer {
    pub sent_at: Millis,
    /// The `sent_at` of the latest call.
    pub call: Option<Millis>,
    /// The follower agrees to all later renewals, since its job or node 0's has succeeded.
    #[serde(rename = "is_excused")]
    pub has_left: bool,
    /// How much longer than the timeout this answer holds, since the gang has been told to end.
    pub grace: Millis,
}

#[derive(Clone, Copy)]
struct PeerState {
    answer: Option<Answer>,
    heard_at: Millis,
}

/// Node 0's side of the heartbeat.
pub struct Leader {
    timeout: Millis,
    /// One for each node, starting at node 1.
    peers: Vec<PeerState>,
    pub is_leaving: bool,
}

impl Leader {
    pub fn new(nodes: u32, timeout: Millis, now: Millis) -> Self {
        let peers = vec![PeerState { answer: None, heard_at: now }; nodes as usize - 1];
        Self { timeout, peers, is_leaving: false }
    }

    pub fn hear(&mut self, node: u32, answer: Answer, now: Millis) {
        // An old connection may deliver after a new one, and a lease that was given must stay counted.
        let is_newer = |peer: &&mut PeerState| {
            peer.answer.is_none_or(|known| {
                (known.sent_at, known.call, known.has_left, known.grace)
                    <= (answer.sent_at, answer.call, answer.has_left, answer.grace)
            })
        };
        if let Some(peer) = self.peers.get_mut((node as usize).wrapping_sub(1)).filter(is_newer) {
            *peer = PeerState { answer: Some(answer), heard_at: now };
        }
    }

    pub fn lease_end(&self) -> Millis {
        let end = |peer: &PeerState| match peer.answer {
            Some(Answer { has_left: true, .. }) => FOREVER,
            Some(Answer { call: Some(call), grace, .. }) => {
                call.saturating_add(self.timeout).saturating_add(grace)
            }
            _ => NEVER,
        };
        self.peers.iter().map(end).min().unwrap_or(FOREVER)
    }

    /// The call for each follower, with its node number.
    pub fn calls(&self, now: Millis) -> impl Iterator<Item = (u32, Call)> {
        let own_end = self.lease_end();
        (1..).zip(&self.peers).map(move |(node, peer)| {
            let lease_end = match (peer.answer, own_end) {
                (None, _) | (_, NEVER) => NEVER,
                (_, FOREVER) => FOREVER,
                (Some(answer), _) => answer.sent_at.saturating_add(own_end - peer.heard_at),
            };
            (node, Call { sent_at: now, lease_end, is_leaving: self.is_leaving })
        })
    }

    /// Whether this node has acknowledged all that the leader needs before it exits.
    pub fn has_acknowledged_exit(&self, node: u32) -> bool {
        self.has_left(node)
            || (!self.is_leaving
                && self.peers[node as usize - 1].answer.is_some_and(|answer| answer.grace > 0))
    }

    fn has_left(&self, node: u32) -> bool {
        self.peers[node as usize - 1].answer.is_some_and(|answer| answer.has_left)
    }

    pub fn unheard_since(&self, time: Millis) -> Vec<u32> {
        let silent = (1..).zip(&self.peers).filter(|(_, peer)| peer.heard_at <= time);
        silent.map(|(node, _)| node).filter(|node| !self.has_left(*node)).collect()
    }
}

/// The side of every node but node 0.
pub struct Follower {
    timeout: Millis,
    call: Option<Call>,
    heard_at: Millis,
    pub has_left: bool,
    pub grace: Millis,
}

impl Follower {
    pub fn new(timeout: Millis, now: Millis) -> Self {
        Self { timeout, call: None, heard_at: now, has_left: false, grace: 0 }
    }

    pub fn hear(&mut self, call: Call, now: Millis) {
        (self.call, self.heard_at) = (Some(call), now);
        self.has_left |= call.is_leaving;
    }

    pub fn answer(&self, now: Millis) -> Answer {
        let call = self.call.map(|call| call.sent_at);
        Answer { sent_at: now, call, has_left: self.has_left, grace: self.grace }
    }

    pub fn lease_end(&self) -> Millis {
        self.call.map_or(NEVER, |call| call.lease_end)
    }

    /// If this node stops answering now, every lease in the gang ends by this time.
    pub fn lease_bound(&self) -> Millis {
        match self.call {
            _ if self.has_left => FOREVER,
            Some(_) => self.heard_at + self.timeout + self.grace,
            None => NEVER,
        }
    }

    pub fn unheard_since(&self, time: Millis) -> Vec<u32> {
        Vec::from_iter((self.heard_at <= time && !self.has_left).then_some(0))
    }
}

/// Computes `JobState::gang_lease_left` for a job that ends at `now`.
pub fn lease_left(granted_until: Millis, now: Millis) -> Option<Millis> {
    (granted_until != FOREVER).then(|| (granted_until - now).max(0))
}
