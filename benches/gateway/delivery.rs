//! Delivery to a destination that throttles, and over slow links.
//!
//! The cases of a scenario run at the same time, since each is limited by its destination or link.

use std::thread;
use std::time::{Duration, Instant};

use crate::edges::start_listener_gateway;
use crate::report::Report;
use crate::report::Target::AtLeast;
use crate::support::{Action, Destination, Gateway, MqttClient, Protocol, RateLimiter, SlowLink};

const ROUND_TRIP: Duration = Duration::from_millis(600);
const THROTTLING_DURATION: Duration = Duration::from_secs(60);
const SLOW_LINK_DURATION: Duration = Duration::from_secs(150);
/// Exceeds the number of events that any case delivers.
const BACKLOG_EVENT_COUNT: u64 = 15_000;

/// Starts a gateway with default settings, and returns the events delivered within `duration` of
/// the first publish of its backlog.
fn run_backlog(
    destination: &Destination,
    output: &str,
    duration: Duration,
) -> (Gateway, Vec<(u64, usize)>) {
    let (gateway, port) = start_listener_gateway(&format!(
        "[outputs.cloud]\n{output}\n[routes.all]\nfrom = ['local']\nto = ['cloud']"
    ));
    gateway.wait_until_connected();
    let (started_at, pad) = (Instant::now(), "x".repeat(150));
    let events =
        (0..BACKLOG_EVENT_COUNT).map(|n| format!(r#"{{"n":{n},"pad":"{pad}"}}"#).into_bytes());
    MqttClient::connect(port).publish_all("events/meter", events);
    thread::sleep(duration.saturating_sub(started_at.elapsed()));
    let events = destination.list_events();
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
    (gateway, events)
}

fn run_in_parallel<C: Copy + Send>(cases: &[C], measure: fn(C) -> f64) -> Vec<f64> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(cases.iter().map(|&case| scope.spawn(move || measure(case))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    })
}

pub(crate) fn measure_throttled_rate(report: &mut Report) {
    let mut cases = Vec::new();
    for action in [Action::Throttle, Action::Discard] {
        for round_trip in [Duration::ZERO, ROUND_TRIP] {
            cases.extend([(action, round_trip, false), (action, round_trip, true)]);
        }
    }
    let rates = run_in_parallel(&cases, |(action, round_trip, has_bucket)| {
        let mut limiter = match has_bucket {
            true => RateLimiter::with_token_bucket(100.0, 100.0),
            false => RateLimiter::with_fixed_window(100.0),
        };
        let destination = Destination::start(Protocol::Mqtt5, move |_| {
            if limiter.try_acquire() {
                Action::Accept
            } else {
                action
            }
        });
        let link = SlowLink {
            bytes_per_second: 1e9,
            round_trip,
            reset_interval: None,
        };
        let output = Protocol::Mqtt5.format_output(link.start(destination.port));
        let (_gateway, events) = run_backlog(&destination, &output, THROTTLING_DURATION);
        events.len() as f64 / THROTTLING_DURATION.as_secs_f64()
    });
    for ((action, round_trip, has_bucket), rate) in cases.into_iter().zip(rates) {
        let limiter = if has_bucket {
            "token bucket"
        } else {
            "fixed window"
        };
        let metric = format!("events/s: {action:?}, {limiter}, round trip {round_trip:?}");
        report.record_with_target(
            "A broker limited to 100 messages/s",
            &metric,
            rate,
            AtLeast(85.0),
        );
    }
}

pub(crate) fn measure_link_utilization(report: &mut Report) {
    use Protocol::{CoreNats, Http, JetStream, Mqtt3, Mqtt5, MqttQos0};
    let reset = Some(Duration::from_secs(30));
    let mut cases = Vec::new();
    for protocol in [Mqtt5, Mqtt3, MqttQos0, JetStream, CoreNats, Http] {
        for (bytes_per_second, reset_interval) in [
            (2500.0, None),
            (6500.0, None),
            (20_000.0, None),
            (20_000.0, reset),
        ] {
            let link = SlowLink {
                bytes_per_second,
                round_trip: ROUND_TRIP,
                reset_interval,
            };
            cases.push((protocol, link));
        }
    }
    let percentages = run_in_parallel(&cases, |(protocol, link)| {
        let destination = Destination::start(protocol, |_| Action::Accept);
        let output = protocol.format_output(link.start(destination.port)) + "\nbatch = {}";
        let (_gateway, events) = run_backlog(&destination, &output, SLOW_LINK_DURATION);
        let goodput_bytes: usize = events.iter().map(|(_, line_bytes)| line_bytes).sum();
        100.0 * goodput_bytes as f64 / (link.bytes_per_second * SLOW_LINK_DURATION.as_secs_f64())
    });
    for ((protocol, link), percentage) in cases.into_iter().zip(percentages) {
        let reset_label = link.reset_interval.map_or("", |_| ", reset every 30 s");
        let metric = format!(
            "% of the link at {} B/s{reset_label}",
            link.bytes_per_second
        );
        report.record_with_target(
            &format!("Batches to {protocol:?}"),
            &metric,
            percentage,
            AtLeast(80.0),
        );
    }
}
