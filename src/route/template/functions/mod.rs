//! The functions that templates may call. The main operand is the last argument, so that it can be
//! piped in. Go's built-in functions are replaced where they would print a missing field or a wrong
//! type.

mod binary;
mod numbers;
mod printf;
mod strings;
mod time;

use gtmpl_ng::{Func, FuncError, Value, funcs};

pub(crate) use self::binary::read_number;
use super::values::{self, create_error, to_bytes, to_text};
use crate::expr::binary::{decode_base64, decode_hex};
use crate::model::bits::Encoding;

type FunctionResult = Result<Value, FuncError>;

pub(crate) const FUNCTIONS: &[(&str, Func)] = &[
    ("default", apply_default),
    ("levels", |args| {
        Ok(expect_one_argument("levels", args)?.clone())
    }),
    ("index", index_collection),
    ("len", get_length),
    ("list", |args| Ok(Value::Array(args.to_vec()))),
    ("dict", build_dict),
    ("toJson", |args| {
        Ok(values::to_json(expect_one_argument("toJson", args)?)?.into())
    }),
    ("eq", |args| binary::compare_values(args, funcs::eq)),
    ("ne", |args| binary::compare_values(args, funcs::ne)),
    ("sha256", binary::hash_sha256),
    ("sha256sum", binary::hash_sha256),
    ("b64enc", binary::encode_base64),
    ("b64dec", |args| {
        binary::decode_text("b64dec", args, decode_base64)
    }),
    ("hexenc", binary::encode_hex),
    ("hexdec", |args| {
        binary::decode_text("hexdec", args, decode_hex)
    }),
    ("slice", binary::slice_value),
    ("bits", |args| {
        binary::read_bits("bits", args, Encoding::Unsigned)
    }),
    ("signedBits", |args| {
        binary::read_bits("signedBits", args, Encoding::Signed)
    }),
    ("printf", printf::printf),
    ("print", printf::print),
    ("println", printf::println),
    ("html", |args| printf::print_escaped(args, funcs::html)),
    ("js", |args| printf::print_escaped(args, funcs::js)),
    ("urlquery", |args| {
        printf::print_escaped(args, funcs::urlquery)
    }),
    ("toString", strings::to_string),
    ("quote", strings::quote),
    ("upper", strings::to_uppercase),
    ("lower", strings::to_lowercase),
    ("trim", strings::trim),
    ("trimPrefix", strings::trim_prefix),
    ("trimSuffix", strings::trim_suffix),
    ("trunc", strings::truncate),
    ("replace", strings::replace),
    ("contains", strings::contains),
    ("hasPrefix", strings::has_prefix),
    ("hasSuffix", strings::has_suffix),
    ("split", strings::split),
    ("splitList", strings::split),
    ("join", strings::join),
    ("add", numbers::add),
    ("sub", numbers::subtract),
    ("mul", numbers::multiply),
    ("div", numbers::divide),
    ("mod", numbers::remainder),
    ("min", numbers::min),
    ("max", numbers::max),
    ("abs", numbers::abs),
    ("round", numbers::round),
    ("floor", |args| {
        numbers::round_to_integer("floor", args, f64::floor)
    }),
    ("ceil", |args| {
        numbers::round_to_integer("ceil", args, f64::ceil)
    }),
    ("int", |args| {
        numbers::round_to_integer("int", args, f64::trunc)
    }),
    ("float", numbers::convert_to_float),
    ("now", time::get_current_time),
    ("date", time::format_date),
    ("unixEpoch", time::to_seconds),
    ("unixMilli", time::to_milliseconds),
    ("fromUnix", |args| {
        time::from_unix_time("fromUnix", args, 1e3)
    }),
    ("fromUnixMilli", |args| {
        time::from_unix_time("fromUnixMilli", args, 1.0)
    }),
];

pub(crate) fn expect_arguments<'a, const N: usize>(
    function: &str,
    args: &'a [Value],
) -> Result<&'a [Value; N], FuncError> {
    args.try_into()
        .map_err(|_| FuncError::ExactlyXArgs(function.to_owned(), N))
}

fn expect_one_argument<'a>(function: &str, args: &'a [Value]) -> Result<&'a Value, FuncError> {
    expect_arguments::<1>(function, args).map(|[value]| value)
}

/// Zero and false are valid readings, so they are not replaced.
fn apply_default(args: &[Value]) -> FunctionResult {
    Ok(match expect_arguments("default", args)? {
        [fallback, Value::NoValue | Value::Nil] => fallback.clone(),
        [fallback, Value::String(text)] if text.is_empty() => fallback.clone(),
        [_, value] => value.clone(),
    })
}

/// An absent key or index yields a missing value, as a field does, so that `default` can replace
/// it.
fn index_collection(args: &[Value]) -> FunctionResult {
    let [collection, keys @ ..] = args else {
        return Err(FuncError::AtLeastXArgs("index".to_owned(), 1));
    };
    values::with_resolved_value(collection, |collection| match (collection, keys) {
        // As in Go, the elements of a string are its bytes.
        (Value::String(_) | Value::Object(_), [offset @ Value::Number(_)]) => {
            read_number(&["u8".into(), offset.clone(), collection.clone()])
        }
        (Value::String(_) | Value::Object(_), [_, ..]) => {
            Err(create_error(values::NO_FIELDS_MESSAGE))
        }
        _ => {
            let element = keys.iter().try_fold(collection, get_element);
            Ok(element.cloned().unwrap_or(Value::NoValue))
        }
    })
}

fn get_element<'a>(collection: &'a Value, key: &Value) -> Option<&'a Value> {
    match (collection, &*values::normalize_number(key)) {
        (Value::Map(fields), key) => fields.get(&*to_text(key).ok()?),
        (Value::Array(items), Value::Number(n)) => items.get(usize::try_from(n.as_u64()?).ok()?),
        _ => None,
    }
}

fn get_length(args: &[Value]) -> FunctionResult {
    values::with_resolved_value(expect_one_argument("len", args)?, |value| match value {
        Value::Map(fields) => Ok(fields.len().into()),
        Value::Array(items) => Ok(items.len().into()),
        Value::String(_) | Value::Object(_) => Ok(to_bytes(value)?.len().into()),
        Value::NoValue | Value::Nil => Err(values::create_missing_error()),
        _ => Err(create_error("len takes text, a list or an object")),
    })
}

fn build_dict(args: &[Value]) -> FunctionResult {
    let (pairs, []) = args.as_chunks() else {
        return Err(create_error("dict takes a value for each key"));
    };
    let entry = |[key, value]: &[Value; 2]| Ok((to_text(key)?.into_owned(), value.clone()));
    pairs
        .iter()
        .map(entry)
        .collect::<Result<_, _>>()
        .map(Value::Map)
}
