//! Routes with `aggregate`, in the running gateway.

use serde_json::{Value, json};

use crate::support::{Gateway, MessageLog, Mosquitto, MqttClient, reserve_port, wait_for};

/// The gateway's clock starts here, so that a test has most of an hour's window.
const START_TIME: &str = "@2027-03-04 10:05:00";
const HOURLY_ROUTE: &str = "[routes.summary]\nfrom = ['local']\nto = ['cloud']\n\
                            aggregate = { window = '1h', functions = ['sum', 'count'] }\n";

struct Fixture {
    gateway: Gateway,
    received: MessageLog,
    port: u16,
    broker: Mosquitto,
    /// From the real clock to the gateway's.
    offset_seconds: i64,
}

impl Fixture {
    /// `config` begins with keys of `[gateway]`.
    fn start(config: &str) -> Self {
        let broker = Mosquitto::start();
        let start_time = chrono::NaiveDateTime::parse_from_str(START_TIME, "@%F %T").unwrap();
        let mut fixture = Self {
            gateway: Gateway::prepare(""),
            received: broker.subscribe("#"),
            port: reserve_port(),
            broker,
            offset_seconds: start_time.and_utc().timestamp() - chrono::Utc::now().timestamp(),
        };
        fixture.write_config(config);
        let offset = format!("{:+}", fixture.offset_seconds);
        fixture.gateway.enable_fake_clock(&offset);
        fixture.gateway.launch();
        fixture
    }

    fn write_config(&self, config: &str) {
        self.gateway.write_config(&format!(
            "[gateway]\nrtc = true\n{config}\n\
             [inputs.local]\ntype = 'mqtt-listener'\nlisten = '127.0.0.1:{}'\n\
             [outputs.cloud]\ntype = 'mqtt'\nurl = '{}'\n",
            self.port,
            self.broker.url(),
        ));
    }

    fn apply_config(&self, config: &str) {
        self.write_config(config);
        let response = self.gateway.call_api("POST", "/api/v1/config/reload", "");
        assert_eq!(response.status, 200, "{}", response.body);
    }

    fn step_clock(&mut self, hours: i64) {
        self.offset_seconds += hours * 3600;
        let offset = format!("{:+}", self.offset_seconds);
        self.gateway.set_clock(&offset);
    }

    fn publish(&self, topic: &str, payloads: &[&str]) {
        let mut device = wait_for("the listener", || MqttClient::try_connect(self.port).ok());
        payloads.iter().for_each(|it| device.publish(topic, it));
    }

    /// Returns the time of day and the values of the first `count` windows.
    fn wait_for_windows(&self, count: usize) -> Vec<(String, Value)> {
        let messages = self.received.wait_for_count(count);
        let windows = messages.iter().map(|message| message.parse_json());
        windows
            .map(|it| {
                (
                    it["time"].as_str().unwrap()[11..16].to_owned(),
                    it["values"].clone(),
                )
            })
            .collect()
    }
}

fn create_window(time: &str, sum: u64, count: u64) -> (String, Value) {
    (
        time.to_owned(),
        json!({ "value_sum": sum, "value_count": count }),
    )
}

#[test]
fn a_window_survives_a_kill_and_clock_steps_neither_merge_nor_invent_windows() {
    let mut fixture = Fixture::start(HOURLY_ROUTE);
    fixture.publish("meter", &["1", "2"]);
    fixture.gateway.kill();
    fixture.gateway.launch();
    fixture.publish("meter", &["4"]);
    fixture.step_clock(5);
    fixture.publish("meter", &["8"]);
    fixture.step_clock(-9);
    fixture.publish("meter", &["16"]);
    fixture.step_clock(1);
    let expected = [
        create_window("11:00", 7, 3),
        create_window("16:00", 8, 1),
        create_window("07:00", 16, 1),
    ];
    assert_eq!(fixture.wait_for_windows(3), expected);
    fixture.step_clock(1);
    let silent_window = fixture.received.wait_for_count(4)[3].parse_json();
    let expected = json!({
        "device": "meter",
        "time": "2027-03-04T08:00:00.000Z",
        "values": {},
        "bad": { "value_sum": "no_samples", "value_count": "no_samples" },
    });
    assert_eq!(silent_window, expected);
}

#[test]
fn a_config_change_keeps_a_window_and_removing_its_route_closes_it() {
    let fixture = Fixture::start(&HOURLY_ROUTE.replace("'sum', ", ""));
    fixture.publish("meter", &["1"]);
    fixture.gateway.wait_for_value("/routes/summary/series", 1);
    fixture.apply_config(HOURLY_ROUTE);
    fixture.publish("meter", &["2"]);
    fixture.apply_config("");
    assert_eq!(fixture.wait_for_windows(1), [create_window("11:00", 3, 2)]);
}

#[test]
fn the_window_of_a_route_that_was_removed_while_stopped_is_a_dead_letter() {
    let mut fixture = Fixture::start(HOURLY_ROUTE);
    fixture.publish("meter", &["1", "2"]);
    fixture.gateway.stop();
    fixture.write_config("");
    fixture.gateway.launch();
    fixture.gateway.wait_for_value("/dead_letters", 1);
    let letters = fixture.gateway.call_api("GET", "/api/v1/dead-letters", "");
    assert!(letters.body.contains("value_sum"), "{}", letters.body);
}

#[test]
fn templates_and_chained_routes_see_the_window_and_a_retry_does_not_aggregate_it_again() {
    let config = r#"
        [routes.hourly]
        from = ["local"]
        when = "msg.data.power > 0"
        aggregate = { window = "1h", points.power = ["sum"] }

        [routes.daily]
        from = ["hourly"]
        aggregate = { window = "24h", functions = ["max", "count"] }
        topic = "daily/{{ .msg.topic }}"
        data = "{{ .msg.data.values.power_sum_max }} of {{ .msg.data.values.missing }}"
        to = ["cloud"]
    "#;
    let mut fixture = Fixture::start(config);
    fixture.publish(
        "meter",
        &[r#"{"power":2}"#, r#"{"power":-9}"#, r#"{"power":3}"#],
    );
    fixture.step_clock(13);
    fixture.publish("meter", &[r#"{"power":4}"#]);
    fixture.step_clock(1);
    fixture.gateway.wait_for_value("/dead_letters", 1);
    fixture.apply_config(&config.replace("missing", "power_sum_count"));
    let retry = fixture
        .gateway
        .build_command(&["queue", "retry"])
        .output()
        .unwrap();
    assert!(retry.status.success(), "{retry:?}");
    let message = &fixture.received.wait_for_count(1)[0];
    assert_eq!(
        (&*message.topic, &*message.to_text()),
        ("daily/meter", "5 of 2")
    );
}

#[test]
fn a_new_series_past_the_limit_is_counted_and_raises_an_alarm() {
    let mut fixture = Fixture::start(&format!("max_series = 4\n{HOURLY_ROUTE}"));
    let payload = r#"{"a":1,"b":1,"c":1,"d":1,"e":1}"#;
    fixture.publish(
        "meter",
        &[
            payload,
            payload,
            "{\"a\":",
            "[1]",
            r#"{"ENERGY/Power":4,"ENERGY":{"Power":5}}"#,
        ],
    );
    let gateway = &fixture.gateway;
    gateway.wait_for_value("/routes/summary/refused_samples", 2);
    gateway.wait_for_value("/routes/summary/series", 4);
    gateway.wait_for_alarm("routes.summary", "series_limit", true);
    assert_eq!(gateway.get_counter("/dead_letters"), 3);
    fixture.step_clock(1);
    let values = &fixture.wait_for_windows(1)[0].1;
    assert_eq!(
        (&values["d_count"], &values["e_count"]),
        (&json!(2), &Value::Null)
    );
}
