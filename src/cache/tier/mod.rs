//! A tier behind memory. It is untrusted: names are keyed hashes, values are sealed, and any
//! failure is a miss.

mod payload;
mod seal;
mod store;
#[cfg(test)]
mod tests;
pub mod valkey;

use std::{sync::Arc, time::Duration};

use payload::Notice;
use seal::Seal;
pub use store::{Pending, Tier, Unavailable};
use tokio::time::{Instant, sleep};

use super::{Address, Entry};
use crate::{
    metrics,
    model::Content,
    registry::Refusal,
    support::{Key, Moment, Secret},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A replica that dies while warming holds up that image no longer than this.
const TURN_LENGTH: Duration = Duration::from_secs(15);
const TURN_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) enum Event {
    Refusal(Key, Entry),
    Invalidation(Key, Moment),
}

pub struct SealedTier {
    store: Arc<dyn Tier>,
    seal: Seal,
    notices: String,
}

/// One replica's exclusive time with an image. Ends on drop.
pub struct Turn {
    store: Arc<dyn Tier>,
    name: String,
}

impl SealedTier {
    pub fn new(store: Arc<dyn Tier>, key: &Secret) -> Option<Self> {
        let seal = Seal::new(key)?;
        Some(Self { store, notices: seal.name(notices_key()), seal })
    }

    pub(super) async fn entry(&self, key: Key) -> Option<Entry> {
        self.get(key, |at, payload| payload::decode_entry(&payload, at)).await.ok()?
    }

    pub(super) async fn put_entry(&self, key: Key, entry: &Entry) {
        self.put(key, entry.at, payload::encode_entry(entry)).await;
        if let Err(refusal) = &entry.outcome {
            let refusal = Refusal::clone(refusal);
            self.announce(&Notice::Refusal { key: key.0, refusal }, entry.at).await;
        }
    }

    pub(super) async fn invalidation(&self, key: Key) -> Result<Option<Moment>, Unavailable> {
        self.get(key, |at, _| Some(at)).await
    }

    pub(super) async fn put_invalidation(&self, key: Key, at: Moment) {
        self.put(key, at, Vec::new()).await;
        self.announce(&Notice::Invalidation { key: key.0 }, at).await;
    }

    pub(super) async fn content(&self, key: Key, address: &Address) -> Option<Content> {
        self.get(key, |_, payload| payload::decode_content(payload, address)).await.ok()?
    }

    /// Content never changes, so it is sent only if it is new here or gone from there.
    pub(super) async fn put_content(&self, key: Key, content: &Content, is_new: bool) {
        if is_new || matches!(self.store.extend(&self.seal.name(key)).await, Ok(false)) {
            self.put(key, Moment::now(), payload::encode_content(content)).await;
        }
    }

    pub(super) async fn has_hint(&self, key: Key) -> bool {
        matches!(self.get(key, |_, _| Some(())).await, Ok(Some(())))
    }

    pub(super) async fn put_hint(&self, key: Key) {
        self.put(key, Moment::now(), Vec::new()).await;
    }

    /// `None` if the tier is away or the turn never comes: then this replica goes ahead anyway.
    pub(super) async fn take_turn(&self, key: Key) -> Option<Turn> {
        let (name, give_up_at) = (self.seal.name(key), Instant::now() + TURN_LENGTH);
        while Instant::now() < give_up_at {
            if self.store.claim(&name).await.ok()? {
                return Some(Turn { store: self.store.clone(), name });
            }
            sleep(TURN_POLL_INTERVAL).await;
        }
        None
    }

    /// Polls a log rather than subscribing, so that nothing is lost across a reconnection.
    pub(super) async fn follow(&self, apply: impl Fn(Event)) {
        let mut after = String::new();
        loop {
            let notices = self.store.read_log(&self.notices, &after).await.unwrap_or_default();
            if notices.is_empty() {
                sleep(POLL_INTERVAL).await;
            }
            for (position, value) in notices {
                after = position;
                match self.open_notice(&value) {
                    Some(event) => apply(event),
                    None => metrics::shared_operation("rejected"),
                }
            }
        }
    }

    fn open_notice(&self, value: &[u8]) -> Option<Event> {
        let (micros, payload) = self.seal.open(&self.notices, value)?;
        // A refusal from a replica whose clock runs ahead is still a refusal.
        let at = Moment::from_micros(micros).unwrap_or_else(Moment::now);
        Some(match serde_json::from_slice(&payload).ok()? {
            Notice::Refusal { key, refusal } => {
                Event::Refusal(Key(key), Entry::refusal(refusal, at))
            }
            Notice::Invalidation { key } => Event::Invalidation(Key(key), at),
        })
    }

    async fn announce(&self, notice: &Notice, at: Moment) {
        if let Some(value) = self.seal.close(&self.notices, at.micros(), payload::json(notice))
            && self.store.append(&self.notices, value).await.is_ok()
        {
            metrics::shared_operation("stored");
        }
    }

    async fn put(&self, key: Key, at: Moment, payload: Vec<u8>) {
        let name = self.seal.name(key);
        if let Some(value) = self.seal.close(&name, at.micros(), payload)
            && self.store.put(&name, value).await.is_ok()
        {
            metrics::shared_operation("stored");
        }
    }

    async fn get<T>(
        &self,
        key: Key,
        decode: impl FnOnce(Moment, Vec<u8>) -> Option<T>,
    ) -> Result<Option<T>, Unavailable> {
        let name = self.seal.name(key);
        let Some(value) = self.store.get(&name).await? else {
            metrics::shared_operation("miss");
            return Ok(None);
        };
        let opened = self.seal.open(&name, &value);
        let opened = opened.and_then(|(at, payload)| decode(Moment::from_micros(at)?, payload));
        metrics::shared_operation(if opened.is_some() { "hit" } else { "rejected" });
        if opened.is_none() {
            // Left there with a time in the future, it would keep out every honest write.
            _ = self.store.remove(&name).await;
        }
        Ok(opened)
    }
}

fn notices_key() -> Key {
    Key::of(&[b"notices"])
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (store, name) = (self.store.clone(), std::mem::take(&mut self.name));
        tokio::spawn(async move { store.remove(&name).await });
    }
}
