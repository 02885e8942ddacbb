//! A tier behind memory. It is untrusted: names are keyed hashes, values are sealed, and any
//! failure is a miss.

pub mod disk;
mod memory;
mod payload;
#[cfg(test)]
mod release_tests;
mod seal;
mod store;
#[cfg(test)]
mod tests;
pub mod valkey;

use std::{sync::Arc, time::Duration};

use memory::ValueMemory;
use payload::Notice;
pub(super) use seal::Seal;
pub use store::{Tier, TierFuture, Unavailable};
use tokio::time::{Instant, sleep};

use super::{ContentAddress, StoredRecord, invalidation::Invalidation};
use crate::{
    image::Content,
    metrics,
    registry::{Refusal, limits},
    signatures::Signature,
    support::{Key, Moment, Secret},
    sync::budget::Budget,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const NOTICES_PER_READ: usize = 500;
/// A replica that dies while warming holds up that image no longer than this.
const TURN_LENGTH: Duration = Duration::from_secs(15);
const TURN_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Every look-up that misses reads its own copy of a list, so a longer one stays in memory alone.
const MAX_LIST_BYTES: usize = 4 << 20;
/// As it came, unsealed, and as a store buffers it.
const SEALED_COPIES: usize = 4;

/// What one replica tells the others.
pub(super) enum Event {
    Refusal(Key, StoredRecord),
    Invalidation(Invalidation, Moment),
}

impl Event {
    fn at(&self) -> Moment {
        match self {
            Self::Refusal(_, entry) => entry.at,
            Self::Invalidation(_, at) => *at,
        }
    }
}

/// A tier that is not trusted: it sees only hashed names and encrypted values.
pub struct SealedTier {
    store: Arc<dyn Tier>,
    seal: Seal,
    /// The log that replicas follow. A private tier has none.
    notices: Option<String>,
    budget: Arc<Budget>,
}

/// One replica's exclusive time with an image. Ends on drop.
pub struct Lease {
    store: Arc<dyn Tier>,
    name: String,
}

impl SealedTier {
    /// For replicas that hold the same key, which the tier never sees.
    pub fn shared(store: Arc<dyn Tier>, key: &Secret, budget: Arc<Budget>) -> Option<Self> {
        let seal = Seal::new(key)?;
        Some(Self { store, notices: Some(seal.name(notices_key())), seal, budget })
    }

    /// For one daemon. The key may lie beside the values, so each is sealed under its own as well.
    pub fn private(store: Arc<dyn Tier>, key: &Secret, budget: Arc<Budget>) -> Option<Self> {
        Some(Self { store, notices: None, seal: Seal::new(key)?, budget })
    }

    pub(super) fn is_shared(&self) -> bool {
        self.notices.is_some()
    }

    pub(super) async fn entry(&self, key: Key) -> Option<StoredRecord> {
        self.get(key, limits::REFERRERS_PAGE.copies, |at, payload| {
            payload::decode_entry(&payload, at?)
        })
        .await
        .ok()?
    }

    pub(super) async fn put_entry(&self, key: Key, entry: &StoredRecord) {
        if entry.weight() > MAX_LIST_BYTES {
            return;
        }
        // An entry from a clock that runs ahead would keep the refusal out, and count later on.
        if entry.outcome.is_err() && self.is_shared() && self.is_dated_ahead(key).await {
            _ = self.store.remove(&self.seal.name(key)).await;
        }
        self.put(key, entry.at, entry.weight(), || payload::encode_entry(entry)).await;
        if let Err(refusal) = &entry.outcome {
            let refusal = Refusal::clone(refusal);
            self.announce(&Notice::Refusal { key: key.0, refusal }, entry.at).await;
            self.flush().await;
        }
    }

    async fn is_dated_ahead(&self, key: Key) -> bool {
        let held = self.store.get(&self.seal.name(key)).await.ok().flatten();
        let micros = held.and_then(|value| seal::time_of(&value));
        micros.is_some_and(|micros| Moment::from_micros(micros).is_none())
    }

    pub(super) async fn invalidation(&self, key: Key) -> Result<Option<Moment>, Unavailable> {
        // One from a clock that runs ahead cannot be placed among the entries, so none of them counts.
        self.get(key, 1, |at, _| Some(at)).await?.map(|at| at.ok_or(Unavailable)).transpose()
    }

    pub(super) async fn put_invalidation(&self, invalidation: &Invalidation, at: Moment) {
        self.put(invalidation.key(), at, 0, Vec::new).await;
        self.announce(&Notice::Invalidation(invalidation.clone()), at).await;
        self.flush().await;
    }

    /// Only what ends access waits for this. A grant that a crash loses costs one more request.
    pub(super) async fn flush(&self) {
        _ = self.store.flush().await;
    }

    pub(super) async fn content(&self, key: Key, address: &ContentAddress) -> Option<Content> {
        let limit =
            if let ContentAddress::Blob(_) = address { limits::ARTIFACT } else { limits::CONFIG };
        self.get(key, limit.copies, |_, payload| payload::decode_content(payload, address))
            .await
            .ok()?
    }

    /// Content never changes, so it is sent only if it is new here or gone from there.
    pub(super) async fn put_content(&self, key: Key, content: &Content, is_new: bool) {
        if (is_new || self.has_lost(key).await) && content.is_shareable() {
            self.put(key, Moment::now(), content.weight(), || payload::encode_content(content))
                .await;
        }
    }

    pub(super) async fn signature(&self, key: Key) -> Option<Signature> {
        self.get(key, 2, |_, payload| serde_json::from_slice(&payload).ok()).await.ok()?
    }

    /// Like content, it never changes.
    pub(super) async fn put_signature(&self, key: Key, signature: &Signature, is_new: bool) {
        if is_new || self.has_lost(key).await {
            self.put(key, Moment::now(), 0, || payload::json(signature)).await;
        }
    }

    /// Extends the stay of a value that is still there.
    async fn has_lost(&self, key: Key) -> bool {
        matches!(self.store.extend(&self.seal.name(key)).await, Ok(false))
    }

    pub(super) async fn has_hint(&self, key: Key) -> bool {
        matches!(self.get(key, 1, |_, _| Some(())).await, Ok(Some(())))
    }

    pub(super) async fn put_hint(&self, key: Key, is_new: bool) {
        if is_new || self.has_lost(key).await {
            self.put(key, Moment::now(), 0, Vec::new).await;
        }
    }

    pub(super) async fn put_event(&self, event: &Event) {
        match event {
            Event::Refusal(key, entry) => self.put_entry(*key, entry).await,
            Event::Invalidation(invalidation, at) => self.put_invalidation(invalidation, *at).await,
        }
    }

    /// `None` if the tier is away or the lease never comes: then this replica goes ahead anyway.
    pub(super) async fn acquire_lease(&self, key: Key) -> Option<Lease> {
        let (name, give_up_at) = (self.seal.name(key), Instant::now() + TURN_LENGTH);
        while Instant::now() < give_up_at {
            if self.store.claim(&name).await.ok()? {
                return Some(Lease { store: self.store.clone(), name });
            }
            sleep(TURN_POLL_INTERVAL).await;
        }
        None
    }

    /// Polls a log rather than subscribing, so that nothing is lost across a reconnection.
    pub(super) async fn next_events(&self, position: &mut String) -> Vec<Event> {
        let Some(log) = &self.notices else { return std::future::pending().await };
        let mut notices = self.store.read_log(log, position).await.unwrap_or_default();
        let is_continuous = notices.first().is_some_and(|(first, _)| first == position);
        // A log that was trimmed past this reader is still long. One that merely expired is not.
        let may_have_gap = !is_continuous && notices.len() == NOTICES_PER_READ;
        if is_continuous {
            notices.remove(0);
        }
        match notices.last() {
            Some((last, _)) => position.clone_from(last),
            None => sleep(POLL_INTERVAL).await,
        }
        let mut events: Vec<_> =
            notices.iter().filter_map(|(_, value)| self.open_notice(log, value)).collect();
        (events.len()..notices.len()).for_each(|_| self.count("rejected"));
        if may_have_gap && let Some(at) = events.first().map(Event::at) {
            events.push(Event::Invalidation(Invalidation::EVERYTHING, at));
        }
        events
    }

    fn open_notice(&self, log: &str, value: &[u8]) -> Option<Event> {
        let (micros, payload) = self.seal.open(log, value)?;
        // A refusal from a replica whose clock runs ahead is still a refusal.
        let at = Moment::from_micros(micros).unwrap_or_else(Moment::now);
        Some(match serde_json::from_slice(&payload).ok()? {
            Notice::Refusal { key, refusal } => {
                Event::Refusal(Key(key), StoredRecord::refusal(refusal, at))
            }
            Notice::Invalidation(invalidation) => Event::Invalidation(invalidation, at),
        })
    }

    async fn announce(&self, notice: &Notice, at: Moment) {
        if let Some(log) = &self.notices
            && let Some(value) = self.seal.close(log, at.micros(), payload::json(notice))
            && self.store.append(log, value).await.is_ok()
        {
            self.count("stored");
        }
    }

    /// `weight` is about the length of what `encode` will give.
    async fn put(&self, key: Key, at: Moment, weight: usize, encode: impl FnOnce() -> Vec<u8>) {
        let (name, mut memory) = (self.seal.name(key), ValueMemory::new(&self.budget));
        let payload = memory.fits(SEALED_COPIES, weight).then(encode);
        let Some(payload) = payload.filter(|it| memory.fits(SEALED_COPIES, it.len())) else {
            return;
        };
        let value = match self.is_shared() {
            true => self.seal.close(&name, at.micros(), payload),
            false => self.seal.close_for(key, at.micros(), payload::compress(&payload)),
        };
        if let Some(value) = value
            && self.store.put(&name, value).await.is_ok()
        {
            self.count("stored");
        }
    }

    /// `decode` builds so many `copies` of the payload. It gets no time if that lies in the future.
    async fn get<T>(
        &self,
        key: Key,
        copies: usize,
        decode: impl FnOnce(Option<Moment>, Vec<u8>) -> Option<T>,
    ) -> Result<Option<T>, Unavailable> {
        let name = self.seal.name(key);
        let (value, mut memory) = (self.store.get(&name).await?, ValueMemory::new(&self.budget));
        let Some(value) = value.filter(|value| memory.fits(SEALED_COPIES, value.len())) else {
            self.count("miss");
            return Ok(None);
        };
        let opened = match self.is_shared() {
            true => self.seal.open(&name, &value),
            false => self.seal.open_for(key, &value),
        };
        drop(value);
        // No replica wrote it, and with a time in the future it would keep out every honest write.
        // One that opens stays, however wrong its time: the wrong clock may be this one.
        let Some((at, payload)) = opened else {
            _ = self.store.remove(&name).await;
            self.count("rejected");
            return Ok(None);
        };
        let payload = match self.is_shared() {
            true => memory.fits(copies, payload.len()).then_some(payload),
            false => payload::expand(payload, |length| memory.fits(copies, length)),
        };
        let Some(payload) = payload else {
            self.count("miss");
            return Ok(None);
        };
        let decoded = decode(Moment::from_micros(at), payload);
        self.count(if decoded.is_some() { "hit" } else { "rejected" });
        Ok(decoded)
    }

    fn count(&self, result: &'static str) {
        if self.is_shared() {
            metrics::shared_operation(result)
        } else {
            metrics::disk_operation(result)
        }
    }
}

fn notices_key() -> Key {
    Key::of(&[b"notices"])
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (store, name) = (self.store.clone(), std::mem::take(&mut self.name));
        tokio::spawn(async move { store.remove(&name).await });
    }
}
