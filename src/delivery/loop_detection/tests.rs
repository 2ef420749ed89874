use std::time::Duration;

use super::*;
use crate::connector::AcceptedMessages;

fn create_input(server: &str, topic_syntax: TopicSyntax, filter: &str) -> InputCapabilities {
    InputCapabilities {
        ingress: "test",
        topic_syntax,
        accepts: AcceptedMessages::Replies,
        has_reply_addresses: false,
        endpoints: vec![server.to_owned()],
        filters: vec![filter.to_owned()],
        base_memory_bytes: 0,
        message_copies: 0,
    }
}

fn create_output(server: &str) -> OutputCapabilities {
    OutputCapabilities {
        endpoints: vec![server.to_owned()],
        ..OutputCapabilities::default()
    }
}

fn create_single_broker_loop(filter: &str) -> LoopDetector {
    let inputs = [create_input("a", TopicSyntax::Mqtt, filter)];
    LoopDetector::new(&inputs, &[create_output("a")], &[(0, 0)])
}

fn deliver(tracker: &mut EchoTracker, topic: &str, payload: &str) {
    tracker.record_send(0, &Message::new(topic, payload.to_owned()));
    tracker.record_response(0, true);
}

#[tokio::test]
async fn only_the_edges_of_a_two_way_bridge_are_cyclic() {
    let inputs = [
        create_input("a", TopicSyntax::Mqtt, "#"),
        create_input("b", TopicSyntax::Nats, "x.>"),
    ];
    let outputs = [
        create_output("b"),
        create_output("a"),
        create_output("elsewhere"),
    ];
    assert!(!LoopDetector::new(&inputs, &outputs, &[(0, 0)]).is_cyclic(0, 0));

    let loop_detector = LoopDetector::new(&inputs, &outputs, &[(0, 0), (1, 1), (1, 2)]);
    assert!(
        loop_detector.is_cyclic(0, 0)
            && loop_detector.is_cyclic(1, 1)
            && !loop_detector.is_cyclic(1, 2)
    );
    deliver(&mut loop_detector.create_tracker(0).unwrap(), "x/y", "on");
    assert!(!loop_detector.is_echo(0, &Event::new("x/y", "on")));
    assert!(loop_detector.is_echo(1, &Event::new("x.y", "on")));
}

#[tokio::test]
async fn each_sent_message_matches_one_received_message() {
    let loop_detector = create_single_broker_loop("t");
    let mut tracker = loop_detector.create_tracker(0).unwrap();
    deliver(&mut tracker, "t", "on");
    deliver(&mut tracker, "t", "on");
    let echo_flags =
        ["off", "on", "on", "on"].map(|text| loop_detector.is_echo(0, &Event::new("t", text)));
    assert_eq!(echo_flags, [false, true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn an_unacknowledged_message_does_not_match_a_foreign_message() {
    let loop_detector = create_single_broker_loop("#");
    let is_echo = |text: &'static str| loop_detector.is_echo(0, &Event::new("t", text));
    let mut tracker = loop_detector.create_tracker(0).unwrap();
    deliver(&mut tracker, "t", "old");
    tracker.record_send(1, &Message::new("t", "refused"));
    tracker.record_response(1, false);
    tracker.record_send(2, &Message::new("t", "cut"));
    drop(tracker);
    assert!(!is_echo("refused") && !is_echo("cut"));
    tokio::time::sleep(Duration::from_secs(61)).await;
    assert!(!is_echo("old"));
}

#[tokio::test(start_paused = true)]
async fn an_output_waits_for_a_lagging_input_but_not_for_a_stalled_one() {
    let loop_detector = create_single_broker_loop("#");
    let mut tracker = loop_detector.create_tracker(0).unwrap();
    for n in 0..expected::CAPACITY {
        assert!(!tracker.is_input_lagging());
        deliver(&mut tracker, "t", &n.to_string());
    }
    assert!(tracker.is_input_lagging());
    assert!(loop_detector.is_echo(0, &Event::new("t", "0")));
    assert!(!tracker.is_input_lagging());
    deliver(&mut tracker, "t", "next");
    assert!(tracker.is_input_lagging());
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!tracker.is_input_lagging());
}
