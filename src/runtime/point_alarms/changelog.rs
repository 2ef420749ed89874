//! The stored form of alarm state. Each record is a list of keys, each with its new activation or
//! with none if it was cleared.

use std::collections::BTreeMap;
use std::io;

use crate::model::Message;
use crate::points::alarm::Activation;
use crate::store::Changelog;

pub(super) type Entry = (String, Option<Activation>);

#[derive(Default)]
pub(super) struct StoredState {
    /// The active instances, by key.
    pub activations: BTreeMap<String, Activation>,
    /// The number of entries in the changelog, including those that later ones supersede.
    pub entry_count: usize,
}

pub(super) fn encode_record(entries: &[Entry]) -> Message {
    let payload = postcard::to_vec(entries).expect("postcard supports each field of an entry");
    Message::new("", payload)
}

/// Reads from the disk. The store skips and reports the records that are damaged.
pub(super) fn read_state(changelog: &Changelog) -> io::Result<StoredState> {
    let mut state = StoredState::default();
    for record in changelog.scan(0) {
        let entries: Vec<Entry> = postcard::from_bytes(&record?.message.payload)
            .inspect_err(|error| tracing::warn!(%error, "skipped an invalid record of alarm state"))
            .unwrap_or_default();
        state.entry_count += entries.len();
        for (key, activation) in entries {
            match activation {
                Some(activation) => state.activations.insert(key, activation),
                None => state.activations.remove(&key),
            };
        }
    }
    Ok(state)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::status::AlarmSeverity;

    #[test]
    fn the_stored_form_is_stable() {
        let activation = Activation {
            since_ms: 1000,
            severity: AlarmSeverity::Critical,
            is_provisional: true,
        };
        let record = encode_record(&[("a/b".into(), Some(activation)), ("c".into(), None)]);
        assert_eq!(
            &record.payload[..],
            b"\x02\x03a/b\x01\xd0\x0f\x02\x01\x01c\x00"
        );
    }
}
