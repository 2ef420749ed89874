//! The fields that are passed to the engine, each in the form that its consumer needs.

use gtmpl_ng::Value;

use super::rewrite::{KEYWORDS, Token};
use super::values::{self, Representation};
use crate::expr::binary::{NumberFormat, is_byte_function};
use crate::expr::{Datum, DatumError, Lookup, find_payload_error, get_raw_payload_path};

/// A field that is passed to the engine. The operand at index 3 is `$.p3` in the generated source.
#[derive(Clone, PartialEq)]
pub(super) struct Operand {
    pub path: Vec<String>,
    representation: Representation,
    usage: Usage,
}

#[derive(Clone, Copy, PartialEq)]
enum Usage {
    Value,
    /// It is indexed or iterated over, so a payload must be JSON.
    Collection,
    /// Numbers are read from it, so it must not be text.
    Frame,
    Digest,
}

impl Operand {
    /// `before` and `after` are the other tokens of the field's action.
    pub(super) fn new(path: &[String], before: &[Token<'_>], after: &[Token<'_>]) -> Self {
        let function = find_consumer(before, after);
        let (representation, usage) = match function {
            "sha256" | "sha256sum" => (Representation::JsonText, Usage::Digest),
            "index" => (Representation::Shared, Usage::Collection),
            "len" => (Representation::Shared, Usage::Value),
            "range" => (Representation::Tree, Usage::Collection),
            _ if NumberFormat::from_name(function).is_some() => {
                (Representation::Tree, Usage::Frame)
            }
            _ if function == "toJson" || is_byte_function(function) => {
                (Representation::JsonText, Usage::Value)
            }
            _ => (Representation::Tree, Usage::Value),
        };
        let raw_path = get_raw_payload_path(path).filter(|_| is_byte_function(function));
        Self {
            path: raw_path.unwrap_or_else(|| path.to_vec()),
            representation,
            usage,
        }
    }

    pub(super) fn get_datum<'a>(&self, lookup: &Lookup<'_, 'a>) -> Option<Datum<'a>> {
        let datum = lookup(&self.path)?;
        match (self.usage, &datum) {
            (Usage::Collection, Datum::Text(_) | Datum::Bytes(_)) => {
                Some(find_payload_error(lookup, &self.path).map_or(datum, Datum::Invalid))
            }
            (Usage::Frame, Datum::Text(_)) => Some(Datum::Invalid(DatumError::TextAsFrame)),
            // The hash of a list or an object must match what `toJson` prints next to it.
            (Usage::Digest, Datum::Json(json)) if json.starts_with(['[', '{']) => Some(datum),
            (Usage::Digest, _) => match get_raw_payload_path(&self.path) {
                Some(raw_path) => lookup(&raw_path),
                None => Some(datum),
            },
            _ => Some(datum),
        }
    }

    pub(super) fn convert_datum(&self, datum: Datum<'_>) -> Result<Value, DatumError> {
        Ok(match values::from_datum(datum, self.representation)? {
            count @ Value::Number(_) if self.usage == Usage::Collection => {
                values::normalize_number(&count).into_owned()
            }
            value => value,
        })
    }
}

/// Returns the function or keyword of which a field is the main operand, or an empty string.
fn find_consumer<'a>(before: &[Token<'a>], after: &[Token<'a>]) -> &'a str {
    let (preceding, command) = before.split_at(find_command_start(before));
    let is_piped_into = matches!(preceding, [.., Token::Other("|")]);
    let is_last = match after.first() {
        Some(Token::Other(next)) => next.starts_with(['|', ')']),
        next => next.is_none(),
    };
    match (command, after) {
        ([], [Token::Other("|"), Token::Other(name), ..]) => name,
        ([], []) if matches!(before.first(), Some(Token::Other("range"))) => "range",
        ([Token::Other("index")], _) => "index",
        ([Token::Other(name), ..], _) if is_last && !is_piped_into && *name != "index" => name,
        _ => "",
    }
}

/// Returns the index of the first token of the command that `tokens` end in.
fn find_command_start(tokens: &[Token<'_>]) -> usize {
    let mut depth = 0_usize;
    let boundary = tokens.iter().rposition(|token| {
        let Token::Other(token) = token else {
            return false;
        };
        match *token {
            "(" if depth > 0 => depth -= 1,
            _ if token.starts_with(')') => depth += 1,
            "(" | "|" | ":=" | "=" => return depth == 0,
            _ => return KEYWORDS.contains(token),
        }
        false
    });
    boundary.map_or(0, |index| index + 1)
}
