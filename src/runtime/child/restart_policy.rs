//! Computes the delay before a connector's next run.

use std::time::Duration;

use crate::connector::ConnectorError;
use crate::util::backoff::Backoff;

/// A connection that lasted less than this does not reset the backoff: on a cellular link, a TLS
/// handshake every few seconds costs gigabytes a month.
const MIN_STABLE_DURATION: Duration = Duration::from_secs(10);
/// Limits a wrong password to about 1,700 handshakes a month.
const MAX_LOGIN_DELAY: Duration = Duration::from_mins(30);

/// How a run ended without a stop request.
pub(super) struct ExitStatus {
    pub error: ConnectorError,
    /// `None` if the run was not connected when it ended.
    pub connected_duration: Option<Duration>,
}

impl ExitStatus {
    pub(crate) fn is_login_failure(&self) -> bool {
        self.error.kind.is_login_failure()
    }
}

pub(super) struct RestartPolicy {
    reconnect_backoff: Backoff,
    /// Advances on login failures only, and is kept across outages, so that an unreliable link
    /// does not restart it.
    login_backoff: Backoff,
}

impl RestartPolicy {
    pub(super) fn new(reconnect_backoff: &Backoff) -> Self {
        Self {
            reconnect_backoff: reconnect_backoff.clone(),
            login_backoff: reconnect_backoff.extend_to(MAX_LOGIN_DELAY),
        }
    }

    pub(crate) fn compute_delay(&mut self, exit: &ExitStatus) -> Duration {
        let was_stable = exit.connected_duration >= Some(MIN_STABLE_DURATION);
        // A server that specifies a delay is responding, and needs no longer one.
        if was_stable || exit.error.retry_after.is_some() {
            self.reconnect_backoff.reset();
        }
        if was_stable || (exit.connected_duration.is_some() && !exit.is_login_failure()) {
            self.login_backoff.reset();
        }
        let requested_delay = exit.error.retry_after.unwrap_or_default();
        let delay = self.reconnect_backoff.next_delay().max(requested_delay);
        if exit.is_login_failure() {
            delay.max(self.login_backoff.next_delay())
        } else {
            delay
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::ConnectorSettings;
    use crate::connector::ConnectorErrorKind;

    const MONTH: Duration = Duration::from_hours(31 * 24);
    /// Both directions of a TLS handshake with a public certificate chain, rounded up.
    const HANDSHAKE_BYTES: usize = 8_000;

    fn create_policy() -> RestartPolicy {
        RestartPolicy::new(&ConnectorSettings::default().create_backoff())
    }

    fn create_exit(kind: ConnectorErrorKind, connected_seconds: Option<u64>) -> ExitStatus {
        ExitStatus {
            error: ConnectorError::new(kind, "test"),
            connected_duration: connected_seconds.map(Duration::from_secs),
        }
    }

    /// Repeats `exits` for a month, and returns the number of login failures.
    fn count_login_failures(policy: &mut RestartPolicy, exits: &[ExitStatus]) -> usize {
        let mut elapsed = Duration::ZERO;
        let attempts = exits.iter().cycle().take_while(|exit| {
            elapsed += policy.compute_delay(exit);
            elapsed < MONTH
        });
        attempts.filter(|exit| exit.is_login_failure()).count()
    }

    #[test]
    fn failed_logins_cost_under_20_mb_a_month() {
        let create_failure = || create_exit(ConnectorErrorKind::Unauthorized, None);
        let mut with_retry_after = create_failure();
        with_retry_after.error.retry_after = Some(Duration::from_secs(1));
        for exits in [
            vec![create_failure()],
            vec![create_exit(ConnectorErrorKind::Clock, None)],
            vec![create_exit(ConnectorErrorKind::Unauthorized, Some(1))],
            vec![
                create_failure(),
                create_exit(ConnectorErrorKind::Unreachable, None),
            ],
            vec![with_retry_after],
        ] {
            let failure_count = count_login_failures(&mut create_policy(), &exits);
            assert!(failure_count * HANDSHAKE_BYTES < 20_000_000);
            assert!(failure_count >= 31 * 24, "at least one attempt an hour");
        }
    }

    #[test]
    fn a_successful_login_resets_the_login_backoff() {
        let failure = create_exit(ConnectorErrorKind::Unauthorized, None);
        for success in [
            create_exit(ConnectorErrorKind::Unreachable, Some(1)),
            create_exit(ConnectorErrorKind::Unauthorized, Some(60)),
        ] {
            let mut policy = create_policy();
            count_login_failures(
                &mut policy,
                &[create_exit(ConnectorErrorKind::Unauthorized, None)],
            );
            assert!(policy.compute_delay(&success) <= Duration::from_secs(30));
            assert!(policy.compute_delay(&failure) <= Duration::from_secs(30));
        }
    }

    #[test]
    fn retry_after_resets_the_reconnect_backoff_and_is_a_lower_bound() {
        let mut policy = create_policy();
        let mut exit = create_exit(ConnectorErrorKind::Refused, None);
        count_login_failures(
            &mut policy,
            &[create_exit(ConnectorErrorKind::Refused, None)],
        );
        exit.error.retry_after = Some(Duration::ZERO);
        assert!(policy.compute_delay(&exit) <= Duration::from_secs(2));
        exit.error.retry_after = Some(Duration::from_secs(90));
        assert_eq!(policy.compute_delay(&exit), Duration::from_secs(90));
    }
}
