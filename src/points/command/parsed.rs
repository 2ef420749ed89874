//! A parsed command: its identity, its expiry, and the authorization of its writes.

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use ring::digest::{Context, SHA256};
use serde_json::Value as Json;

use super::error::CommandError;
use super::request::{WriteRequest, parse_command_id, parse_payload};
use crate::model::{ConfigDuration, format_suggestion, parse_iso8601};
use crate::points::catalog::PointSet;
use crate::util::clock;

const DIGEST_BYTES: usize = 8;
/// Nothing is polled during a command's pauses.
const MAX_TOTAL_PAUSE: ConfigDuration = ConfigDuration::from_secs(10);
/// The lifetime of a command without `expires`. Its requester has timed out by then.
const DEFAULT_LIFETIME: ConfigDuration = ConfigDuration::from_secs(30);
/// Bounds the cost of suggesting a name for an unknown point.
const MAX_SUGGESTED_NAME_BYTES: usize = 100;

/// How a command reached the input.
#[derive(Debug, Clone, Copy)]
pub struct CommandOrigin {
    /// It came through a broker or a stream, which may have stored it for any time.
    pub is_brokered: bool,
    pub arrived_at: Instant,
}

/// Distinguishes a duplicate from a different command with the same id.
#[derive(Debug, Clone)]
pub struct CommandKey {
    pub id: Json,
    /// Covers `device`, `set` and `pause`, but not `expires`, which a retry may renew. The
    /// journal stores it, so its computation must not change.
    pub digest: String,
}

pub struct WriteCommand {
    pub key: CommandKey,
    pub device: String,
    pub pause: Duration,
    steps: Vec<IndexMap<String, Json>>,
    expires_ms: Option<i64>,
    /// The expiry on the monotonic clock, which a backward step of the wall clock cannot extend.
    /// `None` without `expires`, or if the clock was not set when the command was parsed.
    deadline: Option<Instant>,
    origin: CommandOrigin,
}

impl WriteCommand {
    pub fn parse(payload: &[u8], origin: CommandOrigin) -> Result<Self, CommandError> {
        let id = parse_command_id(payload)?;
        let request: WriteRequest = parse_payload(payload)?;
        let expires = request.expires.as_deref().map(parse_iso8601);
        let expires = expires.transpose().map_err(CommandError::InvalidExpiry)?;
        let (steps, pause) = (request.set, request.pause.unwrap_or_default().0);
        if steps.is_empty() || steps.iter().any(IndexMap::is_empty) {
            return Err(CommandError::EmptySet);
        }
        if pause.saturating_mul(steps.len() as u32 - 1) > MAX_TOTAL_PAUSE.0 {
            return Err(CommandError::PausesTooLong {
                max_total: MAX_TOTAL_PAUSE,
            });
        }
        let (expires_ms, now) = (expires.map(|time| time.timestamp_millis()), clock::now());
        let time_left = expires_ms
            .filter(|_| now.is_synchronized())
            .map(|time| Duration::from_millis((time - now.wall_ms).max(0).unsigned_abs()));
        let digest = compute_digest(&request.device, &steps, pause);
        Ok(Self {
            key: CommandKey { id, digest },
            device: request.device,
            pause,
            steps,
            expires_ms,
            deadline: time_left.map(|time_left| Instant::now() + time_left),
            origin,
        })
    }

    /// The point name of each write, in write order.
    pub fn list_point_names(&self) -> impl Iterator<Item = &str> {
        self.steps
            .iter()
            .flat_map(IndexMap::keys)
            .map(String::as_str)
    }

    /// The time until the command expires.
    pub fn get_time_left(&self) -> Duration {
        let deadline = self
            .deadline
            .unwrap_or(self.origin.arrived_at + DEFAULT_LIFETIME.0);
        deadline.saturating_duration_since(Instant::now())
    }

    /// Fails if the command has expired, or if it may have and that cannot be determined.
    pub fn check_expiry(&self) -> Result<(), CommandError> {
        if self.origin.is_brokered && self.expires_ms.is_none() {
            return Err(CommandError::MissingExpiry);
        }
        if self.origin.is_brokered && self.deadline.is_none() {
            return Err(CommandError::ClockNotSet);
        }
        let (now, is_overdue) = (clock::now(), self.get_time_left().is_zero());
        if self.expires_ms.is_some_and(|time| time <= now.wall_ms)
            || (is_overdue && self.deadline.is_some())
        {
            return Err(CommandError::Expired {
                gateway_time: now.to_rfc3339(),
            });
        }
        match is_overdue {
            true => Err(CommandError::TimedOut {
                timeout: DEFAULT_LIFETIME,
            }),
            false => Ok(()),
        }
    }

    /// Checks that each point exists, is writable and gets a value within its limits. Returns the
    /// point indexes and values of each step.
    pub fn authorize_steps(
        &self,
        point_set: &PointSet,
    ) -> Result<Vec<Vec<(usize, Json)>>, CommandError> {
        let authorize_step = |step: &IndexMap<String, Json>| {
            let writes = step
                .iter()
                .map(|(name, value)| Ok((authorize_write(point_set, name, value)?, value.clone())));
            writes.collect()
        };
        self.steps.iter().map(authorize_step).collect()
    }
}

/// Returns the index of the point `name`.
fn authorize_write(point_set: &PointSet, name: &str, value: &Json) -> Result<usize, CommandError> {
    let index = point_set.find_index(name).ok_or_else(|| {
        let writable = point_set
            .points
            .iter()
            .filter(|point| point.write.is_some());
        let name = name[..name.floor_char_boundary(MAX_SUGGESTED_NAME_BYTES)].to_owned();
        let suggestion = format_suggestion(&name, writable.map(|point| &*point.name));
        CommandError::UnknownPoint { name, suggestion }
    })?;
    let name = name.to_owned();
    match point_set.points[index]
        .write
        .as_ref()
        .map(|policy| policy.limits.check_value(value))
    {
        None => Err(CommandError::ReadOnly { name }),
        Some(Err(source)) => Err(CommandError::OutOfRange { name, source }),
        Some(Ok(())) => Ok(index),
    }
}

/// Independent of JSON spacing and of how a number is printed, so that `7` equals `7.0`.
fn compute_digest(device: &str, steps: &[IndexMap<String, Json>], pause: Duration) -> String {
    let mut digest = Context::new(&SHA256);
    digest.update(format!("{} {}", Json::from(device), pause.as_nanos()).as_bytes());
    for step in steps {
        digest.update(b";");
        for (name, value) in step {
            let value = match value.as_f64() {
                Some(float) if value.is_f64() => float.to_string(),
                _ => value.to_string(),
            };
            digest.update(format!("{}={value},", Json::from(name.as_str())).as_bytes());
        }
    }
    hex::encode(&digest.finish().as_ref()[..DIGEST_BYTES])
}

/// The state of a command or a repeat while a driver writes it.
pub struct WriteProgress<'a> {
    /// `None` for a repeat.
    pub command: Option<&'a WriteCommand>,
    /// The number of values that the device has confirmed. A driver that needs several requests
    /// for one step adds to it after each.
    pub confirmed_count: usize,
    /// The confirmed writes that failed a read-back: the index of each in the command, and the
    /// value that was read, if any.
    pub unverified_writes: Vec<(usize, Option<Json>)>,
}

impl<'a> WriteProgress<'a> {
    pub fn new(command: Option<&'a WriteCommand>, confirmed_count: usize) -> Self {
        Self {
            command,
            confirmed_count,
            unverified_writes: Vec::new(),
        }
    }

    /// A driver that waits before a request calls this after the wait. Only the first write can
    /// expire: abandoning a sequence could leave a pulse switched on, or a value half written.
    pub fn check_expiry(&self) -> Result<(), CommandError> {
        let command = self.command.filter(|_| self.confirmed_count == 0);
        command.map_or(Ok(()), WriteCommand::check_expiry)
    }

    pub fn is_repeat(&self) -> bool {
        self.command.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_command_with_an_iso_8601_expiry_is_parsed() {
        let json =
            r#"{"id": "a", "device": "d", "set": {"p": 1}, "expires": "2027-01-02T13:00+01"}"#;
        let origin = CommandOrigin {
            is_brokered: true,
            arrived_at: Instant::now(),
        };
        let command = WriteCommand::parse(format!("{json}\0").as_bytes(), origin).unwrap();
        assert_eq!(command.expires_ms, Some(1_798_891_200_000));
    }
}
