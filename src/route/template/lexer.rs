//! Splits a template into text and actions. It accepts any input, and leaves errors to the engine.

pub(super) enum Segment<'a> {
    /// Without the whitespace that `{{-` and `-}}` trim.
    Text(&'a str),
    /// The action's tokens; a comment has none. A `)` token includes the fields that follow it.
    Action(Vec<&'a str>),
}

pub(crate) fn split_segments(mut rest: &str) -> Vec<Segment<'_>> {
    let mut segments = Vec::new();
    while let Some((mut text, action)) = rest.split_once("{{") {
        rest = action;
        if let Some(after) = rest.strip_prefix('-').filter(|s| s.starts_with(is_space)) {
            (text, rest) = (text.trim_end_matches(is_space), after);
        }
        segments.push(Segment::Text(text));
        segments.push(Segment::Action(read_tokens(&mut rest)));
    }
    segments.push(Segment::Text(rest));
    segments
}

fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\r' | '\n')
}

/// Returns the tokens of an action, and advances `rest` past its end.
fn read_tokens<'a>(rest: &mut &'a str) -> Vec<&'a str> {
    let mut tokens = Vec::new();
    loop {
        *rest = rest.trim_start_matches(is_space);
        if let Some(after) = rest.strip_prefix("-}}") {
            *rest = after.trim_start_matches(is_space);
            return tokens;
        }
        if let Some(after) = rest.strip_prefix("}}").or(rest.is_empty().then_some("")) {
            *rest = after;
            return tokens;
        }
        let (token, after) = rest.split_at(measure_token(rest).unwrap_or(rest.len()));
        *rest = after;
        if !token.starts_with("/*") {
            tokens.push(token);
        }
    }
}

fn measure_token(text: &str) -> Option<usize> {
    let first = text.chars().next()?;
    let tail = &text[first.len_utf8()..];
    let mut escaped = false;
    let tail_length = match first {
        '(' | '|' | '=' => 0,
        ':' => usize::from(tail.starts_with('=')),
        '/' => tail.find("*/")? + 2,
        '`' => tail.find('`')? + 1,
        '"' | '\'' => {
            1 + tail.find(|c| {
                let closes = c == first && !escaped;
                escaped = c == '\\' && !escaped;
                closes
            })?
        }
        _ => tail.find(|c| is_space(c) || "()|:=}\"`".contains(c))?,
    };
    Some(first.len_utf8() + tail_length)
}
