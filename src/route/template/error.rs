//! The errors of compiling and rendering a template.

use std::string::FromUtf8Error;

use gtmpl_ng::{ExecError, ParseError};

use crate::expr::DatumError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum TemplateError {
    #[error("a template is text of at most {max_bytes} bytes, with no NUL in it")]
    InvalidSource { max_bytes: usize },
    #[error("the template is empty; remove the key to keep the default")]
    Empty,
    /// `hint` is empty, or starts with a semicolon.
    #[error("{description}, at {line}:{column} of the template{hint}")]
    Syntax {
        description: String,
        line: usize,
        column: usize,
        hint: String,
    },
    /// A parse error without a position.
    #[error(transparent)]
    Parse(ParseError),
    #[error("the literal {literal} has an invalid escape; double a backslash, or use backquotes")]
    InvalidLiteral { literal: String },
    #[error("a piped value would become the number of decimals; write `round VALUE DECIMALS`")]
    PipedRound,
    #[error("`printf` does not escape its values; write the JSON as text around `{{{{ }}}}`")]
    JsonFromPrintf,
    /// Rendering fails with sample values, so it would fail for every event.
    #[error(transparent)]
    SampleRender(#[from] Box<RenderError>),
}

/// The error is boxed, because every write to the output returns this type.
pub(crate) type RenderResult<T> = Result<T, Box<RenderError>>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RenderError {
    /// `error` occurred while the value of `action` was written.
    #[error("in `{action}`, {error}")]
    InAction { action: String, error: Box<Self> },
    #[error(r#"the field is missing; if it is optional, add `| default "…"`"#)]
    MissingField,
    #[error(r#"the field is null; add `| default "…"`"#)]
    NullField,
    #[error("cannot use `.{}`: {error}", path.join("."))]
    UnusableField {
        path: Vec<String>,
        error: DatumError,
    },
    #[error(transparent)]
    InvalidPayload(DatumError),
    #[error("the value is a list or an object; select an element with `index`")]
    NotScalar,
    #[error(r"a value cannot follow a `\`")]
    ValueAfterBackslash,
    #[error(r#"the value is empty or holds path syntax; put it in quotes, as in `.items[id="…"]`"#)]
    InvalidPathSegment,
    #[error("the result is over its limit of {max_bytes} bytes")]
    TooLarge { max_bytes: usize },
    #[error("the template rendered an empty string")]
    Empty,
    #[error(
        "the result is not valid JSON ({0}); if it is meant to be plain text, \
         set `format = \"text\"`"
    )]
    InvalidJson(serde_json::Error),
    #[error(transparent)]
    InvalidUtf8(FromUtf8Error),
    #[error("the template engine wrote output without a piece marker")]
    UnmarkedOutput,
    #[error("{}", describe_engine_error(.0))]
    Engine(ExecError),
}

/// Omits the position, which refers to the rewritten source and not to the user's.
fn describe_engine_error(error: &ExecError) -> String {
    let structured = error.as_structured();
    structured.map_or_else(|| error.to_string(), |error| error.message.clone())
}
