//! The reasons for which a command is refused.

use serde_json::Value as Json;

use crate::model::{ConfigDuration, TimeError};
use crate::points::catalog::LimitError;

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("the command has {size_bytes} bytes, but a command is at most {} KiB; send several", max_bytes / 1024)]
    TooLarge { size_bytes: usize, max_bytes: usize },
    #[error(r#"{0}; a command is like {{"id": "c1", "device": "pump", "set": {{"speed": 50}}}}"#)]
    Syntax(#[from] serde_json::Error),
    #[error("`id` must be a string of 1 to {max_bytes} bytes, or an integer")]
    InvalidId { max_bytes: usize },
    #[error("`expires` must be in RFC 3339 with a time zone, like 2030-01-31T12:00:00Z")]
    InvalidExpiry(#[source] TimeError),
    #[error("`set` names no point")]
    EmptySet,
    #[error("the pauses of one command may add up to {max_total}; send several commands")]
    PausesTooLong { max_total: ConfigDuration },
    #[error("a command that came through a broker or a stream needs `expires`")]
    MissingExpiry,
    #[error("the gateway's clock is not set, so it cannot tell whether `expires` has passed")]
    ClockNotSet,
    #[error("the command has expired; the gateway's time is {gateway_time}")]
    Expired { gateway_time: String },
    #[error("the command expired after waiting {timeout} for the bus or the disk")]
    TimedOut { timeout: ConfigDuration },
    #[error("no device `{name}`; {suggestion}")]
    UnknownDevice { name: String, suggestion: String },
    #[error("no point `{name}` to write; {suggestion}")]
    UnknownPoint { name: String, suggestion: String },
    #[error("`{name}` is read-only; give it `write` in the config")]
    ReadOnly { name: String },
    #[error("`{name}` {source}")]
    OutOfRange { name: String, source: LimitError },
    #[error(
        "the id {id} belongs to an earlier command with a different `device`, `set` or `pause`; use a new id"
    )]
    IdReused { id: Json },
}
