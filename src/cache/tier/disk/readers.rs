//! The threads that read the file. They have a queue of their own, so that each goes from one read
//! straight to the next, and a disk that hangs ties up no others.

use std::{io, sync::LazyLock};

use tokio::{
    runtime::{Builder, Runtime},
    task::JoinHandle,
};

const THREADS: usize = 2;

static POOL: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_current_thread().max_blocking_threads(THREADS).thread_name("disk").build()
});

pub fn spawn<T: Send + 'static>(
    read: impl FnOnce() -> T + Send + 'static,
) -> Option<JoinHandle<T>> {
    Some(POOL.as_ref().ok()?.spawn_blocking(read))
}
