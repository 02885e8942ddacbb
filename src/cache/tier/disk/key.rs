//! The folder's own key, which keeps fingerprints the same from one run to the next.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use crate::support::Secret;

/// The key that `folder` holds. `new` takes the place of one that is missing or damaged.
pub fn key_in(folder: &Path, new: &Secret) -> io::Result<Secret> {
    let path = folder.join("key");
    match fs::read(&path).map(Secret::new) {
        Ok(held) if held.expose().len() == new.expose().len() => return Ok(held),
        Ok(_) => {
            tracing::warn!(path = %path.display(), "the disk cache's key is damaged, so its entries are lost (--cache-dir)")
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => fs::create_dir_all(folder)?,
        Err(error) => return Err(error),
    }
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.write_all(new.expose())?;
    file.sync_all()?;
    Ok(new.clone())
}
