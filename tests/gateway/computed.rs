//! Tests of the computed input, with Modbus sources and an MQTT destination.

mod evaluation;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Gateway, MessageLog, Mosquitto, start_register_server, wait_for, wait_until};

/// Each source has the value of its unit id, in tenths.
const SITE: &str = r#"
gateway.vars.factor = 2
profiles.meter.file = "meter.toml"

[inputs.bus]
type = "modbus"
url = "tcp://127.0.0.1:PORT"
timeout = "60s"
devices.a = { unit = 1, interval = "50ms", report = "on_change", points = [
  { name = "status", address = 1 },
  { name = "power", address = 0, scale = 0.1, units = "kW" },
] }
devices.b = { unit = 2, interval = "50ms", enabled = true, profile = "meter" }

[inputs.calc]
type = "computed"
devices.site.interval = "50ms"
devices.site.points = [
  { name = "scaled", expr = "total * gateway.vars.factor", sources.total = "calc/site/total" },
  { name = "total", expr = "a + b", sources = { a = "bus/a/power", b = "bus/b/power" } },
]
"#;

struct Fixture {
    gateway: Gateway,
    config: String,
    events: MessageLog,
    _broker: Mosquitto,
}

impl Fixture {
    /// In `config`, `PORT` stands for the port of a Modbus server that calls `read_register`.
    fn start(
        config: &str,
        read_register: impl Fn(u8, u16) -> Option<u16> + Send + Sync + 'static,
    ) -> Self {
        let (broker, port) = (Mosquitto::start(), start_register_server(read_register));
        let events = broker.subscribe("calc/+");
        let config = format!(
            "outputs.cloud = {{ type = 'mqtt', url = '{}' }}
            routes.up = {{ from = ['calc'], to = ['cloud'] }}
            {}",
            broker.url(),
            config.replace("PORT", &port.to_string())
        );
        let mut gateway = Gateway::prepare(&config);
        let profile = "points = [{ name = 'power', address = 0, scale = 0.1 }]";
        std::fs::write(gateway.directory().join("meter.toml"), profile).unwrap();
        gateway.launch();
        Self {
            gateway,
            config,
            events,
            _broker: broker,
        }
    }

    fn list_events(&self, device: &str) -> Vec<Value> {
        let events = self.events.to_vec().into_iter().map(|it| it.parse_json());
        events.filter(|event| event["device"] == device).collect()
    }

    /// Waits until the newest event of `device` has `expected` under `key`, and returns all.
    #[track_caller]
    fn wait_for_latest(&self, device: &str, key: &str, expected: Value) -> Vec<Value> {
        wait_for(&format!("{key} = {expected}"), || {
            let events = self.list_events(device);
            (events.last()?[key] == expected).then_some(events)
        })
    }

    fn replace_in_config(&mut self, old: &str, new: &str) {
        assert!(self.config.contains(old));
        self.config = self.config.replace(old, new);
        self.gateway.write_config(&self.config);
        let response = self.gateway.call_api("POST", "/api/v1/config/reload", "");
        assert_eq!(response.status, 200, "{response:?}");
    }
}

fn assert_all_good(events: &[Value]) {
    for event in events {
        assert_eq!(event["bad"], json!({}), "{event}");
    }
}

#[test]
fn results_follow_their_sources_and_config_changes_without_spurious_bad_events() {
    // 0 stands for an exception response.
    let power = Arc::new(AtomicU16::new(1));
    let mut fixture = Fixture::start(SITE, {
        let power = power.clone();
        move |unit, _| Some(if unit == 1 { power.load(Relaxed) } else { 2 }).filter(|it| *it > 0)
    });
    fixture.wait_for_latest("site", "values", json!({ "scaled": 0.6, "total": 0.3 }));
    power.store(5, Relaxed);
    for event in fixture.wait_for_latest("site", "values", json!({ "scaled": 1.4, "total": 0.7 })) {
        let [scaled, total] = ["scaled", "total"].map(|it| event["values"][it].as_f64().unwrap());
        assert_eq!(scaled, total * 2.0, "{event}");
    }

    fixture.replace_in_config("factor = 2", "factor = 3");
    fixture.wait_for_latest("site", "values", json!({ "scaled": 2.1, "total": 0.7 }));
    fixture.replace_in_config("scale = 0.1, units", "scale = 1, units");
    let values = json!({ "scaled": 15.6, "total": 5.2 });
    assert_all_good(&fixture.wait_for_latest("site", "values", values.clone()));

    power.store(0, Relaxed);
    let bad = json!({ "scaled": "source_bad", "total": "source_bad" });
    fixture.wait_for_latest("site", "bad", bad);
    power.store(5, Relaxed);
    fixture.wait_for_latest("site", "values", values.clone());

    let disabled = json!({ "scaled": "source_disabled", "total": "source_disabled" });
    for (old, new) in [
        ("enabled = true", "enabled = false"),
        ("timeout =", "enabled = false\ntimeout ="),
    ] {
        fixture.replace_in_config(old, new);
        fixture.wait_for_latest("site", "bad", disabled.clone());
        fixture.replace_in_config(new, old);
        fixture.wait_for_latest("site", "values", values.clone());
    }

    fixture.gateway.stop();
    std::fs::remove_file(fixture.gateway.directory().join("meter.toml")).unwrap();
    fixture.gateway.launch();
    fixture.wait_for_latest("site", "bad", disabled);
}

#[test]
fn a_point_waits_for_the_first_reading_of_its_source_but_not_for_its_next_interval() {
    let config = format!(
        "{SITE}devices.hourly = {{ interval = '1h', points = [
          {{ name = 'copy', expr = 'b', sources.b = 'bus/b/power' }},
          {{ name = 'constant', expr = 'gateway.vars.factor' }},
        ] }}"
    );
    let is_released = Arc::new(AtomicBool::new(false));
    let fixture = Fixture::start(&config, {
        let is_released = is_released.clone();
        move |unit, _| {
            wait_until("the release", || is_released.load(Relaxed));
            Some(unit.into())
        }
    });
    // The broker's connection is not awaited, since the source becomes stale after a while.
    fixture
        .gateway
        .wait_for_value("/inputs/calc/devices/hourly/online", true);
    is_released.store(true, Relaxed);
    let events = fixture.wait_for_latest("hourly", "values", json!({ "copy": 0.2 }));
    assert_eq!(events[0]["values"], json!({ "constant": 2 }));
    assert_eq!(events.len(), 2);
    assert_all_good(&events);
}

#[test]
fn a_stalled_source_is_stale_and_recovers() {
    let is_stalled = Arc::new(AtomicBool::new(false));
    let config = format!(
        "{SITE}devices.tolerant = {{ interval = '50ms', max_age = '1h', points = [
          {{ name = 'copy', expr = 'b', sources.b = 'bus/b/power' }},
        ] }}"
    );
    let fixture = Fixture::start(&config, {
        let is_stalled = is_stalled.clone();
        move |unit, _| {
            wait_until("the end of the stall", || !is_stalled.load(Relaxed));
            Some(unit.into())
        }
    });
    let values = json!({ "scaled": 0.6, "total": 0.3 });
    fixture.wait_for_latest("site", "values", values.clone());
    is_stalled.store(true, Relaxed);
    let stale = json!({ "scaled": "source_stale", "total": "source_stale" });
    fixture.wait_for_latest("site", "bad", stale);
    is_stalled.store(false, Relaxed);
    fixture.wait_for_latest("site", "values", values);
    assert_all_good(&fixture.wait_for_latest("tolerant", "values", json!({ "copy": 0.2 })));
}

#[test]
fn a_slow_bus_makes_a_source_stale_only_with_max_age() {
    // One poll of `slow` takes 6 s, which is longer than an input may stall.
    let points = (0..30).map(|it| format!("{{ name = 'p{it}', address = {} }}", it * 200));
    let config = format!(
        "[inputs.bus]
        type = 'modbus'
        url = 'tcp://127.0.0.1:PORT'
        timeout = '60s'
        devices.fast = {{ unit = 1, interval = '50ms', points = [{{ name = 'count', address = 0 }}] }}
        devices.slow = {{ unit = 2, interval = '1h', points = [{}] }}
        [inputs.calc]
        type = 'computed'
        devices.site = {{ interval = '50ms', sources.count = 'bus/fast/count', points = [
          {{ name = 'default', expr = 'count' }},
          {{ name = 'strict', expr = 'count', max_age = '1s' }},
        ] }}",
        Vec::from_iter(points).join(", ")
    );
    let slow_request_count = AtomicU16::new(0);
    let fixture = Fixture::start(&config, move |unit, _| {
        if unit == 2 {
            std::thread::sleep(Duration::from_millis(200));
            slow_request_count.fetch_add(1, Relaxed);
        }
        Some(slow_request_count.load(Relaxed))
    });
    let events = fixture.wait_for_latest("site", "values", json!({ "default": 30, "strict": 30 }));
    assert!(events.iter().all(|it| it["bad"]["default"].is_null()));
    assert!(
        events
            .iter()
            .any(|it| it["bad"]["strict"] == "source_stale")
    );
}

#[test]
fn the_api_serves_live_values_and_previews_and_refuses_writes() {
    let fixture = Fixture::start(SITE, |unit, _| Some(unit.into()));
    fixture.wait_for_latest("site", "values", json!({ "scaled": 0.6, "total": 0.3 }));
    let call_api = |method, path: &str, body: Value| {
        let path = format!("/api/v1/{path}");
        fixture.gateway.call_api(method, &path, &body.to_string())
    };
    let live = call_api("GET", "computed/calc/values?search=total", json!({})).parse_json();
    assert_eq!(live["points"][0]["value"], 0.3);
    assert_eq!(live["points"][0]["expr"], "a + b");

    let preview_point = |expr: &str, source: &str| {
        let point = json!({ "name": "new", "expr": expr, "sources": { "a": source } });
        call_api("POST", "computed/preview", json!({ "point": point }))
    };
    let source = json!({ "point": "bus/a/power", "value": 0.1, "bad": null, "units": "kW" });
    assert_eq!(
        preview_point("a * 3 * gateway.vars.factor", "bus/a/power").parse_json(),
        json!({ "value": 0.6, "bad": null, "error": null, "sources": { "a": source } })
    );
    let failed = preview_point("a + 'x'", "bus/a/power").parse_json();
    assert_eq!(failed["bad"], "expr_failed");
    assert!(
        failed["error"]
            .as_str()
            .unwrap()
            .contains("does not work on")
    );
    for (expr, source, expected) in [
        ("a +", "bus/a/power", "not valid CEL"),
        ("a", "bus/a/powr", "did you mean `power`?"),
    ] {
        let response = preview_point(expr, source);
        assert_eq!(response.status, 422);
        assert!(response.body.contains(expected), "{response:?}");
    }

    // A route's preview truncates each point list, which removes the source `bus/a/power`.
    let route = json!({ "name": "new", "config": { "from": ["calc"], "to": ["cloud"] } });
    assert_eq!(call_api("POST", "preview", route).status, 200);

    let command = json!({ "id": "c1", "device": "site", "set": { "total": 1 } });
    let reply = call_api("POST", "computed/calc/write", command).parse_json();
    assert_eq!(reply["status"], "refused", "{reply}");
}
