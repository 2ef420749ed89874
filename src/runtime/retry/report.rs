//! The outcome of a retry: complete counts, and a bounded list of single letters.

use serde::Serialize;
use utoipa::ToSchema;

use super::error::RetryError;

/// Applies to failed letters and to all others separately, so that successes cannot displace
/// failures.
const MAX_LISTED_LETTERS: u64 = 1000;
const MAX_REASON_BYTES: usize = 256;

#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
#[serde(tag = "outcome", content = "reason", rename_all = "snake_case")]
pub(super) enum RetryOutcome {
    /// It is durable in the queue of each of its outputs.
    Queued,
    /// Its route leads only to listeners, and one has published it.
    Published,
    /// Its route no longer passes it on.
    Filtered,
    /// It is still a dead letter, for this reason.
    Failed(String),
    NotFound,
}

#[derive(Debug, Serialize, ToSchema)]
struct RetryItem {
    id: u64,
    #[serde(flatten)]
    outcome: RetryOutcome,
}

#[derive(Debug, Default, Serialize, ToSchema)]
pub(crate) struct RetryReport {
    /// With 409: why letters stay. Present if a letter failed or the retry ended early.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub error: Option<String>,
    /// Letters that were queued or published.
    retried: u64,
    /// Letters that their route now filters. They are removed.
    filtered: u64,
    /// Letters that failed again. They stay.
    failed: u64,
    /// Ids that name no dead letter.
    not_found: u64,
    /// The first 1,000 letters that failed and the first 1,000 others, by id.
    items: Vec<RetryItem>,
}

impl RetryReport {
    pub(super) fn record_outcome(&mut self, id: u64, mut outcome: RetryOutcome) {
        let earlier_count = match &mut outcome {
            RetryOutcome::Failed(reason) => {
                *reason = reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].to_owned();
                self.failed
            }
            _ => self.retried + self.filtered + self.not_found,
        };
        match outcome {
            RetryOutcome::Queued | RetryOutcome::Published => self.retried += 1,
            RetryOutcome::Filtered => self.filtered += 1,
            RetryOutcome::Failed(_) => self.failed += 1,
            RetryOutcome::NotFound => self.not_found += 1,
        }
        if earlier_count < MAX_LISTED_LETTERS {
            self.items.push(RetryItem { id, outcome });
        }
    }

    /// `result` is an error if the retry ended before it had tried every selected letter.
    pub(super) fn finish(mut self, result: Result<(), RetryError>) -> Self {
        self.items.sort_by_key(|item| item.id);
        let first_reason = self.items.iter().find_map(|item| match &item.outcome {
            RetryOutcome::Failed(reason) => Some(reason),
            _ => None,
        });
        let counts = format!("retried {}, filtered {}", self.retried, self.filtered);
        self.error = match result {
            Err(error) => Some(format!(
                "{counts}, and the rest stay in dead letters: {error}"
            )),
            Ok(()) => first_reason.map(|reason| {
                format!(
                    "{counts}, and {} stay in dead letters: {reason}",
                    self.failed
                )
            }),
        };
        self
    }
}
