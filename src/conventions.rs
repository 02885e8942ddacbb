//! Keeps the source and the manual to what the manual says of them.

use std::{collections::HashMap, fs, path::Path};

use clap::Args;
use regex::Regex;

use crate::{config::Config, failure::Reason};

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn source_of(path: &Path) -> String {
    if !path.is_dir() {
        return fs::read_to_string(path).unwrap();
    }
    fs::read_dir(path).unwrap().map(|entry| source_of(&entry.unwrap().path())).collect()
}

#[test]
fn modules_import_only_from_the_rows_above_their_own() {
    let architecture = read("docs/architecture.md");
    let table = architecture.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
    let quoted = Regex::new("`([a-z]+)`").unwrap();
    let first_cells =
        table.lines().filter_map(|line| line.strip_prefix("| `").and(line.split('|').nth(1)));
    let rows: HashMap<_, _> = first_cells
        .enumerate()
        .flat_map(|(row, cell)| {
            quoted.captures_iter(cell).map(move |name| (name[1].to_owned(), row))
        })
        .collect();
    let outside_the_order =
        ["conventions", "internals", "lib", "main", "properties", "simulation", "testing"];
    let imports = Regex::new(r"(?s)crate::(\w+)|use crate::\{(.*?)\};").unwrap();
    let nested = Regex::new(r"::\{[^{}]*\}|::\w+").unwrap();

    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if outside_the_order.contains(&module) {
            continue;
        }
        let row = rows.get(module).unwrap_or_else(|| panic!("docs/architecture.md lacks {module}"));
        let source = source_of(&path);
        for found in imports.captures_iter(&source) {
            let mut names = found.get(1).or(found.get(2)).unwrap().as_str().to_owned();
            while nested.is_match(&names) {
                names = nested.replace_all(&names, "").into_owned();
            }
            for name in names
                .split(',')
                .map(str::trim)
                .filter(|name| ![module, "", "testing"].contains(name))
            {
                assert!(rows[name] < *row, "{module} imports {name}");
            }
        }
        assert!(module == "cluster" || !source.contains("kube::"), "{module} uses kube");
    }
}

#[test]
fn every_flag_metric_and_reason_is_in_the_manual() {
    let flags = read("docs/configuration.md") + &read("docs/credentials.md");
    for flag in Config::augment_args(clap::Command::new("serve")).get_arguments() {
        let name = format!("`--{}", flag.get_long().unwrap());
        assert!(flags.contains(&name), "{name}");
    }
    let (source, metrics) = (read("src/metrics.rs"), read("docs/metrics.md"));
    for name in Regex::new(r"imgmeta_\w+").unwrap().find_iter(&source) {
        assert!(metrics.contains(&format!("`{}`", name.as_str())), "{}", name.as_str());
    }
    let api = read("docs/api.md");
    for reason in Reason::ALL {
        assert!(api.contains(&format!("`{}`", reason.as_str())), "{reason:?}");
    }
}
