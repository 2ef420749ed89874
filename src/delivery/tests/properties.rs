//! Seeded combinations of links, destinations and faults. `DELIVERY_SEEDS=N` runs N of each.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::Refusal::{Discard, Disconnect, Fail, Reject, Throttle};
use super::*;
use crate::model::DeliveryOutcome;

const RECORD_COUNT: u64 = 300;
/// The last records are good, since a poison record waits for a later record.
const GOOD_TAIL_COUNT: u64 = 3;

fn list_seeds() -> std::ops::Range<u64> {
    0..std::env::var("DELIVERY_SEEDS").map_or(60, |count| count.parse().unwrap())
}

fn choose<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn create_link(random: &mut Rng) -> Scenario {
    Scenario {
        max_in_flight: choose(random, &[1, 20, 1024]),
        bytes_per_second: choose(random, &[2500.0, 20_000.0, 1e7]),
        round_trip: Duration::from_millis(choose(random, &[2, 80, 600])),
        reset_interval: (random.u8(..3) == 0)
            .then(|| Duration::from_millis(random.u64(5000..60_000))),
        ..Scenario::default()
    }
}

fn add_rate_limit(random: &mut Rng, scenario: &mut Scenario) {
    let (rate, depth) = choose(
        random,
        &[(0.2, 10.0), (1.0, 1.0), (20.0, 5.0), (100.0, 100.0)],
    );
    let refusal = choose(random, &[Reject, Throttle, Fail, Disconnect, Discard]);
    scenario.rate_limit = Some((rate, depth, refusal));
}

fn add_outage(random: &mut Rng, scenario: &mut Scenario) {
    let start = Duration::from_millis(random.u64(..3000));
    let span = start..start + Duration::from_millis(random.u64(100..600_000));
    scenario.outage = Some((
        span,
        choose(random, &[Reject, Throttle, Fail, Disconnect, Discard]),
    ));
}

fn add_poison(random: &mut Rng, scenario: &mut Scenario) {
    let end = RECORD_COUNT - GOOD_TAIL_COUNT;
    for _ in 0..random.u8(1..6) {
        let start = random.u64(..end);
        let length = choose(random, &[1, 1, 2, 40]);
        scenario.poison.extend(start..end.min(start + length));
    }
    scenario.poison_refusal = choose(random, &[Reject, Reject, Fail, Disconnect, Discard]);
}

/// Drains a queue, checks that every record is accounted for, and returns the good records that
/// became dead letters.
fn check_progress_and_no_loss(seed: u64, random: &mut Rng, scenario: Scenario) -> Vec<u64> {
    let settings = choose(random, &["", "batch.max_events = 50"]);
    let record_interval = Duration::from_millis(choose(random, &[0, 0, 100]));
    let payload_bytes = choose(random, &[50, 1000]);
    simulate(seed, async {
        let simulation = Simulation::start(scenario.clone(), settings, []);
        for record in create_records(RECORD_COUNT, payload_bytes) {
            simulation.queue.push(record);
            if !record_interval.is_zero() {
                sleep(record_interval).await;
            }
        }
        // An overtaken poison record can be the last in the queue, until another record follows.
        let mut total_count = RECORD_COUNT;
        while timeout(secs(3600), simulation.queue.wait_until_empty())
            .await
            .is_err()
        {
            let queued = Vec::from_iter(simulation.queue.lock().queued.keys().copied());
            assert!(
                total_count < RECORD_COUNT + 6,
                "seed {seed}: {queued:?} stay queued: {scenario:?}"
            );
            simulation.queue.push(create_record(total_count, "1"));
            total_count += 1;
        }
        let accepted = BTreeSet::from_iter(simulation.list_accepted());
        let settled = simulation.queue.lock().settled.clone();
        assert_eq!(settled.len() as u64, total_count, "seed {seed}");
        for (seq, outcome) in settled {
            assert!(
                outcome != DeliveryOutcome::Delivered || accepted.contains(&seq),
                "seed {seed}"
            );
        }
        let mut dead_letters = simulation.queue.list_dead_letters();
        dead_letters.retain(|seq| !scenario.poison.contains(seq));
        dead_letters
    })
}

fn check_no_good_dead_letters(add_faults: impl Fn(&mut Rng, &mut Scenario)) {
    let failed_seeds = Vec::from_iter(list_seeds().filter(|seed| {
        let random = &mut Rng::with_seed(*seed);
        let mut scenario = create_link(random);
        add_faults(random, &mut scenario);
        !check_progress_and_no_loss(*seed, random, scenario).is_empty()
    }));
    assert_eq!(failed_seeds, [0; 0]);
}

#[test]
fn throttling_makes_no_dead_letters() {
    check_no_good_dead_letters(add_rate_limit);
}

#[test]
fn an_outage_makes_no_dead_letters() {
    check_no_good_dead_letters(add_outage);
}

#[test]
fn only_poison_records_become_dead_letters() {
    check_no_good_dead_letters(add_poison);
}

/// A destination that has all faults at once can make a good record look like a poison record.
#[test]
fn all_faults_at_once_lose_nothing_and_stop_nothing() {
    for seed in list_seeds() {
        let random = &mut Rng::with_seed(seed);
        let mut scenario = create_link(random);
        add_rate_limit(random, &mut scenario);
        add_outage(random, &mut scenario);
        add_poison(random, &mut scenario);
        check_progress_and_no_loss(seed, random, scenario);
    }
}
