//! CSV that a spreadsheet opens with the right encoding, and without evaluating any cell.

use serde_json::Value;

pub(crate) fn create_csv_writer() -> csv::Writer<Vec<u8>> {
    // Without a byte order mark, Excel decodes non-ASCII text such as `°C` incorrectly.
    csv::Writer::from_writer("\u{feff}".as_bytes().to_vec())
}

pub(crate) fn finish_csv(writer: csv::Writer<Vec<u8>>) -> csv::Result<Vec<u8>> {
    writer
        .into_inner()
        .map_err(|error| error.into_error().into())
}

/// Prefixes text that could be read as a formula with an apostrophe. Null is an empty cell.
pub(crate) fn format_cell(value: Value) -> String {
    match value {
        Value::String(text)
            if text.trim_start().starts_with(['=', '+', '-', '@', '\''])
                || text.starts_with(['\t', '\r']) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}
