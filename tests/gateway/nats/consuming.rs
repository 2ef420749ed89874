//! JetStream consumers in normal operation.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};

use super::{
    INPUT, StreamFixture, assert_received_in_order, create_padded_payload, format_relay_config,
};
use crate::support::{Gateway, Proxy, reserve_port, wait_until};

#[test]
fn every_mode_and_ack_policy_delivers_once_and_in_order_across_a_clean_stop() {
    for mode in ["pull", "push"] {
        for policy in ["explicit", "all", "none"] {
            let mut streams = StreamFixture::start();
            streams.store_messages(0..1200);
            let mut gateway = streams.start_gateway(&format!(
                "subjects = ['in.*']\nclient_name = 'gw'\njetstream = {{ mode = '{mode}', ack_policy = '{policy}' }}"
            ));
            assert_received_in_order(&streams.received, 0..1200);
            gateway.wait_for_value("/inputs/source/ack_pending_count", 0);
            let status = &gateway.get_status()["inputs"]["source"];
            assert_eq!([&status["stream"], &status["consumer"]], ["IN", "gw"]);
            gateway.stop();
            streams.store_messages(1200..1210);
            gateway.launch();
            assert_received_in_order(&streams.received, 0..1210);
            assert_eq!(
                gateway.get_counter("/inputs/source/restarts"),
                0,
                "{mode} {policy}"
            );
        }
    }
}

#[test]
fn the_deliver_policy_sets_the_start_of_a_new_consumer() {
    for (policy, first) in [("all", 0), ("last", 4), ("new", 5)] {
        let mut streams = StreamFixture::start();
        streams.store_messages(0..5);
        let input = format!("subjects = ['in.a']\njetstream.deliver_policy = '{policy}'");
        let _gateway = streams.start_gateway(&input);
        streams.store_messages(5..7);
        assert_received_in_order(&streams.received, first..7);
    }
}

#[test]
fn several_subjects_receive_only_matching_messages() {
    let mut streams = StreamFixture::start();
    let _gateway = streams.start_gateway("subjects = ['in.a', 'in.b.*']\njetstream = true");
    for (subject, n) in [
        ("in.a", 0),
        ("in.c", 9),
        ("in.b.x", 1),
        ("in.b", 9),
        ("in.a", 2),
    ] {
        streams.admin.request(subject, create_padded_payload(n, 1));
    }
    assert_received_in_order(&streams.received, 0..3);
}

#[test]
fn a_durable_consumer_is_updated_or_the_conflict_is_reported() {
    let mut streams = StreamFixture::start();
    streams.create_consumer("gw", json!({ "ack_policy": "explicit" }));
    let input = |setting| format!("subjects = ['in.a']\nclient_name = 'gw'\njetstream.{setting}");
    streams.start_gateway(&input("ack_wait = '7s'")).stop();
    assert_eq!(
        streams.fetch_consumer_info("gw")["config"]["ack_wait"],
        7_000_000_000u64
    );
    let gateway = Gateway::start(&streams.format_config(&input("ack_policy = 'all'")));
    gateway.wait_for_error(INPUT, "exists with other settings");
}

#[test]
fn attaching_to_a_durable_consumer_keeps_the_settings_that_the_input_does_not_configure() {
    for mode in ["pull", "push"] {
        let mut streams = StreamFixture::start();
        let expected = json!({
            "ack_policy": "explicit", "deliver_policy": "new", "ack_wait": 9_000_000_000u64,
            "max_ack_pending": 7, "max_deliver": 5, "description": "set by the operator",
        });
        let mut config = expected.clone();
        config["deliver_subject"] = json!((mode == "push").then_some("pushed"));
        streams.create_consumer("gw", config);
        let input = format!("subjects = ['in.a']\nclient_name = 'gw'\njetstream.mode = '{mode}'");
        let _gateway = streams.start_gateway(&input);
        streams.store_messages(0..100);
        assert_received_in_order(&streams.received, 0..100);
        let config = &streams.fetch_consumer_info("gw")["config"];
        assert_eq!(config["filter_subject"], "in.a");
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&config[key], value, "{mode}: {key}");
        }
    }
}

#[test]
fn a_message_over_max_bytes_arrives_without_a_pull_loop() {
    let mut streams = StreamFixture::start();
    let pulls = streams
        .server
        .client()
        .subscribe("$JS.API.CONSUMER.MSG.NEXT.>");
    let _gateway = streams.start_gateway("subjects = ['in.a']\njetstream.max_bytes = '1KiB'");
    for (n, size) in [(0, 10), (1, 50_000), (2, 10)] {
        streams
            .admin
            .request("in.a", create_padded_payload(n, size));
    }
    assert_received_in_order(&streams.received, 0..3);
    let pulls = pulls.to_vec();
    assert!(pulls.len() < 8, "{}", pulls.len());
    assert_eq!(pulls[0].parse_json()["max_bytes"], 1024);
}

#[test]
fn a_backlog_of_large_messages_stays_in_the_budget_and_in_order() {
    for mode in ["pull", "push"] {
        let mut streams = StreamFixture::start();
        let input = format!("subjects = ['in.a']\njetstream.mode = '{mode}'");
        let gateway = streams.start_gateway(&input);
        let before = gateway.process().read_status_field("VmRSS");
        streams
            .admin
            .publish_all("in.a", (0..40).map(|n| create_padded_payload(n, 1_000_000)));
        gateway.wait_for_value("/outputs/sink/delivered", 40);
        let growth = gateway.process().read_status_field("VmHWM") - before;
        assert!(growth < 20 * 1024, "{mode}: {growth} KiB");
        assert_received_in_order(&streams.received, 0..40);
    }
}

#[test]
fn a_route_failure_is_dead_lettered_after_max_retries() {
    for retries in [0, 2] {
        let mut streams = StreamFixture::start();
        let input = format!(
            "subjects = ['in.a']\nclient_name = 'gw'\njetstream = {{ max_retries = {retries}, retry_delay = '20ms' }}"
        );
        let gateway =
            Gateway::start_connected(&(streams.format_config(&input) + "when = 'msg.data.n >= 0'"));
        streams.admin.request("in.a", "{}");
        streams.store_messages(0..1);
        gateway.wait_for_value("/dead_letters", 1);
        assert_received_in_order(&streams.received, 0..1);
        wait_until("acknowledgements", || {
            streams.fetch_consumer_info("gw")["num_ack_pending"] == 0
        });
        assert_eq!(
            streams.fetch_consumer_info("gw")["delivered"]["consumer_seq"],
            2 + retries
        );
    }
}

#[test]
fn a_full_queue_causes_no_redeliveries() {
    for push_to in [Value::Null, json!("pushed")] {
        let mut streams = StreamFixture::start();
        let config = json!({
            "ack_policy": "explicit", "ack_wait": 1_500_000_000, "max_deliver": 2, "deliver_subject": push_to,
        });
        streams.create_consumer("gw", config);
        let uplink = Proxy::start(streams.server.port);
        uplink.refuse_connections();
        streams
            .admin
            .publish_all("in.a", (0..12).map(|n| create_padded_payload(n, 400_000)));
        let input = "jetstream = { stream = 'IN', consumer = 'gw' }";
        let output = "queue.max_size = '256KiB'";
        let gateway = Gateway::start(&format_relay_config(
            streams.server.port,
            input,
            uplink.port,
            output,
        ));
        let acks = streams.server.client().subscribe("$JS.ACK.IN.gw.>");
        wait_until("three times ack_wait to pass", || {
            let all = acks.to_vec();
            let waiting = all.iter().rfind(|it| it.payload == b"+WPI");
            waiting.is_some_and(|last| all.iter().filter(|it| *it == last).count() > 9)
        });
        uplink.restore();
        assert_received_in_order(&streams.received, 0..12);
        assert_eq!(
            streams.fetch_consumer_info("gw")["delivered"]["consumer_seq"],
            12
        );
        assert_eq!(gateway.get_counter("/inputs/source/dropped"), 0);
    }
}

/// Proxies one connection, limited to 80 kB/s from the server.
fn start_slow_proxy(server_port: u16) -> u16 {
    let port = reserve_port();
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    std::thread::spawn(move || {
        let client = listener.accept().unwrap().0;
        let server = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &client, &mut &server));
            let mut chunk = [0; 4000];
            while let Ok(count @ 1..) = (&server).read(&mut chunk)
                && (&client).write_all(&chunk[..count]).is_ok()
            {
                std::thread::sleep(Duration::from_millis(50));
            }
        });
    });
    port
}

#[test]
fn a_backlog_on_a_slow_link_causes_no_timeout() {
    let mut streams = StreamFixture::start();
    streams
        .admin
        .publish_all("in.a", (0..450).map(|n| create_padded_payload(n, 1000)));
    let (proxy_port, input) = (
        start_slow_proxy(streams.server.port),
        "subjects = ['in.a']\ntimeout = '2s'\njetstream = true",
    );
    let gateway = Gateway::start(&format_relay_config(
        proxy_port,
        input,
        streams.server.port,
        "",
    ));
    assert_received_in_order(&streams.received, 0..450);
    assert_eq!(gateway.get_counter("/inputs/source/restarts"), 0);
}
