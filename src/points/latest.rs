//! The latest reading of each point of one device.

use super::decimal::Decimal;
use super::sample::{Sample, SampleBatch};
use super::value::{BadQuality, Reading, Value};
use crate::model::Timestamp;

/// A reading and its wall-clock time in milliseconds.
type Entry = Option<(i64, Reading)>;

/// Holds one entry per point, so its size does not depend on the traffic.
pub struct LatestValues {
    point_count: usize,
    storage: Storage,
}

enum Storage {
    /// Empty until the first update, because a config is often built only to be checked.
    General(Vec<Entry>),
    /// The common case, at a fifth of the size: one poll has read every point, and each reading
    /// is compact.
    Compact {
        wall_ms: i64,
        readings: Vec<CompactReading>,
    },
}

/// A reading that fits in six bytes. Numbers are byte arrays, which need no alignment padding.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CompactReading {
    Number { digits: [u8; 4], exponent: i8 },
    F32([u8; 4]),
    Bool(bool),
    Bad(BadQuality),
}

impl CompactReading {
    pub(super) fn from_reading(reading: &Reading) -> Option<Self> {
        Some(match reading {
            Ok(Value::Number(number)) => {
                let (digits, exponent) = number.to_small_parts()?;
                Self::Number {
                    digits: digits.to_ne_bytes(),
                    exponent,
                }
            }
            Ok(Value::F32(float)) => Self::F32(float.to_ne_bytes()),
            Ok(Value::Bool(flag)) => Self::Bool(*flag),
            Ok(Value::F64(_) | Value::Other(_)) => return None,
            Err(quality) => Self::Bad(*quality),
        })
    }

    fn to_reading(self) -> Reading {
        match self {
            Self::Number { digits, exponent } => Ok(Value::Number(Decimal::from_small_parts(
                i32::from_ne_bytes(digits),
                exponent,
            ))),
            Self::F32(bytes) => Ok(Value::F32(f32::from_ne_bytes(bytes))),
            Self::Bool(flag) => Ok(Value::Bool(flag)),
            Self::Bad(quality) => Err(quality),
        }
    }
}

impl LatestValues {
    /// The maximum.
    pub const BYTES_PER_POINT: usize = size_of::<Entry>();

    pub fn new(point_count: usize) -> Self {
        Self {
            point_count,
            storage: Storage::General(Vec::new()),
        }
    }

    /// Moves the samples out of `batch`, which keeps its capacity. A point has at most one sample.
    pub fn store_batch(&mut self, batch: &mut SampleBatch) {
        let wall_ms = batch.time.wall_ms;
        if let Some(readings) = self.compact_samples(&batch.samples) {
            self.storage = Storage::Compact { wall_ms, readings };
            batch.samples.clear();
        } else {
            self.store_samples(wall_ms, batch.samples.drain(..));
        }
    }

    /// Copies the bad readings among `samples`, which were read at `time`.
    pub(super) fn store_bad_samples(&mut self, samples: &[Sample], time: Timestamp) {
        let bad_samples = samples.iter().filter(|sample| sample.reading.is_err());
        self.store_samples(time.wall_ms, bad_samples.cloned());
    }

    /// Lowers each time that is later than `max_ms` to it.
    pub(super) fn limit_times(&mut self, max_ms: i64) {
        match &mut self.storage {
            Storage::General(entries) => (entries.iter_mut().flatten())
                .for_each(|(wall_ms, _)| *wall_ms = max_ms.min(*wall_ms)),
            Storage::Compact { wall_ms, .. } => *wall_ms = max_ms.min(*wall_ms),
        }
    }

    /// `None` until the point has been read. The timestamp has only the wall-clock time.
    pub fn get_reading(&self, point_index: usize) -> Option<(Timestamp, Reading)> {
        let (wall_ms, reading) = self.get_entry(point_index)?;
        let time = Timestamp {
            wall_ms,
            ..Timestamp::default()
        };
        Some((time, reading))
    }

    fn get_entry(&self, point_index: usize) -> Entry {
        match &self.storage {
            Storage::General(entries) => entries.get(point_index)?.clone(),
            Storage::Compact { wall_ms, readings } => {
                Some((*wall_ms, readings.get(point_index)?.to_reading()))
            }
        }
    }

    /// Returns the readings in point order, if `samples` has a compact one for every point.
    fn compact_samples(&self, samples: &[Sample]) -> Option<Vec<CompactReading>> {
        if samples.len() != self.point_count {
            return None;
        }
        let mut readings = vec![CompactReading::Bad(BadQuality::Invalid); self.point_count];
        for sample in samples {
            readings[sample.point_index] = CompactReading::from_reading(&sample.reading)?;
        }
        Some(readings)
    }

    fn store_samples(&mut self, wall_ms: i64, samples: impl Iterator<Item = Sample>) {
        let mut entries = match &mut self.storage {
            Storage::General(entries) if !entries.is_empty() => std::mem::take(entries),
            _ => (0..self.point_count)
                .map(|index| self.get_entry(index))
                .collect(),
        };
        for sample in samples {
            entries[sample.point_index] = Some((wall_ms, sample.reading));
        }
        self.storage = Storage::General(entries);
    }
}

const _: () = assert!(LatestValues::BYTES_PER_POINT <= 32 && size_of::<CompactReading>() <= 6);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_point_keeps_its_last_reading_and_time_across_both_representations() {
        let number = |digits, power| {
            Ok(Value::Number(
                Decimal::from_integer(digits).scale_by_power_of_ten(power),
            ))
        };
        let polls = [
            vec![(1, Ok(Value::F32(0.1)))],
            vec![
                (2, number(-2301, -1)),
                (0, Ok(Value::Bool(true))),
                (1, Ok(Value::F32(1.5))),
            ],
            vec![(0, Err(BadQuality::Exception(2)))],
            vec![
                (0, number(1 << 40, 0)),
                (1, Ok(Value::F64(0.1))),
                (2, Ok(Value::from_text("a"))),
            ],
            vec![(0, number(1, 200)), (1, number(2, 0)), (2, number(3, 0))],
            vec![
                (0, Err(BadQuality::Timeout)),
                (1, number(2, 0)),
                (2, number(3, 0)),
            ],
        ];
        let mut latest = LatestValues::new(3);
        let mut expected: [Entry; 3] = Default::default();
        let mut compact_polls = Vec::new();
        for (wall_ms, poll) in (0..).zip(polls) {
            let mut batch = SampleBatch::default();
            batch.time.wall_ms = wall_ms;
            for (point_index, reading) in poll {
                expected[point_index] = Some((wall_ms, reading.clone()));
                batch.samples.push(Sample {
                    point_index,
                    reading,
                });
            }
            latest.store_batch(&mut batch);
            assert!(batch.samples.is_empty());
            let actual = [0, 1, 2].map(|index| {
                latest
                    .get_reading(index)
                    .map(|(time, reading)| (time.wall_ms, reading))
            });
            assert_eq!(actual, expected);
            if matches!(latest.storage, Storage::Compact { .. }) {
                compact_polls.push(wall_ms);
            }
        }
        assert_eq!(compact_polls, [1, 5]);
    }
}
