//! Commands that never keep a caller waiting long, over a connection that mends itself.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue};
use tokio::time::{Instant, timeout};

use super::connection::{ValkeyConnection, ValkeyUrl};
use crate::{cache::tier::Unavailable, metrics, support::excerpt};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// After this many timeouts in a row, callers stop waiting until a new connection is made.
const MAX_TIMEOUTS: u32 = 8;

/// The connection to Valkey, opened again after it fails.
pub struct Link {
    target: ValkeyUrl,
    timeout: Duration,
    state: Mutex<State>,
    timeouts: AtomicU32,
    warned: Mutex<Option<Instant>>,
}

enum State {
    New,
    Up(ValkeyConnection),
    Down,
}

impl Link {
    pub fn new(target: ValkeyUrl, timeout: Duration) -> Self {
        Self {
            target,
            timeout,
            state: Mutex::new(State::New),
            timeouts: AtomicU32::new(0),
            warned: Mutex::default(),
        }
    }

    pub async fn connect_if_down(&self) {
        if matches!(*self.state.lock(), State::Up(_)) {
            return;
        }
        match timeout(CONNECT_TIMEOUT, self.target.connect()).await {
            Ok(Ok(connection)) => {
                self.timeouts.store(0, Ordering::Relaxed);
                *self.state.lock() = State::Up(connection);
                tracing::info!("connected to Valkey");
            }
            Ok(Err(error)) => self.give_up(&error.to_string()),
            Err(_) => self.give_up("timed out connecting"),
        }
    }

    pub async fn run<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Unavailable> {
        let value = self.try_run(command).await.and_then(|value| T::from_redis_value(value).ok());
        value.ok_or(Unavailable).inspect_err(|_| metrics::shared_operation("error"))
    }

    async fn try_run(&self, command: &Cmd) -> Option<redis::Value> {
        let connection = match &*self.state.lock() {
            State::Up(connection) => connection.clone(),
            State::New | State::Down => return None,
        };
        match timeout(self.timeout, connection.run(command)).await {
            Ok(Ok(value)) => {
                self.timeouts.store(0, Ordering::Relaxed);
                return Some(value);
            }
            // READONLY means that a failover has made this server a replica.
            Ok(Err(error))
                if error.is_unrecoverable_error()
                    || error.is_io_error()
                    || error.code() == Some("READONLY") =>
            {
                self.give_up(&error.to_string());
            }
            Ok(Err(error)) => self.note_refusal(error.code().unwrap_or_default()),
            Err(_) if self.timeouts.fetch_add(1, Ordering::Relaxed) >= MAX_TIMEOUTS => {
                self.give_up("timed out")
            }
            Err(_) => {}
        }
        None
    }

    /// While writes fail, refusals and invalidations do not reach the other replicas.
    fn note_refusal(&self, code: &str) {
        metrics::shared_refusal(code);
        let mut warned = self.warned.lock();
        if warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            tracing::warn!(code = excerpt(code), "Valkey refuses commands");
        }
    }

    fn give_up(&self, cause: &str) {
        if !matches!(std::mem::replace(&mut *self.state.lock(), State::Down), State::Down) {
            tracing::warn!(cause = excerpt(cause), "Valkey is unavailable; going on without it");
        }
    }
}
