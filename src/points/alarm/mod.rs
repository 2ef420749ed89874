//! Alarms on the values of points, which `docs/alarms.md` describes.
//!
//! A *rule* is one compiled `[alarms.NAME]`. An *instance* is one rule applied to one point. A
//! *transition* is a change of an instance's state that the runtime must commit. Nothing here does
//! I/O.
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `rule` | The config keys, and the evaluation of the conditions |
//! | `state` | The state machine of one instance |
//! | `table` | All instances: their updates from polls, config changes, and their status |
//! | `transition` | The queue of uncommitted transitions, and their events and stored form |

mod rule;
mod settings;
mod state;
mod table;
mod transition;

pub use rule::AlarmRule;
pub(crate) use rule::ConditionResult;
pub use settings::AlarmSettings;
pub(crate) use state::{Activation, AlarmPhase};
pub(crate) use table::{AlarmTable, BindMode, InstanceQuery, InstanceSummary, list_matches};
pub(crate) use transition::split_key;

#[cfg(test)]
mod tests;
