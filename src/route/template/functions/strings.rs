//! String functions. A number argument is converted to its decimal text.

use std::borrow::Cow;

use gtmpl_ng::{FuncError, Value};

use super::{FunctionResult, expect_arguments};
use crate::expr::{MAX_VALUES, Number};
use crate::route::template::values::{MAX_FUNCTION_RESULT_BYTES, create_error, to_text};

fn expect_text_arguments<'a, const N: usize>(
    function: &str,
    args: &'a [Value],
) -> Result<[Cow<'a, str>; N], FuncError> {
    let mut texts = [const { Cow::Borrowed("") }; N];
    for (slot, arg) in texts.iter_mut().zip(expect_arguments::<N>(function, args)?) {
        *slot = to_text(arg)?;
    }
    Ok(texts)
}

/// Checks the size in advance, because the engine checks it only after the result is allocated.
fn check_growth(function: &str, repeat_count: usize, added: &str) -> Result<(), FuncError> {
    match repeat_count.saturating_mul(added.len()) > MAX_FUNCTION_RESULT_BYTES {
        true => Err(create_error(format!(
            "{function} would give over {MAX_FUNCTION_RESULT_BYTES} bytes"
        ))),
        false => Ok(()),
    }
}

pub(crate) fn to_string(args: &[Value]) -> FunctionResult {
    expect_text_arguments("toString", args).map(|[text]| text.into_owned().into())
}

pub(crate) fn quote(args: &[Value]) -> FunctionResult {
    expect_text_arguments("quote", args)
        .map(|[text]| serde_json::Value::from(text).to_string().into())
}

pub(crate) fn to_uppercase(args: &[Value]) -> FunctionResult {
    expect_text_arguments("upper", args).map(|[text]| text.to_uppercase().into())
}

pub(crate) fn to_lowercase(args: &[Value]) -> FunctionResult {
    expect_text_arguments("lower", args).map(|[text]| text.to_lowercase().into())
}

pub(crate) fn trim(args: &[Value]) -> FunctionResult {
    expect_text_arguments("trim", args).map(|[text]| text.trim().into())
}

pub(crate) fn trim_prefix(args: &[Value]) -> FunctionResult {
    expect_text_arguments("trimPrefix", args).map(|[part, text]| text.trim_prefix(&*part).into())
}

pub(crate) fn trim_suffix(args: &[Value]) -> FunctionResult {
    expect_text_arguments("trimSuffix", args).map(|[part, text]| text.trim_suffix(&*part).into())
}

pub(crate) fn contains(args: &[Value]) -> FunctionResult {
    expect_text_arguments("contains", args).map(|[part, text]| text.contains(&*part).into())
}

pub(crate) fn has_prefix(args: &[Value]) -> FunctionResult {
    expect_text_arguments("hasPrefix", args).map(|[part, text]| text.starts_with(&*part).into())
}

pub(crate) fn has_suffix(args: &[Value]) -> FunctionResult {
    expect_text_arguments("hasSuffix", args).map(|[part, text]| text.ends_with(&*part).into())
}

pub(crate) fn truncate(args: &[Value]) -> FunctionResult {
    let [length, value] = expect_arguments("trunc", args)?;
    let length = Number::from_value(length)?.to_count("trunc")?;
    Ok(to_text(value)?
        .chars()
        .take(length)
        .collect::<String>()
        .into())
}

pub(crate) fn replace(args: &[Value]) -> FunctionResult {
    let [old, new, text] = expect_text_arguments("replace", args)?;
    check_growth("replace", text.matches(&*old).count(), &new)?;
    Ok(text.replace(&*old, &new).into())
}

pub(crate) fn split(args: &[Value]) -> FunctionResult {
    let [separator, text] = expect_text_arguments("split", args)?;
    let parts = text.split(&*separator);
    if parts.clone().nth(MAX_VALUES).is_some() {
        return Err(create_error(format!(
            "split would give over {MAX_VALUES} parts"
        )));
    }
    Ok(Value::Array(parts.map(Value::from).collect()))
}

pub(crate) fn join(args: &[Value]) -> FunctionResult {
    let [separator, Value::Array(items)] = expect_arguments("join", args)? else {
        return Err(create_error("join takes a separator and a list"));
    };
    let separator = to_text(separator)?;
    check_growth("join", items.len(), &separator)?;
    let items: Vec<_> = items.iter().map(to_text).collect::<Result<_, _>>()?;
    Ok(items.join(&separator).into())
}
