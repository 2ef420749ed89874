//! Tests of which health regressions roll back a push.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use super::{TRIAL_DURATION, WAIT_ARGUMENTS};
use crate::support::web_server::{WebServer, format_response};
use crate::support::{
    Gateway, MqttClient, OtaBroker, OtaClient, generate_payloads, reserve_port, start_meter,
    wait_until,
};

const STATE_OUTPUT: &str = "[outputs.latest]\ntype = 'state'\n";
const UNRELATED_OUTPUT: &str = "[outputs.unrelated]\ntype = 'state'\n";

struct Fixture {
    gateway: Gateway,
    ota_client: OtaClient,
    config: String,
    _ota_broker: OtaBroker,
}

impl Fixture {
    fn start(config: String) -> Self {
        let ota_broker = OtaBroker::start_mqtt();
        let ota_client = OtaClient::new(&ota_broker);
        let gateway =
            Gateway::start(&(ota_client.format_local_config("box", TRIAL_DURATION) + &config));
        gateway.wait_for_ota_connection();
        Self {
            gateway,
            ota_client,
            config,
            _ota_broker: ota_broker,
        }
    }

    /// Starts a gateway that polls a meter every 50 ms, through a route with `route_keys`.
    fn start_with_meter(route_keys: &str) -> Self {
        let route = format!("[routes.all]\nfrom = ['bus']\nto = ['latest']\n{route_keys}\n");
        let fixture = Self::start(start_meter() + STATE_OUTPUT + &route);
        fixture.wait_for_count("/inputs/bus/received", 40);
        fixture
    }

    /// Starts a gateway with a listener `local` followed by `sections`, and returns the listener's
    /// port.
    fn start_with_listener(sections: &str) -> (Self, u16) {
        let port = reserve_port();
        let fixture = Self::start(format!(
            "[inputs.local]\ntype = 'mqtt-listener'\nlisten = '127.0.0.1:{port}'\n{sections}"
        ));
        fixture
            .gateway
            .wait_for_value("/inputs/local/connected", true);
        (fixture, port)
    }

    #[track_caller]
    fn wait_for_count(&self, pointer: &str, min_count: u64) {
        self.gateway
            .wait_for_status(pointer, |count| count.as_u64() >= Some(min_count));
    }

    #[track_caller]
    fn edit_config(&self, old: &str, new: &str) -> String {
        assert!(self.config.contains(old), "{old}");
        self.config.replace(old, new)
    }

    #[track_caller]
    fn assert_applied(&self, config: &str) {
        self.ota_client.push_config(config, WAIT_ARGUMENTS).unwrap();
    }

    #[track_caller]
    fn assert_rolled_back(&self, config: &str, expected_reason: &str) {
        let output = self
            .ota_client
            .push_config(config, WAIT_ARGUMENTS)
            .unwrap_err();
        let is_expected = output.contains("rolled back") && output.contains(expected_reason);
        assert!(is_expected, "{output}");
    }

    #[track_caller]
    fn assert_unrouted(&self, config: &str, input: &str) {
        self.assert_rolled_back(
            config,
            &format!("inputs.{input} no longer reach any output"),
        );
    }
}

/// Sets the stop flag on drop, so the publisher also stops if the test panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Publishes on `data` at least five times a second while `action` runs.
fn publish_during(port: u16, action: impl FnOnce()) {
    publish_payload_during(port, r#"{"n":1}"#, action);
}

fn publish_payload_during(port: u16, payload: &str, action: impl FnOnce()) {
    let (is_done, mut client) = (AtomicBool::new(false), MqttClient::connect(port));
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the end of the test", || {
                client.publish("data", payload);
                is_done.load(SeqCst)
            });
        });
        let _stop = StopOnDrop(&is_done);
        action();
    });
}

#[test]
fn a_mistyped_match_is_rolled_back_unless_forced() {
    let fixture = Fixture::start_with_meter("match = 'bus/+'");
    let mistyped = fixture.edit_config("bus/+", "buss/+");
    fixture.assert_unrouted(&mistyped, "bus");
    let delivered_count = fixture.gateway.get_counter("/outputs/latest/delivered");
    fixture.wait_for_count("/outputs/latest/delivered", delivered_count + 1);
    fixture
        .ota_client
        .push_config(&mistyped, &[WAIT_ARGUMENTS, &["--force"]].concat())
        .unwrap();
}

#[test]
fn a_renamed_device_that_no_route_matches_is_rolled_back() {
    let fixture = Fixture::start_with_meter("match = 'bus/meter'");
    let renamed = fixture.edit_config("devices.meter", "devices.main");
    fixture.assert_unrouted(&renamed, "bus");
    fixture.assert_applied(&renamed.replace("bus/meter", "bus/main"));
}

#[test]
fn a_renamed_input_that_no_route_matches_is_rolled_back() {
    let fixture = Fixture::start_with_meter("match = 'bus/+'");
    let renamed = fixture
        .edit_config("inputs.bus", "inputs.field")
        .replace("'bus'", "'field'");
    fixture.assert_unrouted(&renamed, "field");
    fixture.assert_applied(&renamed.replace("bus/+", "field/+"));
}

#[test]
fn a_mistyped_subscription_is_rolled_back() {
    let broker = crate::support::Mosquitto::start();
    let fixture = Fixture::start(format!(
        "[inputs.plant]\ntype = 'mqtt'\nurl = '{}'\ntopics = ['data']\n\
         {STATE_OUTPUT}[routes.all]\nfrom = ['plant']\nto = ['latest']\n",
        broker.url()
    ));
    publish_during(broker.port, || {
        fixture.wait_for_count("/inputs/plant/received", 45);
        fixture.assert_unrouted(&fixture.edit_config("'data'", "'date'"), "plant");
        fixture.assert_applied(&fixture.edit_config("'data'", "'data', 'more'"));
    });
}

#[test]
fn a_mistyped_match_is_rolled_back_between_the_events_of_a_slow_input() {
    let meter = start_meter().replace("50ms", "3s");
    let route = "[routes.all]\nfrom = ['bus']\nmatch = 'bus/+'\nto = ['latest']\n";
    let fixture = Fixture::start(meter + STATE_OUTPUT + route);
    fixture.wait_for_count("/inputs/bus/received", 3);
    fixture.assert_unrouted(&fixture.edit_config("bus/+", "buss/+"), "bus");
    fixture.assert_applied(&fixture.edit_config("bus/+", "bus/#"));
}

#[test]
fn a_new_condition_on_large_payloads_is_applied_and_a_mistyped_match_is_not() {
    let route = "[routes.all]\nfrom = ['local']\nmatch = 'data'\nto = ['latest']\n";
    let (fixture, port) = Fixture::start_with_listener(&format!("{STATE_OUTPUT}{route}"));
    let payload = format!(r#"{{"padding":"{}","n":1}}"#, "x".repeat(70_000));
    publish_payload_during(port, &payload, || {
        fixture.wait_for_count("/inputs/local/received", 20);
        let with_condition = fixture.config.clone() + "when = 'msg.data.n > 0'\n";
        fixture.assert_applied(&with_condition);
        fixture.assert_unrouted(&with_condition.replace("'data'", "'date'"), "local");
    });
}

#[test]
fn a_route_that_filters_by_design_causes_no_rollback() {
    let route = "[routes.alerts]\nfrom = ['local']\nwhen = 'msg.data.n >= 5'\nto = ['latest']\n";
    let (fixture, port) = Fixture::start_with_listener(&format!("{STATE_OUTPUT}{route}"));
    MqttClient::connect(port).publish_all("data", generate_payloads(0..100));
    publish_during(port, || {
        fixture.wait_for_count("/inputs/local/received", 140);
        fixture.assert_applied(&fixture.edit_config(">= 5", ">= 6"));
    });
    assert_eq!(fixture.gateway.get_counter("/routes/alerts/passed"), 95);
}

#[test]
fn disabling_or_removing_a_busy_input_causes_no_rollback() {
    let fixture = Fixture::start_with_meter("");
    fixture.assert_applied(&fixture.edit_config("\"modbus\"", "\"modbus\"\nenabled = false"));
    fixture.assert_applied(&fixture.config);
    fixture.assert_applied(STATE_OUTPUT);
}

fn format_webhook(server: &WebServer) -> String {
    format!(
        "[outputs.hook]\ntype = 'http'\nurl = 'http://127.0.0.1:{}'\n\
         [routes.all]\nfrom = ['local']\nto = ['hook']\n",
        server.port
    )
}

#[test]
fn an_output_that_already_rejected_everything_causes_no_rollback() {
    let is_rejecting = std::sync::Arc::new(AtomicBool::new(false));
    let server = WebServer::start({
        let is_rejecting = is_rejecting.clone();
        move |_| {
            format_response(
                if is_rejecting.load(SeqCst) {
                    "400 Bad Request"
                } else {
                    "200 OK"
                },
                "",
            )
        }
    });
    let (fixture, port) = Fixture::start_with_listener(&format_webhook(&server));
    publish_during(port, || {
        fixture.wait_for_count("/outputs/hook/delivered", 1);
        is_rejecting.store(true, SeqCst);
        fixture.gateway.wait_for_error("/outputs/hook", "400");
        fixture.wait_for_count("/inputs/local/received", 40);
        fixture.assert_applied(&(fixture.config.clone() + UNRELATED_OUTPUT));
    });
}

#[test]
fn an_output_that_rejects_everything_only_after_the_push_causes_a_rollback() {
    let server = WebServer::start(|request| {
        let is_wrong_path = request.topic.contains("/wrong");
        format_response(
            if is_wrong_path {
                "400 Bad Request"
            } else {
                "200 OK"
            },
            "",
        )
    });
    let (fixture, port) = Fixture::start_with_listener(&format_webhook(&server));
    publish_during(port, || {
        fixture.wait_for_count("/outputs/hook/delivered", 1);
        let address = format!(":{}", server.port);
        let config = fixture.edit_config(&address, &format!("{address}/wrong"));
        fixture.assert_rolled_back(&config, "outputs.hook");
    });
}

#[test]
fn a_route_that_already_failed_on_everything_causes_no_rollback() {
    let route = "[routes.old]\nfrom = ['local']\nwhen = 'msg.data.m > 0'\nto = ['latest']\n";
    let (fixture, port) = Fixture::start_with_listener(&format!("{STATE_OUTPUT}{route}"));
    MqttClient::connect(port).publish("data", r#"{"m":1}"#);
    publish_during(port, || {
        fixture.wait_for_count("/routes/old/failed", 45);
        fixture.assert_applied(&(fixture.config.clone() + UNRELATED_OUTPUT));
    });
}
