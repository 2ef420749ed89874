//! The measured throughput of the link, and the window, batch size and timeout that follow from it.

use std::time::Duration;

/// Applies until the first response. An overestimate costs one timeout.
const INITIAL_BYTES_PER_SECOND: f64 = 8192.0;
const INITIAL_BATCH_BYTES: usize = 32 << 10;
/// Bounds the timeout of a large record after repeated timeouts.
const MIN_BYTES_PER_SECOND: f64 = 250.0;
/// The latency of this many bytes in flight is taken for the round trip and the server's own time.
const SMALL_BYTES: usize = 2 << 10;
/// A pipelined connection keeps this much transfer time in flight, as two batches.
const PIPELINED_TARGET: Duration = Duration::from_secs(3);
/// A connection with one request at a time idles for a round trip after each, so it sends more.
const SEQUENTIAL_TARGET: Duration = Duration::from_secs(8);
/// The share of the time before an expected reset that a batch may take.
const RESET_MARGIN: f64 = 0.7;

#[derive(Debug, Clone)]
pub(crate) struct Bandwidth {
    is_pipelined: bool,
    bytes_per_second: f64,
    is_measured: bool,
    base_latency: Duration,
    last_latency: Duration,
    /// In seconds; cached because every record needs it.
    target_latency: f64,
}

impl Default for Bandwidth {
    fn default() -> Self {
        Self {
            is_pipelined: true,
            bytes_per_second: INITIAL_BYTES_PER_SECOND,
            is_measured: false,
            base_latency: Duration::ZERO,
            last_latency: Duration::ZERO,
            target_latency: PIPELINED_TARGET.as_secs_f64(),
        }
    }
}

impl Bandwidth {
    pub(crate) fn set_pipelined(&mut self, is_pipelined: bool) {
        self.is_pipelined = is_pipelined;
        self.update_target();
    }

    /// `bytes` were in flight, this record included, when it was sent `latency` ago.
    ///
    /// Their quotient is a lower bound of the throughput. It lowers the estimate only if the
    /// latency shows that the link was the limit, rather than a lack of records.
    pub(crate) fn record_response(&mut self, bytes: usize, latency: Duration) {
        if bytes <= SMALL_BYTES {
            self.base_latency = (self.base_latency * 3 + latency) / 4;
            self.update_target();
        }
        let seconds = latency.as_secs_f64().max(1e-6);
        let sample = bytes as f64 / seconds;
        if sample > self.bytes_per_second || seconds > self.target_latency {
            self.bytes_per_second = sample.max(MIN_BYTES_PER_SECOND);
        }
        self.last_latency = latency;
        self.is_measured = true;
    }

    /// `bytes` got no response within `elapsed`.
    pub(crate) fn record_stall(&mut self, bytes: usize, elapsed: Duration) {
        let upper_bound = bytes as f64 / elapsed.as_secs_f64().max(1e-6);
        self.bytes_per_second = self
            .bytes_per_second
            .min(upper_bound / 2.0)
            .max(MIN_BYTES_PER_SECOND);
        self.is_measured = true;
    }

    fn update_target(&mut self) {
        let transfer = match self.is_pipelined {
            true => PIPELINED_TARGET,
            false => SEQUENTIAL_TARGET,
        };
        self.target_latency = (transfer + self.base_latency * 2).as_secs_f64();
    }

    /// A record may be sent while fewer bytes than this are in flight.
    pub(crate) fn get_window_bytes(&self) -> usize {
        ((self.bytes_per_second * self.target_latency) as usize).max(2 * SMALL_BYTES)
    }

    /// The size of a batch after compression. `time_to_reset` is when the link is expected to reset.
    pub(crate) fn get_batch_bytes(&self, time_to_reset: Option<Duration>) -> usize {
        if !self.is_measured {
            return INITIAL_BATCH_BYTES;
        }
        let seconds = match time_to_reset {
            _ if self.is_pipelined => self.target_latency / 2.0,
            // A reset wastes the whole request, and some links reset at a fixed connection age.
            Some(time) => self.target_latency.min(time.as_secs_f64() * RESET_MARGIN),
            None => self.target_latency,
        };
        ((self.bytes_per_second * seconds) as usize).max(SMALL_BYTES)
    }

    /// Twice the time that `bytes` take at the measured throughput.
    pub(crate) fn get_upload_allowance(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64(2.0 * bytes as f64 / self.bytes_per_second)
    }

    pub(crate) fn get_last_latency(&self) -> Duration {
        self.last_latency
    }
}
