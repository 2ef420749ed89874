//! Modbus polling into a queue: throughput, CPU, write latency and flash wear.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Filter, Packet, Publish, Subscribe};
use serde_json::{Map, json};

use crate::edges::{
    format_mqtt_output, read_cpu_seconds, read_peak_rss_mib, start_listener_gateway,
};
use crate::report::Report;
use crate::report::Target::{AtLeast, AtMost};
use crate::sink::Sink;
use crate::slave::Slave;
use crate::support::{Disk, Gateway, MqttClient, Process, reserve_port, wait_until};

const POINT_COUNT: u32 = 1000;
const MEASUREMENT_DURATION: Duration = Duration::from_secs(10);
const WRITE_COUNT: u32 = 50;
const COMMAND_ROUTE: &str =
    "[routes.commands]\nfrom = ['local']\nto = ['bus']\nreply.topic = 'answers'\n";

/// Returns TOML that routes `bus` to an MQTT output.
pub(crate) fn format_poll_output(uplink_port: u16) -> String {
    format_mqtt_output(uplink_port, "", "").replace("'local'", "'bus'")
}

/// Returns the steady-state points per second and CPU usage as a fraction of one core.
pub(crate) fn measure_steady_state(slave: &Slave, poller: &Process) -> (f64, f64) {
    let initial_count = slave.floats_read();
    wait_until("polling to start", || slave.floats_read() > initial_count);
    sleep(Duration::from_secs(2));
    let (start, count_before, cpu_before) = (
        Instant::now(),
        slave.floats_read(),
        read_cpu_seconds(poller),
    );
    sleep(MEASUREMENT_DURATION);
    let seconds = start.elapsed().as_secs_f64();
    (
        (slave.floats_read() - count_before) as f64 / seconds,
        (read_cpu_seconds(poller) - cpu_before) / seconds,
    )
}

pub(crate) fn measure_polling(report: &mut Report) {
    for (device_count, max_rss_mib) in [(10, 20.0), (100, 32.0)] {
        let (slave, workload) = (
            Slave::start(),
            format!("Modbus, {device_count} devices of 1,000 floats"),
        );
        let config = slave.format_input(device_count, POINT_COUNT)
            + &format_poll_output(reserve_port())
            + COMMAND_ROUTE;
        let (gateway, port) = start_listener_gateway(&config);
        let (rate, cpu_fraction) = measure_steady_state(&slave, gateway.process());
        assert!(
            gateway.get_counter("/outputs/cloud/queued")
                >= u64::from(device_count) * MEASUREMENT_DURATION.as_secs()
        );
        assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
        report.record_with_target(
            &workload,
            "points/s",
            rate,
            AtLeast(f64::from(device_count * POINT_COUNT) * 0.99),
        );
        report.record_with_target(&workload, "% of a core", cpu_fraction * 100.0, AtMost(7.0));
        report.record_with_target(
            &workload,
            "a 100-point write, mean ms",
            measure_mean_write_millis(port),
            AtMost(35.0),
        );
        report.record_with_target(
            &workload,
            "peak RSS, MiB",
            read_peak_rss_mib(gateway.process()),
            AtMost(max_rss_mib),
        );
    }
}

/// Returns the mean time from a write command to its reply, sampled across the poll cycle.
fn measure_mean_write_millis(port: u16) -> f64 {
    let mut client = MqttClient::connect(port);
    let mut subscribe = Subscribe::new(Filter::new("answers", QoS::AtMostOnce), None);
    subscribe.pkid = 1;
    client.send(Packet::Subscribe(subscribe));
    client.receive().unwrap();
    let time_write = |id: u32| {
        sleep(Duration::from_millis(73));
        let set: Map<_, _> = (0..100)
            .map(|n| (format!("p{n}"), json!(f64::from(id + n) / 4.0)))
            .collect();
        let command = json!({ "id": id.to_string(), "device": "d1", "set": set }).to_string();
        let start = Instant::now();
        client.send(Packet::Publish(Publish::new(
            "commands",
            QoS::AtMostOnce,
            command,
            None,
        )));
        let Packet::Publish(reply) = client.receive().unwrap() else {
            panic!("expected a PUBLISH with the command's reply");
        };
        assert!(
            String::from_utf8_lossy(&reply.payload).contains(r#""ok""#),
            "{reply:?}"
        );
        start.elapsed()
    };
    (0..WRITE_COUNT)
        .map(time_write)
        .sum::<Duration>()
        .as_secs_f64()
        * 1e3
        / f64::from(WRITE_COUNT)
}

/// Each case has its own ext4 image, so the count includes the journal and no unrelated writes.
pub(crate) fn measure_flash_wear(report: &mut Report) {
    let cases = [
        ("100 points/s", "1s", true, 2.0),
        ("100 points/s, commits every 10 s", "10s", true, 0.2),
        ("idle", "1s", false, 0.0),
    ];
    let threads = cases.map(|(_, delay, is_polling, _)| {
        thread::spawn(move || measure_gigabytes_per_day(delay, is_polling))
    });
    for ((metric, .., max_gigabytes), handle) in cases.into_iter().zip(threads) {
        if let Some(written) = handle.join().unwrap() {
            report.record_with_target(
                "GB written to the block device a day",
                metric,
                written,
                AtMost(max_gigabytes),
            );
        }
    }
}

fn measure_gigabytes_per_day(commit_delay: &str, is_polling: bool) -> Option<f64> {
    // Only a one-hour run covers the full lifetime of a WAL generation.
    let seconds = std::env::var("TAGFERRY_WEAR_SECONDS").map_or(180, |text| text.parse().unwrap());
    let duration = Duration::from_secs(seconds);
    let (disk, slave, uplink_port) = (Disk::new(256)?, Slave::start(), reserve_port());
    let _sink = Sink::listen(uplink_port);
    let _gateway = Gateway::start_connected(&format!(
        "[gateway]\ndata_dir = '{}/data'\npoll_commit_delay = '{commit_delay}'\n{}enabled = {is_polling}\n{}",
        disk.path().display(),
        slave.format_input(1, 100),
        format_poll_output(uplink_port),
    ));
    let device = fs::metadata(disk.path()).unwrap().dev();
    let stat_path = format!(
        "/sys/dev/block/{}:{}/stat",
        rustix::fs::major(device),
        rustix::fs::minor(device)
    );
    let written = || {
        rustix::fs::syncfs(fs::File::open(disk.path()).unwrap()).unwrap();
        let sectors = fs::read_to_string(&stat_path)
            .unwrap()
            .split_whitespace()
            .nth(6)
            .unwrap()
            .parse::<f64>();
        sectors.unwrap() * 512.0
    };
    sleep(Duration::from_secs(15));
    let before = written();
    sleep(duration);
    Some((written() - before) / duration.as_secs_f64() * 86_400.0 / 1e9)
}
