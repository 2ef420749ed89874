//! The route preview, compared with what real servers receive.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::web_server::{WebServer, respond_ok};
use crate::support::{Gateway, Mosquitto, MqttClient, NatsServer, ReceivedMessage, reserve_port};

fn start_with_listener(config: &str) -> (Gateway, MqttClient) {
    let port = reserve_port();
    let gateway = Gateway::start_connected(&format!(
        "inputs.local = {{ type = 'mqtt-listener', listen = '127.0.0.1:{port}' }}\n{config}"
    ));
    (gateway, MqttClient::connect(port))
}

fn request_preview(gateway: &Gateway, config: &Value, events: Value) -> Value {
    let body = json!({ "name": "last", "config": config, "events": events });
    let response = gateway.call_api("POST", "/api/v1/preview", &body.to_string());
    assert_eq!(response.status, 200, "{response:?}");
    response.parse_json()
}

/// Header names are compared in lower case. `unknown_headers` are compared only by name.
#[track_caller]
fn assert_same_content(previewed: &Value, received: &ReceivedMessage, unknown_headers: &[&str]) {
    let format = |name: &str, value: &str| match name.to_lowercase() {
        name if unknown_headers.contains(&&*name) => name,
        name => format!("{name}: {value}"),
    };
    let headers = previewed["headers"].as_object().unwrap().iter();
    assert_eq!(
        BTreeSet::from_iter(
            headers.map(|(name, values)| format(name, values[0].as_str().unwrap()))
        ),
        BTreeSet::from_iter(
            received
                .headers
                .iter()
                .map(|(name, value)| format(name, value))
        ),
    );
    assert_eq!(previewed["encoding"], "base64");
    assert_eq!(
        previewed["payload"],
        BASE64_STANDARD.encode(&received.payload)
    );
}

#[test]
fn a_chained_route_is_previewed_as_each_server_receives_it() {
    let (broker, nats, web_server) = (
        Mosquitto::start(),
        NatsServer::start(),
        WebServer::start(respond_ok),
    );
    let (mqtt_log, nats_log) = (
        broker.subscribe("site/#"),
        nats.client().subscribe("site.>"),
    );
    let (gateway, mut device) = start_with_listener(&format!(
        r#"
        [outputs]
        cloud = {{ type = 'mqtt', url = '{0}', retain = true }}
        old = {{ type = 'mqtt', url = '{0}', version = '3.1.1' }}
        hub = {{ type = 'nats', servers = ['{1}'], jetstream = false }}
        hook = {{ type = 'http', url = 'http://127.0.0.1:{2}/in?sig=QUERY1', token = 'TOKEN1', request_headers.X-Tenant = 'TENANT1' }}
        parent = {{ type = 'state' }}

        [routes.first]
        from = ['local']
        when = 'msg.subject != "ignored"'
        topic = 'site/a+b *c/{{{{ .msg.subject | upper }}}}'
        headers.Stage = 'first'
        to = ['parent']

        [routes.last]
        from = ['first']
        topic = '{{{{ .msg.topic }}}}/out'
        to = ['cloud', 'hub', 'hook']
        "#,
        broker.url(),
        nats.url(),
        web_server.port
    ));
    device.publish("ignored", "1");
    device.publish("probe", [0, 0xff, 0xfe]);
    let route = json!({ "from": ["first"], "topic": "{{ .msg.topic }}/out", "to": ["cloud", "hub", "hook", "old"] });
    let response = request_preview(&gateway, &route, Value::Null);
    let items = &response["items"];
    assert_eq!(
        [&items[0]["outcome"], &items[1]["outcome"]],
        ["passed", "filtered"]
    );
    let [cloud, hub, hook, old] = &items[0]["messages"].as_array().unwrap()[..] else {
        panic!("{response:#}");
    };

    let received = &mqtt_log.wait_for_count(1)[0];
    assert_eq!(received.topic, "site/a_b *c/PROBE/out");
    assert_eq!(received.get_header("Stage"), Some("first"));
    for previewed in [cloud, &items[0]["message"]] {
        assert_eq!(previewed["topic"], received.topic);
        assert_same_content(previewed, received, &["x-tagferry-id"]);
    }
    assert_eq!([&cloud["retain"], &old["retain"]], [true, false]);
    assert_eq!(old["headers"], json!({}));

    let received = &nats_log.wait_for_count(1)[0];
    assert_eq!(received.topic, "site.a+b__c.PROBE.out");
    assert_eq!(hub["topic"], received.topic);
    assert_same_content(hub, received, &["nats-msg-id"]);

    let received = &web_server.requests.wait_for_count(1)[0];
    assert_same_content(
        hook,
        received,
        &["idempotency-key", "authorization", "x-tenant"],
    );
    let url = format!("http://127.0.0.1:{}/in?sig=********", web_server.port);
    assert_eq!([&hook["method"], &hook["url"]], ["POST", &url]);
    for secret in ["QUERY1", "TOKEN1", "TENANT1"] {
        assert!(!response.to_string().contains(secret), "{response:#}");
    }
}

#[test]
fn a_large_event_is_previewed_whole_with_its_real_state_path() {
    let (gateway, mut device) = start_with_listener(
        "outputs.db = { type = 'state', namespace = 'site' }\n\
         routes.last = { from = ['local'], when = 'msg.data.t > 1', path = 'probes.{{ .msg.data.t }}', to = ['db'] }",
    );
    let payload = json!({ "padding": "x".repeat(106 * 1024), "t": 7 }).to_string();
    device.publish("probe", &payload);
    let route = json!({ "from": ["local"], "when": "msg.data.t > 1", "path": "probes.{{ .msg.data.t }}", "to": ["db"] });
    let item = &request_preview(&gateway, &route, Value::Null)["items"][0];
    assert_eq!(item["outcome"], "passed", "{}", item["error"]);
    assert!(item["message"]["payload"] == payload);
    assert_eq!(item["path"], r#".namespace{.name=="site"}.probes.7"#);

    gateway.wait_for_value("/outputs/db/delivered", 1);
    let stored = gateway.call_api("GET", "/api/v1/state", "").parse_json();
    assert_eq!(stored["items"][0]["path"], item["path"]);
}

#[test]
fn sample_events_show_splits_windows_batches_and_replies() {
    let broker = Mosquitto::start();
    let (gateway, _) = start_with_listener(&format!(
        "outputs.cloud = {{ type = 'mqtt', url = '{0}', headers = false }}\n\
         outputs.bulk = {{ type = 'mqtt', url = '{0}', batch.topic = 'bulk' }}\n\
         routes.each = {{ from = ['local'], split = 'msg.data', to = ['cloud'] }}",
        broker.url()
    ));
    let list_fields = |items: &Value, pointer: &str| {
        let items = items.as_array().unwrap().iter();
        Value::from_iter(items.map(|item| item.pointer(pointer).cloned()))
    };

    let route = json!({ "from": ["each"], "when": "msg.data > 1", "to": ["cloud", "bulk"] });
    let events = json!([{ "input": "each", "subject": "a", "payload": "5b 31 2c 32 2c 33 5d", "encoding": "hex" }]);
    let messages = &request_preview(&gateway, &route, events)["items"][0]["messages"];
    assert_eq!(
        list_fields(messages, "/payload"),
        json!(["2", "2", "3", "3"])
    );
    assert_eq!(
        list_fields(messages, "/batch_topic"),
        json!([null, "bulk", null, "bulk"])
    );
    assert_eq!(messages[0]["headers"], json!({}));

    let route = json!({ "from": ["local"], "match": "b", "to": ["cloud"] });
    let item =
        &request_preview(&gateway, &route, json!([{ "subject": "a", "payload": "" }]))["items"][0];
    assert_eq!(item["outcome"], "filtered");

    let route =
        json!({ "from": ["local"], "reply": { "data": "{{ index .msg.headers `Id` 0 }}" } });
    let events = json!([{ "subject": "a", "payload": "b", "headers": { "Id": ["7"] } }]);
    let item = &request_preview(&gateway, &route, events)["items"][0];
    assert_eq!(
        [&item["message"]["payload"], &item["reply"]["payload"]],
        ["b", "7"]
    );

    let route = json!({
        "from": ["local"],
        "aggregate": { "window": "1m", "functions": ["avg"] },
        "data": "{{ .msg.data.time }} {{ .msg.data.values.t_avg }}",
        "to": ["cloud"],
    });
    let events = [("00:10", 1), ("05:00", 9), ("00:20", 4)].map(|(time, t)| {
        json!({ "subject": "a", "payload": json!({ "t": t }).to_string(), "time": format!("2027-01-02T12:{time}Z") })
    });
    let response = request_preview(&gateway, &route, json!(events));
    assert_eq!(
        list_fields(&response["items"], "/outcome"),
        json!(["aggregated", "aggregated", "aggregated"])
    );
    assert_eq!(
        list_fields(&response["windows"], "/message/payload"),
        json!([
            "2027-01-02T12:06:00.000Z 9.0",
            "2027-01-02T12:01:00.000Z 2.5"
        ])
    );

    let body = json!({ "name": "last", "config": route, "events": [{ "input": "locl", "subject": "a", "payload": "" }] });
    let response = gateway.call_api("POST", "/api/v1/preview", &body.to_string());
    assert!(
        response.status == 400 && response.body.contains("`local`?"),
        "{response:?}"
    );
}

#[test]
fn a_sample_payload_may_be_any_json_value() {
    let (gateway, _) = start_with_listener("outputs.latest = { type = 'state' }");
    let config = json!({ "from": ["local"], "data": "t={{ .msg.data.t }}", "to": ["latest"] });
    let mut event = json!({ "subject": "probe", "payload": { "t": 60 } });
    let preview = request_preview(&gateway, &config, json!([event]));
    assert!(preview.to_string().contains("t=60"), "{preview}");

    event["encoding"] = json!("hex");
    let body = json!({ "name": "last", "config": config, "events": [event] });
    let response = gateway.call_api("POST", "/api/v1/preview", &body.to_string());
    assert!(
        response.status >= 400 && response.body.contains("`payload` must be a string"),
        "{response:?}"
    );
}
