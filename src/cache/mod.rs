//! Grants per credential over shared content, in memory and optionally in tiers behind it.

mod content;
mod eviction;
mod findings;
mod invalidation;
mod marks;
mod record;
pub mod replicas;
mod sighting;
mod store;
pub mod tier;
mod tiers;
mod views;

use std::{sync::Arc, time::Duration};

pub use content::{Bundle, ContentAddress, ContentItem};
use futures::future::join_all;
use invalidation::{ANY, GrantMarks, Invalidation, Invalidations};
pub use invalidation::{Extent, InvalidationKind};
use parking_lot::Mutex;
use record::StoredRecord;
pub use record::{Fallback, FreshGrant, Grant, Record, StaleGrant};
use replicas::Replicas;
pub use sighting::Sighting;
use store::{Store, Stored};
use tier::SealedTier;
use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout},
};
use views::Views;

use crate::{
    credentials::{Access, Subject},
    image::{Content, Digest, Repository, Selector},
    metrics,
    registry::{Granted, Refusal, Verdict, limits},
    signatures::Finding,
    support::{Key, Moment, bounded_cache},
    sync::budget::{Budget, Tenant},
};

/// Refusals get one part in this many of the cache, so that a flood of them evicts no grant.
const REFUSAL_SHARE: u64 = 16;
const MAX_REFUSAL_BYTES: u64 = 4 << 20;
/// Views get one part in this many. A hit without one only costs more CPU.
const VIEW_SHARE: u64 = 16;
/// Admission needs a list of referrers to verify an image, so a short one is kept as an image is.
const MAX_ORDINARY_REFERRERS_BYTES: usize = 8 << 10;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The size of the cache in memory, and how long its entries matter.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub size: u64,
    /// An entry that was read within this long is in use.
    pub ttl: Duration,
    /// How long a record can be of any use: the longer of the grant lifetime and the stale limit.
    pub retention: Duration,
}

#[derive(Clone)]
enum Value {
    Grant(StoredRecord, GrantMarks),
    Content(Bundle),
    /// The digest that a reference named last, to any credential.
    Hint(Digest),
    Fallback(Fallback),
    Sighting(Arc<Sighting>),
    Finding(Finding),
}

impl Stored for Value {
    fn weight(&self) -> usize {
        match self {
            Self::Grant(entry, _) => entry.weight(),
            Self::Content(bundle) => bundle.weight(),
            Self::Hint(_) => 0,
            Self::Sighting(sighting) => sighting.weight(),
            Self::Finding(finding) => finding.weight(),
            Self::Fallback(fallback) => fallback.unanswered.as_deref().map_or(0, str::len),
        }
    }

    fn is_list_or_artifact(&self) -> bool {
        match self {
            Self::Grant(entry, _) => match &entry.outcome {
                Ok(Granted::Digest(_)) => false,
                Ok(Granted::Referrers(list)) => list.weight() > MAX_ORDINARY_REFERRERS_BYTES,
                _ => true,
            },
            Self::Content(bundle) => bundle.is_blob(),
            Self::Sighting(sighting) => matches!(**sighting, Sighting::List(_)),
            Self::Hint(_) | Self::Fallback(_) | Self::Finding(_) => false,
        }
    }
}

/// Names a grant and its content without opening either.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GrantHandle {
    grant: Key,
    content: Option<Key>,
}

/// Grants, refusals and content. Content opens only to a grant.
pub struct Cache {
    values: Store<Value>,
    refusals: moka::sync::Cache<Key, StoredRecord>,
    views: Views,
    /// Held while a value is replaced by one that depends on it.
    write_lock: Mutex<()>,
    invalidations: Invalidations,
    /// The nearest first.
    tiers: Vec<SealedTier>,
    replicas: Option<Arc<Replicas>>,
    budget: Arc<Budget>,
}

impl Cache {
    pub fn new(
        settings: Settings,
        tiers: Vec<SealedTier>,
        replicas: Option<Arc<Replicas>>,
        budget: Arc<Budget>,
    ) -> Arc<Self> {
        let Settings { size, ttl, retention } = settings;
        let for_refusals = MAX_REFUSAL_BYTES.min(size / REFUSAL_SHARE);
        let for_views = size / VIEW_SHARE;
        Arc::new(Self {
            // Views expire well within `ttl`, so that the content behind one still counts as in use.
            views: Views::new(for_views, ttl / 4),
            values: Store::new(size - for_refusals - for_views, ttl, retention, budget.clone()),
            refusals: bounded_cache(for_refusals, StoredRecord::weight)
                .time_to_live(retention)
                .build(),
            write_lock: Mutex::new(()),
            invalidations: Invalidations::default(),
            tiers,
            replicas,
            budget,
        })
    }

    /// This access's grant, if it was proved less than `max_age` before `asked_at`, or since.
    pub fn fresh_grant(
        &self,
        access: &Access,
        max_age: Duration,
        asked_at: Instant,
    ) -> Option<FreshGrant> {
        let value = self.values.get(&access.grant_key(), Some(access.tenant()))?;
        let Value::Grant(entry, marks) = value else { return None };
        if !entry.at.is_within(max_age, asked_at) {
            return None;
        }
        if self.invalidations.may_void(&marks, entry.at.instant) && !self.is_valid(access, entry.at)
        {
            return None;
        }
        entry.open(access).grant().map(FreshGrant)
    }

    /// This access's grant for use in an outage, whatever push events have hinted since.
    pub fn stale_grant(&self, access: &Access, max_stale: Duration) -> Option<StaleGrant> {
        let entry = self.grant_at(&access.grant_key(), Some(access.tenant()))?;
        let (repository, subject) = (access.repository(), access.subject());
        let proved = entry.at.instant;
        if proved.elapsed() >= max_stale
            || self.invalidations.voids(
                &[InvalidationKind::Invalidated],
                repository,
                subject,
                proved,
            )
        {
            return None;
        }
        entry.open(access).grant().map(StaleGrant)
    }

    pub fn views(&self) -> &Views {
        &self.views
    }

    /// Changes with each invalidation or push hint, from any replica. `is_invalidated` tells whose.
    pub fn invalidations(&self) -> tokio::sync::watch::Receiver<Option<Instant>> {
        self.invalidations.subscribe()
    }

    pub fn is_invalidated(
        &self,
        repository: &Repository,
        subject: &Subject,
        since: Instant,
    ) -> bool {
        self.invalidations.voids(ANY, repository, subject, since)
    }

    pub fn grant_handle(&self, access: &Access) -> Option<GrantHandle> {
        let content = self
            .stale_grant(access, Duration::MAX)?
            .digest()
            .map(|digest| access.content_key(digest, false));
        Some(GrantHandle { grant: access.grant_key(), content })
    }

    /// Whether both are still in memory, of any age. It does not count as reading them.
    pub fn holds(&self, grant_handle: &GrantHandle) -> bool {
        grant_handle
            .content
            .iter()
            .chain([&grant_handle.grant])
            .all(|key| self.values.contains(key))
    }

    /// Whether warming this would only push out another entry that its tenant needs.
    pub fn is_full_for(&self, access: &Access) -> bool {
        let is_image = matches!(access.subject(), Subject::Manifest(_));
        let lacks =
            is_image && self.values.is_full_for(access.tenant()) && !self.holds_content(access);
        if lacks {
            metrics::warming_skipped();
        }
        lacks
    }

    /// The registry's last word to this access, of any age.
    pub fn record(&self, access: &Access) -> Option<Record> {
        self.valid_record(access, self.entry_at(&access.grant_key(), Some(access.tenant())))
    }

    /// False if what was learnt at `at` has been invalidated since.
    pub fn is_valid(&self, access: &Access, at: Moment) -> bool {
        !self.is_invalidated(access.repository(), access.subject(), at.instant)
    }

    /// Remembers a verdict under its own access. A refusal drops the grant.
    pub async fn store(&self, verdict: &Verdict) -> Record {
        let (access, entry) = (verdict.access(), StoredRecord::of(verdict));
        let record = entry.clone().open(access);
        if let Record::Grant(grant) = &record
            && let (Some(digest), Some(content)) = (grant.digest(), verdict.content())
        {
            self.keep(grant, &ContentAddress::Manifest(digest.clone()), content.clone());
        }
        self.merge(access, entry.clone());
        let tiers = self.tiers.iter().filter(|tier| tiers::holds_records_of(tier, access));
        join_all(tiers.map(|tier| tier.put_entry(access.grant_key(), &entry))).await;
        record
    }

    /// The manifests and configs that `grant` opens, as far as they are cached.
    pub fn manifests(&self, grant: &Grant) -> Option<Bundle> {
        self.bundle_at(&grant.access().content_key(grant.digest()?, false), grant)
    }

    pub fn content(&self, grant: &Grant, address: &ContentAddress) -> Option<Content> {
        self.bundle_at(&bundle_key(grant, address), grant)?.get(address.digest()).cloned()
    }

    pub fn keep(&self, grant: &Grant, address: &ContentAddress, content: Content) {
        if is_outsize(&content) {
            return;
        }
        let (key, _guard) = (bundle_key(grant, address), self.write_lock.lock());
        let bundle =
            self.bundle_at(&key, grant).unwrap_or_default().with(address.digest(), content);
        self.values.insert(key, Value::Content(bundle), grant.access().tenant());
    }

    /// Files the manifests that are kept with the granted index under their own digests too, so
    /// that asking for one costs a HEAD and no pull. Each still opens only to a grant of its own.
    pub fn keep_entries_by_digest(&self, grant: &Grant) {
        let access = grant.access();
        for item in self.manifests(grant).iter().flat_map(Bundle::items) {
            let key = item.address.key(access);
            let _guard = self.write_lock.lock();
            if !self.values.contains(&key) {
                let alone = Bundle::default().with(item.address.digest(), item.content);
                self.values.insert(key, Value::Content(alone), access.tenant());
            }
        }
    }

    /// Whether a HEAD will probably name content that is at hand.
    pub async fn has_seen(&self, access: &Access) -> bool {
        self.holds_content(access) || self.tier_has_seen(access).await
    }

    fn holds_content(&self, access: &Access) -> bool {
        let digest = match (access.subject(), self.values.get(&access.hint_key(), None)) {
            (Subject::Manifest(Selector::Digest(digest)), _) => Some(digest.clone()),
            (_, Some(Value::Hint(digest))) => Some(digest),
            _ => None,
        };
        digest.is_some_and(|digest| self.values.contains(&access.content_key(&digest, false)))
    }

    /// Whether `verdict` allows a manifest that is neither in it nor at hand.
    pub async fn lacks_content(&self, verdict: &Verdict) -> bool {
        let grant = StoredRecord::of(verdict).open(verdict.access()).grant();
        let Some(grant) = grant.filter(|_| verdict.content().is_none()) else { return false };
        let Some(address) = grant.digest().cloned().map(ContentAddress::Manifest) else {
            return false;
        };
        self.content(&grant, &address).is_none()
            && self.recover_content(&grant, &address).await.is_none()
    }

    /// When `address` was found missing, though the manifest that names it exists.
    pub fn absence(&self, grant: &Grant, address: &ContentAddress) -> Option<Record> {
        self.valid_record(grant.access(), self.refusals.get(&absence_key(grant, address)))
    }

    pub fn note_absence(&self, grant: &Grant, address: &ContentAddress, refusal: Refusal) {
        self.refusals
            .insert(absence_key(grant, address), StoredRecord::refusal(refusal, Moment::now()));
    }

    /// Of any age. It is kept in memory alone, so a restarted daemon asks those hosts again.
    pub fn fallback(&self, key: &Key, access: &Access) -> Option<Fallback> {
        let value = self.values.get(key, Some(access.tenant()))?;
        if let Value::Fallback(fallback) = value { Some(fallback) } else { None }
    }

    pub fn note_fallback(&self, key: Key, access: &Access, fallback: Fallback) {
        self.values.insert(key, Value::Fallback(fallback), access.tenant());
    }

    /// It is kept in memory alone, so a restarted daemon has seen nothing.
    pub fn sighting(&self, key: &Key, tenant: Tenant) -> Option<Arc<Sighting>> {
        let value = self.values.get(key, Some(tenant))?;
        if let Value::Sighting(sighting) = value { Some(sighting) } else { None }
    }

    pub fn note_sighting(&self, key: Key, tenant: Tenant, sighting: Arc<Sighting>) {
        let _guard = self.write_lock.lock();
        self.values.insert(key, Value::Sighting(sighting), tenant);
    }

    /// Voids what every credential has learnt of `extent`, here and on the other replicas.
    pub async fn invalidate(&self, kind: InvalidationKind, extent: &Extent) {
        let now = Moment::now();
        let invalidations = Invalidation::of(kind, extent);
        // The tiers first: a watcher that wakes here must not find the old grant there.
        let puts = invalidations
            .iter()
            .flat_map(|one| self.tiers.iter().map(move |tier| tier.put_invalidation(one, now)));
        join_all(puts.collect::<Vec<_>>()).await;
        for invalidation in invalidations {
            self.invalidations.raise(invalidation.clone(), now.instant);
            if let Some(replicas) = &self.replicas {
                replicas.announce(invalidation);
            }
        }
        // The caller's next look-up may go to any replica.
        if let Some(replicas) = &self.replicas
            && kind == InvalidationKind::Invalidated
        {
            replicas.flush().await;
        }
    }

    /// Completes once `subject` is invalidated at or after `since`.
    pub async fn invalidated(&self, repository: &Repository, subject: &Subject, since: Instant) {
        let mut changes = self.invalidations.subscribe();
        while !self.is_invalidated(repository, subject, since) && changes.changed().await.is_ok() {}
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub fn report_metrics(&self) {
        metrics::cache_size(self.settle(), self.values.len() + self.refusals.entry_count());
    }

    /// Evicts on a thread that serves no caller, and frees what has expired or been replaced.
    pub async fn keep_up(self: Arc<Self>) {
        loop {
            let is_nearly_full = timeout(UPKEEP_INTERVAL, self.values.nearly_full()).await.is_ok();
            self.views.set_suspended(self.budget.is_tight());
            self.settle();
            if is_nearly_full {
                let cache = self.clone();
                _ = spawn_blocking(move || cache.values.evict_ahead()).await;
            }
        }
    }

    /// Frees what has expired, tells the budget, and gives the bytes that are held.
    fn settle(&self) -> u64 {
        self.refusals.run_pending_tasks();
        self.budget.set_long_lived("refusals", self.refusals.weighted_size());
        let views = self.views.settle();
        self.budget.set_long_lived("views", views);
        self.values.keep_up();
        self.values.size() + views + self.refusals.weighted_size()
    }

    fn valid_record(&self, access: &Access, entry: Option<StoredRecord>) -> Option<Record> {
        entry.filter(|entry| self.is_valid(access, entry.at)).map(|entry| entry.open(access))
    }

    /// The newer entry wins, so a slow success cannot undo a later refusal.
    fn merge(&self, access: &Access, entry: StoredRecord) {
        let (key, _guard) = (access.grant_key(), self.write_lock.lock());
        if self.entry_at(&key, None).is_some_and(|held| held.at.instant > entry.at.instant) {
            return;
        }
        let Ok(granted) = &entry.outcome else { return self.withdraw(key, entry) };
        if let (Granted::Digest(digest), Subject::Manifest(Selector::Tag(_))) =
            (granted, access.subject())
        {
            self.values.insert(access.hint_key(), Value::Hint(digest.clone()), access.tenant());
        }
        let marks = Invalidation::marks_over(access.repository(), access.subject());
        self.values.insert(key, Value::Grant(entry, marks), access.tenant());
        self.refusals.invalidate(&key);
    }

    fn withdraw(&self, key: Key, refusal: StoredRecord) {
        self.refusals.insert(key, refusal);
        self.values.remove(&key);
    }

    fn grant_at(&self, key: &Key, reader: Option<Tenant>) -> Option<StoredRecord> {
        if let Value::Grant(entry, _) = self.values.get(key, reader)? { Some(entry) } else { None }
    }

    fn entry_at(&self, key: &Key, reader: Option<Tenant>) -> Option<StoredRecord> {
        self.grant_at(key, reader).or_else(|| self.refusals.get(key))
    }

    fn bundle_at(&self, key: &Key, grant: &Grant) -> Option<Bundle> {
        let value = self.values.get(key, Some(grant.access().tenant()))?;
        if let Value::Content(bundle) = value { Some(bundle) } else { None }
    }
}

/// An attached document may be larger than any cache should hold.
fn is_outsize(content: &Content) -> bool {
    matches!(content, Content::Blob(blob) if blob.len() as u64 > limits::ARTIFACT.bytes)
}

/// Manifests are kept with the one that was granted, and a blob by itself.
fn bundle_key(grant: &Grant, address: &ContentAddress) -> Key {
    match (address, grant.digest()) {
        (ContentAddress::Manifest(_), Some(granted)) => grant.access().content_key(granted, false),
        _ => address.key(grant.access()),
    }
}

fn absence_key(grant: &Grant, address: &ContentAddress) -> Key {
    Key::of(&[b"absent", &grant.access().grant_key().0, &address.key(grant.access()).0])
}
