//! One table of a config, deserialized into structs with each error attributed to its key.

use std::ops::Range;

use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue};

use super::value_error::{explain_error, find_in_table, replace_span};
use crate::model::{
    ConfigIssues, ConfigPath, PathSegment, describe_unknown, get_field_names, rewrite_serde_message,
};

/// Each error costs one more pass over the table.
const MAX_ERRORS: usize = 20;

#[derive(Clone)]
pub struct ConfigTable<'toml> {
    path: ConfigPath,
    table: &'toml DeTable<'toml>,
    known_keys: Vec<&'static str>,
}

impl<'toml> ConfigTable<'toml> {
    pub fn new(key: ConfigPath, table: &'toml DeTable<'toml>) -> Self {
        Self {
            path: key,
            table,
            known_keys: Vec::new(),
        }
    }

    pub fn path(&self) -> &ConfigPath {
        &self.path
    }

    pub fn table(&self) -> &'toml DeTable<'toml> {
        self.table
    }

    /// Marks `keys` as valid although no struct reads them.
    pub fn allow_keys(&mut self, keys: &[&'static str]) {
        self.known_keys.extend(keys);
    }

    /// Deserializes the whole table as one struct.
    pub fn parse<T: DeserializeOwned>(self, issues: &mut ConfigIssues) -> Option<T> {
        self.parse_keys(get_field_names::<T>(), issues)
    }

    /// Reads the keys that the struct `T` has, and leaves the others for another struct.
    pub fn parse_fields<T: DeserializeOwned>(&mut self, issues: &mut ConfigIssues) -> Option<T> {
        self.parse_selected_fields(get_field_names::<T>(), issues)
    }

    /// As [`Self::parse`], for a `T` whose `keys` cannot be derived from its fields.
    pub(super) fn parse_keys<T: DeserializeOwned>(
        mut self,
        keys: &[&'static str],
        issues: &mut ConfigIssues,
    ) -> Option<T> {
        let parsed = self.parse_selected_fields(keys, issues);
        self.report_unknown_keys(issues);
        parsed
    }

    /// Reads a connector's connection keys from the `shared` table, or else from this one.
    pub(super) fn parse_connection<T: DeserializeOwned>(
        &mut self,
        shared_table: Option<Self>,
        issues: &mut ConfigIssues,
    ) -> Option<T> {
        match shared_table {
            // Its errors are reported once, by `ConnectorFactory::check_connection`.
            Some(mut shared_table) => shared_table.parse_fields(&mut ConfigIssues::default()),
            None => self.parse_fields(issues),
        }
    }

    fn parse_selected_fields<T: DeserializeOwned>(
        &mut self,
        fields: &[&'static str],
        issues: &mut ConfigIssues,
    ) -> Option<T> {
        self.allow_keys(fields);
        let mut parsed = None;
        self.collect_errors(fields, issues, &mut |value| {
            parsed = Some(T::deserialize(value.into_deserializer())?);
            Ok(())
        })?;
        parsed
    }

    /// Reports the keys that no struct has read.
    pub fn report_unknown_keys(self, issues: &mut ConfigIssues) {
        for name in self.table.keys().map(|name| name.get_ref().as_ref()) {
            if !self.known_keys.contains(&name) {
                issues.add_error(
                    self.path.join(name),
                    describe_unknown("key", name, self.known_keys.clone()),
                );
            }
        }
    }

    /// Serde stops at the first error, so each invalid entry is removed to reach the next error.
    fn collect_errors(
        &self,
        fields: &[&str],
        issues: &mut ConfigIssues,
        read: &mut dyn FnMut(Spanned<DeValue<'toml>>) -> Result<(), toml::de::Error>,
    ) -> Option<()> {
        let mut invalid_spans: Vec<Range<usize>> = Vec::new();
        let mut reported_paths: Vec<ConfigPath> = Vec::new();
        while invalid_spans.len() < MAX_ERRORS {
            let copy_table = || {
                let entries = self.table.iter();
                let selected = entries.filter(|(name, _)| fields.contains(&&**name.get_ref()));
                let mut table =
                    DeValue::Table(selected.map(|(k, v)| (k.clone(), v.clone())).collect());
                if !invalid_spans.is_empty() {
                    remove_spans(&mut table, &invalid_spans);
                }
                table
            };
            let Err(error) = read(Spanned::new(0..0, copy_table())) else {
                return invalid_spans.is_empty().then_some(());
            };
            let span = error.span().unwrap_or_default();
            let (segments, message) = match find_in_table(self.table, &span) {
                Some((outer_segments, value)) => {
                    let is_point = matches!(
                        &outer_segments[..],
                        [PathSegment::Index(_), PathSegment::Name(key), ..] if key == "points"
                    );
                    let (segments, message) =
                        explain_error(value, is_point, &error, &mut |value| {
                            let mut table = copy_table();
                            replace_span(&mut table, &span, &value);
                            read(Spanned::new(0..0, table)).err()
                        });
                    ([segments, outer_segments].concat(), message)
                }
                None => (Vec::new(), rewrite_serde_message(error.message())),
            };
            let is_whole_table = segments.is_empty();
            let key = ConfigPath(
                self.path
                    .0
                    .iter()
                    .cloned()
                    .chain(segments.into_iter().rev())
                    .collect(),
            );
            // Do not report a removed invalid key again as missing from its table.
            if !reported_paths
                .iter()
                .any(|earlier| earlier.0.starts_with(&key.0))
            {
                issues.add_error(key.clone(), message);
                reported_paths.push(key);
            }
            if is_whole_table {
                break;
            }
            invalid_spans.push(span);
        }
        None
    }
}

fn remove_spans(value: &mut DeValue<'_>, spans: &[Range<usize>]) {
    match value {
        DeValue::Table(table) => {
            table
                .iter_mut()
                .for_each(|(_, value)| remove_spans(value.get_mut(), spans));
            *table = std::mem::take(table)
                .into_iter()
                .filter(|(name, value)| {
                    !spans.contains(&name.span()) && !spans.contains(&value.span())
                })
                .collect();
        }
        DeValue::Array(items) => {
            items
                .iter_mut()
                .for_each(|item| remove_spans(item.get_mut(), spans));
            *items = std::mem::replace(items, DeArray::new())
                .into_iter()
                .filter(|item| !spans.contains(&item.span()))
                .collect();
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    struct Bus {
        url: String,
        points: Vec<Point>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Point {
        address: u16,
    }

    #[test]
    fn every_error_is_reported_once_with_its_config_path() {
        let text = "url = 'x'\nurls = 1\npoints = [{ adress = 1 }, { address = 70000 }, {}]";
        let table = DeTable::parse(text).unwrap();
        let mut issues = ConfigIssues::default();
        let bus = ConfigTable::new(ConfigPath::from_section("bus"), table.get_ref())
            .parse::<Bus>(&mut issues);
        assert_eq!(bus, None);
        let found: Vec<_> = issues
            .0
            .iter()
            .map(|issue| format!("{}: {}", issue.key, issue.message))
            .collect();
        assert_eq!(
            found,
            [
                "bus.points[0].adress: unknown key `adress`; did you mean `address`?",
                "bus.points[1].address: `70000` is out of range; \
                 use a whole number from 0 to 65535",
                "bus.points[2]: `address` is missing; add it",
                "bus.urls: unknown key `urls`; did you mean `url`?",
            ]
        );
    }
}
