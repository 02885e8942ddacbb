//! Follows a node's files as they change. Its runtime reads them again too.

use std::{path::Path, time::Duration};

/// Polling needs no knowledge of how the kubelet swaps the links in a mounted volume.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A change counts once it has stood for this long, so that a folder is not read in mid-edit.
const SETTLE: Duration = Duration::from_millis(100);

/// Applies what `path` holds now, and again whenever that changes. Content that cannot be used
/// leaves the last in place, since it may be half written.
pub fn follow<T: Clone + PartialEq + Send + 'static>(
    path: &Path,
    load: impl Fn(&Path) -> Result<T, String> + Send + 'static,
    apply: impl Fn(T) -> Result<(), String> + Send + 'static,
) -> Result<(), String> {
    let path = path.to_owned();
    let mut seen = load(&path);
    apply(seen.clone()?)?;
    let poll = move || loop {
        std::thread::sleep(POLL_INTERVAL);
        let loaded = load(&path);
        if loaded == seen {
            continue;
        }
        std::thread::sleep(SETTLE);
        if load(&path) != loaded {
            continue;
        }
        seen = loaded.clone();
        match loaded.and_then(&apply) {
            Ok(()) => tracing::info!(files = %path.display(), "reloaded"),
            Err(error) => {
                tracing::warn!(files = %path.display(), error, "cannot reload; keeping the last good content")
            }
        }
    };
    // A thread of its own, since a stalled volume must not stall the runtime.
    let thread = std::thread::Builder::new().name("reload".into()).spawn(poll);
    thread.map(drop).map_err(|error| error.to_string())
}
