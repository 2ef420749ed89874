//! Point alarms, on a slave whose registers the test sets.

use serde_json::{Value, json};

use super::mock_slave::{Action, Framing, MockSlave};
use crate::support::{
    Gateway, MessageLog, Mosquitto, OtaBroker, OtaClient, reserve_port, wait_for,
};

const OVERHEAT: &str = r#"
    [alarms.overheat]
    point = "bus/+/temp"
    raise = "value > gateway.vars.limit"
    clear = "value < 75"
    severity = "critical"
"#;
/// A test sets its point last, so its event shows that all earlier events have arrived.
const MARKER: &str = r#"
    [alarms.marker]
    point = "bus/a/marker"
    raise = "value % 2 == 1"
"#;
const TEMP_A_ADDRESS: u16 = 0;
const MARKER_ADDRESS: u16 = 1;
const TEMP_B_ADDRESS: u16 = 10;

struct Fixture {
    gateway: Gateway,
    slave: MockSlave,
    received: MessageLog,
    marker: u16,
    taken_event_count: usize,
    broker: Mosquitto,
}

impl Fixture {
    fn prepare() -> Self {
        let (broker, slave) = (
            Mosquitto::start(),
            MockSlave::start_without_faults(Framing::Tcp),
        );
        slave.set_registers(TEMP_A_ADDRESS, &[20, 0]);
        slave.set_registers(TEMP_B_ADDRESS, &[20]);
        Self {
            gateway: Gateway::prepare(""),
            received: broker.subscribe("tagferry/+/alarm"),
            marker: 0,
            taken_event_count: 0,
            slave,
            broker,
        }
    }

    fn start(alarms: &str) -> Self {
        let mut fixture = Self::prepare();
        fixture.write_config(&fixture.format_config(alarms));
        fixture.gateway.launch();
        fixture
    }

    /// The deadband suppresses every event after the first, and polls are committed hourly.
    fn format_config(&self, alarms: &str) -> String {
        format!(
            r#"
            [inputs.bus]
            type = "modbus"
            url = "{}"
            [inputs.bus.devices.a]
            interval = "20ms"
            points = [
              {{ name = "temp", address = {TEMP_A_ADDRESS}, deadband = 1000 }},
              {{ name = "marker", address = {MARKER_ADDRESS}, deadband = 1000 }},
              {{ name = "mode", address = 2, labels = {{ 2 = "auto" }}, report = "on_change" }},
            ]
            [inputs.bus.devices.b]
            unit = 2
            interval = "20ms"
            points = [{{ name = "temp", address = {TEMP_B_ADDRESS}, deadband = 1000 }}]

            [outputs.cloud]
            type = "mqtt"
            url = "{}"
            [routes.alarms]
            from = ["gateway.alarms"]
            when = "has(msg.data.severity)"
            to = ["cloud"]
            {MARKER}{alarms}"#,
            self.slave.url(),
            self.broker.url(),
        )
    }

    fn write_config(&self, config: &str) {
        let gateway_section = "[gateway]\nid = 'box'\nvars.limit = 80\npoll_commit_delay = '1h'\n";
        self.gateway
            .write_config(&format!("{gateway_section}{config}"));
    }

    fn reload_config(&self, config: &str) {
        self.write_config(config);
        let response = self.gateway.call_api("POST", "/api/v1/config/reload", "");
        assert_eq!(response.status, 200, "{response:?}");
    }

    /// Returns once both devices have been polled with the new value.
    fn set_register(&self, address: u16, value: u16) {
        self.slave.set_registers(address, &[value]);
        let start_index = self.slave.requests().len();
        wait_for("two polls of each device", || {
            let requests = self.slave.requests().split_off(start_index);
            let count_polls = |unit| requests.iter().filter(|it| it.unit == unit).count();
            (count_polls(1) >= 2 && (address != TEMP_B_ADDRESS || count_polls(2) >= 2))
                .then_some(())
        });
    }

    fn list_events(&self) -> Vec<Value> {
        let mut messages = self.received.to_vec();
        let mut ids = std::collections::HashSet::new();
        messages.retain(|it| ids.insert(it.get_header("x-tagferry-id").unwrap().to_owned()));
        messages.iter().map(|it| it.parse_json()).collect()
    }

    /// Returns the events since the last call, as `SOURCE STATE VALUE`.
    #[track_caller]
    fn take_events(&mut self) -> Vec<String> {
        self.marker += 1;
        self.set_register(MARKER_ADDRESS, self.marker);
        let is_marker = |event: &Value| event["alarm"] == "marker";
        let mut events = wait_for("the marker's event", || {
            Some(self.list_events()).filter(|events| {
                events
                    .iter()
                    .any(|it| is_marker(it) && it["value"] == self.marker)
            })
        });
        events.retain(|event| !is_marker(event));
        let new_events = events.split_off(self.taken_event_count);
        self.taken_event_count += new_events.len();
        let format_event = |event: &Value| {
            format!("{} {} {}", event["source"], event["state"], event["value"]).replace('"', "")
        };
        new_events.iter().map(format_event).collect()
    }

    fn get_json(&self, path: &str) -> Value {
        self.gateway.call_api("GET", path, "").parse_json()
    }
}

#[test]
fn an_alarm_has_hysteresis_and_sees_readings_that_a_deadband_suppresses() {
    let mut fixture = Fixture::start(OVERHEAT);
    for value in [80, 81, 77, 90, 75] {
        fixture.set_register(TEMP_B_ADDRESS, value);
    }
    assert_eq!(fixture.take_events(), ["bus/b/temp raised 81"]);
    let mut event = fixture.list_events().remove(0);
    let since = event["time"].take();
    event.as_object_mut().unwrap().remove("time_unsure");
    let expected = json!({
        "gateway": "box", "alarm": "overheat", "source": "bus/b/temp", "state": "raised",
        "message": "value > gateway.vars.limit", "time": null, "severity": "critical", "value": 81,
    });
    assert_eq!(event, expected);

    let status = fixture.gateway.get_status();
    assert_eq!(status["active_point_alarms"], 2);
    assert_eq!(status["point_alarms"]["overheat"]["instances"], 2);
    fixture
        .gateway
        .wait_for_alarm("bus/b/temp", "overheat", true);
    let expected = json!({ "total": 2, "items": [{
        "alarm": "overheat", "source": "bus/b/temp", "severity": "critical", "state": "active",
        "since": since, "value": 75, "units": null, "bad": null, "outcome": "hold", "error": null,
    }] });
    assert_eq!(
        fixture.get_json("/api/v1/alarms?alarm=overheat&limit=1"),
        expected
    );
    let page = fixture.get_json("/api/v1/alarms?search=TEMP&offset=1");
    assert_eq!(page["items"][0]["source"], "bus/a/temp");
    assert_eq!(fixture.get_json("/api/v1/alarms?state=normal")["total"], 1);
    let metrics = fixture.gateway.call_api("GET", "/metrics", "").body;
    let sample = r#"tagferry_point_alarm_active{name="overheat",severity="critical"} 1"#;
    assert!(metrics.contains(sample), "{metrics}");
    let output = fixture.gateway.build_command(&["status"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.contains("bus/b/temp") && text.contains("bus/+/temp"),
        "{text}"
    );
    assert_eq!(fixture.gateway.call_api("GET", "/healthz", "").status, 200);

    fixture.slave.set_script(|_| Action::Exception(4));
    fixture.set_register(TEMP_B_ADDRESS, 20);
    fixture.set_register(TEMP_B_ADDRESS, 76);
    fixture.slave.set_script(|_| Action::Reply);
    fixture.set_register(TEMP_B_ADDRESS, 74);
    assert_eq!(fixture.take_events(), ["bus/b/temp cleared 74"]);
}

#[test]
fn an_alarm_is_pending_during_its_delay() {
    let mut fixture = Fixture::start(&format!("{OVERHEAT}delay = '1h'"));
    fixture.set_register(TEMP_A_ADDRESS, 90);
    fixture
        .gateway
        .wait_for_value("/point_alarms/overheat/pending", 1);
    assert!(fixture.take_events().is_empty());
    fixture.reload_config(&fixture.format_config(&format!("{OVERHEAT}delay = '200ms'")));
    fixture
        .gateway
        .wait_for_value("/point_alarms/overheat/active", 1);
    assert_eq!(fixture.take_events(), ["bus/a/temp raised 90"]);
}

#[test]
fn an_alarm_keeps_its_state_across_restarts_and_is_cleared_once_when_removed() {
    let mut fixture = Fixture::start(OVERHEAT);
    for value in [90, 77] {
        fixture.set_register(TEMP_A_ADDRESS, value);
        fixture.set_register(TEMP_B_ADDRESS, value);
    }
    assert_eq!(
        fixture.take_events(),
        ["bus/a/temp raised 90", "bus/b/temp raised 90"]
    );
    let instances = fixture.get_json("/api/v1/alarms?alarm=overheat");
    fixture.gateway.kill();
    fixture.gateway.launch();
    let config = fixture.format_config(OVERHEAT).replace("20ms", "25ms");
    fixture.reload_config(&config);
    fixture.set_register(TEMP_B_ADDRESS, 77);
    assert!(fixture.take_events().is_empty());
    assert_eq!(fixture.get_json("/api/v1/alarms?alarm=overheat"), instances);

    fixture.gateway.stop();
    fixture.write_config(&config.replace("unit = 2", "enabled = false"));
    fixture.gateway.launch();
    assert_eq!(fixture.take_events(), ["bus/b/temp cleared null"]);
    let body = r#"{"enabled": false}"#;
    let response = fixture
        .gateway
        .call_api("PUT", "/api/v1/alarms/overheat", body);
    assert_eq!(response.status, 200, "{response:?}");
    assert_eq!(fixture.take_events(), ["bus/a/temp cleared null"]);
    fixture.gateway.kill();
    fixture.gateway.launch();
    assert!(fixture.take_events().is_empty());
}

#[test]
fn a_failing_condition_shows_in_the_preview_and_raises_a_gateway_alarm() {
    let fixture = Fixture::start("");
    fixture.set_register(TEMP_A_ADDRESS, 90);
    let config = json!({ "point": "bus/a/+", "raise": "value > 80" });
    let send_preview = |config: &Value| {
        let body = json!({ "name": "high", "config": config }).to_string();
        fixture
            .gateway
            .call_api("POST", "/api/v1/alarm-preview", &body)
    };
    let preview = send_preview(&config).parse_json();
    let outcomes = [0, 1, 2].map(|index| preview["items"][index]["outcome"].clone());
    assert_eq!(outcomes, ["raise", "clear", "failed"], "{preview}");
    let preview = send_preview(&json!({ "point": "bus/a/mode", "raise": "value == 'auto'" }));
    assert_eq!(
        preview.parse_json()["items"][0]["outcome"],
        "raise",
        "{preview:?}"
    );
    let refused = send_preview(&json!({ "point": "bus/a/tmep", "raise": "value > 80" }));
    assert!(
        refused.status == 422 && refused.body.contains("did you mean `temp`"),
        "{refused:?}"
    );
    assert_eq!(fixture.gateway.get_counter("/active_point_alarms"), 0);

    let body = json!({ "config": config }).to_string();
    assert!(
        fixture
            .gateway
            .call_api("PUT", "/api/v1/alarms/high", &body)
            .status
            < 300
    );
    fixture
        .gateway
        .wait_for_alarm("alarms.high", "condition_failing", true);
    fixture
        .gateway
        .wait_for_error("/point_alarms/high", "bus/a/mode: `raise` failed");
    assert_eq!(
        fixture
            .gateway
            .call_api("DELETE", "/api/v1/alarms/high", "")
            .status,
        200
    );
    fixture
        .gateway
        .wait_for_alarm("alarms.high", "condition_failing", false);
}

#[test]
fn an_alarm_does_not_fail_a_trial_and_a_rollback_restores_its_state() {
    let (ota_broker, mut fixture) = (OtaBroker::start_mqtt(), Fixture::prepare());
    let ota_client = OtaClient::new(&ota_broker);
    let canary = format!(
        "[outputs.canary]\ntype = 'mqtt'\nurl = '{}'\n",
        fixture.broker.url()
    );
    let local_config = ota_client
        .format_local_config("box", "3s")
        .replace("[ota]", "vars.limit = 80\n[ota]");
    fixture
        .gateway
        .write_config(&(local_config + &fixture.format_config(&canary)));
    fixture.gateway.launch();
    fixture.gateway.wait_until_connected();
    fixture.gateway.wait_for_ota_connection();
    fixture.set_register(TEMP_A_ADDRESS, 90);
    fixture.set_register(TEMP_B_ADDRESS, 77);
    let config = fixture.format_config(&format!("{canary}{OVERHEAT}"));
    ota_client
        .push_config(&config, &["--gateway", "box"])
        .unwrap();
    fixture.gateway.wait_for_push("applied", "");
    fixture.set_register(TEMP_A_ADDRESS, 76);
    assert_eq!(fixture.take_events(), ["bus/a/temp raised 90"]);

    // These conditions would clear `a`, and they raise `b`.
    let changed_alarm = "[alarms.overheat]\npoint = 'bus/+/temp'\nraise = 'value == 77'";
    let closed_url = format!("mqtt://127.0.0.1:{}", reserve_port());
    let canary = canary.replace(&fixture.broker.url(), &closed_url);
    let config = fixture.format_config(&format!("{canary}{changed_alarm}"));
    ota_client
        .push_config(&config, &["--gateway", "box"])
        .unwrap();
    fixture.gateway.wait_for_push("rolled back", "canary");
    fixture.set_register(TEMP_B_ADDRESS, 77);
    assert_eq!(
        fixture.take_events(),
        ["bus/b/temp raised 77", "bus/b/temp cleared 77"]
    );
    fixture
        .gateway
        .wait_for_alarm("bus/a/temp", "overheat", true);
}

#[test]
fn an_alarm_stays_active_while_its_profile_file_is_missing() {
    let mut fixture = Fixture::prepare();
    let profile_path = fixture.gateway.directory().join("probe.toml");
    let profile = "interval = '20ms'\npoints = [{ name = 'temp', address = 90 }]";
    std::fs::write(&profile_path, profile).unwrap();
    let device = "[inputs.bus.devices.c]\nunit = 3\nprofile = 'probe'\n\
                  [profiles.probe]\nfile = 'probe.toml'";
    let config = fixture.format_config(&format!("{OVERHEAT}{device}"));
    fixture.write_config(&config);
    fixture.gateway.launch();
    fixture
        .gateway
        .wait_for_alarm("bus/c/temp", "overheat", true);
    assert_eq!(fixture.take_events(), ["bus/c/temp raised 90"]);
    fixture.gateway.stop();
    std::fs::remove_file(&profile_path).unwrap();
    fixture.gateway.launch();
    fixture
        .gateway
        .wait_for_alarm("profiles.probe", "invalid_file", true);
    std::fs::write(&profile_path, profile).unwrap();
    fixture.reload_config(&config);
    fixture
        .gateway
        .wait_for_value("/point_alarms/overheat/active", 1);
    assert!(fixture.take_events().is_empty());
}

#[test]
fn an_alarm_monitors_a_computed_point() {
    let mut fixture = Fixture::start(
        r#"
        [inputs.calc]
        type = "computed"
        [inputs.calc.devices.site]
        interval = "20ms"
        points = [{ name = "sum", expr = "a + b", sources = { a = "bus/a/temp", b = "bus/b/temp" } }]
        [alarms.total]
        point = "+/+/sum"
        raise = "value > 100"
        "#,
    );
    fixture.set_register(TEMP_A_ADDRESS, 90);
    fixture
        .gateway
        .wait_for_alarm("calc/site/sum", "total", true);
    assert_eq!(fixture.take_events(), ["calc/site/sum raised 110"]);
}

/// A device `c` with `point_count` points.
fn format_large_device(point_count: usize) -> String {
    let format_point = |index| format!("{{ name = 'p{index}', address = {} }},\n", 100 + index);
    let points = String::from_iter((0..point_count).map(format_point));
    format!("[inputs.bus.devices.c]\nunit = 3\ninterval = '20ms'\npoints = [{points}]\n")
}

#[test]
fn many_active_instances_survive_a_compaction_and_the_status_lists_the_most_severe() {
    let (mut fixture, device) = (Fixture::prepare(), format_large_device(2000));
    let format_alarm = |name| {
        format!("[alarms.{name}]\npoint = 'bus/c/+'\nraise = 'value > 0'\nseverity = '{name}'\n")
    };
    let config = fixture.format_config(&(device + &format_alarm("info")));
    fixture.write_config(&(config.clone() + &format_alarm("critical")));
    fixture.gateway.env = vec![("TAGFERRY_LOG".into(), "debug".into())];
    fixture.gateway.launch();
    fixture.gateway.wait_for_value("/active_point_alarms", 4000);
    let status = fixture.gateway.get_status();
    let severities = status["alarms"].as_array().unwrap().iter();
    let severities = Vec::from_iter(severities.filter_map(|it| it["severity"].as_str()));
    assert_eq!(severities, ["critical"; 100]);

    fixture.reload_config(&config);
    assert_eq!(fixture.take_events().len(), 6000);
    assert!(
        fixture
            .gateway
            .read_log()
            .contains("compacted the changelog")
    );
    fixture.gateway.stop();
    fixture.gateway.launch();
    assert_eq!(
        fixture.gateway.get_counter("/point_alarms/info/active"),
        2000
    );
    fixture
        .gateway
        .wait_for_value("/inputs/bus/devices/c/online", true);
    assert!(fixture.take_events().is_empty());
}

#[test]
fn a_queue_that_is_full_of_readings_accepts_alarm_events() {
    let mut fixture = Fixture::prepare();
    let extra_config = format_large_device(4000)
        + OVERHEAT
        + "[routes.readings]\nfrom = ['bus']\nto = ['cloud']\n\
           [outputs.cloud.queue]\nmax_size = '256KiB'\n";
    let config = fixture.format_config(&extra_config);
    let closed_url = format!("mqtt://127.0.0.1:{}", reserve_port());
    fixture.write_config(&config.replace(&fixture.broker.url(), &closed_url));
    fixture.gateway.launch();
    fixture
        .gateway
        .wait_for_alarm("outputs.cloud", "dropping", true);
    for value in [90, 70] {
        fixture.set_register(TEMP_A_ADDRESS, value);
    }
    fixture.gateway.stop();
    fixture.write_config(&fixture.format_config(OVERHEAT));
    fixture.gateway.launch();
    assert_eq!(
        fixture.take_events(),
        ["bus/a/temp raised 90", "bus/a/temp cleared 70"]
    );
}

#[test]
fn check_names_the_cause_of_each_invalid_alarm() {
    let points = Vec::from_iter((0..500).map(|it| format!("{{ name = 'p{it}', address = {it} }}")));
    let input = format!(
        "[inputs.bus]\ntype = 'modbus'\nurl = 'tcp://127.0.0.1:{}'\n\
         devices.a.points = [{}]\n\
         devices.b = {{ unit = 2, points = [{{ name = 'id', address = 0, type = 'string', registers = 2 }}] }}\n",
        reserve_port(),
        points.join(","),
    );
    let format_alarms = |count| {
        String::from_iter(
            (0..count)
                .map(|it| format!("alarms.a{it} = {{ point = 'bus/a/+', raise = 'value > 1' }}\n")),
        )
    };
    let format_alarm = |keys: &str| format!("alarms.hot = {{ {keys} }}\n");
    #[rustfmt::skip]
    let cases = [
        (format_alarm("point = 'bus/a', raise = 'value > 1'"), false, "input/device/point"),
        (format_alarm("point = 'bus/+/missing', raise = 'value > 1'"), false, "no point matches"),
        (format_alarm("point = 'bus/a/p0', raise = 'temp > 1'"), false, "unknown variable `temp`"),
        (format_alarm("point = 'bus/a/p0', raise = '80'"), false, "true or false"),
        (format_alarm("point = 'bus/a/p0', raise = 'value > gateway.var.x'"), false, "did you mean `vars`"),
        (format_alarm("point = 'bus/a/p0', raise = 'value > 1', severity = 'fatal'"), false, "critical"),
        (format_alarm("point = 'bus/a/p0', raise = 'value > gateway.vars.x'"), false, "`gateway.vars.x` is not defined"),
        (format_alarm("point = 'bus/b/id', raise = 'value > 1'"), true, "`bus/b/id` has the type string"),
        (format_alarms(1), true, "no route reads alarm events"),
        (format_alarms(1001), false, "the limit is 1000"),
        (format_alarms(501), false, "more than 250000 instances"),
        (format!("gateway.memory = '24MiB'\n{}", format_alarms(400)), false, "does not fit in 24MiB"),
    ];
    for (alarms, is_valid, expected) in cases {
        let gateway = Gateway::prepare(&format!("{alarms}{input}"));
        let output = gateway.build_command(&["check"]).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.success() == is_valid && text.contains(expected),
            "{expected}: {text}"
        );
    }
}
