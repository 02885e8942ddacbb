//! A report as one page that loads nothing.
//!
//! The report travels as JSON, and the script makes only text nodes of it. The page's policy lets
//! just that script and that style sheet run, by their hashes.

use std::fmt::Write;

use base64::{Engine, prelude::BASE64_STANDARD};
use sha2::{Digest, Sha256};

use super::{model::Report, summary};
use crate::{
    cli::Error,
    support::{is_unprintable, printable},
};

const BODY: &str = include_str!("page/body.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = include_str!("page/script.js");
const SUMMARY_WIDTH: usize = 100;

pub fn page(report: &Report) -> Result<String, Error> {
    let json = serde_json::to_string(report)
        .map_err(|error| Error::Other(format!("cannot print the report: {error}")))?;
    let data = script_text(&json);
    let title = html_text(&report.title());
    let lines = summary::lines(report, SUMMARY_WIDTH);
    let summary = Vec::from_iter(lines.iter().map(|line| html_text(line))).join("\n");
    let [style_hash, script_hash] = [STYLE, SCRIPT].map(hash);
    Ok(format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src '{style_hash}'; script-src '{script_hash}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{STYLE}</style>
</head>
<body>
<noscript><pre>{summary}

The charts and tables need JavaScript.</pre></noscript>
{BODY}<script type="application/json" id="report">{data}</script>
<script>{SCRIPT}</script>
</body>
</html>
"#
    ))
}

/// A browser hashes the text as it has parsed it, with Unix line ends.
fn hash(source: &str) -> String {
    format!("sha256-{}", BASE64_STANDARD.encode(Sha256::digest(source.replace("\r\n", "\n"))))
}

fn html_text(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// JSON that cannot end its element, and in which what would reorder text is spelled out.
fn script_text(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '<' => text.push_str(r"\u003c"),
            c if is_unprintable(c) => _ = write!(text, r"\{}", c.escape_unicode()),
            c => text.push(c),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_an_image_neither_ends_the_script_nor_reorders_the_page() {
        let json = serde_json::to_string("</script><!-- \\\u{202e}").unwrap();
        let text = script_text(&json);
        assert!(!text.contains('<'));
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), r"</script><!-- \\u{202e}");
    }
}
