//! Moves records and content between memory and the tiers. Without any, all of it does nothing.

use std::sync::Arc;

use futures::future::{join, join_all};

use super::{
    Cache, ContentAddress, ContentItem, Grant, StoredRecord,
    invalidation::{ANY, Invalidation},
    is_outsize,
    tier::{Event, Lease, SealedTier},
};
use crate::{
    credentials::{Access, Candidates},
    image::{Content, Digest},
    support::Key,
};

/// What a node's role was granted or refused says nothing of another replica's node.
pub(super) fn holds_records_of(tier: &SealedTier, access: &Access) -> bool {
    !(tier.is_shared() && access.credential().is_ambient())
}

impl Cache {
    /// Brings in what an earlier run or another replica has learnt for these candidates.
    pub async fn recover(&self, candidates: &Candidates) {
        join_all(self.tiers.iter().map(|tier| self.recover_from(tier, candidates))).await;
    }

    async fn recover_from(&self, tier: &SealedTier, candidates: &Candidates) {
        let Some(first) = candidates.iter().next() else { return };
        let accesses: Vec<_> =
            candidates.iter().filter(|access| holds_records_of(tier, access)).collect();
        let entries = join_all(accesses.iter().map(|access| tier.entry(access.grant_key())));
        // A short name may stand for several repositories.
        let mut repositories: Vec<_> = candidates.iter().map(Access::repository).collect();
        repositories.dedup();
        let over = |repository| Invalidation::over(ANY, repository, first.subject());
        let invalidations: Vec<_> = repositories.into_iter().flat_map(over).collect();
        let times = join_all(invalidations.iter().map(|one| tier.invalidation(one.key())));
        let (times, entries) = join(times, entries).await;
        for (invalidation, time) in invalidations.into_iter().zip(times) {
            match time {
                Ok(Some(time)) => self.invalidations.recover(invalidation, time.instant),
                Ok(None) => {}
                // Then an entry may be one that was invalidated.
                Err(_) => return,
            }
        }
        for (access, entry) in accesses.into_iter().zip(entries) {
            // An entry's age is recomputed from the wall clock, so meeting it again must not renew it.
            let held = self.entry_at(&access.grant_key(), None);
            let is_news =
                |entry: &StoredRecord| held.is_none_or(|held| held.at.wall < entry.at.wall);
            if let Some(entry) = entry.filter(is_news) {
                self.merge(access, entry);
            }
        }
    }

    pub async fn recover_content(
        &self,
        grant: &Grant,
        address: &ContentAddress,
    ) -> Option<Content> {
        for tier in &self.tiers {
            if let Some(content) = tier.content(address.key(grant.access()), address).await {
                self.keep(grant, address, content.clone());
                return Some(content);
            }
        }
        let ContentAddress::Blob(digest) = address else { return None };
        let config = self.recover_raw_config(grant, digest).await?;
        self.keep(grant, address, config.clone());
        Some(config)
    }

    /// Memory keeps an image without its config's bytes. A tier keeps them, with its manifest.
    async fn recover_raw_config(&self, grant: &Grant, digest: &Digest) -> Option<Content> {
        if self.tiers.is_empty() {
            return None;
        }
        let digest = digest.to_string();
        let owner = self.manifests(grant)?.items().find(|item| {
            matches!(&item.content, Content::Image(image) if image.summary().config_digest == digest)
        })?;
        for tier in &self.tiers {
            let stored = tier.content(owner.address.key(grant.access()), &owner.address).await;
            if let Some(Content::Image(image)) = stored {
                return Some(Content::Blob(image.raw_config()));
            }
        }
        None
    }

    /// Stores the content behind an answer, or extends its stay. So it does for the rest of what
    /// `grant` opens in memory, whose hits never come here while other calls renew the grant.
    pub async fn share_content(&self, grant: &Grant, mut items: Vec<ContentItem>) {
        if self.tiers.is_empty() {
            return;
        }
        items.retain(|item| !is_outsize(&item.content));
        for held in self.manifests(grant).unwrap_or_default().items() {
            if items.iter().all(|item| item.address != held.address) {
                items.push(held);
            }
        }
        let (access, is_new) = (grant.access(), items.iter().any(|item| item.is_new));
        let tiers = self.tiers.iter().filter(|_| !items.is_empty());
        join_all(tiers.map(|tier| {
            let all = items.iter().map(move |one| {
                tier.put_content(one.address.key(access), &one.content, one.is_new)
            });
            join(join_all(all), tier.put_hint(access.hint_key(), is_new))
        }))
        .await;
    }

    /// Completes once the tiers have what was stored so far, or have had their time.
    pub async fn flush(&self) {
        join_all(self.tiers.iter().map(SealedTier::flush)).await;
    }

    pub(super) async fn tier_has_seen(&self, access: &Access) -> bool {
        join_all(self.tiers.iter().map(|tier| tier.has_hint(access.hint_key())))
            .await
            .contains(&true)
    }

    /// Waits until no other replica is warming `image`, so that only the first pays for it.
    pub async fn acquire_lease(&self, image: &str) -> Option<Lease> {
        self.shared_tier()?.acquire_lease(Key::of(&[b"turn", image.as_bytes()])).await
    }

    /// Applies other replicas' refusals and invalidations, for as long as it is polled.
    pub async fn follow_replicas(self: Arc<Self>) {
        let Some(shared) = self.shared_tier() else { return };
        let mut position = String::new();
        loop {
            self.accept(&shared.next_events(&mut position).await).await;
        }
    }

    /// Applies what another replica sent directly. False if it is not a replica's message.
    pub async fn hear_replica(&self, sealed: &[u8]) -> bool {
        let events = self.replicas.as_ref().and_then(|replicas| replicas.open(sealed));
        let Some(events) = events else { return false };
        self.accept(&events).await;
        true
    }

    /// Other replicas' events are never passed on.
    async fn accept(&self, events: &[Event]) {
        events.iter().for_each(|event| self.apply(event));
        // Or a restart while the others are away would bring back what they revoked.
        for tier in self.tiers.iter().filter(|tier| !tier.is_shared()) {
            join_all(events.iter().map(|event| tier.put_event(event))).await;
        }
    }

    fn apply(&self, event: &Event) {
        match event {
            Event::Refusal(key, entry) => {
                let _guard = self.write_lock.lock();
                if self.grant_at(key, None).is_some_and(|grant| grant.at.wall <= entry.at.wall) {
                    self.withdraw(*key, entry.clone());
                }
            }
            Event::Invalidation(invalidation, at) => {
                self.invalidations.raise(invalidation.clone(), at.instant)
            }
        }
    }

    fn shared_tier(&self) -> Option<&SealedTier> {
        self.tiers.iter().find(|tier| tier.is_shared())
    }
}
