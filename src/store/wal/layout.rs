//! The names of a generation's files, and the layout of its sled database.

use std::io;
use std::path::{Path, PathBuf};

use crate::store::disk;

pub(crate) const EXTENSION: &str = "wal";
/// A generation has this extension until its first sync.
pub(crate) const TEMPORARY_EXTENSION: &str = "tmp";
/// In format 1 a generation is sled's log file alone.
const FORMAT_1_EXTENSION: &str = "sled";
/// The name that sled gives its log file.
pub(crate) const LOG_FILE: &str = "db";

pub(crate) const SLED_SEGMENT_BYTES: usize = 128 << 10;
const SLED_CACHE_BYTES: u64 = 64 << 10;
/// At the tenth value sled would rewrite a tree's leaf, and later reuse the space of the first
/// copies, whether or not the new one is synced. With fewer, each value is written exactly once.
pub(crate) const CHUNKS_PER_TREE: u32 = 8;

pub(crate) fn build_sled_config(directory: &Path) -> sled::Config {
    sled::Config::new()
        .path(directory)
        .segment_size(SLED_SEGMENT_BYTES)
        .cache_capacity(SLED_CACHE_BYTES)
        .flush_every_ms(None)
}

/// Opens the tree that holds `key`, which is the index of a chunk within its generation.
pub(crate) fn open_tree(db: &sled::Db, key: u32) -> sled::Result<sled::Tree> {
    db.open_tree((key / CHUNKS_PER_TREE).to_be_bytes())
}

/// The generations in `directory`, of either format, in no particular order.
pub(crate) fn list_generations(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = disk::list_directory(directory)?;
    paths.retain(|path| is_format_1(path) || (has_extension(path, EXTENSION) && has_log(path)));
    Ok(paths)
}

/// The directories of generations whose creation or deletion was interrupted.
pub(crate) fn list_incomplete_generations(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = disk::list_directory(directory)?;
    paths.retain(|path| {
        has_extension(path, TEMPORARY_EXTENSION)
            || (has_extension(path, EXTENSION) && !has_log(path))
    });
    Ok(paths)
}

pub(crate) fn get_log_path(generation_path: &Path) -> PathBuf {
    match is_format_1(generation_path) {
        true => generation_path.to_owned(),
        false => generation_path.join(LOG_FILE),
    }
}

/// The seed of the chunks' checksums, which is the generation's name in hex.
pub(crate) fn parse_salt(generation_path: &Path) -> u32 {
    let stem = generation_path.file_stem().and_then(|stem| stem.to_str());
    stem.and_then(|stem| u32::from_str_radix(stem, 16).ok())
        .unwrap_or_default()
}

pub(crate) fn is_format_1(generation_path: &Path) -> bool {
    has_extension(generation_path, FORMAT_1_EXTENSION)
}

/// An error other than "not found" counts as a log, so that reading it reports the error.
fn has_log(generation_path: &Path) -> bool {
    get_log_path(generation_path).try_exists().unwrap_or(true)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}
