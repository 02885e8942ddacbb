//! Writing to a terminal or a pipe. Nothing from a registry or an image reaches it unescaped.

use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::Error;
use crate::support::printable;

const GAP: &str = "   ";
const EMPTY: &str = "-";
/// No column is cut to less.
const MIN_CUT_WIDTH: usize = 10;
const MAX_WARNINGS: usize = 20;
const MAX_WARNINGS_OF_A_CAUSE: usize = 3;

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

/// For a list that may have one for each of a cluster's containers, and whose JSON has them all.
pub fn first_warnings(all: &[String]) {
    let mut counts = std::collections::HashMap::new();
    let mut shown = 0;
    for warning in all {
        let cause = warning.split_once("could not be checked: ").map_or(&**warning, |(_, it)| it);
        let count = counts.entry(cause).or_insert(0);
        *count += 1;
        if *count <= MAX_WARNINGS_OF_A_CAUSE && shown < MAX_WARNINGS {
            note("warning", warning);
            shown += 1;
        }
    }
    if shown < all.len() {
        note("warning", &format!("and {} more, which -o json lists", all.len() - shown));
    }
}

/// As `kubectl get -o name` prints it. A namespace follows as a flag, so that `xargs -L1 kubectl`
/// acts on the right object.
pub fn object_name(resource: &str, name: &str, namespace: Option<&str>) -> Result<(), Error> {
    match namespace {
        Some(namespace) => line(&format!("{resource}/{name} -n {namespace}")),
        None => line(&format!("{resource}/{name}")),
    }
}

/// Rewrites one line of a terminal. An empty `text` clears it.
pub fn progress(text: &str) {
    if io::stderr().is_terminal() {
        _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}

/// It draws only on a terminal, and leaves no trace.
pub fn progress_bar(message: &'static str, length: usize) -> ProgressBar {
    let bar = ProgressBar::new(length as u64).with_finish(ProgressFinish::AndClear);
    if let Ok(style) = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}") {
        bar.set_style(style);
    }
    bar.with_message(message)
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
    print_cells(&cells(header, rows))
}

/// The same within a terminal's width. Empty columns go first, then the `optional` ones, and then the
/// start of the longest cells. A pipe gets everything.
pub fn fitted_table<Row: IntoIterator<Item = String>>(
    header: &[&str],
    rows: impl IntoIterator<Item = Row>,
    optional: &[&str],
) -> Result<(), Error> {
    let mut rows = cells(header, rows);
    let Some(limit) = terminal_width() else { return print_cells(&rows) };
    let overflows = |widths: &[usize]| {
        widths.iter().map(|width| width + GAP.len()).sum::<usize>() > limit + GAP.len()
    };
    if overflows(&widths(&rows)) {
        rows.iter_mut().flatten().for_each(shorten_pin);
    }
    let is_empty = |column: usize| rows[1..].iter().all(|row| row[column] == EMPTY);
    let empty = header.iter().enumerate().filter(|(column, _)| is_empty(*column));
    let spare = Vec::from_iter(empty.map(|(_, title)| title).chain(optional));
    for title in spare {
        if overflows(&widths(&rows))
            && let Some(column) = rows[0].iter().position(|own| own == title)
        {
            rows.iter_mut().for_each(|row| _ = row.remove(column));
        }
    }
    let mut widths = widths(&rows);
    while overflows(&widths)
        && let Some(widest) = widths.iter_mut().max().filter(|width| **width > MIN_CUT_WIDTH)
    {
        *widest -= 1;
    }
    for row in &mut rows {
        row.iter_mut().zip(&widths).for_each(|(cell, width)| shorten(cell, *width));
    }
    print_cells(&rows)
}

/// `COLUMNS` counts for a pipe too.
pub fn terminal_width() -> Option<usize> {
    let stated = std::env::var("COLUMNS").ok().and_then(|text| text.parse().ok());
    let measured = || console::Term::stdout().size_checked().map(|(_, width)| width.into());
    stated.or_else(measured).filter(|width| *width > 0)
}

/// A digest is known by its start.
fn shorten_pin(text: &mut String) {
    const KEPT: usize = "@sha256:".len() + 4;
    if let Some(end) = text.rfind("@sha").map(|at| at + KEPT)
        && text.get(end..).is_some_and(|rest| rest.len() > 1)
    {
        text.replace_range(end.., "…");
    }
}

/// Keeps the end, where a name and its tag are.
fn shorten(text: &mut String, width: usize) {
    let length = text.chars().count();
    if length > width {
        *text = ['…'].into_iter().chain(text.chars().skip(length + 1 - width)).collect();
    }
}

/// With the header as the first row.
fn cells<Row: IntoIterator<Item = String>>(
    header: &[&str],
    rows: impl IntoIterator<Item = Row>,
) -> Vec<Vec<String>> {
    let header = header.iter().map(|title| title.to_string()).collect();
    let escaped = rows.into_iter().map(|row| row.into_iter().map(|text| cell(&text)).collect());
    std::iter::once(header).chain(escaped).collect()
}

fn widths(rows: &[Vec<String>]) -> Vec<usize> {
    let mut widths = vec![0; rows[0].len()];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    widths
}

fn print_cells(rows: &[Vec<String>]) -> Result<(), Error> {
    let widths = widths(rows);
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        line(cells.collect::<Vec<_>>().join(GAP).trim_end())
    })
}

pub fn cell(text: &str) -> String {
    if text.is_empty() { EMPTY.to_owned() } else { printable(text).into_owned() }
}

/// A label and its values, one per line. Nothing, if there are none.
pub fn field<T: AsRef<str>>(label: &str, values: impl IntoIterator<Item = T>) -> Result<(), Error> {
    let mut label = format!("{label}:");
    for value in values.into_iter().filter(|value| !value.as_ref().is_empty()) {
        line(&format!("{:<13}{}", std::mem::take(&mut label), value.as_ref()))?;
    }
    Ok(())
}
