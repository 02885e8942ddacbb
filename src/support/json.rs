//! Helpers for JSON that serde decodes. What a node decodes with Go's own rules is in `go_json`.

use serde::{Deserialize, Deserializer};

/// How many values a document holds at any depth, found without building one of them.
pub fn count_values(json: &[u8]) -> usize {
    let mut count = 1;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b',' if !is_in_string => count += 1,
            // The first item has no comma.
            b'[' | b'{' if !is_in_string => {
                count += usize::from(!matches!(bytes.as_slice().first(), Some(b']' | b'}')));
            }
            _ => {}
        }
    }
    count
}

/// For `deserialize_with`: null gives the default, as it does in the API server.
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
        assert_eq!(count_values(br#"{"a,": ["\",", "\\", 3], "b": {"c": ",["}}"#), 7);
    }

    #[test]
    fn nested_values_count_though_no_comma_parts_them() {
        assert_eq!(count_values(br#"[[{"a": {"a": []}}]]"#), 5);
    }
}
