//! Generates payloads with sequence numbers, fast enough that generation is never the bottleneck.

use fastrand::Rng;

/// Added to every sequence number, so that all have `SEQ_DIGITS` digits.
const SEQ_BASE: u64 = 1_000_000_000;
const SEQ_PREFIX: &[u8] = br#"{"seq":"#;
const SEQ_DIGITS: usize = 10;
/// `#` is a placeholder for a random digit, and `%` for a digit of the timestamp.
const READING_TEMPLATE: &[u8; 170] = br#"{"seq":1000000000,"device":"pump-0#","time":"2027-01-02T12:%%:%%.%%%Z","status":"running","severity":#,"voltage":23#.#,"current":1#.##,"temp":4#.#,"site":"north-field-7"}"#;

#[derive(Clone, Copy)]
pub(crate) enum PayloadKind {
    /// 170 bytes of JSON with a time and noisy readings.
    Readings,
    /// A payload of this size in bytes, random after the sequence number.
    Random(usize),
}

pub(crate) struct PayloadGenerator {
    payload_kind: PayloadKind,
    rng: Rng,
    random_digit_offsets: Vec<usize>,
    time_digit_offsets: Vec<usize>,
}

impl PayloadGenerator {
    pub(crate) fn new(payload_kind: PayloadKind, seed: u64) -> Self {
        let offsets = |placeholder| {
            (0..READING_TEMPLATE.len())
                .filter(|offset| READING_TEMPLATE[*offset] == placeholder)
                .collect()
        };
        Self {
            payload_kind,
            rng: Rng::with_seed(seed),
            random_digit_offsets: offsets(b'#'),
            time_digit_offsets: offsets(b'%'),
        }
    }

    pub(crate) fn payload_bytes(&self) -> usize {
        match self.payload_kind {
            PayloadKind::Readings => READING_TEMPLATE.len(),
            PayloadKind::Random(size) => size,
        }
    }

    pub(crate) fn append_payload(&mut self, seq: u64, buffer: &mut Vec<u8>) {
        let start = buffer.len();
        buffer.resize(start + self.payload_bytes(), 0);
        let payload = &mut buffer[start..];
        if let PayloadKind::Readings = self.payload_kind {
            payload.copy_from_slice(READING_TEMPLATE);
            write_digits(
                payload,
                self.random_digit_offsets.iter().copied(),
                self.rng.u64(..),
            );
            let elapsed_ms = seq * 37;
            let time_digits = elapsed_ms / 60_000 % 60 * 100_000 + elapsed_ms % 60_000;
            write_digits(
                payload,
                self.time_digit_offsets.iter().copied(),
                time_digits,
            );
        } else {
            self.rng.fill(payload);
            payload[..SEQ_PREFIX.len()].copy_from_slice(SEQ_PREFIX);
        }
        write_digits(
            payload,
            SEQ_PREFIX.len()..SEQ_PREFIX.len() + SEQ_DIGITS,
            SEQ_BASE + seq,
        );
    }
}

fn write_digits(
    payload: &mut [u8],
    offsets: impl DoubleEndedIterator<Item = usize>,
    mut number: u64,
) {
    for offset in offsets.rev() {
        payload[offset] = b'0' + (number % 10) as u8;
        number /= 10;
    }
}

/// Returns the sequence number at the start of `payload`, or `None` if it has no `SEQ_PREFIX`.
pub(crate) fn parse_seq(payload: &[u8]) -> Option<u64> {
    let digits = payload.strip_prefix(SEQ_PREFIX)?.get(..SEQ_DIGITS)?;
    Some(
        digits
            .iter()
            .fold(0, |number, digit| number * 10 + u64::from(digit - b'0'))
            - SEQ_BASE,
    )
}
