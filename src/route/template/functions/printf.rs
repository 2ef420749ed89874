//! `print`, `println` and `printf`. Each argument of `printf` is converted to the type of its verb,
//! because Go would print `%!f(int=21)` for a reading that has no fraction.

use gtmpl_ng::{Func, FuncError, Value, funcs};

use super::FunctionResult;
use crate::expr::Number;
use crate::route::template::values::{
    self, MAX_FUNCTION_RESULT_BYTES, create_error, is_binary, normalize_number, to_bytes, to_text,
};

/// Go's limit for a width or a precision.
const MAX_WIDTH: u32 = 1_000_000;

/// As in Go, a space separates two operands if neither is a string.
pub(super) fn print(args: &[Value]) -> FunctionResult {
    let is_string = |value: &Value| matches!(value, Value::String(_)) || is_binary(value);
    join_operands(args, |left, right| !is_string(left) && !is_string(right))
        .map(values::from_text_or_bytes)
}

pub(super) fn println(args: &[Value]) -> FunctionResult {
    let mut line = join_operands(args, |_, _| true)?;
    line.push(b'\n');
    Ok(values::from_text_or_bytes(line))
}

/// Calls one of Go's escaping functions on the result of [`print()`].
pub(super) fn print_escaped(args: &[Value], escape: Func) -> FunctionResult {
    escape(&[to_text(&print(args)?)?.into_owned().into()])
}

fn join_operands(
    args: &[Value],
    needs_space: impl Fn(&Value, &Value) -> bool,
) -> Result<Vec<u8>, FuncError> {
    let mut output = Vec::new();
    for (index, value) in args.iter().enumerate() {
        if index > 0 && needs_space(&args[index - 1], value) {
            output.push(b' ');
        }
        output.extend_from_slice(&to_bytes(&normalize_number(value))?);
    }
    Ok(output)
}

pub(super) fn printf(args: &[Value]) -> FunctionResult {
    let [
        format @ (Value::String(_) | Value::Object(_)),
        arguments @ ..,
    ] = args
    else {
        return Err(create_error("printf takes a format in quotes first"));
    };
    let mut parser = FormatParser {
        rest: &to_bytes(format)?,
        arguments,
        next_index: 0,
        is_reordered: false,
    };
    let mut output = Vec::new();
    loop {
        output.extend_from_slice(parser.take_while(|byte| byte != b'%'));
        if !parser.take_byte(b'%') {
            break;
        }
        match parser.parse_directive()? {
            Directive { verb: '%', .. } => output.push(b'%'),
            directive => output.extend(directive.format_value(parser.take_argument()?)?),
        }
        if output.len() > MAX_FUNCTION_RESULT_BYTES {
            let message = format!("printf would give over {MAX_FUNCTION_RESULT_BYTES} bytes");
            return Err(create_error(message));
        }
    }
    let (verb_count, value_count) = (parser.next_index, arguments.len());
    if !parser.is_reordered && verb_count < value_count {
        return Err(create_error(format!(
            "printf has {verb_count} verbs for {value_count} values"
        )));
    }
    Ok(values::from_text_or_bytes(output))
}

struct FormatParser<'a> {
    rest: &'a [u8],
    arguments: &'a [Value],
    next_index: usize,
    /// The format has an explicit index such as `[2]`, so it need not use every argument.
    is_reordered: bool,
}

impl<'a> FormatParser<'a> {
    fn take_while(&mut self, is_included: impl Fn(u8) -> bool) -> &'a [u8] {
        let length = self
            .rest
            .iter()
            .take_while(|byte| is_included(**byte))
            .count();
        self.rest.split_off(..length).unwrap_or_default()
    }

    fn take_byte(&mut self, expected: u8) -> bool {
        self.rest.first() == Some(&expected) && self.rest.split_off_first().is_some()
    }

    fn take_digits(&mut self) -> Option<i128> {
        let digits = self.take_while(|byte| byte.is_ascii_digit());
        let digits = str::from_utf8(digits)
            .ok()
            .filter(|digits| !digits.is_empty())?;
        Some(digits.parse().unwrap_or(i128::MAX))
    }

    fn take_argument(&mut self) -> Result<&'a Value, FuncError> {
        self.next_index += 1;
        let (position, count) = (self.next_index, self.arguments.len());
        let create_count_error = || {
            create_error(format!(
                "printf needs value {position}, but has {count} values"
            ))
        };
        self.arguments
            .get(position - 1)
            .ok_or_else(create_count_error)
    }

    fn parse_argument_index(&mut self) -> Result<(), FuncError> {
        if self.take_byte(b'[') {
            let position = self.take_digits().filter(|_| self.take_byte(b']'));
            self.next_index = position
                .and_then(|position| usize::try_from(position).ok()?.checked_sub(1))
                .ok_or_else(|| create_error("printf has an invalid index; write it as in %[1]d"))?;
            self.is_reordered = true;
        }
        Ok(())
    }

    /// Parses a width or a precision, which is digits or a `*` that takes an argument.
    fn parse_width(&mut self) -> Result<Option<i32>, FuncError> {
        self.parse_argument_index()?;
        let width = match self.take_byte(b'*') {
            true => Number::from_value(self.take_argument()?)?.to_integer(),
            false => match self.take_digits() {
                None => return Ok(None),
                digits => digits,
            },
        };
        match width.filter(|width| width.unsigned_abs() <= MAX_WIDTH.into()) {
            Some(width) => Ok(Some(width as i32)),
            None => Err(create_error(format!(
                "a width or precision of printf must be an integer of at most {MAX_WIDTH}"
            ))),
        }
    }

    fn parse_directive(&mut self) -> Result<Directive, FuncError> {
        let flags = self.take_while(|byte| b"+-# 0".contains(&byte));
        let mut flags = String::from_utf8_lossy(flags).into_owned();
        let width = self.parse_width()?.unwrap_or(0);
        flags.extend((width < 0).then_some('-'));
        let precision = match self.take_byte(b'.') {
            true => usize::try_from(self.parse_width()?.unwrap_or(0)).ok(),
            false => None,
        };
        self.parse_argument_index()?;
        let verb = self.rest.split_off_first();
        let verb = verb.ok_or_else(|| create_error("the format of printf ends in %; write %%"))?;
        Ok(Directive {
            flags,
            width: width.unsigned_abs(),
            precision,
            verb: char::from(*verb),
        })
    }
}

struct Directive {
    flags: String,
    width: u32,
    precision: Option<usize>,
    verb: char,
}

impl Directive {
    fn format_value(mut self, value: &Value) -> Result<Vec<u8>, FuncError> {
        let value = &*normalize_number(value);
        let argument = match (self.verb, value) {
            ('v', Value::Number(_)) => self.select_number_verb(value)?,
            ('x' | 'X', Value::Object(_)) => self.format_hex_bytes(&to_bytes(value)?).into(),
            ('s' | 'v', Value::Object(_)) => match String::from_utf8(to_bytes(value)?.into_owned())
            {
                Ok(text) => text.into(),
                Err(error) => return Ok(self.pad_bytes(error.into_bytes())),
            },
            ('s' | 'v' | 'q', _) | ('x' | 'X', Value::String(_)) => to_text(value)?.as_ref().into(),
            ('t', Value::Bool(_)) | ('T', _) => value.clone(),
            ('f' | 'F' | 'e' | 'E' | 'g' | 'G', _) => convert_to_float(value)?,
            (verb @ ('d' | 'x' | 'X' | 'o' | 'O' | 'b' | 'c' | 'U'), _) => {
                let integer = Number::from_value(value)?.to_integer();
                let create_type_error =
                    || create_error(format!("%{verb} needs an integer; use %.0f"));
                Number::Integer(integer.ok_or_else(create_type_error)?).into_value()?
            }
            (verb, _) => {
                return Err(create_error(format!(
                    "printf cannot format this argument with %{verb}"
                )));
            }
        };
        let width = (self.width > 0).then(|| self.width.to_string());
        let precision = self.precision.map(|precision| format!(".{precision}"));
        let (width, precision) = (width.unwrap_or_default(), precision.unwrap_or_default());
        let format = format!("%{}{width}{precision}{}", self.flags, self.verb);
        Ok(to_bytes(&funcs::printf(&[format.into(), argument])?)?.into_owned())
    }

    /// `%v` prints a number with the digits that it has in JSON, and with a precision it is `%g`.
    fn select_number_verb(&mut self, value: &Value) -> FunctionResult {
        self.flags.retain(|flag| !matches!(flag, '+' | '#'));
        let digits = to_text(value)?;
        (self.verb, self.precision) = match (self.precision, digits.split_once('.')) {
            (None, Some((_, fraction))) if !fraction.contains('e') => ('f', Some(fraction.len())),
            (None, _) => return Ok(value.clone()),
            (precision, _) => ('g', precision),
        };
        convert_to_float(value)
    }

    /// Formats `%x` of binary data, and turns the directive into `%s`, which only pads it.
    fn format_hex_bytes(&mut self, bytes: &[u8]) -> String {
        let bytes = &bytes[..bytes.len().min(self.precision.take().unwrap_or(usize::MAX))];
        let prefix = if self.flags.contains('#') { "0x" } else { "" };
        let group_length = if self.flags.contains(' ') {
            1
        } else {
            usize::MAX
        };
        let mut text = String::new();
        for group in bytes.chunks(group_length) {
            text.extend([
                if text.is_empty() { "" } else { " " },
                prefix,
                &hex::encode(group),
            ]);
        }
        if self.verb == 'X' {
            text.make_ascii_uppercase();
        }
        self.verb = 's';
        text
    }

    /// Applies the precision and the width to data that is not UTF-8, counting bytes.
    fn pad_bytes(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        bytes.truncate(self.precision.unwrap_or(usize::MAX));
        let padding_length = (self.width as usize).saturating_sub(bytes.len());
        match (self.flags.contains('-'), self.flags.contains('0')) {
            (true, _) => [bytes, vec![b' '; padding_length]].concat(),
            (false, true) => [vec![b'0'; padding_length], bytes].concat(),
            (false, false) => [vec![b' '; padding_length], bytes].concat(),
        }
    }
}

fn convert_to_float(value: &Value) -> FunctionResult {
    let float = Number::from_value(value)?.to_f64();
    Ok(Value::Number(gtmpl_ng::Number::float(float)))
}
