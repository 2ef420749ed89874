//! The cost of windows and point alarms, beside polling alone.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::edges::{read_cpu_seconds, read_peak_rss_mib};
use crate::polling::format_poll_output;
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::slave::Slave;
use crate::support::{Gateway, reserve_port, wait_until};

const POINT_COUNT: u32 = 1000;
/// The measurement lasts for one window, so that it includes one closing.
const WINDOW: Duration = Duration::from_secs(60);
const AGGREGATE: &str = "aggregate = { window = '1m', functions = ['min', 'max', 'avg'] }\n";
const SECOND_ROUTE: &str = "[routes.summary]\nfrom = ['bus']\nto = ['cloud']\n";
/// Every reading differs from the last, so each is evaluated.
const ALARM: &str = "[alarms.high]\npoint = 'bus/+/+'\nraise = 'value > 1e6'\n";

struct Cost {
    cpu_percent: f64,
    peak_rss_mib: f64,
}

/// `extra_config` continues the route from the input to the output.
fn measure_cost(device_count: u32, extra_config: &str) -> Cost {
    let slave = Slave::start();
    let input = slave.format_input(device_count, POINT_COUNT);
    let gateway = Gateway::start(&(input + &format_poll_output(reserve_port()) + extra_config));
    let point_count = u64::from(device_count * POINT_COUNT);
    wait_until("three polls", || slave.floats_read() > 3 * point_count);
    let (start, count_before) = (Instant::now(), slave.floats_read());
    let cpu_before = read_cpu_seconds(gateway.process());
    sleep(WINDOW);
    let seconds = start.elapsed().as_secs_f64();
    let cost = Cost {
        cpu_percent: (read_cpu_seconds(gateway.process()) - cpu_before) / seconds * 100.0,
        peak_rss_mib: read_peak_rss_mib(gateway.process()),
    };
    assert!((slave.floats_read() - count_before) as f64 / seconds > 0.98 * point_count as f64);
    assert!(gateway.get_counter("/outputs/cloud/queued") >= u64::from(device_count));
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
    for route in gateway.get_status()["routes"].as_object().unwrap().values() {
        assert!(route["series"].as_u64().is_none_or(|it| it == point_count));
    }
    cost
}

/// The cases run at the same time, so that a change in the machine's speed affects all alike.
fn measure_costs<const N: usize>(cases: [(u32, &str); N]) -> [Cost; N] {
    thread::scope(|scope| {
        cases
            .map(|(device_count, config)| scope.spawn(move || measure_cost(device_count, config)))
            .map(|handle| handle.join().unwrap())
    })
}

pub(crate) fn measure_aggregation(report: &mut Report) {
    let both_routes = format!("{SECOND_ROUTE}{AGGREGATE}");
    let [polling, instead, beside] =
        measure_costs([(100, ""), (100, AGGREGATE), (100, &both_routes)]);
    let workload = "100,000 points/s";
    report.record_metric(
        workload,
        "polled and queued, % of a core",
        polling.cpu_percent,
    );
    for (metric, cost) in [
        ("aggregated instead, CPU added in %", instead),
        ("aggregated as well, CPU added in %", beside),
    ] {
        let added_percent = (cost.cpu_percent / polling.cpu_percent - 1.0) * 100.0;
        report.record_with_target(workload, metric, added_percent, AtMost(50.0));
    }
}

pub(crate) fn measure_series_and_alarms(report: &mut Report) {
    let config = format!("{AGGREGATE}{ALARM}");
    let limited_config = format!("{config}[gateway]\nmemory = '32MiB'\n");
    let [small, large] = measure_costs([(10, &limited_config), (100, &config)]);
    let workload = "10,000 series and alarm instances";
    report.record_metric(workload, "% of a core", small.cpu_percent);
    report.record_with_target(workload, "peak RSS, MiB", small.peak_rss_mib, AtMost(32.0));
    let workload = "100,000 series and alarm instances";
    let (cpu_limit, rss_limit) = (
        (small.cpu_percent * 100.0).round() / 10.0,
        (small.peak_rss_mib * 10.0).round(),
    );
    report.record_with_target(
        workload,
        "% of a core",
        large.cpu_percent,
        AtMost(cpu_limit),
    );
    report.record_with_target(
        workload,
        "peak RSS, MiB",
        large.peak_rss_mib,
        AtMost(rss_limit),
    );
}
