//! Text formatting for the terminal.

use std::time::Duration;

/// Escapes control characters, so that text from the network cannot control the terminal.
pub(crate) fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() {
            true => escaped.extend(c.escape_default()),
            false => escaped.push(c),
        }
    }
    escaped
}

/// Formats rows in aligned columns. With no rows, the result is empty.
pub(crate) fn format_table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<[String; N]> = ([header.map(str::to_owned)].into_iter().chain(rows))
        .map(|row| row.map(|cell| escape_control_characters(&cell)))
        .collect();
    if rows.len() == 1 {
        return String::new();
    }
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect::<String>() + "\n"
}

/// Formats a duration in its two largest units, as in `9days 4h`.
pub(crate) fn format_duration(seconds: Option<u64>) -> String {
    let exact = seconds.map_or("-".into(), |it| {
        humantime::format_duration(Duration::from_secs(it)).to_string()
    });
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
