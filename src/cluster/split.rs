//! Cuts a list or a watch into its objects as the bytes arrive, so that one is held at a time.

use std::{fmt, mem};

use bytes::{Buf, Bytes};
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::untracked::{MAX_OBJECT_BYTES, MAX_OBJECT_VALUES, Untracked};

/// What is kept of an object past the limit. The API server writes its names first.
const HEAD_BYTES: usize = 16 << 10;
/// A page has little but its token outside its items.
const MAX_ENVELOPE_BYTES: usize = 64 << 10;

/// Finds where each object begins and ends. It checks no syntax, which is left to the decoder.
#[derive(Default)]
pub struct Splitter {
    /// How many brackets are open around each of the objects.
    object_depth: usize,
    depth: usize,
    /// Whether the objects' place has been reached: the top of a watch, or the array in a page.
    is_among_objects: bool,
    is_in_string: bool,
    is_escaped: bool,
    object: Option<RawObject>,
    envelope: Vec<u8>,
}

/// The JSON of one item of a page, or of one event.
#[derive(Default)]
pub struct RawObject {
    /// Only its beginning, if it is too long.
    pub json: Vec<u8>,
    length: usize,
    values: usize,
}

/// The stream is not a page or a watch.
#[derive(Debug, PartialEq)]
pub struct NotObjects;

impl Splitter {
    /// For `{...} {...}`.
    pub fn of_events() -> Self {
        Self { is_among_objects: true, ..Self::default() }
    }

    /// For `{"items": [{...}, {...}]}`.
    pub fn of_page() -> Self {
        Self { object_depth: 2, ..Self::default() }
    }

    /// Takes bytes from `chunk` up to the end of the next object, or else all of them.
    pub fn split(&mut self, chunk: &mut Bytes) -> Result<Option<RawObject>, NotObjects> {
        while self.object.is_none() {
            let Ok(byte) = chunk.try_get_u8() else { return Ok(None) };
            self.read_envelope(byte)?;
        }
        let (end, values) = self.scan_object(chunk);
        let part = chunk.split_to(end);
        if let Some(object) = &mut self.object {
            object.extend(&part, values);
        }
        Ok(if self.depth == self.object_depth { self.object.take() } else { None })
    }

    /// The bytes that it holds of an unfinished object.
    pub fn buffered(&self) -> usize {
        self.object.as_ref().map_or(0, |object| object.json.len())
    }

    pub fn is_inside_object(&self) -> bool {
        self.object.is_some()
    }

    /// What lay around the objects: a page with no items.
    pub fn envelope(&self) -> &[u8] {
        &self.envelope
    }

    fn read_envelope(&mut self, byte: u8) -> Result<(), NotObjects> {
        if self.is_among_objects {
            match byte {
                b'{' => {
                    self.depth += 1;
                    self.object = Some(RawObject { json: vec![byte], length: 1, values: 1 });
                    return Ok(());
                }
                b',' | b' ' | b'\t' | b'\r' | b'\n' => return Ok(()),
                b']' if self.depth > 0 => self.is_among_objects = false,
                _ => return Err(NotObjects),
            }
        }
        if self.envelope.len() == MAX_ENVELOPE_BYTES {
            return Err(NotObjects);
        }
        self.envelope.push(byte);
        if self.step(byte) && byte == b'[' && self.depth == self.object_depth {
            self.is_among_objects = true;
        }
        Ok(())
    }

    /// Gives how much of `bytes` belongs to the present object, and about how many values that has.
    fn scan_object(&mut self, bytes: &[u8]) -> (usize, usize) {
        let mut position = 0;
        let mut values = 0;
        while position < bytes.len() && self.depth > self.object_depth {
            if self.is_in_string && !self.is_escaped {
                match memchr::memchr2(b'"', b'\\', &bytes[position..]) {
                    Some(text) => position += text,
                    None => return (bytes.len(), values),
                }
            }
            let byte = bytes[position];
            if self.step(byte) && byte == b',' {
                values += 1;
            }
            position += 1;
        }
        (position, values)
    }

    /// Follows strings and brackets. False for a byte inside a string.
    fn step(&mut self, byte: u8) -> bool {
        if self.is_in_string {
            if !mem::take(&mut self.is_escaped) {
                self.is_escaped = byte == b'\\';
                self.is_in_string = byte != b'"';
            }
            return false;
        }
        match byte {
            b'"' => self.is_in_string = true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        true
    }
}

impl RawObject {
    /// Whether it may be decoded.
    pub fn check_size(&self) -> Result<(), Untracked> {
        if self.length > MAX_OBJECT_BYTES {
            Err(Untracked::TooLong)
        } else if self.values > MAX_OBJECT_VALUES {
            Err(Untracked::TooManyValues)
        } else {
            Ok(())
        }
    }

    /// Reads as far as the JSON goes, and builds nothing else.
    pub fn head(&self) -> Head {
        let mut head = Head::default();
        _ = (&mut head).deserialize(&mut serde_json::Deserializer::from_slice(&self.json));
        head
    }

    fn extend(&mut self, part: &[u8], values: usize) {
        self.length += part.len();
        self.values += values;
        if self.length <= MAX_OBJECT_BYTES {
            self.json.extend_from_slice(part);
        } else {
            self.json.truncate(HEAD_BYTES);
            self.json.extend(part.iter().take(HEAD_BYTES - self.json.len()));
            self.json.shrink_to_fit();
        }
    }
}

/// What says which object an item or event is about.
#[derive(Debug, Default, PartialEq)]
pub struct Head {
    /// Of an event, such as `DELETED`.
    pub event_type: Option<String>,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub resource_version: Option<String>,
}

impl<'de> DeserializeSeed<'de> for &mut Head {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for &mut Head {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an event, an object or its metadata")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "object" | "metadata" => map.next_value_seed(&mut *self)?,
                // A Secret has a type too, which comes later.
                "type" if self.event_type.is_none() => self.event_type = map.next_value()?,
                "namespace" => self.namespace = map.next_value()?,
                "name" => self.name = map.next_value()?,
                "resourceVersion" => self.resource_version = map.next_value()?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(splitter: &mut Splitter, text: &str, chunk_size: usize) -> Vec<RawObject> {
        let mut objects = Vec::new();
        for chunk in text.as_bytes().chunks(chunk_size) {
            let mut chunk = Bytes::copy_from_slice(chunk);
            while !chunk.is_empty() {
                objects.extend(splitter.split(&mut chunk).unwrap());
                assert!(splitter.buffered() <= MAX_OBJECT_BYTES);
            }
        }
        objects
    }

    #[test]
    fn a_page_is_cut_alike_wherever_its_chunks_end() {
        let items = [r#"{"a":"}\"{\\","b":[{},[]]}"#, "{}", r#"{"c":"],["}"#];
        let envelope = |items: &str| format!(r#"{{"m":{{"t":"[{{\""}},"items":[{items}],"z":1}}"#);
        let page = envelope(&items.join(" ,\n"));
        for chunk_size in 1..=page.len() {
            let mut splitter = Splitter::of_page();
            let objects = split(&mut splitter, &page, chunk_size);
            let texts = Vec::from_iter(objects.iter().map(|object| object.json.as_slice()));
            assert_eq!(texts, items.map(str::as_bytes));
            assert_eq!(splitter.envelope(), envelope("").as_bytes());
        }
    }

    #[test]
    fn an_event_past_a_limit_keeps_its_names_and_spoils_no_other() {
        let event = |rest: &str| {
            let metadata = r#"{"name":"big","namespace":"team","resourceVersion":"7"}"#;
            format!(r#"{{"type":"DELETED","object":{{"metadata":{metadata},"x":{rest}}}}}"#)
        };
        let long = event(&format!("\"{}\"", "x".repeat(MAX_OBJECT_BYTES)));
        let crowded = event(&format!("[{}0]", "0,".repeat(MAX_OBJECT_VALUES)));
        let stream = [long, crowded, event("0")].join("\n");
        for chunk_size in [1000, stream.len()] {
            let objects = split(&mut Splitter::of_events(), &stream, chunk_size);
            let sizes = Vec::from_iter(objects.iter().map(RawObject::check_size));
            assert_eq!(sizes, [Err(Untracked::TooLong), Err(Untracked::TooManyValues), Ok(())]);
            assert_eq!(objects[0].json.len(), HEAD_BYTES);
            assert_eq!(objects[0].head(), objects[2].head());
            assert_eq!(objects[0].head().resource_version.unwrap(), "7");
        }
    }

    #[test]
    fn a_proxys_page_is_no_watch() {
        let outcome = Splitter::of_events().split(&mut Bytes::from_static(b"<html>"));
        assert_eq!(outcome.err(), Some(NotObjects));
    }
}
