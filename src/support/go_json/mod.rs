//! JSON decoded as Go's `encoding/json` decodes it, since that is how a node reads an image, a
//! Docker config and a registry's replies.
//!
//! serde cannot stand in. Go decodes each member over what earlier ones left, matches names under
//! Unicode folding, and replaces bad UTF-8 and lone surrogates.

mod decoder;
mod raw;
mod time;
mod values;

pub use decoder::{Decode, Decoder, Error, is_name};
pub use raw::Raw;
pub use time::Time;
pub use values::{Anything, Binary, Empty, List, Map, Present, Text};

/// A value, and what was noticed while it was decoded.
pub struct Decoded<T> {
    pub value: T,
    /// A name was repeated, or matched only by Unicode folding. Other parsers read something else.
    pub is_ambiguous: bool,
}

pub fn decode<'a, T: Decode<'a>>(json: &'a [u8]) -> Result<Decoded<T>, Error> {
    let mut decoder = Decoder::new(json);
    let mut value = T::default();
    value.decode(&mut decoder)?;
    decoder.end()?;
    Ok(Decoded { value, is_ambiguous: decoder.is_ambiguous })
}

/// As [`decode`], where it does not matter how other parsers read the text.
pub fn from_slice<'a, T: Decode<'a>>(json: &'a [u8]) -> Result<T, Error> {
    Ok(decode(json)?.value)
}

/// Declares structs that decode as Go's do. Each field names its JSON member.
macro_rules! go_structs {
    ($($(#[$meta:meta])* pub struct $name:ident<$life:lifetime> {
        $($member:literal => $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Default)]
        pub struct $name<$life> { $(pub $field: $type,)* }

        impl<$life> $crate::support::go_json::Decode<$life> for $name<$life> {
            fn decode(
                &mut self,
                decoder: &mut $crate::support::go_json::Decoder<$life>,
            ) -> Result<(), $crate::support::go_json::Error> {
                if decoder.null() {
                    return Ok(());
                }
                $(let mut $field = false;)*
                decoder.object(|decoder, key| {
                    $(if $crate::support::go_json::is_name(&key, $member) {
                        decoder.is_ambiguous |= std::mem::replace(&mut $field, true) || !key.is_ascii();
                        return decoder.member($member, &mut self.$field);
                    })*
                    decoder.skip()
                })
            }
        }
    )*};
}
pub(crate) use go_structs;

#[cfg(test)]
mod tests {
    use super::*;

    go_structs! {
        pub struct Outer<'a> {
            "Name" => name: Text<'a>,
            "size" => size: i64,
            "words" => words: List<Text<'a>>,
            "labels" => labels: Map<'a, Text<'a>>,
            "data" => data: Binary,
            "keys" => inner: Option<Box<Outer<'a>>>,
        }
    }

    impl<'a> Decode<'a> for Box<Outer<'a>> {
        fn decode(&mut self, decoder: &mut Decoder<'a>) -> Result<(), Error> {
            (**self).decode(decoder)
        }
    }

    fn read(json: &str) -> Outer<'_> {
        decode(json.as_bytes()).unwrap().value
    }

    fn fault(json: &str) -> String {
        decode::<Outer>(json.as_bytes()).err().expect(json).to_string()
    }

    #[test]
    fn members_are_decoded_over_earlier_ones() {
        let outer = read(
            r#"{"name":"a","NAME":null,"keys":{"size":1},"\u212aey\u017f":{"name":"b"},
            "words":["a","b","c"],"words":["d"],"words":[null,"e",null,null],
            "labels":{"z":"1","a":"2"},"labels":{"z":null}}"#,
        );
        let inner = outer.inner.unwrap();
        assert_eq!((&*outer.name, inner.size, &*inner.name), ("a", 1, "b"));
        assert_eq!(*outer.words, ["d", "e", "c", ""]);
        assert_eq!(*outer.labels, [("a".into(), "2".into()), ("z".into(), "".into())]);
        assert_eq!(*read(r#"{"words":["a"],"words":[],"words":[null]}"#).words, [""]);
        assert!(read(r#"{"keys":{},"keys":null}"#).inner.is_none());
    }

    #[test]
    fn only_what_other_parsers_read_otherwise_is_ambiguous() {
        let is_ambiguous = |json: &str| decode::<Outer>(json.as_bytes()).unwrap().is_ambiguous;
        assert!(!is_ambiguous(r#"{"NAME":"a","x":1,"x":2,"labels":{"a":"","A":""}}"#));
        assert!(is_ambiguous(r#"{"keys":{"size":1,"Size":1}}"#));
        assert!(is_ambiguous(r#"{"\u017fize":1}"#));
        assert!(is_ambiguous(r#"{"labels":{"a":"","a":""}}"#));
    }

    #[test]
    fn each_bad_byte_and_lone_surrogate_is_replaced() {
        let json = b"{\"name\":\"\xe2\x82a\\ud800\\u0041\\udc00\\ud83d\\ude00\\/\\n\xc3\xa9\"}";
        let name = decode::<Outer>(json).unwrap().value.name;
        assert_eq!(name, "\u{fffd}\u{fffd}a\u{fffd}A\u{fffd}😀/\né");
    }

    #[test]
    fn bytes_are_padded_base64_or_a_list() {
        assert_eq!(&*read(r#"{"data":"e3\r\n1="}"#).data, b"{}");
        assert_eq!(&*read(r#"{"data":[1,null,255]}"#).data, [1, 0, 255]);
        for json in [r#"{"data":"e30"}"#, r#"{"data":[256]}"#, r#"{"data":[-0]}"#] {
            assert!(fault(json).contains("\"data\""), "{json}");
        }
    }

    #[test]
    fn faults_are_named_and_never_quoted() {
        assert_eq!(fault(r#"{"size":1e3}"#), "the field \"size\" has the wrong type or form");
        assert_eq!(fault("{\n \"x\":01}"), "invalid JSON at line 2, column 7");
        assert_eq!(fault("[]"), "expected a JSON object");
        for json in ["", "{", "{}x", "<p>", r#"{"x":[1,]}"#, r#"{"x":{"a"}}"#, r#"{"x":"\x"}"#]
            .into_iter()
            .chain([r#"{"x":1.}"#, r#"{"x":-}"#, r#"{"x":[}]}"#, r#"{"x":nul}"#, "{\"\t\":1}"])
        {
            assert!(fault(json).starts_with("invalid JSON"), "{json}");
        }
        read(r#" {"x":[{"a":{},"b":[[],-0.5E+3,true]},false,1e999]} "#);
    }

    #[test]
    fn ten_thousand_levels_are_read() {
        let nested = |levels| format!("{{\"x\":{}{}}}", "[".repeat(levels), "]".repeat(levels));
        read(&nested(9_999));
        assert!(fault(&nested(10_000)).contains("nested"));
    }
}
