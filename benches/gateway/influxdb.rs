//! Drains a backlog to a real InfluxDB, and to a server that discards it.

use std::time::Instant;

use crate::edges::{read_cpu_seconds, read_peak_rss_mib, start_listener_gateway};
use crate::report::Report;
use crate::report::Target::{AtLeast, AtMost};
use crate::support::web_server::{WebServer, format_response};
use crate::support::{Gateway, InfluxDb, MqttClient, Proxy, wait_until};

const EVENT_COUNT: u64 = 100_000;
const DEVICE_COUNT: u64 = 100;
const POINTS_PER_EVENT: u64 = 20;
const POINT_COUNT: u64 = EVENT_COUNT * POINTS_PER_EVENT;

pub(crate) fn measure_influxdb_output(report: &mut Report) {
    let workload = "Backlog to InfluxDB, 100 devices of 20 points";
    let sink = WebServer::start(|_| format_response("204 No Content", ""));
    let (gateway, link) = queue_backlog(sink.port);
    let sink_rate = measure_drain_rate(&gateway, &link);
    drop(gateway);

    let database = InfluxDb::start();
    let (gateway, link) = queue_backlog(database.port);
    let read_cpu_times = || [gateway.process(), database.process()].map(read_cpu_seconds);
    let cpu_before = read_cpu_times();
    let database_rate = measure_drain_rate(&gateway, &link);
    let cpu_after = read_cpu_times();
    let [gateway_cpu, database_cpu] = [0, 1].map(|index| cpu_after[index] - cpu_before[index]);
    let rows = database.query_rows("SELECT count(point_0) FROM /.*/");
    let row_count: u64 = rows.iter().filter_map(|row| row["count"].as_u64()).sum();
    assert_eq!(row_count, EVENT_COUNT);

    report.record_metric(workload, "points/s", database_rate);
    report.record_metric(workload, "points/s to a server that discards", sink_rate);
    let wire_bytes = link.count_bytes_to_server() as f64;
    report.record_metric(workload, "bytes per point", wire_bytes / POINT_COUNT as f64);
    let cpu_ratio = database_cpu / gateway_cpu;
    report.record_metric(workload, "InfluxDB's CPU time over ours", cpu_ratio);
    // The gateway's share of the time is the time that it takes without a database.
    let database_percent = 100.0 * (1.0 - database_rate / sink_rate);
    let metric = "% of the time spent waiting for InfluxDB";
    report.record_with_target(workload, metric, database_percent, AtLeast(50.0));
    let peak_mib = read_peak_rss_mib(gateway.process());
    report.record_with_target(workload, "peak RSS, MiB", peak_mib, AtMost(32.0));
}

/// Queues the events behind a link that refuses connections.
fn queue_backlog(server_port: u16) -> (Gateway, Proxy) {
    let link = Proxy::start(server_port);
    link.refuse_connections();
    let (gateway, port) = start_listener_gateway(&format!(
        "[outputs.db]\ntype = 'influxdb'\nurl = 'http://127.0.0.1:{}'\ndatabase = 'site'\n\
         batch.max_wait = '50ms'\nreconnect_delay = '200ms'\nmax_reconnect_delay = '200ms'\n\
         [routes.all]\nfrom = ['local']\nto = ['db']",
        link.port
    ));
    let (start_time, mut rng) = (chrono::Utc::now(), fastrand::Rng::with_seed(1));
    let events = (0..EVENT_COUNT).map(|index| {
        let time = start_time + chrono::TimeDelta::seconds((index / DEVICE_COUNT) as i64);
        let values = (0..POINTS_PER_EVENT).map(|point| {
            let value = f64::from(rng.u16(2200..2400)) / 10.0;
            format!(r#""point_{point}":{value:.1}"#)
        });
        let (device, values) = (index % DEVICE_COUNT, Vec::from_iter(values).join(","));
        let time = time.to_rfc3339();
        format!(r#"{{"device":"meter_{device}","time":"{time}","values":{{{values}}}}}"#).into()
    });
    MqttClient::connect(port).publish_all("bus", events);
    (gateway, link)
}

/// Returns points per second, from the first delivery to the last.
fn measure_drain_rate(gateway: &Gateway, link: &Proxy) -> f64 {
    let get_delivered_count = || gateway.get_counter("/outputs/db/delivered");
    link.restore();
    wait_until("the first delivery", || get_delivered_count() > 0);
    let (start, first_count) = (Instant::now(), get_delivered_count());
    while get_delivered_count() < EVENT_COUNT {
        let previous_count = get_delivered_count();
        wait_until("a delivery", || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            get_delivered_count() >= EVENT_COUNT.min(previous_count + 1)
        });
    }
    ((EVENT_COUNT - first_count) * POINTS_PER_EVENT) as f64 / start.elapsed().as_secs_f64()
}
