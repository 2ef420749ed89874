//! Write commands. `connector::PointInput` executes them.
//!
//! | Module | Job |
//! |---|---|
//! | `request`, `result`, `error` | The JSON of a command and of its reply |
//! | `parsed` | A parsed command, its expiry and its authorization |
//! | `journal`, `format_1` | Deduplication across restarts; import of its earlier files |
//! | `repeat` | Periodic writes for a device with a watchdog |

mod error;
mod format_1;
mod journal;
mod parsed;
mod repeat;
mod request;
mod result;

pub use error::CommandError;
pub use journal::{CommandJournal, JournalEntry};
pub use parsed::{CommandKey, CommandOrigin, WriteCommand, WriteProgress};
pub use repeat::RepeatedWrite;
pub use request::{WriteRequest, parse_command_id};
pub use result::{WriteResult, WriteStatus};
