//! The output.

use serde_json::{Value, json};

use super::{OUTPUT, assert_received_in_order, create_padded_payload, format_relay_config};
use crate::support::{Gateway, NatsClient, NatsServer, Proxy, generate_payloads, wait_until};

/// Relays what `publisher` sends on `a` or `b` to `sink_port`, with the subject prefix `out.`.
struct RelayFixture {
    gateway: Gateway,
    publisher: NatsClient,
    _source: NatsServer,
}

impl RelayFixture {
    fn start(sink_port: u16, output: &str) -> Self {
        let source = NatsServer::start();
        let config = format_relay_config(source.port, "subjects = ['a', 'b']", sink_port, output);
        let gateway = Gateway::start(&config);
        gateway.wait_for_value("/inputs/source/connected", true);
        Self {
            gateway,
            publisher: source.client(),
            _source: source,
        }
    }
}

#[test]
fn a_missing_stream_blocks_the_queue_and_keeps_order() {
    let hub = NatsServer::start();
    let mut admin = hub.client();
    admin.create_stream("OUT", &["out.a"]);
    let received = admin.collect_stream("OUT");
    let mut fixture = RelayFixture::start(hub.port, "");
    fixture
        .publisher
        .publish_all("a", generate_payloads(0..100));
    fixture
        .publisher
        .publish_all("b", generate_payloads(100..3000));
    fixture
        .gateway
        .wait_for_alarm("outputs.sink", "refused", true);
    fixture
        .gateway
        .wait_for_error(OUTPUT, "no stream captures the subject `out.b`");
    fixture.gateway.wait_for_value("/outputs/sink/queued", 2900);
    let failure_count = fixture.gateway.get_counter("/outputs/sink/failures");
    fixture
        .gateway
        .wait_for_status("/outputs/sink/failures", |it| {
            it.as_u64() > Some(failure_count + 15)
        });
    assert_eq!(
        fixture
            .gateway
            .read_log()
            .matches("connector{id=outputs.sink type=nats}: connected")
            .count(),
        1
    );

    let wider = json!({ "name": "OUT", "subjects": ["out.*"] });
    admin.call_jetstream_api("STREAM.UPDATE.OUT", wider);
    assert_received_in_order(&received, 0..3000);
}

#[test]
fn a_core_subscriber_does_not_count_as_a_stream() {
    let hub = NatsServer::start();
    let _listener = hub.client().subscribe("out.>");
    let mut fixture = RelayFixture::start(hub.port, "timeout = '1s'");
    fixture.publisher.publish("a", "1");
    fixture
        .gateway
        .wait_for_error(OUTPUT, "no stream acknowledged `out.a`");
    assert_eq!(fixture.gateway.get_counter("/outputs/sink/queued"), 1);
}

#[test]
fn a_denied_publish_holds_the_queue_until_it_is_allowed() {
    for output in ["", "jetstream = false"] {
        let users = |allowed: &str| {
            format!(
                "no_auth_user: admin\nauthorization {{ users: [{{ user: admin, password: p }},
                 {{ user: box, password: p, permissions: {{ publish: [{allowed}] }} }}] }}"
            )
        };
        let mut hub = NatsServer::start_with_config(&users("out.a"));
        hub.client().create_stream("OUT", &["out.*"]);
        let mut fixture = RelayFixture::start(
            hub.port,
            &format!("username = 'box'\npassword = 'p'\n{output}"),
        );
        for (subject, numbers) in [("a", 0..5), ("b", 5..10)] {
            fixture
                .publisher
                .publish_all(subject, generate_payloads(numbers));
        }
        fixture
            .gateway
            .wait_for_alarm("outputs.sink", "refused", true);
        fixture
            .gateway
            .wait_for_error(OUTPUT, r#"Publish to "out.b""#);
        fixture.gateway.wait_for_value("/outputs/sink/queued", 5);

        hub.configure(&users("out.a, out.b"));
        hub.stop();
        hub.launch();
        assert_received_in_order(&hub.client().collect_stream("OUT"), 0..10);
    }
}

#[test]
fn a_denied_subject_goes_to_dead_letters_while_another_is_allowed() {
    for output in ["", "jetstream = false"] {
        let hub = NatsServer::start_with_config(
            "no_auth_user: admin\nauthorization { users: [{ user: admin, password: p },
             { user: box, password: p, permissions: { publish: [out.a] } }] }",
        );
        hub.client().create_stream("OUT", &["out.*"]);
        let received = hub.client().collect_stream("OUT");
        let mut fixture = RelayFixture::start(
            hub.port,
            &format!("username = 'box'\npassword = 'p'\n{output}"),
        );
        // More permission violations at once than the client library queues.
        for (subject, numbers) in [("a", 0..300), ("b", 1000..1500), ("a", 300..310)] {
            fixture
                .publisher
                .publish_all(subject, generate_payloads(numbers));
        }
        fixture.gateway.wait_for_value("/dead_letters", 500);
        fixture
            .gateway
            .wait_for_value("/outputs/sink/delivered", 310);
        assert_received_in_order(&received, 0..310);
    }
}

#[test]
fn oversize_messages_are_rejected_and_the_rest_are_delivered() {
    let hub = NatsServer::start_with_config("max_payload: 8KB");
    let mut admin = hub.client();
    let stream = json!({ "name": "OUT", "subjects": ["out.>"], "max_msg_size": 2000 });
    admin.call_jetstream_api("STREAM.CREATE.OUT", stream);
    let received = admin.collect_stream("OUT");
    let mut fixture = RelayFixture::start(hub.port, "");
    let payloads = [
        create_padded_payload(0, 1),
        create_padded_payload(7, 9000),
        create_padded_payload(8, 3000),
        create_padded_payload(1, 1),
    ];
    fixture.publisher.publish_all("a", payloads);
    assert_received_in_order(&received, 0..2);
    fixture
        .gateway
        .wait_for_value("/outputs/sink/dropped_by_reason/rejected", 2);
    fixture.gateway.wait_for_value("/outputs/sink/queued", 0);
    assert_eq!(fixture.gateway.get_counter("/outputs/sink/restarts"), 0);
}

#[test]
fn order_is_kept_on_a_full_stream_that_discards_new_messages() {
    let hub = NatsServer::start();
    let mut admin = hub.client();
    let stream =
        json!({ "name": "OUT", "subjects": ["out.>"], "max_bytes": 20_000, "discard": "new" });
    admin.call_jetstream_api("STREAM.CREATE.OUT", stream);
    let received = admin.collect_stream("OUT");
    let mut fixture = RelayFixture::start(hub.port, "");
    // A small message would fit where the large one before it did not.
    let payloads = (0..40).map(|n| create_padded_payload(n, if n % 2 == 0 { 6000 } else { 1 }));
    fixture.publisher.publish_all("a", payloads);
    fixture.gateway.wait_for_error(OUTPUT, "maximum bytes");
    wait_until("the stream to accept every message", || {
        let read = received.to_vec().len();
        admin.call_jetstream_api("STREAM.PURGE.OUT", json!({ "seq": read + 1 }));
        read == 40
    });
    assert_received_in_order(&received, 0..40);
}

#[test]
fn a_message_whose_acknowledgement_was_lost_is_sent_again_and_stored_once() {
    let hub = NatsServer::start();
    let mut admin = hub.client();
    admin.create_stream("OUT", &["out.>"]);
    let (received, proxy) = (admin.collect_stream("OUT"), Proxy::start(hub.port));
    let mut fixture = RelayFixture::start(proxy.port, "");
    fixture.publisher.publish_all("a", generate_payloads(0..2));
    fixture.gateway.wait_for_value("/outputs/sink/delivered", 2);
    proxy.discard_responses();
    fixture.publisher.publish_all("a", generate_payloads(2..50));
    received.wait_for_count(50);
    assert_eq!(fixture.gateway.get_counter("/outputs/sink/delivered"), 2);
    proxy.reset_connections();
    fixture
        .gateway
        .wait_for_value("/outputs/sink/delivered", 50);
    let stream = admin.call_jetstream_api("STREAM.INFO.OUT", Value::Null);
    assert_eq!(stream["state"]["messages"], 50);
    assert!(
        received.to_vec()[0]
            .get_header("Nats-Msg-Id")
            .unwrap()
            .starts_with("sink-")
    );
}

#[test]
fn core_messages_stay_queued_until_the_server_has_read_them() {
    let hub = NatsServer::start();
    let (received, proxy) = (hub.client().subscribe("out.>"), Proxy::start(hub.port));
    let mut fixture = RelayFixture::start(proxy.port, "jetstream = false\ntimeout = '1s'");
    fixture.gateway.wait_until_connected();
    proxy.discard_requests();
    fixture.publisher.publish_all("a", generate_payloads(0..50));
    assert_received_in_order(&received, 0..50);
    assert!(fixture.gateway.get_counter("/outputs/sink/restarts") > 0);
}
