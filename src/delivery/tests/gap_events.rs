//! When gap events are sent.

use serde_json::json;

use super::*;
use crate::model::{DropReason, Gap};

fn add_gap(simulation: &Simulation, seq: u64) {
    simulation.queue.lock().gaps.push(Gap {
        id: create_record(seq, "").id,
        count: Some(12),
        from: create_timestamp(0),
        to: create_timestamp(1500),
        reason: DropReason::Overwritten,
    });
}

/// The topic of each accepted message, and the second in which it arrived.
fn list_arrivals(simulation: &Simulation) -> Vec<String> {
    let history = simulation.get_history();
    let describe = |(time, record): &(Duration, Record)| {
        format!("{} at {}", record.message.topic, time.as_secs())
    };
    history.accepted.iter().map(describe).collect()
}

#[test]
fn a_gap_goes_ahead_of_the_backlog_and_in_no_batch() {
    simulate(1, async {
        let simulation =
            Simulation::start(Scenario::default(), "batch = {}", [create_record(1, "x")]);
        add_gap(&simulation, 90);
        simulation.drain(secs(9)).await;
        let expected = ["tagferry/gw/gap at 0", "tagferry/gw/batch at 1"];
        assert_eq!(list_arrivals(&simulation), expected);
        let payload = simulation.get_history().accepted[0]
            .1
            .message
            .payload
            .clone();
        assert_eq!(
            serde_json::from_slice::<serde_json::Value>(&payload).unwrap(),
            json!({
                "type": "gap", "id": "cloud-7-90", "gateway": "gw", "output": "cloud", "count": 12,
                "from": "1970-01-01T00:00:00.000Z", "to": "1970-01-01T00:00:01.500Z",
                "reason": "overwritten",
            })
        );
        assert!(simulation.queue.lock().gaps.is_empty());
    });
}

#[test]
fn continuing_losses_are_reported_every_ten_seconds() {
    simulate(1, async {
        let simulation = Simulation::start(Scenario::default(), "", []);
        for seq in 0..3 {
            add_gap(&simulation, seq);
            while !simulation.queue.lock().gaps.is_empty() {
                sleep(Duration::from_millis(10)).await;
            }
        }
        assert_eq!(simulation.started_at.elapsed().as_secs(), 20);
    });
}

#[test]
fn a_new_connection_waits_two_seconds_for_gaps_that_are_being_saved() {
    simulate(1, async {
        let simulation = Simulation::start(Scenario::default(), "", [create_record(1, "x")]);
        add_gap(&simulation, 90);
        simulation.queue.lock().is_saving_gaps = true;
        simulation.drain(secs(9)).await;
        simulation.queue.lock().is_saving_gaps = false;
        sleep(secs(1)).await;
        assert_eq!(
            list_arrivals(&simulation),
            ["t at 2", "tagferry/gw/gap at 2"]
        );
    });
}

#[test]
fn an_empty_topic_turns_gap_events_off() {
    simulate(1, async {
        let simulation = Simulation::start(
            Scenario::default(),
            "gap_topic = ''",
            [create_record(1, "x")],
        );
        add_gap(&simulation, 90);
        sleep(secs(60)).await;
        assert_eq!(list_arrivals(&simulation), ["t at 0"]);
    });
}

#[test]
fn a_refused_gap_event_never_holds_the_queue_and_is_seldom_retried() {
    use Refusal::{Discard, Disconnect, Fail, Reject, Throttle};
    for poison_refusal in [Reject, Throttle, Fail, Disconnect, Discard] {
        simulate(1, async {
            let scenario = Scenario {
                refuses_gap_events: true,
                poison_refusal,
                ..Scenario::default()
            };
            let simulation = Simulation::start(scenario, "", create_records(500, 100));
            add_gap(&simulation, 900);
            simulation.drain(secs(40)).await;
            sleep(secs(3600)).await;
            assert!(simulation.get_history().refusal_count <= 8);
            assert_eq!(simulation.queue.list_dead_letters(), [0; 0]);
        });
    }
}

#[test]
fn a_gap_event_survives_a_destination_that_rejects_everything() {
    simulate(1, async {
        let scenario = Scenario {
            outage: Some((secs(0)..secs(3600), Refusal::Reject)),
            ..Scenario::default()
        };
        let simulation = Simulation::start(scenario, "", create_records(500, 100));
        add_gap(&simulation, 900);
        simulation.drain(secs(4100)).await;
        assert!(list_arrivals(&simulation)[1].starts_with("tagferry/gw/gap"));
    });
}
