//! Moves records and content between memory and the tier. Without one, all of it does nothing.

use std::sync::Arc;

use futures::future::{join, join_all};

use super::{
    Address, Cache, Entry, Grant, Piece, invalidation,
    tier::{Event, Turn},
};
use crate::{
    credentials::{Access, Candidates},
    model::Content,
    support::Key,
};

impl Cache {
    /// Brings in what other replicas have learnt for these candidates.
    pub async fn recover(&self, candidates: &Candidates) {
        let (Some(tier), Some(first)) = (&self.tier, candidates.iter().next()) else { return };
        let keys = invalidation::keys_over(invalidation::ANY, first.repository(), first.subject());
        let times = join_all(keys.iter().map(|key| tier.invalidation(*key)));
        let entries = join_all(candidates.iter().map(|access| tier.entry(access.grant_key())));
        let (times, entries) = join(times, entries).await;
        for (key, time) in keys.into_iter().zip(times) {
            match time {
                Ok(Some(time)) => self.invalidations.raise(key, time.instant),
                Ok(None) => {}
                // Then an entry may be one that was invalidated.
                Err(_) => return,
            }
        }
        for (key, entry) in candidates.iter().map(Access::grant_key).zip(entries) {
            // An entry's age is recomputed from the wall clock, so meeting it again must not renew it.
            let is_news =
                |entry: &Entry| self.entry_at(&key).is_none_or(|held| held.at.wall < entry.at.wall);
            if let Some(entry) = entry.filter(is_news) {
                self.merge(key, entry);
            }
        }
    }

    pub async fn recover_content(&self, grant: &Grant, address: &Address) -> Option<Content> {
        let content = self.tier.as_ref()?.content(address.key(grant.access()), address).await?;
        self.keep(grant, address, content.clone());
        Some(content)
    }

    /// Stores the content behind an answer, or extends its stay.
    pub async fn share_content(&self, grant: &Grant, pieces: &[Piece]) {
        let Some(tier) = self.tier.as_ref().filter(|_| !pieces.is_empty()) else { return };
        let key = |piece: &Piece| piece.address.key(grant.access());
        join_all(pieces.iter().map(|one| tier.put_content(key(one), &one.content, one.is_new)))
            .await;
        tier.put_hint(grant.access().hint_key()).await;
    }

    pub(super) async fn tier_has_seen(&self, access: &Access) -> bool {
        let Some(tier) = &self.tier else { return false };
        tier.has_hint(access.hint_key()).await
    }

    /// Waits until no other replica is warming `image`, so that only the first pays for it.
    pub async fn take_turn(&self, image: &str) -> Option<Turn> {
        self.tier.as_ref()?.take_turn(Key::of(&[b"turn", image.as_bytes()])).await
    }

    /// Applies other replicas' refusals and invalidations, for as long as it is polled.
    pub async fn follow_replicas(self: Arc<Self>) {
        let Some(tier) = &self.tier else { return };
        let apply = |event| match event {
            Event::Refusal(key, entry) => {
                if self.grant_at(&key).is_some_and(|grant| grant.at.wall <= entry.at.wall) {
                    self.merge(key, entry);
                }
            }
            Event::Invalidation(key, at) => self.invalidations.raise(key, at.instant),
        };
        tier.follow(apply).await;
    }
}
