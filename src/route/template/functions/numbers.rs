//! Arithmetic functions. Integers stay exact, and a result that does not fit in 64 bits is an
//! error.

use gtmpl_ng::{FuncError, NumberKind, Value};

use super::{FunctionResult, expect_arguments, expect_one_argument};
use crate::expr::Number;
use crate::route::template::values::{create_error, create_missing_error, from_float};

/// A double has no more decimal digits than this.
const MAX_DECIMALS: usize = 15;

impl Number {
    /// Also parses numeric strings, because many devices send readings as strings. A whole float
    /// becomes an integer, so that `25.0` gives the same result as `25`.
    pub(super) fn from_value(value: &Value) -> Result<Self, FuncError> {
        Self::parse_value(value).map(Self::normalize)
    }

    fn parse_value(value: &Value) -> Result<Self, FuncError> {
        let not_a_number = || create_error("a function argument is not a number");
        match value {
            Value::Number(number) => Ok(match number.kind() {
                NumberKind::Unsigned(integer) => Self::Integer(integer.into()),
                NumberKind::Signed(integer) => Self::Integer(integer.into()),
                NumberKind::Float(float) => Self::Float(float),
            }),
            Value::String(text) => text
                .trim()
                .parse()
                .map(Self::Integer)
                .ok()
                .or_else(|| text.trim().parse().map(Self::Float).ok())
                .filter(|number| number.to_f64().is_finite())
                .ok_or_else(not_a_number),
            Value::Bool(flag) => Ok(Self::Integer((*flag).into())),
            Value::NoValue | Value::Nil => Err(create_missing_error()),
            _ => Err(not_a_number()),
        }
    }

    pub(crate) fn to_count(self, function: &str) -> Result<usize, FuncError> {
        match self {
            Self::Integer(integer) => usize::try_from(integer).ok(),
            Self::Float(_) => None,
        }
        .ok_or_else(|| create_error(format!("{function} needs a non-negative integer")))
    }

    pub(crate) fn into_value(self) -> FunctionResult {
        match self {
            Self::Integer(integer) => u64::try_from(integer)
                .map(Value::from)
                .ok()
                .or_else(|| i64::try_from(integer).map(Value::from).ok()),
            Self::Float(float) => float.is_finite().then(|| from_float(float)),
        }
        .ok_or_else(|| create_error("a number is out of range, or was divided by zero"))
    }
}

/// Folds `args` with the `integer` operation, and uses `float` where that gives no exact result.
fn fold_numbers(
    function: &str,
    args: &[Value],
    integer: fn(i128, i128) -> Option<i128>,
    float: fn(f64, f64) -> f64,
) -> FunctionResult {
    let [first, rest @ ..] = args else {
        return Err(FuncError::AtLeastXArgs(function.to_owned(), 1));
    };
    let mut result = Number::from_value(first)?;
    for arg in rest {
        let next = Number::from_value(arg)?;
        let exact = match (result, next) {
            (Number::Integer(left), Number::Integer(right)) => integer(left, right),
            _ => None,
        };
        result = exact.map_or(
            Number::Float(float(result.to_f64(), next.to_f64())),
            Number::Integer,
        );
    }
    // A product of floats may exceed 64 bits, even if they have no fraction.
    let is_float = |arg| matches!(Number::parse_value(arg), Ok(Number::Float(_)));
    result
        .into_value()
        .or_else(|error| match args.iter().any(is_float) {
            true => Number::Float(result.to_f64()).into_value(),
            false => Err(error),
        })
}

pub(crate) fn add(args: &[Value]) -> FunctionResult {
    fold_numbers("add", args, |a, b| Some(a.saturating_add(b)), |a, b| a + b)
}

pub(crate) fn subtract(args: &[Value]) -> FunctionResult {
    fold_numbers("sub", args, |a, b| Some(a.saturating_sub(b)), |a, b| a - b)
}

pub(crate) fn multiply(args: &[Value]) -> FunctionResult {
    fold_numbers("mul", args, i128::checked_mul, |a, b| a * b)
}

/// `div 235 10` is 23.5, because JSON does not distinguish a float without a fraction from an
/// integer.
pub(crate) fn divide(args: &[Value]) -> FunctionResult {
    let divide_exactly = |a: i128, b| a.checked_div(b).filter(|_| a % b == 0);
    fold_numbers("div", args, divide_exactly, |a, b| a / b)
}

pub(crate) fn remainder(args: &[Value]) -> FunctionResult {
    fold_numbers("mod", args, i128::checked_rem, |a, b| a % b)
}

pub(crate) fn min(args: &[Value]) -> FunctionResult {
    fold_numbers("min", args, |a, b| Some(a.min(b)), f64::min)
}

pub(crate) fn max(args: &[Value]) -> FunctionResult {
    fold_numbers("max", args, |a, b| Some(a.max(b)), f64::max)
}

pub(crate) fn abs(args: &[Value]) -> FunctionResult {
    match Number::from_value(expect_one_argument("abs", args)?)? {
        Number::Integer(integer) => Number::Integer(integer.saturating_abs()),
        Number::Float(float) => Number::Float(float.abs()),
    }
    .into_value()
}

pub(crate) fn convert_to_float(args: &[Value]) -> FunctionResult {
    Number::Float(Number::from_value(expect_one_argument("float", args)?)?.to_f64()).into_value()
}

pub(crate) fn round_to_integer(
    function: &str,
    args: &[Value],
    round: fn(f64) -> f64,
) -> FunctionResult {
    match Number::from_value(expect_one_argument(function, args)?)? {
        Number::Float(float) => Number::Integer(round(float) as i128),
        integer => integer,
    }
    .into_value()
}

/// `round VALUE`, or `round VALUE DECIMALS`, in the argument order of Helm.
pub(crate) fn round(args: &[Value]) -> FunctionResult {
    let Ok([value, decimals]) = expect_arguments("round", args) else {
        return round_to_integer("round", args, f64::round);
    };
    let decimals = Number::from_value(decimals)?
        .to_count("round")
        .ok()
        .filter(|n| *n <= MAX_DECIMALS);
    let decimals = decimals.ok_or_else(|| create_error("write it as `round VALUE DECIMALS`"))?;
    let scale = 10_f64.powi(decimals as i32);
    match Number::from_value(value)? {
        Number::Float(float) => Number::Float((float * scale).round() / scale),
        integer => integer,
    }
    .into_value()
}
