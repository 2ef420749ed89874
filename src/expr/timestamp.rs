//! CEL's `timestamp` conversion. The library's version keeps the offset of the text, so accessors
//! such as `getHours` would return local time where the specification requires UTC.

use std::ops::RangeInclusive;

use cel::ExecutionError;
use cel::common::types::{CelString, CelTimestamp};
use cel::common::value::CowVal;
use chrono::{DateTime, Datelike, TimeDelta};

use super::convert::convert_cel_to_number;
use super::environment::{Arguments, FunctionResult, call_library_function};
use crate::model::parse_iso8601;

pub(super) const TIMESTAMP_FUNCTION: &str = "@timestamp";
const YEAR_RANGE: RangeInclusive<i32> = 1..=9999;

/// Accepts ISO 8601 text, or Unix seconds with an optional fraction.
pub(super) fn convert_to_timestamp<'b, 'v>(arguments: Arguments<'b, 'v>) -> FunctionResult<'b, 'v> {
    let time = if let Some(text) = arguments[0].downcast_ref::<CelString>() {
        Some(
            parse_iso8601(text)
                .map_err(|error| ExecutionError::function_error("timestamp", error))?,
        )
    } else if let Some(seconds) = convert_cel_to_number(&*arguments[0]) {
        let seconds = seconds.to_f64();
        let (whole, microseconds) = (seconds.floor(), (seconds - seconds.floor()) * 1e6);
        DateTime::from_timestamp(whole as i64, 0)
            .filter(|_| seconds.is_finite())
            .and_then(|time| {
                time.checked_add_signed(TimeDelta::microseconds(microseconds.round() as i64))
            })
    } else {
        return call_library_function("timestamp", false, arguments);
    };
    match time.filter(|time| YEAR_RANGE.contains(&time.year())) {
        Some(time) => Ok(CowVal::owned(CelTimestamp::from(time.fixed_offset()))),
        None => Err(ExecutionError::function_error(
            "timestamp",
            "the time is out of range (years 1 to 9999); a number must be in seconds",
        )),
    }
}
