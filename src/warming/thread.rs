//! Warming's own thread, so that no hit queues behind the parsing of a manifest.

use std::sync::OnceLock;

use tokio::runtime::{Builder, Handle, Runtime};

/// Lives as long as the process, since callers go on to use the connections that it opened.
static RUNTIME: OnceLock<Option<Runtime>> = OnceLock::new();

/// Starts the thread on first use. If it cannot be started, warming shares the current runtime.
pub fn handle() -> Handle {
    let start = || {
        Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("warming")
            .on_thread_start(lower_priority)
            .enable_all()
            .build()
            .inspect_err(|error| tracing::warn!(%error, "cannot start a thread for warming"))
            .ok()
    };
    RUNTIME.get_or_init(start).as_ref().map_or_else(Handle::current, |own| own.handle().clone())
}

pub fn alive_tasks() -> usize {
    RUNTIME.get().and_then(Option::as_ref).map_or(0, |own| own.metrics().num_alive_tasks())
}

/// Only Linux keeps a priority for each thread.
fn lower_priority() {
    // A quarter of a contested core. Any less would starve the callers who join a warming fetch.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(5);
}
