//! YAML and JSON files, as people save them.

use serde_json::Value;

use super::without_bom;

/// As for JSON.
const MAX_DEPTH: usize = 128;

/// Each document of the file. An error quotes none of its lines.
pub fn parse(bytes: Vec<u8>) -> Result<Vec<Value>, String> {
    let text = String::from_utf8(to_utf8(bytes))
        .map_err(|_| "it is not UTF-8 or UTF-16; save it as UTF-8")?;
    // Joining files leaves a byte-order mark at the start of each part.
    let text = text.replace("\n\u{feff}", "\n");
    let as_json: Result<_, _> = serde_json::Deserializer::from_str(&text).into_iter().collect();
    as_json.or_else(|json_error| {
        from_yaml(&text).map_err(|yaml_error| fault(&text, &json_error, &yaml_error))
    })
}

/// Drops a byte-order mark, and converts the UTF-16 that PowerShell's `>` writes.
pub fn to_utf8(bytes: Vec<u8>) -> Vec<u8> {
    let (units, decode): (_, fn([u8; 2]) -> u16) = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        bytes => return without_bom(bytes).to_vec(),
    };
    let units: Vec<_> = units.as_chunks().0.iter().copied().map(decode).collect();
    String::from_utf16_lossy(&units).into_bytes()
}

fn fault(text: &str, json_error: &serde_json::Error, yaml_error: &serde_saphyr::Error) -> String {
    let fault = match text.trim_start() {
        start if start.starts_with("//") => "invalid JSON: it cannot have comments".to_owned(),
        start if start.starts_with('{') => format!("invalid JSON: {json_error}"),
        _ => format!("invalid YAML: {yaml_error}"),
    };
    // Text pasted from a web page has them, and no editor shows them.
    match text.lines().position(|line| line.contains('\u{a0}')) {
        Some(index) => format!("{fault}; line {} has a no-break space", index + 1),
        None => fault,
    }
}

fn from_yaml(text: &str) -> Result<Vec<Value>, serde_saphyr::Error> {
    // A rendered chart with CRDs is far past the default budget, and often repeats a label.
    let mut budget = serde_saphyr::Budget::default();
    (budget.max_documents, budget.max_nodes, budget.max_events) =
        (usize::MAX, usize::MAX, usize::MAX);
    budget.max_depth = MAX_DEPTH;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.duplicate_keys = serde_saphyr::DuplicateKeyPolicy::LastWins;
    // kubectl takes a short commit hash such as 123e4567 for text, since no float is that large.
    options.non_finite_float_policy = serde_saphyr::NonFiniteFloatPolicy::AsString;
    // A snippet would quote the file, which may hold a Secret.
    options.with_snippet = false;
    serde_saphyr::from_str_multiple_with_options(text, options)
}
