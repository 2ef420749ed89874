//! `split`, `retain` and `priority` in the running gateway, against Mosquitto.

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Publish, PublishProperties};
use serde_json::{Value, json};

use crate::support::{
    Gateway, Mosquitto, MqttClient, Proxy, ReceivedMessage, generate_payloads, reserve_port,
};

const DATA_AND_ALARM_ROUTES: &str = r#"
[routes.data]
from = ["local"]
match = "data"
to = ["cloud"]

[routes.alarm]
from = ["local"]
match = "alarm"
priority = "high"
to = ["cloud"]
"#;

/// Starts a gateway with the listener `local` and the output `cloud`, whose table `sections`
/// continues. Returns the listener's port too.
fn start_gateway(broker_port: u16, sections: &str) -> (Gateway, u16) {
    let port = reserve_port();
    let gateway = Gateway::start(&format!(
        "[inputs.local]\ntype = 'mqtt-listener'\nlisten = '127.0.0.1:{port}'\n\
         [outputs.cloud]\ntype = 'mqtt'\nurl = 'mqtt://127.0.0.1:{broker_port}'\n\
         reconnect_delay = '100ms'\nmax_reconnect_delay = '200ms'\n{sections}"
    ));
    gateway.wait_for_value("/inputs/local/connected", true);
    (gateway, port)
}

fn restart_after_kill(gateway: &mut Gateway) {
    gateway.kill();
    gateway.launch();
    gateway.wait_for_value("/inputs/local/connected", true);
}

fn retry_dead_letters(gateway: &Gateway) -> Value {
    let path = "/api/v1/dead-letters/retry";
    gateway
        .call_api("POST", path, r#"{"all": true}"#)
        .parse_json()
}

fn list_topics(messages: &[ReceivedMessage]) -> Vec<&str> {
    messages.iter().map(|it| it.topic.as_str()).collect()
}

#[test]
fn ten_thousand_elements_arrive_in_order_with_their_digits() {
    let broker = Mosquitto::start();
    let received = broker.subscribe("out/#");
    let (gateway, port) = start_gateway(
        broker.port,
        "[routes.each]\nfrom = ['local']\nsplit = 'msg.data.readings'\n\
         topic = 'out/{{ .msg.parent.site }}/{{ .msg.data.n }}'\nto = ['cloud']",
    );
    let elements = Vec::from_iter((0..10_000).map(|n| format!(r#"{{"v":1.50,"n":{n}}}"#)));
    let payload = format!(r#"{{"readings":[{}],"site":"a"}}"#, elements.join(","));
    MqttClient::connect(port).publish("in", payload);
    let messages = received.wait_for_count(elements.len());
    assert!(messages.iter().map(ReceivedMessage::to_text).eq(elements));
    assert_eq!(messages[9_999].topic, "out/a/9999");
    assert_eq!(gateway.get_counter("/routes/each/passed"), 10_000);
}

#[test]
fn a_retry_after_a_restart_sends_only_the_elements_that_failed() {
    let broker = Mosquitto::start();
    let received = broker.subscribe("out/#");
    let (mut gateway, port) = start_gateway(
        broker.port,
        "[routes.each]\nfrom = ['local']\nsplit = 'msg.data'\n\
         topic = 'out/{{ .msg.data.id }}'\nto = ['cloud']",
    );
    let payload = r#"[{"id": "a"}, {"name": "b"}, {"id": "c"}, {"name": "d"}]"#;
    MqttClient::connect(port).publish("in", payload);
    gateway.wait_for_value("/outputs/cloud/delivered", 2);
    gateway.wait_for_error("/routes/each", "2 elements failed, the first at index 1");
    assert_eq!(gateway.get_counter("/dead_letters"), 1);
    gateway.stop();
    gateway.launch();
    assert_eq!(retry_dead_letters(&gateway)["failed"], 1);

    let topic = "out/{{ .msg.data.id | default .msg.data.name }}";
    let route = json!({ "from": ["local"], "split": "msg.data", "topic": topic, "to": ["cloud"] });
    let body = json!({ "config": route }).to_string();
    let response = gateway.call_api("PUT", "/api/v1/routes/each", &body);
    assert_eq!(response.status, 200, "{}", response.body);
    assert_eq!(retry_dead_letters(&gateway)["retried"], 1);
    MqttClient::connect(port).publish("in", r#"[{"name": "last"}]"#);
    received.wait_for_match(|message| message.topic == "out/last");
    assert_eq!(
        list_topics(&received.to_vec()),
        ["out/a", "out/c", "out/b", "out/d", "out/last"]
    );
}

#[test]
fn only_the_retaining_route_leaves_a_retained_message_also_with_batches() {
    let broker = Mosquitto::start();
    let proxy = Proxy::start(broker.port);
    proxy.refuse_connections();
    let (mut gateway, port) = start_gateway(
        proxy.port,
        r#"batch = { max_wait = "10ms" }
[routes.state]
from = ["local"]
match = "state"
retain = true
to = ["cloud"]

[routes.data]
from = ["local"]
match = "data"
pass_headers = ["retain", "x-retain"]
to = ["cloud"]
"#,
    );
    let properties = PublishProperties {
        user_properties: Vec::from(["retain", "x-retain"].map(|name| (name.into(), "true".into()))),
        ..PublishProperties::default()
    };
    let mut retained_data = Publish::new("data", QoS::AtLeastOnce, "1", Some(properties));
    retained_data.retain = true;
    let mut device = MqttClient::connect(port);
    assert_eq!(device.send_all([retained_data]), 1);
    device.publish("state", "on");
    restart_after_kill(&mut gateway);
    proxy.restore();
    gateway.wait_for_value("/outputs/cloud/delivered", 2);

    let late_subscriber = broker.subscribe("#");
    broker.connect_client().publish("end", "");
    late_subscriber.wait_for_match(|message| message.topic == "end");
    let messages = late_subscriber.to_vec();
    assert_eq!(list_topics(&messages), ["state", "end"]);
    assert_eq!(
        (messages[0].to_text(), messages[0].retained),
        ("on".into(), true)
    );
}

#[test]
fn a_message_that_the_broker_cannot_retain_is_retained_by_a_later_retry() {
    let mut broker = Mosquitto::start_with_config("allow_anonymous true\nretain_available false");
    let route = "[routes.state]\nfrom = ['local']\nretain = true\nto = ['cloud']";
    let (gateway, port) = start_gateway(broker.port, route);
    MqttClient::connect(port).publish("state", "on");
    gateway.wait_for_value("/dead_letters", 1);
    let letters = gateway.call_api("GET", "/api/v1/dead-letters", "").body;
    assert!(letters.contains("does not support retained"), "{letters}");

    broker.stop();
    broker.write_config("allow_anonymous true");
    broker.launch();
    assert_eq!(retry_dead_letters(&gateway)["retried"], 1);
    gateway.wait_for_value("/outputs/cloud/delivered", 1);
    assert!(broker.subscribe("state").wait_for_count(1)[0].retained);
}

#[test]
fn an_alarm_enters_a_full_queue_and_is_sent_first_after_a_kill() {
    for when_full in ["block", "drop-oldest"] {
        let broker = Mosquitto::start();
        let (proxy, received) = (Proxy::start(broker.port), broker.subscribe("#"));
        proxy.refuse_connections();
        let (mut gateway, port) = start_gateway(
            proxy.port,
            &format!(
                "gap_topic = ''\nqueue = {{ max_size = '1MiB', when_full = '{when_full}' }}\n\
                 {DATA_AND_ALARM_ROUTES}"
            ),
        );
        let (mut device, mut random) = (MqttClient::connect(port), fastrand::Rng::with_seed(1));
        device.publish("data", "first");
        device.publish("alarm", "before");
        // A publish to a full `block` queue would never be acknowledged.
        while gateway.get_counter("/outputs/cloud/queue_bytes") < 1 << 20
            && gateway.get_counter("/outputs/cloud/dropped") == 0
        {
            let mut payload = vec![0; 100 << 10];
            random.fill(&mut payload);
            device.publish("data", payload);
        }
        device.publish("alarm", "after");
        restart_after_kill(&mut gateway);
        let queued_count = gateway.get_counter("/outputs/cloud/queued");
        proxy.restore();

        let messages = received.wait_for_count(queued_count as usize);
        let alarms = Vec::from_iter(messages[..2].iter().map(ReceivedMessage::to_text));
        assert_eq!(alarms, ["before", "after"], "{when_full}");
        assert!(messages[2..].iter().all(|it| it.topic == "data"));
        gateway.wait_for_value("/outputs/cloud/queued", 0);
    }
}

#[test]
fn an_alarm_is_not_held_for_a_batch() {
    let broker = Mosquitto::start();
    let received = broker.subscribe("#");
    let (gateway, port) = start_gateway(
        broker.port,
        &format!("batch = {{ max_wait = '10m', compression = 'none' }}\n{DATA_AND_ALARM_ROUTES}"),
    );
    let mut device = MqttClient::connect(port);
    device.publish_all("data", generate_payloads(0..10));
    device.publish("alarm", "hot");
    let line = received.wait_for_count(1)[0].parse_json();
    assert_eq!(
        (&line["topic"], &line["text"]),
        (&json!("alarm"), &json!("hot"))
    );
    gateway.wait_for_value("/outputs/cloud/queued", 10);
}

#[test]
fn a_gateway_alarm_is_not_held_for_the_poll_commit_delay() {
    let broker = Mosquitto::start();
    let received = broker.subscribe("#");
    let (_gateway, port) = start_gateway(
        broker.port,
        "[gateway]\npoll_commit_delay = '10m'\n\
         [routes.failing]\nfrom = ['local']\nwhen = 'msg.data.missing'\nto = ['cloud']\n\
         [routes.alarms]\nfrom = ['gateway.alarms']\npriority = 'high'\nto = ['cloud']",
    );
    MqttClient::connect(port).publish("in", "{}");
    received.wait_for_match(|message| message.parse_json()["alarm"] == "route_failing");
}
