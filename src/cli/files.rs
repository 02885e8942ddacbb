//! The user's files, as people save them.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use super::Error;
use crate::{
    credentials::{Dialect, DockerConfig, Fingerprinter, Origin},
    support::{Secret, documents::to_utf8},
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
