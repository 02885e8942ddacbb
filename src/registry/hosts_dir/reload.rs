//! Follows the folder as it changes. containerd reads it at each pull.

use std::{path::Path, time::Duration};

use super::{Declared, load};
use crate::registry::{Hosts, Roots, transport::tls_config};

/// Polling needs no knowledge of how the kubelet swaps the links in a mounted volume.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A change counts once it has stood for this long, so that a folder is not read in mid-edit.
const SETTLE: Duration = Duration::from_millis(100);

/// Declares what `dir` holds now, and again whenever that changes. A folder that cannot be used
/// leaves the last in place, since it may be half written.
pub fn follow(dir: &Path, roots: &Roots, hosts: &Hosts) -> Result<(), String> {
    let (dir, roots, hosts) = (dir.to_owned(), roots.clone(), hosts.clone());
    let mut seen = load(&dir);
    hosts.declare(usable(seen.clone(), &roots)?);
    let poll = move || loop {
        std::thread::sleep(POLL_INTERVAL);
        let loaded = load(&dir);
        if loaded == seen {
            continue;
        }
        std::thread::sleep(SETTLE);
        if load(&dir) != loaded {
            continue;
        }
        seen = loaded.clone();
        match usable(loaded, &roots) {
            Ok(declared) => {
                hosts.declare(declared);
                tracing::info!(files = %dir.display(), "reloaded");
            }
            Err(error) => {
                tracing::warn!(files = %dir.display(), error, "cannot reload; keeping the last good content")
            }
        }
    };
    // A thread of its own, since a stalled volume must not stall the runtime.
    let thread = std::thread::Builder::new().name("reload".into()).spawn(poll);
    thread.map(drop).map_err(|error| error.to_string())
}

fn usable(loaded: Result<Declared, String>, roots: &Roots) -> Result<Declared, String> {
    let declared = loaded?;
    for (registry, endpoints) in &declared {
        for endpoint in endpoints {
            tls_config(roots, &endpoint.tls).map_err(|error| {
                format!("TLS settings for {}: {error}", endpoint.host(registry))
            })?;
        }
    }
    Ok(declared)
}
