//! The settings of a route's `aggregate`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::window::compute_grace_ms;
use crate::model::{ConfigDuration, ConfigIssues, ConfigPath};
use crate::points::{PATH_SEPARATOR, list_path_prefixes};

const MIN_WINDOW: ConfigDuration = ConfigDuration::from_millis(100);
const MAX_WINDOW: ConfigDuration = ConfigDuration::from_secs(24 * 3600);
const DEFAULT_FUNCTIONS: &[Function] = &[Function::Min, Function::Max, Function::Avg];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AggregateSettings {
    /// The length of a window, from 100 ms to 24 h. Windows are aligned to the clock, in UTC.
    pub window: ConfigDuration,
    /// The functions of each point that `points` does not name. Default: `min`, `max` and `avg` without `points`, and none with it.
    pub functions: Option<Vec<Function>>,
    /// The functions of single points, by name. A name also covers the values nested in it, and an empty list excludes a point.
    #[serde(default)]
    pub points: BTreeMap<String, Vec<Function>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Function {
    Min,
    Max,
    Avg,
    Sum,
    Count,
    First,
    Last,
    Delta,
}

impl Function {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Min => "min",
            Self::Max => "max",
            Self::Avg => "avg",
            Self::Sum => "sum",
            Self::Count => "count",
            Self::First => "first",
            Self::Last => "last",
            Self::Delta => "delta",
        }
    }

    /// Whether its result changes if the samples of an unchanged value are left out.
    pub(crate) fn needs_every_sample(self) -> bool {
        matches!(self, Self::Avg | Self::Sum | Self::Count)
    }

    pub(super) fn accepts_text(self) -> bool {
        matches!(self, Self::Count | Self::First | Self::Last)
    }
}

impl AggregateSettings {
    /// For the samples of a route that is not in the config.
    pub(crate) fn with_all_functions() -> Self {
        use Function::{Avg, Count, Delta, First, Last, Max, Min, Sum};
        Self {
            window: MAX_WINDOW,
            functions: Some(vec![Min, Max, Avg, Sum, Count, First, Last, Delta]),
            points: BTreeMap::new(),
        }
    }

    /// A nested value that `points` does not name has the functions of its nearest named parent.
    pub(crate) fn get_functions(&self, point: &str) -> &[Function] {
        if self.points.is_empty() {
            return self.functions.as_deref().unwrap_or(DEFAULT_FUNCTIONS);
        }
        let functions = list_path_prefixes(point).find_map(|path| self.points.get(path));
        functions.or(self.functions.as_ref()).map_or(&[], |it| it)
    }

    /// The functions of `path` and of the values nested in it.
    pub(crate) fn list_nested_functions(&self, path: &str) -> impl Iterator<Item = &Function> {
        let prefix = format!("{path}{PATH_SEPARATOR}");
        let later_points = self.points.range::<String, _>(&prefix..);
        let children = later_points.take_while(move |(child, _)| child.starts_with(&prefix));
        (self.get_functions(path).iter()).chain(children.flat_map(|(_, functions)| functions))
    }

    /// Whether a value in the list or object at `path` can have a function.
    pub(super) fn selects_field(&self, path: &str) -> bool {
        self.list_nested_functions(path).next().is_some()
    }

    pub(super) fn get_window_ms(&self) -> i64 {
        self.window.0.as_millis() as i64
    }

    /// How long a window stays open after its end.
    pub(crate) fn get_grace_ms(&self) -> i64 {
        compute_grace_ms(self.get_window_ms())
    }

    pub(crate) fn validate(&self, key: &ConfigPath, issues: &mut ConfigIssues) {
        if !(MIN_WINDOW..=MAX_WINDOW).contains(&self.window) {
            let window = self.window;
            let message = format!("{window} is outside the range of {MIN_WINDOW} to {MAX_WINDOW}");
            issues.add_error(key.join("window"), message);
        }
        let point_lists = self.points.iter();
        let lists = point_lists
            .map(|(point, functions)| (key.join("points").join(&**point), functions))
            .chain(self.functions.iter().map(|it| (key.join("functions"), it)));
        for (key, functions) in lists {
            let mut indexed = functions.iter().enumerate();
            if let Some((_, twice)) = indexed.find(|(index, it)| functions[..*index].contains(it)) {
                let message = format!("`{}` is named twice; remove one", twice.name());
                issues.add_error(key, message);
            }
        }
        let has_lists = self.functions.is_some() || !self.points.is_empty();
        let mut lists = self.functions.iter().chain(self.points.values());
        if has_lists && lists.all(Vec::is_empty) {
            let message = "no point has a function; list one in `functions` or `points`";
            issues.add_error(key.clone(), message);
        }
    }
}
