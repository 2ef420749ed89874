//! Checks the references of an expression over points to the variable `gateway`.

use serde_json::Value as Json;

use crate::expr::Expression;
use crate::model::format_suggestion;

/// The variable that holds the gateway's `id` and `vars`.
pub(crate) const GATEWAY_VARIABLE: &str = "gateway";

#[derive(Debug, thiserror::Error)]
#[error("`{path}` is not defined; {suggestion}")]
pub(crate) struct UnknownFieldError {
    path: String,
    suggestion: String,
}

/// Fails if `expression` reads a field that `gateway` lacks, unless it tests for it with `has`.
pub(crate) fn check_gateway_fields(
    expression: &Expression,
    gateway: &Json,
) -> Result<(), UnknownFieldError> {
    let references = expression.references();
    let is_optional = |path: &[String]| {
        let mut tests = references.iter().filter(|it| it.is_presence_test);
        tests.any(|test| path.starts_with(&test.path))
    };
    for path in references.iter().map(|reference| &reference.path) {
        if path[0] != GATEWAY_VARIABLE || is_optional(path) {
            continue;
        }
        path[1..].iter().try_fold(gateway, |parent, name| {
            parent.get(name).ok_or_else(|| {
                let names = parent.as_object().into_iter().flat_map(|it| it.keys());
                UnknownFieldError {
                    path: path.join("."),
                    suggestion: format_suggestion(name, names.map(String::as_str)),
                }
            })
        })?;
    }
    Ok(())
}
