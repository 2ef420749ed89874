//! The figures that docs/delivery.md states, one fault at a time.

use super::*;

const MONTH: Duration = Duration::from_hours(30 * 24);
const LONG_ROUND_TRIP: Duration = Duration::from_millis(600);

#[test]
fn a_destination_that_refuses_everything_holds_the_queue_which_then_drains_in_order() {
    use Refusal::{Discard, Disconnect, Fail, Reject, Throttle};
    for refusal in [Reject, Throttle, Fail, Disconnect, Discard] {
        for (max_in_flight, settings) in [(1, ""), (1024, ""), (1, "batch = {}"), (9, "batch = {}")]
        {
            simulate(1, async {
                let scenario = Scenario {
                    max_in_flight,
                    outage: Some((secs(0)..secs(3600), refusal)),
                    ..Scenario::default()
                };
                let simulation = Simulation::start(scenario, settings, create_records(2000, 800));
                sleep(secs(3500)).await;
                let case = format!("{refusal:?}, {max_in_flight}, {settings}");
                assert!(simulation.reporter.get_error().is_some(), "{case}");
                simulation.drain(secs(500)).await;
                // Each attempt on a silent destination takes a timeout, so it often recovers on a probe.
                let max_overtaking_count = if refusal == Discard { 1 } else { 0 };
                let accepted = simulation.list_accepted();
                let overtaking = accepted.windows(2).filter(|pair| pair[0] > pair[1]);
                assert!(overtaking.count() <= max_overtaking_count, "{case}");
                assert_eq!(accepted.len(), 2000, "{case}");
                assert!(simulation.reporter.get_error().is_none(), "{case}");
            });
        }
    }
}

#[test]
fn a_month_of_rejections_costs_under_five_megabytes() {
    simulate(1, async {
        let scenario = Scenario {
            outage: Some((secs(0)..MONTH, Refusal::Reject)),
            ..Scenario::default()
        };
        let simulation = Simulation::start(scenario, "", create_records(10_000, 200));
        sleep(MONTH / 30).await;
        let first_day_bytes = simulation.get_history().received_bytes;
        sleep(MONTH / 30).await;
        let daily_bytes = simulation.get_history().received_bytes - first_day_bytes;
        assert!(
            first_day_bytes + 29 * daily_bytes < 5_000_000,
            "{first_day_bytes}, {daily_bytes}"
        );
    });
}

#[test]
fn a_rejected_record_with_nothing_behind_it_waits_for_the_next_record() {
    simulate(1, async {
        let scenario = Scenario {
            poison: [1].into(),
            ..Scenario::default()
        };
        let simulation = Simulation::start(scenario, "", create_records(2, 100));
        sleep(secs(3600)).await;
        assert!(simulation.reporter.get_error().is_some());
        assert_eq!(simulation.queue.list_dead_letters(), [0; 0]);
        simulation.queue.push(create_record(2, "x"));
        simulation.drain(secs(2)).await;
        assert_eq!(simulation.queue.list_dead_letters(), [1]);
        assert!(simulation.reporter.get_error().is_none());
    });
}

#[test]
fn a_run_of_poison_records_longer_than_the_window_does_not_block_the_rest() {
    use Refusal::{Discard, Disconnect, Fail, Reject};
    for (poison_refusal, count, limit) in [
        (Reject, 20_000, 300),
        (Disconnect, 1000, 120),
        (Fail, 1000, 400),
        (Discard, 100, 3600),
    ] {
        for max_in_flight in [1, 1024] {
            simulate(1, async {
                let scenario = Scenario {
                    max_in_flight,
                    poison: (10..10 + count).collect(),
                    poison_refusal,
                    ..Scenario::default()
                };
                let simulation = Simulation::start(scenario, "", create_records(count + 20, 200));
                let limit = if poison_refusal == Discard {
                    2 * limit
                } else {
                    limit
                };
                simulation.drain(secs(limit)).await;
                let mut dead_letters = simulation.queue.list_dead_letters();
                dead_letters.sort_unstable();
                assert!(dead_letters.into_iter().eq(10..10 + count));
            });
        }
    }
}

#[test]
fn a_steady_share_of_rejected_records_costs_a_long_link_little() {
    simulate(1, async {
        let scenario = Scenario {
            round_trip: LONG_ROUND_TRIP,
            poison: (0..20_000).filter(|seq| seq % 10 == 3).collect(),
            ..Scenario::default()
        };
        let simulation = Simulation::start(scenario, "", create_records(20_000, 200));
        simulation.drain(secs(60)).await;
        assert_eq!(simulation.queue.list_dead_letters().len(), 2000);
    });
}

#[test]
fn a_limit_of_100_messages_a_second_gives_at_least_85() {
    for refusal in [Refusal::Throttle, Refusal::Discard] {
        for round_trip in [Duration::from_millis(2), LONG_ROUND_TRIP] {
            for depth in [10.0, 100.0] {
                simulate(1, async {
                    let scenario = Scenario {
                        round_trip,
                        rate_limit: Some((100.0, depth, refusal)),
                        ..Scenario::default()
                    };
                    let simulation = Simulation::start(scenario, "", create_records(6000, 200));
                    let rate = 6000.0 / simulation.drain(secs(600)).await.as_secs_f64();
                    let case = format!("{refusal:?}, {round_trip:?}, {depth}: {rate}");
                    assert!(rate >= 85.0, "{case}");
                    assert_eq!(simulation.get_history().connection_count, 1, "{case}");
                });
            }
        }
    }
}

#[test]
fn a_broker_that_disconnects_on_the_excess_gets_paced_messages() {
    for (rate, depth, count) in [(1.0 / 6.0, 10.0, 500), (50.0, 50.0, 20_000)] {
        simulate(1, async {
            let scenario = Scenario {
                rate_limit: Some((rate, depth, Refusal::Disconnect)),
                ..Scenario::default()
            };
            let simulation = Simulation::start(scenario, "", create_records(count, 200));
            let elapsed = simulation.drain(secs(6000)).await.as_secs_f64();
            let connection_count = simulation.get_history().connection_count;
            let summary = format!("{elapsed} s, {connection_count} connections");
            assert_eq!(simulation.queue.list_dead_letters(), [0; 0]);
            assert!(count as f64 / elapsed > 0.75 * rate, "{summary}");
            assert!(
                connection_count < count / 5 && elapsed / connection_count as f64 > 10.0,
                "{summary}"
            );
        });
    }
}

#[test]
fn batches_use_at_least_four_fifths_of_a_slow_link() {
    for max_in_flight in [1, 1024] {
        for (bytes_per_second, reset_interval) in [
            (2500.0, None),
            (6500.0, None),
            (20_000.0, None),
            (20_000.0, Some(secs(30))),
        ] {
            simulate(1, async {
                let scenario = Scenario {
                    max_in_flight,
                    bytes_per_second,
                    round_trip: LONG_ROUND_TRIP,
                    reset_interval,
                    ..Scenario::default()
                };
                let simulation =
                    Simulation::start(scenario, "batch = {}", create_records(30_000, 200));
                sleep(secs(300)).await;
                let history = simulation.get_history();
                let (_, batch) = &history.accepted[1];
                let line_bytes = batch.message.payload.len() as f64 / f64::from(batch.id.count);
                let delivered_bytes = simulation.queue.lock().settled.len() as f64 * line_bytes;
                let share = delivered_bytes / (bytes_per_second * 300.0);
                let case =
                    format!("{max_in_flight}, {bytes_per_second}, {reset_interval:?}: {share}");
                assert!(share >= 0.8, "{case}");
            });
        }
    }
}

#[test]
fn a_large_record_crosses_a_link_that_is_far_slower_than_assumed() {
    simulate(1, async {
        let scenario = Scenario {
            bytes_per_second: 500.0,
            ..Scenario::default()
        };
        let simulation = Simulation::start(scenario, "", create_records(2, 1 << 20));
        simulation.drain(secs(6000)).await;
        assert_eq!(simulation.list_accepted(), [0, 1]);
    });
}

#[test]
fn failures_that_do_not_depend_on_the_rate_do_not_keep_lowering_it() {
    for (share, refusal, min_rate) in [
        (0.03, Refusal::Fail, 30.0),
        (0.1, Refusal::Fail, 10.0),
        (0.05, Refusal::Disconnect, 3.0),
        (0.2, Refusal::Throttle, 8.0),
    ] {
        for seed in 0..5 {
            simulate(seed, async {
                let scenario = Scenario {
                    max_in_flight: 1,
                    random_refusals: Some((share, refusal)),
                    ..Scenario::default()
                };
                let simulation = Simulation::start(scenario, "", create_records(3000, 200));
                simulation.drain(secs(3000).div_f64(min_rate)).await;
                assert_eq!(simulation.queue.list_dead_letters(), [0; 0]);
            });
        }
    }
}

#[test]
fn an_overloaded_server_makes_no_dead_letters() {
    for seed in 0..10 {
        simulate(seed, async {
            let scenario = Scenario {
                max_in_flight: 1,
                random_refusals: Some((0.85, Refusal::Fail)),
                ..Scenario::default()
            };
            let simulation = Simulation::start(scenario, "", create_records(3000, 200));
            sleep(secs(3600)).await;
            assert!(simulation.list_accepted().len() > 5);
            assert_eq!(simulation.queue.list_dead_letters(), [0; 0]);
        });
    }
}

#[test]
fn responses_that_become_slow_cause_one_round_of_duplicates() {
    simulate(1, async {
        let scenario = Scenario {
            response_delay: Some((secs(1), Duration::from_millis(2500))),
            ..Scenario::default()
        };
        let simulation = Simulation::start(scenario, "", create_records(10, 200));
        sleep(secs(2)).await;
        create_records(110, 200)
            .skip(10)
            .for_each(|record| simulation.queue.push(record));
        simulation.drain(secs(30)).await;
        assert!(simulation.list_accepted().len() <= 210);
        assert_eq!(simulation.get_history().connection_count, 1);
    });
}

#[test]
fn rejecting_everything_after_a_poison_record_makes_at_most_32_more_dead_letters() {
    // Returns when there were 100 dead letters, and how many there were much later.
    let run = |outage_start: Duration| {
        simulate(1, async {
            let scenario = Scenario {
                poison: (10..1010).collect(),
                outage: Some((outage_start..secs(9000), Refusal::Reject)),
                round_trip: Duration::from_millis(20),
                ..Scenario::default()
            };
            let simulation = Simulation::start(scenario, "batch = {}", create_records(50_000, 9));
            while simulation.queue.list_dead_letters().len() < 100 {
                sleep(Duration::from_millis(100)).await;
            }
            let time = simulation.started_at.elapsed();
            let count = simulation.queue.list_dead_letters().len();
            simulation.queue.push(create_record(50_000, "1"));
            sleep(secs(600)).await;
            (time, simulation.queue.list_dead_letters().len() - count)
        })
    };
    let (time, remaining_count) = run(secs(8000));
    assert!(remaining_count > 500);
    let (_, later_count) = run(time);
    assert!(later_count <= 32, "{later_count}");
}

#[test]
fn live_traffic_keeps_up_despite_random_failures() {
    for refusal in [Refusal::Fail, Refusal::Disconnect] {
        for seed in 0..5 {
            simulate(seed, async {
                let scenario = Scenario {
                    max_in_flight: 1,
                    random_refusals: Some((0.05, refusal)),
                    ..Scenario::default()
                };
                let simulation = Simulation::start(scenario, "", []);
                for record in create_records(600, 200) {
                    simulation.queue.push(record);
                    sleep(Duration::from_millis(500)).await;
                }
                simulation.drain(secs(60)).await;
            });
        }
    }
}

#[test]
fn batches_stay_large_when_the_destination_throttles_by_rejecting() {
    simulate(1, async {
        let scenario = Scenario {
            rate_limit: Some((0.5, 1.0, Refusal::Reject)),
            ..Scenario::default()
        };
        let simulation = Simulation::start(scenario, "batch = {}", create_records(8000, 100));
        simulation.drain(secs(90)).await;
        assert_eq!(simulation.queue.list_dead_letters(), [0; 0]);
    });
}
