//! Moves records and content between memory and the shared tier. Without one, all of it does nothing.

use std::sync::Arc;

use futures::future::{join, join_all};

use super::{
    Address, Cache, Grant, Piece, floors,
    shared::{Event, Turn},
};
use crate::{credentials::Access, image::Content, key::Key};

impl Cache {
    /// Brings in what other replicas have learnt for these accesses, which all have one subject.
    pub async fn recover(&self, accesses: &[Access]) {
        let (Some(shared), Some(first)) = (&self.shared, accesses.first()) else { return };
        let floor_keys = floors::keys_over(first.repository(), first.subject());
        let floors = join_all(floor_keys.iter().map(|key| shared.floor(*key)));
        let records = join_all(accesses.iter().map(|access| shared.record(access.grant_key())));
        let (floors, records) = join(floors, records).await;
        for (key, floor) in floor_keys.into_iter().zip(floors) {
            match floor {
                Ok(Some(floor)) => self.floors.raise(key, floor.instant),
                Ok(None) => {}
                // Without its floors, a record may be one that was invalidated.
                Err(_) => return,
            }
        }
        for (access, record) in accesses.iter().zip(records) {
            // A record's age is recomputed from the wall clock, so meeting it again must not renew it.
            let is_news = |record: &super::Record| {
                self.record_at(&access.grant_key())
                    .is_none_or(|held| held.at().wall < record.at().wall)
            };
            if let Some(record) = record.filter(is_news) {
                self.merge(access.grant_key(), record);
            }
        }
    }

    pub async fn recover_content(
        &self,
        access: &Access,
        _proof: &Grant,
        address: &Address,
    ) -> Option<Content> {
        let content = self.shared.as_ref()?.content(address.key(access), address).await?;
        self.keep(access, address, content.clone());
        Some(content)
    }

    /// Stores the content behind an answer, or extends its stay.
    pub async fn share_content(&self, access: &Access, pieces: &[Piece]) {
        let Some(shared) = &self.shared else { return };
        if !pieces.is_empty() {
            join_all(pieces.iter().map(|piece| {
                shared.put_content(piece.address.key(access), &piece.content, piece.is_new)
            }))
            .await;
            shared.put_hint(access.hint_key()).await;
        }
    }

    pub(super) async fn shared_hint(&self, access: &Access) -> bool {
        let Some(shared) = &self.shared else { return false };
        shared.has_hint(access.hint_key()).await
    }

    /// Waits until no other replica is warming `image`, so that only the first pays for it.
    pub async fn take_turn(&self, image: &str) -> Option<Turn> {
        self.shared.as_ref()?.take_turn(Key::of(&[b"turn", image.as_bytes()])).await
    }

    /// Applies other replicas' refusals and invalidations, for as long as it is polled.
    pub async fn follow_replicas(self: Arc<Self>) {
        let Some(shared) = &self.shared else { return };
        let apply = |event| match event {
            Event::Refusal(key, record) => {
                if self.grant_at(&key).is_some_and(|grant| grant.proved.wall <= record.at().wall) {
                    self.merge(key, record);
                }
            }
            Event::Floor(key, at) => self.floors.raise(key, at.instant),
        };
        shared.follow(apply).await;
    }
}
