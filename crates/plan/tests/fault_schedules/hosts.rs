//! Hosts and their supervisors, each with a clock of its own.

use fabrun_plan::recovery::peer_heartbeat::{Follower, Leader, NEVER, lease_left};
use fabrun_protocol::Millis;
use fabrun_protocol::agent::BEAT;
use fabrun_protocol::job::{Exit, JobState, Phase, Ports, Stop, StopCause};

pub const HOSTS: usize = 5;
pub const TIMEOUT: Millis = 10_000;
const WORK: Millis = 45_000;

#[derive(Clone, Copy, Default)]
pub struct Host {
    pub is_on: bool,
    pub reaches_peers: bool,
    pub reaches_server: bool,
    skew: Millis,
}

pub struct Job {
    pub run: usize,
    pub attempt: u32,
    pub rank: usize,
    pub host: usize,
    pub state: JobState,
    nodes: u32,
    lease_end: Millis,
    caller: Option<Leader>,
    answerer: Option<Follower>,
}

impl Job {
    pub fn is_running(&self) -> bool {
        self.state.phase == Phase::Running
    }
}

pub struct World {
    pub hosts: [Host; HOSTS],
    pub jobs: Vec<Job>,
}

impl World {
    pub fn new(skews: [Millis; HOSTS]) -> Self {
        Self { hosts: skews.map(|skew| Host { skew, ..Host::default() }), jobs: Vec::new() }
    }

    fn clock(&self, job: usize, now: Millis) -> Millis {
        now + self.hosts[self.jobs[job].host].skew
    }

    pub fn prepare(&mut self, (run, attempt, rank): (usize, u32, usize), host: usize, nodes: u32) {
        let state = JobState { phase: Phase::Ready, ports: Some(Ports::default()), ..JobState::default() };
        self.jobs.push(Job {
            run,
            attempt,
            rank,
            host,
            state,
            nodes,
            lease_end: NEVER,
            caller: None,
            answerer: None,
        });
    }

    pub fn renew(&mut self, index: usize, now: Millis) {
        self.jobs[index].lease_end = self.jobs[index].lease_end.max(self.clock(index, now) + TIMEOUT);
    }

    pub fn start(&mut self, index: usize, now: Millis) {
        let (clock, job) = (self.clock(index, now), &mut self.jobs[index]);
        if job.state.phase == Phase::Ready {
            (job.state.phase, job.state.started_at) = (Phase::Running, Some(now));
            match job.rank {
                0 => job.caller = Some(Leader::new(job.nodes, TIMEOUT, clock)),
                _ => job.answerer = Some(Follower::new(TIMEOUT, clock)),
            }
        }
    }

    pub fn halt(&mut self, index: usize, cause: StopCause, now: Millis) {
        if self.jobs[index].state.phase != Phase::Ended {
            self.jobs[index].state.stop = Some(Stop { cause, at: now });
            self.end(index, now);
        }
    }

    pub fn exit_on(&mut self, host: usize, code: i32, now: Millis) {
        let found = self.jobs.iter().position(|job| job.host == host && job.is_running());
        let Some(index) = found.filter(|_| self.hosts[host].is_on) else { return };
        let job = &mut self.jobs[index];
        job.state.exit = Some(Exit { at: now, code: Some(code), error: None, process: None });
        if code == 0 {
            job.caller.iter_mut().for_each(|caller| caller.is_leaving = true);
            job.answerer.iter_mut().for_each(|answerer| answerer.is_excused = true);
            (0..2).for_each(|_| self.call_the_rolls(now));
        }
        self.end(index, now);
    }

    fn end(&mut self, index: usize, now: Millis) {
        let (clock, job) = (self.clock(index, now), &mut self.jobs[index]);
        let vouched =
            job.caller.as_ref().map(Leader::lease_end).or(job.answerer.as_ref().map(Follower::vouches_until));
        (job.state.phase, job.state.gang_lease_left) =
            (Phase::Ended, lease_left(vouched.unwrap_or(NEVER), clock));
    }

    fn call_the_rolls(&mut self, now: Millis) {
        let is_there =
            |job: &Job| job.is_running() && self.hosts[job.host].reaches_peers && self.hosts[job.host].is_on;
        let present: Vec<_> = (0..self.jobs.len()).filter(|index| is_there(&self.jobs[*index])).collect();
        for (hub, member) in present.iter().flat_map(|hub| present.iter().map(move |member| (*hub, *member)))
        {
            let ([own, other], clocks) = (
                [hub, member].map(|index| &self.jobs[index]),
                [hub, member].map(|index| self.clock(index, now)),
            );
            if own.rank == 0 && other.rank > 0 && (own.run, own.attempt) == (other.run, other.attempt) {
                let (rank, call) = own.caller.as_ref().unwrap().calls(clocks[0]).nth(other.rank - 1).unwrap();
                let answerer = self.jobs[member].answerer.as_mut().unwrap();
                answerer.hear(call, clocks[1]);
                let answer = answerer.answer(clocks[1]);
                self.jobs[hub].caller.as_mut().unwrap().hear(rank, answer, clocks[0]);
            }
        }
    }

    pub fn tick(&mut self, now: Millis) {
        for job in
            self.jobs.iter_mut().filter(|job| !self.hosts[job.host].is_on && job.state.phase != Phase::Ended)
        {
            job.state = JobState::lost("the host restarted");
            job.state.exit.as_mut().unwrap().at = now;
        }
        if now % BEAT == 0 {
            self.call_the_rolls(now);
        }
        for index in 0..self.jobs.len() {
            let (clock, job) = (self.clock(index, now), &mut self.jobs[index]);
            let (of_gang, unheard) = match (&job.caller, &job.answerer) {
                _ if !job.is_running() => continue,
                (Some(caller), _) => (caller.lease_end(), caller.unheard_since(clock - TIMEOUT)),
                (_, answerer) => answerer
                    .as_ref()
                    .map(|own| (own.lease_end(), own.unheard_since(clock - TIMEOUT)))
                    .unwrap(),
            };
            (job.lease_end, job.state.unheard) = (job.lease_end.max(of_gang), unheard);
            if job.lease_end <= clock {
                self.halt(index, StopCause::LeaseExpired, now);
            } else if now - job.state.started_at.unwrap() >= WORK {
                let host = job.host;
                self.exit_on(host, 0, now);
            }
        }
    }
}
