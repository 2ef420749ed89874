//! The warnings of `tagferry check` for misspelled devices and points, and for reordered values.

use std::fmt::Write;

use serde_json::Value;

use crate::support::Gateway;

const CONNECTORS: &str = r#"
[inputs.bus]
type = "modbus"
url = "tcp://127.0.0.1:1502"
devices.meter = { unit = 1, profile = "eastron-sdm120" }
devices.tank = { unit = 2, points = [{ name = "level", address = 0 }, { name = "flow_in", address = 1 }] }
devices.spare = { unit = 3, enabled = false, points = [{ name = "speed", address = 0 }] }

[inputs.local]
type = "mqtt-listener"
listen = "127.0.0.1:1883"

[outputs.cloud]
type = "mqtt"
url = "mqtt://127.0.0.1:1884"

[routes]
all = { from = ["bus", "local"], to = ["cloud"] }
tank = { from = ["bus"], match = "bus/tank", to = ["cloud"] }
renamed = { from = ["tank"], topic = "plant/tank", to = ["cloud"] }
reshaped = { from = ["tank"], data = '{"values": {"depth": {{ .msg.data.values.level }}}}', to = ["cloud"] }
minute = { from = ["tank"], aggregate = { window = "1m", functions = ["avg"], points.flow_in = ["delta"] }, to = ["cloud"] }
"#;

/// Returns each warning as `key: message`.
fn list_warnings(config: &str) -> Vec<String> {
    let gateway = Gateway::prepare(config);
    let mut command = gateway.build_command(&["check", "--json"]);
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert_eq!(report["valid"], true, "{report:#}");
    let format = |warning: &Value| {
        let key = warning["key"].as_array().unwrap().iter();
        let key = Vec::from_iter(key.map(|segment| segment.as_str().unwrap())).join(".");
        format!("{key}: {}", warning["message"].as_str().unwrap())
    };
    Vec::from_iter(report["diagnostics"].as_array().unwrap().iter().map(format))
}

/// Adds a route `r<index>` for each pair of a source and further keys.
fn add_routes<'a>(routes: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut config = CONNECTORS.to_owned();
    for (index, (from, keys)) in routes.enumerate() {
        let from = Value::from_iter(from.split(' '));
        writeln!(
            config,
            "r{index} = {{ from = {from}, {keys}, to = ['cloud'] }}"
        )
        .unwrap();
    }
    config
}

#[test]
fn a_misspelled_device_or_point_gives_a_warning_with_the_nearest_name() {
    #[rustfmt::skip]
    let cases = [
        ("bus", "match = 'bus/metre'", "match", "no device `metre`; did you mean `meter`?"),
        ("bus", "match = '+/metre/status'", "match", "did you mean `meter`?"),
        ("bus", "match = 'buss/+'", "match", "did you mean `bus`?"),
        ("bus", "match = 'bus/meter/voltage'", "match", "points are in the payload"),
        ("reshaped", "match = 'bus/tnak'", "match", "did you mean `tank`?"),
        ("bus", "when = 'msg.data.values.voltge > 1'", "when", "point `voltge`; did you mean `voltage`?"),
        ("bus", "when = 'has(msg.data.bad.levl) && msg.data.bad.levl != \"\"'", "when", "did you mean `level`?"),
        ("bus", "when = '\"levl\" in msg.data.values'", "when", "did you mean `level`?"),
        ("bus", "when = 'msg.data.device == \"metre\"'", "when", "did you mean `meter`?"),
        ("bus", "when = 'true && msg.data.device in [\"meter\", \"tnak\"]'", "when", "did you mean `tank`?"),
        ("bus", "when = '\"bus/metre\" != msg.topic'", "when", "did you mean `meter`?"),
        ("bus", "when = 'msg.data.level > 1'", "when", "did you mean `values.level`?"),
        ("renamed", "when = 'msg.data.values.voltage > 1'", "when", "expected one of `flow_in`, `level`"),
        ("bus", "data = '{{ index .msg.data.values \"levl\" | default 0 }}'", "data", "did you mean `level`?"),
        ("bus", "headers.Level = '{{ .msg.data.values.levl }}'", "headers.Level", "did you mean `level`?"),
        ("bus", "split = '[msg.data.values.levl]'", "split", "did you mean `level`?"),
        ("bus", "split = '[1]', when = 'msg.parent.values.levl > 1'", "when", "did you mean `level`?"),
        ("bus", "aggregate = { window = '1m', points.levl = ['max'] }", "aggregate.points.levl", "did you mean `level`?"),
        ("tank", "aggregate.window = '1m', data = '{{ .msg.data.values.level }}'", "data", "did you mean `level_"),
        ("minute", "when = 'msg.data.values.flow_in_avg > 1'", "when", "did you mean `flow_in_delta`?"),
    ];
    let warnings = list_warnings(&add_routes(cases.iter().map(|case| (case.0, case.1))));
    assert_eq!(warnings.len(), cases.len(), "{warnings:#?}");
    for (index, (warning, (_, _, key, expected))) in warnings.iter().zip(cases).enumerate() {
        let has_key = warning.starts_with(&format!("routes.r{index}.{key}: "));
        assert!(has_key && warning.contains(expected), "{warning}");
    }
}

#[test]
fn an_average_of_a_point_with_a_deadband_gives_a_warning() {
    #[rustfmt::skip]
    let routes = [
        ("bus", "aggregate.window = '1m'"),
        ("tank", "aggregate = { window = '1m', points.level = ['max', 'sum'] }"),
        ("tank", "aggregate = { window = '1m', points = { level = ['max', 'delta'], flow_in = ['avg'] } }"),
        ("bus", "match = 'bus/meter', aggregate.window = '1m'"),
        ("r2", "aggregate.window = '1h'"),
        ("tank", "aggregate = { window = '1m', points.'level/1' = ['count'] }"),
    ];
    let config =
        add_routes(routes.into_iter()).replace("address = 0 }", "address = 0, deadband = 2 }");
    let warnings = list_warnings(&config);
    let expected = [
        ("minute", "avg"),
        ("r0", "avg"),
        ("r1", "sum"),
        ("r5", "count"),
    ];
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
    for (warning, (route, function)) in warnings.iter().zip(expected) {
        let expected = format!(
            "routes.{route}.aggregate: the point `level` of the input `bus` is reported only when \
             it changes, so its `{function}` omits"
        );
        assert!(warning.starts_with(&expected), "{warning}");
    }
}

#[test]
fn a_name_that_an_event_can_have_gives_no_warning() {
    #[rustfmt::skip]
    let routes = [
        ("bus", "match = '#', when = 'msg.data.values.level > 1 || has(msg.data.bad.voltage)'"),
        ("bus", "match = 'bus/+/status', when = '!msg.data.online && msg.data.reason != \"\"'"),
        ("bus", "match = 'bus/meter/#', when = 'msg.subject != \"bus/meter/status\"'"),
        ("bus", "match = 'bus/spare', when = 'msg.data.values.speed > 1'"),
        ("bus", "data = '{{ with .msg.data.values }}{{ .level }}{{ end }} {{ .msg.data.time }}'"),
        ("bus", "split = '[{\"other\": 1}]', when = 'msg.data.other > msg.parent.values.level'"),
        ("bus local", "match = 'site/#', when = 'msg.data.values.other > 1'"),
        ("all", "when = 'msg.data.other > 1'"),
        ("reshaped", "when = 'msg.data.values.depth > 1 && msg.data.device == \"other\"'"),
        ("reshaped tank", "when = 'has(msg.data.values.depth)'"),
        ("renamed", "match = 'bus/tank', when = 'msg.topic == \"plant/tank\"'"),
        ("tank", "aggregate = { window = '1m', points.'level/0' = ['max'] }, data = '{{ index .msg.data.values \"level/0_max\" }}'"),
        ("minute", "when = 'msg.data.values.level_avg > msg.data.values.flow_in_delta'"),
        ("minute", "aggregate = { window = '1h', points.level_avg = ['max'] }, data = '{{ .msg.data.values.level_avg_max }}'"),
        ("tank", "when = 'msg.data.values.level > 0', aggregate.window = '1m', data = '{{ .msg.data.values.level_min }}'"),
    ];
    assert_eq!(list_warnings(&add_routes(routes.into_iter())), [""; 0]);
}

#[test]
fn thousands_of_misspelled_routes_give_a_bounded_report() {
    let mut config = CONNECTORS.to_owned();
    for index in 0..2000 {
        let keys = format!("match = 'bus/device_{index}', to = ['cloud']");
        writeln!(config, "r{index} = {{ from = ['bus'], {keys} }}").unwrap();
    }
    let devices: String = (0..200)
        .map(|index| {
            format!(
                "devices.device{index} = {{ unit = {}, profile = 'eastron-sdm120' }}\n",
                index + 4
            )
        })
        .collect();
    let warnings = list_warnings(&config.replace("[inputs.local]", &(devices + "[inputs.local]")));
    assert_eq!(warnings.len(), 100);
    assert!(
        warnings[17].ends_with("did you mean `device17`?"),
        "{}",
        warnings[17]
    );
}

#[test]
fn a_backlog_that_can_replace_a_newer_value_gives_a_warning() {
    let outputs = "[outputs.latest]\ntype = 'state'\n[outputs.live]\ntype = 'mqtt'\n\
                   url = 'mqtt://127.0.0.1:1885'\nqueue.live_first = true\n";
    #[rustfmt::skip]
    let cases = [
        ("to = ['live'], retain = true", "to = ['latest']", Some("routes.a.retain: `live` has")),
        ("to = ['cloud'], retain = true", "to = ['live']", None),
        ("to = ['latest'], priority = 'high'", "to = ['latest']", Some("routes.a.priority: `b` writes")),
        ("to = ['latest'], priority = 'high'", "to = ['latest'], priority = 'high'", None),
        ("to = ['latest'], priority = 'high'", "to = ['latest'], enabled = false", None),
        ("to = ['cloud'], priority = 'high'", "to = ['cloud']", None),
    ];
    for (first_keys, second_keys, expected) in cases {
        let mut warnings = list_warnings(&format!(
            "{CONNECTORS}a = {{ from = ['local'], {first_keys} }}\n\
             b = {{ from = ['local'], {second_keys} }}\n{outputs}"
        ));
        warnings.retain(|warning| warning.starts_with("routes."));
        assert_eq!(
            warnings.len(),
            usize::from(expected.is_some()),
            "{warnings:?}"
        );
        assert!(
            expected.is_none_or(|text| warnings[0].starts_with(text)),
            "{warnings:?}"
        );
    }
}
