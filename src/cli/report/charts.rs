//! A report's charts. Each counts every image once.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use super::rows::{ImageRow, Signature};
use crate::image::Platform;

const UNKNOWN: &str = "Unknown";
const NOT_STATED: &str = "Not stated";
const OTHER: &str = "Other";
/// Of a chart whose bars are the most common values.
const MAX_BARS: usize = 5;
/// The days at which each bar ends.
const AGES: [(u64, &str, Tone); 4] = [
    (30, "Under 30 days", Tone::Good),
    (90, "30 to 90 days", Tone::Good),
    (365, "90 days to a year", Tone::Warning),
    (u64::MAX, "Over a year", Tone::Bad),
];

/// How the images divide by one property.
#[derive(Serialize)]
pub struct Chart {
    pub title: &'static str,
    pub bars: Vec<Bar>,
}

/// The images that have one value of it.
#[derive(Serialize)]
pub struct Bar {
    pub label: String,
    pub images: usize,
    tone: Tone,
}

/// Whether a bar is good news.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Tone {
    Good,
    Plain,
    Warning,
    Bad,
    Unknown,
}

/// Also tells each image which bars it is in.
pub fn draw(images: &mut [ImageRow]) -> Vec<Chart> {
    let ages = AGES.map(|(_, label, tone)| (label.to_owned(), tone));
    let signatures = [
        ("Verified", Tone::Good),
        ("Signed, not verified", Tone::Plain),
        ("Not trusted", Tone::Bad),
        ("Unsigned", Tone::Warning),
    ];
    let signatures = signatures.map(|(label, tone)| (label.to_owned(), tone));
    let (platform_sets, bases) = (most_common(images, platforms), most_common(images, base));
    vec![
        chart("Age", images, ages.into(), age),
        chart("Platforms", images, platform_sets, platforms),
        chart("Base images", images, bases, base),
        chart("Signatures", images, signatures.into(), signature),
    ]
}

/// A label that `bars` lacks counts as "Other".
fn chart(
    title: &'static str,
    images: &mut [ImageRow],
    bars: Vec<(String, Tone)>,
    label_of: fn(&ImageRow) -> String,
) -> Chart {
    let rest = [(OTHER, Tone::Plain), (NOT_STATED, Tone::Unknown), (UNKNOWN, Tone::Unknown)];
    let other = bars.len();
    let bars = bars.into_iter().chain(rest.map(|(label, tone)| (label.to_owned(), tone)));
    let mut bars = Vec::from_iter(bars.map(|(label, tone)| Bar { label, images: 0, tone }));
    for image in images {
        let label = label_of(image);
        let position = bars.iter().position(|bar| bar.label == label).unwrap_or(other);
        bars[position].images += 1;
        image.bars.push(position);
    }
    Chart { title, bars }
}

fn most_common(images: &[ImageRow], label_of: fn(&ImageRow) -> String) -> Vec<(String, Tone)> {
    let mut counts = BTreeMap::<_, usize>::new();
    for label in images.iter().map(label_of).filter(|it| ![UNKNOWN, NOT_STATED].contains(&&**it)) {
        *counts.entry(label).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts.into_iter().take(MAX_BARS).map(|(label, _)| (label, Tone::Plain)).collect()
}

fn absent(image: &ImageRow) -> String {
    if image.is_read { NOT_STATED } else { UNKNOWN }.to_owned()
}

fn age(image: &ImageRow) -> String {
    let bar = image.age_days.and_then(|days| AGES.iter().find(|(end, ..)| days < *end));
    bar.map_or_else(|| absent(image), |(_, label, _)| (*label).to_owned())
}

/// As nodes are labelled, and with Linux taken for granted.
fn platforms(image: &ImageRow) -> String {
    let labelled = |text: &String| Some(text.parse::<Platform>().ok()?.as_labelled()?.to_string());
    let mut names = Vec::from_iter(image.platforms.iter().filter_map(labelled));
    names.sort_unstable();
    names.dedup();
    let names = Vec::from_iter(names.iter().map(|name| name.trim_start_matches("linux/")));
    match names[..] {
        [] => absent(image),
        [only] => format!("{only} only"),
        [_, _, _, ..] if names.contains(&"amd64") && names.contains(&"arm64") => {
            "amd64, arm64 and more".to_owned()
        }
        _ => names.join(", "),
    }
}

fn base(image: &ImageRow) -> String {
    let name = image.base.split('@').next().unwrap_or_default();
    let name = name.trim_start_matches("index.docker.io/").trim_start_matches("docker.io/");
    if name.is_empty() { absent(image) } else { name.trim_start_matches("library/").to_owned() }
}

fn signature(image: &ImageRow) -> String {
    let label = match image.signature {
        Signature::Verified => "Verified",
        Signature::Signed => "Signed, not verified",
        Signature::Untrusted => "Not trusted",
        Signature::Unsigned => "Unsigned",
        Signature::Unknown => UNKNOWN,
    };
    label.to_owned()
}
