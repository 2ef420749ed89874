//! Go's string and character literals. The engine unescapes raw strings, lacks `\a`, `\v` and octal
//! escapes, and misreads text that follows `\x`, `\u` or `\U`, so they are decoded here.

use std::borrow::Cow;

use super::error::TemplateError;
use super::lexer::{Segment, split_segments};

/// Replaces each literal that has a backslash with a placeholder of the same length, so that the
/// engine can check the syntax and report the original positions.
pub(super) fn mask_escapes(source: &str) -> Result<String, TemplateError> {
    let mut masked = source.to_owned();
    for segment in split_segments(source) {
        let Segment::Action(tokens) = segment else {
            continue;
        };
        for token in tokens.into_iter().filter(|token| token.contains('\\')) {
            let Some((quote, contents)) = split_literal(token) else {
                continue;
            };
            decode_contents(quote, contents).ok_or_else(|| TemplateError::InvalidLiteral {
                literal: token.to_owned(),
            })?;
            let placeholder = match quote {
                '\'' => "0".repeat(token.len()),
                _ => format!("{quote}{}{quote}", contents.replace(['\\', quote], "_")),
            };
            let start = token.as_ptr().addr() - source.as_ptr().addr();
            masked.replace_range(start..start + token.len(), &placeholder);
        }
    }
    Ok(masked)
}

/// Rewrites a literal in a form that the engine reads correctly. Other tokens are unchanged.
pub(super) fn convert_literal(token: &str) -> Cow<'_, str> {
    match split_literal(token).and_then(|(quote, contents)| decode_contents(quote, contents)) {
        None => token.into(),
        Some(Literal::Character(code)) => code.to_string().into(),
        Some(Literal::String(bytes)) => match str::from_utf8(&bytes) {
            // The engine takes the closing quote after `\\` for an escaped one.
            Ok(text) if !text.ends_with('\\') => {
                let escaped = text.replace('\\', r"\\").replace('"', r#"\""#);
                format!("\"{}\"", escaped.replace('\n', r"\n").replace('\r', r"\r")).into()
            }
            _ => format!("(hexdec \"{}\")", hex::encode(&bytes)).into(),
        },
    }
}

enum Literal {
    String(Vec<u8>),
    Character(u32),
}

fn split_literal(token: &str) -> Option<(char, &str)> {
    let quote = token.chars().next().filter(|c| "\"'`".contains(*c))?;
    Some((quote, token.strip_circumfix(quote, quote)?))
}

fn decode_contents(quote: char, contents: &str) -> Option<Literal> {
    match quote {
        '`' => Some(Literal::String(contents.replace('\r', "").into_bytes())),
        '"' => unescape_string(contents).map(Literal::String),
        _ => Some(Literal::Character(match &unescape_string(contents)?[..] {
            [byte] => (*byte).into(),
            bytes => str::from_utf8(bytes).ok()?.parse::<char>().ok()?.into(),
        })),
    }
}

fn unescape_string(mut rest: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some((text, escape)) = rest.split_once('\\') {
        bytes.extend(text.bytes());
        let (kind, tail) = escape.split_at_checked(1)?;
        let (code, tail) = match kind {
            "\\" | "\"" | "'" => (kind.as_bytes()[0].into(), tail),
            "x" => parse_digits(tail, 2, 16)?,
            "u" => parse_digits(tail, 4, 16)?,
            "U" => parse_digits(tail, 8, 16)?,
            "0" | "1" | "2" | "3" => parse_digits(escape, 3, 8)?,
            // These letters name the consecutive control characters from BEL to CR.
            _ => ("abtnvfr".find(kind)? as u32 + 0x07, tail),
        };
        match kind {
            "u" | "U" => bytes.extend(char::from_u32(code)?.to_string().bytes()),
            _ => bytes.push(code as u8),
        }
        rest = tail;
    }
    bytes.extend(rest.bytes());
    Some(bytes)
}

fn parse_digits(text: &str, digit_count: usize, radix: u32) -> Option<(u32, &str)> {
    let (digits, tail) = text.split_at_checked(digit_count)?;
    let code = u32::from_str_radix(digits, radix).ok()?;
    (!digits.starts_with('+')).then_some((code, tail))
}
