//! High-priority and retained records.

use super::*;

/// Above the sequence numbers of the normal records, so that a scenario can tell them apart.
const FIRST_ALARM_SEQ: u64 = 10_000;
const REFUSALS: [Refusal; 3] = [Refusal::Reject, Refusal::Fail, Refusal::Disconnect];

fn create_alarm(index: u64) -> Record {
    let mut record = create_record(FIRST_ALARM_SEQ + index, "1");
    (record.id.priority, record.message.priority) = (Priority::High, Priority::High);
    record
}

fn create_poison_scenario(seqs: impl IntoIterator<Item = u64>, refusal: Refusal) -> Scenario {
    Scenario {
        poison: seqs.into_iter().collect(),
        poison_refusal: refusal,
        ..Scenario::default()
    }
}

fn list_accepted_ids(simulation: &Simulation) -> Vec<String> {
    let history = simulation.get_history();
    let records = history.accepted.iter().map(|(_, record)| record);
    records.map(|it| it.id.format_message_id("q")).collect()
}

#[test]
fn high_priority_records_are_sent_at_once_and_the_open_batch_stays_open() {
    simulate(1, async {
        let settings = "batch.max_wait = '60s'";
        let simulation = Simulation::start(Scenario::default(), settings, create_records(2, 1));
        sleep(secs(1)).await;
        (0..3).for_each(|index| simulation.queue.push(create_alarm(index)));
        simulation.queue.push(create_record(2, "1"));
        sleep(secs(1)).await;
        assert_eq!(list_accepted_ids(&simulation), ["q-7-h10000+3"]);
        simulation.drain(secs(60)).await;
        assert_eq!(list_accepted_ids(&simulation)[1..], ["q-7-0+3"]);
    });
}

#[test]
fn a_retained_record_is_sent_between_batches_on_its_own_topic() {
    simulate(1, async {
        let mut records: Vec<_> = create_records(5, 1).collect();
        records[2].message.retain = true;
        let settings = "headers = false\nbatch = {}";
        let simulation = Simulation::start(Scenario::default(), settings, records.clone());
        simulation.drain(secs(60)).await;
        assert_eq!(
            list_accepted_ids(&simulation),
            ["q-7-0+2", "q-7-2", "q-7-3+2"]
        );
        records[2].message.headers = Default::default();
        assert_eq!(simulation.get_history().accepted[1].1, records[2]);
    });
}

#[test]
fn rejected_high_priority_records_are_dead_lettered_and_the_backlog_follows() {
    for refusal in REFUSALS {
        for (settings, alarm_count) in [("", 1), ("", 40), ("batch = {}", 3)] {
            simulate(1, async {
                let poison_seqs = FIRST_ALARM_SEQ..FIRST_ALARM_SEQ + alarm_count;
                let scenario = create_poison_scenario(poison_seqs.clone(), refusal);
                let records = create_records(100, 10).chain((0..alarm_count).map(create_alarm));
                let simulation = Simulation::start(scenario, settings, records);
                simulation.drain(secs(3600)).await;
                assert!(
                    simulation
                        .queue
                        .list_dead_letters()
                        .into_iter()
                        .eq(poison_seqs)
                );
                let mut accepted = simulation.list_accepted();
                accepted.sort_unstable();
                assert!(accepted.into_iter().eq(0..100), "{refusal:?} {settings}");
            });
        }
    }
}

#[test]
fn a_rejected_high_priority_record_does_not_block_the_next_one() {
    simulate(1, async {
        let scenario = create_poison_scenario([FIRST_ALARM_SEQ], Refusal::Reject);
        let simulation = Simulation::start(scenario, "", [create_alarm(0)]);
        sleep(secs(3600)).await;
        simulation.queue.push(create_alarm(1));
        sleep(secs(2)).await;
        assert_eq!(simulation.list_accepted(), [FIRST_ALARM_SEQ + 1]);
        simulation.drain(secs(60)).await;
        assert_eq!(simulation.queue.list_dead_letters(), [FIRST_ALARM_SEQ]);
    });
}

#[test]
fn high_priority_records_overtake_an_investigation_and_do_not_restart_it() {
    simulate(1, async {
        let scenario = create_poison_scenario([0], Refusal::Fail);
        let simulation = Simulation::start(scenario, "", create_records(20, 10));
        for index in 0..300 {
            simulation.queue.push(create_alarm(index));
            sleep(secs(1)).await;
            assert!(
                simulation
                    .list_accepted()
                    .contains(&(FIRST_ALARM_SEQ + index))
            );
        }
        assert_eq!(simulation.queue.list_dead_letters(), [0]);
        assert!(simulation.queue.lock().queued.is_empty());
    });
}

#[test]
fn after_an_outage_high_priority_records_are_first_and_none_is_dead_lettered() {
    for refusal in REFUSALS {
        simulate(1, async {
            let scenario = Scenario {
                outage: Some((secs(0)..secs(1000), refusal)),
                ..Scenario::default()
            };
            let simulation = Simulation::start(scenario, "", create_records(500, 10));
            for index in 0..3 {
                sleep(secs(200)).await;
                simulation.queue.push(create_alarm(index));
            }
            simulation.drain(secs(3600)).await;
            let expected = (FIRST_ALARM_SEQ..FIRST_ALARM_SEQ + 3).chain(0..500);
            assert_eq!(
                simulation.list_accepted(),
                Vec::from_iter(expected),
                "{refusal:?}"
            );
        });
    }
}
