//! A simulated energy meter behind a real Modbus TCP server, for the demo and the tests.

use std::future::{Ready, ready};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio_modbus::server::{Service, tcp::Server};
use tokio_modbus::{ExceptionCode, Request, Response};

use crate::model::ConfigDuration;

const COUNTER_ADDRESS: u16 = 10;
const LIMIT_ADDRESS: u16 = 12;

/// Serves the meter, under any unit id, until it is dropped.
pub async fn serve_meter(listener: TcpListener) -> io::Result<()> {
    let meter = Arc::new(Meter {
        started_at: Instant::now(),
        poll_count: AtomicU32::new(0),
        limit: AtomicU16::new(100),
    });
    let accept = |socket, _| ready(Ok(Some((meter.clone(), socket))));
    Server::new(listener).serve(&accept, drop).await
}

/// The config of an input that polls the meter at `address`, as the device `meter`. Its `counter`
/// starts at 1 and increments at each poll, and its `limit` can be written.
pub fn format_input_config(input: &str, address: SocketAddr, interval: Duration) -> String {
    let interval = ConfigDuration(interval);
    format!(
        r#"[inputs.{input}]
type = "modbus"
url = "tcp://{address}"

[inputs.{input}.devices.meter]
unit = 1
interval = "{interval}"
points = [
  {{ name = "voltage", address = 0, type = "f32", units = "V" }},
  {{ name = "current", address = 2, type = "f32", units = "A" }},
  {{ name = "power", address = 4, type = "i32", units = "W" }},
  {{ name = "frequency", address = 6, type = "u16", scale = 0.01, units = "Hz" }},
  {{ name = "temperature", address = 7, type = "i16", scale = 0.1, units = "°C" }},
  {{ name = "running", address = 8, type = "bool", bit = 0 }},
  {{ name = "counter", address = {COUNTER_ADDRESS}, type = "u32" }},
  {{ name = "limit", address = {LIMIT_ADDRESS}, type = "u16", units = "%", write = {{ min = 0, max = 100 }} }},
]
"#
    )
}

struct Meter {
    started_at: Instant,
    poll_count: AtomicU32,
    /// The load limit of the simulated machine, in percent of its full load.
    limit: AtomicU16,
}

impl Meter {
    fn compute_registers(&self) -> Vec<u16> {
        let seconds = self.started_at.elapsed().as_secs_f64();
        let compute_sine = |period: f64| (seconds / period * std::f64::consts::TAU).sin();
        let limit = self.limit.load(Relaxed);
        let volts = (2300.0 + 25.0 * compute_sine(23.0)).round() / 10.0;
        let amps = ((12.0 + 4.0 * compute_sine(41.0)) * f64::from(limit)).round() / 100.0;
        let split_words = |bits: u32| [(bits >> 16) as u16, bits as u16];
        let hertz = (5000.0 + 4.0 * compute_sine(7.0)) as u16;
        let celsius = (350.0 + 30.0 * compute_sine(300.0)) as u16;
        [
            &split_words((volts as f32).to_bits())[..],
            &split_words((amps as f32).to_bits()),
            &split_words((volts * amps) as u32),
            &[hertz, celsius, u16::from(limit > 0), 0],
            &split_words(self.poll_count.load(Relaxed)),
            &[limit],
        ]
        .concat()
    }

    fn read_registers(&self, address: u16, count: u16) -> Result<Vec<u16>, ExceptionCode> {
        let (start, end) = (
            usize::from(address),
            usize::from(address) + usize::from(count),
        );
        // Only polls increment the counter, so that other reads leave no gap in the demo's sequence.
        if (address, count) == (0, LIMIT_ADDRESS + 1) {
            self.poll_count.fetch_add(1, Relaxed);
        }
        self.compute_registers()
            .get(start..end)
            .map(<[u16]>::to_vec)
            .ok_or(ExceptionCode::IllegalDataAddress)
    }
}

impl Service for Meter {
    type Request = Request<'static>;
    type Response = Response;
    type Exception = ExceptionCode;
    type Future = Ready<Result<Response, ExceptionCode>>;

    fn call(&self, request: Request<'static>) -> Self::Future {
        ready(match request {
            Request::ReadHoldingRegisters(address, count) => self
                .read_registers(address, count)
                .map(Response::ReadHoldingRegisters),
            Request::WriteSingleRegister(LIMIT_ADDRESS, percent @ 0..=100) => {
                self.limit.store(percent, Relaxed);
                Ok(Response::WriteSingleRegister(LIMIT_ADDRESS, percent))
            }
            Request::WriteSingleRegister(..) => Err(ExceptionCode::IllegalDataValue),
            _ => Err(ExceptionCode::IllegalFunction),
        })
    }
}
