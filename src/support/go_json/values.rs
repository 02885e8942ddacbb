//! Go's built-in types. Null leaves a scalar as it was, and clears a pointer, slice or map.

use std::{borrow::Cow, ops::Deref, str::FromStr};

use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, GeneralPurposeConfig},
};

use super::decoder::{Decode, Decoder, Error};
use crate::support::Secret;

/// A `string`.
pub type Text<'a> = Cow<'a, str>;

impl<'a> Decode<'a> for Text<'a> {
    fn decode(&mut self, decoder: &mut Decoder<'a>) -> Result<(), Error> {
        if !decoder.null() {
            *self = decoder.string()?;
        }
        Ok(())
    }
}

impl Decode<'_> for Secret {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        if !decoder.null() {
            *self = Self::new(decoder.string()?.into_owned());
        }
        Ok(())
    }
}

fn scalar<T: FromStr>(value: &mut T, decoder: &mut Decoder) -> Result<(), Error> {
    if !decoder.null() {
        let parsed = str::from_utf8(decoder.raw_value()?).ok().and_then(|text| text.parse().ok());
        *value = parsed.ok_or_else(|| decoder.wrong_form())?;
    }
    Ok(())
}

impl Decode<'_> for bool {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        scalar(self, decoder)
    }
}

impl Decode<'_> for i64 {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        scalar(self, decoder)
    }
}

impl Decode<'_> for f64 {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        scalar(self, decoder)
    }
}

impl Decode<'_> for u8 {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        scalar(self, decoder)
    }
}

/// A pointer.
impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    fn decode(&mut self, decoder: &mut Decoder<'a>) -> Result<(), Error> {
        if decoder.null() {
            *self = None;
            return Ok(());
        }
        self.get_or_insert_default().decode(decoder)
    }
}

/// A slice. A shorter list leaves the rest of a longer one in place, for a third to uncover.
#[derive(Default)]
pub struct List<T, const MAX: usize = { usize::MAX }> {
    elements: Vec<T>,
    length: usize,
}

impl<T, const MAX: usize> Deref for List<T, MAX> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.elements[..self.length]
    }
}

impl<'a, T: Decode<'a>, const MAX: usize> Decode<'a> for List<T, MAX> {
    fn decode(&mut self, decoder: &mut Decoder<'a>) -> Result<(), Error> {
        self.length = 0;
        if !decoder.null() {
            decoder.array(|decoder| {
                if self.length == MAX {
                    return Err(decoder.too_long());
                }
                if self.length == self.elements.len() {
                    self.elements.push(T::default());
                }
                self.length += 1;
                self.elements[self.length - 1].decode(decoder)
            })?;
        }
        if self.length == 0 {
            self.elements.clear();
        }
        Ok(())
    }
}

/// A `[]byte`.
#[derive(Default)]
pub struct Binary(List<u8>);

impl Deref for Binary {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Decode<'_> for Binary {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        if decoder.peek() != Some(b'"') {
            return self.0.decode(decoder);
        }
        let config = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
        let text = decoder.string()?.replace(['\r', '\n'], "");
        let decoded = GeneralPurpose::new(&alphabet::STANDARD, config).decode(text);
        let elements = decoded.map_err(|_| decoder.wrong_form())?;
        self.0 = List { length: elements.len(), elements };
        Ok(())
    }
}

/// A map, read as its entries in key order.
#[derive(Default)]
pub struct Map<'a, V> {
    entries: Vec<(Text<'a>, V)>,
    /// How many entries have been put in order, over all repetitions.
    ordered: usize,
}

impl<'a, V> Deref for Map<'a, V> {
    type Target = [(Text<'a>, V)];

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<'a, V: Decode<'a>> Decode<'a> for Map<'a, V> {
    fn decode(&mut self, decoder: &mut Decoder<'a>) -> Result<(), Error> {
        if decoder.null() {
            *self = Self::default();
            return Ok(());
        }
        decoder.object(|decoder, key| {
            let mut value = V::default();
            value.decode(decoder)?;
            self.entries.push((key, value));
            Ok(())
        })?;
        // Or a large map, repeated with one key at a time, would be sorted thousands of times.
        self.ordered += self.entries.len();
        if self.ordered > MAX_ORDERED {
            return Err(decoder.too_long());
        }
        self.entries.sort_by(|a, b| a.0.cmp(&b.0));
        self.entries.dedup_by(|later, kept| {
            let is_repeated = later.0 == kept.0;
            if is_repeated {
                std::mem::swap(later, kept);
                decoder.is_ambiguous = true;
            }
            is_repeated
        });
        Ok(())
    }
}

const MAX_ORDERED: usize = 1_000_000;

/// A `struct{}`.
#[derive(Default)]
pub struct Empty;

impl Decode<'_> for Empty {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        if decoder.null() { Ok(()) } else { decoder.object(|decoder, _| decoder.skip()) }
    }
}

/// A value of any type, which is skipped.
#[derive(Default)]
pub struct Anything;

impl Decode<'_> for Anything {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        decoder.skip()
    }
}

/// `Some` if the member is there at all, even as null.
#[derive(Default)]
pub struct Present<T>(pub Option<T>);

impl<'a, T: Decode<'a>> Decode<'a> for Present<T> {
    fn decode(&mut self, decoder: &mut Decoder<'a>) -> Result<(), Error> {
        self.0.get_or_insert_default().decode(decoder)
    }
}
