//! Queueing during an uplink outage, and draining after it.

use std::net::TcpStream;
use std::time::Instant;

use crate::edges::{
    format_mqtt_output, measure_disk_usage, read_peak_rss_mib, start_listener_gateway,
    start_mosquitto_bridge,
};
use crate::payloads::PayloadKind;
use crate::publisher::{DEFAULT_WINDOW, Publisher};
use crate::report::Report;
use crate::report::Target::{AtLeast, AtMost};
use crate::sink::Sink;
use crate::support::{reserve_port, wait_until};

const MILLION: u64 = 1_000_000;
const EVENT_BYTES: u64 = 170;
/// Shortens the wait for the reconnect, which is not part of any measurement.
const QUICK_RECONNECT: &str = "reconnect_delay = '200ms'\nmax_reconnect_delay = '200ms'";

fn publish_range(port: u16, seqs: std::ops::Range<u64>) {
    Publisher::connect(port, PayloadKind::Readings, seqs.start % MILLION)
        .publish(seqs, DEFAULT_WINDOW);
}

/// Starts the uplink and returns the drain rate in events/s, timed from when the edge connects.
fn measure_drain_rate(uplink_port: u16, event_count: u64) -> f64 {
    let sink = Sink::listen(uplink_port);
    sink.wait_for_all(event_count);
    event_count as f64 / sink.wait_for_connection().elapsed().as_secs_f64()
}

pub(crate) fn measure_replay(report: &mut Report) {
    let workload = "Replay of 1 million events";
    let uplink_port = reserve_port();
    let bridge = start_mosquitto_bridge(uplink_port);
    publish_range(bridge.port, 0..MILLION);
    let mosquitto_rate = measure_drain_rate(uplink_port, MILLION);
    report.record_metric(workload, "Mosquitto from RAM, events/s", mosquitto_rate);
    report.record_metric(
        workload,
        "Mosquitto's peak RSS, MiB",
        read_peak_rss_mib(bridge.process()),
    );
    drop(bridge);

    let uplink_port = reserve_port();
    let (_gateway, port) =
        start_listener_gateway(&format_mqtt_output(uplink_port, QUICK_RECONNECT, ""));
    publish_range(port, 0..MILLION);
    let gateway_rate = measure_drain_rate(uplink_port, MILLION);
    report.record_metric(workload, "from disk, events/s", gateway_rate);
    report.record_with_target(
        workload,
        "times Mosquitto's rate",
        gateway_rate / mosquitto_rate,
        AtLeast(1.0),
    );
}

pub(crate) fn measure_large_backlog(report: &mut Report) {
    let (workload, event_count, uplink_port) = ("Backlog", 10 * MILLION, reserve_port());
    let (mut gateway, port) =
        start_listener_gateway(&format_mqtt_output(uplink_port, QUICK_RECONNECT, ""));
    publish_range(port, 0..MILLION);
    let initial_peak_mib = read_peak_rss_mib(gateway.process());
    report.record_with_target(
        workload,
        "peak RSS with 1 million, MiB",
        initial_peak_mib,
        AtMost(32.0),
    );
    publish_range(port, MILLION..event_count);
    let rss_growth_ratio = read_peak_rss_mib(gateway.process()) / initial_peak_mib;
    report.record_with_target(
        workload,
        "with 10 million, times that",
        rss_growth_ratio,
        AtMost(1.1),
    );
    let disk_ratio =
        measure_disk_usage(&gateway.get_data_dir()) / (event_count * EVENT_BYTES) as f64;
    report.record_with_target(
        workload,
        "disk bytes per payload byte",
        disk_ratio,
        AtMost(0.2),
    );

    gateway.kill();
    let start = Instant::now();
    gateway.spawn();
    wait_until("the listener", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    publish_range(port, event_count..event_count + 1);
    let metric = "start after a kill to first acknowledgement, s";
    report.record_with_target(workload, metric, start.elapsed().as_secs_f64(), AtMost(1.0));
    measure_drain_rate(uplink_port, event_count + 1);
    report.record_with_target(
        workload,
        "peak RSS while it drains, MiB",
        read_peak_rss_mib(gateway.process()),
        AtMost(32.0),
    );
}

pub(crate) fn measure_single_event_commits(report: &mut Report) {
    const EVENT_COUNT: u64 = 50_000;
    let (gateway, port) = start_listener_gateway(&format_mqtt_output(reserve_port(), "", ""));
    let mut publisher = Publisher::connect(port, PayloadKind::Readings, 0);
    publisher.publish(0..EVENT_COUNT, 1);
    // Excludes the WAL file, whose size is fixed and does not grow with the backlog.
    let queue_bytes = gateway.get_counter("/outputs/cloud/queue_bytes") as f64;
    let metric = "disk bytes per payload byte";
    report.record_with_target(
        "Backlog, one event per commit",
        metric,
        queue_bytes / (EVENT_COUNT * EVENT_BYTES) as f64,
        AtMost(0.2),
    );
}

pub(crate) fn measure_live_first(report: &mut Report) {
    // Without a rate limit, the whole backlog would drain within the 1 s target.
    let settings = format!("{QUICK_RECONNECT}\nqueue.live_first = true\nrate_limit = '1MiB'");
    let uplink_port = reserve_port();
    let (_gateway, port) = start_listener_gateway(&format_mqtt_output(uplink_port, &settings, ""));
    publish_range(port, 0..MILLION);
    let sink = Sink::listen(uplink_port);
    sink.wait_for_arrival(0);
    let start = Instant::now();
    publish_range(port, MILLION..MILLION + 1);
    let latency_seconds = (sink.wait_for_arrival(MILLION) - start).as_secs_f64();
    report.record_with_target(
        "Live-first, 1 million queued, 1 MiB/s",
        "latency of a new event, s",
        latency_seconds,
        AtMost(1.0),
    );
}
