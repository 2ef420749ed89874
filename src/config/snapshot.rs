//! Builds the snapshot through which components refer to the points of other inputs.

use super::{ValidatedConfig, ValidatedInput};
use crate::connector::ConfigSnapshot;
use crate::model::{ConfigIssues, ConfigPath, Severity};
use crate::points::PointDirectory;
use crate::route::Topology;

impl ValidatedConfig {
    /// The snapshot refers to this config's connector instances.
    pub fn create_snapshot(&self) -> ConfigSnapshot {
        let mut points = PointDirectory::default();
        for input in &self.inputs {
            points.add_input(&input.name, input.connector.points(), input.enabled);
        }
        ConfigSnapshot {
            points,
            gateway: self.topology.gateway.clone(),
        }
    }
}

/// Lets each input check its references to other inputs. Returns the snapshot for further checks.
pub(super) fn check_input_references(
    inputs: &[(Option<ValidatedInput>, String)],
    topology: &Topology,
    has_truncated_point_lists: bool,
    issues: &mut ConfigIssues,
) -> ConfigSnapshot {
    let has_error_in = |key: &ConfigPath| {
        let mut errors = issues.0.iter().filter(|it| it.severity == Severity::Error);
        errors.any(|error| error.key.0.starts_with(&key.0))
    };
    // An invalid point is missing from the catalog, also if it is in a profile.
    let may_lack_points =
        has_truncated_point_lists || has_error_in(&ConfigPath::from_section("profiles"));
    let mut points = PointDirectory::default();
    for (input, name) in inputs {
        let key = ConfigPath::from_section("inputs").join(name.as_str());
        match input {
            Some(input) if !may_lack_points && !has_error_in(&key) => {
                points.add_input(name, input.connector.points(), input.enabled);
            }
            _ => points.add_unchecked_input(name),
        }
    }
    let snapshot = ConfigSnapshot {
        points,
        gateway: topology.gateway.clone(),
    };
    for input in inputs.iter().filter_map(|(input, _)| input.as_ref()) {
        input.connector.check_references(&snapshot, issues);
    }
    snapshot
}
