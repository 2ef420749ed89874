//! Decimal arithmetic, so that 68 times 0.1 is exactly 6.8.

use std::fmt::NumBuffer;

use serde::{Deserialize, Serialize};

/// `digits` × 10^`exponent`. Results are truncated to 37 significant digits. The store writes
/// this to disk.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
// The 16-byte alignment of `i128` would double the size of each stored `Value`.
#[repr(Rust, packed(4))]
pub struct Decimal {
    digits: i128,
    exponent: i32,
}

/// A magnitude below this can be multiplied by 10 and added without overflow.
const MAX_SAFE_MAGNITUDE: u128 = 10u128.pow(36);
/// The digits of a 64-bit integer. Longer results come from a non-terminating division.
const MAX_EXACT_DIGITS: u32 = 20;

impl Decimal {
    pub const ZERO: Self = Self::from_integer(0);
    pub const ONE: Self = Self::from_integer(1);

    pub const fn from_integer(digits: i128) -> Self {
        Self {
            digits,
            exponent: 0,
        }
    }

    /// The shortest decimal that round-trips to `float`, which is the literal that the user wrote.
    pub fn from_float(float: impl ryu::Float) -> Option<Self> {
        let mut buffer = ryu::Buffer::new();
        let text = buffer.format(float);
        let (number, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let (integer_part, fraction) = number.split_once('.').unwrap_or((number, ""));
        let fraction = fraction.trim_end_matches('0');
        Some(Self {
            digits: [integer_part, fraction].concat().parse().ok()?,
            exponent: exponent.parse::<i32>().ok()? - fraction.len() as i32,
        })
    }

    pub fn from_json(number: &serde_json::Number) -> Option<Self> {
        number
            .as_i128()
            .map(Self::from_integer)
            .or_else(|| Self::from_float(number.as_f64()?))
    }

    /// Parses a valid JSON number, with all its digits if it has no exponent and fits 128 bits.
    /// `None` if it is beyond the range of `f64`.
    pub(crate) fn parse_json(number: &str) -> Option<Self> {
        let parse_as_float = || Self::from_float(number.parse::<f64>().ok()?);
        if number.len() > MAX_SAFE_MAGNITUDE.ilog10() as usize {
            return parse_as_float();
        }
        let (mut digits, mut sign, mut exponent) = (0, 1, 0);
        for (index, byte) in number.bytes().enumerate() {
            match byte {
                b'0'..=b'9' => digits = digits * 10 + i128::from(byte - b'0'),
                b'-' => sign = -1,
                b'.' => exponent = index as i32 + 1 - number.len() as i32,
                _ => return parse_as_float(),
            }
        }
        let digits = digits * sign;
        Some(Self { digits, exponent })
    }

    /// Whether it is printed with one.
    pub(crate) fn has_decimal_point(self) -> bool {
        self.exponent < 0
    }

    pub fn to_f64(self) -> f64 {
        let Self { digits, exponent } = self;
        self.divide_as_floats(1)
            .or_else(|| format!("{digits}e{exponent}").parse().ok())
            .unwrap_or(f64::NAN)
    }

    /// The `f64` that is nearest to the quotient. Panics if `count` is zero.
    pub(crate) fn divide_by_count(self, count: u64) -> f64 {
        self.divide_as_floats(count)
            .unwrap_or_else(|| self.divide(Self::from_integer(count.into())).to_f64())
    }

    /// `None` unless both operands are exact as `f64`, which makes the quotient correctly rounded.
    fn divide_as_floats(self, count: u64) -> Option<f64> {
        let power = 10u64.checked_pow(u32::try_from(-self.exponent).ok()?)?;
        let (dividend, divisor) = (i64::try_from(self.digits).ok()?, power.checked_mul(count)?);
        let is_exact = dividend.unsigned_abs().max(divisor) <= 1 << f64::MANTISSA_DIGITS;
        is_exact.then(|| dividend as f64 / divisor as f64)
    }

    /// Returns the digits and the exponent if they fit the smaller types.
    pub(super) fn to_small_parts(self) -> Option<(i32, i8)> {
        Some((self.digits.try_into().ok()?, self.exponent.try_into().ok()?))
    }

    pub(super) fn from_small_parts(digits: i32, exponent: i8) -> Self {
        Self {
            digits: digits.into(),
            exponent: exponent.into(),
        }
    }

    /// Multiplies by 10^`power`.
    pub fn scale_by_power_of_ten(self, power: i32) -> Self {
        Self {
            exponent: self.exponent + power,
            ..self
        }
    }

    pub fn multiply(mut self, mut other: Self) -> Self {
        loop {
            match self.digits.checked_mul(other.digits) {
                Some(digits) if digits.unsigned_abs() < MAX_SAFE_MAGNITUDE => {
                    return Self::from_integer(digits)
                        .scale_by_power_of_ten(self.exponent + other.exponent);
                }
                _ if self.digits.abs() > other.digits.abs() => self = self.drop_last_digit(),
                _ => other = other.drop_last_digit(),
            }
        }
    }

    pub fn add_decimal(self, other: Self) -> Self {
        let (mut coarse, mut fine) = match self.exponent > other.exponent {
            true => (self, other),
            false => (other, self),
        };
        while coarse.exponent > fine.exponent {
            match coarse.append_zero_digit() {
                Some(extended) => coarse = extended,
                None => fine = fine.drop_last_digit(),
            }
        }
        let sum =
            Self::from_integer(coarse.digits + fine.digits).scale_by_power_of_ten(fine.exponent);
        // A running total would otherwise overflow.
        match sum.digits.unsigned_abs() < MAX_SAFE_MAGNITUDE * 10 {
            true => sum,
            false => sum.drop_last_digit(),
        }
    }

    pub fn subtract(self, other: Self) -> Self {
        self.add_decimal(Self {
            digits: -other.digits,
            ..other
        })
    }

    /// Panics if `divisor` is zero.
    pub fn divide(mut self, divisor: Self) -> Self {
        while self.digits % divisor.digits != 0
            && let Some(extended) = self.append_zero_digit()
        {
            self = extended;
        }
        Self::from_integer(self.digits / divisor.digits)
            .scale_by_power_of_ten(self.exponent - divisor.exponent)
    }

    pub fn is_greater_than(self, other: Self) -> bool {
        self.subtract(other).digits > 0
    }

    /// Rounds half away from zero. `None` on overflow.
    pub fn round(self) -> Option<i128> {
        let power = 10i128.checked_pow(self.exponent.unsigned_abs());
        match power {
            _ if self.exponent >= 0 => self.digits.checked_mul(power?),
            Some(power) => Some((self.digits + self.digits.signum() * (power / 2)) / power),
            None => Some(0),
        }
    }

    /// Whether the digits and the exponent are small enough to print without rounding.
    pub fn is_exact(self) -> bool {
        self.digits.unsigned_abs() < 10u128.pow(MAX_EXACT_DIGITS)
            && self.exponent.unsigned_abs() <= MAX_EXACT_DIGITS
    }

    /// A scaled value keeps its decimal point, as in `7.0`, because databases infer a field's type
    /// from its first value.
    pub fn write_json(self, out: &mut Vec<u8>) {
        let mut buffer = NumBuffer::new();
        let digits = self
            .digits
            .unsigned_abs()
            .format_into(&mut buffer)
            .as_bytes();
        let fraction_digit_count = self.exponent.unsigned_abs() as usize;
        if self.digits < 0 {
            out.push(b'-');
        }
        if self.exponent >= 0 {
            out.extend_from_slice(digits);
            return out.resize(
                out.len()
                    + if self.digits == 0 {
                        0
                    } else {
                        fraction_digit_count
                    },
                b'0',
            );
        }
        let (integer_part, fraction) =
            digits.split_at(digits.len().saturating_sub(fraction_digit_count));
        out.extend_from_slice(if integer_part.is_empty() {
            b"0"
        } else {
            integer_part
        });
        out.push(b'.');
        let min_length = out.len() + 1;
        out.resize(out.len() + fraction_digit_count - fraction.len(), b'0');
        out.extend_from_slice(fraction);
        while out.len() > min_length && out.ends_with(b"0") {
            out.pop();
        }
    }

    fn drop_last_digit(self) -> Self {
        Self::from_integer(self.digits / 10).scale_by_power_of_ten(self.exponent + 1)
    }

    fn append_zero_digit(self) -> Option<Self> {
        (self.digits.unsigned_abs() < MAX_SAFE_MAGNITUDE)
            .then(|| Self::from_integer(self.digits * 10).scale_by_power_of_ten(self.exponent - 1))
    }
}
