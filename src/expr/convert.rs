//! Conversions between JSON and CEL values.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use cel::common::types::{
    CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt,
};
use cel::common::value::Val;
use serde_json::Value;

use super::datum::{Datum, DatumError};
use super::error::EvalError;
use super::number::Number;

/// A value for an expression. Booleans, numbers and borrowed strings need no allocation.
pub(super) enum Operand<'a> {
    Bool(CelBool),
    Int(CelInt),
    Double(CelDouble),
    Text(CelString<'a>),
    Other(Box<dyn Val + 'a>),
}

impl<'a> Operand<'a> {
    pub(crate) fn from_datum(datum: Datum<'a>) -> Result<Self, DatumError> {
        Ok(match datum {
            Datum::Text(text) => Self::Text(text.into()),
            Datum::Bytes(_) | Datum::Fields(_) => Self::Other(convert_datum_to_cel(datum)?),
            _ => match convert_datum_to_tree(datum)? {
                Value::Bool(flag) => Self::Bool(flag.into()),
                tree => match (tree.as_i64(), tree.as_f64()) {
                    (Some(int), _) => Self::Int(int.into()),
                    (_, Some(double)) if tree.is_f64() => Self::Double(double.into()),
                    _ => Self::Other(convert_json_to_cel(tree)),
                },
            },
        })
    }

    pub(crate) fn as_val(&self) -> &(dyn Val + 'a) {
        match self {
            Self::Bool(flag) => flag,
            Self::Int(int) => int,
            Self::Double(double) => double,
            Self::Text(text) => text,
            Self::Other(other) => &**other,
        }
    }
}

/// In JSON text, `25.0` becomes the integer 25, so that no function can tell the two apart. The
/// numbers of a tree keep their types.
fn convert_datum_to_tree(datum: Datum<'_>) -> Result<Value, DatumError> {
    let is_json_text = matches!(datum, Datum::Json(_));
    let mut tree = datum.into_tree()?;
    if is_json_text {
        normalize_numbers(&mut tree);
    }
    Ok(tree)
}

fn normalize_numbers(tree: &mut Value) {
    match tree {
        Value::Number(number) if number.is_f64() => {
            let integer = number
                .as_f64()
                .and_then(|float| Number::Float(float).to_integer());
            if let Some(integer) = integer.and_then(serde_json::Number::from_i128) {
                *number = integer;
            }
        }
        Value::Array(items) => items.iter_mut().for_each(normalize_numbers),
        Value::Object(fields) => fields.values_mut().for_each(normalize_numbers),
        _ => {}
    }
}

pub(super) fn convert_cel_to_number(value: &dyn Val) -> Option<Number> {
    let double = || Some(Number::Float(*value.downcast_ref::<CelDouble>()?.inner()));
    let int = || {
        Some(Number::Integer(
            (*value.downcast_ref::<CelInt>()?.inner()).into(),
        ))
    };
    let uint = || {
        Some(Number::Integer(
            (*value.downcast_ref::<CelUInt>()?.inner()).into(),
        ))
    };
    int().or_else(double).or_else(uint)
}

/// An integer becomes the first of `int`, `uint` and `double` that it fits in.
pub(super) fn convert_number_to_cel(number: Number) -> Box<dyn Val> {
    if let Number::Integer(integer) = number {
        if let Ok(int) = i64::try_from(integer) {
            return Box::new(CelInt::from(int));
        } else if let Ok(uint) = u64::try_from(integer) {
            return Box::new(CelUInt::from(uint));
        }
    }
    Box::new(CelDouble::from(number.to_f64()))
}

fn convert_datum_to_cel(datum: Datum<'_>) -> Result<Box<dyn Val + '_>, DatumError> {
    Ok(match datum {
        Datum::Text(text) => Box::new(CelString::from(text)),
        Datum::Bytes(bytes) => Box::new(CelBytes::from(bytes)),
        Datum::Fields(fields) => Box::new(CelMap::from(
            fields
                .into_iter()
                .map(|(name, field)| Ok((CelMapKey::from(name), convert_datum_to_cel(field)?)))
                .collect::<Result<HashMap<_, _>, DatumError>>()?,
        )),
        other => convert_json_to_cel(convert_datum_to_tree(other)?),
    })
}

fn convert_json_to_cel(tree: Value) -> Box<dyn Val> {
    match tree {
        Value::Null => Box::new(CelNull),
        Value::Bool(flag) => Box::new(CelBool::from(flag)),
        // Signed if it fits, like integer literals, or `count + 1` would be a type error.
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(int), _) => Box::new(CelInt::from(int)),
            (_, Some(uint)) => Box::new(CelUInt::from(uint)),
            _ => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
        },
        Value::String(text) => Box::new(CelString::from(text)),
        Value::Array(items) => Box::new(CelList::from(
            items
                .into_iter()
                .map(convert_json_to_cel)
                .collect::<Vec<_>>(),
        )),
        Value::Object(fields) => Box::new(CelMap::from(
            fields
                .into_iter()
                .map(|(name, field)| (CelMapKey::from(name), convert_json_to_cel(field)))
                .collect::<HashMap<_, _>>(),
        )),
    }
}

pub(crate) fn convert_cel_to_json(value: &cel::Value) -> Result<Value, Box<EvalError>> {
    Ok(match value {
        cel::Value::Null => Value::Null,
        cel::Value::Bool(flag) => (*flag).into(),
        cel::Value::Int(int) => (*int).into(),
        cel::Value::UInt(uint) => (*uint).into(),
        cel::Value::Float(float) => serde_json::Number::from_f64(*float)
            .ok_or(EvalError::NotFinite { value: *float })?
            .into(),
        cel::Value::String(text) => text.as_str().into(),
        cel::Value::Bytes(bytes) => BASE64_STANDARD.encode(&**bytes).into(),
        cel::Value::Timestamp(time) => time.to_rfc3339().into(),
        cel::Value::List(items) => items
            .iter()
            .map(convert_cel_to_json)
            .collect::<Result<_, _>>()?,
        cel::Value::Map(fields) => fields
            .map
            .iter()
            .map(|(name, field)| Ok((name.to_string(), convert_cel_to_json(field)?)))
            .collect::<Result<_, Box<EvalError>>>()?,
        other => {
            return Err(Box::new(EvalError::NotJson {
                type_name: other.type_of().to_string(),
            }));
        }
    })
}
