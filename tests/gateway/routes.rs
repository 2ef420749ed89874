//! Routes in the running gateway, with real servers as sources and destinations.

mod split_retain_priority;

use serde_json::{Value, json};

use crate::support::{Gateway, Mosquitto, NatsServer};

/// Starts a gateway with the input `plant` on `in.>`, the outputs `hub` and `cloud`, and `routes`.
fn start_gateway(routes: &str) -> (Gateway, NatsServer, Mosquitto) {
    let (nats, broker) = (NatsServer::start(), Mosquitto::start());
    let (server, url) = (nats.url(), broker.url());
    let gateway = Gateway::start_connected(&format!(
        r#"
[inputs.plant]
type = "nats"
servers = ["{server}"]
subjects = ["in.>"]

[outputs.hub]
type = "nats"
servers = ["{server}"]
jetstream = false

[outputs.cloud]
type = "mqtt"
url = "{url}"
{routes}"#
    ));
    (gateway, nats, broker)
}

#[test]
fn special_characters_are_escaped_in_topic_header_and_json() {
    let (_gateway, nats, broker) = start_gateway(
        r#"
[routes.alerts]
from = ["plant"]
when = 'msg.data.severity >= 8 && has(msg.headers.Authorization)'
topic = 'alerts/{{ .msg.data.id }}/new'
data = '{"id": "{{ .msg.data.id }}", "serial": {{ .msg.data.serial }}}'
headers = { Note = '{{ .msg.data.id }}' }
pass_headers = ["Trace"]
to = ["hub", "cloud"]
"#,
    );
    let (hub, cloud) = (nats.client().subscribe("alerts.>"), broker.subscribe("#"));
    let id = "a.b/#>\",\r\nX: 1";
    let headers = [("Authorization", "secret"), ("Trace", "t1")];
    let mut client = nats.client();
    for severity in [7, 8] {
        let payload = json!({ "id": id, "severity": severity, "serial": u64::MAX - severity });
        client.send("in.a", "", &headers, payload.to_string().as_bytes());
    }
    client.round_trip();
    for (inbox, topic) in [
        (hub, "alerts.a_b_#_\",__X:_1.new"),
        (cloud, "alerts/a.b__>\",__X: 1/new"),
    ] {
        let message = &inbox.wait_for_count(1)[0];
        assert_eq!(message.topic, topic);
        assert_eq!(
            message.parse_json(),
            json!({ "id": id, "serial": u64::MAX - 8 })
        );
        assert_eq!(message.get_header("Note"), Some("a.b/#>\",  X: 1"));
        assert_eq!(message.get_header("Trace"), Some("t1"));
        assert_eq!(message.get_header("x-nats-subject"), Some("in.a"));
        assert_eq!(message.get_header("Authorization"), None);
    }
}

#[test]
fn failing_route_dead_letters_the_event_and_other_routes_continue() {
    let (gateway, nats, broker) = start_gateway(
        r#"
[routes.strict]
from = ["plant"]
topic = 'strict/{{ .msg.data.id }}'
to = ["cloud"]

[routes.all]
from = ["plant"]
topic = "all"
to = ["cloud"]
"#,
    );
    let cloud = broker.subscribe("#");
    let payloads = ["{}", r#"{"id": 1}"#].map(Vec::from);
    nats.client().publish_all("in.a", payloads);
    let topics: Vec<_> = cloud
        .wait_for_count(3)
        .into_iter()
        .map(|it| it.topic)
        .collect();
    assert_eq!(topics, ["all", "strict/1", "all"]);
    gateway.wait_for_value("/dead_letters", 1);
    gateway.wait_for_error("/routes/strict", "topic: in `{{ .msg.data.id }}`");
    assert_eq!(gateway.get_counter("/routes/strict/failed"), 1);
    assert_eq!(gateway.get_counter("/routes/all/passed"), 2);
}

#[test]
fn reply_on_a_subscribed_subject_is_sent_once() {
    let (gateway, nats, _broker) = start_gateway(
        r#"
[routes.answer]
from = ["plant"]
reply = { topic = '{{ .msg.subject }}.done', data = '{"id": {{ .msg.data.id }}}' }
to = ["cloud"]
"#,
    );
    let subscription = nats.client().subscribe("in.job.>");
    nats.client().publish("in.job", r#"{"id": 4}"#);
    gateway.wait_for_value("/routes/answer/filtered", 1);
    let replies = subscription
        .wait_for_count(1)
        .into_iter()
        .map(|it| (it.parse_json(), it.topic));
    let expected: (Value, String) = (json!({"id": 4}), "in.job.done".into());
    assert_eq!(replies.collect::<Vec<_>>(), [expected]);
    assert_eq!(gateway.get_counter("/routes/answer/passed"), 1);
}

#[test]
fn two_hundred_routes_each_get_their_own_events() {
    let route = |n| {
        format!(
            "[routes.r{n}]\nfrom = ['plant']\nmatch = 'in.*.m{n}'\nwhen = 'msg.data.n == {n}'\n\
             topic = 'out/{n}/{{{{ add .msg.data.n 1 }}}}'\nto = ['cloud']\n"
        )
    };
    let (gateway, nats, broker) = start_gateway(&(0..200).map(route).collect::<String>());
    let (cloud, mut client) = (broker.subscribe("#"), nats.client());
    for n in 0..200 {
        let payload = json!({ "n": n }).to_string();
        client.send(&format!("in.a.m{n}"), "", &[], payload.as_bytes());
    }
    client.round_trip();
    let topics: Vec<_> = cloud
        .wait_for_count(200)
        .into_iter()
        .map(|it| it.topic)
        .collect();
    let expected: Vec<_> = (0..200).map(|n| format!("out/{n}/{}", n + 1)).collect();
    assert_eq!(topics, expected);
    gateway.wait_for_value("/routes/r7/filtered", 199);
}
