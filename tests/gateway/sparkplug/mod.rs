//! The Sparkplug B output, against Mosquitto and a host on pysparkplug.

pub(crate) mod host;
mod points;
mod sessions;

use serde_json::json;

use self::host::{Host, find_metric};
use crate::support::{
    Gateway, Mosquitto, MqttClient, Proxy, generate_payloads, wait_for, wait_until,
};
use crate::uplink::{launch_gateway, prepare_gateway};

fn prepare_node(broker_port: u16, settings: &str) -> (Gateway, u16) {
    prepare_gateway(&format!(
        "type = 'sparkplug'\nurl = 'mqtt://127.0.0.1:{broker_port}'\ngroup_id = 'plant'\n{settings}"
    ))
}

fn start_connected_node(broker_port: u16, settings: &str) -> (Gateway, MqttClient) {
    let (gateway, device) = launch_gateway(prepare_node(broker_port, settings));
    gateway.wait_until_connected();
    (gateway, device)
}

#[test]
fn a_new_metric_or_type_causes_a_rebirth_and_a_new_device_only_its_own_birth() {
    let broker = Mosquitto::start();
    let host = Host::start(broker.port, None);
    let (gateway, mut device) = start_connected_node(broker.port, "");
    let mut publish = |topic, payload: &str, data_count| {
        device.publish(topic, payload);
        host.wait_for_messages("DDATA", data_count);
        let birth = host.list_messages("DBIRTH").pop().unwrap();
        (host.list_messages("NBIRTH").len(), birth)
    };

    let (birth_count, birth) = publish("site/a", "\u{feff}{\"t\":20,\"nested\":{}}\r\n", 1);
    assert_eq!(birth["topic"], "spBv1.0/plant/DBIRTH/gw/site:a");
    assert_eq!(birth["metrics"].as_array().unwrap().len(), 1);
    assert_eq!(find_metric(&birth, "t")["type"], "DOUBLE");
    assert_eq!(birth_count, 1);
    assert_eq!(birth["is_compressed"], false);
    assert_eq!(publish("site/a", r#"{"t":20.5}"#, 2).0, 1);
    let (birth_count, birth) = publish("site/a", r#"{"note":"a \"b\" °C"}"#, 3);
    assert_eq!(find_metric(&birth, "t")["value"], 20.5);
    assert_eq!(find_metric(&birth, "note")["value"], "a \"b\" °C");
    assert_eq!(birth_count, 2);
    let (birth_count, birth) = publish("site/a", r#"{"t":"off"}"#, 4);
    assert_eq!(find_metric(&birth, "t")["type"], "STRING");
    assert_eq!(birth_count, 3);
    let (birth_count, birth) = publish("site/b", "true", 5);
    assert_eq!(find_metric(&birth, "value")["type"], "BOOLEAN");
    assert_eq!(birth_count, 3);

    assert_eq!(host.list_bd_seqs("NBIRTH"), [0, 0, 0]);
    assert!(
        host.list_updates("t")
            .iter()
            .all(|it| it["is_historical"] == false)
    );
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
}

#[test]
fn nested_values_become_metrics_that_are_bad_while_their_parent_is_bad() {
    let broker = Mosquitto::start();
    let host = Host::start(broker.port, None);
    let (gateway, mut device) = start_connected_node(broker.port, "");
    let mut publish = |number: u64, mut values: serde_json::Value, bad| {
        values["n"] = number.into();
        let event = json!({ "device": "press", "values": values, "bad": bad });
        device.publish("a", event.to_string());
        let has_number = |it: &_| find_metric(it, "n")["value"].as_f64() == Some(number as f64);
        let find_message = || host.list_messages("DDATA").into_iter().find(has_number);
        wait_for("the DDATA", find_message)
    };
    let values = json!({ "list": [1.5, [2.5]], "lists": { "mode": "on" } });
    let data = publish(0, values, json!({}));
    assert_eq!(find_metric(&data, "list/0")["value"], 1.5);
    assert_eq!(find_metric(&data, "list/1/0")["value"], 2.5);
    assert_eq!(find_metric(&data, "lists/mode")["value"], "on");

    let data = publish(1, json!({}), json!({ "list": "timeout" }));
    for name in ["list/0", "list/1/0"] {
        let metric = find_metric(&data, name);
        assert!(metric["value"].is_null(), "{data}");
        assert_eq!(metric["properties"]["Quality"], 0, "{data}");
    }
    assert!(find_metric(&data, "lists/mode").is_null(), "{data}");
    let data = publish(2, json!({ "list": [3.5] }), json!({}));
    assert_eq!(find_metric(&data, "list/0")["value"], 3.5);

    device.publish("a", r#"{"t":1}"#);
    device.publish(
        "a",
        json!({ "t": "off", "unsent": 1, "list": vec![0; 4097] }).to_string(),
    );
    gateway.wait_for_value("/dead_letters", 1);
    // The new metric causes a birth, which has no name, value or type of the dead letter.
    device.publish("a", r#"{"added":1}"#);
    let birth = wait_for("the DBIRTH", || {
        let mut births = host.list_messages("DBIRTH").into_iter();
        births.find(|birth| !find_metric(birth, "added").is_null())
    });
    assert_eq!(find_metric(&birth, "t")["type"], "DOUBLE", "{birth}");
    assert_eq!(find_metric(&birth, "t")["value"], 1.0, "{birth}");
    assert!(find_metric(&birth, "unsent").is_null(), "{birth}");
}

#[test]
fn a_time_from_an_unsynchronized_clock_is_flagged() {
    let broker = Mosquitto::start();
    let host = Host::start(broker.port, None);
    let (mut gateway, port) = prepare_node(broker.port, "");
    let config = std::fs::read_to_string(gateway.config_path()).unwrap();
    gateway.write_config(&config.replace("[gateway]", "[gateway]\nrtc = false"));
    gateway.enable_fake_clock("-15y");
    let (gateway, mut device) = launch_gateway((gateway, port));
    let mut get_flag = |value: f64| {
        device.publish("a", json!({ "t": value }).to_string());
        let metric = wait_for("the DDATA", || {
            host.list_updates("t")
                .into_iter()
                .find(|it| it["value"] == value)
        });
        metric["properties"]["time_unsure"].clone()
    };
    assert_eq!(get_flag(1.0), true);
    gateway.set_clock("+0");
    gateway.wait_for_value("/gateway/clock_sure", true);
    assert_eq!(get_flag(2.0), false);
    assert!(get_flag(3.0).is_null());
}

#[test]
fn an_event_that_cannot_be_sent_becomes_a_dead_letter_and_leaves_no_gap() {
    let broker = Mosquitto::start_with_config("allow_anonymous true\nmax_packet_size 2000");
    let host = Host::start(broker.port, None);
    let (gateway, mut device) = start_connected_node(broker.port, "max_metrics = 3");
    device.publish("a/b", r#"{"n":0,"text":""}"#);
    host.wait_for_numbers(1);
    let oversize = json!({"text": "x".repeat(3000)}).to_string();
    let invalid = ["[1]", r#"{"n":9,"#, "{}", r#"{"":1}"#, &oversize];
    device.publish_all("a/b", invalid.map(|it| it.as_bytes().to_vec()));
    device.publish("a:b", r#"{"n":9}"#);
    device.publish("c", r#"{"x":1,"y":2}"#);
    device.publish("a/b", r#"{"n":1}"#);
    host.wait_for_numbers(2);
    gateway.wait_for_value("/dead_letters", 7);
}

#[test]
fn text_over_the_packet_size_does_not_block_the_birth_of_its_device() {
    let broker = Mosquitto::start_with_config("allow_anonymous true\nmax_packet_size 2000");
    let host = Host::start(broker.port, None);
    let (gateway, mut device) = start_connected_node(broker.port, "");
    device.publish("a", r#"{"n":0,"short":"ok"}"#);
    host.wait_for_numbers(1);
    device.publish("a", json!({ "long": "x".repeat(3000) }).to_string());
    device.publish("a", r#"{"n":1}"#);
    host.wait_for_numbers(2);
    gateway.wait_for_value("/dead_letters", 1);
    let birth = host.wait_for_messages("DBIRTH", 2).remove(1);
    assert_eq!(find_metric(&birth, "short")["value"], "ok", "{birth}");
    assert_eq!(find_metric(&birth, "long")["properties"]["Quality"], 500);
}

/// On MQTT 3.1.1 the broker cannot announce its limit, and disconnects on a larger packet.
fn start_node_with_unannounced_limit() -> (Mosquitto, Host, Gateway, MqttClient) {
    let broker = Mosquitto::start_with_config("allow_anonymous true\nmax_packet_size 2000");
    let host = Host::start(broker.port, None);
    let (gateway, mut device) = start_connected_node(broker.port, "version = '3.1.1'");
    device.publish("a", r#"{"n":0,"short":"ok"}"#);
    host.wait_for_numbers(1);
    (broker, host, gateway, device)
}

#[test]
fn text_over_an_unannounced_packet_size_is_the_only_dead_letter() {
    let (_broker, host, gateway, mut device) = start_node_with_unannounced_limit();
    device.publish("a", json!({ "long": "x".repeat(3000) }).to_string());
    device.publish_all("a", generate_payloads(1..10));
    host.wait_for_numbers(10);
    gateway.wait_for_value("/outputs/cloud/queued", 0);
    assert_eq!(gateway.get_counter("/dead_letters"), 1);
    let birth = host.list_messages("DBIRTH").pop().unwrap();
    assert_eq!(find_metric(&birth, "short")["value"], "ok", "{birth}");
    assert_eq!(find_metric(&birth, "long")["properties"]["Quality"], 500);
}

#[test]
fn texts_that_exceed_an_unannounced_packet_size_only_together_are_delivered() {
    let (_broker, host, gateway, mut device) = start_node_with_unannounced_limit();
    let (names, text) = (["first", "second"], "x".repeat(1200));
    for name in names {
        device.publish("a", json!({ name: text }).to_string());
    }
    device.publish("a", r#"{"n":1}"#);
    host.wait_for_numbers(2);
    for name in names {
        let updates = host.list_updates(name);
        assert!(updates.iter().any(|it| it["value"] == text), "{name}");
    }
    assert_eq!(gateway.get_counter("/dead_letters"), 0);
}

#[test]
fn the_error_names_a_birth_whose_metric_names_exceed_an_unannounced_packet_size() {
    let (_broker, _host, gateway, mut device) = start_node_with_unannounced_limit();
    let fields = (0..100).map(|index| (format!("field_{index}"), json!(index)));
    device.publish("a", serde_json::Value::from_iter(fields).to_string());
    gateway.wait_for_error("/outputs/cloud", "the DBIRTH of `a` has");
}

#[test]
fn an_event_over_max_metrics_leaves_the_capacity_for_later_metrics() {
    let broker = Mosquitto::start();
    let host = Host::start(broker.port, None);
    let (gateway, mut device) = start_connected_node(broker.port, "max_metrics = 10");
    let fields = (0..11).map(|index| (format!("f{index}"), json!(index)));
    device.publish("a", serde_json::Value::from_iter(fields).to_string());
    device.publish("a", r#"{"n":0}"#);
    host.wait_for_numbers(1);
    gateway.wait_for_value("/dead_letters", 1);
}

#[test]
fn the_first_birth_has_every_metric_of_the_backlog_which_follows_as_history() {
    let broker = Mosquitto::start();
    let node = prepare_node(broker.port, "primary_host_id = 'scada'");
    let (gateway, mut device) = launch_gateway(node);
    gateway.wait_for_error("/outputs/cloud", "waiting for the primary host");
    device.publish_all("a", generate_payloads(0..300));
    device.publish("a", r#"{"late":1}"#);
    assert_eq!(gateway.get_counter("/outputs/cloud/queued"), 301);
    let host = Host::start(broker.port, Some("scada"));
    let birth = host.wait_for_messages("DBIRTH", 1).remove(0);
    device.publish_all("a", generate_payloads(300..310));

    host.wait_for_numbers(310);
    assert!(host.list_numbers().into_iter().eq(0..310));
    assert_eq!(find_metric(&birth, "n")["value"], 299.0);
    assert_eq!(find_metric(&birth, "late")["value"], 1.0);
    assert_eq!(host.list_messages("NBIRTH").len(), 1);
    let born_at = host.list_messages("NBIRTH")[0]["metrics"][0]["timestamp"].as_u64();
    for (n, update) in host.list_updates("n").iter().enumerate() {
        assert_eq!(update["is_historical"], n < 300);
        assert!(n >= 300 || update["timestamp"].as_u64() < born_at);
    }
}

#[test]
fn live_first_sends_a_new_sample_ahead_of_the_history() {
    let broker = Mosquitto::start();
    let (host, link) = (Host::start(broker.port, None), Proxy::start(broker.port));
    link.refuse_connections();
    let settings = "queue.live_first = true\nrate_limit = '4KiB'";
    let (_gateway, mut device) = launch_gateway(prepare_node(link.port, settings));
    device.publish_all("a", generate_payloads(0..400));
    // Records that are committed during a connection attempt are live, and not a backlog.
    let attempt_count = link.count_connections();
    wait_until("a later connection attempt", || {
        link.count_connections() >= attempt_count + 2
    });
    link.restore();
    host.wait_for_messages("DDATA", 1);
    device.publish_all("a", generate_payloads(400..401));

    host.wait_for_numbers(401);
    assert_eq!(host.list_numbers().last(), Some(&399));
    for update in host.list_updates("n") {
        assert_eq!(update["is_historical"], update["value"] != 400.0);
    }
}

#[test]
fn rebirths_for_new_metrics_are_paced_and_lose_nothing() {
    let broker = Mosquitto::start();
    let host = Host::start(broker.port, None);
    let (gateway, mut device) = start_connected_node(broker.port, "");
    for n in 0..200 {
        device.publish("a", format!(r#"{{"n":{n},"key{n}":1}}"#));
    }
    host.wait_for_numbers(200);
    assert!(host.list_messages("NBIRTH").len() < 20);
    wait_until("an empty queue", || {
        gateway.get_counter("/outputs/cloud/queued") == 0
    });
}

#[test]
fn repeated_rebirth_requests_do_not_stop_the_data() {
    // A payload with one metric: its name, and the boolean value true.
    const REBIRTH_REQUEST: &[u8] = b"\x12\x18\x0a\x14Node Control/Rebirth\x70\x01";
    let broker = Mosquitto::start();
    let host = Host::start(broker.port, None);
    let (gateway, mut device) = start_connected_node(broker.port, "");
    let mut requester = MqttClient::connect(broker.port);
    let mut request_rebirths_until = |description, condition: &dyn Fn() -> bool| {
        wait_until(description, || {
            requester.publish("spBv1.0/plant/NCMD/gw", REBIRTH_REQUEST);
            condition()
        });
    };
    request_rebirths_until("the end of the burst", &|| {
        host.list_messages("NBIRTH").len() >= 6
    });
    for n in 0..5 {
        device.publish_all("a", generate_payloads(n..n + 1));
        request_rebirths_until("the sample", &|| host.list_numbers().contains(&n));
    }
    // This record needs a rebirth, so it is held.
    device.publish("a", r#"{"late":1}"#);
    request_rebirths_until("the new metric", &|| !host.list_updates("late").is_empty());
    assert!(host.list_bd_seqs("NBIRTH").iter().all(|it| *it == 0));
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
}

#[test]
fn deflate_halves_a_large_event_and_skips_small_messages_and_the_will() {
    let broker = Mosquitto::start();
    let host = Host::start(broker.port, None);
    let (mut gateway, mut device) = start_connected_node(broker.port, "compression = 'deflate'");
    let fields = (0..200).map(|n| (format!("point{n}"), json!(f64::from(n) + 0.5)));
    let large_event = serde_json::Value::from_iter(fields).to_string();
    device.publish("a", &large_event);
    device.publish("a", r#"{"point0":1}"#);
    device.publish("a", &large_event);

    let messages = host.wait_for_messages("DDATA", 3);
    for message in [&messages[0], &messages[2]] {
        assert_eq!(message["is_compressed"], true);
        assert!(message["bytes"].as_u64().unwrap() * 2 <= large_event.len() as u64);
        for n in 0..200 {
            assert_eq!(
                find_metric(message, &format!("point{n}"))["value"],
                f64::from(n) + 0.5
            );
        }
    }
    assert_eq!(messages[1]["is_compressed"], false);
    assert_eq!(host.list_messages("DBIRTH")[0]["is_compressed"], true);
    gateway.kill();
    assert_eq!(
        host.wait_for_messages("NDEATH", 1)[0]["is_compressed"],
        false
    );
}

#[test]
fn invalid_settings_are_refused_at_their_keys() {
    let settings = "edge_node_id = 'a/b'\nprimary_host_id = ''\nfailover_urls = ['http://b']\n\
                    replay_window = '2d'";
    let (gateway, _) = prepare_node(1883, settings);
    let output = gateway.build_command(&["check"]).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!output.status.success());
    for key in [
        "edge_node_id",
        "primary_host_id",
        "failover_urls",
        "replay_window",
    ] {
        assert!(text.contains(&format!("outputs.cloud.{key}")), "{text}");
    }
    let (gateway, _) = prepare_node(1883, "batch = {}");
    assert!(
        !gateway
            .build_command(&["check"])
            .output()
            .unwrap()
            .status
            .success()
    );
}
