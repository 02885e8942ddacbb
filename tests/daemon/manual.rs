//! The manual's links, and the daemon's help.

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

use crate::support::*;

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// The Markdown files at the root, in `docs` and in each example.
fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut folders = vec![root.to_owned(), root.join("docs")];
    folders.extend(entries(&root.join("examples")).filter(|path| path.is_dir()));
    let files = folders.iter().flat_map(|folder| entries(folder));
    files.filter(|file| file.extension().is_some_and(|extension| extension == "md")).collect()
}

/// A page's text without its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = prose(page);
    let headings = text.lines().filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    headings.map(anchor).collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() { page.to_owned() } else { page.parent().unwrap().join(path) };
    target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|found| found == anchor))
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let relative_link = Regex::new(r"\]\(([^):]+)\)").unwrap();
    let mut checked = 0;
    let mut broken = Vec::new();
    for page in pages() {
        for link in relative_link.captures_iter(&prose(&page)) {
            checked += 1;
            if !resolves(&page, &link[1]) {
                broken.push(format!("{}: {}", page.display(), &link[1]));
            }
        }
    }
    assert!(checked > 100, "only {checked} links were found");
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn a_missing_page_or_anchor_is_a_broken_link() {
    let readme = Path::new(env!("CARGO_MANIFEST_DIR")).join("README.md");
    assert!(resolves(&readme, "docs/concepts.md#grant"));
    assert!(!resolves(&readme, "docs/concepts.md#absent"));
    assert!(!resolves(&readme, "docs/absent.md"));
}

fn flags(help: &str) -> Vec<&str> {
    help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next()).collect()
}

#[tokio::test]
async fn the_short_help_lists_the_common_flags_and_the_long_help_starts_with_them() {
    let short_help = Cli::new(&["serve", "-h"]).stdout().await;
    let long_help = Cli::new(&["serve", "--help"]).stdout().await;
    let common = flags(&short_help);
    let all = flags(&long_help);

    assert_eq!(common.len(), 12, "{short_help}");
    assert!(common.contains(&"kubeconfig"), "{short_help}");
    assert!(short_help.contains("Common options:"), "{short_help}");
    assert!(short_help.contains("see more with '--help'"), "{short_help}");
    assert!(all.starts_with(&common), "{long_help}");
    assert!(all[common.len()..].contains(&"max-pending"), "{long_help}");
}
