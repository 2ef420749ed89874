//! Tests of the `influxdb` output.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use crate::support::web_server::{WebServer, format_response, respond_ok};
use crate::support::{
    Gateway, InfluxDb, MqttClient, Proxy, ReceivedMessage, generate_payloads,
    start_register_server, wait_for,
};
use crate::uplink::{launch_gateway, prepare_gateway};

const QUICK_BATCH: &str = "batch.max_wait = '50ms'";

fn start_gateway(output: &str) -> (Gateway, MqttClient) {
    launch_gateway(prepare_gateway(&format!("{output}\n{QUICK_BATCH}")))
}

/// `devices` are keys of a Modbus input whose unit is on `port`.
fn format_polling_config(port: u16, devices: &str, output: &str) -> String {
    format!(
        "[gateway]\nid = 'gw'\npoll_commit_delay = '50ms'\n\
         [inputs.bus]\ntype = 'modbus'\nurl = 'tcp://127.0.0.1:{port}'\n{devices}\n\
         [routes.all]\nfrom = ['bus']\nto = ['cloud']\n\
         [outputs.cloud]\nreconnect_delay = '20ms'\nmax_reconnect_delay = '100ms'\n\
         {QUICK_BATCH}\n{output}\n"
    )
}

fn wait_for_queued_count(gateway: &Gateway, count: u64) {
    gateway.wait_for_status("/outputs/cloud/queued", |it| it.as_u64() >= Some(count));
}

/// A query that overlaps a write can return a row without its new fields, so the first row must be
/// the same in two consecutive results.
fn wait_for_rows(database: &InfluxDb, statement: &str) -> Vec<Value> {
    let mut previous_row = None;
    wait_for(statement, || {
        let rows = database.query_rows(statement);
        let first_row = rows.first()?.clone();
        (previous_row.replace(first_row).as_ref() == rows.first()).then_some(rows)
    })
}

fn get_field_types(database: &InfluxDb, measurement: &str) -> Value {
    let rows = database.query_rows(&format!("SHOW FIELD KEYS FROM {measurement}"));
    let get_pair = |row: &Value| {
        let key = row["fieldKey"].as_str().unwrap().to_owned();
        (key, row["fieldType"].clone())
    };
    Value::Object(rows.iter().map(get_pair).collect())
}

/// Returns the number of dead letters for each reason, without the server's address and the count.
fn count_dead_letter_reasons(gateway: &Gateway) -> BTreeMap<String, usize> {
    let export = gateway.call_api("GET", "/api/v1/dead-letters/export", "");
    let mut counts = BTreeMap::new();
    for line in export.body.lines() {
        let letter: Value = serde_json::from_str(line).unwrap();
        let reason = letter["reason"].as_str().unwrap();
        let reason = reason.split(" answered ").last().unwrap();
        let reason = reason.split(" dropped=").next().unwrap();
        *counts.entry(reason.to_owned()).or_default() += 1;
    }
    counts
}

fn format_point_event(device: &str, time: DateTime<Utc>, values: Value) -> Vec<u8> {
    let event = json!({ "device": device, "time": time.to_rfc3339(), "values": values });
    event.to_string().into_bytes()
}

#[test]
fn the_database_returns_exactly_what_was_polled_across_an_outage() {
    let (mut database, webhook) = (InfluxDb::start(), WebServer::start(respond_ok));
    let counter = Arc::new(AtomicU16::new(0));
    let next_value = counter.clone();
    let port = start_register_server(move |_, address| match address {
        0 => Some(next_value.fetch_add(1, SeqCst)),
        _ => Some(next_value.load(SeqCst) * 5),
    });
    let devices = "devices.meter = { interval = '20ms', points = [\
                   { name = 'count', address = 0 }, { name = 'volts', address = 1, scale = 0.1 }] }";
    let output = format!(
        "{}\n[outputs.copy]\ntype = 'http'\nurl = 'http://127.0.0.1:{}'\n\
         [routes.copy]\nfrom = ['bus']\nmatch = 'bus/+'\nto = ['copy']",
        database.format_output(),
        webhook.port
    );
    let mut gateway = Gateway::start(&format_polling_config(port, devices, &output));
    wait_for_rows(&database, "SELECT * FROM meter");
    database.kill();
    wait_for_queued_count(&gateway, 30);
    gateway.kill();
    gateway.launch();
    wait_for_queued_count(&gateway, 60);
    database.launch();

    let last_count = counter.load(SeqCst) + 10;
    let is_last = |row: &Value| row["count"].as_u64() >= Some(last_count.into());
    let rows = wait_for("the newest sample", || {
        Some(database.query_rows("SELECT * FROM meter")).filter(|rows| rows.iter().any(is_last))
    });
    let expected_rows = wait_for("the copy of the newest sample", || {
        let mut rows_by_time = BTreeMap::new();
        for event in webhook.requests.to_vec().iter().map(|it| it.parse_json()) {
            let time: DateTime<Utc> = event["time"].as_str()?.parse().unwrap();
            let mut row = json!({ "gateway": "gw", "topic": "bus/meter" });
            row["time"] = time.timestamp_nanos_opt().into();
            row["count"] = event["values"]["count"].clone();
            row["volts"] = event["values"]["volts"].clone();
            rows_by_time.insert(time, row);
        }
        (rows_by_time.len() >= rows.len()).then_some(rows_by_time)
    });
    assert!(rows.len() >= 60);
    for (mut row, expected) in rows.into_iter().zip(expected_rows.into_values()) {
        // The server prints the float 5.0 as 5.
        row["volts"] = row["volts"].as_f64().into();
        assert_eq!(row, expected);
    }
    assert_eq!(
        get_field_types(&database, "meter"),
        json!({ "count": "integer", "volts": "float" })
    );
    let status_rows = database.query_rows(r#"SELECT online FROM "bus/meter/status""#);
    assert_eq!(status_rows[0]["online"], true);
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
}

#[test]
fn names_and_text_are_stored_without_changing_the_line() {
    let database = InfluxDb::start();
    let output = database.format_output() + "\ntags = { 'a b=' = 'c,d\\' }";
    let (gateway, mut device) = start_gateway(&output);
    let text = "say \"hi\", a=1\\\ninjected n=1\r\n# ü\\";
    let names = [
        ("a b,c=d", "a b,c=d"),
        ("\"quoted", "\"quoted"),
        ("x=\"y", "x=\"y"),
        (r"C:\dir", r"C:\dir"),
        (r"end\", "end%5C"),
        (r"a\ b\\c", r"a%5C b%5C\c"),
        ("two\nlines", "two%0Alines"),
        ("Größe °C", "Größe °C"),
    ];
    let time = Utc::now();
    let events = names.map(|(name, _)| {
        let values = json!({ name: text, "time": 1, "time_": 2, "": 3 });
        format_point_event(name, time, values)
    });
    device.publish_all("a b,c=d", events);
    device.publish("n1", "21.5");
    device.publish("t", format_point_event("#1", time, json!({ "v": null })));
    gateway.wait_for_value("/outputs/cloud/delivered", names.len() + 2);

    for (name, stored_name) in names {
        let quoted_name = Value::from(stored_name);
        let mut expected = json!({
            "time": time.timestamp_nanos_opt(), "gateway": "gw", "a b=": "c,d%5C",
            stored_name: text, "time_": 1, "time__": 2, "_": 3,
        });
        if name != "a b,c=d" {
            expected["topic"] = "a b,c=d".into();
        }
        assert_eq!(
            database.query_rows(&format!("SELECT * FROM {quoted_name}")),
            [expected]
        );
    }
    assert_eq!(database.query_rows("SELECT * FROM n1")[0]["value"], 21.5);
    let rows = database.query_rows(r#"SELECT * FROM "%231""#);
    assert_eq!(rows[0]["v_bad"], "invalid");
    let measurements = database.query_rows("SHOW MEASUREMENTS");
    assert_eq!(measurements.len(), names.len() + 2);
}

#[test]
fn a_burst_is_stored_whole_and_a_resend_adds_nothing() {
    let database = InfluxDb::start();
    let link = Proxy::start(database.port);
    let (gateway, mut device) = start_gateway(&format!(
        "type = 'influxdb'\nurl = 'http://127.0.0.1:{}'\ndatabase = 'site'\ntimeout = '1s'",
        link.port
    ));
    gateway.wait_until_connected();
    link.discard_responses();
    let time = Utc::now();
    let events = [0, 1, 1, 2].map(|n| format_point_event("pump", time, json!({ "n": n })));
    device.publish_all("events", events);
    device.publish_all("burst", generate_payloads(0..2000));
    wait_for_rows(&database, "SELECT n FROM pump");
    gateway.wait_for_status("/outputs/cloud/restarts", |count| count.as_u64() > Some(0));
    link.restore();
    gateway.wait_for_value("/outputs/cloud/delivered", 2004);

    let rows = database.query_rows("SELECT n FROM burst");
    assert!(
        rows.iter()
            .map(|row| row["n"].as_u64().unwrap())
            .eq(0..2000)
    );
    let rows = database.query_rows("SELECT n FROM pump");
    assert_eq!(rows.len(), 3);
    assert_eq!(
        rows[0],
        json!({ "time": time.timestamp_nanos_opt(), "n": 0 })
    );
}

#[test]
fn a_field_keeps_its_type_across_a_config_change_and_a_backlog() {
    let mut database = InfluxDb::start();
    let port = start_register_server(|_, address| Some(if address < 4 { 75 } else { 0xffff }));
    let output = database.format_output() + "\nmeasurement = 'plant'";
    let format_config = |points_of_a: &str| {
        let devices = format!(
            "devices.a = {{ unit = 1, interval = '20ms', points = [{points_of_a}, \
               {{ name = 'shared', address = 0 }}, {{ name = 'total', address = 4, type = 'u64' }}] }}\n\
             devices.b = {{ unit = 2, interval = '20ms', points = [\
               {{ name = 'shared', address = 0, scale = 0.1 }}, {{ name = 'total', address = 0, type = 'u64' }}] }}"
        );
        format_polling_config(port, &devices, &output)
    };
    let mut gateway = Gateway::start(&format_config(
        "{ name = 'raw', address = 1 }, { name = 'scaled', address = 2, scale = 0.1 }",
    ));
    wait_for_rows(&database, "SELECT raw FROM plant");
    database.kill();
    wait_for_queued_count(&gateway, 20);
    gateway.kill();
    gateway.write_config(&format_config(
        "{ name = 'raw', address = 1, scale = 0.1 }, { name = 'scaled', address = 2 }",
    ));
    database.launch();
    gateway.launch();

    let rows = wait_for_rows(&database, "SELECT * FROM plant WHERE scaled = 75");
    assert_eq!(rows[0]["raw_float"], 7.5);
    assert_eq!(rows[0]["shared"], 75);
    let rows = wait_for_rows(
        &database,
        "SELECT * FROM plant WHERE device = 'b' AND shared > 0",
    );
    assert_eq!(rows[0]["shared"], 7.5);
    let types = get_field_types(&database, "plant");
    for (field, expected) in [("raw", "integer"), ("scaled", "float"), ("shared", "float")] {
        assert_eq!(types[field], expected, "{field}");
    }
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
    let rows = database.query_rows("SELECT * FROM plant WHERE shared > 0 GROUP BY device LIMIT 1");
    assert_eq!(rows[0]["total_text"], u64::MAX.to_string());
    assert_eq!(rows[1]["total"], 0x004b_004b_004b_004b_u64);
}

#[test]
fn nested_values_become_fields_and_a_duplicate_name_is_a_dead_letter() {
    let database = InfluxDb::start();
    let (gateway, mut device) = start_gateway(&database.format_output());
    device.publish("plug", r#"{"a/b":1,"a":{"b":2}}"#);
    let energy = json!({ "Power": 5.5, "Phases": [1.5, null], "time": "x" });
    device.publish("plug", json!({ "on": true, "ENERGY": energy }).to_string());
    let values = json!({ "profile": [[2.5], [3.5]] });
    device.publish("press", format_point_event("press", Utc::now(), values));
    gateway.wait_for_value("/outputs/cloud/delivered", 2);
    gateway.wait_for_value("/dead_letters", 1);

    let query_rows = |measurement: &str| {
        let mut rows = database.query_rows(&format!("SELECT * FROM {measurement}"));
        for row in &mut rows {
            let fields = row.as_object_mut().unwrap();
            fields.retain(|key, _| !["time", "gateway", "time_unsure"].contains(&key.as_str()));
        }
        rows
    };
    let expected = json!({
        "on": true, "ENERGY/Power": 5.5, "ENERGY/Phases/0": 1.5, "ENERGY/Phases/1_bad": "invalid",
        "ENERGY/time": "x",
    });
    assert_eq!(query_rows("plug"), [expected]);
    let expected = json!({ "profile/0/0": 2.5, "profile/1/0": 3.5 });
    assert_eq!(query_rows("press"), [expected]);
    let (reason, _) = count_dead_letter_reasons(&gateway).pop_first().unwrap();
    assert!(
        reason.contains("two values have the name `a/b`"),
        "{reason}"
    );
}

#[test]
fn a_partial_write_makes_dead_letters_of_only_the_offending_events() {
    let database = InfluxDb::start_with_config("max-body-size = 20000");
    database.query_rows("CREATE RETENTION POLICY week ON site DURATION 7d REPLICATION 1 DEFAULT");
    database.write_lines("taken n=1i,m=1i");
    let output = database.format_output() + "\nbatch.compression = 'none'";
    let (gateway, mut device) = start_gateway(&output);
    let now = Utc::now();
    let events = (0..600).map(|n| {
        let time = now + TimeDelta::microseconds(n);
        match n % 6 {
            0 => format_point_event("taken", time, json!({ "n": 1.5, "m": 1.5 })),
            1 => format_point_event("good", time - TimeDelta::days(400), json!({ "n": n })),
            2 => br#"{"nested":{"list":[]}}"#.to_vec(),
            _ => format_point_event("good", time, json!({ "n": n, "note": "a\nb" })),
        }
    });
    device.publish_all("events", events);
    device.publish("events", json!({ "text": "x".repeat(30_000) }).to_string());
    device.publish("events", r#"{"n":1,"#);
    gateway.wait_for_value("/outputs/cloud/queued", 0);
    gateway.wait_for_value("/dead_letters", 302);

    assert_eq!(gateway.get_counter("/outputs/cloud/delivered"), 300);
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 302);
    let rows = database.query_rows("SELECT n FROM good");
    let numbers = rows.iter().map(|row| row["n"].as_u64().unwrap());
    assert!(numbers.eq((0..600).filter(|n| n % 6 > 2)));
    let counts = count_dead_letter_reasons(&gateway);
    for (phrase, expected) in [
        ("field type conflict", 100),
        ("beyond retention policy", 100),
        ("has no points", 100),
        ("413", 1),
        ("invalid JSON", 1),
    ] {
        let matches = counts.iter().filter(|(reason, _)| reason.contains(phrase));
        let count: usize = matches.map(|(_, count)| count).sum();
        assert_eq!(count, expected, "{phrase}: {counts:?}");
    }
}

#[test]
fn a_wrong_password_or_a_missing_database_holds_the_queue() {
    let database = InfluxDb::start_with_config("auth-enabled = true");
    database.query_rows("DROP DATABASE site");
    database.query_rows("CREATE USER gw WITH PASSWORD 'r1ght' WITH ALL PRIVILEGES");
    let prepared = prepare_gateway(&format!(
        "{}\n{QUICK_BATCH}\nretention_policy = 'a b&c'\nuser = 'gw'\npassword.file = 'password'",
        database.format_output()
    ));
    let password_path = prepared.0.directory().join("password");
    fs::write(&password_path, "wr0ng\n").unwrap();
    let (gateway, mut device) = launch_gateway(prepared);
    device.publish_all("events", generate_payloads(0..50));
    gateway.wait_for_alarm("outputs.cloud", "unauthorized", true);
    fs::write(&password_path, "r1ght\n").unwrap();
    gateway.wait_for_error("/outputs/cloud", "database not found");
    gateway.wait_for_alarm("outputs.cloud", "refused", true);
    assert_eq!(gateway.get_counter("/outputs/cloud/queued"), 50);

    database.query_rows(r#"CREATE DATABASE site WITH NAME "a b&c""#);
    gateway.wait_for_value("/outputs/cloud/delivered", 50);
    assert_eq!(database.query_rows("SELECT n FROM events").len(), 50);
    assert_eq!(gateway.get_counter("/dead_letters"), 0);
    assert!(!gateway.read_log().contains("r1ght"));
}

fn decompress_body(request: &ReceivedMessage) -> String {
    let mut text = String::new();
    let mut decoder = flate2::read::GzDecoder::new(&request.payload[..]);
    decoder.read_to_string(&mut text).unwrap();
    text
}

/// Debian has no InfluxDB 2, so the server is a mock.
#[test]
fn version_2_gets_its_own_url_token_and_unsigned_integers() {
    let server = WebServer::start(
        |request| match decompress_body(request).contains("online") {
            true => format_response(
                "422 Unprocessable Entity",
                r#"{"code":"unprocessable entity","message":"failure writing points to database: partial write: points beyond retention policy dropped=1"}"#,
            ),
            false => format_response("204 No Content", ""),
        },
    );
    let port = start_register_server(|_, _| Some(0xffff));
    let devices = "devices.meter.points = [{ name = 'total', address = 0, type = 'u64' }, \
                   { name = 'speed', address = 4 }]";
    let output = format!(
        "type = 'influxdb'\nurl = 'http://127.0.0.1:{}/influx/'\norg = 'a&b'\nbucket = 'site'\ntoken = 't0ken'",
        server.port
    );
    let gateway = Gateway::start(&format_polling_config(port, devices, &output));
    gateway.wait_for_value("/dead_letters", 1);
    gateway.wait_for_status("/outputs/cloud/delivered", |it| it.as_u64() >= Some(1));

    let requests = server.requests.to_vec();
    let expected_line =
        "meter,gateway=gw,topic=bus/meter total=18446744073709551615u,speed=65535i ";
    let is_expected = |request: &&_| decompress_body(request).starts_with(expected_line);
    let request = requests.iter().find(is_expected).unwrap();
    assert_eq!(
        request.topic,
        "POST /influx/api/v2/write?org=a%26b&bucket=site HTTP/1.1"
    );
    assert_eq!(request.get_header("authorization"), Some("Token t0ken"));
    assert_eq!(request.get_header("content-encoding"), Some("gzip"));

    let event = format_point_event("meter", DateTime::UNIX_EPOCH, json!({ "speed": 5 }));
    let body = json!({
        "name": "all",
        "config": { "from": ["bus"], "to": ["cloud"] },
        "events": [{ "input": "bus", "subject": "bus/meter", "payload": String::from_utf8(event).unwrap() }],
    });
    let preview = gateway.call_api("POST", "/api/v1/preview", &body.to_string());
    let line = "meter,gateway=gw,topic=bus/meter speed=5i 0";
    assert!(preview.body.contains(line), "{preview:?}");
    assert!(!preview.body.contains("t0ken"), "{preview:?}");
}

#[test]
fn times_from_an_unsynchronized_clock_are_flagged_or_corrected() {
    let mut database = InfluxDb::start();
    let prepared = prepare_gateway(&format!("{}\n{QUICK_BATCH}", database.format_output()));
    let (mut gateway, port) = prepared;
    let config = fs::read_to_string(gateway.config_path()).unwrap();
    gateway.write_config(&config.replace("[gateway]", "[gateway]\nrtc = false"));
    gateway.enable_fake_clock("-15y");
    let (gateway, mut device) = launch_gateway((gateway, port));
    device.publish("early", "1");
    let rows = wait_for_rows(&database, "SELECT * FROM early");
    assert_eq!(rows[0]["time_unsure"], true);

    gateway.wait_for_value("/outputs/cloud/queued", 0);
    database.kill();
    let start_time = Utc::now() - TimeDelta::milliseconds(50);
    device.publish("late", "1");
    let end_time = Utc::now() + TimeDelta::milliseconds(50);
    gateway.set_clock("+0");
    gateway.wait_for_value("/gateway/clock_sure", true);
    gateway.wait_for_value("/outputs/cloud/connected", false);
    database.launch();
    let rows = wait_for_rows(&database, "SELECT * FROM late");
    let time = DateTime::from_timestamp_nanos(rows[0]["time"].as_i64().unwrap());
    assert!((start_time..end_time).contains(&time), "{time}");
    assert_eq!(rows[0].get("time_unsure"), None);
}

#[test]
fn lost_events_are_recorded_as_a_gap() {
    let mut database = InfluxDb::start();
    database.kill();
    let output = database.format_output() + "\nqueue.max_age = '1s'";
    let (gateway, mut device) = start_gateway(&output);
    device.publish_all("events", generate_payloads(0..5));
    gateway.wait_for_value("/outputs/cloud/dropped", 5);
    database.launch();
    let rows = wait_for_rows(&database, r#"SELECT * FROM "tagferry/gw/gap""#);
    assert_eq!(rows[0]["reason"], "expired");
}

#[test]
fn contradictory_settings_are_refused_at_their_keys() {
    for (settings, expected) in [
        ("", "set either `database`"),
        (
            "database = 'a'\norg = 'b'\nbucket = 'c'",
            "set either `database`",
        ),
        ("bucket = 'c'", "`org` and `bucket` must be set together"),
        ("database = 'a'\ntags.topic = 'b'", "`topic` is reserved"),
        (
            "database = 'a'\nbatch.compression = 'zstd'",
            "only `gzip` and `none`",
        ),
        (
            "database = 'a'\nbatch.format = 'json-array'",
            "`format` does not apply",
        ),
    ] {
        let output = format!("type = 'influxdb'\nurl = 'http://127.0.0.1:8086'\n{settings}");
        let (gateway, _) = prepare_gateway(&output);
        let output = gateway.build_command(&["check"]).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            !output.status.success() && text.contains(expected),
            "{text}"
        );
    }
}
