//! JetStream consumers after the loss of a connection, a consumer or a stream.

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use super::{
    INPUT, StreamFixture, assert_received_in_order, create_padded_payload, format_relay_config,
};
use crate::support::{Gateway, NatsServer, Proxy, generate_payloads, wait_until};

#[test]
fn binding_reports_a_missing_stream_or_consumer_and_recovers_once_it_exists() {
    let mut streams = StreamFixture::start();
    streams
        .admin
        .call_jetstream_api("STREAM.DELETE.IN", Value::Null);
    let input = "jetstream = { stream = 'IN', consumer = 'c', pull_timeout = '500ms' }";
    let gateway = Gateway::start(&streams.format_config(input));
    let consumer = json!({ "ack_policy": "explicit", "deliver_policy": "new" });
    for round in 0..2 {
        gateway.wait_for_error(INPUT, "stream `IN` not found");
        streams.admin.create_stream("IN", &["in.>"]);
        for n in [2 * round, 2 * round + 1] {
            gateway.wait_for_error(INPUT, "consumer `c` not found");
            streams.create_consumer("c", consumer.clone());
            streams.store_messages(n..n + 1);
            assert_received_in_order(&streams.received, 0..n + 1);
            streams
                .admin
                .call_jetstream_api("CONSUMER.DELETE.IN.c", Value::Null);
        }
        streams
            .admin
            .call_jetstream_api("STREAM.DELETE.IN", Value::Null);
    }
}

#[test]
fn an_ephemeral_consumer_resumes_after_the_last_committed_message() {
    for mode in ["pull", "push"] {
        let (hub, mut source) = (StreamFixture::start(), NatsServer::start());
        source.client().create_stream("IN", &["in.>"]);
        source
            .client()
            .request("in.a", create_padded_payload(99, 1));
        let proxy = Proxy::start(source.port);
        let input = format!(
            "subjects = ['in.a']\njetstream = {{ mode = '{mode}', deliver_policy = 'new' }}"
        );
        let gateway = Gateway::start_connected(&format_relay_config(
            proxy.port,
            &input,
            hub.server.port,
            "",
        ));
        // Once before anything was committed, and once after.
        for numbers in [0..5, 5..10] {
            proxy.refuse_connections();
            gateway.wait_for_value("/inputs/source/connected", false);
            source.stop();
            source.launch();
            source
                .client()
                .publish_all("in.a", generate_payloads(numbers.clone()));
            proxy.restore();
            assert_received_in_order(&hub.received, 0..numbers.end);
        }

        proxy.refuse_connections();
        let mut admin = source.client();
        admin.call_jetstream_api("STREAM.DELETE.IN", Value::Null);
        admin.create_stream("IN", &["in.>"]);
        admin.publish_all("in.a", generate_payloads(10..40));
        proxy.restore();
        assert_received_in_order(&hub.received, 0..40);
    }
}

#[test]
fn deliveries_lost_with_a_connection_are_redelivered_before_newer_ones() {
    for (mode, policy) in [("pull", "explicit"), ("pull", "all"), ("push", "explicit")] {
        let mut streams = StreamFixture::start();
        let proxy = Proxy::start(streams.server.port);
        let input = format!(
            "subjects = ['in.a']\nclient_name = 'gw'\njetstream = {{ mode = '{mode}', ack_policy = '{policy}', ack_wait = '1h' }}"
        );
        let _gateway = Gateway::start_connected(&format_relay_config(
            proxy.port,
            &input,
            streams.server.port,
            "",
        ));
        let is_read = |streams: &mut StreamFixture| {
            let info = streams.fetch_consumer_info("gw");
            info["num_waiting"] == 1 || info["push_bound"] == true
        };
        wait_until("the gateway to pull or subscribe", || is_read(&mut streams));
        proxy.discard_responses();
        streams.store_messages(0..20);
        wait_until("deliveries", || {
            streams.fetch_consumer_info("gw")["num_ack_pending"] == 20
        });
        proxy.refuse_connections();
        wait_until("the server to detect the disconnect", || {
            !is_read(&mut streams)
        });
        streams.store_messages(20..40);
        proxy.restore();
        assert_received_in_order(&streams.received, 0..40);
        wait_until("acknowledgements", || {
            streams.fetch_consumer_info("gw")["num_ack_pending"] == 0
        });
    }
}

#[test]
fn order_is_kept_while_the_server_has_a_half_open_connection() {
    let mut streams = StreamFixture::start();
    let proxy = Proxy::start(streams.server.port);
    let input = "subjects = ['in.a']\nclient_name = 'gw'\nkeep_alive = '1s'\n\
                 jetstream = { ack_wait = '1h', pull_timeout = '8s' }";
    let _gateway = Gateway::start_connected(&format_relay_config(
        proxy.port,
        input,
        streams.server.port,
        "",
    ));
    wait_until("a pull", || {
        streams.fetch_consumer_info("gw")["num_waiting"] == 1
    });
    proxy.discard_traffic();
    proxy.restore();
    streams.store_messages(0..20);
    wait_until("a new connection", || proxy.count_connections() > 1);
    streams.store_messages(20..40);
    assert_received_in_order(&streams.received, 0..40);
}

#[test]
fn a_stored_message_with_a_malformed_header_is_delivered_and_blocks_nothing() {
    for durable in ["", "client_name = 'gw'"] {
        let mut streams = StreamFixture::start();
        streams.store_messages(0..3);
        streams.admin.send(
            "in.a",
            "",
            &[("Not a name", "x")],
            &create_padded_payload(3, 1),
        );
        streams.store_messages(4..8);
        let input = format!("subjects = ['in.a']\njetstream.ack_wait = '1h'\n{durable}");
        let gateway = Gateway::start(&streams.format_config(&input));
        assert_eq!(streams.received.wait_for_sequence(7), Vec::from_iter(0..8));
        streams.store_messages(8..9);
        assert_eq!(streams.received.wait_for_sequence(8), Vec::from_iter(0..9));
        assert!(gateway.read_log().contains("malformed header"));
    }
}

#[test]
fn a_failed_commit_is_negatively_acknowledged_and_redelivered() {
    // SAFETY: ignoring a signal runs no code. The gateway inherits this, so its writes just fail.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let mut streams = StreamFixture::start();
    let acks = streams.server.client().subscribe("$JS.ACK.>");
    let gateway =
        streams.start_gateway("subjects = ['in.a']\nclient_name = 'gw'\njetstream.ack_wait = '1h'");
    let limit_files = |current| {
        let pid = Pid::from_raw(gateway.process().pid().try_into().unwrap());
        prlimit(
            pid,
            Resource::Fsize,
            Rlimit {
                current,
                maximum: None,
            },
        )
        .unwrap();
    };
    limit_files(Some(0));
    streams.store_messages(0..1);
    assert_eq!(acks.wait_for_count(1)[0].to_text(), "-NAK");
    limit_files(None);
    assert_eq!(streams.received.wait_for_sequence(0), [0]);
}
