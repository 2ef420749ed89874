//! Test fixtures for the gateway and its peers. All calls block, and child processes are killed on
//! drop.

#![allow(
    dead_code,
    unused_imports,
    reason = "the tests and the benchmarks each use a subset"
)]

mod certificates;
mod clock;
mod destination;
mod disk;
pub(crate) mod frames;
mod gateway;
mod influxdb;
mod message_log;
mod meter;
mod modbus_client;
mod mosquitto;
mod mqtt_client;
mod nats_client;
mod nats_server;
mod ota_client;
pub(crate) mod packet_client;
mod process;
mod proxy;
mod rate_limiter;
mod register_server;
mod slow_link;
pub(crate) mod web_server;

use std::time::{Duration, Instant};

pub(crate) use certificates::issue_certificates;
pub(crate) use clock::find_faketime_library;
pub(crate) use destination::{Action, Destination, Protocol};
pub(crate) use disk::Disk;
pub(crate) use gateway::{Gateway, HttpResponse, build_tagferry_command};
pub(crate) use influxdb::InfluxDb;
pub(crate) use message_log::{MessageLog, ReceivedMessage};
pub(crate) use meter::start_meter;
pub(crate) use modbus_client::ModbusClient;
pub(crate) use mosquitto::Mosquitto;
pub(crate) use mqtt_client::MqttClient;
pub(crate) use nats_client::NatsClient;
pub(crate) use nats_server::NatsServer;
pub(crate) use ota_client::{OtaBroker, OtaClient};
pub(crate) use process::{Process, build_server_command, reserve_port};
pub(crate) use proxy::Proxy;
pub(crate) use rate_limiter::RateLimiter;
pub(crate) use register_server::start_register_server;
pub(crate) use slow_link::SlowLink;

/// Timeout for every wait. Only a failing test reaches it.
pub(crate) const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls `probe` until it returns `Some`. Panics with `description` after `TEST_TIMEOUT`.
#[track_caller]
pub(crate) fn wait_for<T>(description: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(
            start.elapsed() < TEST_TIMEOUT,
            "timed out waiting for {description}"
        );
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(200)),
        );
    }
}

#[track_caller]
pub(crate) fn wait_until(description: &str, mut predicate: impl FnMut() -> bool) {
    wait_for(description, || predicate().then_some(()));
}

/// Returns a payload `{"n":N}` for each N in `range`. `ReceivedMessage::parse_number` reads N back.
pub(crate) fn generate_payloads(range: std::ops::Range<u64>) -> impl Iterator<Item = Vec<u8>> {
    range.map(|n| format!(r#"{{"n":{n}}}"#).into_bytes())
}
