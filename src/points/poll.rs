//! One poll of one device: what is due, and what the driver has read so far.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::catalog::PointSet;
use super::sample::{Sample, SampleBatch};
use super::value::{BadQuality, Reading};
use crate::util::clock;

/// One instance serves all polls of a connection, so that a poll allocates no buffers.
#[derive(Default)]
pub struct Poll {
    pub(super) group_indexes: Vec<usize>,
    pub(super) is_probe: bool,
    pub(super) due_at: Option<Instant>,
    pub(super) follow_up_delay: Option<Duration>,
    /// The intervals that elapsed without a poll before this one.
    pub(super) skipped_count: u64,
    pub(super) batch: SampleBatch,
    /// Whether a request has completed, with a response or an error. That sets the batch's time.
    pub(super) has_result: bool,
    /// `Some` if the device responded at all.
    pub(super) round_trip: Option<Duration>,
    pub(super) error: Option<PollError>,
    /// The index in `batch` of the first bad sample that is not yet in the latest values.
    pub(super) first_unstored_bad_index: Option<usize>,
}

/// The last failed request of a poll.
#[derive(Debug, Clone)]
pub struct PollError {
    pub message: String,
    /// The quality of the due points that the poll has no sample for.
    pub quality: BadQuality,
}

impl Poll {
    /// The indexes of the device's poll groups that are due.
    pub fn group_indexes(&self) -> &[usize] {
        &self.group_indexes
    }

    /// The indexes of the points that are due, given the device's `point_set`.
    pub fn list_due_points(&self, point_set: &PointSet) -> Vec<usize> {
        let groups = self
            .group_indexes
            .iter()
            .map(|index| &point_set.groups[*index]);
        groups
            .flat_map(|group| &group.point_indexes)
            .copied()
            .collect()
    }

    /// Whether the device is offline. A probe covers all of its groups.
    pub fn is_probe(&self) -> bool {
        self.is_probe
    }

    /// When the last of its groups, or the follow-up, became due. `None` if nothing was due.
    pub fn due_at(&self) -> Option<Instant> {
        self.due_at
    }

    /// Requests a poll of this device within `delay`, even if no group is due by then. The driver
    /// may add the samples to it that it omits from this one.
    pub fn request_follow_up(&mut self, delay: Duration) {
        self.follow_up_delay = Some(delay);
    }

    /// Adds the reading of a due point. Call it at most once per point.
    pub fn add_sample(&mut self, point_index: usize, reading: Reading) {
        if reading.is_err() {
            self.first_unstored_bad_index
                .get_or_insert(self.batch.samples.len());
        }
        self.batch.samples.push(Sample {
            point_index,
            reading,
        });
    }

    /// Records that the device responded, even if with an error code. It then counts as online.
    pub fn record_response(&mut self, round_trip: Duration) {
        self.set_time_once();
        self.round_trip = Some(round_trip);
    }

    /// Records a failed request. Due points without a sample are reported with `quality`.
    pub fn record_error(&mut self, quality: BadQuality, message: impl Display) {
        self.set_time_once();
        let message = message.to_string();
        self.error = Some(PollError { message, quality });
    }

    pub fn has_response(&self) -> bool {
        self.round_trip.is_some()
    }

    /// The error, if the device responded to no request of this poll.
    pub fn get_no_response_error(&self) -> Option<&PollError> {
        self.error.as_ref().filter(|_| self.round_trip.is_none())
    }

    pub(super) fn reset(&mut self, is_probe: bool) {
        self.group_indexes.clear();
        self.batch.samples.clear();
        self.is_probe = is_probe;
        self.due_at = None;
        self.follow_up_delay = None;
        self.skipped_count = 0;
        self.has_result = false;
        self.round_trip = None;
        self.error = None;
        self.first_unstored_bad_index = None;
    }

    /// Sets the batch's time if no request did, and marks the due points without a sample as bad.
    /// If `is_offline`, that applies to all polled points, however long their interval.
    pub(super) fn complete_batch(&mut self, point_set: &PointSet, is_offline: bool) {
        if !self.has_result {
            self.batch.time = clock::now();
        }
        let Some(quality) = self.error.as_ref().map(|error| error.quality) else {
            return;
        };
        if is_offline {
            self.batch.samples.clear();
            self.group_indexes = (0..point_set.groups.len()).collect();
        }
        let mut has_sample = vec![false; point_set.points.len()];
        for sample in &self.batch.samples {
            has_sample[sample.point_index] = true;
        }
        for point_index in self.list_due_points(point_set) {
            if !has_sample[point_index] {
                self.add_sample(point_index, Err(quality));
            }
        }
    }

    fn set_time_once(&mut self) {
        if !std::mem::replace(&mut self.has_result, true) {
            self.batch.time = clock::now();
        }
    }
}
