//! Waiting for conditions, with limits generous enough for a loaded machine.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// How long any one condition may take before the test fails.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Awaits `future`, failing the test if it takes longer than [`PATIENCE`].
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Polls until `probe` gives a value.
pub async fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    in_time(what, poll(probe)).await
}

/// Polls until `condition` holds.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually(what, async || condition().await.then_some(())).await;
}

/// Polls without a limit.
pub(super) async fn poll<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let mut pause = Duration::from_millis(5);
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        sleep(pause).await;
        pause = Duration::from_millis(100).min(pause * 2);
    }
}
