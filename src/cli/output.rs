//! Writing to a terminal or a pipe. Nothing from a registry or an image reaches it unescaped.

use std::io::{self, IsTerminal, Write};

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage};

use super::Error;
use crate::{
    model::proto::DESCRIPTORS,
    support::{is_unprintable, printable},
};

#[derive(Clone, Copy)]
pub enum Layout {
    Indented,
    /// For a stream: one message per line.
    OneLine,
}

pub fn line(text: &str) -> Result<(), Error> {
    Ok(writeln!(io::stdout(), "{}", printable(text))?)
}

pub fn note(label: &str, text: &str) {
    _ = writeln!(io::stderr(), "{label}: {}", printable(text));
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

/// Protobuf's canonical JSON, as grpcurl prints it. `name` is the message's, within the package.
pub fn json(name: &str, message: &impl Message, layout: Layout) -> Result<(), Error> {
    let encode = || -> Result<String, Box<dyn std::error::Error>> {
        let descriptor =
            DescriptorPool::decode(DESCRIPTORS)?.get_message_by_name(&format!("imgmeta.v1.{name}"));
        let message = DynamicMessage::decode(
            descriptor.ok_or("unknown message")?,
            message.encode_to_vec().as_slice(),
        )?;
        Ok(match layout {
            Layout::Indented => serde_json::to_string_pretty(&message)?,
            Layout::OneLine => serde_json::to_string(&message)?,
        })
    };
    let text = encode()
        .map_err(|error| Error::Other(format!("cannot print the answer as JSON: {error}")))?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    for c in text.chars().chain(['\n']) {
        // JSON itself escapes only the C0 controls.
        match c != '\n' && is_unprintable(c) {
            true => write!(out, "\\u{:04x}", u32::from(c))?,
            false => write!(out, "{c}")?,
        }
    }
    Ok(out.flush()?)
}

/// Columns as kubectl lays them out.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<(), Error> {
    let escaped = rows.into_iter().map(|row| {
        row.map(|cell| if cell.is_empty() { "-".to_owned() } else { printable(&cell).into_owned() })
    });
    let rows: Vec<_> = std::iter::once(header.map(str::to_owned)).chain(escaped).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        line(cells.collect::<Vec<_>>().join("   ").trim_end())
    })
}

/// A label and its values, one per line. Nothing, if there are none.
pub fn field<T: AsRef<str>>(label: &str, values: impl IntoIterator<Item = T>) -> Result<(), Error> {
    let mut label = format!("{label}:");
    for value in values.into_iter().filter(|value| !value.as_ref().is_empty()) {
        line(&format!("{:<13}{}", std::mem::take(&mut label), value.as_ref()))?;
    }
    Ok(())
}
