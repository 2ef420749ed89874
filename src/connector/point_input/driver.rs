//! The part of a registry row that only point drivers have.

use schemars::{Schema, SchemaGenerator};

use super::tool::Tool;
use crate::connector::ConfigTable;
use crate::model::ConfigIssues;

/// A point driver's device profiles and tools, with its settings types erased.
#[derive(Clone, Copy)]
pub struct PointDriver {
    /// The name and TOML text of each built-in profile.
    pub built_in_profiles: &'static [(&'static str, &'static str)],
    /// The schema of a device, whose keys a profile shares.
    pub profile_schema: fn(&mut SchemaGenerator) -> Schema,
    /// Checks the keys and value types of a `[profiles.NAME]` table.
    pub check_profile: fn(ConfigTable<'_>, &mut ConfigIssues),
    /// Protocol-specific API endpoints.
    pub tools: &'static [Tool],
}
