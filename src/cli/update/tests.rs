//! That an edit changes the intended values and no other byte, however a file is written.

use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::Value;

use super::*;
use crate::{cli::args::LevelArg, proto, support::documents};

const OLD_DIGEST: &str = "sha256:1111111111111111111111111111111111111111111111111111111111111111";
const NEW_DIGEST: &str = "sha256:2222222222222222222222222222222222222222222222222222222222222222";

fn plan(text: &str) -> Result<(SourceFile, Vec<PlannedImage>), String> {
    let file = SourceFile {
        path: "a.yaml".into(),
        name: "a.yaml".into(),
        text: text.into(),
        is_named: true,
    };
    let default = DefaultPolicy { level: LevelArg::Minor, exclude: Vec::new(), min_age: None };
    let mut catalog = ImageCatalog::new(std::slice::from_ref(&file));
    catalog.search(0)?;
    let planned =
        catalog.link().into_iter().filter_map(|image| PlannedImage::new(image, &default, false));
    let images: Vec<_> = planned.collect();
    Ok((file, images))
}

/// `text`, after the answer `tag` for each of its images.
fn updated(text: &str, tag: &str) -> String {
    let (file, mut images) = plan(text).unwrap();
    for image in images.iter_mut().filter(|image| image.policy.is_some()) {
        let (tag, digest) = (tag.to_owned(), NEW_DIGEST.to_owned());
        image.take(
            proto::SelectTagResponse { tag, digest, newer: true, ..Default::default() },
            false,
        );
    }
    plan::withdraw_unwritable(&mut images);
    edited_files(&[file], &images).pop().map_or_else(|| text.to_owned(), |(_, text)| text)
}

/// How one document is written.
#[derive(Clone, Debug)]
struct Style {
    shape: usize,
    quote: &'static str,
    properties: &'static str,
    comment: &'static str,
    noise: &'static str,
    is_pinned: bool,
}

fn style() -> impl Strategy<Value = Style> {
    let noise = [
        "",
        "# image: app:1.2.3 é😀\n\n",
        "note: \"日本語 # imgmeta: ignore\"\n",
        "script: |\n  image: app:1.2.3\n  # imgmeta: ignore\n",
        "other:   {tag: 1.2.3, list: [app:1.2.3, 'é']}   \n",
        "folded: >-\n  one\n  two\nempty:\n",
    ];
    let quotes = select(vec!["", "'", "\""]);
    let properties = select(vec!["", "&anchor ", "  "]);
    let comments = select(vec!["", " # was 1.2.3", "\t# é", "   "]);
    (0..7_usize, quotes, properties, comments, select(noise.to_vec()), any::<bool>()).prop_map(
        |(shape, quote, properties, comment, noise, is_pinned)| Style {
            shape,
            quote,
            properties,
            comment,
            noise,
            is_pinned,
        },
    )
}

/// A document that names `tag`, and the path to the value that holds it.
fn document(style: &Style, tag: &str, needs_quotes: bool, digest: &str) -> (String, &'static str) {
    let Style { shape, properties, comment, noise, .. } = *style;
    let pin = if style.is_pinned { format!("@{digest}") } else { String::new() };
    let quoted = |text: &str, needs_quotes: bool| {
        let quote = if style.quote.is_empty() && needs_quotes { "\"" } else { style.quote };
        format!("{properties}{quote}{text}{quote}")
    };
    let whole = quoted(&format!("host:5000/app:{tag}{pin}"), false);
    let tagged = quoted(&format!("{tag}{pin}"), needs_quotes && pin.is_empty());
    let bare = quoted(tag, needs_quotes);
    let field = if style.is_pinned { digest } else { "" };
    let (body, path) = match shape {
        0 => {
            (format!("containers:\n- name: a\n  image: {whole}{comment}\n"), "/containers/0/image")
        }
        1 => (
            format!("containers: [{{name: é, image: {whole} }}]{comment}\n"),
            "/containers/0/image",
        ),
        2 => {
            (format!("images:\n  - name: app\n    newTag: {tagged}{comment}\n"), "/images/0/newTag")
        }
        3 => (format!("image:\n  tag: {tagged}{comment}\n  repository: app\n"), "/image/tag"),
        4 => (
            format!("image: {{digest: '{field}', repository: app, tag: {bare} }}{comment}\n"),
            "/image/tag",
        ),
        5 => (format!("sidecarImage:\n\n    {whole}{comment}\n"), "/sidecarImage"),
        _ => (format!("image: >-\n  app:{tag}{pin}\n"), "/image"),
    };
    (format!("{noise}{body}"), path)
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_edit_changes_nothing_but_the_intended_values(
        styles in vec(style(), 1..4),
        (tag, needs_quotes) in select(vec![
            ("1.3.0", false), ("v2", false), ("1.10-alpine", false), ("16.10", true), ("17", true),
            ("1e3", true), ("0x1f", true), ("2026-01-31", true), ("no", true), ("1_000", true),
        ]),
        mark in select(vec!["", "\u{feff}"]),
        separator in select(vec!["---\n", "--- # é\n", "...\n---\n", "---\n\u{feff}"]),
        line_end in select(vec!["\n", "\r\n"]),
        has_last_break in any::<bool>(),
    ) {
        let file = |tag: &str, needs_quotes: bool, digest: &str| {
            let parts = styles.iter().map(|style| document(style, tag, needs_quotes, digest).0);
            let text = parts.collect::<Vec<_>>().join(separator);
            let text = if has_last_break { text.as_str() } else { text.trim_end_matches('\n') };
            format!("{mark}{}", text.replace('\n', line_end))
        };
        let edited = updated(&file("1.2.3", false, OLD_DIGEST), tag);
        prop_assert_eq!(&edited, &file(tag, needs_quotes, NEW_DIGEST));

        // And a reader that gives values their types finds the tag, as text.
        let read = documents::parse(edited.into_bytes()).unwrap();
        prop_assert_eq!(read.len(), styles.len());
        for (read, style) in read.iter().zip(&styles) {
            let value = read.pointer(document(style, tag, false, "").1).and_then(Value::as_str);
            prop_assert!(value.is_some_and(|value| value.contains(tag)), "{}", read);
        }
    }

    #[test]
    fn a_damaged_file_is_refused_or_stays_readable(style in style(), at in 0..200_usize, junk in "[ -~\n\té]{0,3}") {
        let mut text = document(&style, "1.2.3", false, OLD_DIGEST).0;
        text.insert_str(text.floor_char_boundary(at), &junk);
        if let Ok((_, before)) = plan(&text) {
            let after = plan(&updated(&text, "16.10")).map(|(_, images)| images.len());
            prop_assert_eq!(after, Ok(before.len()), "{}", text);
        }
    }
}

#[test]
fn an_anchor_is_edited_once_and_its_aliases_stay() {
    let text =
        "base: &base\n  image: {repository: app, tag: &v 1.2.3}\nweb:\n  <<: *base\nlabel: *v\n";
    assert_eq!(updated(text, "1.3.0"), text.replace("1.2.3", "1.3.0"));
}

#[test]
fn an_escaped_value_is_left_alone() {
    let text = r#"{"kind": "Pod", "containers": [{"image": "team\/app:1.2.3"}]}"#;
    assert_eq!(updated(text, "1.3.0"), text);
}

#[test]
fn aliases_that_multiply_are_refused() {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(","));
    let text = format!("a0: &a0 x\n{}", (1..20).map(level).collect::<String>());
    assert!(plan(&text).err().unwrap().contains("counting those of aliases"));
}
