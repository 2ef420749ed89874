//! The Modbus server's latency while its sources are polled.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::edges::read_peak_rss_mib;
use crate::polling::{format_poll_output, measure_steady_state};
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Report, percentile};
use crate::slave::Slave;
use crate::support::{Gateway, ModbusClient, reserve_port, wait_until};

const DEVICE_COUNT: u16 = 100;
const POINTS_PER_DEVICE: u16 = 1000;
const SERVED_POINTS_PER_DEVICE: u16 = 20;
/// 60 floats, from three devices.
const BLOCK_REGISTERS: u16 = 120;
const BLOCK_COUNT: u16 = 2 * DEVICE_COUNT * SERVED_POINTS_PER_DEVICE / BLOCK_REGISTERS;
const CLIENT_COUNT: usize = 8;
const REQUEST_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) fn measure_modbus_server(report: &mut Report) {
    let (slave, port) = (Slave::start(), reserve_port());
    let points = (0..DEVICE_COUNT * SERVED_POINTS_PER_DEVICE).map(|index| {
        let (device, point) = (
            1 + index / SERVED_POINTS_PER_DEVICE,
            index % SERVED_POINTS_PER_DEVICE,
        );
        format!(
            "{{ source = 'bus/d{device}/p{point}', address = {}, type = 'f32' }},\n",
            2 * index
        )
    });
    let gateway = Gateway::start(&format!(
        "{}{}\n[servers.hmi]\ntype = 'modbus'\nlisten = '127.0.0.1:{port}'\npoints = [\n{}]\n",
        slave.format_input(DEVICE_COUNT.into(), POINTS_PER_DEVICE.into()),
        format_poll_output(reserve_port()),
        points.collect::<String>(),
    ));
    gateway.wait_for_value("/servers/hmi/connected", true);
    let mut client = ModbusClient::connect(port);
    wait_until("the first poll of every device", || {
        (0..BLOCK_COUNT).all(|block| read_block(&mut client, block).is_ok())
    });

    let is_finished = AtomicBool::new(false);
    let (rate, cpu_fraction, latencies) = thread::scope(|scope| {
        let clients =
            [(); CLIENT_COUNT].map(|()| scope.spawn(|| measure_read_millis(port, &is_finished)));
        let (rate, cpu_fraction) = measure_steady_state(&slave, gateway.process());
        is_finished.store(true, Relaxed);
        (
            rate,
            cpu_fraction,
            clients.map(|client| client.join().unwrap()).concat(),
        )
    });
    let workload =
        "Modbus server, 8 clients reading 60 of 2,000 floats every 10 ms, 100,000 points/s polled";
    let expected_rate = f64::from(DEVICE_COUNT) * f64::from(POINTS_PER_DEVICE);
    report.record_with_target(workload, "points/s", rate, AtLeast(expected_rate * 0.99));
    report.record_metric(workload, "p50, ms", percentile(&latencies, 0.5));
    report.record_with_target(
        workload,
        "p99, ms",
        percentile(&latencies, 0.99),
        AtMost(5.0),
    );
    report.record_metric(workload, "% of a core", cpu_fraction * 100.0);
    report.record_with_target(
        workload,
        "peak RSS, MiB",
        read_peak_rss_mib(gateway.process()),
        AtMost(32.0),
    );
}

fn read_block(client: &mut ModbusClient, block: u16) -> Result<Vec<u16>, u8> {
    client.read_registers(3, block * BLOCK_REGISTERS, BLOCK_REGISTERS)
}

/// Reads the blocks in turn, and returns the round-trip time of each request.
fn measure_read_millis(port: u16, is_finished: &AtomicBool) -> Vec<f64> {
    let mut client = ModbusClient::connect(port);
    let blocks = (0..BLOCK_COUNT)
        .cycle()
        .take_while(|_| !is_finished.load(Relaxed));
    let time_read = |block| {
        sleep(REQUEST_INTERVAL);
        let start = Instant::now();
        let words = read_block(&mut client, block).unwrap();
        assert_eq!(words.len(), usize::from(BLOCK_REGISTERS));
        start.elapsed().as_secs_f64() * 1e3
    };
    blocks.map(time_read).collect()
}
