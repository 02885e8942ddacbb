//! Whether the API server has stopped answering one request, or all of them.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

/// While it is open, a call that has an earlier answer does not wait for a new one. So one request
/// finds out about an outage for all the others.
#[derive(Default)]
pub struct CircuitBreaker {
    state: Mutex<State>,
    opened: Notify,
}

#[derive(Default)]
struct State {
    open_until: Option<Instant>,
    last_prompt_reply: Option<Instant>,
}

impl CircuitBreaker {
    pub fn open_until(&self, time: Instant) {
        let mut state = self.state.lock();
        state.open_until = state.open_until.max(Some(time));
        self.opened.notify_waiters();
    }

    /// Opens, unless the API server has been prompt with another request since this one was sent.
    pub fn note_silence(&self, sent_at: Instant, until: Instant) {
        let last_prompt_reply = self.state.lock().last_prompt_reply;
        if last_prompt_reply.is_none_or(|at| at <= sent_at) {
            self.open_until(until);
        }
    }

    pub fn note_prompt_reply(&self) {
        self.state.lock().last_prompt_reply = Some(Instant::now());
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().open_until.is_some_and(|time| Instant::now() < time)
    }

    /// Completes once it is open, or has been for a moment.
    pub async fn opens(&self) {
        let opened = self.opened.notified();
        if !self.is_open() {
            opened.await;
        }
    }

    /// To be called whenever the API server answers anything.
    pub fn close(&self) {
        self.state.lock().open_until = None;
    }
}

/// Tells those who wait for a read that the API server has had its request for too long.
#[derive(Clone, Default)]
pub struct Overdue(Arc<(AtomicBool, Notify)>);

impl Overdue {
    pub fn set(&self) {
        let (is_set, changed) = &*self.0;
        is_set.store(true, Ordering::Release);
        changed.notify_waiters();
    }

    pub fn clear(&self) {
        self.0.0.store(false, Ordering::Release);
    }

    pub async fn wait(&self) {
        let (is_set, changed) = &*self.0;
        let changed = changed.notified();
        if !is_set.load(Ordering::Acquire) {
            changed.await;
        }
    }
}
