//! The library's consumer types, together with the config fields that they do not model.

use std::ops::Deref;

use async_nats::jetstream::consumer::{Config, DeliverPolicy, Info};
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub(crate) struct ConsumerInfo {
    info: Info,
    /// Every field of the config, as the server sent it.
    pub raw_config: Value,
}

impl Deref for ConsumerInfo {
    type Target = Info;

    fn deref(&self) -> &Info {
        &self.info
    }
}

impl ConsumerInfo {
    pub(super) fn from_json(mut json: Value) -> serde_json::Result<Self> {
        Ok(Self {
            info: Info::deserialize(&json)?,
            raw_config: json["config"].take(),
        })
    }

    #[cfg(test)]
    pub(crate) fn from_config(config: &Config, num_pending: u64) -> Self {
        let sequences = json!({ "consumer_seq": 0, "stream_seq": 0 });
        let json = json!({
            "stream_name": "S", "name": "C", "created": "2026-01-01T00:00:00Z", "config": config,
            "delivered": sequences, "ack_floor": sequences, "num_pending": num_pending,
            "num_ack_pending": 0, "num_redelivered": 0, "num_waiting": 0,
        });
        Self::from_json(json).unwrap()
    }

    /// Returns the stream sequence up to which the consumer needs no message. Some servers report
    /// an `ack_floor` of 0 until the first acknowledgement.
    pub(crate) fn get_ack_floor(&self) -> u64 {
        let floor = match self.num_ack_pending {
            0 => self.delivered.stream_sequence,
            _ => self.ack_floor.stream_sequence,
        };
        floor.max(self.get_start_sequence().saturating_sub(1))
    }

    /// Returns the sequence numbers of the last delivery and of the acknowledgement floor.
    pub(crate) fn get_progress(&self) -> [(u64, u64); 2] {
        [self.delivered, self.ack_floor].map(|it| (it.consumer_sequence, it.stream_sequence))
    }

    /// Whether `other` is the same consumer, and no setting that a reader depends on has changed.
    pub(crate) fn is_equivalent(&self, other: &Self) -> bool {
        let (a, b) = (&self.config, &other.config);
        self.created == other.created
            && self.get_start_sequence() == other.get_start_sequence()
            && (a.ack_policy, a.ack_wait, a.max_deliver)
                == (b.ack_policy, b.ack_wait, b.max_deliver)
            && (&a.filter_subject, &a.filter_subjects) == (&b.filter_subject, &b.filter_subjects)
            && (&a.deliver_subject, &a.deliver_group) == (&b.deliver_subject, &b.deliver_group)
            && (a.max_batch, a.max_bytes, a.max_expires)
                == (b.max_batch, b.max_bytes, b.max_expires)
    }

    fn get_start_sequence(&self) -> u64 {
        match self.config.deliver_policy {
            DeliverPolicy::ByStartSequence { start_sequence } => start_sequence,
            _ => 0,
        }
    }
}

/// Returns `config` as JSON, with the fields of `raw_config` that [`Config`] does not model. An
/// update resets every field that it omits.
pub(super) fn merge_config(config: &Config, raw_config: &Value) -> Map<String, Value> {
    let mut fields = raw_config.as_object().cloned().unwrap_or_default();
    if let Ok(Value::Object(modeled)) = Config::deserialize(raw_config).map(|old| json!(old)) {
        fields.retain(|key, _| !modeled.contains_key(key));
    }
    if let Value::Object(modeled) = json!(config) {
        fields.extend(modeled);
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_keeps_unknown_fields_and_removes_cleared_ones() {
        let raw_config = json!({
            "deliver_policy": "by_start_sequence", "opt_start_seq": 7, "ack_policy": "all",
            "filter_subject": "a", "max_deliver": 5, "future_field": { "x": [1] },
        });
        let config = Config {
            deliver_policy: DeliverPolicy::New,
            filter_subject: String::new(),
            filter_subjects: vec!["a".into(), "b".into()],
            ..Config::deserialize(&raw_config).unwrap()
        };
        let expected = json!({
            "deliver_policy": "new", "ack_policy": "all", "filter_subjects": ["a", "b"],
            "max_deliver": 5, "replay_policy": "instant", "future_field": { "x": [1] },
        });
        assert_eq!(Value::Object(merge_config(&config, &raw_config)), expected);
    }
}
