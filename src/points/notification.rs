//! What a driver receives from the subscriptions of a device that sends its changes.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::source_clock::SourceClock;
use super::value::Reading;

/// The longest interval at which a driver asks its source for notifications.
pub const MAX_PUBLISH_INTERVAL: Duration = Duration::from_secs(1);

/// The content of one message of a subscription, or of a part of it. It is committed as a whole.
#[derive(Default)]
pub struct NotificationBatch {
    /// Possible losses, which are reported ahead of the samples: a device index and the cause.
    pub gaps: Vec<(usize, String)>,
    /// The samples of each point are in the order of their occurrence.
    pub samples: Vec<SourceSample>,
    /// `Some` if the source has no further changes to send for the subscription.
    pub cycle_end: Option<CycleEnd>,
    /// Corrects every time in the batch. The default keeps them.
    pub source_clock: SourceClock,
}

/// A reading with the time that its source gave it.
#[derive(Debug, Clone, PartialEq)]
pub struct SourceSample {
    pub device_index: usize,
    pub point_index: usize,
    /// Milliseconds since the Unix epoch.
    pub time_ms: i64,
    pub reading: Reading,
}

/// Confirms that the points of a subscription still have their last notified readings.
pub struct CycleEnd {
    pub point_ranges: Rc<[SubscribedRange]>,
    /// The source's time, in milliseconds since the Unix epoch.
    pub time_ms: i64,
    /// Whether the subscription predates this connection and has lost nothing, so that the
    /// readings from before the connection failure are still valid.
    pub is_resumed: bool,
}

/// Consecutive points of one poll group that are in one subscription.
pub struct SubscribedRange {
    pub device_index: usize,
    pub group_index: usize,
    /// Indexes into the group's `point_indexes`.
    pub range: Range<usize>,
    next_repeat_at: Cell<Option<Instant>>,
    /// The `time_ms` of its last [`CycleEnd`]. Before the first, a backward step is assumed.
    pub(super) last_cycle_ms: Cell<i64>,
}

impl SubscribedRange {
    pub fn new(device_index: usize, group_index: usize, range: Range<usize>) -> Self {
        Self {
            device_index,
            group_index,
            range,
            next_repeat_at: Cell::new(None),
            last_cycle_ms: Cell::new(i64::MAX),
        }
    }

    /// Returns whether the cycle that ends at `now` is the nearest to the end of an `interval`, and
    /// if so starts the next interval.
    pub(super) fn take_due_repeat(&self, interval: Duration, now: Instant) -> bool {
        let due_at = self.next_repeat_at.get().unwrap_or(now);
        let tolerance = interval.min(MAX_PUBLISH_INTERVAL) / 2;
        let is_due = now + tolerance >= due_at;
        if is_due {
            let next_at = (due_at + interval).max(now + tolerance);
            self.next_repeat_at.set(Some(next_at));
        }
        is_due
    }
}

impl NotificationBatch {
    pub(crate) fn correct_times(&mut self) {
        let sample_times = self.samples.iter_mut().map(|sample| &mut sample.time_ms);
        for time_ms in sample_times.chain(self.cycle_end.as_mut().map(|end| &mut end.time_ms)) {
            *time_ms = self.source_clock.correct_time(*time_ms);
        }
    }

    /// Removes the samples and calls `handle_group` with each set that forms one event: it has one
    /// device, one time, and no point twice. The sets of a device are in time order, except that
    /// the samples of a point keep their order if the source's clock was stepped back.
    pub(crate) fn drain_groups(&mut self, mut handle_group: impl FnMut(&mut [SourceSample])) {
        let samples = &mut self.samples;
        samples.sort_by_key(|sample| (sample.device_index, sample.point_index));
        let mut previous = None;
        let mut keyed_samples: Vec<_> = samples
            .drain(..)
            .map(|sample| {
                let point = (sample.device_index, sample.point_index);
                let order = match previous {
                    Some((last_point, (time_ms, rank)))
                        if last_point == point && sample.time_ms <= time_ms =>
                    {
                        (time_ms, rank + 1)
                    }
                    _ => (sample.time_ms, 0_u32),
                };
                previous = Some((point, order));
                ((sample.device_index, order, sample.time_ms), sample)
            })
            .collect();
        keyed_samples.sort_by_key(|(key, _)| *key);
        let mut keyed_samples = keyed_samples.into_iter().peekable();
        while let Some((key, sample)) = keyed_samples.next() {
            samples.push(sample);
            if keyed_samples.peek().is_none_or(|next| next.0 != key) {
                handle_group(samples);
                samples.clear();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::points::Value;

    #[test]
    fn samples_are_grouped_by_device_and_time_and_each_point_keeps_its_order() {
        let mut batch = NotificationBatch::default();
        // The device, the point and the time. The value is the index in this list.
        let samples = [
            (0, 1, 20),
            (0, 1, 20),
            (0, 1, 5),
            (1, 0, 10),
            (0, 0, 10),
            (0, 0, 20),
        ];
        for (index, (device_index, point_index, time_ms)) in (0_u8..).zip(samples) {
            batch.samples.push(SourceSample {
                device_index,
                point_index,
                time_ms,
                reading: Ok(Value::F32(index.into())),
            });
        }
        let mut groups = Vec::new();
        batch.drain_groups(|group| {
            let values = group.iter().map(|it| it.reading.clone().unwrap());
            groups.push(
                values
                    .map(|it| it.to_string())
                    .collect::<Vec<_>>()
                    .join(" "),
            );
        });
        assert_eq!(groups, ["4.0", "5.0 0.0", "1.0", "2.0", "3.0"]);
    }
}
