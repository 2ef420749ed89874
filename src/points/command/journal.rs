//! The ids and replies of an input's recent commands, in the key-value store. Every method blocks
//! on the disk.
//!
//! | Key | Value | Written |
//! |---|---|---|
//! | `GENERATION/ID` | `DIGEST ` | Before the first write request is sent |
//! | `GENERATION/ID` | `DIGEST REPLY` | When the command has finished |
//!
//! `GENERATION_DURATION` is eight hex digits, and `ID` is JSON text. When the current generation is full,
//! the previous one is deleted and the next one begins.

use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use tracing::{debug, warn};

use super::error::CommandError;
use super::format_1::Format1Files;
use super::parsed::CommandKey;
use super::result::WriteResult;
use crate::store::kv::{Batch, KvStore, Limits, Namespace};

/// About 2,500 commands with UUIDs as ids.
const MAX_GENERATION_BYTES: usize = 320 * 1024;
/// Two generations, one of which may also hold an import, stay well below these limits.
const LIMITS: Limits = Limits {
    max_keys: 128 * 1024,
    max_bytes: 8 * MAX_GENERATION_BYTES,
};

pub struct CommandJournal {
    namespace: Namespace,
    format_1_files: Format1Files,
    /// `None` until [`Self::open`] has succeeded.
    current: Option<Generation>,
}

#[derive(Clone, Copy, Default)]
struct Generation {
    number: u32,
    size_bytes: usize,
}

/// A command whose id is durable.
pub struct JournalEntry {
    storage_key: String,
    digest: String,
}

impl CommandJournal {
    /// Does no I/O.
    pub fn new(store: &KvStore, format_1_directory: &Path, input_name: &str) -> Self {
        Self {
            namespace: store.get_namespace(&format!("commands-{input_name}"), LIMITS),
            format_1_files: Format1Files::new(format_1_directory, input_name),
            current: None,
        }
    }

    /// Repairs damaged files and imports those of format 1. Does nothing once it has succeeded.
    pub fn open(&mut self) -> io::Result<()> {
        self.get_current_generation().map(drop)
    }

    /// The reply to a command whose id has been used: the first reply if it is the same command,
    /// and a refusal if it is a different one. `None` for an unused id.
    pub fn find_reply(&mut self, key: &CommandKey) -> io::Result<Option<String>> {
        let id = key.id.to_string();
        let value = match self.get_current_generation() {
            Ok(current) => self.find_value(current, &id)?,
            // On a full or read-only disk the import fails, but its source is readable.
            Err(error) => {
                let command = self
                    .format_1_files
                    .read_commands()?
                    .remove(&id)
                    .ok_or(error)?;
                Some(format_value(
                    &command.digest,
                    &command.reply.unwrap_or_default(),
                ))
            }
        };
        Ok(
            value.map(|value| match value.split_once(' ').unwrap_or_default() {
                (digest, _) if !digest.is_empty() && digest != key.digest => {
                    WriteResult::from(CommandError::IdReused { id: key.id.clone() })
                        .to_reply(&key.id)
                }
                (_, "") => WriteResult::interrupted().to_reply(&key.id),
                (_, reply) => reply.to_owned(),
            }),
        )
    }

    /// Makes the id durable. Once this returns, no power cut can make the command run twice.
    pub fn reserve_id(&mut self, key: &CommandKey) -> io::Result<JournalEntry> {
        let mut current = self.get_current_generation()?;
        if current.size_bytes >= MAX_GENERATION_BYTES {
            if let Some(previous_number) = current.number.checked_sub(1) {
                self.namespace
                    .delete_prefix(&format_key(previous_number, ""))?;
            }
            current = Generation {
                number: current.number + 1,
                size_bytes: 0,
            };
            debug!(generation = current.number, "rotated the command journal");
        }
        let storage_key = format_key(current.number, &key.id.to_string());
        let value = format_value(&key.digest, "");
        self.namespace.put(&storage_key, value.as_bytes())?;
        current.size_bytes += storage_key.len() + value.len();
        self.current = Some(current);
        Ok(JournalEntry {
            storage_key,
            digest: key.digest.clone(),
        })
    }

    /// Frees the id of a command that was not sent.
    pub fn release_id(&mut self, entry: JournalEntry) -> io::Result<()> {
        self.namespace.delete(&entry.storage_key)?;
        if let Some(current) = &mut self.current {
            let entry_bytes = entry.storage_key.len() + format_value(&entry.digest, "").len();
            current.size_bytes = current.size_bytes.saturating_sub(entry_bytes);
        }
        Ok(())
    }

    /// Stores the reply of a command that was sent. It is not synced: if a power cut loses it, the
    /// id remains, and a duplicate gets the status `unknown`.
    pub fn record_reply(&mut self, entry: JournalEntry, reply: &str) -> io::Result<()> {
        let mut batch = Batch::default();
        batch.put(entry.storage_key, format_value(&entry.digest, reply));
        self.namespace.commit_without_sync(batch)?;
        if let Some(current) = &mut self.current {
            current.size_bytes += reply.len();
        }
        Ok(())
    }

    fn find_value(&self, current: Generation, id: &str) -> io::Result<Option<String>> {
        for number in current.number.saturating_sub(1)..=current.number {
            if let Some(value) = self.namespace.get(&format_key(number, id))? {
                return Ok(Some(String::from_utf8_lossy(&value).into_owned()));
            }
        }
        Ok(None)
    }

    fn get_current_generation(&mut self) -> io::Result<Generation> {
        if let Some(current) = self.current {
            return Ok(current);
        }
        let mut current = Generation::default();
        self.namespace.scan("", None, |entry| {
            let number = entry
                .key
                .get(..8)
                .and_then(|hex| u32::from_str_radix(hex, 16).ok());
            if let Some(number) = number.filter(|number| *number > current.number) {
                current = Generation {
                    number,
                    size_bytes: 0,
                };
            }
            current.size_bytes += entry.key.len() + entry.value.len();
            ControlFlow::Continue(())
        })?;
        if let Some(damage) = self
            .namespace
            .get_damage()
            .filter(|damage| damage.is_data_lost)
        {
            warn!(
                directory = %damage.directory.display(),
                "command ids were lost; a duplicate of an earlier command may be executed again"
            );
        }
        current.size_bytes += self.import_format_1_files(current)?;
        self.current = Some(current);
        Ok(current)
    }

    /// Returns the number of bytes added to the `current` generation.
    fn import_format_1_files(&self, current: Generation) -> io::Result<usize> {
        let (mut batch, mut imported_bytes) = (Batch::default(), 0);
        for (id, command) in self.format_1_files.read_commands()? {
            if self.find_value(current, &id)?.is_none() {
                let storage_key = format_key(current.number, &id);
                let value = format_value(&command.digest, &command.reply.unwrap_or_default());
                imported_bytes += storage_key.len() + value.len();
                batch.put(storage_key, value);
            }
        }
        if imported_bytes > 0 {
            self.namespace.commit(batch)?;
            debug!(imported_bytes, "imported a format-1 command journal");
        }
        if let Err(error) = self.format_1_files.remove_files() {
            warn!(%error, "cannot remove an imported command journal");
        }
        Ok(imported_bytes)
    }
}

fn format_key(generation_number: u32, id: &str) -> String {
    format!("{generation_number:08x}/{id}")
}

fn format_value(digest: &str, reply: &str) -> String {
    format!("{digest} {reply}")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::{Value as Json, json};

    use super::super::result::WriteStatus;
    use super::*;

    const DIGEST: &str = "0123456789abcdef";

    fn make_key(id: impl Into<Json>) -> CommandKey {
        CommandKey {
            id: id.into(),
            digest: DIGEST.into(),
        }
    }

    fn open_journal(directory: &Path) -> CommandJournal {
        CommandJournal::new(
            &KvStore::new(directory),
            &directory.join("modbus"),
            "../bus",
        )
    }

    fn write_format_1_file(directory: &Path, extension: &str, lines: &[String], suffix: &[u8]) {
        let lines = lines
            .iter()
            .map(|text| format!("\n{:08x} {text}\n", crc32fast::hash(text.as_bytes())));
        let contents = [lines.collect::<String>().as_bytes(), suffix].concat();
        fs::create_dir_all(directory.join("modbus")).unwrap();
        fs::write(
            directory.join(format!("modbus/%2E%2E%2Fbus.{extension}")),
            contents,
        )
        .unwrap();
    }

    #[test]
    fn import_keeps_replies_digests_and_cancellations_despite_a_torn_line_and_missing_copies() {
        let directory = tempfile::tempdir().unwrap();
        let failure = WriteResult::new(WriteStatus::Failed, "no").to_reply(&json!("a\n"));
        let attempt = |id: Json, nonce| format!(r#"{{"id":{id}}} {DIGEST} {nonce}"#);
        let old_lines = [attempt(json!("a\n"), "1"), failure.clone()];
        write_format_1_file(directory.path(), "commands.old.spare", &old_lines, b"");
        let lines = [
            attempt(json!("freed"), "2"),
            attempt(json!("freed"), "2 cancelled"),
            attempt(json!(31), "3"),
            attempt(json!(31), "3 cancelled"),
            attempt(json!(31), "4"),
            attempt(json!("b"), "5"),
        ];
        let torn_reply = b"\0\0\0\n0badf00d {\"id\":\"b\",\"sta";
        write_format_1_file(directory.path(), "commands", &lines, torn_reply);

        // A read-only store answers from the files. The last round has only the imported copy.
        let read_only_store = KvStore::new_read_only(directory.path());
        let mut journal =
            CommandJournal::new(&read_only_store, &directory.path().join("modbus"), "../bus");
        assert_eq!(
            journal.find_reply(&make_key("a\n")).unwrap().as_ref(),
            Some(&failure)
        );
        for _ in 0..2 {
            let mut journal = open_journal(directory.path());
            let mut find_reply = |id: Json| journal.find_reply(&make_key(id)).unwrap();
            assert_eq!(find_reply(json!("a\n")).as_ref(), Some(&failure));
            for id in [json!("b"), json!(31)] {
                assert_eq!(
                    Some(WriteResult::interrupted().to_reply(&id)),
                    find_reply(id)
                );
            }
            assert_eq!(
                [json!(3), json!("31"), json!("freed")].map(find_reply),
                [None, None, None]
            );
            let mut different_command = make_key("a\n");
            different_command.digest = "f".repeat(16);
            assert!(
                journal
                    .find_reply(&different_command)
                    .unwrap()
                    .unwrap()
                    .contains("use a new id")
            );
            assert!(!directory.path().join("modbus").exists());
        }
    }

    #[test]
    fn released_id_is_free_and_reserved_id_is_unknown_after_a_restart() {
        let directory = tempfile::tempdir().unwrap();
        let (mut journal, key) = (open_journal(directory.path()), make_key("a"));
        let entry = journal.reserve_id(&key).unwrap();
        journal.release_id(entry).unwrap();
        assert_eq!(journal.find_reply(&key).unwrap(), None);

        journal.reserve_id(&key).unwrap();
        let unknown = WriteResult::interrupted().to_reply(&key.id);
        assert_eq!(
            open_journal(directory.path()).find_reply(&key).unwrap(),
            Some(unknown)
        );
    }

    #[test]
    fn journal_stays_bounded_and_evicts_only_the_oldest_ids_across_restarts() {
        let directory = tempfile::tempdir().unwrap();
        let padding = " ".repeat(MAX_GENERATION_BYTES / 10);
        for ids in [0..14, 14..35] {
            let mut journal = open_journal(directory.path());
            for key in ids.map(make_key) {
                let entry = journal.reserve_id(&key).unwrap();
                let reply = WriteResult::OK.to_reply(&key.id) + &padding;
                journal.record_reply(entry, &reply).unwrap();
            }
        }
        let mut journal = open_journal(directory.path());
        let is_known = |id: &i32| journal.find_reply(&make_key(*id)).unwrap().is_some();
        assert_eq!(
            Vec::from_iter((0..35).filter(is_known)),
            Vec::from_iter(20..35)
        );
        assert_eq!(journal.namespace.get_usage().unwrap().key_count, 15);
    }
}
