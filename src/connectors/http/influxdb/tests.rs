//! Tests of the search for rejected lines, and of what is stored on disk.

use super::field_types::NameHash;
use super::partial_write::{Line, split_failed_lines};
use super::syntax::split_lines;

fn split_indexes(batch: &str, message: &str) -> Option<[Vec<u32>; 2]> {
    let lines: Vec<Line> = (0..).zip(split_lines(batch.as_bytes())).collect();
    let groups = split_failed_lines(&lines, message)?;
    Some(groups.map(|group| group.iter().map(|(index, _)| *index).collect()))
}

#[test]
fn one_split_separates_the_lines_that_the_error_describes() {
    let batch = "a\\ b,t=1 n=1 40\nc,t=1 n=1 10\na\\ b,t=1 m=1,n=1 30\na\\ b,t=1 mn=1 20\n";
    let conflict = "partial write: field type conflict: input field \"n\" on measurement \"a b\" \
                    is type float, already exists as type integer dropped=2";
    assert_eq!(
        split_indexes(batch, conflict),
        Some([vec![0, 2], vec![1, 3]])
    );
    let expiry = "partial write: points beyond retention policy dropped=2";
    assert_eq!(split_indexes(batch, expiry), Some([vec![1, 3], vec![0, 2]]));
    let unknown = "partial write: max-series-per-database limit exceeded dropped=1";
    assert_eq!(
        split_indexes(batch, unknown),
        Some([vec![0, 1], vec![2, 3]])
    );
    let all_expired =
        "partial write: dropped 4 points outside retention policy dropped=4 for database: a";
    assert_eq!(split_indexes(batch, all_expired), None);
    assert_eq!(split_indexes("a,t=1 n=1 1\n", "unable to parse"), None);
}

#[test]
fn a_line_ends_only_outside_a_string() {
    let lines = [
        "#a \"comment\n",
        "m\",t=\"x \"k=1 1\n",
        "m k\\=\"=\"a\\\"\n\\\\\",n=\"\n\" 2\n",
        "m n=1 3\n",
    ];
    assert_eq!(
        split_lines(lines.concat().as_bytes()),
        lines.map(str::as_bytes)
    );
}

#[test]
fn the_stored_hash_is_fnv_1a() {
    assert_eq!(
        NameHash::EMPTY.append_name(b"site").0,
        0x4884_d94e_dcf8_7f23
    );
}
