//! The errors of validating and running a route.

use std::fmt::Display;

use super::aggregate::PayloadError;
use super::split::SplitError;
use super::template::RenderError;
use crate::expr::{CompileError, EvalError};

/// Failure reasons go to logs and the status, and a library's error may quote a whole payload.
const MAX_REASON_BYTES: usize = 400;

/// An invalid value in `[routes.NAME]`. The caller reports it with the value's key.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RouteConfigError {
    #[error("`{name}` is named twice; remove one")]
    DuplicateName { name: String },
    #[error("`{name}` is ambiguous: it names both an input and a route; rename one of them")]
    AmbiguousSource { name: String },
    #[error("`{name}` is ambiguous: it names both an input and an output; rename one of them")]
    AmbiguousDestination { name: String },
    #[error("unknown input or route `{name}`; {suggestion}")]
    UnknownSource { name: String, suggestion: String },
    #[error("unknown output `{name}`; {suggestion}")]
    UnknownDestination { name: String, suggestion: String },
    #[error("the input `{name}` does not accept messages; add an output for its server")]
    InputAsDestination { name: String },
    #[error("`{name}` is a route; to chain them, name this route in its `from`")]
    RouteAsDestination { name: String },
    #[error("`{name}` is not a header name; use letters, digits and `-`, with no wildcards")]
    InvalidHeaderName { name: String },
    #[error("the gateway sets `{name}` itself; remove it here")]
    ReservedHeaderName { name: String },
    #[error("`{path}` has no fields")]
    FieldOfScalar { path: String },
    #[error("unknown field `{path}` (the payload's fields are under `msg.data`); {suggestion}")]
    UnknownField { path: String, suggestion: String },
    #[error("a condition is CEL, not a template: write `msg.data.level > 3`")]
    TemplateAsCondition,
    #[error("`split` is CEL, not a template: write `msg.data.readings`")]
    TemplateAsList,
    #[error("the condition is not a boolean; compare it with a value, as in `… == 1`")]
    ConditionNotBoolean,
    #[error(transparent)]
    Expression(#[from] CompileError),
}

/// Why a route failed on one event. The message starts with the key that failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum RuleError {
    #[error("split: {}", sanitize_reason(.0))]
    Split(Box<SplitError>),
    #[error("when: {}", sanitize_reason(.0))]
    Condition(Box<EvalError>),
    #[error("{key}: {}", sanitize_reason(error))]
    Template {
        key: &'static str,
        error: Box<RenderError>,
    },
    #[error("headers.{name}: {}", sanitize_reason(error))]
    Header {
        name: Box<str>,
        error: Box<RenderError>,
    },
    #[error("aggregate: {0}")]
    Aggregate(#[from] PayloadError),
    /// A dead-letter retry reached a route that sends commands.
    #[error("a command is never replayed; send it again from its source")]
    CommandReplay,
}

impl From<SplitError> for RuleError {
    fn from(error: SplitError) -> Self {
        Self::Split(Box::new(error))
    }
}

/// Formats `error` as one line of at most [`MAX_REASON_BYTES`].
fn sanitize_reason(error: &dyn Display) -> String {
    let reason = error.to_string();
    reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].replace(char::is_control, " ")
}
