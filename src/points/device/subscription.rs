//! Applies the notifications of a subscribed device, as its parent module applies polls.

use std::time::Instant;

use super::{Device, DeviceState};
use crate::model::{Event, Timestamp};
use crate::points::notification::{CycleEnd, MAX_PUBLISH_INTERVAL, SourceSample, SubscribedRange};
use crate::points::{BadQuality, DriverPoint, Reading, Sample, SampleBatch};
use crate::util::clock;

/// A confirmed write replaces a reading until a notification has had this many intervals to arrive.
const WRITE_NOTIFICATION_INTERVALS: u32 = 2;

impl<P: DriverPoint> Device<P> {
    /// Whether its source sends changes, so that it is not polled.
    pub fn is_subscribed(&self) -> bool {
        self.map.points.first().is_some_and(P::is_subscribed)
    }

    /// Keeps the latest readings across a connection failure, because a subscription that is
    /// resumed does not send unchanged values again.
    pub(crate) fn retain_readings(&self) {
        let state = &mut *self.state.lock();
        state.retained_readings.resize(self.map.points.len(), None);
        for (index, retained) in state.retained_readings.iter_mut().enumerate() {
            if let Some((_, reading)) = state.latest.get_reading(index)
                && reading != Err(BadQuality::Unreachable)
            {
                *retained = Some(reading);
            }
        }
    }
}

impl<P> Device<P> {
    /// Adds the status event for a possible loss of samples to `events`.
    pub(crate) fn publish_gap(&self, reason: &str, events: &mut Vec<Event>) {
        let mut state = self.state.lock();
        self.set_online(&mut state, events);
        let payload = state.encoder.encode_gap(clock::now(), reason);
        events.push(Event::new(format!("{}/status", self.topic), payload));
    }

    /// Takes the readings of `samples`, which have one time and no point twice.
    pub(crate) fn publish_samples(&self, samples: &mut [SourceSample], events: &mut Vec<Event>) {
        let Some(time_ms) = samples.first().map(|sample| sample.time_ms) else {
            return;
        };
        let samples = samples.iter_mut().map(|sample| Sample {
            point_index: sample.point_index,
            reading: std::mem::replace(&mut sample.reading, Err(BadQuality::Invalid)),
        });
        let mut batch = create_batch(time_ms, samples.collect());
        let state = &mut *self.state.lock();
        self.set_online(state, events);
        self.report_batch(state, &batch, events);
        if !state.written_values.is_empty() {
            for sample in &batch.samples {
                state.written_values.remove(&sample.point_index);
            }
        }
        state.latest.store_batch(&mut batch);
    }

    /// Once per interval, reports the points in `points` that had no notification during it, as a
    /// poll would. Deadbands and heartbeats apply.
    pub(crate) fn finish_cycle(
        &self,
        points: &SubscribedRange,
        cycle_end: &CycleEnd,
        events: &mut Vec<Event>,
    ) {
        let (point_set, now) = (self.point_set(), Instant::now());
        let group = &point_set.groups[points.group_index];
        let point_indexes = &group.point_indexes[points.range.clone()];
        let interval = group.interval.unwrap_or(self.descriptor.interval);
        let state = &mut *self.state.lock();
        self.set_online(state, events);
        state.polled_at[points.group_index] = Some(now);
        // After a backward step of the source's clock or of its correction, an unchanged point
        // would not be repeated until the time had caught up.
        if points.last_cycle_ms.replace(cycle_end.time_ms) > cycle_end.time_ms {
            state.latest.limit_times(cycle_end.time_ms);
        }
        if !points.take_due_repeat(interval, now) {
            return;
        }
        state.written_values.retain(|index, (written_at, _)| {
            now - *written_at < interval * WRITE_NOTIFICATION_INTERVALS
                || point_indexes.binary_search(index).is_err()
        });
        // A change within the last interval may not have been sampled yet, so only the start of
        // the interval is certain to precede it.
        let mut repeat_time_ms = cycle_end.time_ms - interval.as_millis() as i64;
        let (mut repeats, mut restored) = (Vec::new(), Vec::new());
        let mut is_recovering = false;
        for &point_index in point_indexes {
            let retained = state.retained_readings.get_mut(point_index);
            let retained: Option<Reading> = retained.and_then(Option::take);
            is_recovering |= retained.is_some();
            let create_sample = |reading| Sample {
                point_index,
                reading,
            };
            match state.latest.get_reading(point_index) {
                Some((_, Err(BadQuality::Unreachable))) => {
                    let reading = retained.filter(|_| cycle_end.is_resumed);
                    restored.extend(reading.map(create_sample));
                }
                Some((time, reading)) if time.wall_ms < repeat_time_ms => {
                    if retained.is_some() {
                        // Its last event in time order is the report of the failure.
                        state.filter.clear_point(point_index);
                    }
                    repeats.push(create_sample(reading));
                }
                _ => {}
            }
        }
        if is_recovering {
            let lag = interval.min(MAX_PUBLISH_INTERVAL);
            repeat_time_ms = cycle_end.time_ms - lag.as_millis() as i64;
        }
        repeats.extend(restored.iter().cloned());
        self.report_batch(state, &create_batch(repeat_time_ms, repeats), events);
        if !restored.is_empty() {
            let mut restored = create_batch(repeat_time_ms, restored);
            state.latest.store_batch(&mut restored);
        }
        if points.range.start == 0 {
            state.health.status.polls += 1;
            state.filter.begin_batch(point_set, &[points.group_index]);
        }
    }

    /// The event is timestamped on arrival: the source's clock must not make it expire early.
    fn report_batch(&self, state: &mut DeviceState, batch: &SampleBatch, events: &mut Vec<Event>) {
        if batch.samples.is_empty() {
            return;
        }
        let point_set = self.point_set();
        let filter = |sample: &_| state.filter.accept_sample(point_set, sample);
        let payload = state.encoder.encode_batch(batch, point_set, filter);
        events.extend(payload.map(|payload| Event::new(self.topic.clone(), payload)));
        if let Some(observer) = &state.observer {
            observer.observe_batch(&self.descriptor, batch);
        }
    }

    fn set_online(&self, state: &mut DeviceState, events: &mut Vec<Event>) {
        if state.health.status.online == Some(true) {
            return;
        }
        state.health.status.online = Some(true);
        state.health.status.error = None;
        state.filter.restart_heartbeats(self.point_set());
        let time = clock::now();
        events.extend(self.take_status_event(state, time).map(|event| Event {
            timestamp: Some(time),
            ..event
        }));
    }
}

fn create_batch(wall_ms: i64, samples: Vec<Sample>) -> SampleBatch {
    let time = Timestamp {
        wall_ms,
        unsynchronized: None,
    };
    SampleBatch { time, samples }
}
