//! Helpers for unit tests.

/// The rows of `tests/cases/NAME.jsonl`: inputs with a reference implementation's answers.
pub fn cases(name: &str) -> Vec<serde_json::Value> {
    let path = format!("{}/tests/cases/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    let rows: Vec<_> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!rows.is_empty(), "{name} has no cases");
    rows
}
