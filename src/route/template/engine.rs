//! Runs a rewritten template on `gtmpl`, with limits on iterations, size and run time.
//!
//! The engine writes each text node and each value in one call. A text node is a sequence of
//! `PIECE_MARKER 3;`, one for each piece, where 3 is the piece's index. A value is `PIECE_MARKER
//! 3`, followed by `=` and text, by `:` and JSON, by `#` and base64, or by `?` if it is missing.

use std::collections::HashMap;
use std::io;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use gtmpl_ng::{Context, ExecError, Func, FuncError, Limits, ParseError, Value};

use super::error::{RenderError, RenderResult, TemplateError};
use super::operands::Operand;
use super::rewrite::{
    PIECE_MARKER, PRINT_FUNCTION, RANGE_FUNCTION, READ_NUMBER_FUNCTION, RewrittenTemplate,
};
use super::{functions, values};
use crate::expr::binary::NumberFormat;
use crate::expr::{
    Datum, EVALUATION_TIMEOUT, Lookup, MAX_ITERATIONS, find_payload_error, get_lookalike_hint,
};

/// Identifies the engine's error for an operand that is [`Datum::Invalid`].
const INVALID_FIELD_MESSAGE: &str = "the operand is invalid";

/// Receives the index of a piece, and its value if the engine computed one.
type WritePiece<'a> = dyn FnMut(usize, Option<Datum<'_>>) -> RenderResult<()> + 'a;

pub(super) struct Engine {
    template: gtmpl_ng::Template,
    operands: Vec<(String, Operand)>,
}

/// Parses the original source, so that errors have the correct line and column.
pub(crate) fn check_syntax(source: &str) -> Result<(), TemplateError> {
    if !source.contains("{{") {
        return Ok(());
    }
    let mut template = create_template();
    for (name, _) in NumberFormat::list_formats() {
        template.add_func(&name, functions::read_number);
    }
    parse(source, template).map(drop)
}

fn create_template() -> gtmpl_ng::Template {
    let mut template = gtmpl_ng::Template::default();
    template.add_funcs(functions::FUNCTIONS);
    template
}

fn parse(
    source: &str,
    mut template: gtmpl_ng::Template,
) -> Result<gtmpl_ng::Template, TemplateError> {
    match template.parse(source) {
        Ok(()) => Ok(template),
        Err(ParseError::WithContext(location, description)) => Err(TemplateError::Syntax {
            hint: format_syntax_hint(&description, &template),
            description: description.to_string(),
            line: location.line,
            column: location.col,
        }),
        Err(error) => Err(TemplateError::Parse(error)),
    }
}

fn format_syntax_hint(description: &str, template: &gtmpl_ng::Template) -> String {
    let unknown = description.strip_circumfix("function ", " not defined");
    match unknown.map(|name| name.trim_matches('"')) {
        Some(name @ ("msg" | "gateway")) => format!("; write `.{name}`, with a dot first"),
        Some(name) => {
            let mut known: Vec<_> = template.funcs.keys().map(String::as_str).collect();
            known.sort_unstable();
            format!("; {}", crate::model::format_suggestion(name, known))
        }
        None if description.contains("bad character") => {
            "; access a field with such a name as in `index .msg.data \"device-id\"`".to_owned()
        }
        None => get_lookalike_hint(description)
            .unwrap_or_default()
            .to_owned(),
    }
}

impl Engine {
    pub(super) fn new(rewritten: &RewrittenTemplate) -> Result<Self, TemplateError> {
        let mut template = create_template();
        template.add_func(PRINT_FUNCTION, print_piece);
        template.add_func(READ_NUMBER_FUNCTION, functions::read_number);
        template.add_func(RANGE_FUNCTION, check_range);
        template
            .funcs
            .retain(|name, _| rewritten.source.contains(name));
        template.funcs.shrink_to_fit();
        // `EscapingWriter` limits the output size.
        template.limits = Limits::unlimited()
            .with_total_iterations(MAX_ITERATIONS)
            .with_function_output(values::MAX_FUNCTION_RESULT_BYTES)
            .with_deadline(rewritten.has_loops.then_some(EVALUATION_TIMEOUT));
        Ok(Self {
            template: parse(&rewritten.source, template)?,
            operands: rewritten
                .operands
                .iter()
                .enumerate()
                .map(|(index, operand)| (format!("p{index}"), operand.clone()))
                .collect(),
        })
    }

    pub(super) fn run(
        &self,
        lookup: &Lookup<'_, '_>,
        write_piece: &mut WritePiece<'_>,
    ) -> RenderResult<()> {
        let result = self.execute(lookup, write_piece);
        values::clear_shared_values();
        result
    }

    fn execute(
        &self,
        lookup: &Lookup<'_, '_>,
        write_piece: &mut WritePiece<'_>,
    ) -> RenderResult<()> {
        let mut root = HashMap::with_capacity(self.operands.len());
        let mut invalid_field = None;
        for (name, operand) in &self.operands {
            let create_error = |error| RenderError::UnusableField {
                path: operand.path.clone(),
                error,
            };
            let value = match operand.get_datum(lookup) {
                None => continue,
                // The engine calls a function when it reads the field, so a branch that is not
                // taken does not fail.
                Some(Datum::Invalid(error)) => {
                    invalid_field.get_or_insert_with(|| create_error(error));
                    Value::from(reject_invalid_field as Func)
                }
                Some(datum) => operand.convert_datum(datum).map_err(create_error)?,
            };
            root.insert(name.clone(), value);
        }
        let context = Context::from(Value::Map(root));
        let mut decoder = OutputDecoder {
            write_piece,
            error: None,
        };
        let result = self.template.execute(&mut decoder, &context);
        result.map_err(|error| {
            let write_error = decoder.error;
            write_error.unwrap_or_else(|| self.convert_error(error, invalid_field, lookup).into())
        })
    }

    /// If the engine failed because the payload is not JSON, the result gives the position.
    #[cold]
    fn convert_error(
        &self,
        error: ExecError,
        invalid_field: Option<RenderError>,
        lookup: &Lookup<'_, '_>,
    ) -> RenderError {
        let message = error.to_string();
        let find_invalid_payload = || {
            self.operands.iter().find_map(|(_, Operand { path, .. })| {
                Some(RenderError::UnusableField {
                    error: find_payload_error(lookup, path)?,
                    path: path.clone(),
                })
            })
        };
        let cause = match message.contains(INVALID_FIELD_MESSAGE) {
            true => invalid_field,
            false if message.contains(values::NO_FIELDS_MESSAGE) => find_invalid_payload(),
            false => None,
        };
        cause.unwrap_or(RenderError::Engine(error))
    }
}

/// The engine would iterate over the wrapper of binary data, and rejects a whole float.
fn check_range(arguments: &[Value]) -> Result<Value, FuncError> {
    match functions::expect_arguments(RANGE_FUNCTION, arguments)? {
        [value] if values::is_binary(value) => Err(values::create_error(
            "range cannot iterate over binary data; range over its `len`, and read each byte with `u8`",
        )),
        [value] => Ok(values::normalize_number(value).into_owned()),
    }
}

fn reject_invalid_field(_: &[Value]) -> Result<Value, FuncError> {
    Err(values::create_error(INVALID_FIELD_MESSAGE))
}

fn print_piece(arguments: &[Value]) -> Result<Value, FuncError> {
    let [piece, value] = functions::expect_arguments(PRINT_FUNCTION, arguments)?;
    Ok(Value::String(match value {
        Value::NoValue => format!("{PIECE_MARKER}{piece}?"),
        Value::String(text) => format!("{PIECE_MARKER}{piece}={text}"),
        other if let Some(base64) = values::as_base64(other) => {
            format!("{PIECE_MARKER}{piece}#{base64}")
        }
        other => format!("{PIECE_MARKER}{piece}:{}", values::to_json(other)?),
    }))
}

/// Decodes the engine's output into pieces.
struct OutputDecoder<'a, 'b> {
    write_piece: &'a mut WritePiece<'b>,
    /// Why a write failed. The engine would reduce it to a message.
    error: Option<Box<RenderError>>,
}

impl OutputDecoder<'_, '_> {
    fn decode_pieces(&mut self, mut rest: &str) -> RenderResult<()> {
        while !rest.is_empty() {
            let (piece, kind, tail) =
                parse_marker(rest).ok_or_else(|| Box::new(RenderError::UnmarkedOutput))?;
            let bytes;
            let (value, tail) = match kind {
                "#" => {
                    bytes = BASE64_STANDARD
                        .decode(tail)
                        .map_err(|_| RenderError::UnmarkedOutput)?;
                    (Some(Datum::Bytes(&bytes)), "")
                }
                "=" => (Some(Datum::from_text(tail)), ""),
                ":" => (Some(Datum::from_json(tail)), ""),
                _ => (None, tail),
            };
            (self.write_piece)(piece, value)?;
            rest = tail;
        }
        Ok(())
    }
}

fn parse_marker(text: &str) -> Option<(usize, &str, &str)> {
    let text = text.strip_prefix(PIECE_MARKER)?;
    let (piece, tail) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let (kind, tail) = tail.split_at_checked(1)?;
    Some((piece.parse().ok()?, kind, tail))
}

impl io::Write for OutputDecoder<'_, '_> {
    fn write(&mut self, written: &[u8]) -> io::Result<usize> {
        let text = str::from_utf8(written).map_err(io::Error::other)?;
        if let Err(error) = self.decode_pieces(text) {
            self.error = Some(error);
            return Err(io::ErrorKind::Other.into());
        }
        Ok(written.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
