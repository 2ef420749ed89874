//! Numbers with the semantics of JSON, in which `25` and `25.0` are the same number.

use std::ops::Range;

/// Below this magnitude a double represents every integer.
pub(super) const MAX_EXACT_FLOAT: f64 = (1_u64 << 53) as f64;
/// The union of the ranges of `i64` and `u64`.
const INTEGER_RANGE: Range<f64> = i64::MIN as f64..u64::MAX as f64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    /// Converts a float without a fraction to an integer, if it fits in 64 bits.
    pub(crate) fn normalize(self) -> Self {
        match self {
            Self::Float(float) if float.fract() == 0.0 && INTEGER_RANGE.contains(&float) => {
                Self::Integer(float as i128)
            }
            other => other,
        }
    }

    /// Returns `None` if the number has a fraction, or is a float that exceeds 64 bits.
    pub(crate) fn to_integer(self) -> Option<i128> {
        match self.normalize() {
            Self::Integer(integer) => Some(integer),
            Self::Float(_) => None,
        }
    }
}

/// Returns the exact value of a JSON number such as `9007199254740993.0` or `1.5e18`, if it is an
/// integer of at most 64 bits that a double may round.
pub(super) fn parse_large_integer(token: &str) -> Option<i128> {
    let (mantissa, exponent) = token.split_once(['e', 'E']).unwrap_or((token, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let significant_digits = digits.trim_end_matches('0');
    let shift = whole.len() as i64 - significant_digits.len() as i64;
    let exponent = u32::try_from(exponent.parse::<i64>().ok()?.checked_add(shift)?).ok()?;
    let integer = 10_i128
        .checked_pow(exponent)?
        .checked_mul(significant_digits.parse().ok()?)?;
    let fits = (i64::MIN.into()..=u64::MAX.into()).contains(&integer);
    (fits && (integer as f64).abs() >= MAX_EXACT_FLOAT).then_some(integer)
}
