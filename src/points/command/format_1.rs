//! Reads the command journal of data directory format 1, to import it.
//!
//! An input had the files `INPUT.commands` and `INPUT.commands.old`, each with a `.spare` copy, in
//! a directory with the name of its driver. A line is a CRC-32 in eight hex digits, a space, and
//! one of:
//!
//! | Text | Meaning |
//! |---|---|
//! | `{"id":...} DIGEST ATTEMPT` | An attempt to write. Version 0.1.0 ends it at the brace. |
//! | `{"id":...} DIGEST ATTEMPT cancelled` | That attempt was not sent |
//! | `{"id":...,"status":...}` | The reply |

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::IgnoredAny;
use tracing::warn;

use crate::store::kv::remove_imported_file;

const CHECKSUM_PREFIX_BYTES: usize = 9;
const CANCELLED_SUFFIX: &str = " cancelled";

/// The paths of one input's two files, without their `.spare` copies.
pub(super) struct Format1Files([PathBuf; 2]);

pub(super) struct ImportedCommand {
    /// Empty if the file has none.
    pub digest: String,
    pub reply: Option<String>,
}

#[derive(Default)]
struct CommandLines {
    attempts: BTreeSet<String>,
    cancelled_attempts: BTreeSet<String>,
    reply: Option<String>,
}

impl Format1Files {
    pub(super) fn new(directory: &Path, input_name: &str) -> Self {
        let name = format!(
            "{}.commands",
            utf8_percent_encode(input_name, NON_ALPHANUMERIC)
        );
        let path = directory.join(name);
        Self([path.with_added_extension("old"), path])
    }

    /// The commands that may have been written, by the JSON text of their id. A line that is
    /// intact in either copy counts.
    pub(super) fn read_commands(&self) -> io::Result<BTreeMap<String, ImportedCommand>> {
        let mut lines_by_id = BTreeMap::new();
        let [old_copies, current_copies] = self.0.each_ref().map(|path| read_copies(path));
        for (path, contents) in old_copies?.into_iter().chain(current_copies?) {
            let lines = contents
                .split(|byte| *byte == b'\n')
                .filter(|line| !line.is_empty());
            let damaged_line_count = lines
                .filter(|line| add_line(&mut lines_by_id, line).is_none())
                .count();
            if damaged_line_count > 0 {
                warn!(path = %path.display(), damaged_line_count, "a format-1 command journal is damaged");
            }
        }
        let commands = lines_by_id.into_iter().filter_map(|(id, lines)| {
            let attempt = lines.attempts.difference(&lines.cancelled_attempts).last();
            let is_written = attempt.is_some() || lines.reply.is_some();
            let digest = attempt.and_then(|attempt| attempt.split_whitespace().next());
            let command = ImportedCommand {
                digest: digest.unwrap_or_default().to_owned(),
                reply: lines.reply,
            };
            is_written.then_some((id, command))
        });
        Ok(commands.collect())
    }

    pub(super) fn remove_files(&self) -> io::Result<()> {
        if self
            .0
            .iter()
            .any(|path| list_existing_copies(path).next().is_some())
        {
            self.0
                .iter()
                .try_for_each(|path| remove_imported_file(path))?;
            // This fails while the directory holds another input's files.
            let _ = fs::remove_dir(self.0[0].with_file_name(""));
        }
        Ok(())
    }
}

fn list_existing_copies(path: &Path) -> impl Iterator<Item = PathBuf> {
    let copies = [path.to_owned(), path.with_added_extension("spare")];
    copies
        .into_iter()
        .filter(|path| !matches!(path.try_exists(), Ok(false)))
}

/// Reads `path` and its `.spare`. A read error is returned only if no copy is readable.
fn read_copies(path: &Path) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
    let (mut copies, mut failure) = (Vec::new(), None);
    for path in list_existing_copies(path) {
        match fs::read(&path) {
            Ok(contents) => copies.push((path, contents)),
            Err(error) => failure = Some((path, error)),
        }
    }
    if let Some((path, error)) = failure {
        if copies.is_empty() {
            return Err(error);
        }
        warn!(path = %path.display(), %error, "cannot read a format-1 command journal; using its other copy");
    }
    Ok(copies)
}

/// Returns `None` if `line` is damaged.
fn add_line(lines_by_id: &mut BTreeMap<String, CommandLines>, line: &[u8]) -> Option<()> {
    let (checksum, text) = line.split_at_checked(CHECKSUM_PREFIX_BYTES)?;
    if checksum != format!("{:08x} ", crc32fast::hash(text)).as_bytes() {
        return None;
    }
    let text = str::from_utf8(text).ok()?;
    let from_id = text.strip_prefix(r#"{"id":"#)?;
    let mut values = serde_json::Deserializer::from_str(from_id).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    let (id, rest) = from_id.split_at(values.byte_offset());
    let lines = lines_by_id.entry(id.to_owned()).or_default();
    match rest.strip_prefix('}') {
        None => lines.reply = Some(text.to_owned()),
        Some(attempt) => {
            match attempt.strip_suffix(CANCELLED_SUFFIX) {
                Some(attempt) => lines.cancelled_attempts.insert(attempt.to_owned()),
                None => lines.attempts.insert(attempt.to_owned()),
            };
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unreadable_copy_is_skipped_only_if_the_other_copy_is_readable() {
        let names = ["bus.commands", "bus.commands.spare"];
        for unreadable_index in 0..2 {
            let directory = tempfile::tempdir().unwrap();
            let paths = names.map(|name| directory.path().join(name));
            fs::create_dir_all(&paths[unreadable_index]).unwrap();
            let files = Format1Files::new(directory.path(), "bus");
            assert!(files.read_commands().is_err());

            let text = r#"{"id":7} digest 1"#;
            let line = format!("{:08x} {text}\n", crc32fast::hash(text.as_bytes()));
            fs::write(&paths[1 - unreadable_index], line).unwrap();
            assert_eq!(files.read_commands().unwrap()["7"].digest, "digest");
        }
    }
}
