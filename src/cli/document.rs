//! Answers, for programs: protobuf's JSON form with empty fields present, or the same as YAML.

use std::io::{self, Write};

use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_saphyr::DoubleQuoted;

use super::{Error, args::Format};
use crate::support::is_unprintable;

/// Where an answer stands in the output, which decides its separators.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Alone,
    /// One of several answers.
    Several,
    /// One of a stream, which as JSON is one per line.
    Stream,
}

/// Writes a reply of the API to standard output.
pub fn print(message: &impl Serialize, format: Format, layout: Layout) -> Result<(), Error> {
    let encode = || -> Result<String, Box<dyn std::error::Error>> {
        Ok(match (format, layout) {
            (Format::Yaml, Layout::Alone) => yaml(message)?,
            (Format::Yaml, _) => format!("---\n{}", yaml(message)?),
            (_, Layout::Stream) => serde_json::to_string(message)? + "\n",
            _ => serde_json::to_string_pretty(message)? + "\n",
        })
    };
    let text =
        encode().map_err(|error| Error::Other(format!("cannot print the answer: {error}")))?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    for c in text.chars() {
        // Both formats leave some characters unescaped that a terminal would obey.
        match c != '\n' && is_unprintable(c) {
            true => write!(out, "\\u{:04x}", u32::from(c))?,
            false => write!(out, "{c}")?,
        }
    }
    Ok(out.flush()?)
}

fn yaml(form: &impl Serialize) -> Result<String, Box<dyn std::error::Error>> {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    Ok(serde_saphyr::to_string_with_options(&Quoting(&serde_json::to_value(form)?), options)?)
}

/// Quotes text that needs escapes, and text that YAML 1.1 might read as a date or a number.
struct Quoting<'a>(&'a Value);

impl Serialize for Quoting<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::String(text)
                if !text.starts_with(char::is_alphabetic) || text.contains(is_unprintable) =>
            {
                DoubleQuoted(text).serialize(serializer)
            }
            Value::Array(items) => serializer.collect_seq(items.iter().map(Quoting)),
            Value::Object(fields) => {
                serializer.collect_map(fields.iter().map(|(key, value)| (key, Quoting(value))))
            }
            other => other.serialize(serializer),
        }
    }
}
