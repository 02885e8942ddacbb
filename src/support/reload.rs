//! Values parsed from files that change under a running daemon.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::RwLock;

use super::{Key, Secret};

/// Polling needs no knowledge of how the kubelet swaps the links in a mounted volume.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Parses `paths` now, and again whenever their content changes, for as long as the value is held.
/// Content that does not parse leaves the last value in place, since it may be half written.
/// A missing file gives `when_missing`, if that is anything.
pub fn follow<T: Send + Sync + 'static, const N: usize>(
    paths: [PathBuf; N],
    parse: impl Fn([&[u8]; N]) -> Result<T, String> + Send + 'static,
    when_missing: fn() -> Option<T>,
) -> Result<Arc<RwLock<T>>, String> {
    let names = paths.each_ref().map(|path| path.display().to_string()).join(", ");
    let files = read(&paths).map_err(|error| format!("{names}: {error}"))?;
    let value =
        Arc::new(RwLock::new(parse(exposed(&files)).map_err(|error| format!("{names}: {error}"))?));
    let mut version = Some(Key::of(&exposed(&files)));
    let holder = Arc::downgrade(&value);
    let poll = move || loop {
        std::thread::sleep(POLL_INTERVAL);
        let Some(value) = holder.upgrade() else { return };
        let files = read(&paths);
        let seen = files.as_ref().ok().map(|files| Key::of(&exposed(files)));
        if std::mem::replace(&mut version, seen) == seen {
            continue;
        }
        let parsed = match files {
            Ok(files) => parse(exposed(&files)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                when_missing().ok_or(error.to_string())
            }
            Err(error) => Err(error.to_string()),
        };
        match parsed {
            Ok(parsed) => {
                *value.write() = parsed;
                tracing::info!(files = names, "reloaded");
            }
            Err(error) => {
                tracing::warn!(files = names, error, "cannot reload; keeping the last good content")
            }
        }
    };
    // A thread of its own, since a stalled volume must not stall the runtime.
    std::thread::Builder::new()
        .name("reload".into())
        .spawn(poll)
        .map_err(|error| error.to_string())?;
    Ok(value)
}

fn read<const N: usize>(paths: &[PathBuf; N]) -> io::Result<[Secret; N]> {
    let mut files = std::array::from_fn(|_| Secret::default());
    for (file, path) in files.iter_mut().zip(paths) {
        *file = Secret::new(std::fs::read(path)?);
    }
    Ok(files)
}

fn exposed<const N: usize>(files: &[Secret; N]) -> [&[u8]; N] {
    files.each_ref().map(Secret::expose)
}
