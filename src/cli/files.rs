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
    if is_blank(&content) {
        return Ok(b"{}".to_vec());
    }
    check(&content).map_err(|error| {
        Error::Usage(format!("the Docker config {} is malformed: {error}", path.display()))
    })?;
    Ok(content)
}

/// The file that crane would read: Docker's or, where Docker has none, Podman's.
pub fn own_docker_config() -> Option<PathBuf> {
    let at_home = env::home_dir().map(|home| home.join(".docker/config.json"));
    let named = path_in("DOCKER_CONFIG").map(|folder| folder.join("config.json"));
    let has_docker = at_home.iter().chain(&named).any(|path| path.is_file());
    let path = if has_docker { named.or(at_home)? } else { podman_config()? };
    let is_empty = fs::read(&path).is_ok_and(|content| is_blank(&to_utf8(content)));
    if path.is_file() && !is_empty { Some(path) } else { None }
}

fn podman_config() -> Option<PathBuf> {
    let config_home = path_in("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config")));
    let folders = path_in("XDG_RUNTIME_DIR").into_iter().chain(config_home);
    let usual = folders.map(|folder| folder.join("containers/auth.json"));
    path_in("REGISTRY_AUTH_FILE").into_iter().chain(usual).find(|path| path.is_file())
}

fn check(content: &[u8]) -> Result<(), String> {
    let fingerprinter = Fingerprinter::new(&Secret::default());
    let config = DockerConfig::parse(content, Dialect::Docker, &Origin::default(), &fingerprinter);
    config.map(drop).map_err(|error| error.to_string())
}

/// Docker takes that for no config.
fn is_blank(content: &[u8]) -> bool {
    content.trim_ascii().is_empty()
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}
