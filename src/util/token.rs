//! Cryptographically random tokens, and the files that store them.

use std::path::Path;
use std::{fs, io};

use ring::rand::{SystemRandom, generate};

use crate::util::atomic_file;

/// Returns 256 random bits, hex-encoded.
pub(crate) fn generate_token() -> String {
    let bytes = generate::<[u8; 32]>(&SystemRandom::new()).expect("getrandom failed");
    hex::encode(bytes.expose())
}

/// Reads the token in the file at `path`. An empty file gives `InvalidData`.
pub(crate) fn read(path: &Path) -> io::Result<String> {
    // Editors add a byte order mark and a final line break.
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\0');
    match fs::read_to_string(path)?.trim_matches(is_padding) {
        "" => Err(io::ErrorKind::InvalidData.into()),
        token => Ok(token.to_owned()),
    }
}

/// Reads the token at `path`. If the file is missing, empty or not UTF-8, writes a new token to
/// it with mode 0600.
pub(crate) fn read_or_create(path: &Path) -> io::Result<String> {
    match read(path) {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::InvalidData
            ) =>
        {
            let token = generate_token();
            // `atomic_file::write` would keep the mode of an existing file.
            if fs::remove_file(path).is_ok() {
                tracing::warn!(path = %path.display(), "replacing an empty or damaged token file");
            }
            path.parent()
                .map_or(Ok(()), atomic_file::create_directory)?;
            atomic_file::write(path, token.as_bytes())?;
            Ok(token)
        }
        result => result,
    }
}
