//! Plays seeded schedules of faults through the shipped core. Only what is outside the core is modelled: the
//! hosts, the network, the cloud, the database, the executor and the users.
//!
//! `FABRUN_SEED=N` replays one schedule and prints it. `FABRUN_SCHEDULES=N` plays that many.

mod cloud;
mod database;
mod invariants;
mod machine;
mod schedule;
mod server;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;

use self::schedule::Schedule;
use self::world::World;

/// How often each thing worth counting has happened.
type Tally = BTreeMap<&'static str, u64>;

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap())
}

/// Plays until a few have failed, and gives their seeds too.
fn play(seeds: impl Iterator<Item = u64>) -> (Tally, Vec<u64>) {
    let (mut tally, mut failed) = (Tally::new(), Vec::new());
    for seed in seeds {
        match catch_unwind(|| World::new(Schedule::of(seed), false).play()) {
            Ok((counts, _)) => {
                counts.into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count)
            }
            Err(_) => {
                eprintln!("replay it with FABRUN_SEED={seed}");
                failed.push(seed);
            }
        }
        if failed.len() == 20 {
            break;
        }
    }
    (tally, failed)
}

#[test]
fn no_schedule_breaks_an_invariant() {
    if let Some(seed) = number("FABRUN_SEED") {
        println!("{:#?}", Schedule::of(seed));
        World::new(Schedule::of(seed), true).play();
        return;
    }
    let schedules = number("FABRUN_SCHEDULES").unwrap_or(3000);
    let threads = std::thread::available_parallelism().unwrap().get();
    let (tallies, failed): (Vec<_>, Vec<_>) = std::thread::scope(|scope| {
        let share = |first| scope.spawn(move || play((first as u64..schedules).step_by(threads)));
        Vec::from_iter((0..threads).map(share)).into_iter().map(|thread| thread.join().unwrap()).unzip()
    });
    assert!(failed.concat().is_empty(), "these seeds failed: {:?}", failed.concat());
    println!("{schedules} schedules, with no violation");
    for (what, least_in_a_thousand) in [
        ("restarts", 150),
        ("lost nodes", 80),
        ("instances", 500),
        ("failed commits", 200),
        ("crashes", 200),
        ("takeovers", 50),
        ("drains", 20),
        ("idled out", 2),
    ] {
        let count: u64 = tallies.iter().filter_map(|tally| tally.get(what)).sum();
        println!("{what}: {count}");
        assert!(
            count * 1000 >= schedules * least_in_a_thousand,
            "the schedules are too mild: {count} {what}"
        );
    }
}

#[test]
fn schedules_that_once_failed_hold() {
    assert_eq!(play([9310, 41_983, 50_892, 73_157, 108_478, 126_292].into_iter()).1, [0; 0]);
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    for seed in 0..30 {
        let [one, other] = [(); 2].map(|()| World::new(Schedule::of(seed), false).play());
        assert_eq!(one, other, "seed {seed}");
    }
}
