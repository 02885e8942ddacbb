//! What each reader of the feed has been sent, kept for a while so that it can resume.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::AbortOnDropHandle,
};

use crate::{
    cluster::{DepartureLog, LogPosition},
    image::{Failure, Reason},
    support::Key,
    sync::budget::{Reservation, Tenant},
};

/// How long after its stream has ended a cursor can be used.
const RETENTION: Duration = Duration::from_secs(900);
/// Bytes of memory for the histories of one caller's streams that have ended.
const CALLER_CAPACITY: usize = 4 << 20;
/// An empty history, with the task that expires it.
const HISTORY_WEIGHT: usize = 2048;

/// Names one message of one stream.
#[derive(Clone, Copy)]
pub struct FeedCursor {
    stream: u128,
    messages: usize,
}

/// Who reads a stream, and what they asked for. A cursor is good for the same again, and no other.
#[derive(Clone, Copy, PartialEq)]
pub struct Subscription {
    pub caller: Option<Tenant>,
    pub request: Key,
}

/// What one stream has sent.
pub struct FeedHistory {
    stream: u128,
    /// Held, so that it goes on being written while the reader is away.
    pub log: Arc<DepartureLog>,
    key: RandomState,
    /// By a hash of each digest, how many messages it takes to know of it.
    known: HashMap<u64, usize>,
    /// For each number of messages, how much of the log those cover. Never empty.
    covered: Vec<LogPosition>,
    memory: Reservation,
}

/// The histories of the streams that are open, or were lately.
#[derive(Default)]
pub struct FeedHistories(Arc<Mutex<Vec<KeptHistory>>>);

struct KeptHistory {
    stream: u128,
    subscription: Subscription,
    history: Arc<Mutex<FeedHistory>>,
    has_ended: CancellationToken,
    _expiry: AbortOnDropHandle<()>,
}

impl FeedCursor {
    /// `None` for an empty one. It may have been kept in a file, with a line break or a BOM.
    pub fn parse(text: &str) -> Result<Option<Self>, Failure> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Ok(None);
        }
        let cursor = text.split_once('-').and_then(|(stream, messages)| {
            let stream = u128::from_str_radix(stream, 16).ok()?;
            Some(Self { stream, messages: messages.parse().ok()? })
        });
        let invalid = || Reason::InvalidRequest.because("cursor did not come from WatchDigests");
        cursor.map(Some).ok_or_else(invalid)
    }
}

impl FeedHistory {
    /// For a reader who knows nothing, and is owed no pod that has ended already.
    pub fn new(log: Arc<DepartureLog>, memory: Reservation) -> Self {
        Self {
            stream: fastrand::u128(..),
            covered: vec![log.latest()],
            log,
            key: RandomState::new(),
            known: HashMap::new(),
            memory,
        }
    }

    pub fn knows(&self, digest: impl Hash) -> bool {
        self.known.contains_key(&self.key.hash_one(digest))
    }

    /// Takes `digest` as known to whoever has had the messages so far.
    pub fn learn(&mut self, digest: impl Hash) {
        self.known.entry(self.key.hash_one(digest)).or_insert(self.covered.len() - 1);
    }

    pub fn covered(&self) -> LogPosition {
        self.covered.last().copied().unwrap_or_default()
    }

    /// Says that the messages so far hold all that the log has up to `position`.
    pub fn cover(&mut self, position: LogPosition) {
        if let Some(last) = self.covered.last_mut() {
            *last = position;
        }
    }

    /// Counts a message, and gives its cursor.
    pub fn count_message(&mut self) -> String {
        self.covered.push(self.covered());
        format!("{:032x}-{}", self.stream, self.covered.len() - 1)
    }

    /// Brings its reservation up to what it holds.
    pub fn account(&mut self) -> Result<(), Failure> {
        let bytes = HISTORY_WEIGHT
            + self.known.capacity() * (size_of::<(u64, usize)>() + 1)
            + self.covered.capacity() * size_of::<LogPosition>();
        Ok(self.memory.try_grow(bytes.saturating_sub(self.memory.bytes()))?)
    }

    /// A new stream's history, for a reader who has had only the first `messages` of this one. This
    /// stays as it is, since the reader may fail again before it has saved a newer cursor.
    fn resumed(&mut self, messages: usize) -> Option<Self> {
        let known = self.known.iter().filter(|(_, takes)| **takes <= messages);
        Some(Self {
            stream: fastrand::u128(..),
            covered: vec![*self.covered.get(messages)?],
            log: self.log.clone(),
            key: self.key.clone(),
            known: known.map(|(digest, _)| (*digest, 0)).collect(),
            memory: self.memory.split_off(0),
        })
    }
}

impl FeedHistories {
    /// `None` if the cursor is unknown here, or is another subscription's.
    pub fn resume(&self, subscription: Subscription, cursor: FeedCursor) -> Option<FeedHistory> {
        let is_named =
            |kept: &&KeptHistory| kept.stream == cursor.stream && kept.subscription == subscription;
        let history = self.0.lock().iter().find(is_named)?.history.clone();
        history.lock().resumed(cursor.messages)
    }

    /// Keeps `history` until a while after the guard is dropped.
    pub fn keep(
        &self,
        subscription: Subscription,
        history: FeedHistory,
    ) -> (Arc<Mutex<FeedHistory>>, DropGuard) {
        let stream = history.stream;
        let history = Arc::new(Mutex::new(history));
        let has_ended = CancellationToken::new();
        let expiry = tokio::spawn(expire(Arc::downgrade(&self.0), stream, has_ended.clone()));
        let mut all = self.0.lock();
        make_room(&mut all, subscription.caller);
        all.push(KeptHistory {
            stream,
            subscription,
            history: history.clone(),
            has_ended: has_ended.clone(),
            _expiry: AbortOnDropHandle::new(expiry),
        });
        (history, has_ended.drop_guard())
    }
}

async fn expire(all: Weak<Mutex<Vec<KeptHistory>>>, stream: u128, has_ended: CancellationToken) {
    has_ended.cancelled().await;
    tokio::time::sleep(RETENTION).await;
    if let Some(all) = all.upgrade() {
        all.lock().retain(|kept| kept.stream != stream);
    }
}

/// Drops the oldest of the caller's streams that have ended, and never another caller's.
fn make_room(all: &mut Vec<KeptHistory>, caller: Option<Tenant>) {
    let has_ended =
        |kept: &KeptHistory| kept.subscription.caller == caller && kept.has_ended.is_cancelled();
    let weight = |kept: &KeptHistory| kept.history.lock().memory.bytes();
    let total: usize = all.iter().filter(|kept| has_ended(kept)).map(weight).sum();
    let mut excess = total.saturating_sub(CALLER_CAPACITY);
    all.retain(|kept| {
        let is_dropped = excess > 0 && has_ended(kept);
        if is_dropped {
            excess = excess.saturating_sub(weight(kept));
        }
        !is_dropped
    });
}
