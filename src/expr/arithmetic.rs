//! Operators and `math` functions for numbers from JSON, where a sensor that sends `20.5` may send
//! `21` next. CEL's own accept only operands of one type, and truncate a quotient of integers.

use cel::common::ast::operators::{ADD, DIVIDE, MODULO, MULTIPLY, SUBSTRACT};
use cel::common::types::{CelBool, CelDouble, CelUInt, DYN_TYPE, INT_TYPE, UINT_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

use super::convert::{convert_cel_to_number, convert_number_to_cel};
use super::environment::{Arguments, FunctionResult, call_library_function, create_type_error};
use super::number::{MAX_EXACT_FLOAT, Number};

/// How operators treat their operands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum NumberMode {
    /// As in CEL, except that integers and doubles may be mixed.
    Typed,
    /// `25` and `25.0` are the same number.
    Json,
    /// As `Json`, for a result that is reported as a value. See [`calculate_decimal`].
    Decimal,
}

/// CEL's operators, each with its replacement for typed operands, which only mixes integers with
/// doubles, and its replacement for JSON numbers.
pub(super) const OPERATOR_REPLACEMENTS: [(&str, &str, &str); 5] = [
    (ADD, "@+", "@json+"),
    (SUBSTRACT, "@-", "@json-"),
    (MULTIPLY, "@*", "@json*"),
    (DIVIDE, "@/", "@json/"),
    (MODULO, "@%", "@json%"),
];

/// Each is replaced by a function with `@` before its name. The number is that of its operands,
/// without a shift count.
pub(super) const BIT_FUNCTIONS: [(&str, usize); 6] = [
    ("math.bitAnd", 2),
    ("math.bitOr", 2),
    ("math.bitXor", 2),
    ("math.bitNot", 1),
    ("math.bitShiftLeft", 1),
    ("math.bitShiftRight", 1),
];

/// Converts an integer to a double, and returns any other value unchanged.
pub(super) const WIDEN_FUNCTION: &str = "@widen";

/// The name of an operator's replacement in [`NumberMode::Decimal`].
pub(super) fn format_decimal_name(operator: &str) -> String {
    format!("@decimal{}", operator.trim_matches('_'))
}

pub(super) fn add_functions(env: &mut Env) -> Result<(), DeclarationError> {
    for (operator, typed_name, json_name) in OPERATOR_REPLACEMENTS {
        for (name, mode) in [
            (typed_name, NumberMode::Typed),
            (json_name, NumberMode::Json),
            (&format_decimal_name(operator), NumberMode::Decimal),
        ] {
            env.add_overload_with(name, name, vec![DYN_TYPE, DYN_TYPE], move |operands| {
                apply_operator(operator, mode, &*operands[0], &*operands[1]).map(CowVal::Owned)
            })?;
        }
    }
    for (function, operand_count) in BIT_FUNCTIONS {
        let name = format!("@{function}");
        for types in [vec![DYN_TYPE], vec![DYN_TYPE, DYN_TYPE]] {
            let id = format!("{name}/{}", types.len());
            env.add_overload_with(&name, &id, types, move |arguments| {
                call_bit_function(function, operand_count, arguments)
            })?;
        }
    }
    add_integer_overloads(env)?;
    env.add_overload(
        WIDEN_FUNCTION,
        WIDEN_FUNCTION,
        vec![DYN_TYPE],
        widen_integer,
    )
}

/// The library defines these functions only for doubles.
fn add_integer_overloads(env: &mut Env) -> Result<(), DeclarationError> {
    // Rounding returns its argument, and a predicate a constant.
    for (name, constant) in [
        ("math.ceil", None),
        ("math.floor", None),
        ("math.round", None),
        ("math.trunc", None),
        ("math.isInf", Some(false)),
        ("math.isNaN", Some(false)),
        ("math.isFinite", Some(true)),
    ] {
        for integer_type in [INT_TYPE, UINT_TYPE] {
            let id = format!("{name}/{}", integer_type.name());
            env.add_overload_with(name, &id, vec![integer_type], move |mut arguments| {
                Ok(match constant {
                    Some(flag) => CowVal::owned(CelBool::from(flag)),
                    None => arguments.remove(0),
                })
            })?;
        }
    }
    Ok(())
}

fn apply_operator<'v>(
    operator: &str,
    mode: NumberMode,
    left: &(dyn Val + 'v),
    right: &(dyn Val + 'v),
) -> Result<Box<dyn Val + 'v>, ExecutionError> {
    let is_json = mode != NumberMode::Typed;
    match convert_cel_to_number(left).zip(convert_cel_to_number(right)) {
        Some((left, right)) if mode == NumberMode::Decimal => {
            return Ok(convert_number_to_cel(calculate_decimal(
                operator, left, right,
            )));
        }
        Some((Number::Integer(_), Number::Integer(_))) if !is_json => {}
        Some((_, Number::Integer(0))) if is_json && matches!(operator, DIVIDE | MODULO) => {
            let symbol = operator.trim_matches('_');
            return Err(ExecutionError::function_error(symbol, "division by zero"));
        }
        Some((left, right)) => return Ok(convert_number_to_cel(calculate(operator, left, right))),
        None => {}
    }
    let result = match operator {
        ADD => left.as_adder().map(|left| left.add(right)),
        SUBSTRACT => left.as_subtractor().map(|left| left.sub(right)),
        MULTIPLY => left.as_multiplier().map(|left| left.mul(right)),
        DIVIDE => left.as_divider().map(|left| left.div(right)),
        _ => left.as_modder().map(|left| left.modulo(right)),
    };
    match result {
        // The library's own error would quote both values, which may be long or secret.
        None | Some(Err(ExecutionError::UnsupportedBinaryOperator(..))) => {
            Err(create_type_error(operator, &[left, right]))
        }
        Some(result) => result.map(CowVal::into_owned),
    }
}

/// The result is an integer if both operands are integers and it is exact.
fn calculate(operator: &str, left: Number, right: Number) -> Number {
    if let (Number::Integer(left), Number::Integer(right)) = (left, right)
        && let Some(exact) = match operator {
            ADD => left.checked_add(right),
            SUBSTRACT => left.checked_sub(right),
            MULTIPLY => left.checked_mul(right),
            DIVIDE => left.checked_div(right).filter(|_| left % right == 0),
            _ => left.checked_rem(right),
        }
    {
        return Number::Integer(exact);
    }
    let (left, right) = (left.to_f64(), right.to_f64());
    Number::Float(match operator {
        ADD => left + right,
        SUBSTRACT => left - right,
        MULTIPLY => left * right,
        DIVIDE => left / right,
        _ => left % right,
    })
}

/// As [`calculate`], with two differences. A sum is rounded at the last reliable digit of its larger
/// operand, so 230.2 - 230.1 is 0.1. A quotient is a double wherever that is exact, so its type
/// does not depend on the remainder.
fn calculate_decimal(operator: &str, left: Number, right: Number) -> Number {
    match (operator, calculate(operator, left, right)) {
        (ADD | SUBSTRACT, Number::Float(sum)) if sum != 0.0 => {
            let magnitude = left.to_f64().abs().max(right.to_f64().abs());
            let places = f64::from(f64::DIGITS - 1) - magnitude.log10().floor();
            let text = (places > 0.0).then(|| format!("{sum:.*}", places as usize));
            Number::Float(text.and_then(|text| text.parse().ok()).unwrap_or(sum))
        }
        (DIVIDE, quotient) if quotient.to_f64().abs() < MAX_EXACT_FLOAT => {
            Number::Float(quotient.to_f64())
        }
        (_, result) => result,
    }
}

/// Converts whole doubles to integers, and all operands to unsigned if one of them is.
fn call_bit_function<'b, 'v>(
    function: &str,
    operand_count: usize,
    mut arguments: Arguments<'b, 'v>,
) -> FunctionResult<'b, 'v> {
    let convert_to_integer = |value: &dyn Val| convert_cel_to_number(value)?.to_integer();
    let is_unsigned = arguments.iter().take(operand_count).any(|operand| {
        operand.downcast_ref::<CelUInt>().is_some()
            || convert_to_integer(&**operand) > Some(i64::MAX.into())
    });
    for (index, argument) in arguments.iter_mut().enumerate() {
        *argument = match convert_to_integer(&**argument) {
            Some(integer) if is_unsigned && index < operand_count => {
                CowVal::owned(CelUInt::from(integer as u64))
            }
            Some(integer) => CowVal::Owned(convert_number_to_cel(Number::Integer(integer))),
            None => continue,
        };
    }
    call_library_function(function, false, arguments)
}

fn widen_integer<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> FunctionResult<'b, 'v> {
    Ok(match convert_cel_to_number(&*arguments[0]) {
        Some(number) => CowVal::owned(CelDouble::from(number.to_f64())),
        None => arguments.remove(0),
    })
}
