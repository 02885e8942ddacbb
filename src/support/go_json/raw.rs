//! Values that are decoded later, or one element at a time.

use super::decoder::{Decode, Decoder, Error};

/// A `json.RawMessage`: the text of one well-formed value. An absent one reads as null.
#[derive(Clone, Copy)]
pub struct Raw<'a>(&'a [u8]);

impl Default for Raw<'_> {
    fn default() -> Self {
        Self(b"null")
    }
}

impl<'a> Decode<'a> for Raw<'a> {
    fn decode(&mut self, decoder: &mut Decoder<'a>) -> Result<(), Error> {
        self.0 = decoder.raw_value()?;
        Ok(())
    }
}

impl<'a> Raw<'a> {
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn parse<T: Decode<'a>>(self) -> Result<T, Error> {
        let mut value = T::default();
        value.decode(&mut Decoder::new(self.0))?;
        Ok(value)
    }

    /// Visits the elements of a list without building it. Null is an empty list.
    pub fn for_each<T: Decode<'a>>(
        self,
        mut visit: impl FnMut(T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut decoder = Decoder::new(self.0);
        if decoder.null() {
            return Ok(());
        }
        decoder.array(|decoder| {
            let mut element = T::default();
            element.decode(decoder)?;
            visit(element)
        })
    }
}
