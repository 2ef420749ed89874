//! The CEL bindings of [`super::binary`]. Each takes its data as the first argument.

use std::borrow::Cow;
use std::panic::{RefUnwindSafe, UnwindSafe};

use base64::prelude::{BASE64_STANDARD, Engine};
use cel::common::types::{CelBytes, CelList, CelString, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

use super::binary::{self, BinaryError, NumberFormat};
use super::convert::{convert_cel_to_number, convert_number_to_cel};
use super::environment::create_type_error;
use crate::model::bits::Encoding;

/// `None` if an argument has the wrong type.
type CallResult = Option<Result<Box<dyn Val>, BinaryError>>;
type Function = fn(&[&dyn Val]) -> CallResult;

/// Each function's name, with its number of arguments.
const FUNCTIONS: [(&str, usize, Function); 8] = [
    ("b64enc", 1, |arguments| {
        encode_bytes(arguments[0], |bytes| BASE64_STANDARD.encode(bytes))
    }),
    ("hexenc", 1, |arguments| {
        encode_bytes(arguments[0], |bytes| hex::encode(bytes))
    }),
    ("b64dec", 1, |arguments| {
        Some(binary::decode_base64(as_text_or_bytes(arguments[0])?).map(wrap_bytes))
    }),
    ("hexdec", 1, |arguments| {
        Some(binary::decode_hex(as_text_or_bytes(arguments[0])?).map(wrap_bytes))
    }),
    ("slice", 2, slice_bytes),
    ("slice", 3, slice_bytes),
    ("bits", 3, |arguments| {
        read_bits(arguments, Encoding::Unsigned)
    }),
    ("signedBits", 3, |arguments| {
        read_bits(arguments, Encoding::Signed)
    }),
];

pub(super) fn is_binary_function(name: &str) -> bool {
    FUNCTIONS.iter().any(|(known, ..)| *known == name) || NumberFormat::from_name(name).is_some()
}

pub(super) fn add_functions(env: &mut Env) -> Result<(), DeclarationError> {
    for (name, argument_count, function) in FUNCTIONS {
        add_function(env, name.to_owned(), argument_count, function)?;
    }
    for (name, format) in NumberFormat::list_formats() {
        add_function(env, name, 2, move |arguments| {
            read_number(format, arguments)
        })?;
    }
    Ok(())
}

fn add_function(
    env: &mut Env,
    name: String,
    argument_count: usize,
    function: impl Fn(&[&dyn Val]) -> CallResult + Send + Sync + UnwindSafe + RefUnwindSafe + 'static,
) -> Result<(), DeclarationError> {
    let types = Vec::from_iter((0..argument_count).map(|_| DYN_TYPE));
    let id = format!("{name}/{argument_count}");
    env.add_overload_with(&name.clone(), &id, types, move |arguments| {
        let values: Vec<&dyn Val> = arguments.iter().map(|value| &**value as _).collect();
        match function(&values) {
            Some(Ok(result)) => Ok(CowVal::Owned(result)),
            Some(Err(error)) => Err(ExecutionError::function_error(&name, error)),
            None => Err(create_type_error(&name, &values)),
        }
    })
}

fn as_text_or_bytes(value: &dyn Val) -> Option<&[u8]> {
    let text = || Some(value.downcast_ref::<CelString>()?.inner().as_bytes());
    value
        .downcast_ref::<CelBytes>()
        .map(CelBytes::inner)
        .or_else(text)
}

/// Accepts bytes, or a list of byte values. Text is rejected, because it is probably still encoded.
fn convert_to_frame<'a>(value: &'a dyn Val) -> Option<Cow<'a, [u8]>> {
    if let Some(bytes) = value.downcast_ref::<CelBytes>() {
        return Some(bytes.inner().into());
    }
    let items = value.downcast_ref::<CelList>()?.inner().iter();
    items
        .map(|item| u8::try_from(convert_to_integer(&**item)?).ok())
        .collect()
}

fn convert_to_integer(value: &dyn Val) -> Option<i128> {
    convert_cel_to_number(value)?.to_integer()
}

fn wrap_bytes(bytes: Vec<u8>) -> Box<dyn Val> {
    Box::new(CelBytes::from(bytes))
}

fn encode_bytes(value: &dyn Val, encode: fn(&[u8]) -> String) -> CallResult {
    Some(Ok(Box::new(CelString::from(encode(as_text_or_bytes(
        value,
    )?)))))
}

fn slice_bytes(arguments: &[&dyn Val]) -> CallResult {
    let (data, start) = (
        convert_to_frame(arguments[0])?,
        convert_to_integer(arguments[1])?,
    );
    let end = match arguments.get(2) {
        Some(end) => Some(convert_to_integer(*end)?),
        None => None,
    };
    Some(binary::slice_bytes(&data, start, end).map(|bytes| wrap_bytes(bytes.to_vec())))
}

fn read_number(format: NumberFormat, arguments: &[&dyn Val]) -> CallResult {
    let (data, offset) = (
        convert_to_frame(arguments[0])?,
        convert_to_integer(arguments[1])?,
    );
    Some(format.read_number(&data, offset).map(convert_number_to_cel))
}

fn read_bits(arguments: &[&dyn Val], encoding: Encoding) -> CallResult {
    let [value, offset, width] = [0, 1, 2].map(|index| convert_to_integer(arguments[index]));
    Some(binary::read_bits(value?, offset?, width?, encoding).map(convert_number_to_cel))
}
