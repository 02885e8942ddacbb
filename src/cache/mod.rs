//! Grants per credential over shared content, in memory and optionally in Valkey.

mod floors;
mod record;
pub mod shared;
mod sharing;
mod shortcuts;
mod store;

use std::{sync::Arc, time::Duration};

use floors::Floors;
use parking_lot::Mutex;
pub use record::{Grant, Record};
use shared::Shared;
use store::Store;
use tokio::time::Instant;

use crate::{
    clock::Moment,
    credentials::{Access, Subject},
    image::{Content, Digest, Repository, Selector},
    key::{Key, bounded_cache},
    metrics,
    registry::{Granted, Verdict},
};

/// Refusals get one part in this many of the cache, so that a flood of them evicts no grant.
const REFUSAL_SHARE: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub size: u64,
    /// How long a record can be of any use: the longer of the grant lifetime and the stale limit.
    pub retention: Duration,
}

/// Which content at a repository.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Manifest(Digest),
    Blob(Digest),
}

impl Address {
    fn key(&self, access: &Access) -> Key {
        match self {
            Self::Manifest(digest) => access.content_key(digest, false),
            Self::Blob(digest) => access.content_key(digest, true),
        }
    }

    pub fn digest(&self) -> &Digest {
        let (Self::Manifest(digest) | Self::Blob(digest)) = self;
        digest
    }
}

/// Content that an answer was built from.
#[derive(Clone, Debug)]
pub struct Piece {
    pub address: Address,
    pub content: Content,
    /// Whether it has just come from the registry.
    pub is_new: bool,
}

#[derive(Clone)]
enum Entry {
    Grant(Grant),
    Content(Content),
    Hint(Digest),
}

impl Entry {
    fn is_in_use(&self) -> bool {
        matches!(self, Self::Content(content) if shortcuts::lead_to(content))
    }
}

pub struct Cache {
    entries: Store<Entry>,
    refusals: moka::sync::Cache<Key, Record>,
    /// Held while a record replaces another, across the two maps.
    filing: Mutex<()>,
    floors: Floors,
    shared: Option<Shared>,
}

impl Cache {
    pub fn new(settings: Settings, shared: Option<Shared>) -> Arc<Self> {
        let Settings { size, retention } = settings;
        Arc::new(Self {
            entries: Store::new(size - size / REFUSAL_SHARE, retention, Entry::is_in_use),
            refusals: bounded_cache(size / REFUSAL_SHARE, Record::weight)
                .time_to_live(retention)
                .build(),
            filing: Mutex::new(()),
            floors: Floors::new(retention),
            shared,
        })
    }

    /// This access's grant, of any age.
    pub fn grant(&self, access: &Access) -> Option<Grant> {
        self.grant_at(&access.grant_key()).filter(|grant| self.stands(access, grant.proved))
    }

    /// The registry's last word to this access, of any age.
    pub fn record(&self, access: &Access) -> Option<Record> {
        self.record_at(&access.grant_key()).filter(|record| self.stands(access, record.at()))
    }

    /// False if what was learnt at `at` has been invalidated since.
    pub fn stands(&self, access: &Access, at: Moment) -> bool {
        !self.floors.voids(access.repository(), access.subject(), at.instant)
    }

    /// Remembers a verdict under its own access. A refusal drops the grant.
    pub async fn file(&self, verdict: Verdict) -> Record {
        let access = verdict.access();
        let record = Record::new(verdict.outcome.clone(), verdict.at);
        if let Ok(Granted::Digest(digest)) = &verdict.outcome {
            self.insert(access.hint_key(), Entry::Hint(digest.clone()));
            if let Some(content) = &verdict.content {
                self.keep(access, &Address::Manifest(digest.clone()), content.clone());
            }
        }
        self.merge(access.grant_key(), record.clone());
        if let Some(shared) = &self.shared {
            shared.put_record(access.grant_key(), &record).await;
        }
        record
    }

    /// Takes a grant as well as the access, since content is reached only with one.
    pub fn content(&self, access: &Access, grant: &Grant, address: &Address) -> Option<Content> {
        let (Granted::Digest(granted), Address::Manifest(wanted)) = (&grant.granted, address)
        else {
            return self.content_at(access, address);
        };
        if let Some(content) = grant.shortcuts.follow(granted, wanted) {
            return Some(content);
        }
        let content = self.content_at(access, address)?;
        if grant.shortcuts.would_take(granted, wanted, &content) {
            self.entries.update(&access.grant_key(), |entry| match entry {
                // The tag may have moved since `grant` was read.
                Entry::Grant(held) if held.granted == grant.granted => {
                    held.shortcuts.take(&content)
                }
                _ => {}
            });
        }
        Some(content)
    }

    pub fn keep(&self, access: &Access, address: &Address, content: Content) {
        // A bare manifest must not displace the image that was built from it.
        if !matches!(
            (&content, self.content_at(access, address)),
            (Content::Manifest(_), Some(Content::Image(_)))
        ) {
            self.insert(address.key(access), Entry::Content(content));
        }
    }

    /// Whether a HEAD will probably name content that is at hand.
    pub async fn has_seen(&self, access: &Access) -> bool {
        let digest = match (access.subject(), self.entries.get(&access.hint_key())) {
            (Subject::Manifest(Selector::Digest(digest)), _) => Some(digest.clone()),
            (_, Some(Entry::Hint(digest))) => Some(digest),
            _ => None,
        };
        let is_local = digest
            .is_some_and(|digest| self.content_at(access, &Address::Manifest(digest)).is_some());
        is_local || self.shared_hint(access).await
    }

    /// Whether `verdict` allows a manifest that is neither in it nor at hand.
    pub async fn lacks_content(&self, verdict: &Verdict) -> bool {
        let (Ok(granted @ Granted::Digest(digest)), None) = (&verdict.outcome, &verdict.content)
        else {
            return false;
        };
        let (access, address) = (verdict.access(), Address::Manifest(digest.clone()));
        let grant = Grant::new(granted.clone(), verdict.at);
        self.content(access, &grant, &address).is_none()
            && self.recover_content(access, &grant, &address).await.is_none()
    }

    /// When `address` was found missing, though the manifest that names it exists.
    pub fn absence(&self, access: &Access, address: &Address) -> Option<Record> {
        self.refusals
            .get(&absence_key(access, address))
            .filter(|record| self.stands(access, record.at()))
    }

    pub fn note_absence(
        &self,
        access: &Access,
        address: &Address,
        refusal: crate::registry::Refusal,
    ) {
        self.refusals
            .insert(absence_key(access, address), Record::new(Err(refusal), Moment::now()));
    }

    /// Voids what every credential has learnt of a tag, or of the whole repository.
    pub async fn invalidate(&self, repository: &Repository, tag: Option<&str>) {
        let now = Moment::now();
        let keys = floors::keys_for(repository, tag);
        // Valkey first: a watcher that wakes here must not find the old grant there.
        if let Some(shared) = &self.shared {
            futures::future::join_all(keys.iter().map(|key| shared.put_floor(*key, now))).await;
        }
        for key in keys {
            self.floors.raise(key, now.instant);
        }
    }

    /// Completes once `subject` is invalidated at or after `since`.
    pub async fn invalidated(&self, repository: &Repository, subject: &Subject, since: Instant) {
        let mut changes = self.floors.subscribe();
        while !self.floors.voids(repository, subject, since) && changes.changed().await.is_ok() {}
    }

    pub fn report_metrics(&self) {
        self.refusals.run_pending_tasks();
        let (bytes, entries) = self.entries.size();
        metrics::cache_size(
            bytes + self.refusals.weighted_size(),
            entries + self.refusals.entry_count(),
        );
    }

    fn insert(&self, key: Key, entry: Entry) {
        let heap_bytes = match &entry {
            Entry::Grant(grant) => Record::Grant(grant.clone()).weight(),
            Entry::Content(content) => content.weight(),
            Entry::Hint(_) => 0,
        };
        self.entries.insert(key, entry, heap_bytes);
    }

    /// The newer record wins, so a slow success cannot undo a later refusal.
    fn merge(&self, key: Key, record: Record) {
        let _filing = self.filing.lock();
        if self.record_at(&key).is_some_and(|held| held.at().instant > record.at().instant) {
            return;
        }
        match record {
            Record::Grant(grant) => {
                self.insert(key, Entry::Grant(grant));
                self.refusals.invalidate(&key);
            }
            refusal @ Record::Refusal { .. } => {
                self.refusals.insert(key, refusal);
                self.entries.remove(&key);
            }
        }
    }

    fn grant_at(&self, key: &Key) -> Option<Grant> {
        match self.entries.get(key)? {
            Entry::Grant(grant) => Some(grant),
            Entry::Content(_) | Entry::Hint(_) => None,
        }
    }

    fn record_at(&self, key: &Key) -> Option<Record> {
        self.grant_at(key).map(Record::Grant).or_else(|| self.refusals.get(key))
    }

    fn content_at(&self, access: &Access, address: &Address) -> Option<Content> {
        match self.entries.get(&address.key(access))? {
            Entry::Content(content) => Some(content),
            Entry::Grant(_) | Entry::Hint(_) => None,
        }
    }
}

fn absence_key(access: &Access, address: &Address) -> Key {
    Key::of(&[b"absent", &access.grant_key().0, &address.key(access).0])
}
