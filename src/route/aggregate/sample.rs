//! An event on its way into a window.

use bytes::Bytes;
use bytestring::ByteString;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::settings::AggregateSettings;
use super::window::MAX_CLOCK_JITTER_MS;
use crate::model::{Timestamp, WindowOrigin, trim_json_padding};
use crate::points::{FlattenError, Readings};

/// The store writes this to disk.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub origin: WindowOrigin,
    pub input: ByteString,
    pub subject: ByteString,
    /// Selects the window.
    pub time: Timestamp,
    /// When the sample was written to the store. It tells a late sample from a clock step.
    pub stored_at: Timestamp,
    /// The source has been acknowledged, so a full queue must not drop the window.
    pub is_acknowledged: bool,
    /// A config trial has kept it from its window, and a rollback has added it later.
    pub is_withheld: bool,
    pub payload: Bytes,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct SampleTime {
    pub wall_ms: i64,
    /// If it precedes an earlier sample, the cause is a delay and not a clock step.
    pub is_delayed: bool,
}

impl Sample {
    pub(super) fn get_time(&self) -> SampleTime {
        let delay_ms = self.stored_at.wall_ms - self.time.wall_ms;
        SampleTime {
            wall_ms: self.time.wall_ms,
            is_delayed: self.is_withheld || delay_ms > MAX_CLOCK_JITTER_MS,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PayloadError {
    #[error("the payload is not valid JSON: {0}")]
    InvalidJson(#[from] serde_json::Error),
    #[error("the payload is a list; add `split = \"msg.data\"` to aggregate its elements")]
    List,
    #[error(
        "the payload cannot be flattened: {0}; exclude the field in `aggregate.points`, or reshape \
         the payload in an earlier route"
    )]
    Flatten(#[from] FlattenError),
}

/// Fails if `payload` cannot be aggregated with `settings`. `is_point_event` means that a point
/// input has encoded it, so that it is a valid object in which only a list can be nested.
pub(crate) fn check_payload(
    payload: &[u8],
    is_point_event: bool,
    settings: &AggregateSettings,
) -> Result<(), PayloadError> {
    let may_have_nested_values = if is_point_event {
        memchr::memchr(b'[', payload).is_some()
    } else {
        let json = serde_json::from_slice::<&RawValue>(trim_json_padding(payload))?.get();
        if json.starts_with('[') {
            return Err(PayloadError::List);
        }
        memchr::memchr2(b'[', b'{', &json.as_bytes()[1..]).is_some()
    };
    if may_have_nested_values && let Some(readings) = Readings::parse(payload) {
        readings.visit_selected_fields(|name| settings.selects_field(name), |_, _| {})?;
    }
    Ok(())
}
