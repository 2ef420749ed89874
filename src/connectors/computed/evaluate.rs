//! Evaluates one point from the readings of its sources. It does no I/O and reads no clock.

use serde_json::Value as Json;

use super::point::ComputedPoint;
use crate::expr::{Datum, EvalError};
use crate::points::{BadQuality, CurrentReading, Decimal, Reading, Value};

/// Bounds the memory of a point's latest value.
pub(super) const MAX_TEXT_BYTES: usize = 256;
/// An `f64` holds every decimal number with this many significant digits.
const EXACT_DIGITS: usize = f64::DIGITS as usize;

/// `None` while a source waits for its first reading.
pub(super) type SourceReading = Option<Reading>;

#[derive(Debug, thiserror::Error)]
pub(super) enum EvaluationError {
    #[error(transparent)]
    Expression(#[from] Box<EvalError>),
    #[error("the result is a list or a map; a point is a number, a boolean or text")]
    NotScalar,
    #[error("the result has {length} bytes of text; the limit is {MAX_TEXT_BYTES}")]
    TextTooLong { length: usize },
}

impl EvaluationError {
    pub(super) fn to_quality(&self) -> BadQuality {
        match self {
            Self::Expression(error) if matches!(**error, EvalError::NotFinite { .. }) => {
                BadQuality::NotFinite
            }
            _ => BadQuality::Expression,
        }
    }
}

/// `reading` is `None` for a point of a disabled input or device.
pub(super) fn to_source_reading(reading: Option<CurrentReading>) -> SourceReading {
    match reading {
        None => Some(Err(BadQuality::SourceDisabled)),
        Some(CurrentReading::Pending) => None,
        Some(CurrentReading::Stale) => Some(Err(BadQuality::SourceStale)),
        Some(CurrentReading::Available(reading)) => Some(reading),
    }
}

impl ComputedPoint {
    /// `readings` has one entry for each of `self.sources`. The first bad one makes the result bad,
    /// even if another is pending.
    pub(super) fn evaluate(
        &self,
        readings: &[SourceReading],
        gateway: &Json,
    ) -> Result<SourceReading, EvaluationError> {
        let mut values = Vec::with_capacity(readings.len());
        for reading in readings.iter().flatten() {
            match reading {
                // An `f32` becomes the decimal number that its own event shows.
                Ok(value) => values.push(value.to_json()),
                Err(quality @ (BadQuality::SourceStale | BadQuality::SourceDisabled)) => {
                    return Ok(Some(Err(*quality)));
                }
                Err(_) => return Ok(Some(Err(BadQuality::SourceBad))),
            }
        }
        if values.len() < readings.len() {
            return Ok(None);
        }
        let result = self.expression.evaluate_to_json(&|path| {
            let (name, fields) = path.split_first()?;
            let index = self.sources.iter().position(|it| it.variable == *name);
            Datum::from_field(index.map_or(gateway, |index| &values[index]), fields)
        })?;
        convert_result(result).map(Some)
    }
}

fn convert_result(result: Json) -> Result<Reading, EvaluationError> {
    Ok(match result {
        Json::Null => Err(BadQuality::Invalid),
        Json::Bool(flag) => Ok(Value::Bool(flag)),
        Json::Number(number) => match number.as_i128() {
            Some(integer) => Ok(Value::Number(Decimal::from_integer(integer))),
            None => Value::from_f64(number.as_f64().map_or(f64::NAN, remove_rounding_error)),
        },
        Json::String(text) if text.len() > MAX_TEXT_BYTES => {
            return Err(EvaluationError::TextTooLong { length: text.len() });
        }
        Json::String(text) => Ok(Value::from_text(text)),
        Json::Array(_) | Json::Object(_) => return Err(EvaluationError::NotScalar),
    })
}

/// Turns 0.30000000000000004 into 0.3. A number that is not next to a shorter decimal, such as a
/// third, keeps its full precision, and so does an integer.
fn remove_rounding_error(float: f64) -> f64 {
    let text = format!("{float:.*e}", EXACT_DIGITS - 1);
    match float.fract() != 0.0 && text.contains("0e") {
        // Adding zero turns -0.0 into 0.0.
        false => float + 0.0,
        true => text.parse().unwrap_or(float),
    }
}
