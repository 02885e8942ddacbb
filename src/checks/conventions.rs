//! Keeps the source and the manual to what the manual says of them.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::Path,
    sync::LazyLock,
};

use clap::Args;
use regex::{Captures, Regex};

use crate::{app::config::Config, image::Reason};

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// Each file under `folder` by its path from `src`, without `.rs`.
fn sources(folder: &str) -> Vec<(String, String)> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap();
    let paths = entries.map(|entry| format!("{folder}/{}", entry.unwrap().file_name().display()));
    let of = |path: String| match path.strip_suffix(".rs") {
        Some(name) => vec![(name["src/".len()..].to_owned(), read(&path))],
        None if Path::new(env!("CARGO_MANIFEST_DIR")).join(&path).is_dir() => sources(&path),
        None => Vec::new(),
    };
    paths.flat_map(of).collect()
}

/// Every path that `source` imports outside its tests, with braces expanded.
fn imports(source: &str) -> Vec<String> {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        [r"use ([^;]+);|(crate(?:::\w+)+)", r"([\w:]*)\{([^{}]*)\}"]
            .map(|it| Regex::new(it).unwrap())
    });
    let [uses, group] = &*PATTERNS;
    let mut paths: String = uses
        .captures_iter(source)
        .map(|found| found.extract::<1>().1[0].to_owned() + ",")
        .collect();
    paths.retain(|c| !c.is_whitespace());
    while group.is_match(&paths) {
        let expand = |found: &Captures| {
            found[2]
                .split_terminator(',')
                .map(|one| found[1].to_owned() + one)
                .collect::<Vec<_>>()
                .join(",")
        };
        paths = group.replace_all(&paths, expand).into_owned();
    }
    paths.split(',').map(String::from).collect()
}

#[test]
fn modules_import_only_from_the_rows_above_their_own() {
    let architecture = read("docs/architecture.md");
    let table = architecture.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
    let rows: Vec<_> =
        table.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect();
    let row = |module: &str| rows.iter().position(|row| *row == module).expect(module);
    for (file, source) in
        sources("src").iter().filter(|(file, _)| !["lib", "main"].contains(&&**file))
    {
        let (module, _) = file.split_once('/').expect("no loose file in src");
        if module == "checks" || file.ends_with("tests") {
            continue;
        }
        for import in imports(source) {
            let (from, rest) = import.split_once("::").unwrap_or_default();
            let other = rest.split("::").next().unwrap();
            assert!(from != "crate" || row(other) <= row(module), "{file} imports {other}");
            let is_behind_api =
                ["cache", "credentials", "resolver", "warming", "inventory"].contains(&other);
            assert!(
                !(module == "server" && from == "crate" && is_behind_api),
                "{file} imports {other}"
            );
        }
        assert!(module == "cluster" || !source.contains("kube::"), "{file} uses kube");
        assert!(
            module != "api" || !["tonic", "axum", "hyper"].iter().any(|name| source.contains(name)),
            "{file} knows a transport"
        );
    }
}

#[test]
fn no_two_files_import_each_other() {
    let files: HashMap<_, _> = sources("src").into_iter().collect();
    let mut edges = HashSet::new();
    for (file, source) in files.iter().filter(|(file, _)| !file.ends_with("/mod")) {
        let Some((folder, _)) = file.rsplit_once('/') else { continue };
        let exported =
            files.get(&format!("{folder}/mod")).map(|parent| imports(parent)).unwrap_or_default();
        for name in imports(source).iter().filter_map(|path| path.strip_prefix("super::")) {
            let path = exported.iter().find(|path| path.ends_with(&format!("::{name}")));
            let sibling = path.map_or(name, String::as_str).split("::").next().unwrap();
            edges.insert((file.clone(), format!("{folder}/{sibling}")));
        }
    }
    assert!(edges.contains(&("resolver/fetch".into(), "resolver/failures".into())));
    let cycles: Vec<_> =
        edges.iter().filter(|(a, b)| a < b && edges.contains(&(b.clone(), a.clone()))).collect();
    assert!(cycles.is_empty(), "{cycles:?}");
}

#[test]
fn every_flag_metric_and_reason_is_in_the_manual() {
    let flags = ["configuration", "credentials", "cloud-identity"]
        .map(|page| read(&format!("docs/{page}.md")))
        .concat();
    for flag in Config::augment_args(clap::Command::new("serve")).get_arguments() {
        let name = format!("`--{}", flag.get_long().unwrap());
        assert!(flags.contains(&name), "{name}");
    }
    let source: String = sources("src/metrics").into_iter().map(|(_, source)| source).collect();
    let metrics = read("docs/metrics.md");
    for name in Regex::new(r"imgmeta_\w+").unwrap().find_iter(&source) {
        assert!(metrics.contains(&format!("`{}`", name.as_str())), "{}", name.as_str());
    }
    let api = read("docs/api.md");
    for reason in Reason::ALL {
        assert!(api.contains(&format!("`{}`", reason.as_str())), "{reason:?}");
    }
}
