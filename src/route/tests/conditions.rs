mod payloads;
mod values;

use super::*;
use crate::model::DeliveryMetadata;
use crate::route::{Condition, convert_message_to_json};

fn evaluate_condition(condition: &str, event: &Event) -> Result<bool, String> {
    run_single_route("hub", "when", condition, event).map(|message| message.is_some())
}

#[track_caller]
pub(super) fn assert_condition_holds(condition: &str, payload: impl AsRef<[u8]>) {
    let event = create_event("a", payload);
    let result = evaluate_condition(condition, &event);
    assert_eq!(result, Ok(true), "{condition} on {:?}", event.payload);
}

fn create_jetstream_event(payload: &str) -> Event {
    let headers = [
        ("Authorization", "Bearer a"),
        ("Tag", "a"),
        ("Tag", "b"),
        ("X-Tagferry-Ingress", "forged"),
    ];
    Event {
        headers: headers.into_iter().collect(),
        meta: DeliveryMetadata::JetStream {
            stream: "S".into(),
            consumer: "C".into(),
            seq: 9,
            redelivery_count: 1,
        },
        ..create_event("events.user.created", payload)
    }
}

#[test]
fn conditions_can_read_every_message_field() {
    let event = create_jetstream_event(
        r#" {"status": "active", "user_id": 9007199254740993, "severity": 8.5, "n\u00f6te": "a\"b",
            "environment": "production", "deep": {"a-b": [1, {"c": null}]}, "n": 1, "n": 2} "#,
    );
    for condition in [
        r#"msg.subject.startsWith("events.")"#,
        r#"msg.data.status == "active""#,
        "has(msg.headers.Authorization)",
        r#"msg.subject.endsWith(".created") && has(msg.data.user_id)"#,
        r#"msg.data.severity >= 8 && msg.data.environment == "production""#,
        "msg.data.user_id - 9007199254740992 == 1",
        r#"msg.data["nöte"] == 'a"b'"#,
        "msg.data.deep['a-b'][1].c == null && size(msg.data.deep) == 1",
        "msg.data.n == 2 && 'n' in msg.data",
        "msg.headers.tag == ['a', 'b'] && 'Tag' in msg.headers",
        "msg.headers['x-tagferry-ingress'] == ['nats']",
        "msg.topic == 'vendor/nats/events.user.created' && msg.input == 'plant'",
        "msg.meta.seq == 9 && msg.meta.redelivered && !has(msg.meta.qos)",
        "timestamp(msg.time).getHours() == 12 && !msg.time_unsure",
        "msg.data.severity > gateway.vars.limit && gateway.id == 'gw-7'",
        "size(msg) == 8",
    ] {
        assert_eq!(
            evaluate_condition(condition, &event),
            Ok(true),
            "{condition}"
        );
        assert_eq!(
            evaluate_condition(&format!("!({condition})"), &event),
            Ok(false)
        );
    }
}

#[test]
fn data_is_json_or_else_text_or_else_bytes() {
    for (payload, condition) in [
        (&b" 21.5\n"[..], "msg.data == 21.5"),
        (b"\xef\xbb\xbf{\"a\": 1}", "msg.data.a == 1"),
        (b"ON", "msg.data == 'ON'"),
        (b"{\"a\": 1} x", "size(msg.data) == 10"),
        (b"", "msg.data == ''"),
        (b"\xff\x00", r"msg.data == b'\xff\x00'"),
    ] {
        assert_eq!(
            evaluate_condition(condition, &create_event("a", payload)),
            Ok(true),
            "{condition}"
        );
    }
}

#[test]
fn condition_evaluation_error_reports_the_reason() {
    let event = create_jetstream_event(r#"{"level": "high"}"#);
    assert_fails(
        evaluate_condition("msg.data.x > 1", &event),
        "when: `msg.data.x` is missing",
    );
    assert_fails(
        evaluate_condition("msg.data.level > 1", &event),
        "string and int",
    );
    assert_fails(
        evaluate_condition("msg.data.level", &event),
        "not true or false",
    );
}

#[test]
fn large_payload_is_routed_by_referenced_fields_without_building_a_tree() {
    let wide = format!("[{}0]", "0,".repeat(500_000));
    let deep = "[".repeat(500_000) + &"]".repeat(500_000);
    for (bulk, expected_error) in [(wide, "more than 20000 values"), (deep, "cannot use")] {
        let payload = format!(r#"{{"bulk":{bulk},"id":7}}"#);
        let event = create_event("a", &payload);
        assert_eq!(evaluate_condition("msg.data.id == 7", &event), Ok(true));
        assert_eq!(evaluate_condition("has(msg.data.bulk)", &event), Ok(true));
        assert_fails(
            evaluate_condition("size(msg.data.bulk) > 0", &event),
            expected_error,
        );
        assert_fails(
            render_data("{{ len .msg.data.bulk }}", &payload),
            expected_error,
        );
        let wrapped = render_data("[{{ toJson .msg.data }},{{ upper `a` }}]", &payload);
        assert!(wrapped == Ok(format!(r#"[{payload},"A"]"#)));
    }
}

#[test]
fn a_condition_outside_a_route_is_evaluated_on_one_event() {
    let event = create_jetstream_event(r#"{"id": 7}"#);
    let message = convert_message_to_json(&build_topology(), PLANT, &event, NOON);
    assert_eq!(message["data"], json!({"id": 7}));
    assert_eq!(message["time"], "2027-01-02T12:00:00.000Z");
    let condition = Condition::compile_rule("msg.data.id == 7").unwrap();
    assert!(
        condition
            .evaluate(&build_topology(), PLANT, &event, NOON)
            .unwrap()
    );
}
