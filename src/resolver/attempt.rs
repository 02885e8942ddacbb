//! One candidate's try: get its grant, then the content behind it.

use std::sync::Arc;

use super::{
    Answered, Request, Resolver,
    flights::Checked,
    query::{Gap, Need, Query, Reader},
};
use crate::{
    cache::{Address, Grant, Piece, Record},
    credentials::Access,
    image::{Failure, Reason},
    proto::CacheStatus,
    registry::{Error, Refusal, RetryPolicy, limits},
    sync::budget::Reservation,
};

/// Manifests, configs and blobs behind one answer.
const MAX_PIECES: usize = 256;
const MAX_PIECE_BYTES: usize = 24 << 20;
/// A piece up to this size is counted but never refused, so that a stale answer needs no room.
const SMALL_PIECE_BYTES: usize = 64 << 10;

pub(super) enum AttemptError {
    /// The next candidate may fare better.
    Candidate(Error),
    Final(Failure),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        match &error {
            // A node stops at a broken image, and asks no other host.
            Error::Content(content) if content.is_broken_image() => Self::Final((&error).into()),
            _ => Self::Candidate(error),
        }
    }
}

pub(super) struct Attempted<T> {
    pub answer: Answered<T>,
    /// The 404 for a piece that the answer does without.
    pub lacked: Option<Refusal>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Registry(RetryPolicy),
    CachesOnly,
    /// The same, and the answer may do without a further platform that was never read.
    WhatIsCached,
}

/// The content behind one answer. It counts against the budget, since the cache may not keep it.
pub(super) struct Gathered {
    pieces: Vec<Piece>,
    reservation: Reservation,
    lacked: Option<Refusal>,
}

impl Gathered {
    pub fn new(reservation: Reservation) -> Self {
        Self { pieces: Vec::new(), reservation, lacked: None }
    }

    fn add(&mut self, piece: Piece) -> Result<(), Error> {
        match piece.content.weight() {
            weight @ ..=SMALL_PIECE_BYTES => self.reservation.record(weight),
            weight => self.reservation.try_grow(weight)?,
        }
        self.pieces.retain(|held| held.address != piece.address);
        self.pieces.push(piece);
        if self.pieces.iter().map(|piece| piece.content.weight()).sum::<usize>() > MAX_PIECE_BYTES {
            let limit = bytesize::ByteSize(MAX_PIECE_BYTES as u64);
            return Err(limits::exceeded("the content behind one answer", limit));
        }
        Ok(())
    }
}

impl Resolver {
    pub(super) async fn attempt<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        access: &Access,
        query: &Q,
        retry_policy: RetryPolicy,
    ) -> Result<Attempted<Q::Answer>, AttemptError> {
        if request.is_warming() && self.cache.lacks_room_for(access) {
            let full = "this namespace's images do not all fit in the cache (--cache-size)";
            return Err(AttemptError::Final(Reason::Overloaded.because(full)));
        }
        let before = self.cache.record(access);
        let (checked, was_asked) = match &before {
            Some(record) if self.is_record_fresh(request, record) => {
                (Checked { record: record.clone(), content: None }, false)
            }
            _ => {
                let session = self.client.session(access, retry_policy);
                (self.check(request, &session, Q::READS_CONTENT).await?, true)
            }
        };
        let grant = match checked.record {
            Record::Grant(grant) => grant.shared_with(access).ok_or_else(Error::stopping)?,
            Record::Refusal { refusal, .. } => {
                return Err(Error::Refused(Refusal::clone(&refusal)).into());
            }
        };
        let mut gathered = Gathered::new(self.client.account(access));
        if let (Some(digest), Some(content)) = (grant.digest(), checked.content) {
            gathered.add(Piece {
                address: Address::Manifest(digest.clone()),
                content,
                is_new: true,
            })?;
        }
        let reach = Reach::Registry(retry_policy);
        let value = self.complete(request, &grant, query, &mut gathered, reach).await;
        // Even if the answer failed: memory keeps too little of a config to store it later.
        if was_asked || gathered.pieces.iter().any(|piece| piece.is_new) {
            self.cache.share_content(&grant, gathered.pieces.clone()).await;
        }
        let value = value?;
        let is_unchanged =
            matches!(before, Some(Record::Grant(before)) if before.granted() == grant.granted());
        let status = match (was_asked, is_unchanged, gathered.pieces.iter().any(|it| it.is_new)) {
            (false, _, false) => CacheStatus::Hit,
            (true, true, false) => CacheStatus::Revalidated,
            _ => CacheStatus::Miss,
        };
        Ok(Attempted { answer: Answered::new(value, &grant, status), lacked: gathered.lacked })
    }

    /// Gathers content until `query` can be answered.
    pub(super) async fn complete<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        grant: &Grant,
        query: &Q,
        gathered: &mut Gathered,
        reach: Reach,
    ) -> Result<Q::Answer, AttemptError> {
        let mut absent: Option<(Address, Refusal)> = None;
        let (is_offline, mut uncached) = (!matches!(reach, Reach::Registry(_)), Vec::new());
        let may_do_without = reach == Reach::WhatIsCached && request.takes_partial;
        for _ in 0..MAX_PIECES {
            let reader = Reader::new(self, grant, Some(&gathered.pieces));
            let need = match query.answer(&reader.during(request, is_offline).without(&uncached)) {
                Ok(answer) => return Ok(answer),
                Err(Gap::Failed(failure)) => return Err(AttemptError::Final(failure)),
                Err(Gap::Needs(need)) => need,
            };
            let address = need.address();
            // The query has had its chance to do without.
            if let Some((_, refusal)) = absent.take().filter(|(absent, _)| *absent == address) {
                return Err(Error::Refused(refusal).into());
            }
            match self.gather(request, grant, need, reach).await {
                Ok(piece) => gathered.add(piece)?,
                Err(Error::Refused(refusal)) if refusal.is_missing() => {
                    gathered.lacked = Some(refusal.clone());
                    absent = Some((address, refusal));
                }
                Err(_) if may_do_without && !uncached.contains(&address) => uncached.push(address),
                Err(error) => return Err(error.into()),
            }
        }
        Err(limits::exceeded("the number of manifests and configs to read", MAX_PIECES).into())
    }

    async fn gather(
        self: &Arc<Self>,
        request: &Request,
        grant: &Grant,
        need: Need,
        reach: Reach,
    ) -> Result<Piece, Error> {
        let (access, address) = (grant.access(), need.address());
        let mut cached =
            self.cache.content(grant, &address).filter(|content| need.is_met_by(content));
        if cached.is_none() {
            cached = self
                .cache
                .recover_content(grant, &address)
                .await
                .filter(|content| need.is_met_by(content));
        }
        if let Some(content) = cached {
            return Ok(Piece { address, content, is_new: false });
        }
        if let Some(absence @ Record::Refusal { refusal, .. }) =
            &self.cache.absence(grant, &address)
            && self.is_record_fresh(request, absence)
        {
            return Err(Error::Refused(Refusal::clone(refusal)));
        }
        let Reach::Registry(retry_policy) = reach else {
            let host = access.host().to_owned();
            return Err(Error::Protocol { host, fault: "has content that is not cached" });
        };
        let content =
            self.fetch(request, &self.client.session(access, retry_policy), grant, need).await?;
        Ok(Piece { address, content, is_new: true })
    }
}
