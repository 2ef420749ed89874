//! Identifies one entry of the config.

use super::error::ConfigChangeError;
use crate::config::scan::has_path_prefix;

/// An entry's section and name, such as `inputs` and `bus`.
#[derive(Debug, Clone)]
pub(crate) struct EntryName {
    pub section: String,
    pub name: String,
}

impl EntryName {
    pub(super) fn contains_path(&self, path: &[String]) -> bool {
        has_path_prefix(path, &[&self.section, &self.name])
    }

    pub(crate) fn to_not_found_error(&self) -> ConfigChangeError {
        ConfigChangeError::EntryNotFound {
            section: self.section.clone(),
            name: self.name.clone(),
        }
    }
}
