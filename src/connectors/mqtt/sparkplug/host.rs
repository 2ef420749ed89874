//! The STATE messages of the primary host application.

use serde::Deserialize;

use crate::model::trim_json_padding;

#[derive(Deserialize)]
struct StateMessage {
    online: bool,
    timestamp: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("the primary host's STATE is not Sparkplug 3.0 JSON with `online` and `timestamp`: {0}")]
pub(super) struct InvalidStateError(#[from] serde_json::Error);

#[derive(Debug, PartialEq)]
pub(super) enum HostChange {
    /// The host has started a session, so it knows no earlier birth.
    Online,
    Offline,
}

/// The host's state on one broker. Its timestamps on two brokers are unrelated.
#[derive(Default)]
pub(super) struct HostState {
    is_online: bool,
    timestamp: u64,
}

impl HostState {
    pub(super) fn is_online(&self) -> bool {
        self.is_online
    }

    /// Ignores a duplicate, and a message from an earlier session of the host.
    pub(super) fn apply_message(
        &mut self,
        payload: &[u8],
    ) -> Result<Option<HostChange>, InvalidStateError> {
        let StateMessage { online, timestamp } =
            serde_json::from_slice(trim_json_padding(payload))?;
        if timestamp < self.timestamp {
            return Ok(None);
        }
        let change = match (self.is_online, online) {
            (true, true) if timestamp == self.timestamp => None,
            (_, true) => Some(HostChange::Online),
            (true, false) => Some(HostChange::Offline),
            (false, false) => None,
        };
        (self.is_online, self.timestamp) = (online, timestamp);
        Ok(change)
    }
}

#[cfg(test)]
mod tests {
    use super::HostChange::{Offline, Online};
    use super::*;

    #[test]
    fn a_state_from_an_earlier_session_is_ignored() {
        let mut state = HostState::default();
        for (online, timestamp, expected) in [
            (false, 10, None),
            (true, 9, None),
            (true, 10, Some(Online)),
            (true, 10, None),
            (false, 9, None),
            (true, 11, Some(Online)),
            (false, 11, Some(Offline)),
        ] {
            let payload = format!(r#"{{"online":{online},"timestamp":{timestamp}}}"#);
            assert_eq!(state.apply_message(payload.as_bytes()).unwrap(), expected);
        }
        assert!(state.apply_message(b"ONLINE").is_err());
    }
}
