//! JSON objects read as Go reads them: field names in any case, and null for absent.

use std::{borrow::Cow, fmt};

use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

const MAX_FIELDS: usize = 1024;

/// Says where the fault is and never quotes a value, which may be a password.
#[derive(Clone, Debug, thiserror::Error)]
pub enum JsonError {
    #[error("invalid JSON at line {line}, column {column}")]
    Syntax { line: usize, column: usize },
    #[error("expected a JSON object of at most {MAX_FIELDS} fields")]
    NotAnObject,
    #[error("the field \"{0}\" has the wrong type or form")]
    Field(&'static str),
}

impl From<serde_json::Error> for JsonError {
    fn from(error: serde_json::Error) -> Self {
        if error.is_data() {
            Self::NotAnObject
        } else {
            Self::Syntax { line: error.line(), column: error.column() }
        }
    }
}

#[derive(Default)]
pub struct Object<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Object<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, JsonError> {
        Ok(serde_json::from_slice::<Option<Self>>(bytes)?.unwrap_or_default())
    }

    /// The last field of that name which is not null.
    pub fn optional<T: Deserialize<'a>>(&self, name: &'static str) -> Result<Option<T>, JsonError> {
        let mut fields = self.0.iter().rev();
        fields
            .find(|(key, value)| key.eq_ignore_ascii_case(name) && value.get() != "null")
            .map(|(_, value)| serde_json::from_str(value.get()).map_err(|_| JsonError::Field(name)))
            .transpose()
    }

    pub fn get<T: Deserialize<'a> + Default>(&self, name: &'static str) -> Result<T, JsonError> {
        self.optional(name).map(Option::unwrap_or_default)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(key, _)| key.eq_ignore_ascii_case(name))
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Object<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields;

        impl<'de> de::Visitor<'de> for Fields {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut fields = Vec::new();
                while let Some(field) = map.next_entry()? {
                    if fields.len() == MAX_FIELDS {
                        return Err(de::Error::custom("too many fields"));
                    }
                    fields.push(field);
                }
                Ok(Object(fields))
            }
        }

        deserializer.deserialize_map(Fields)
    }
}

/// About how many values a document holds at any depth, found without building one of them.
pub fn count_values(json: &[u8]) -> usize {
    let (mut count, mut is_in_string) = (1, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b',' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// For `deserialize_with`: null gives the default, as in Go.
pub fn nullable<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_in_strings_are_no_values() {
        assert_eq!(count_values(br#"{"a,": ["\",", "\\", 3], "b": {"c": ",,"}}"#), 4);
    }
}
