//! Sends exactly one reply to a command, and adds it to the audit trail once, even if its run is
//! cancelled.

use serde_json::Value as Json;
use tracing::debug;

use super::journal_thread::{JournalThread, Reservation, UnsentCommand};
use crate::connector::{Responder, StatusReporter};
use crate::points::audit::AuditEntry;
use crate::points::{CommandKey, WriteResult, WriteStatus};

/// Dropping it before a reply was sent replies `failed`, or `unknown` after `begin_write`.
pub(super) struct ReplyGuard {
    key: CommandKey,
    responder: Option<Responder>,
    /// `None` once the command has ended.
    entry: Option<AuditEntry>,
    journal: JournalThread,
    reporter: StatusReporter,
    /// `Some` while the command may have reached the device.
    reservation: Option<Reservation>,
}

impl ReplyGuard {
    pub(super) fn new(
        key: CommandKey,
        responder: Option<Responder>,
        entry: AuditEntry,
        journal: JournalThread,
        reporter: StatusReporter,
    ) -> Self {
        Self {
            key,
            responder,
            entry: Some(entry),
            journal,
            reporter,
            reservation: None,
        }
    }

    /// After this call, a cancellation keeps the id and replies `unknown`.
    pub(super) fn begin_write(&mut self, reservation: Reservation) {
        self.reservation = Some(reservation);
    }

    /// Sends the reply that the journal has for a used id.
    pub(super) fn send_stored_reply(mut self, reply: String) {
        self.entry = None;
        if let Some(responder) = self.responder.take() {
            responder.send(reply);
        }
    }

    /// After `begin_write`, unless `result` is a refusal, the reply is also stored, and
    /// `update_entry` sets the result of each write.
    pub(super) fn send_result(
        mut self,
        result: WriteResult,
        update_entry: impl FnOnce(&mut AuditEntry, &WriteResult),
    ) {
        report_result(&self.reporter, &result, &self.key.id);
        let reservation = self.reservation.take();
        if let Some(mut reservation) = reservation.filter(|_| result.status != WriteStatus::Refused)
            && let Some(mut entry) = self.entry.take()
        {
            update_entry(&mut entry, &result);
            reservation.record_audit_entry(entry);
            reservation.record_reply(result.to_reply(&self.key.id), self.responder.take());
        } else if let Some(command) = self.take_unsent_command(result) {
            self.journal.end_command(&self.key.id, command);
        }
    }

    /// For a command that failed validation. A duplicate gets its first reply instead, even if it
    /// has expired or the config has changed since.
    pub(super) fn send_unless_duplicate(mut self, result: WriteResult) {
        report_result(&self.reporter, &result, &self.key.id);
        self.send_through_journal(result);
    }

    fn send_through_journal(&mut self, result: WriteResult) {
        if let Some(command) = self.take_unsent_command(result) {
            self.journal
                .reply_unless_duplicate(self.key.clone(), command);
        }
    }

    fn take_unsent_command(&mut self, result: WriteResult) -> Option<UnsentCommand> {
        Some(UnsentCommand {
            entry: self.entry.take()?,
            result,
            responder: self.responder.take(),
        })
    }
}

impl Drop for ReplyGuard {
    fn drop(&mut self) {
        let Some(mut reservation) = self.reservation.take() else {
            return self.send_through_journal(WriteResult::unsent("the input stopped"));
        };
        let result = WriteResult::interrupted();
        if let Some(mut entry) = self.entry.take() {
            entry.set_result(&result);
            reservation.record_audit_entry(entry);
        }
        reservation.keep_id();
        if let Some(responder) = self.responder.take() {
            responder.send(result.to_reply(&self.key.id));
        }
    }
}

/// Logs the result, and shows it in the input's status unless it is `ok`.
pub(super) fn report_result(reporter: &StatusReporter, result: &WriteResult, id: &Json) {
    let id_text = id.as_str().map_or_else(|| id.to_string(), str::to_owned);
    debug!(id = id_text, status = ?result.status, error = result.error.as_deref(), "command finished");
    if result.status != WriteStatus::Ok {
        let reply = result.to_reply(id);
        reporter.report_error(format!("a command did not succeed: {reply}"));
    }
}
