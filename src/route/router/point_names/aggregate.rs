//! Checks a route's `aggregate` against the points that reach it.

use super::{Flow, NameChecker};
use crate::model::ConfigPath;
use crate::route::aggregate::AggregateSettings;

impl<'a> NameChecker<'a> {
    pub(super) fn check_aggregate(
        &mut self,
        key: &ConfigPath,
        settings: &AggregateSettings,
        flows: &[Flow<'a>],
    ) {
        for path in settings.points.keys() {
            let has_path = |flow: &Flow<'a>| {
                let input = self.inputs[flow.input].as_ref();
                input.is_some_and(|it| it.has_path(flow.device, &self.list_aggregates(flow), path))
            };
            if !flows.iter().any(has_path) {
                self.check_point(&key.join("points").join(path.as_str()), path, flows);
            }
        }
        let is_raw = |flow: &&Flow<'a>| flow.aggregates.as_ref().is_some_and(Vec::is_empty);
        let undersampled = flows.iter().filter(is_raw).find_map(|flow| {
            let input = self.inputs[flow.input].as_ref()?;
            let point = input.find_undersampled_point(flow.device, settings)?;
            Some((input.name(), point))
        });
        if let Some((input, (point, function))) = undersampled {
            let message = format!(
                "the point `{point}` of the input `{input}` is reported only when it changes, so \
                 its `{}` omits the other samples; remove its `deadband` or \
                 `report = \"on_change\"`, or give it other functions in `points`",
                function.name()
            );
            self.warnings.add_warning(key.clone(), message);
        }
    }
}
