//! Reads the device profiles that are in separate files, and checks those that no device uses.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use toml::de::DeTable;

use super::point_lists::defer_points;
use super::{Report, SkippedProfiles, ValidatedConfig, read_text};
use crate::connector::{ConfigTable, ConnectorType};
use crate::model::{ConfigIssues, ConfigPath, FilePath, PathSegment, Severity};

pub(super) struct ProfileFile {
    pub name: String,
    /// `profiles.NAME`, the path of the file's top-level table.
    pub key: ConfigPath,
    pub path: FilePath,
    pub text: String,
}

#[derive(Deserialize)]
struct FileReference {
    file: FilePath,
}

/// Reads the file that `section` names, if any. A profile that is not read keeps its `file` key,
/// which causes its devices to be omitted.
pub(super) fn read_profile_file(
    name: &str,
    section: ConfigTable<'_>,
    skipped: &SkippedProfiles,
    issues: &mut ConfigIssues,
) -> Option<ProfileFile> {
    section.table().get("file")?;
    let key = section.path().clone();
    let FileReference { file: path } = section.parse(issues)?;
    if skipped.contains_key(name) {
        return None;
    }
    let text = defer_points(&issues.ok_or_record(key.join("file"), read_text(&path))?);
    if DeTable::parse_recoverable(&text)
        .0
        .get_ref()
        .contains_key("file")
    {
        let message = format!("{path} has a `file` key, but a profile file cannot name another");
        issues.add_error(key.join("file"), message);
        return None;
    }
    Some(ProfileFile {
        name: name.to_owned(),
        key,
        path,
        text,
    })
}

/// The `profile` of each device of the input `input_name`.
pub(super) fn list_profile_names<'toml>(
    document: &'toml DeTable<'toml>,
    input_name: &str,
) -> impl Iterator<Item = &'toml str> + use<'toml> {
    let devices = ["inputs", input_name, "devices"]
        .into_iter()
        .try_fold(document, |table, key| table.get(key)?.get_ref().as_table());
    (devices.into_iter().flat_map(DeTable::values))
        .filter_map(|device| device.get_ref().get("profile")?.get_ref().as_str())
}

/// Reports a misspelled key even if no device uses the profile. The others have been checked by
/// their inputs, each with its own driver.
pub(super) fn check_unused_profiles(
    connector_types: &[ConnectorType],
    profiles: &BTreeMap<String, ConfigTable<'_>>,
    used_names: &BTreeSet<&str>,
    issues: &mut ConfigIssues,
) {
    for (name, profile) in profiles {
        if !used_names.contains(name.as_str()) && !profile.table().contains_key("file") {
            check_profile(connector_types, profile, issues);
        }
    }
}

/// A profile has no `type`, so it is valid if any point driver accepts it. Otherwise the errors
/// are those of the driver that reports the fewest.
fn check_profile(
    connector_types: &[ConnectorType],
    profile: &ConfigTable<'_>,
    issues: &mut ConfigIssues,
) {
    let results = connector_types
        .iter()
        .filter_map(ConnectorType::point_driver)
        .map(|driver| {
            let mut driver_issues = ConfigIssues::default();
            (driver.check_profile)(profile.clone(), &mut driver_issues);
            driver_issues.0
        });
    issues
        .0
        .extend(results.min_by_key(Vec::len).unwrap_or_default());
}

/// Calls `load`. If `may_skip` is set, retries without the profile files that had errors.
pub(super) fn load_or_skip(
    may_skip: bool,
    load: impl Fn(&SkippedProfiles) -> Result<ValidatedConfig, Report>,
) -> Result<ValidatedConfig, Report> {
    let mut skipped_profiles = SkippedProfiles::new();
    loop {
        let report = match load(&skipped_profiles) {
            Ok(config) => {
                return Ok(ValidatedConfig {
                    skipped_profiles,
                    ..config
                });
            }
            Err(report) => report,
        };
        let skipped_count = skipped_profiles.len();
        for error in report
            .0
            .iter()
            .filter(|it| may_skip && it.severity == Severity::Error)
        {
            if let [PathSegment::Name(section), PathSegment::Name(name), ..] = &error.key.0[..]
                && section == "profiles"
            {
                skipped_profiles
                    .entry(name.clone())
                    .or_insert_with(|| error.to_string());
            }
        }
        // No new profile was skipped, so the error is in the main config and a retry cannot fix it.
        if skipped_profiles.len() == skipped_count {
            return Err(report);
        }
    }
}
