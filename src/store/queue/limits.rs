//! The configured limits of a queue.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum WhenFull {
    #[default]
    Block,
    DropOldest,
}

/// The default never drops a record, which is what an orphaned queue needs.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct QueueLimits {
    /// `None` means `default_size`, or half the disk if that is less.
    pub max_size: Option<u64>,
    /// `None` means 1 GiB.
    pub default_size: Option<u64>,
    pub when_full: WhenFull,
    pub max_age: Option<Duration>,
    pub live_first: bool,
}
