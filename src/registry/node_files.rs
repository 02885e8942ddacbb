//! What reading containerd's files and CRI-O's have in common.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;

use crate::support::{excerpt, without_bom};

/// In order of name.
pub fn entries(dir: &Path) -> Result<Vec<PathBuf>, String> {
    let mut paths: Vec<_> = fs::read_dir(dir)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .map_err(|error| unreadable(dir, &error))?;
    paths.sort();
    Ok(paths)
}

pub fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| unreadable(path, &error))
}

pub fn unreadable(path: &Path, error: &io::Error) -> String {
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "; k3s, RKE2 and Talos let only root read these files (the chart's node.readAsRoot)"
        }
        _ => "",
    };
    format!("{}: {error}{remedy}", path.display())
}

pub fn parse_toml<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let bytes = without_bom(bytes);
    // The error's own text quotes the line, which may hold a header's secret.
    toml::from_slice(bytes).map_err(|error| {
        match error.span().and_then(|at| bytes.get(..at.start)) {
            Some(before) => {
                format!(
                    "line {}: {}",
                    before.split(|b| *b == b'\n').count(),
                    excerpt(error.message())
                )
            }
            None => excerpt(error.message()),
        }
    })
}

/// Names a key, and never its value.
pub fn not_followed(file: &str, key: &str) -> String {
    format!("{file} has the key \"{}\", which the daemon does not follow", excerpt(key))
}
