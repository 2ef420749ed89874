//! Faults that every output type must tolerate, with and without batches: no event is lost, no
//! valid event becomes a dead letter, and the queue drains.
//!
//! A new output type needs a `Protocol` and a line at the end of this file.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use super::{assert_drained, create_events};
use crate::support::{
    Action, Destination, Gateway, MqttClient, Protocol, Proxy, RateLimiter, SlowLink,
};
use crate::uplink::{launch_gateway, prepare_gateway};

const BATCH_EVENTS: u64 = 10;
const POISON: &[u8] = br#"{"poison":"poison"}"#;

#[derive(Clone, Copy)]
struct Case {
    protocol: Protocol,
    is_batched: bool,
}

impl Case {
    fn start_gateway(self, port: u16, settings: &str) -> (Gateway, MqttClient) {
        // InfluxDB always has batches, and the rules read their bodies as text.
        let batch = match (self.is_batched, self.protocol) {
            (true, _) => format!(
                "batch = {{ max_events = {BATCH_EVENTS}, max_wait = '50ms', compression = 'none' }}"
            ),
            (false, Protocol::InfluxDb) => {
                "batch = { max_events = 1, compression = 'none' }".into()
            }
            (false, _) => String::new(),
        };
        let output = self.protocol.format_output(port);
        launch_gateway(prepare_gateway(&format!("{output}\n{batch}\n{settings}")))
    }
}

fn rejects_everything_and_recovers(case: Case) {
    let is_rejecting = Arc::new(AtomicBool::new(true));
    let flag = is_rejecting.clone();
    let destination = Destination::start(case.protocol, move |_| match flag.load(SeqCst) {
        true => Action::Reject,
        false => Action::Accept,
    });
    let (gateway, mut device) = case.start_gateway(destination.port, "");
    device.publish_all("events/good", create_events(0..300, 10));
    gateway.wait_for_alarm("outputs.cloud", "refused", true);
    assert_eq!(gateway.get_counter("/outputs/cloud/queued"), 300);
    is_rejecting.store(false, SeqCst);
    assert_drained(&gateway, &destination, 300, 0);
    gateway.wait_for_alarm("outputs.cloud", "refused", false);
}

fn reject_poison(case: Case, poison_count: usize) {
    // Core NATS rejects by subject, and all batches have the same subject.
    if case.protocol == Protocol::CoreNats && case.is_batched {
        return;
    }
    let destination = Destination::start(case.protocol, |text| match text.contains("poison") {
        true => Action::Reject,
        false => Action::Accept,
    });
    let (gateway, mut device) = case.start_gateway(destination.port, "");
    device.publish_all("events/good", create_events(0..25, 10));
    device.publish_all("events/bad", vec![POISON.to_vec(); poison_count]);
    device.publish_all("events/good", create_events(25..50, 10));
    // The search for an accepted probe, and the pause after it, grow with the machine's latency.
    gateway.wait_for_status("/outputs/cloud/delivered", |delivered_count| {
        delivered_count.as_u64() > Some(25)
    });
    // Where a rejection is a disconnect, each dead letter takes two connections.
    for count in (1..poison_count as u64).step_by(100) {
        gateway.wait_for_status("/outputs/cloud/dropped", |dropped_count| {
            dropped_count.as_u64() >= Some(count)
        });
    }
    assert_drained(&gateway, &destination, 50, poison_count as u64);
    gateway.wait_for_alarm("outputs.cloud", "refused", false);
}

fn rejects_one_record(case: Case) {
    reject_poison(case, 1);
}

fn rejects_1000_in_a_row(case: Case) {
    reject_poison(case, 1000);
}

/// Drains a backlog to a destination that accepts 40 messages per second and applies `action` to
/// the rest. Returns the destination.
fn drain_throttled(case: Case, action: Action) -> Destination {
    const MESSAGE_COUNT: u64 = 200;
    let mut limiter = RateLimiter::with_token_bucket(40.0, 20.0);
    let rejection_count = Arc::new(AtomicU64::new(0));
    let counter = rejection_count.clone();
    let destination = Destination::start(case.protocol, move |_| {
        let is_allowed = limiter.try_acquire();
        counter.fetch_add(u64::from(!is_allowed), SeqCst);
        if is_allowed { Action::Accept } else { action }
    });
    // A webhook has no ping, so each discarded request takes a timeout.
    let settings = if case.protocol.is_http() {
        "timeout = '2s'"
    } else {
        ""
    };
    let (gateway, mut device) = case.start_gateway(destination.port, settings);
    let count = MESSAGE_COUNT * if case.is_batched { BATCH_EVENTS } else { 1 };
    device.publish_all("events/good", create_events(0..count, 10));
    assert_drained(&gateway, &destination, count, 0);
    assert!((1..3 * MESSAGE_COUNT).contains(&rejection_count.load(SeqCst)));
    destination
}

fn throttles_by_response(case: Case) {
    assert_eq!(
        drain_throttled(case, Action::Throttle).get_connection_count(),
        1
    );
}

fn throttles_by_disconnect(case: Case) {
    let connection_count = drain_throttled(case, Action::Disconnect).get_connection_count();
    assert!(connection_count < 60, "{connection_count}");
}

fn throttles_by_discarding(case: Case) {
    let connection_count = drain_throttled(case, Action::Discard).get_connection_count();
    assert!(case.protocol.is_http() || connection_count == 1);
}

fn drain_in_order(case: Case, link: SlowLink, count: u64, pad_bytes: usize) -> u64 {
    let destination = Destination::start(case.protocol, |_| Action::Accept);
    let (gateway, mut device) = case.start_gateway(link.start(destination.port), "timeout = '2s'");
    device.publish_all("events/good", create_events(0..count, pad_bytes));
    assert!(assert_drained(&gateway, &destination, count, 0).is_sorted());
    destination.get_connection_count()
}

/// Draining the backlog takes several times `timeout`.
fn is_behind_a_slow_link(case: Case) {
    let link = SlowLink {
        bytes_per_second: 6500.0,
        round_trip: Duration::from_millis(100),
        reset_interval: None,
    };
    drain_in_order(case, link, 30, 1500);
}

fn resets_periodically(case: Case) {
    let link = SlowLink {
        bytes_per_second: 100_000.0,
        round_trip: Duration::from_millis(10),
        reset_interval: Some(Duration::from_millis(700)),
    };
    // A replay sends each event several times.
    let count = match case.protocol {
        Protocol::SparkplugWithReplay => 40,
        _ => 150,
    };
    assert!(drain_in_order(case, link, count, 2000) > 3);
}

fn leaves_the_link_half_open(case: Case) {
    let destination = Destination::start(case.protocol, |_| Action::Accept);
    let link = Proxy::start(destination.port);
    let (gateway, mut device) = case.start_gateway(link.port, "timeout = '1s'");
    device.publish_all("events/good", create_events(0..20, 10));
    gateway.wait_for_value("/outputs/cloud/delivered", 20);
    link.discard_traffic();
    device.publish_all("events/good", create_events(20..100, 10));
    gateway.wait_for_status("/outputs/cloud/restarts", |count| count.as_u64() > Some(0));
    link.restore();
    assert!(assert_drained(&gateway, &destination, 100, 0).is_sorted());
}

fn run_with_and_without_batches(protocol: Protocol, test: fn(Case)) {
    std::thread::scope(|scope| {
        for is_batched in [false, true] {
            if is_batched && protocol.is_sparkplug() {
                continue;
            }
            let name = format!("{protocol:?}, batched: {is_batched}");
            let builder = std::thread::Builder::new().name(name);
            let case = Case {
                protocol,
                is_batched,
            };
            builder.spawn_scoped(scope, move || test(case)).unwrap();
        }
    });
}

/// Defines the tests of one output type. The list adds the faults that apply only to protocols with
/// acknowledgements.
macro_rules! define_suite {
    ($module:ident, $protocol:ident, [$($fault:ident),*]) => {
        define_suite!(@tests $module, $protocol,
            rejects_everything_and_recovers, rejects_one_record, rejects_1000_in_a_row,
            throttles_by_disconnect, is_behind_a_slow_link, resets_periodically,
            leaves_the_link_half_open $(, $fault)*);
    };
    (@tests $module:ident, $protocol:ident, $($fault:ident),*) => {
        mod $module {$(
            #[test]
            fn $fault() {
                super::run_with_and_without_batches(super::Protocol::$protocol, super::$fault);
            }
        )*}
    };
}

define_suite!(
    mqtt_5,
    Mqtt5,
    [throttles_by_response, throttles_by_discarding]
);
define_suite!(mqtt_3_1_1, Mqtt3, [throttles_by_discarding]);
define_suite!(mqtt_qos_0, MqttQos0, []);
define_suite!(sparkplug, Sparkplug, []);
define_suite!(sparkplug_with_replay, SparkplugWithReplay, []);
define_suite!(
    jetstream,
    JetStream,
    [throttles_by_response, throttles_by_discarding]
);
define_suite!(core_nats, CoreNats, []);
define_suite!(
    webhook,
    Http,
    [throttles_by_response, throttles_by_discarding]
);
define_suite!(
    influxdb,
    InfluxDb,
    [throttles_by_response, throttles_by_discarding]
);

/// The state output has no connection, and validates each record locally.
#[test]
fn the_state_output_rejects_1000_in_a_row() {
    let (gateway, mut device) = launch_gateway(prepare_gateway("type = 'state'"));
    device.publish_all("events/good", create_events(0..25, 10));
    device.publish_all("events/bad", vec![vec![0xff]; 1000]);
    device.publish_all("events/good", create_events(25..50, 10));
    gateway.wait_for_value("/outputs/cloud/delivered", 50);
    gateway.wait_for_value("/dead_letters", 1000);
    assert_eq!(gateway.get_counter("/outputs/cloud/queued"), 0);
}
