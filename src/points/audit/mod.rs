//! The audit trail of writes. `docs/audit.md` describes it.
//!
//! | Module | Job |
//! |---|---|
//! | `entry` | The stored form of a command's writes, and the record of each |
//! | `log` | The thread-safe handle, which queues entries and commits them |
//! | `history` | The keys in the key-value store: recovery, reading and eviction |
//! | `throttle` | The rate limit on entries of commands that wrote nothing |

mod entry;
mod history;
mod log;
#[cfg(test)]
mod tests;
mod throttle;

pub(crate) use entry::{AuditEntry, AuditedWrite};
pub(crate) use history::{AuditPage, AuditQuery};
pub use log::AuditLog;
pub(crate) use log::WriteIntent;
