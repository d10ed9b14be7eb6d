//! Asks the planner what the control loop would ask it, and does as it says.

use std::collections::HashMap;

use fabrun_plan::lifecycle::{Ending, Gang, Past, Step, UserStop};
use fabrun_plan::recovery::losses::{Liveness, is_fenced, newly_lost};
use fabrun_plan::recovery::{Failure, FailureClass, Policy, restart_decision};
use fabrun_plan::{Capacity, Decision, FleetCapacity, HostCapacity, Reach, Return};
use fabrun_protocol::Millis;
use fabrun_protocol::inventory::{InterfaceAddress, Inventory};
use fabrun_protocol::job::{JobState, Phase, StopCause};
use fabrun_protocol::watchdog::PeerHeartbeat;
use fabrun_spec::Task;
use uuid::Uuid;

use crate::hosts::{HOSTS, TIMEOUT, World};

/// Until then, a dead connection looks like a live one.
const SILENCE_LIMIT: Millis = 30_000;

#[derive(Default)]
pub struct Run {
    pub task: Task,
    pub attempts: u32,
    pub hosts: Vec<usize>,
    pub is_finished: bool,
    jobs: Vec<JobState>,
    user_stop: Option<UserStop>,
    failures: Vec<Failure>,
    last_hosts: Vec<Uuid>,
    not_before: Millis,
    ends_seen: HashMap<usize, Millis>,
    /// The ranks whose leases this server has stopped renewing.
    doomed: Vec<usize>,
}

pub struct Server {
    pub runs: [Run; 2],
    /// How often a lease has had to run out.
    pub fences: u32,
    /// For each host, when it was last heard, and since when.
    hearings: [(Millis, Millis); HOSTS],
    inventories: [Inventory; HOSTS],
}

fn id(host: usize) -> Uuid {
    Uuid::from_u128(host as u128 + 1)
}

impl Run {
    fn gang(&self) -> Gang<'_> {
        Gang::of(
            &self.task,
            Past { attempts: self.failures.len() as u32, has_stepped: false },
            self.user_stop,
            &self.jobs,
        )
    }

    fn learn(&mut self, rank: usize, state: JobState) {
        let known = &mut self.jobs[rank];
        match known.is_lost {
            _ if known.phase == Phase::Ended => {}
            true => {
                (known.phase, known.gang_lease_left) = (state.phase.max(Phase::Ending), state.gang_lease_left)
            }
            false => {
                *known = JobState {
                    ports: known.ports.or(state.ports),
                    started_at: known.started_at.or(state.started_at),
                    ..state
                }
            }
        }
    }

    fn conclude(&mut self, now: Millis) {
        let class = if self.jobs.iter().any(|job| job.is_lost) {
            FailureClass::Loss
        } else {
            FailureClass::Unexplained
        };
        let has_failed = self.user_stop.is_none() && self.gang().ending() != Some(Ending::Done);
        self.failures.push(Failure {
            class,
            is_interruption: false,
            signature: String::new(),
            ran_for: 0,
            highest_step: None,
            has_wrapped: false,
        });
        match restart_decision(&Policy::of(&self.task).unwrap(), &self.failures) {
            Ok(pause) if has_failed => self.not_before = now + pause,
            _ => self.is_finished = true,
        }
        self.last_hosts = self.hosts.drain(..).map(id).collect();
        (self.jobs, self.ends_seen, self.doomed) = Default::default();
    }
}

impl Server {
    /// Each run's nodes and `max_restarts`.
    pub fn new(shapes: [(u32, u32); 2]) -> Self {
        let task = |(nodes, budget)| Task {
            nodes: Some(nodes),
            max_restarts: Some(budget),
            commands: vec!["train".into()],
            ..Task::default()
        };
        let inventory = |host| {
            let address = InterfaceAddress {
                interface: "eth0".into(),
                address: format!("10.0.0.{}/24", host + 1).parse().unwrap(),
            };
            Inventory { addresses: vec![address], ..Inventory::default() }
        };
        Self {
            runs: shapes.map(|shape| Run { task: task(shape), ..Run::default() }),
            fences: 0,
            hearings: [(0, 0); HOSTS],
            inventories: std::array::from_fn(inventory),
        }
    }

    pub fn stop(&mut self, run: usize, at: Millis) {
        self.runs[run].user_stop.get_or_insert(UserStop { abort: false, at });
    }

    pub fn forget_what_is_not_stored(&mut self, started_at: Millis) {
        self.hearings = [(started_at, started_at); HOSTS];
        self.runs.iter_mut().for_each(|run| (run.ends_seen, run.doomed) = Default::default());
    }

    pub fn tick(&mut self, world: &mut World, now: Millis) {
        let is_reached = world.hosts.map(|host| host.is_on && host.reaches_server);
        for ((at, since), _) in self.hearings.iter_mut().zip(is_reached).filter(|(_, is_reached)| *is_reached)
        {
            (*at, *since) = (now, if now - *at > 5000 { now } else { *since });
        }
        for index in 0..world.jobs.len() {
            let (job, run) = (&world.jobs[index], &mut self.runs[world.jobs[index].run]);
            match job.attempt == run.attempts && !run.hosts.is_empty() {
                _ if !is_reached[job.host] => {}
                true => run.learn(job.rank, job.state.clone()),
                false => world.halt(index, StopCause::Ordered, now),
            }
        }
        for number in 0..2 {
            if !self.runs[number].hosts.is_empty() {
                self.weigh_silences(number, now);
                self.direct(number, world, is_reached, now);
            }
        }
        self.place(now);
    }

    fn weigh_silences(&mut self, number: usize, now: Millis) {
        let run = &mut self.runs[number];
        let terms = PeerHeartbeat { nodes: run.task.node_count(), timeout: TIMEOUT, is_leased: true };
        let host = |(rank, host): (usize, &usize)| Liveness {
            silent_for: now - self.hearings[*host].0,
            steady_for: self.hearings[*host].0 - self.hearings[*host].1,
            ended_for: if run.jobs[rank].phase == Phase::Ended {
                now - *run.ends_seen.entry(rank).or_insert(now)
            } else {
                0
            },
        };
        let hosts: Vec<_> = run.hosts.iter().enumerate().map(host).collect();
        for rank in newly_lost(&run.gang(), terms, &hosts) {
            let mut state = JobState { phase: Phase::Ending, ..JobState::lost("silent") };
            state.exit.as_mut().unwrap().at = now;
            run.learn(rank, state);
        }
        for rank in run.doomed.clone() {
            if run.jobs[rank].is_lost
                && run.jobs[rank].phase != Phase::Ended
                && is_fenced(&run.jobs, terms, &hosts, rank)
            {
                run.jobs[rank].phase = Phase::Ended;
                self.fences += 1;
            }
        }
    }

    fn direct(&mut self, number: usize, world: &mut World, is_reached: [bool; HOSTS], now: Millis) {
        let run = &mut self.runs[number];
        for (rank, step) in run.gang().steps().into_iter().enumerate() {
            let (host, key) = (run.hosts[rank], (number, run.attempts, rank));
            if (step == Step::Kill || run.jobs[rank].is_lost) && !run.doomed.contains(&rank) {
                run.doomed.push(rank);
            }
            let is_over = step >= Step::Stop || run.jobs[rank].is_lost;
            match world.jobs.iter().position(|job| (job.run, job.attempt, job.rank) == key) {
                _ if !is_reached[host] => {}
                None if is_over => run.jobs[rank].phase = Phase::Ended,
                None => world.prepare(key, host, run.task.node_count()),
                Some(index) if is_over => world.halt(index, StopCause::Ordered, now),
                Some(index) => {
                    world.renew(index, now);
                    (step == Step::Start).then(|| world.start(index, now));
                }
            }
        }
        if run.gang().is_finished() {
            run.conclude(now);
        }
    }

    fn place(&mut self, now: Millis) {
        self.runs
            .iter_mut()
            .for_each(|run| run.is_finished |= run.hosts.is_empty() && run.user_stop.is_some());
        if self.runs.iter().all(|run| run.is_finished || !run.hosts.is_empty() || now < run.not_before) {
            return;
        }
        let host = |(index, inventory)| HostCapacity {
            id: id(index),
            number: index as u32,
            name: "host",
            internal_ip: None,
            reach: if now - self.hearings[index].0 < SILENCE_LIMIT {
                Reach::Connected
            } else {
                Reach::Away("silent")
            },
            inventory: Some(inventory),
            taken_by: self.runs.iter().any(|run| run.hosts.contains(&index)).then(|| "a run".into()),
            rented: None,
            cordon: None,
            findings: Vec::new(),
        };
        let hosts = self.inventories.iter().enumerate().map(host).collect();
        let fleet =
            FleetCapacity { name: "lab", cluster: true, runtime: None, network: None, hosts, cloud: None };
        let mut capacity = Capacity { fleets: vec![fleet], ..Capacity::default() };
        for run in self.runs.iter_mut().filter(|run| !run.is_finished && run.hosts.is_empty()) {
            let back = Return { fleet: "lab", hosts: &run.last_hosts, suspects: &[] };
            if let Decision::Place(placement) = capacity.place_again("run", &run.task, back)
                && now >= run.not_before
            {
                run.hosts = placement.nodes.iter().map(|node| node.host.as_u128() as usize - 1).collect();
                (run.jobs, run.attempts) = (vec![JobState::default(); run.hosts.len()], run.attempts + 1);
            }
        }
    }
}
