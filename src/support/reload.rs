//! Values parsed from files that change under a running daemon.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::RwLock;
use tokio::sync::watch;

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
        report(&names, parsed.map(|parsed| *value.write() = parsed));
    };
    spawn(poll)?;
    Ok(value)
}

/// The same for a file that names others. `load` is run again when any file that it read changes.
pub fn follow_with_includes<T: Send + Sync + 'static>(
    path: PathBuf,
    load: impl Fn(&Path, &mut Files) -> Result<T, String> + Send + 'static,
) -> Result<watch::Receiver<Arc<T>>, String> {
    let name = path.display().to_string();
    let mut files = Files::default();
    let first = load(&path, &mut files).map_err(|error| format!("{name}: {error}"))?;
    let (sender, receiver) = watch::channel(Arc::new(first));
    let poll = move || {
        while !sender.is_closed() {
            std::thread::sleep(POLL_INTERVAL);
            if files.have_changed() {
                files = Files::default();
                let loaded = load(&path, &mut files);
                report(&name, loaded.map(|value| _ = sender.send_replace(Arc::new(value))));
            }
        }
    };
    spawn(poll)?;
    Ok(receiver)
}

/// The files that one load has tried to read, each with its version unless that failed.
#[derive(Default)]
pub struct Files(Vec<(PathBuf, Option<Key>)>);

impl Files {
    pub fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let content = std::fs::read(path);
        self.0.push((path.to_owned(), version_of(&content)));
        content
    }

    fn have_changed(&self) -> bool {
        self.0.iter().any(|(path, version)| version_of(&std::fs::read(path)) != *version)
    }
}

fn version_of(content: &io::Result<Vec<u8>>) -> Option<Key> {
    content.as_ref().ok().map(|content| Key::of(&[content]))
}

fn report(files: &str, reloaded: Result<(), String>) {
    match reloaded {
        Ok(()) => tracing::info!(files, "reloaded"),
        Err(error) => tracing::warn!(files, error, "cannot reload; keeping the last good content"),
    }
}

/// On a thread of its own, since a stalled volume must not stall the runtime.
fn spawn(poll: impl FnOnce() + Send + 'static) -> Result<(), String> {
    let thread = std::thread::Builder::new().name("reload".into()).spawn(poll);
    thread.map(drop).map_err(|error| error.to_string())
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
