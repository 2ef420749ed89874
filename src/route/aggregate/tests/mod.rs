//! The results of single windows, and at the limit on series.

mod counters;
mod format;
mod nested;
mod properties;

use serde_json::{Value, json};

use super::*;
use crate::model::{Timestamp, Uptime, WindowOrigin};

const ROUTE: &str = "summary";
const ALL_FUNCTIONS: &str =
    "functions = ['min', 'max', 'avg', 'sum', 'count', 'first', 'last', 'delta']";

fn create_timestamp(wall_ms: i64) -> Timestamp {
    Timestamp {
        wall_ms,
        unsynchronized: None,
    }
}

fn create_sample(topic: &str, time: Timestamp, payload: &str) -> Sample {
    Sample {
        origin: WindowOrigin {
            route: ROUTE.into(),
            topic: topic.into(),
            dotless_topic: None,
        },
        input: "local".into(),
        subject: topic.into(),
        time,
        stored_at: time,
        is_acknowledged: true,
        is_withheld: false,
        payload: payload.to_owned().into(),
    }
}

fn parse_window(closed: &ClosedWindow) -> Value {
    serde_json::from_slice(&closed.event.payload).unwrap()
}

/// One route with windows of a minute.
struct Fixture {
    aggregator: Aggregator,
    settings: AggregateSettings,
    next_seq: u64,
    windows: Vec<ClosedWindow>,
    refused_count: u64,
}

impl Fixture {
    fn new(keys: &str) -> Self {
        let mut aggregator = Aggregator::default();
        aggregator.set_max_series(100);
        Self {
            aggregator,
            settings: toml::from_str(&format!("window = '1m'\n{keys}")).unwrap(),
            next_seq: 0,
            windows: Vec::new(),
            refused_count: 0,
        }
    }

    fn add_sample(&mut self, sample: &Sample) {
        self.next_seq += 1;
        let step = self
            .aggregator
            .add_sample(self.next_seq, sample, &self.settings);
        self.windows.extend(step.closed);
        self.refused_count += step.refused_count;
    }

    fn add_payloads(&mut self, second: i64, payloads: &[&str]) {
        for (second, payload) in (second..).zip(payloads) {
            self.add_sample(&create_sample(
                "t",
                create_timestamp(second * 1000),
                payload,
            ));
        }
    }

    /// Returns the windows that have closed since the last call.
    fn advance_to(&mut self, second: i64) -> Vec<Value> {
        let now = create_timestamp(second * 1000);
        self.aggregator.find_deadline_ms(ROUTE, &self.settings, now);
        for index in 0..self.aggregator.count_devices(ROUTE) {
            let step = self
                .aggregator
                .close_if_due((ROUTE, index), &self.settings, (now, now));
            self.windows.extend(step.closed);
        }
        self.aggregator.remove_idle_devices(ROUTE, &self.settings);
        self.windows.drain(..).map(|it| parse_window(&it)).collect()
    }
}

fn aggregate_payloads(keys: &str, payloads: &[&str]) -> String {
    let mut fixture = Fixture::new(keys);
    fixture.add_payloads(0, payloads);
    fixture.add_payloads(60, &["{}"]);
    String::from_utf8(fixture.windows[0].event.payload.to_vec()).unwrap()
}

#[test]
fn results_are_exact_decimals_and_leave_out_bad_samples() {
    let payloads = [
        r#"{"device":"m","time":"x","values":{"e":1000.1},"bad":{"t":"garbled"}}"#,
        r#"{"device":"m","values":{},"bad":{"e":"timeout","t":"timeout"}}"#,
        r#"{"values":{"e":1000.3},"device":"m"}"#,
        r#"{"device":"m","values":{},"bad":{}}"#,
    ];
    let mut fixture = Fixture::new(&format!("{ALL_FUNCTIONS}\npoints.t = ['avg', 'count']"));
    fixture.add_payloads(0, &payloads);
    assert!(fixture.advance_to(61).is_empty());
    let expected = json!({
        "device": "m",
        "time": "1970-01-01T00:01:00.000Z",
        "values": {
            "e_min": 1000.1, "e_max": 1000.3, "e_avg": 1000.2, "e_sum": 2000.4,
            "e_count": 2, "e_first": 1000.1, "e_last": 1000.3, "e_delta": 0.2,
        },
        "bad": { "t_avg": "timeout", "t_count": "timeout" },
    });
    assert_eq!(fixture.advance_to(62), [expected]);
}

#[test]
fn each_kind_of_json_value_has_its_results() {
    let long_text = format!(r#"{{"a":"{}"}}"#, "x".repeat(300));
    let cases: [(&str, &[&str], &str); 10] = [
        (
            "",
            &["21.5", "\u{feff}22.5\0"],
            r#"{"value_min":21.5,"value_max":22.5,"value_avg":22.0},"bad":{}"#,
        ),
        (
            "functions = ['max', 'delta']",
            &[
                r#"{"a":18446744073709551610}"#,
                r#"{"a":18446744073709551615}"#,
            ],
            r#"{"a_max":18446744073709551615,"a_delta":5},"bad":{}"#,
        ),
        (
            "functions = ['avg', 'last']",
            &[
                r#"{"on":true,"id":"a","list":[1]}"#,
                r#"{"on":false,"id":"b\"","more":{"a":1}}"#,
            ],
            r#"{"on_avg":0.5,"on_last":false,"id_last":"b\"","list/0_avg":1.0,"list/0_last":1,"more/a_avg":1.0,"more/a_last":1},"bad":{}"#,
        ),
        (
            "points.a = ['avg']",
            &[r#"{"a":"1","b":1}"#],
            r#"{},"bad":{"a_avg":"not_a_number"}"#,
        ),
        (
            "functions = ['last', 'count']",
            &[&long_text],
            r#"{"a_count":1},"bad":{"a_last":"too_long"}"#,
        ),
        (
            "functions = ['sum']",
            &[r#"{"a":null,"b":1e999}"#],
            r#"{},"bad":{"a_sum":"invalid","b_sum":"not_finite"}"#,
        ),
        (
            "functions = ['sum']",
            &["1.5e308", "1.5e308"],
            r#"{},"bad":{"value_sum":"not_finite"}"#,
        ),
        (
            "functions = ['sum']",
            &["-2.5E2", "-0.25"],
            r#"{"value_sum":-250.25},"bad":{}"#,
        ),
        (
            "functions = ['sum']",
            &[r#"{"\u0061\"":1}"#, r#"{"a\"":2}"#],
            r#"{"a\"_sum":3},"bad":{}"#,
        ),
        (
            "functions = ['sum']\npoints.b = []",
            &[r#"{"a":1,"b":2}"#],
            r#"{"a_sum":1},"bad":{}"#,
        ),
    ];
    for (keys, payloads, expected) in cases {
        let start = r#"{"device":"t","time":"1970-01-01T00:01:00.000Z","values":"#;
        assert_eq!(
            aggregate_payloads(keys, payloads),
            format!("{start}{expected}}}")
        );
    }
}

#[test]
fn a_tiny_value_does_not_overflow_a_sum() {
    let payloads = [&["1.4e-45"][..], &["9"; 50]].concat();
    let window = aggregate_payloads("functions = ['sum']", &payloads);
    assert!(window.contains(r#""value_sum":450.0}"#), "{window}");
}

#[test]
fn a_silent_device_is_bad_for_an_hour_and_its_next_delta_covers_the_gap() {
    let mut fixture = Fixture::new("points = { e = ['delta'], t = ['avg'] }");
    fixture.add_payloads(0, &[r#"{"e":10,"t":1}"#]);
    let windows = Vec::from_iter((1..200).flat_map(|minute| fixture.advance_to(minute * 60 + 2)));
    assert_eq!(windows.len(), 61);
    assert_eq!(
        windows[60]["bad"],
        json!({ "e_delta": "no_samples", "t_avg": "no_samples" })
    );
    assert_eq!(fixture.aggregator.count_series(ROUTE), 1);
    fixture.add_payloads(199 * 60 + 30, &[r#"{"e":75}"#]);
    assert_eq!(
        fixture.advance_to(200 * 60 + 2)[0]["values"],
        json!({ "e_delta": 65 })
    );
}

#[test]
fn a_late_sample_joins_the_open_window() {
    let mut fixture = Fixture::new("functions = ['count']");
    fixture.add_payloads(0, &["1"]);
    assert_eq!(fixture.advance_to(62).len(), 1);
    fixture.add_sample(&Sample {
        stored_at: create_timestamp(65_000),
        ..create_sample("t", create_timestamp(55_000), "1")
    });
    let windows = fixture.advance_to(122);
    assert_eq!(
        (windows.len(), &windows[0]["values"]["value_count"]),
        (1, &json!(1))
    );
}

#[test]
fn samples_of_two_boots_with_an_unset_clock_are_not_merged() {
    let mut fixture = Fixture::new("functions = ['count']");
    for boot in [1, 1, 2] {
        let time = Timestamp {
            wall_ms: 10_000,
            unsynchronized: Some(Uptime { boot, ms: 5000 }),
        };
        fixture.add_sample(&create_sample("t", time, "1"));
    }
    let window = parse_window(&fixture.windows[0]);
    assert_eq!(
        (&window["time_unsure"], &window["values"]["value_count"]),
        (&json!(true), &json!(2))
    );
    let end = fixture.windows[0].event.timestamp.unwrap();
    assert_eq!(
        end.unsynchronized,
        Some(Uptime {
            boot: 1,
            ms: 55_000
        })
    );
}

#[test]
fn a_shorter_window_ends_the_open_one_at_its_next_boundary() {
    let mut fixture = Fixture::new("functions = ['count']");
    fixture.add_payloads(0, &["1"]);
    fixture.settings = toml::from_str("window = '10s'\nfunctions = ['count']").unwrap();
    assert!(fixture.advance_to(15).is_empty());
    assert_eq!(
        fixture.advance_to(22)[0]["time"],
        "1970-01-01T00:00:20.000Z"
    );
}

#[test]
fn past_the_limit_new_series_are_refused_and_existing_ones_continue() {
    let mut fixture = Fixture::new("functions = ['count']");
    let points = Vec::from_iter((0..103).map(|index| format!(r#""p{index}":1"#)));
    let payload = format!("{{{}}}", points.join(","));
    fixture.add_payloads(0, &[&payload, &payload]);
    fixture.add_sample(&create_sample("other", create_timestamp(0), "1"));
    assert_eq!(fixture.refused_count, 7);
    let windows = fixture.advance_to(62);
    let counts = windows[0]["values"].as_object().unwrap();
    assert_eq!((windows.len(), counts.len()), (1, 100));
    assert!(counts.values().all(|count| count == 2));
}

#[test]
fn long_names_count_against_the_limit_in_bytes() {
    let mut fixture = Fixture::new("");
    for index in 0..100 {
        let topic = format!("{index}{}", "x".repeat(1000));
        fixture.add_sample(&create_sample(&topic, create_timestamp(0), "1"));
    }
    assert!(fixture.refused_count > 90);
    assert!(fixture.aggregator.get_memory_bytes() <= 100 * BYTES_PER_SERIES);
}

#[test]
fn the_default_limit_holds_10000_devices_with_a_counter_each() {
    let mut fixture = Fixture::new("functions = ['avg', 'delta']");
    fixture.aggregator.set_max_series(20_000);
    for index in 0..10_000 {
        let topic = format!("site/meter-{index}");
        fixture.add_sample(&create_sample(
            &topic,
            create_timestamp(0),
            r#"{"energy":1}"#,
        ));
    }
    assert_eq!(fixture.refused_count, 0);
}

#[test]
fn the_samples_of_an_idle_device_do_not_count_again_after_a_restart() {
    let mut fixture = Fixture::new("");
    fixture.add_payloads(0, &["1"]);
    let close_window = |minute: i64| {
        let now = create_timestamp(minute * 60_000 + 2000);
        let aggregator = &mut fixture.aggregator;
        aggregator
            .close_if_due((ROUTE, 0), &fixture.settings, (now, now))
            .state
    };
    let last_state = (1..100).filter_map(close_window).last().unwrap();
    let mut restarted = Fixture::new("");
    restarted.aggregator.restore_state(&last_state, 2).unwrap();
    restarted
        .aggregator
        .update_usage(ROUTE, &restarted.settings);
    restarted.add_payloads(0, &["1"]);
    assert_eq!(restarted.advance_to(7000), [Value::Null; 0]);
}
