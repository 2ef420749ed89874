//! Finds the points that an edit leaves unchanged, so that neither their TOML nor their JSON has to
//! be parsed into one tree.

use std::collections::HashMap;
use std::ops::Range;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::EntryName;
use super::placeholders::{OMITTED_LIST, Placeholders};
use crate::config::point_lists::{PointList, parse_point_to_json, replace_point_lists};
use crate::config::scan::{get_subslice_span, replace_spans};

/// The point lists in a submitted entry.
#[derive(Default, Deserialize)]
#[serde(default)]
struct SubmittedEntry<'a> {
    #[serde(borrow)]
    points: Option<&'a RawValue>,
    #[serde(borrow)]
    devices: HashMap<String, Option<SubmittedEntry<'a>>>,
}

#[derive(Deserialize)]
struct NamedPoint {
    /// A server's points are identified by their source.
    #[serde(alias = "source")]
    name: String,
}

/// The index ranges of consecutive points that are equal in the stored and the submitted list.
struct MatchingRange {
    stored: Range<usize>,
    submitted: Range<usize>,
}

/// Returns the config's `toml` and the `json` submitted for `entry_name`, with a placeholder in
/// both for each range of points that is equal in both.
pub(crate) fn replace_unchanged_points(
    toml: &str,
    entry_name: &EntryName,
    json: &str,
    placeholders: &mut Placeholders,
) -> (String, String) {
    // JSON with any other structure is left for the loader to reject.
    let submitted: SubmittedEntry<'_> = serde_json::from_str(json).unwrap_or_default();
    let mut json_replacements = Vec::new();
    let toml = replace_point_lists(toml, |list| {
        let submitted_list = entry_name
            .contains_path(list.path)
            .then(|| submitted.get_point_list(&list.path[2..]));
        let submitted_list = submitted_list.flatten().map(RawValue::get);
        let Some(Ok(points)) = submitted_list.map(serde_json::from_str::<Vec<&RawValue>>) else {
            let placeholder = placeholders.insert_text(list.text.to_owned()).to_string();
            if let Some(omitted_list) =
                submitted_list.filter(|it| it.trim_matches('"') == OMITTED_LIST)
            {
                json_replacements
                    .push((get_subslice_span(json, omitted_list), placeholder.clone()));
            }
            return Some(placeholder);
        };
        let points = Vec::from_iter(points.into_iter().map(RawValue::get));
        let list_replacements = find_matching_ranges(&list, &points)
            .into_iter()
            .map(|range| {
                let span = get_enclosing_span(list.text, &list.points[range.stored]);
                let placeholder = placeholders
                    .insert_text(list.text[span.clone()].to_owned())
                    .to_string();
                json_replacements.push((
                    get_enclosing_span(json, &points[range.submitted]),
                    placeholder.clone(),
                ));
                (span, placeholder)
            });
        Some(replace_spans(list.text, list_replacements))
    });
    json_replacements.sort_by_key(|(span, _)| span.start);
    // An invalid file can contain the same list twice.
    json_replacements.dedup_by(|(next, _), (last, _)| next.start < last.end);
    (toml, replace_spans(json, json_replacements))
}

impl<'a> SubmittedEntry<'a> {
    fn get_point_list(&self, path: &[String]) -> Option<&'a RawValue> {
        match path {
            [_] => self.points,
            [key, name, _] if key == "devices" => self.devices.get(name)?.as_ref()?.points,
            _ => None,
        }
    }
}

fn get_enclosing_span(text: &str, points: &[&str]) -> Range<usize> {
    get_subslice_span(text, points[0]).start..get_subslice_span(text, points[points.len() - 1]).end
}

fn find_matching_ranges(list: &PointList<'_>, submitted: &[&str]) -> Vec<MatchingRange> {
    let mut indices: HashMap<String, usize> = submitted
        .iter()
        .enumerate()
        .filter_map(|(index, point)| {
            Some((serde_json::from_str::<NamedPoint>(point).ok()?.name, index))
        })
        .collect();
    let matching_indices = list.points.iter().enumerate().filter_map(|(from, point)| {
        let point = parse_point_to_json(point)?;
        let to = indices.remove(point.get("name").or(point.get("source"))?.as_str()?)?;
        is_equal(&point, &serde_json::from_str(submitted[to]).ok()?).then_some((from, to))
    });
    let mut ranges: Vec<MatchingRange> = Vec::new();
    for (from, to) in matching_indices {
        match ranges.last_mut() {
            Some(range) if (range.stored.end, range.submitted.end) == (from, to) => {
                (range.stored.end, range.submitted.end) = (from + 1, to + 1);
            }
            _ => ranges.push(MatchingRange {
                stored: from..from + 1,
                submitted: to..to + 1,
            }),
        }
    }
    ranges
}

/// A browser serializes 1.0 as 1.
fn is_equal(stored: &Value, submitted: &Value) -> bool {
    match (stored, submitted) {
        (Value::Object(stored), Value::Object(submitted)) => {
            stored.len() == submitted.len()
                && stored.iter().all(|(key, it)| {
                    submitted
                        .get(key)
                        .is_some_and(|submitted| is_equal(it, submitted))
                })
        }
        _ if stored.is_f64() => stored.as_f64() == submitted.as_f64(),
        _ => stored == submitted,
    }
}
