//! Time functions. They accept ISO 8601 strings, and return the RFC 3339 format of `msg.time`.

use std::fmt::Write;

use chrono::{DateTime, Utc};
use gtmpl_ng::{FuncError, Value};

use super::{FunctionResult, expect_arguments, expect_one_argument};
use crate::expr::Number;
use crate::model::{Timestamp, parse_iso8601};
use crate::route::template::values::{create_error, to_text};
use crate::util::clock;

/// The elements of Go's reference time, each with its `strftime` equivalent. An element precedes
/// any other that is its prefix.
const LAYOUT_ELEMENTS: [(&str, &str); 35] = [
    ("January", "%B"),
    ("Jan", "%b"),
    ("Monday", "%A"),
    ("Mon", "%a"),
    ("MST", "UTC"),
    ("PM", "%p"),
    ("pm", "%P"),
    ("Z07:00:00", "Z"),
    ("Z070000", "Z"),
    ("-07:00:00", "+00:00:00"),
    ("-070000", "+000000"),
    ("Z07:00", "Z"),
    ("Z0700", "Z"),
    ("-07:00", "+00:00"),
    ("-0700", "+0000"),
    ("Z07", "Z"),
    ("-07", "+00"),
    ("__2", "%_j"),
    ("_2006", "_%Y"),
    ("_2", "%e"),
    ("2006", "%Y"),
    ("002", "%j"),
    ("01", "%m"),
    ("02", "%d"),
    ("03", "%I"),
    ("04", "%M"),
    ("05", "%S"),
    ("06", "%y"),
    ("15", "%H"),
    ("1", "%-m"),
    ("2", "%-d"),
    ("3", "%-I"),
    ("4", "%-M"),
    ("5", "%-S"),
    ("%", "%%"),
];

fn parse_time(value: &Value) -> Result<DateTime<Utc>, FuncError> {
    if let Value::Number(_) = value {
        return Err(create_error(
            "a time must be text; convert a number with fromUnix",
        ));
    }
    parse_iso8601(&to_text(value)?).map_err(|error| create_error(error.to_string()))
}

pub(crate) fn get_current_time(args: &[Value]) -> FunctionResult {
    expect_arguments::<0>("now", args).map(|_| clock::now().to_rfc3339().into())
}

pub(crate) fn to_seconds(args: &[Value]) -> FunctionResult {
    Ok(parse_time(expect_one_argument("unixEpoch", args)?)?
        .timestamp()
        .into())
}

pub(crate) fn to_milliseconds(args: &[Value]) -> FunctionResult {
    Ok(parse_time(expect_one_argument("unixMilli", args)?)?
        .timestamp_millis()
        .into())
}

pub(crate) fn from_unix_time(function: &str, args: &[Value], unit_ms: f64) -> FunctionResult {
    /// The years 0 to 9999, which RFC 3339 can represent.
    const RANGE_MS: std::ops::Range<i64> = -62_167_219_200_000..253_402_300_800_000;
    let wall_ms = (Number::from_value(expect_one_argument(function, args)?)?.to_f64() * unit_ms)
        .round() as i64;
    let unsynchronized = None;
    match RANGE_MS.contains(&wall_ms) {
        true => Ok(Timestamp {
            wall_ms,
            unsynchronized,
        }
        .to_rfc3339()
        .into()),
        false => Err(create_error(format!(
            "{function}: the time is out of range (years 0 to 9999); check the unit"
        ))),
    }
}

/// Formats a time in UTC, with a Go layout based on `2006-01-02 15:04:05`.
pub(crate) fn format_date(args: &[Value]) -> FunctionResult {
    let [layout, value] = expect_arguments("date", args)?;
    let (layout, mut format) = (to_text(layout)?, String::new());
    let (time, mut rest) = (parse_time(value)?, &*layout);
    while !rest.is_empty() {
        if let Some((formatted, tail)) = format_fraction(rest, time) {
            format.push_str(&formatted);
            rest = tail;
            continue;
        }
        let first = &rest[..rest.ceil_char_boundary(1)];
        let known = LAYOUT_ELEMENTS
            .into_iter()
            .find(|(part, _)| starts_with_element(rest, part));
        let (part, specifier) = known.unwrap_or((first, first));
        format.push_str(specifier);
        rest = &rest[part.len()..];
    }
    let mut result = String::new();
    write!(result, "{}", time.format(&format))
        .map_err(|_| create_error("the layout of `date` is invalid"))?;
    Ok(result.into())
}

/// As in Go, `Jan` and `Mon` are literal text at the start of a longer word, such as `Month`.
fn starts_with_element(layout: &str, element: &str) -> bool {
    layout.strip_prefix(element).is_some_and(|rest| {
        !(matches!(element, "Jan" | "Mon") && rest.starts_with(|c: char| c.is_ascii_lowercase()))
    })
}

/// Formats the `.000` or `.999` element at the start of `layout`, and returns it with the rest of
/// the layout. The form with nines omits trailing zeros.
fn format_fraction(layout: &str, time: DateTime<Utc>) -> Option<(String, &str)> {
    let digits = layout.strip_prefix(['.', ','])?;
    let digit = digits.chars().next().filter(|c| matches!(c, '0' | '9'))?;
    let rest = digits.trim_start_matches(digit);
    if rest.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let mut formatted = format!("{}{}", &layout[..1], time.format("%9f"));
    formatted.truncate(layout.len() - rest.len());
    if digit == '9' {
        formatted.truncate(
            formatted
                .trim_end_matches('0')
                .trim_end_matches(['.', ','])
                .len(),
        );
    }
    Some((formatted, rest))
}
