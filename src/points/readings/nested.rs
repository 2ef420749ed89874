//! Flattens the lists and nested objects of a payload into readings that are named by their paths.

use std::fmt::NumBuffer;

use indexmap::IndexMap;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{JsonReading, Readings, parse_reading, visit_members};

/// Joins the keys and list indexes of a path, as in `ENERGY/Power` and `phases/0`.
pub(crate) const PATH_SEPARATOR: char = '/';
/// The levels of lists and objects in one top-level field. Each level parses its text again.
const MAX_DEPTH: usize = 8;
/// A key can contain any number of separators, and each prefix costs a lookup of its whole text.
const MAX_PREFIX_COUNT: usize = 64;
const MAX_VALUE_COUNT: usize = 4096;
/// For all paths of one payload. A long key is repeated in the path of each value below it.
const MAX_TOTAL_PATH_BYTES: usize = 256 * 1024;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum FlattenError {
    #[error("a field has more than {MAX_DEPTH} levels of lists and objects")]
    TooDeep,
    #[error("the lists and nested objects have more than {MAX_VALUE_COUNT} values")]
    TooManyValues,
    #[error("the names of the nested values have more than {MAX_TOTAL_PATH_BYTES} bytes in total")]
    PathsTooLong,
    #[error("two values have the name `{0}`")]
    DuplicateName(String),
}

impl FlattenError {
    fn from_duplicate_name(name: &str) -> Self {
        Self::DuplicateName(name[..name.floor_char_boundary(100)].to_owned())
    }
}

/// `path` and then each of its parents from the nearest, up to `MAX_PREFIX_COUNT` in all.
pub(crate) fn list_path_prefixes(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| Some(path.rsplit_once(PATH_SEPARATOR)?.0))
        .take(MAX_PREFIX_COUNT)
}

#[derive(Default)]
struct NestedReadings<'a> {
    by_path: IndexMap<Box<str>, JsonReading<'a>>,
    total_path_bytes: usize,
    /// The path of the value that is being added.
    path: String,
    error: Option<FlattenError>,
}

impl<'a> Readings<'a> {
    /// Calls `visit` with each top-level reading, and then with each value in a list or a nested
    /// object. Returns whether there was such a value. After an error, none has been visited.
    pub(crate) fn visit_flattened(
        &self,
        visit: impl FnMut(&str, JsonReading<'a>),
    ) -> Result<bool, FlattenError> {
        self.visit_selected_fields(|_| true, visit)
    }

    /// As [`Self::visit_flattened`], but skips each list or object for whose path
    /// `is_selected` returns `false`.
    pub(crate) fn visit_selected_fields(
        &self,
        is_selected: impl Fn(&str) -> bool,
        mut visit: impl FnMut(&str, JsonReading<'a>),
    ) -> Result<bool, FlattenError> {
        let mut nested = None::<NestedReadings>;
        self.visit_top_level(&mut visit, |name, json| {
            (nested.get_or_insert_default()).add_value(name, json, 0, &is_selected);
        });
        let Some(nested) = nested else {
            return Ok(false);
        };
        let readings = nested.into_readings(self)?;
        let has_nested_values = !readings.is_empty();
        for (path, reading) in readings {
            visit(&path, reading);
        }
        Ok(has_nested_values)
    }
}

impl<'a> NestedReadings<'a> {
    /// `key` is relative to `self.path`, and `depth` is 0 for a top-level field.
    fn add_value(
        &mut self,
        key: &str,
        json: &'a str,
        depth: usize,
        is_selected: &dyn Fn(&str) -> bool,
    ) {
        if self.error.is_some() {
            return;
        }
        let parent_length = self.path.len();
        if depth > 0 {
            self.path.push(PATH_SEPARATOR);
        }
        self.path.push_str(key);
        match parse_reading(json) {
            Some(reading) => self.error = self.insert_reading(reading).err(),
            None if !is_selected(&self.path) => {}
            None if depth == MAX_DEPTH => self.error = Some(FlattenError::TooDeep),
            None => {
                let add_child = |key: &str, json| self.add_value(key, json, depth + 1, is_selected);
                match json.starts_with('{') {
                    true => visit_members(json, add_child),
                    false => visit_elements(json, add_child),
                }
            }
        }
        self.path.truncate(parent_length);
    }

    fn insert_reading(&mut self, reading: JsonReading<'a>) -> Result<(), FlattenError> {
        self.total_path_bytes += self.path.len();
        if self.by_path.len() == MAX_VALUE_COUNT {
            return Err(FlattenError::TooManyValues);
        }
        if self.total_path_bytes > MAX_TOTAL_PATH_BYTES {
            return Err(FlattenError::PathsTooLong);
        }
        match self.by_path.insert(self.path.as_str().into(), reading) {
            Some(_) => Err(FlattenError::from_duplicate_name(&self.path)),
            None => Ok(()),
        }
    }

    /// Also fails if a top-level reading of `payload` has one of the paths as its name.
    fn into_readings(
        mut self,
        payload: &Readings<'a>,
    ) -> Result<IndexMap<Box<str>, JsonReading<'a>>, FlattenError> {
        payload.visit(|name, _| {
            if self.error.is_none() && self.by_path.contains_key(name) {
                self.error = Some(FlattenError::from_duplicate_name(name));
            }
        });
        self.error.map_or(Ok(self.by_path), Err)
    }
}

/// Calls `visit` with the decimal index and the JSON text of each element of the list `json`.
fn visit_elements<'a>(json: &'a str, visit: impl FnMut(&str, &'a str)) {
    struct ElementVisitor<F>(F);

    impl<'a, F: FnMut(&str, &'a str)> Visitor<'a> for ElementVisitor<F> {
        type Value = ();

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'a>>(mut self, mut elements: A) -> Result<(), A::Error> {
            let mut index = 0_usize;
            while let Some(element) = elements.next_element::<&RawValue>()? {
                self.0(index.format_into(&mut NumBuffer::new()), element.get());
                index += 1;
            }
            Ok(())
        }
    }

    let _ = serde_json::Deserializer::from_str(json).deserialize_seq(ElementVisitor(visit));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn list_names(payload: &str) -> Result<Vec<String>, FlattenError> {
        let mut names = Vec::new();
        let readings = Readings::parse(payload.as_bytes()).unwrap();
        readings.visit_flattened(|name, _| names.push(name.to_owned()))?;
        Ok(names)
    }

    #[test]
    fn a_nested_value_is_named_by_its_path() {
        let object = r#"{"a": {"b\u00b0": [ 1, {"c": null}, [] ], "d": {}}, "a_b": 2, "": [3]}"#;
        assert_eq!(
            list_names(object).unwrap(),
            ["a_b", "a/b°/0", "a/b°/1/c", "/0"]
        );
        let event = r#"{"device":"d","values":{"m":[[1],[2]],"n":3},"bad":{"t":"timeout"}}"#;
        assert_eq!(list_names(event).unwrap(), ["n", "t", "m/0/0", "m/1/0"]);
        assert_eq!(list_names("[1]").unwrap(), [""; 0]);
    }

    #[test]
    fn two_values_with_one_name_are_an_error() {
        for payload in [
            r#"{"a/b/c":1,"a":{"b":{"c":2}}}"#,
            r#"{"a":{"b":{"c":2}},"a/b/c":1}"#,
            r#"{"a/b":{"c":1},"a":{"b/c":2,"d":3}}"#,
            r#"{"device":"d","values":{"a":{"b/c":1}},"bad":{"a/b/c":"timeout"}}"#,
        ] {
            let expected = FlattenError::DuplicateName("a/b/c".into());
            assert_eq!(list_names(payload), Err(expected), "{payload}");
        }
    }

    #[test]
    fn the_prefixes_of_a_path_are_limited_in_number() {
        assert!(list_path_prefixes("a/b/0").eq(["a/b/0", "a/b", "a"]));
        assert_eq!(list_path_prefixes(&"/".repeat(500_000)).count(), 64);
    }

    #[test]
    fn each_limit_is_inclusive() {
        let count_names = |payload: String| list_names(&payload).map(|names| names.len());
        let format_levels =
            |depth| format!(r#"{{"a":{}1{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert_eq!(count_names(format_levels(8)), Ok(1));
        for depth in [9, 100_000] {
            assert_eq!(
                count_names(format_levels(depth)),
                Err(FlattenError::TooDeep)
            );
        }
        let format_list = |count| json!({ "a": vec![0; count] }).to_string();
        assert_eq!(count_names(format_list(4096)), Ok(4096));
        assert_eq!(
            count_names(format_list(4097)),
            Err(FlattenError::TooManyValues)
        );
        let format_key = |length| json!({ "k".repeat(length): [0, 0] }).to_string();
        assert_eq!(count_names(format_key(128 * 1024 - 2)), Ok(2));
        assert_eq!(
            count_names(format_key(128 * 1024 - 1)),
            Err(FlattenError::PathsTooLong)
        );
    }
}
