//! Permission violations. The server reports one as an asynchronous `-ERR` and stays connected.

use tokio::sync::broadcast::{self, error::RecvError};

use crate::connector::ConnectorError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Publish,
    Subscribe,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("permission denied: the server reported `{text}`; allow it for this user")]
pub struct PermissionViolation {
    pub action: Action,
    /// `None` if the subject could not be parsed, in which case it matches any subject.
    subject: Option<String>,
    text: String,
}

impl PermissionViolation {
    pub fn parse(text: &str) -> Option<Self> {
        let lower = text.to_ascii_lowercase();
        let action = if lower.starts_with("permissions violation for publish") {
            Action::Publish
        } else if lower.starts_with("permissions violation")
            || lower.contains("maximum subscriptions")
        {
            Action::Subscribe
        } else {
            return None;
        };
        // Go's string quoting is nearly that of JSON.
        let subject = text.find('"').and_then(|quote| {
            let mut strings = serde_json::Deserializer::from_str(&text[quote..]).into_iter();
            strings.next()?.ok()
        });
        Some(Self {
            action,
            subject,
            text: text.to_owned(),
        })
    }

    pub(crate) fn matches_subject(&self, action: Action, subject: &str) -> bool {
        self.action == action && self.subject.as_ref().is_none_or(|denied| denied == subject)
    }

    pub(crate) fn matches_prefix(&self, action: Action, prefix: &str) -> bool {
        self.action == action
            && self
                .subject
                .as_ref()
                .is_none_or(|it| it.starts_with(prefix))
    }
}

impl From<PermissionViolation> for ConnectorError {
    fn from(violation: PermissionViolation) -> Self {
        Self::refused(violation)
    }
}

/// Receives the later violations on a socket, including those of its other clients.
pub(crate) struct ViolationReceiver(pub(super) broadcast::Receiver<PermissionViolation>);

impl ViolationReceiver {
    /// Cancel safe.
    pub(crate) async fn receive_matching(
        &mut self,
        predicate: impl Fn(&PermissionViolation) -> bool,
    ) -> PermissionViolation {
        loop {
            match self.0.recv().await {
                Ok(violation) if predicate(&violation) => return violation,
                Ok(_) | Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => std::future::pending().await,
            }
        }
    }

    /// Returns a matching violation that has already arrived.
    pub(crate) fn try_receive_matching(
        &mut self,
        predicate: impl Fn(&PermissionViolation) -> bool,
    ) -> Option<PermissionViolation> {
        futures_util::FutureExt::now_or_never(tokio::task::unconstrained(
            self.receive_matching(predicate),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_violation_matches_only_its_action_and_subject() {
        let text = r#"Permissions Violation for Subscription to "a.\"b" using queue "q""#;
        let violation = PermissionViolation::parse(text).unwrap();
        assert!(violation.matches_subject(Action::Subscribe, "a.\"b"));
        assert!(
            !violation.matches_subject(Action::Subscribe, "q")
                && !violation.matches_subject(Action::Publish, "a.\"b")
        );
        assert_eq!(PermissionViolation::parse("Stale Connection"), None);
    }

    #[test]
    fn a_violation_with_an_unparsable_subject_matches_any_subject() {
        let violation =
            PermissionViolation::parse(r#"Permissions Violation for Publish to "\U000e0001""#)
                .unwrap();
        assert!(violation.matches_subject(Action::Publish, "anything"));
    }
}
