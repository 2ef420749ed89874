use std::assert_matches;

use super::*;
use crate::model::{Headers, ReplyTo};

/// Formats each action as one line.
fn format_actions(actions: &[RouteAction]) -> Vec<String> {
    let text = String::from_utf8_lossy;
    let line = |action| match action {
        &RouteAction::Aggregate { route, .. } => format!("aggregate {route}"),
        &RouteAction::Store {
            output,
            ref message,
            ..
        } => {
            let output = &build_topology().outputs[output].name;
            format!("{output} {} {}", message.topic, text(&message.payload))
        }
        RouteAction::Send {
            input,
            message,
            reply_to,
        } => {
            let reply_to = reply_to.as_ref().map_or("nobody", |to| &to.topic);
            format!("send {input} {} for {reply_to}", message.topic)
        }
        RouteAction::Reply { to, payload } => format!("reply {} {}", to.topic, text(payload)),
        RouteAction::Failed { route, .. } => format!("failed {route}"),
    };
    actions.iter().map(line).collect()
}

fn get_counts(router: &Router, route: &str) -> [u64; 3] {
    let status = &router.get_status()[route];
    [status.passed, status.filtered, status.failed]
}

fn create_request(subject: &str, payload: &str) -> Event {
    Event {
        reply_to: Some(ReplyTo {
            topic: "inbox".into(),
            correlation: Some("c1".into()),
        }),
        ..create_event(subject, payload)
    }
}

const CHAIN: &str = r#"
    shape = { from = ['local'], when = 'msg.data.n > 0', topic = 'n/{{ .msg.data.n }}', data = '{"m": {{ .msg.data.n }}}', to = ['hub'] }
    broken = { from = ['shape'], when = 'msg.data.m == 1 || msg.data.gone', to = ['state'] }
    after = { from = ['broken'], topic = '{{ .msg.topic }}/{{ .msg.subject }}', to = ['cloud'] }
    off = { from = ['local'], enabled = false, to = ['hub'] }
    after_off = { from = ['off'], to = ['hub'] }
"#;

#[test]
fn pass_through_route_shares_payload_and_forwards_only_safe_headers() {
    let router = build_router("[r]\nfrom = ['plant']\nto = ['cloud']");
    let incoming = [
        ("Authorization", "secret"),
        ("Nats-Msg-Id", "1"),
        ("x-nats-subject", "forged"),
        ("content-type", "text/plain"),
    ];
    let event = Event {
        headers: Headers::from_iter(incoming),
        ..create_event("a.b", b"\xff{")
    };
    let [
        RouteAction::Store {
            output: CLOUD,
            message,
            has_embedded_timestamp: false,
        },
    ] = &route_event(&router, PLANT, &event)[..]
    else {
        panic!("expected one store action without an embedded timestamp");
    };
    assert_eq!(message.topic, "vendor/nats/a.b");
    assert_eq!(message.payload.as_ptr(), event.payload.as_ptr());
    let expected = [
        ("x-tagferry-ingress", "nats"),
        ("x-tagferry-connector", "plant"),
        ("x-nats-subject", "a.b"),
        ("Content-Type", "text/plain"),
    ];
    assert_eq!(message.headers, Headers::from_iter(expected));
}

#[test]
fn forwarded_and_set_headers_propagate_through_a_chain() {
    let router = build_router(
        "a = { from = ['local'], pass_headers = ['trace'], headers = { A = '1', B = '1' } }
         b = { from = ['a'], when = 'has(msg.headers.Key)', headers = { b = '2' }, to = ['hub'] }",
    );
    let event = Event {
        headers: Headers::from_iter([("Trace", "x"), ("Key", "k"), ("Trace", "y")]),
        ..create_event("a", "")
    };
    let [RouteAction::Store { message, .. }] = &route_event(&router, LOCAL, &event)[..] else {
        panic!("expected one store action");
    };
    let custom_headers: Vec<_> = message.headers.iter().skip(2).collect();
    assert_eq!(
        custom_headers,
        [("Trace", "x"), ("Trace", "y"), ("A", "1"), ("b", "2")]
    );
}

#[test]
fn chained_route_reads_parent_result_and_failure_stops_only_its_branch() {
    let router = build_router(CHAIN);
    let run = |n: u8| {
        route_event(
            &router,
            LOCAL,
            &create_event("s", format!(r#"{{"n":{n}}}"#)),
        )
    };
    assert_eq!(run(0), []);
    let all = run(1);
    assert_matches!(
        all[2],
        RouteAction::Store {
            has_embedded_timestamp: true,
            ..
        }
    );
    assert_eq!(
        format_actions(&all),
        [
            r#"hub n/1 {"m": 1}"#,
            r#"state n/1 {"m": 1}"#,
            r#"cloud n/1/s {"m": 1}"#
        ]
    );
    assert_eq!(format_actions(&run(2)), [r#"hub n/2 {"m": 2}"#, "failed 1"]);

    assert_eq!(router.list_reachable_outputs(LOCAL), [HUB, CLOUD, STATE]);
    assert_eq!(router.list_reachable_outputs(PLANT), [0; 0]);
    assert_eq!(get_counts(&router, "shape"), [2, 1, 0]);
    assert_eq!(get_counts(&router, "broken"), [1, 0, 1]);
    assert_eq!(get_counts(&router, "off"), [0, 0, 0]);
    assert!(router.get_status()["broken"].error.is_some());
}

#[test]
fn after_a_fix_a_retry_runs_only_the_failed_route_and_those_after_it() {
    let (old, dead_letter) = (build_router(CHAIN), create_event("s", r#"{"n":2}"#));
    route_event(&old, LOCAL, &dead_letter);
    route_event(&old, LOCAL, &create_event("s", r#"{"n":0}"#));
    let fixed = build_router(&CHAIN.replace("msg.data.gone", "true"));
    fixed.inherit_counters(&old);
    let retry = |route| {
        let (route, mut actions) = (fixed.find_route_index(route).unwrap(), Vec::new());
        fixed.retry_event(LOCAL, (route, &[]), &dead_letter, NOON, &mut actions);
        format_actions(&actions)
    };
    assert_eq!(
        retry("broken"),
        [r#"state n/2 {"m": 2}"#, r#"cloud n/2/s {"m": 2}"#]
    );
    assert_eq!(retry("after_off"), ["failed 4"]);
    assert_eq!(get_counts(&fixed, "shape"), [1, 1, 0]);
    assert_eq!(get_counts(&fixed, "broken"), [1, 0, 1]);
    assert_eq!(fixed.get_status()["broken"].error, None);
}

#[test]
fn reply_goes_to_requester_or_reply_topic_but_never_to_own_subject() {
    let router = build_router(
        "a = { from = ['plant'], match = 'ask', reply = { data = 'ok {{ .msg.data }}' } }
         b = { from = ['plant'], match = 'job.>', reply = { topic = 'job/{{ .msg.data }}' } }",
    );
    let run = |event| format_actions(&route_event(&router, PLANT, &event));
    assert_eq!(run(create_request("ask", "1")), ["reply inbox ok 1"]);
    assert_eq!(run(create_event("ask", "1")), [""; 0]);
    assert_eq!(run(create_event("job.new", "a.*")), ["reply job.a__ a.*"]);
    assert_eq!(run(create_event("job.a__", "a.*")), [""; 0]);
}

#[test]
fn command_result_goes_to_requester_or_topic_and_command_is_never_replayed() {
    let router = build_router(
        "a = { from = ['local'], match = 'a', to = ['bus'] }
         b = { from = ['local'], match = 'b', to = ['bus'], reply = { topic = 'done' } }
         live = { from = ['bus'], to = ['local'] }",
    );
    let run = |input, event| format_actions(&route_event(&router, input, &event));
    assert_eq!(
        run(LOCAL, create_request("a", "{}")),
        ["send 2 a for inbox"]
    );
    assert_eq!(run(LOCAL, create_request("b", "{}")), ["send 2 b for done"]);
    assert_eq!(
        run(BUS, create_event("bus/m", "{}")),
        ["send 1 bus/m for nobody"]
    );
    let mut actions = Vec::new();
    router.retry_event(
        LOCAL,
        (0, &[]),
        &create_event("a", "{}"),
        NOON,
        &mut actions,
    );
    assert_eq!(format_actions(&actions), ["failed 0"]);
}

#[test]
fn route_index_selects_exactly_the_matching_routes_in_order() {
    let mut filters: Vec<_> = (0..200).map(|n| format!("site/+/m{n}/#")).collect();
    filters.splice(
        50..50,
        ["#", "site/a", "site/a/+/t", "site/b/#"].map(String::from),
    );
    let route = |(n, filter)| {
        format!("r{n} = {{ from = ['local'], match = '{filter}', topic = '{n}', to = ['hub'] }}\n")
    };
    let router = build_router(&filters.iter().enumerate().map(route).collect::<String>());
    let subjects = [
        "site/a/m7/t",
        "site/b/m199",
        "site/a",
        "site/a/x/t",
        "$SYS",
        "",
    ];
    for subject in subjects {
        let matching =
            (0..filters.len()).filter(|&n| TopicSyntax::Mqtt.matches(&filters[n], subject));
        let expected: Vec<_> = matching.map(|n| format!("hub {n} ")).collect();
        assert_eq!(
            format_actions(&route_event(&router, LOCAL, &create_event(subject, ""))),
            expected
        );
    }
    assert_eq!(get_counts(&router, "r7"), [1, 5, 0]);
}

#[test]
fn own_reply_is_not_treated_as_a_request() {
    let router =
        build_router("a = { from = ['plant'], reply = { topic = '{{ .msg.subject }}.ok' } }");
    let replies = |subject| route_event(&router, PLANT, &create_event(subject, "")).len();
    let subjects = ["job", "job", "job.ok", "job.ok", "job"];
    assert_eq!(subjects.map(replies), [1, 1, 0, 0, 1]);
}

#[test]
fn a_dot_in_a_value_is_replaced_only_where_it_would_start_a_level() {
    let router = build_router(
        "a = { from = ['local'], topic = 'a.b/{{ .msg.data }}' }
         b = { from = ['a'], topic = '{{ .msg.topic }}/c', to = ['hub', 'cloud'] }",
    );
    let actions = route_event(&router, LOCAL, &create_event("s", "1.5"));
    assert_eq!(
        format_actions(&actions),
        ["hub a.b/1_5/c 1.5", "cloud a.b/1.5/c 1.5"]
    );
}

#[test]
fn content_type_is_updated_when_payload_converts_to_or_from_json() {
    let (json, text, custom_headers) = (
        "application/json",
        "text/plain; charset=utf-8",
        "headers.content-type = 'a/b'\ndata",
    );
    for (declared, key, template, expected) in [
        ("text/csv", "data", "[{{ .msg.data }}]", json),
        (json, "data", "v={{ .msg.data }}", text),
        (json, "data", "{{ .msg.data }}", json),
        ("a/b+json", "data", "[1]", "a/b+json"),
        ("text/csv", "data", "v,{{ .msg.data }}", "text/csv"),
        ("text/csv", custom_headers, "[1]", "a/b"),
    ] {
        let event = Event {
            headers: Headers::from_iter([("Content-Type", declared)]),
            ..create_event("a", "1")
        };
        let headers = run_single_route("hub", key, template, &event)
            .unwrap()
            .unwrap()
            .headers;
        let values: Vec<_> = headers.iter().skip(3).map(|(_, value)| value).collect();
        assert_eq!(values, [expected], "{template}");
    }
}
