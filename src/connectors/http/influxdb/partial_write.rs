//! Finds the lines that a write rejected.
//!
//! The server's error gives only the first reason and a count. The lines are therefore split and
//! written again, which is idempotent, until each group is accepted or rejected as a whole. The
//! reason guides the split, so one cause usually takes two more requests.

use memchr::memmem;

use super::syntax;

/// The phrases with which versions 1 to 3 blame lines, as opposed to the request.
const LINE_ERROR_PHRASES: [&str; 4] = [
    "partial write",
    "unable to parse",
    "field type conflict",
    "parsing failed",
];

/// A line and its index in the batch.
pub(super) type Line<'a> = (u32, &'a [u8]);

pub(super) fn is_line_error(message: &str) -> bool {
    LINE_ERROR_PHRASES.iter().any(|it| message.contains(it))
}

/// Splits `lines`, whose write failed with `message`. `None` if every line was rejected.
pub(super) fn split_failed_lines<'a>(
    lines: &[Line<'a>],
    message: &str,
) -> Option<[Vec<Line<'a>>; 2]> {
    let dropped_count = parse_dropped_count(message).unwrap_or(0);
    let (suspects, others): (Vec<_>, Vec<_>) = match parse_conflict(message) {
        Some(conflict) => lines.iter().partition(|it| conflict.matches_line(it.1)),
        None if dropped_count >= lines.len() => return None,
        None if message.contains("retention policy") && dropped_count > 0 => {
            let mut times = Vec::from_iter(lines.iter().map(|it| syntax::parse_timestamp(it.1)));
            let (_, newest_dropped, _) = times.select_nth_unstable(dropped_count - 1);
            let is_expired = |line: &&Line| syntax::parse_timestamp(line.1) <= *newest_dropped;
            lines.iter().partition(is_expired)
        }
        None => (Vec::new(), lines.to_vec()),
    };
    if lines.len() == 1 || (others.is_empty() && dropped_count == lines.len()) {
        return None;
    }
    if suspects.is_empty() || others.is_empty() {
        let (first_half, second_half) = lines.split_at(lines.len() / 2);
        return Some([first_half.to_vec(), second_half.to_vec()]);
    }
    Some([suspects, others])
}

/// Recent versions follow the count with the name of the database.
fn parse_dropped_count(message: &str) -> Option<usize> {
    let (_, rest) = message.rsplit_once(" dropped=")?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The names in a type conflict, as they appear in a line.
struct Conflict {
    measurement: Vec<u8>,
    field: Vec<u8>,
}

fn parse_conflict(message: &str) -> Option<Conflict> {
    let (_, rest) = message.split_once("field type conflict: input field \"")?;
    let (field_name, rest) = rest.split_once("\" on measurement \"")?;
    let (measurement_name, _) = rest.rsplit_once("\" is type ")?;
    let (mut measurement, mut field) = (Vec::new(), Vec::new());
    syntax::write_measurement(measurement_name, &mut measurement);
    measurement.push(b',');
    syntax::write_key(field_name, &mut field);
    field.push(b'=');
    Some(Conflict { measurement, field })
}

impl Conflict {
    fn matches_line(&self, line: &[u8]) -> bool {
        line.starts_with(&self.measurement)
            && memmem::find_iter(line, &self.field)
                .any(|index| line[..index].ends_with(b" ") || line[..index].ends_with(b","))
    }
}
