//! References from an expression or a template to the fields of its variables.

use std::fmt;

use super::datum::{Datum, DatumError};

/// Finds the value at a path that starts with a variable's name.
pub(crate) type Lookup<'f, 'a> = dyn Fn(&[String]) -> Option<Datum<'a>> + 'f;

/// A variable and a path of its fields.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Reference {
    pub path: Vec<String>,
    /// Only the field's presence is tested, as by `has`.
    pub is_presence_test: bool,
}

impl Reference {
    /// Returns its index in `known`, appending it if it is new.
    pub(crate) fn find_or_insert_in(self, known: &mut Vec<Self>) -> usize {
        known
            .iter()
            .position(|existing| *existing == self)
            .unwrap_or_else(|| {
                known.push(self);
                known.len() - 1
            })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.path.join("."))
    }
}

/// Returns the path of the raw bytes if `path` is the whole payload. A binary frame may also be
/// valid JSON, and its parsed value would lack some of the bytes.
pub(crate) fn get_raw_payload_path(path: &[String]) -> Option<Vec<String>> {
    (path == ["msg", "data"]).then(|| vec!["msg".to_owned(), "bytes".to_owned()])
}

/// Returns the reason if `path` is a payload that is not JSON, and therefore has no fields.
pub(crate) fn find_payload_error(lookup: &Lookup<'_, '_>, path: &[String]) -> Option<DatumError> {
    match lookup(&[path, &[String::new()]].concat())? {
        Datum::Invalid(error) => Some(error),
        _ => None,
    }
}

/// Whether the numbers at `path` come from JSON, which has one number type. The config and the
/// delivery metadata distinguish integers from doubles.
pub(super) fn is_json_path(path: &[String]) -> bool {
    match path {
        [root, ..] if root == "gateway" => false,
        [root, field, ..] => !(root == "msg" && field == "meta"),
        _ => true,
    }
}
