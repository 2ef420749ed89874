//! Periodic writes, for a device whose watchdog trips when writes stop.
//!
//! A commanded value lasts only for one run of the input and while the device stays online, so
//! that an old command cannot start a drive that returns an hour later.

use std::time::Instant;

use serde_json::Value as Json;

use crate::points::catalog::{PointSet, RepeatPolicy};

/// The repeat state of one point.
pub struct RepeatedWrite<'a> {
    pub point_index: usize,
    pub due_at: Instant,
    policy: &'a RepeatPolicy,
    /// The last commanded value and the time of its write.
    commanded: Option<(Json, Instant)>,
}

impl<'a> RepeatedWrite<'a> {
    /// One for each point that has `write.repeat`, due at once.
    pub fn create_all(point_set: &'a PointSet) -> impl Iterator<Item = Self> {
        point_set
            .points
            .iter()
            .enumerate()
            .filter_map(|(point_index, point)| {
                Some(Self {
                    point_index,
                    due_at: Instant::now(),
                    policy: point.write.as_ref()?.repeat.as_ref()?,
                    commanded: None,
                })
            })
    }

    /// Records that a command has just written `value`.
    pub fn set_commanded_value(&mut self, value: Json) {
        let now = Instant::now();
        self.commanded = Some((value, now));
        self.schedule_from(now);
    }

    pub fn clear_commanded_value(&mut self) {
        self.commanded = None;
    }

    /// The commanded value until `repeat_for` has elapsed, and otherwise the fallback. The flag is
    /// set for the fallback.
    pub fn get_value(&self) -> Option<(&Json, bool)> {
        match &self.commanded {
            Some((value, written_at)) if written_at.elapsed() < self.policy.max_duration => {
                Some((value, false))
            }
            _ => self.policy.fallback.as_ref().map(|value| (value, true)),
        }
    }

    /// Makes the next write due one interval after `start`.
    pub fn schedule_from(&mut self, start: Instant) {
        self.due_at = start + self.policy.interval;
    }
}
