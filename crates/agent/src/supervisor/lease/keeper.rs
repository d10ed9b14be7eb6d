//! The lease's thread.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use fabrun_plan::recovery::peer_heartbeat::{Follower, Leader, NEVER, lease_left};
use fabrun_protocol::Millis;
use fabrun_protocol::agent::BEAT;
use fabrun_protocol::job::JobId;
use fabrun_protocol::watchdog::PeerHeartbeat;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::line::{self, Event, Line, Word};
use super::{Command, News, Parting, Testimony, since_boot};
use crate::supervisor::remains;

/// Between looks at the clock, which may jump when the host wakes.
const LOOK: Duration = Duration::from_millis(200);
const PARTING_PATIENCE: Duration = Duration::from_secs(2);
/// A job often fails for the lack of a peer well before the timeout, so its last word needs less.
const MISSED_AT_THE_END: Millis = 3 * BEAT;

enum Side {
    Leader(Leader),
    Follower(Follower),
}

pub struct Keeper {
    job: JobId,
    terms: PeerHeartbeat,
    password: String,
    side: Side,
    /// Where rank 0 listens, and since when this node has taken part.
    joined: Option<(SocketAddr, Millis)>,
    lines: HashMap<u32, Line>,
    events: mpsc::UnboundedSender<Event>,
    lease_end: Millis,
    is_armed: bool,
    is_suspended: bool,
    news: News,
}

impl Keeper {
    pub async fn run(
        job: JobId,
        terms: PeerHeartbeat,
        password: String,
        publisher: watch::Sender<News>,
        mut commands: mpsc::UnboundedReceiver<Command>,
        mut closed: oneshot::Receiver<Parting>,
    ) -> Testimony {
        let side = match job.rank {
            0 => Side::Leader(Leader::new(terms.nodes, terms.timeout, since_boot())),
            _ => Side::Follower(Follower::new(terms.timeout, since_boot())),
        };
        let ((events, mut arrivals), news) = (mpsc::unbounded_channel(), publisher.borrow().clone());
        let mut keeper = Self {
            job,
            terms,
            password,
            side,
            joined: None,
            lines: HashMap::new(),
            events,
            lease_end: NEVER,
            is_armed: false,
            is_suspended: false,
            news,
        };
        let [mut beats, mut looks] = [Duration::from_millis(BEAT as u64), LOOK].map(interval);
        [&mut beats, &mut looks]
            .into_iter()
            .for_each(|own| own.set_missed_tick_behavior(MissedTickBehavior::Delay));
        let parting = loop {
            tokio::select! {
                biased;
                Some(command) = commands.recv() => keeper.obey(command),
                parting = &mut closed => break parting.unwrap_or(Parting::Abrupt),
                _ = beats.tick() => keeper.beat(),
                _ = looks.tick() => {}
                // A large gang's answers are weighed together, at the next look.
                Some(event) = arrivals.recv() => {
                    keeper.take_in(event);
                    continue;
                }
            }
            keeper.look();
            // The supervisor must know why, before it sees its job die.
            publisher.send_if_modified(|known| std::mem::replace(known, keeper.news.clone()) != keeper.news);
            if keeper.news.has_expired {
                remains::kill_marked(job);
            }
        };
        let unheard = keeper.unheard_for(MISSED_AT_THE_END);
        if parting != Parting::Abrupt || keeper.news.has_ended {
            let _ = timeout(PARTING_PATIENCE, keeper.part(parting, &mut arrivals)).await;
        }
        let vouched_until = match &keeper.side {
            Side::Leader(caller) => caller.lease_end(),
            Side::Follower(answerer) => answerer.vouches_until(),
        };
        Testimony { unheard, gang_lease_left: lease_left(vouched_until, since_boot()) }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Listen(listener) => {
                if let Ok(listener) = listener.set_nonblocking(true).and_then(|()| listener.try_into()) {
                    tokio::spawn(line::accept(listener, self.password.clone(), self.events.clone()));
                }
            }
            Command::Join(address) => {
                self.joined.get_or_insert((address, since_boot()));
                self.beat();
            }
            Command::Renew(heartbeat) => self.lease_end = self.lease_end.max(heartbeat + self.terms.timeout),
            Command::Arm => self.is_armed = self.terms.is_leased,
            Command::AllowGrace(grace) => {
                if let Side::Follower(answerer) = &mut self.side {
                    answerer.grace = answerer.grace.max(grace);
                }
                self.speak();
            }
            Command::Warn => self.warn(),
            Command::End => self.end(),
            Command::Suspend => self.is_suspended = true,
            Command::Resume => {
                self.is_suspended = false;
                self.lease_end = self.lease_end.max(since_boot() + self.terms.timeout);
                self.joined = self.joined.map(|(address, _)| (address, since_boot()));
            }
        }
    }

    fn warn(&mut self) {
        if !std::mem::replace(&mut self.news.is_warned, true) {
            self.speak();
        }
    }

    fn end(&mut self) {
        if !std::mem::replace(&mut self.news.has_ended, true) {
            self.speak();
        }
    }

    fn beat(&mut self) {
        if let (Side::Follower(_), Some((address, _))) = (&self.side, self.joined)
            && self.lines.get(&0).is_none_or(Line::is_closed)
        {
            self.lines.insert(0, line::open(address, &self.password, self.job.rank, self.events.clone()));
        }
        self.speak();
    }

    fn speak(&self) {
        let (now, word) = (
            since_boot(),
            Word { call: None, answer: None, is_warned: self.news.is_warned, has_ended: self.news.has_ended },
        );
        let send = |rank, word| {
            let _ = self.lines.get(&rank).map(|line| line.send(word));
        };
        match &self.side {
            Side::Leader(caller) => {
                caller.calls(now).for_each(|(rank, call)| send(rank, Word { call: Some(call), ..word }))
            }
            Side::Follower(answerer) => send(0, Word { answer: Some(answerer.answer(now)), ..word }),
        }
    }

    fn take_in(&mut self, event: Event) {
        let (rank, word) = match event {
            Event::Opened(rank, line) => {
                return self.lines.extend((1..self.terms.nodes).contains(&rank).then_some((rank, line)));
            }
            Event::Heard(rank, word) => (rank, word),
        };
        match (&mut self.side, word.call, word.answer) {
            (Side::Leader(caller), _, Some(answer)) => caller.hear(rank, answer, since_boot()),
            (Side::Follower(answerer), Some(call), _) => {
                answerer.hear(call, since_boot());
                self.speak();
            }
            _ => {}
        }
        if word.is_warned {
            self.warn();
        }
        if word.has_ended {
            self.end();
        }
    }

    fn unheard_for(&self, span: Millis) -> Vec<u32> {
        let since = since_boot() - span;
        match &self.side {
            _ if self.joined.is_none_or(|(_, joined_at)| joined_at > since) => Vec::new(),
            Side::Leader(caller) => caller.unheard_since(since),
            Side::Follower(answerer) => answerer.unheard_since(since),
        }
    }

    fn look(&mut self) {
        if self.is_suspended {
            return;
        }
        self.lease_end = self.lease_end.max(match &self.side {
            Side::Leader(caller) => caller.lease_end(),
            Side::Follower(answerer) => answerer.lease_end(),
        });
        let left = self.lease_end - since_boot();
        self.news.may_start = !self.terms.is_leased || left > 2 * BEAT;
        self.news.has_expired |= self.is_armed && left <= 0;
        self.news.unheard = self.unheard_for(self.terms.timeout);
    }

    /// Leaves so that the others' leases do not depend on this node any more, or not for their grace.
    async fn part(&mut self, parting: Parting, arrivals: &mut mpsc::UnboundedReceiver<Event>) {
        match &mut self.side {
            Side::Leader(caller) => caller.is_leaving = parting == Parting::Success,
            Side::Follower(answerer) => answerer.is_excused |= parting == Parting::Success,
        }
        self.speak();
        let awaits = |keeper: &Self, rank| match &keeper.side {
            Side::Leader(caller) => {
                !caller.may_part_from(rank) && !keeper.lines.get(&rank).is_some_and(Line::is_closed)
            }
            Side::Follower(_) => false,
        };
        while (1..self.terms.nodes).any(|rank| awaits(self, rank)) {
            if let Ok(Some(event)) = timeout(LOOK / 10, arrivals.recv()).await {
                let is_new = matches!(event, Event::Opened(..));
                self.take_in(event);
                if is_new {
                    self.speak();
                }
            }
        }
        self.speak();
        self.lines.clear();
        // Each line holds a sender until its peer has read everything, and the listener holds one more.
        while arrivals.sender_strong_count() > 1 + usize::from(self.job.rank == 0) {
            while arrivals.try_recv().is_ok() {}
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
