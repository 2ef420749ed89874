//! Splits a template into pieces for the `EscapingWriter`, and generates a source for the engine
//! that prints only the indexes of those pieces and the values that it computed.

use super::lexer::{Segment, split_segments};
use super::literals::convert_literal;
use super::operands::Operand;
use crate::expr::Reference;
use crate::expr::binary::NumberFormat;

/// Precedes each piece index in the engine's output.
pub(crate) const PIECE_MARKER: char = '\u{1}';
/// The function that is appended to each action whose value the engine computes.
pub(crate) const PRINT_FUNCTION: &str = "printPiece";
/// The function that implements every [`NumberFormat`]. It takes the format's name first.
pub(crate) const READ_NUMBER_FUNCTION: &str = "readNumber";
/// The function that is appended to the pipeline of a `range`.
pub(crate) const RANGE_FUNCTION: &str = "checkRange";

pub(super) const KEYWORDS: [&str; 10] = [
    "if", "else", "end", "range", "with", "define", "block", "template", "break", "continue",
];

pub(super) enum Piece {
    Literal(String),
    /// A field, identified by its index in `references`.
    Field(usize, ActionStyle),
    Evaluated(ActionStyle),
}

impl Piece {
    pub(crate) fn literal(&self) -> Option<&str> {
        match self {
            Self::Literal(text) => Some(text),
            _ => None,
        }
    }
}

pub(super) struct ActionStyle {
    /// The action as written, for errors.
    pub label: String,
    pub encoding: Encoding,
    /// The value may span several levels of a topic or a path.
    pub is_multi_level: bool,
}

/// The encoding that the last function of an action has applied to its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    None,
    Json,
    Printf,
}

/// Whether `.` and `$` still refer to the root, which holds `msg` and `gateway`.
#[derive(Clone, Copy)]
struct Scope {
    dot: bool,
    dollar: bool,
}

#[derive(Default)]
pub(super) struct RewrittenTemplate {
    pub pieces: Vec<Piece>,
    pub references: Vec<Reference>,
    pub operands: Vec<Operand>,
    pub source: String,
    pub needs_engine: bool,
    pub has_loops: bool,
    scopes: Vec<Scope>,
}

pub(super) enum Token<'a> {
    Field(Vec<String>),
    Other(&'a str),
}

impl From<&str> for RewrittenTemplate {
    fn from(source: &str) -> Self {
        let mut rewritten = Self::default();
        for segment in split_segments(source) {
            match segment {
                Segment::Text("") => {}
                Segment::Text(text) => rewritten.add_piece(Piece::Literal(text.to_owned())),
                Segment::Action(tokens) => rewritten.rewrite_action(&tokens),
            }
        }
        rewritten
    }
}

impl RewrittenTemplate {
    fn add_piece(&mut self, piece: Piece) {
        self.source += &format!("{PIECE_MARKER}{};", self.pieces.len());
        self.pieces.push(piece);
    }

    fn rewrite_action(&mut self, raw_tokens: &[&str]) {
        let Some(first) = raw_tokens.first() else {
            return;
        };
        if *first == "else" {
            // An `else` branch is evaluated in the enclosing scope.
            self.scopes.pop();
        }
        let tokens = self.find_fields(raw_tokens);
        if KEYWORDS.contains(first) || matches!(raw_tokens, [_, ":=" | "=", ..]) {
            // A function call would copy the collection, and a field of JSON is never binary.
            let is_json_field = matches!(&tokens[..], [_, Token::Field(path)] | [.., Token::Other(":="), Token::Field(path)] if *path != ["msg", "bytes"]);
            let mut action = self.format_for_engine(tokens);
            if *first == "range" && !is_json_field {
                action += &format!(" | {RANGE_FUNCTION}");
            }
            self.source += &format!("{{{{{action}}}}}");
            return self.update_scope(raw_tokens);
        }
        let style = determine_style(raw_tokens, &tokens);
        match &tokens[..] {
            [Token::Field(path)]
            | [Token::Other("toJson" | "levels"), Token::Field(path)]
            | [
                Token::Field(path),
                Token::Other("|"),
                Token::Other("toJson" | "levels"),
            ] => {
                let reference = self.add_reference(path.clone(), false);
                self.add_piece(Piece::Field(reference, style));
            }
            _ => {
                let (action, piece) = (self.format_for_engine(tokens), self.pieces.len());
                self.source += &format!("{{{{{action} | {PRINT_FUNCTION} {piece}}}}}");
                self.pieces.push(Piece::Evaluated(style));
            }
        }
    }

    fn get_current_scope(&self) -> Scope {
        *self.scopes.last().unwrap_or(&Scope {
            dot: true,
            dollar: true,
        })
    }

    fn update_scope(&mut self, tokens: &[&str]) {
        self.has_loops |= matches!(tokens, ["range" | "template" | "block", ..]);
        let enclosing = self.get_current_scope();
        let (dot, dollar) = match tokens {
            ["range" | "with", ..] => (false, enclosing.dollar),
            ["if" | "else", ..] => (enclosing.dot, enclosing.dollar),
            ["define" | "block", ..] => (false, false),
            ["end"] => return self.scopes.truncate(self.scopes.len().saturating_sub(1)),
            _ => return,
        };
        self.scopes.push(Scope { dot, dollar });
    }

    /// Resolves field paths, and folds `index .msg.data "device-id"` into a single path.
    fn find_fields<'a>(&self, raw_tokens: &[&'a str]) -> Vec<Token<'a>> {
        let mut tokens = Vec::new();
        let mut rest = raw_tokens;
        while let [token, tail @ ..] = rest {
            rest = tail;
            let Some(mut path) = self.parse_field_path(token) else {
                tokens.push(Token::Other(token));
                continue;
            };
            if matches!(tokens[..], [.., Token::Other("index")]) {
                while let Some(name) = rest.first().and_then(|token| parse_unescaped_string(token))
                {
                    path.push(name.to_owned());
                    rest = &rest[1..];
                }
                let is_piped_into = matches!(tokens[..], [.., Token::Other("|"), _]);
                if !is_piped_into && rest.first().is_none_or(|next| next.starts_with(['|', ')'])) {
                    tokens.pop();
                }
            }
            tokens.push(Token::Field(path));
        }
        tokens
    }

    fn parse_field_path(&self, token: &str) -> Option<Vec<String>> {
        let Scope { dot, dollar } = self.get_current_scope();
        let fields = match token.strip_prefix('$') {
            Some(fields) if dollar => fields,
            None if dot => token,
            _ => return None,
        };
        match fields {
            "" | "." => Some(Vec::new()),
            _ => fields
                .strip_prefix('.')
                .filter(|fields| !fields.starts_with(|c: char| c.is_ascii_digit()))
                .map(|fields| fields.split('.').map(str::to_owned).collect()),
        }
    }

    fn add_reference(&mut self, path: Vec<String>, is_presence_test: bool) -> usize {
        Reference {
            path,
            is_presence_test,
        }
        .find_or_insert_in(&mut self.references)
    }

    fn format_for_engine(&mut self, tokens: Vec<Token<'_>>) -> String {
        self.needs_engine = true;
        let mut rewritten = Vec::new();
        for (index, token) in tokens.iter().enumerate() {
            rewritten.push(match token {
                Token::Other(name) if NumberFormat::from_name(name).is_some() => {
                    format!("{READ_NUMBER_FUNCTION} \"{name}\"")
                }
                Token::Other(token) => convert_literal(token).into_owned(),
                Token::Field(path) => {
                    self.add_operand(Operand::new(path, &tokens[..index], &tokens[index + 1..]))
                }
            });
        }
        rewritten.join(" ")
    }

    fn add_operand(&mut self, operand: Operand) -> String {
        self.add_reference(operand.path.clone(), true);
        let known = self.operands.iter().position(|known| *known == operand);
        let index = known.unwrap_or(self.operands.len());
        self.operands.extend(known.is_none().then_some(operand));
        format!("$.p{index}")
    }
}

fn parse_unescaped_string(token: &str) -> Option<&str> {
    let text = token.strip_circumfix(['"', '`'], ['"', '`'])?;
    (!text.contains('\\')).then_some(text)
}

fn determine_style(raw_tokens: &[&str], tokens: &[Token<'_>]) -> ActionStyle {
    let last_function = find_last_function(raw_tokens);
    // The subject and the topic consist of levels, and the operator controls the variables.
    let may_span_levels = |token: &Token<'_>| match token {
        Token::Field(path) => {
            let path: Vec<_> = path.iter().map(String::as_str).collect();
            matches!(
                path[..],
                ["msg", "subject" | "topic"] | ["gateway", "vars", ..]
            )
        }
        Token::Other(token) => !token.starts_with(['.', '$']),
    };
    ActionStyle {
        label: format!("{{{{ {} }}}}", raw_tokens.join(" ")),
        encoding: match last_function {
            "toJson" | "quote" => Encoding::Json,
            "printf" => Encoding::Printf,
            _ => Encoding::None,
        },
        is_multi_level: last_function == "levels" || tokens.iter().all(may_span_levels),
    }
}

/// The first token of the pipeline's last command.
fn find_last_function<'a>(tokens: &[&'a str]) -> &'a str {
    let (mut depth, mut start) = (0, 0);
    for (index, token) in tokens.iter().enumerate() {
        match token.as_bytes() {
            b"(" => depth += 1,
            [b')', ..] => depth -= 1,
            b"|" if depth == 0 => start = index + 1,
            _ => {}
        }
    }
    tokens.get(start).unwrap_or(&"")
}
