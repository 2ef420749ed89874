//! The JSON form of a command.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value as Json;

use super::error::CommandError;
use crate::model::{ConfigDuration, trim_json_padding};

/// Enough for a thousand points with long names.
const MAX_COMMAND_BYTES: usize = 128 * 1024;
const MAX_ID_BYTES: usize = 128;

/// A command as its sender writes it.
#[derive(Debug, Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct WriteRequest {
    /// A string or an integer, by which duplicates are detected.
    pub id: Json,
    pub device: String,
    /// The steps of the command, each with point names and values in write order.
    #[serde(deserialize_with = "deserialize_steps")]
    pub set: Vec<IndexMap<String, Json>>,
    /// An RFC 3339 time after which the command must not be written.
    pub expires: Option<String>,
    /// The delay between two steps.
    pub pause: Option<ConfigDuration>,
}

impl WriteRequest {
    /// Checks only the size and the syntax of `payload`.
    pub fn parse(payload: &[u8]) -> Result<Self, CommandError> {
        parse_payload(payload)
    }
}

/// Returns the command's `id`, even if the rest of `payload` is not a valid command.
pub fn parse_command_id(payload: &[u8]) -> Result<Json, CommandError> {
    #[derive(Deserialize)]
    struct IdOnly {
        id: Json,
    }
    let IdOnly { id } = parse_payload(payload)?;
    let is_valid_string = id
        .as_str()
        .is_some_and(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
    match is_valid_string || id.is_i64() {
        true => Ok(id),
        false => Err(CommandError::InvalidId {
            max_bytes: MAX_ID_BYTES,
        }),
    }
}

pub(super) fn parse_payload<T: de::DeserializeOwned>(payload: &[u8]) -> Result<T, CommandError> {
    if payload.len() > MAX_COMMAND_BYTES {
        return Err(CommandError::TooLarge {
            size_bytes: payload.len(),
            max_bytes: MAX_COMMAND_BYTES,
        });
    }
    Ok(serde_json::from_slice(trim_json_padding(payload))?)
}

fn deserialize_steps<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<IndexMap<String, Json>>, D::Error> {
    Ok(Steps::deserialize(deserializer)?.0)
}

/// One object, or a list of objects. Unlike a plain map, it rejects a repeated name.
struct Steps(Vec<IndexMap<String, Json>>);

impl<'de> Deserialize<'de> for Steps {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> de::Visitor<'de> for Steps {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of points and values, or a list of such objects")
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<Self, M::Error> {
        let mut step = IndexMap::new();
        while let Some((name, value)) = map.next_entry::<String, Json>()? {
            if step.contains_key(&name) {
                let message = format!("`{name}` is set twice; for a sequence, make `set` a list");
                return Err(de::Error::custom(message));
            }
            step.insert(name, value);
        }
        Ok(Self(vec![step]))
    }

    fn visit_seq<S: de::SeqAccess<'de>>(mut self, mut list: S) -> Result<Self, S::Error> {
        while let Some(Self(steps)) = list.next_element()? {
            self.0.extend(steps);
        }
        Ok(self)
    }
}
