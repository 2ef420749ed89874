//! Functions on binary data. Text counts as its UTF-8 bytes, because decoded data that is valid
//! UTF-8 is a string.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use gtmpl_ng::{Func, FuncError, Value, funcs};
use ring::digest::{SHA256, digest};

use super::{FunctionResult, expect_arguments, expect_one_argument};
use crate::expr::Number;
use crate::expr::binary::{self, BinaryError, NumberFormat};
use crate::model::bits::Encoding;
use crate::route::template::values::{self, create_error, is_binary, to_bytes, to_text};

pub(super) fn hash_sha256(args: &[Value]) -> FunctionResult {
    let bytes = to_bytes(expect_one_argument("sha256", args)?)?;
    Ok(hex::encode(digest(&SHA256, &bytes)).into())
}

pub(super) fn encode_base64(args: &[Value]) -> FunctionResult {
    let bytes = to_bytes(expect_one_argument("b64enc", args)?)?;
    Ok(BASE64_STANDARD.encode(bytes).into())
}

pub(super) fn encode_hex(args: &[Value]) -> FunctionResult {
    Ok(hex::encode(to_bytes(expect_one_argument("hexenc", args)?)?).into())
}

pub(super) fn decode_text(
    function: &str,
    args: &[Value],
    decode: fn(&[u8]) -> Result<Vec<u8>, BinaryError>,
) -> FunctionResult {
    let decoded = decode(&to_bytes(expect_one_argument(function, args)?)?);
    Ok(values::from_text_or_bytes(
        decoded.map_err(|error| convert_error(function, &error))?,
    ))
}

/// The template's `u16be OFFSET DATA` is rewritten to pass the function's name first.
pub(crate) fn read_number(args: &[Value]) -> FunctionResult {
    let [Value::String(name), args @ ..] = args else {
        return Err(create_error("the name of the number format is missing"));
    };
    let usage_error = || create_error(format!("write it as `{name} OFFSET DATA`"));
    let (Some(format), [offset @ Value::Number(_), data]) = (NumberFormat::from_name(name), args)
    else {
        return Err(usage_error());
    };
    format
        .read_number(
            &convert_to_frame(name, data)?,
            convert_to_integer(name, offset)?,
        )
        .map_err(|error| convert_error(name, &error))?
        .into_value()
}

/// `bits OFFSET WIDTH VALUE`.
pub(super) fn read_bits(function: &str, args: &[Value], encoding: Encoding) -> FunctionResult {
    let [offset, width, value] = expect_arguments(function, args)?
        .each_ref()
        .map(|argument| convert_to_integer(function, argument));
    binary::read_bits(value?, offset?, width?, encoding)
        .map_err(|error| convert_error(function, &error))?
        .into_value()
}

/// Go's `slice VALUE START END`. The value may also come last, so that it can be piped in.
pub(super) fn slice_value(args: &[Value]) -> FunctionResult {
    let (value, indexes) = match args {
        [indexes @ .., value] if matches!(indexes, [Value::Number(_), ..]) => (value, indexes),
        [value, indexes @ ..] => (value, indexes),
        [] => return Err(FuncError::AtLeastXArgs("slice".to_owned(), 1)),
    };
    if let Value::Array(_) = value {
        let args = [value]
            .into_iter()
            .chain(indexes)
            .map(values::normalize_number);
        return funcs::slice(&Vec::from_iter(args.map(Cow::into_owned)));
    }
    if indexes.len() > 2 {
        return Err(create_error("write it as `slice VALUE START END`"));
    }
    let get_index = |position: usize| {
        let index = indexes.get(position);
        index
            .map(|index| convert_to_integer("slice", index))
            .transpose()
    };
    let data = convert_to_frame("slice", value)?;
    let bytes = binary::slice_bytes(&data, get_index(0)?.unwrap_or(0), get_index(1)?)
        .map_err(|error| convert_error("slice", &error))?;
    Ok(match is_binary(value) {
        true => values::from_bytes(bytes),
        false => values::from_text_or_bytes(bytes.to_vec()),
    })
}

/// Calls `compare`, such that binary data equals the string with the same bytes.
pub(super) fn compare_values(args: &[Value], compare: Func) -> FunctionResult {
    if !args.iter().any(is_binary) {
        return compare(args);
    }
    let convert_argument = |value: &Value| match is_binary(value) {
        true => Ok(values::from_text_or_bytes(to_bytes(value)?.into_owned())),
        false => Ok(value.clone()),
    };
    compare(
        &args
            .iter()
            .map(convert_argument)
            .collect::<Result<Vec<_>, FuncError>>()?,
    )
}

/// Accepts binary data, text, or a list of byte values.
fn convert_to_frame<'a>(function: &str, value: &'a Value) -> Result<Cow<'a, [u8]>, FuncError> {
    let create_type_error = || {
        create_error(format!(
            "{function} takes binary data, or a list of integers from 0 to 255"
        ))
    };
    match value {
        Value::Array(items) => items
            .iter()
            .map(|item| {
                u8::try_from(convert_to_integer(function, item)?).map_err(|_| create_type_error())
            })
            .collect(),
        Value::Bool(_) | Value::Number(_) | Value::Map(_) => Err(create_type_error()),
        _ => to_bytes(value),
    }
}

fn convert_to_integer(function: &str, value: &Value) -> Result<i128, FuncError> {
    Number::from_value(value)?.to_integer().ok_or_else(|| {
        let text = to_text(value).unwrap_or_default();
        create_error(format!("{function} needs an integer, not {text}"))
    })
}

fn convert_error(function: &str, error: &BinaryError) -> FuncError {
    create_error(format!("{function}: {error}"))
}
