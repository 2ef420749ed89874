//! Defers the parsing of point lists, because a TOML parse tree takes fifty times the size of its
//! text.

use super::scan::{Element, get_subslice_span, has_path_prefix, replace_spans, scan_toml};

/// The total size of the lists that are parsed with the document, where an error has an exact
/// column.
const MAX_EAGER_PARSE_BYTES: usize = 32 * 1024;

/// An inline list of points.
pub(crate) struct PointList<'a> {
    pub path: &'a [String],
    pub text: &'a str,
    pub points: &'a [&'a str],
}

/// Parses one element of a point list.
pub(crate) fn parse_point_to_json(point: &str) -> Option<serde_json::Value> {
    let parser = toml::de::ValueDeserializer::parse(point).ok()?;
    serde::Deserialize::deserialize(parser).ok()
}

/// Returns `text` with each point list replaced by the result of `replace`, unless that is `None`.
pub(crate) fn replace_point_lists(
    text: &str,
    mut replace: impl FnMut(PointList<'_>) -> Option<String>,
) -> String {
    let (mut replaced, mut copied_bytes, mut points) = (String::new(), 0, Vec::new());
    scan_toml(text, &mut |element, path, span| {
        let is_points = path.last().is_some_and(|key| key == "points")
            && (path.len() == 1
                || has_path_prefix(path, &["inputs"])
                || has_path_prefix(path, &["servers"])
                || has_path_prefix(path, &["profiles"]));
        match element {
            Element::Table if is_points => points.push((span.start, &text[span])),
            Element::List if is_points => {
                let contained = points.drain(..).filter(|(start, _)| span.contains(start));
                let points: Vec<&str> = contained.map(|(_, point)| point).collect();
                let list = PointList {
                    path,
                    text: &text[span.clone()],
                    points: &points,
                };
                if !points.is_empty()
                    && span.start >= copied_bytes
                    && let Some(replacement) = replace(list)
                {
                    replaced.extend([&text[copied_bytes..span.start], &replacement]);
                    copied_bytes = span.end;
                }
            }
            _ => {}
        }
    });
    replaced + &text[copied_bytes..]
}

/// Quotes each point of a large config as a string, which is parsed later, one point at a time.
/// Line numbers are preserved.
pub(super) fn defer_points(text: &str) -> String {
    let mut remaining_bytes = MAX_EAGER_PARSE_BYTES;
    replace_point_lists(text, |list| {
        if let Some(new_remaining_bytes) = remaining_bytes.checked_sub(list.text.len()) {
            remaining_bytes = new_remaining_bytes;
            return None;
        }
        // Variables are expanded in parsed values, never in text, so a point that has one is not
        // deferred.
        let deferrable = list
            .points
            .iter()
            .filter(|it| !it.contains("${") && !it.contains("'''"));
        let quoted = deferrable.map(|point| {
            (
                get_subslice_span(list.text, point),
                format!("'''{point}'''"),
            )
        });
        Some(replace_spans(list.text, quoted))
    })
}
