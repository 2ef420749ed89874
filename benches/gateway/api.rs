//! Latency of the HTTP API and the CLI, under load or with a large config.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tagferry::web::PAGE_FILES;

use crate::edges::{Measurement, format_mqtt_output, read_peak_rss_mib, start_listener_gateway};
use crate::payloads::PayloadKind;
use crate::polling::format_poll_output;
use crate::publisher::{DEFAULT_WINDOW, Publisher};
use crate::report::Target::AtMost;
use crate::report::{Report, percentile};
use crate::sink::Sink;
use crate::slave::Slave;
use crate::support::{Gateway, reserve_port};

fn measure_millis(workload: impl FnOnce()) -> f64 {
    let start = Instant::now();
    workload();
    start.elapsed().as_secs_f64() * 1e3
}

fn time_request(gateway: &Gateway, method: &str, path: &str, body: &str) -> f64 {
    measure_millis(|| assert_eq!(gateway.call_api(method, path, body).status, 200, "{path}"))
}

fn time_command(gateway: &Gateway, arguments: &[&str]) -> f64 {
    measure_millis(|| {
        assert!(
            gateway
                .build_command(arguments)
                .output()
                .unwrap()
                .status
                .success()
        )
    })
}

pub(crate) fn measure_status_latency(report: &mut Report) {
    let uplink_port = reserve_port();
    let _sink = Sink::listen(uplink_port);
    let (gateway, port) = start_listener_gateway(&format_mqtt_output(uplink_port, "", ""));
    let is_done = AtomicBool::new(false);
    let latencies_ms: Vec<_> = thread::scope(|scope| {
        scope.spawn(|| {
            let mut publisher = Publisher::connect(port, PayloadKind::Readings, 0);
            for start in (0..)
                .step_by(100_000)
                .take_while(|_| !is_done.load(Relaxed))
            {
                publisher.publish(start..start + 100_000, DEFAULT_WINDOW);
            }
        });
        let time_status_request = |_| {
            thread::sleep(Duration::from_millis(10));
            time_request(&gateway, "GET", "/api/v1/status", "")
        };
        let latencies_ms = (0..300).map(time_status_request).collect();
        is_done.store(true, Relaxed);
        latencies_ms
    });
    report.record_metric(
        "Status at full load",
        "p50, ms",
        percentile(&latencies_ms, 0.5),
    );
    report.record_with_target(
        "Status at full load",
        "p99, ms",
        percentile(&latencies_ms, 0.99),
        AtMost(20.0),
    );
}

pub(crate) fn measure_large_config(report: &mut Report) {
    let (workload, slave) = ("10,000 points in one config", Slave::start());
    let gateway =
        Gateway::start(&(slave.format_input(1, 10_000) + &format_poll_output(reserve_port())));
    gateway.wait_for_status("/outputs/cloud/queued", |queued| queued.as_u64() > Some(1));
    report.record_metric(workload, "check, ms", time_command(&gateway, &["check"]));
    for path in [
        "config",
        "modbus/bus/values?search=p99",
        "modbus/bus/points.csv?device=d1",
    ] {
        report.record_metric(
            workload,
            &format!("GET {path}, ms"),
            time_request(&gateway, "GET", &format!("/api/v1/{path}"), ""),
        );
    }
    let edited_config = gateway
        .call_api("GET", "/api/v1/config", "")
        .body
        .replace("'p77'", "'renamed'");
    report.record_metric(
        workload,
        "PUT config, ms",
        time_request(&gateway, "PUT", "/api/v1/config", &edited_config),
    );
    report.record_with_target(
        workload,
        "peak RSS, MiB",
        read_peak_rss_mib(gateway.process()),
        AtMost(32.0),
    );
}

/// Replays the requests of a page that loads and then refreshes the overview and points screens.
pub(crate) fn measure_page_load(report: &mut Report) {
    let (workload, slave) = ("An open page, 10,000 points", Slave::start());
    let gateway =
        Gateway::start(&(slave.format_input(1, 10_000) + &format_poll_output(reserve_port())));
    gateway.wait_for_status("/outputs/cloud/queued", |queued| queued.as_u64() > Some(5));
    let read_rss_mib = || gateway.process().read_status_field("VmRSS") as f64 / 1024.0;
    let time_get = |path: &str| time_request(&gateway, "GET", path, "");
    let baseline_rss_mib = read_rss_mib();

    let files_ms: f64 = PAGE_FILES.iter().map(|(path, _)| time_get(path)).sum();
    let load_ms =
        files_ms + time_get("/api/v1/schema") + time_get("/api/v1/config.json?points=false");
    report.record_metric(
        workload,
        "its files, the schema and the config, ms",
        load_ms,
    );
    let refresh_page = |_| {
        thread::sleep(Duration::from_millis(100));
        let paths = [
            "status",
            "status/history",
            "recent",
            "ota",
            "modbus/bus/values?offset=5000",
        ];
        let elapsed_ms: f64 = paths
            .iter()
            .map(|path| time_get(&format!("/api/v1/{path}")))
            .sum();
        (elapsed_ms, read_rss_mib())
    };
    let (refresh_times_ms, rss_samples_mib): (Vec<_>, Vec<_>) = (0..30).map(refresh_page).unzip();
    report.record_metric(
        workload,
        "a refresh, ms",
        percentile(&refresh_times_ms, 0.5),
    );
    report.record_with_target(
        workload,
        "adds to RSS, MiB",
        percentile(&rss_samples_mib, 1.0) - baseline_rss_mib,
        AtMost(4.0),
    );
}

pub(crate) fn measure_state_output(report: &mut Report) {
    const PATH_COUNT: u64 = 100_000;
    let (gateway, port) = start_listener_gateway(
        "[outputs.latest]\ntype = 'state'\n\
         [routes.all]\nfrom = ['local']\npath = '.pumps[id=\"{{ .msg.data.seq }}\"]'\nto = ['latest']",
    );
    let workload = "100,000 state paths";
    let measurement = Measurement::measure(gateway.process(), PATH_COUNT, || {
        Publisher::connect(port, PayloadKind::Readings, 0).publish(0..PATH_COUNT, DEFAULT_WINDOW);
        gateway.wait_for_value("/outputs/latest/delivered", PATH_COUNT);
    });
    report.record_metric(workload, "events/s", measurement.events_per_second);
    let page_path = "/api/v1/state?prefix=.pumps%5Bid%3D%2210000500";
    report.record_metric(
        workload,
        "a page by prefix, ms",
        time_request(&gateway, "GET", page_path, ""),
    );
    report.record_with_target(
        workload,
        "peak RSS, MiB",
        read_peak_rss_mib(gateway.process()),
        AtMost(32.0),
    );
}

pub(crate) fn measure_queue_export(report: &mut Report) {
    const EVENT_COUNT: u64 = 300_000;
    let (gateway, port) = start_listener_gateway(&format_mqtt_output(reserve_port(), "", ""));
    Publisher::connect(port, PayloadKind::Readings, 0).publish(0..EVENT_COUNT, DEFAULT_WINDOW);
    let rate = EVENT_COUNT as f64 / time_command(&gateway, &["queue", "export", "cloud"]) * 1e3;
    report.record_metric("Queue export", "events/s", rate);
    report.record_with_target(
        "Queue export",
        "peak RSS, MiB",
        read_peak_rss_mib(gateway.process()),
        AtMost(32.0),
    );
}
