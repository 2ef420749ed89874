//! The bounds of a window, and when it closes.

use serde::{Deserialize, Serialize};

use crate::model::{Timestamp, Uptime};

/// A window stays open for this long after its end, or a quarter of its length if that is less,
/// because a poll has the time of its first request.
const MAX_GRACE_MS: i64 = 2000;
/// A clock reading that precedes the open window by more than this is a backward step.
pub(super) const MAX_CLOCK_JITTER_MS: i64 = 2000;

/// The store writes this to disk.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Window {
    start_ms: i64,
    /// Exclusive.
    pub end: Timestamp,
    pub length_ms: i64,
    pub has_samples: bool,
    pub has_acknowledged_samples: bool,
}

/// Why a window closes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum CloseReason {
    Ended,
    /// The clock has been stepped to before its start, or has lost the time.
    Interrupted,
}

pub(super) fn compute_grace_ms(length_ms: i64) -> i64 {
    (length_ms / 4).min(MAX_GRACE_MS)
}

impl Window {
    /// The window that contains `time`.
    pub(super) fn new(time: Timestamp, length_ms: i64) -> Self {
        let start_ms = time.wall_ms - time.wall_ms.rem_euclid(length_ms);
        Self {
            start_ms,
            end: shift_timestamp(time, start_ms + length_ms - time.wall_ms),
            length_ms,
            has_samples: false,
            has_acknowledged_samples: false,
        }
    }

    pub(super) fn get_grace_ms(&self) -> i64 {
        compute_grace_ms(self.length_ms)
    }

    /// After a config change, ends the window no later than the next boundary of `length_ms`.
    pub(super) fn set_length(&mut self, length_ms: i64, now: Timestamp) {
        if length_ms != self.length_ms {
            let end_ms = Self::new(now, length_ms).end.wall_ms.max(self.start_ms);
            self.end = shift_timestamp(self.end, (end_ms - self.end.wall_ms).min(0));
            self.length_ms = length_ms;
        }
    }

    /// Whether it must close before a sample with `time` is added, when the clock reads `now`. A
    /// sample that is merely late belongs to the open window.
    pub(super) fn find_close_reason(&self, time: Timestamp, now: Timestamp) -> Option<CloseReason> {
        let get_boot = |time: Timestamp| time.unsynchronized.map(|uptime| uptime.boot);
        let has_lost_time = get_boot(now).is_some() && get_boot(now) != get_boot(self.end);
        if time.wall_ms >= self.end.wall_ms {
            Some(CloseReason::Ended)
        } else if has_lost_time || now.wall_ms < self.start_ms - MAX_CLOCK_JITTER_MS {
            Some(CloseReason::Interrupted)
        } else {
            None
        }
    }
}

pub(crate) fn shift_timestamp(time: Timestamp, offset_ms: i64) -> Timestamp {
    Timestamp {
        wall_ms: time.wall_ms + offset_ms,
        unsynchronized: time.unsynchronized.map(|uptime| Uptime {
            ms: uptime.ms + offset_ms,
            ..uptime
        }),
    }
}
