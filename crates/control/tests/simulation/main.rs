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

fn play(seed: u64, tally: &mut Tally) {
    let played = catch_unwind(|| World::new(Schedule::of(seed), false).play());
    for (what, count) in played.unwrap_or_else(|_| panic!("replay it with FABRUN_SEED={seed}")).0 {
        *tally.entry(what).or_default() += count;
    }
}

#[test]
fn no_schedule_breaks_an_invariant() {
    if let Some(seed) = number("FABRUN_SEED") {
        println!("{:#?}", Schedule::of(seed));
        World::new(Schedule::of(seed), true).play();
        return;
    }
    let (schedules, threads) =
        (number("FABRUN_SCHEDULES").unwrap_or(3000), std::thread::available_parallelism().unwrap().get());
    let play_share = |first| {
        let mut tally = Tally::new();
        (first as u64..schedules).step_by(threads).for_each(|seed| play(seed, &mut tally));
        tally
    };
    let tallies = std::thread::scope(|scope| {
        Vec::from_iter((0..threads).map(|first| scope.spawn(move || play_share(first))))
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect::<Vec<_>>()
    });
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
fn a_seed_gives_the_same_history_each_time() {
    for seed in 0..30 {
        let [one, other] = [(); 2].map(|()| World::new(Schedule::of(seed), false).play());
        assert_eq!(one, other, "seed {seed}");
    }
}
