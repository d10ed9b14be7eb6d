//! What a seed stands for: a fleet, some runs, and the faults that meet them.

use fastrand::Rng;

pub const HOSTS: usize = 4;
/// In seconds, as are all times of a schedule.
pub const NODE_TIMEOUT: i64 = 6;
const LAST_FAULT: i64 = 32;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    JobCrash,
    EarlySuccess,
    PowerCut,
    Partition,
    CutFromServer,
    CutFromPeers,
    /// The server is killed, and a new one starts when the fault ends.
    ServerDown,
    /// The same, for long enough that idle instances end themselves.
    ServerAsleep,
    ServerOffline,
    /// The server dies with its next writes on their way. They are stored or not, and no effect runs.
    CrashBeforeCommit,
    CrashAfterCommit,
    WritesFail,
    /// The server loses the database, and stays up with one host on its side. A standby takes over.
    Deposed,
    SpotReclaim,
    /// Calls take effect, and their answers are lost.
    CloudSilent,
    NoCapacity,
    Stop,
    Abort,
    /// A user deletes a host with `--force`, while another applies the fleet's file.
    RemoveHost,
    MistypedPlan,
}

use Fault::*;

/// None of these may cost a run that has started an attempt.
const HARMLESS: &[Fault] = &[
    ServerDown,
    ServerOffline,
    CutFromServer,
    CrashBeforeCommit,
    CrashAfterCommit,
    WritesFail,
    Deposed,
    MistypedPlan,
];
const ANYWHERE: &[Fault] = &[
    JobCrash,
    JobCrash,
    JobCrash,
    EarlySuccess,
    PowerCut,
    PowerCut,
    Partition,
    Partition,
    Partition,
    CutFromPeers,
    Stop,
    Abort,
    RemoveHost,
];
const IN_A_CLOUD: &[Fault] =
    &[SpotReclaim, SpotReclaim, SpotReclaim, SpotReclaim, CloudSilent, NoCapacity, ServerAsleep];

#[derive(Debug, Clone, Copy)]
pub struct Incident {
    pub fault: Fault,
    /// Picks a machine or a run.
    pub target: usize,
    pub from: i64,
    pub length: i64,
}

#[derive(Debug, Clone, Copy)]
pub struct Task {
    pub nodes: u32,
    pub max_restarts: u32,
    pub submitted_at: i64,
    pub work: i64,
}

#[derive(Debug, Clone)]
pub struct Schedule {
    pub seed: u64,
    pub is_rented: bool,
    pub is_checked: bool,
    pub is_harmless: bool,
    pub tasks: Vec<Task>,
    pub incidents: Vec<Incident>,
}

impl Schedule {
    pub fn of(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (is_rented, is_harmless) = (random.u8(..3) == 0, random.u8(..8) == 0);
        let faults = [
            HARMLESS,
            if is_harmless { &[] } else { ANYWHERE },
            if is_rented && !is_harmless { IN_A_CLOUD } else { &[] },
        ]
        .concat();
        let tasks = (0..random.usize(1..=2))
            .map(|_| Task {
                nodes: random.u32(1..=3),
                max_restarts: random.u32(0..=3),
                submitted_at: random.i64(1..8),
                work: random.i64(8..30),
            })
            .collect();
        let incidents = (0..random.usize(..10)).map(|_| {
            let fault = faults[random.usize(..faults.len())];
            Incident {
                fault,
                target: random.usize(..HOSTS),
                from: random.i64(1..LAST_FAULT),
                length: if fault == ServerAsleep { 900 } else { random.i64(1..25) },
            }
        });
        let (mut incidents, is_checked) = (Vec::from_iter(incidents), random.u8(..3) == 0);
        // A cloud takes spot instances in bursts, so a second may go while the first one's replacement boots.
        for first in incidents.clone().into_iter().filter(|incident| incident.fault == SpotReclaim) {
            incidents.push(Incident {
                target: random.usize(..HOSTS),
                from: first.from + random.i64(5..20),
                ..first
            });
        }
        Self { seed, is_rented, is_harmless, tasks, incidents, is_checked }
    }

    /// Whether one of these faults is in force, for this machine if one is given.
    pub fn has(&self, faults: &[Fault], machine: Option<usize>, second: i64) -> bool {
        self.incidents.iter().any(|incident| {
            (incident.from..incident.from + incident.length).contains(&second)
                && faults.contains(&incident.fault)
                && machine.is_none_or(|machine| machine % HOSTS == incident.target)
        })
    }

    pub fn is_over(&self, second: i64) -> bool {
        second >= LAST_FAULT / 4
            && self.incidents.iter().all(|incident| incident.from + incident.length <= second)
    }
}
