//! Readiness and drain.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use tokio_util::sync::CancellationToken;

/// Whether the daemon is ready, and whether it has begun to drain.
#[derive(Clone, Default)]
pub struct Lifecycle {
    ready: Arc<AtomicBool>,
    drain: CancellationToken,
}

impl Lifecycle {
    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }

    /// Listeners stop accepting and streams end. Calls in flight go on.
    pub fn begin_drain(&self) {
        self.drain.cancel();
    }

    pub fn draining(&self) -> impl Future<Output = ()> + use<> {
        self.drain.clone().cancelled_owned()
    }
}
