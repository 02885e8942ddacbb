//! Writing to a terminal or a pipe. Nothing from a registry or an image reaches it unescaped.

use std::io::{self, IsTerminal, Write};

use super::Error;
use crate::support::printable;

pub fn line(text: &str) -> Result<(), Error> {
    Ok(writeln!(io::stdout(), "{}", printable(text))?)
}

pub fn note(label: &str, text: &str) {
    _ = writeln!(io::stderr(), "{label}: {}", printable(text));
}

/// For the daemon's own text of several lines, such as a snippet of a file.
pub fn long_note(label: &str, text: &str) {
    let mut lines = text.lines();
    note(label, lines.next().unwrap_or_default());
    lines.for_each(|line| _ = writeln!(io::stderr(), "{}", printable(line)));
}

pub fn warnings(warnings: &[String]) {
    warnings.iter().for_each(|warning| note("warning", warning));
}

/// Rewrites one line of a terminal. An empty `text` clears it.
pub fn progress(text: &str) {
    if io::stderr().is_terminal() {
        _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}

/// Exact bytes for a pipe or file, and escaped ones for a terminal.
pub fn raw(bytes: &[u8]) -> Result<(), Error> {
    if io::stdout().is_terminal() {
        return String::from_utf8_lossy(bytes).lines().try_for_each(line);
    }
    Ok(io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())?)
}

/// Columns as kubectl lays them out.
pub fn table<Row: IntoIterator<Item = String>>(
    header: &[&str],
    rows: impl IntoIterator<Item = Row>,
) -> Result<(), Error> {
    let header = header.iter().map(|title| title.to_string()).collect();
    let escaped = rows.into_iter().map(|row| row.into_iter().map(|text| cell(&text)).collect());
    let rows: Vec<Vec<String>> = std::iter::once(header).chain(escaped).collect();
    let mut widths = vec![0; rows[0].len()];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        line(cells.collect::<Vec<_>>().join("   ").trim_end())
    })
}

pub fn cell(text: &str) -> String {
    if text.is_empty() { "-".to_owned() } else { printable(text).into_owned() }
}

/// A label and its values, one per line. Nothing, if there are none.
pub fn field<T: AsRef<str>>(label: &str, values: impl IntoIterator<Item = T>) -> Result<(), Error> {
    let mut label = format!("{label}:");
    for value in values.into_iter().filter(|value| !value.as_ref().is_empty()) {
        line(&format!("{:<13}{}", std::mem::take(&mut label), value.as_ref()))?;
    }
    Ok(())
}
