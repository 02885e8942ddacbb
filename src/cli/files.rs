//! The user's files, as people save them.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use super::Error;
use crate::{
    credentials::{Dialect, DockerConfig, Fingerprinter, Origin},
    support::{Secret, without_bom},
};

pub fn read(flag: &str, path: &Path) -> Result<Vec<u8>, Error> {
    fs::read(path).map_err(|error| Error::Usage(format!("{flag} {}: {error}", path.display())))
}

/// Checked here, where an error can name the file.
pub fn read_docker_config(path: &Path) -> Result<Vec<u8>, Error> {
    let content = to_utf8(read("the Docker config", path)?);
    DockerConfig::parse(
        &content,
        Dialect::Docker,
        &Origin::default(),
        &Fingerprinter::new(&Secret::default()),
    )
    .map_err(|error| {
        Error::Usage(format!("the Docker config {} is malformed: {error}", path.display()))
    })?;
    Ok(content)
}

pub fn own_docker_config() -> Option<PathBuf> {
    let dir = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let path = dir.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json");
    // Docker takes an empty file for no config.
    fs::metadata(&path).is_ok_and(|file| file.len() > 0).then_some(path)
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
