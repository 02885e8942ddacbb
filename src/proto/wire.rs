//! Measures a request in protobuf's wire form, before it is decoded.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::{Kind, MessageDescriptor};

use super::json::descriptors;

/// As deep as prost decodes.
const MAX_DEPTH: usize = 100;

/// How many items the lists and maps of a request to `method` hold, at any depth. Two bytes make
/// one, and it takes far more memory than that. `None` if the request is malformed.
pub fn count_items(method: &str, request: &[u8]) -> Option<usize> {
    let is_method = |service: prost_reflect::ServiceDescriptor| {
        service.methods().find(|known| known.name() == method)
    };
    match descriptors().services().find_map(is_method) {
        Some(method) => count(&method.input(), request, MAX_DEPTH),
        // Nothing will decode it.
        None => Some(0),
    }
}

fn count(message: &MessageDescriptor, mut wire: &[u8], depth: usize) -> Option<usize> {
    let mut items = 0;
    while !wire.is_empty() {
        let (number, wire_type) = decode_key(&mut wire).ok()?;
        let start = wire;
        skip_field(wire_type, number, &mut wire, DecodeContext::default()).ok()?;
        let Some(field) = message.get_field(number) else { continue };
        items += usize::from(field.is_list() || field.is_map());
        if let (Kind::Message(inner), WireType::LengthDelimited) = (field.kind(), wire_type) {
            let mut content = &start[..start.len() - wire.len()];
            decode_varint(&mut content).ok()?;
            items += count(&inner, content, depth.checked_sub(1)?)?;
        }
    }
    Some(items)
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::{ListValue, Struct, Value, value};

    use super::*;
    use crate::proto::ResolvePodRequest;

    #[test]
    fn items_count_at_any_depth_and_text_holds_none() {
        let list = value::Kind::ListValue(ListValue { values: vec![Value::default(); 5] });
        let pod = Struct { fields: [("spec".to_owned(), Value { kind: Some(list) })].into() };
        let pod_json = "h".repeat(100).into();
        let wire =
            ResolvePodRequest { pod: Some(pod), pod_json, ..Default::default() }.encode_to_vec();
        assert_eq!(count_items("ResolvePod", &wire), Some(6));
        assert_eq!(count_items("ResolvePod", &wire[..wire.len() - 1]), None);
    }
}
