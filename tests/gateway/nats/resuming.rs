//! Where a JetStream input resumes after a reconnect, a restart or the loss of its consumer.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::{INPUT, StreamFixture, assert_received_in_order, format_relay_config};
use crate::support::{Gateway, NatsServer, Proxy, generate_payloads, wait_until};

const DURABLE_INPUT: &str =
    "subjects = ['in.a']\nclient_name = 'gw'\njetstream.deliver_policy = 'new'";

fn format_unnamed_input(mode: &str) -> String {
    format!("subjects = ['in.a']\njetstream.mode = '{mode}'")
}

fn disconnect(gateway: &Gateway, proxy: &Proxy) {
    proxy.refuse_connections();
    gateway.wait_for_value("/inputs/source/connected", false);
}

fn check_resumption_after_reconnects(retention: &str) {
    for mode in ["pull", "push"] {
        let mut streams = StreamFixture::with_retention(retention);
        let (gateway, proxy) = streams.start_proxied_gateway(&format_unnamed_input(mode));
        // The first outage starts before any message is committed.
        for numbers in [0..100, 100..200, 200..300] {
            disconnect(&gateway, &proxy);
            streams.store_messages(numbers.clone());
            proxy.restore();
            assert_received_in_order(&streams.received, 0..numbers.end);
        }
        streams.wait_until_acknowledged();
    }
}

#[test]
fn an_interest_stream_keeps_messages_for_a_disconnected_input() {
    check_resumption_after_reconnects("interest");
}

#[test]
fn an_input_reconnects_to_a_work_queue_stream() {
    check_resumption_after_reconnects("workqueue");
}

#[test]
fn an_input_without_a_client_name_resumes_after_a_stop_and_after_a_kill() {
    for retention in ["limits", "interest", "workqueue"] {
        for mode in ["pull", "push"] {
            let mut streams = StreamFixture::with_retention(retention);
            let mut gateway = streams.start_gateway(&format_unnamed_input(mode));
            streams.store_messages(0..50);
            for (end_process, count) in [(Gateway::stop as fn(&mut _), 50), (Gateway::kill, 100)] {
                assert_received_in_order(&streams.received, 0..count);
                streams.wait_until_acknowledged();
                end_process(&mut gateway);
                streams.store_messages(count..count + 50);
                gateway.launch();
                assert_received_in_order(&streams.received, 0..count + 50);
            }
        }
    }
}

#[test]
fn a_lost_durable_consumer_is_recreated_behind_the_last_committed_message() {
    for mode in ["pull", "push"] {
        let mut streams = StreamFixture::start();
        streams.store_messages(1000..1005);
        let input = format!("{DURABLE_INPUT}\njetstream.mode = '{mode}'");
        let (mut gateway, proxy) = streams.start_proxied_gateway(&input);
        let mut config = streams.fetch_consumer_info("gw")["config"].take();
        config["max_ack_pending"] = 7.into();
        streams.create_consumer("gw", config);
        disconnect(&gateway, &proxy);
        proxy.restore();
        gateway.wait_until_connected();

        // The first loss happens before any message is committed.
        for numbers in [0..20, 20..40] {
            disconnect(&gateway, &proxy);
            streams.delete_consumers();
            streams.store_messages(numbers.clone());
            proxy.restore();
            assert_received_in_order(&streams.received, 0..numbers.end);
        }

        gateway.stop();
        streams.delete_consumers();
        streams.store_messages(40..60);
        gateway.launch();
        assert_received_in_order(&streams.received, 0..60);
        assert_eq!(
            streams.fetch_consumer_info("gw")["config"]["max_ack_pending"],
            7
        );
    }
}

#[test]
fn a_kill_and_a_lost_consumer_together_skip_nothing() {
    let unnamed_input = "subjects = ['in.a']\njetstream.deliver_policy = 'new'";
    for input in [DURABLE_INPUT, unnamed_input] {
        let mut streams = StreamFixture::start();
        streams.store_messages(1000..1005);
        let mut gateway = streams.start_gateway(input);
        streams.store_messages(0..20);
        streams.received.wait_for_count(20);
        gateway.kill();
        streams.delete_consumers();
        streams.store_messages(20..40);
        gateway.launch();
        assert_eq!(
            streams.received.wait_for_sequence(39),
            Vec::from_iter(0..40)
        );
    }
}

#[test]
fn a_stream_that_was_recreated_during_a_restart_is_read_from_its_start() {
    let unnamed_input = "subjects = ['in.a']\njetstream.deliver_policy = 'new'";
    for input in [DURABLE_INPUT, unnamed_input] {
        let mut streams = StreamFixture::start();
        let mut gateway = streams.start_gateway(input);
        streams.store_messages(0..10);
        assert_received_in_order(&streams.received, 0..10);
        gateway.stop();
        streams.recreate_input_stream("limits");
        streams.store_messages(10..40);
        gateway.launch();
        assert_received_in_order(&streams.received, 0..40);
    }
}

#[test]
fn a_restarted_and_updated_stream_keeps_the_position() {
    let (hub, mut source) = (StreamFixture::start(), StreamFixture::start());
    let input = format_unnamed_input("pull");
    let config = format_relay_config(source.server.port, &input, hub.server.port, "");
    source.store_messages(0..10);
    let mut gateway = Gateway::start_connected(&config);
    assert_received_in_order(&hub.received, 0..10);
    gateway.stop();
    // Server 2.9 changes the stream's `created` time in these steps.
    for max_msgs in [1000, 2000] {
        source.server.stop();
        source.server.launch();
        source.admin = source.server.client();
        let config = json!({ "name": "IN", "subjects": ["in.>"], "max_msgs": max_msgs });
        source.admin.call_jetstream_api("STREAM.UPDATE.IN", config);
    }
    source.store_messages(10..20);
    gateway.launch();
    assert_received_in_order(&hub.received, 0..20);
}

#[test]
fn new_messages_under_sequence_numbers_that_a_server_lost_are_not_discarded() {
    for input in [DURABLE_INPUT, &format_unnamed_input("pull")] {
        let (hub, mut source) = (StreamFixture::start(), StreamFixture::start());
        let proxy = Proxy::start(source.server.port);
        let gateway =
            Gateway::start_connected(&format_relay_config(proxy.port, input, hub.server.port, ""));
        let store = source.server.directory().join("jetstream");
        let backup = source.server.directory().join("backup");
        let restart_server = |source: &mut StreamFixture, change_files: &dyn Fn()| {
            source.wait_until_acknowledged();
            disconnect(&gateway, &proxy);
            source.server.stop();
            change_files();
            source.server.launch();
            source.admin = source.server.client();
        };
        source.store_messages(0..10);
        restart_server(&mut source, &|| {
            let copied = Command::new("cp")
                .arg("-a")
                .args([&store, &backup])
                .status();
            assert!(copied.unwrap().success());
        });
        proxy.restore();
        source.store_messages(10..20);
        hub.received.wait_for_count(20);
        // A power cut takes the server back to its last sync.
        restart_server(&mut source, &|| {
            fs::remove_dir_all(&store).unwrap();
            fs::rename(&backup, &store).unwrap();
        });
        source.store_messages(20..40);
        proxy.restore();
        assert_eq!(hub.received.wait_for_sequence(39), Vec::from_iter(0..40));
    }
}

#[test]
fn a_private_consumer_resumes_on_a_replicated_stream() {
    let servers = NatsServer::start_cluster();
    let mut admin = servers[0].client();
    for (retention, mode) in [("interest", "push"), ("workqueue", "pull")] {
        let config = json!({ "name": retention, "retention": retention, "num_replicas": 3 });
        let subject = format!("$JS.API.STREAM.CREATE.{retention}");
        wait_until("the stream", || {
            admin.request(&subject, config.to_string()).parse_json()["error"].is_null()
        });
        let (hub, proxy) = (StreamFixture::start(), Proxy::start(servers[1].port));
        let input = format!("subjects = ['{retention}']\njetstream.mode = '{mode}'");
        let gateway = Gateway::start_connected(&format_relay_config(
            proxy.port,
            &input,
            hub.server.port,
            "",
        ));
        disconnect(&gateway, &proxy);
        admin.publish_all(retention, generate_payloads(0..100));
        proxy.restore();
        assert_received_in_order(&hub.received, 0..100);
        // A second periodic check of the consumer shows that the first one accepted it.
        let restart_count = gateway.get_counter("/inputs/source/restarts");
        let checks = servers[1].client().subscribe("$JS.API.CONSUMER.INFO.>");
        wait_until("two checks of the consumer", || {
            admin.publish_all(retention, generate_payloads(100..101));
            checks.to_vec().len() >= 2
        });
        assert_eq!(
            gateway.get_counter("/inputs/source/restarts"),
            restart_count
        );
    }
}

#[test]
fn a_bound_consumer_that_is_recreated_further_ahead_skips_nothing() {
    let mut streams = StreamFixture::start();
    let config = json!({ "ack_policy": "explicit", "deliver_policy": "new" });
    streams.create_consumer("gw", config.clone());
    let mut gateway = streams.start_gateway("jetstream = { stream = 'IN', consumer = 'gw' }");
    streams.store_messages(0..10);
    assert_received_in_order(&streams.received, 0..10);
    gateway.stop();
    streams.delete_consumers();
    streams.store_messages(10..20);
    streams.create_consumer("gw", config);
    streams.store_messages(20..30);
    gateway.launch();
    assert_received_in_order(&streams.received, 0..30);
}

#[test]
fn a_lost_shared_consumer_is_recreated_behind_what_another_reader_left_unacknowledged() {
    let mut streams = StreamFixture::start();
    let input = format!("{DURABLE_INPUT}\njetstream.ack_wait = '1h'");
    let (gateway, proxy) = streams.start_proxied_gateway(&input);
    let mut other_reader = streams.server.client();
    let other_deliveries = streams.server.client().subscribe("taken");
    let pull_subject = "$JS.API.CONSUMER.MSG.NEXT.IN.gw";
    other_reader.send(pull_subject, "taken", &[], b"1");
    other_reader.round_trip();
    wait_until("both pulls", || {
        streams.fetch_consumer_info("gw")["num_waiting"] == 2
    });
    streams.store_messages(0..10);
    let unacknowledged = other_deliveries.wait_for_count(1)[0].parse_number();
    streams.received.wait_for_count(9);

    disconnect(&gateway, &proxy);
    streams.delete_consumers();
    streams.store_messages(10..12);
    proxy.restore();
    let mut expected = Vec::from_iter((0..10).filter(|n| *n != unacknowledged));
    expected.extend([unacknowledged, 10, 11]);
    let actual = Vec::from_iter(
        streams
            .received
            .wait_for_count(12)
            .iter()
            .map(|message| message.parse_number()),
    );
    assert_eq!(actual, expected);
}

#[test]
fn a_consumer_that_an_interest_stream_lost_raises_an_alarm() {
    let mut streams = StreamFixture::with_retention("interest");
    let (gateway, proxy) = streams.start_proxied_gateway(&format_unnamed_input("pull"));
    disconnect(&gateway, &proxy);
    streams.delete_consumers();
    streams.store_messages(0..5);
    proxy.restore();
    gateway.wait_for_error(INPUT, "an unknown number");
}

#[test]
fn a_position_file_is_imported_into_the_key_value_store() {
    let mut streams = StreamFixture::start();
    streams.store_messages(0..20);
    let created = streams
        .admin
        .call_jetstream_api("STREAM.INFO.IN", Value::Null)["created"]
        .take();
    let position = json!({
        "stream": "IN", "stream_created": created, "consumer_id": "2026-01-02T03:04:05.12Z",
        "consumer_config": {
            "durable_name": "gw", "deliver_policy": "new", "ack_policy": "explicit",
            "ack_wait": 30_000_000_000u64, "max_deliver": -1, "filter_subject": "in.a",
            "replay_policy": "instant", "max_waiting": 512, "max_ack_pending": 7, "num_replicas": 0,
        },
        "has_other_readers": false, "newest": null, "floor": 10, "committed": { "1": 10 },
        "max_timestamp": 0,
    });
    let mut gateway = Gateway::prepare(&streams.format_config(DURABLE_INPUT));
    // The file name is the CRC-32 of the input's and the consumer's name.
    let path = gateway.get_data_dir().join("nats/a00aed5d");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    tagferry::util::redundant_file::write(&path, position.to_string().as_bytes()).unwrap();
    gateway.launch();
    assert_received_in_order(&streams.received, 10..20);
    assert_eq!(
        streams.fetch_consumer_info("gw")["config"]["max_ack_pending"],
        7
    );
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 0);

    gateway.stop();
    streams.delete_consumers();
    streams.store_messages(20..30);
    gateway.launch();
    assert_received_in_order(&streams.received, 10..30);
}

#[test]
fn the_position_is_not_written_for_each_message_and_a_damaged_one_skips_nothing() {
    let mut streams = StreamFixture::start();
    let mut gateway = streams.start_gateway(&format_unnamed_input("pull"));
    let directory = gateway.get_data_dir().join("kv/nats-positions");
    let read_files = || {
        let paths = fs::read_dir(&directory).unwrap();
        let paths = paths.map(|entry| entry.unwrap().path());
        Vec::from_iter(paths.map(|path| (fs::read(&path).unwrap(), path)))
    };
    let files_at_start = read_files();
    assert!(!files_at_start.is_empty());
    for n in 0..20 {
        streams.store_messages(n..n + 1);
        streams.received.wait_for_count(n as usize + 1);
    }
    assert_eq!(read_files(), files_at_start);

    gateway.stop();
    assert_eq!(streams.list_consumers(), Vec::<Value>::new());
    for (_, path) in read_files() {
        fs::write(path, "damaged").unwrap();
    }
    streams.store_messages(20..30);
    gateway.launch();
    assert_eq!(
        streams.received.wait_for_sequence(29),
        Vec::from_iter(0..30)
    );
}
