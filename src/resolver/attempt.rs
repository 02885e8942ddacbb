//! One candidate's try: get its grant, then the content behind it.

use std::sync::Arc;

use super::{
    Answered, Request,
    flights::{Checked, Flights},
    query::{ContentReader, Query},
    waits::Party,
};
use crate::{
    cache::{Cache, ContentAddress, ContentItem, Grant, Record},
    credentials::Access,
    image::{CacheStatus, Failure, Need, ReadError, Reason},
    registry::{Client, Error, Refusal, RetryPolicy, limits},
    sync::budget::Reservation,
};

/// Manifests, configs and blobs behind one answer.
const MAX_PIECES: usize = 256;
const MAX_CONTENT_BYTES: usize = 24 << 20;
/// An item up to this size is counted but never refused, so that a stale answer needs no memory.
const SMALL_PIECE_BYTES: usize = 64 << 10;

/// Why a candidate gave no answer.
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

/// A candidate's answer.
pub(super) struct Attempted<T> {
    pub answer: Answered<T>,
    /// The 404 for an item that the answer does without.
    pub lacked: Option<Refusal>,
}

/// Where missing content may come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Registry(RetryPolicy),
    CachesOnly,
    /// The same, and the answer may do without a further platform that was never read.
    WhatIsCached,
}

/// The content behind one answer. It counts against the budget, since the cache may not keep it.
pub(super) struct Gathered {
    items: Vec<ContentItem>,
    reservation: Reservation,
    lacked: Option<Refusal>,
}

impl Gathered {
    pub fn new(cache: &Cache, access: &Access) -> Self {
        let reservation = cache.budget().account(access.tenant());
        Self { items: Vec::new(), reservation, lacked: None }
    }

    fn add(&mut self, item: ContentItem) -> Result<(), Error> {
        match item.content.weight() {
            weight @ ..=SMALL_PIECE_BYTES => self.reservation.record(weight),
            weight => self.reservation.try_grow(weight)?,
        }
        self.items.retain(|held| held.address != item.address);
        self.items.push(item);
        // An attached document is read alone, within a limit of its own.
        let bytes: usize = self.items.iter().map(|item| item.content.weight()).sum();
        if self.items.len() > 1 && bytes > MAX_CONTENT_BYTES {
            let limit = bytesize::ByteSize(MAX_CONTENT_BYTES as u64);
            return Err(limits::exceeded("the content behind one answer", limit));
        }
        Ok(())
    }
}

/// Gets a grant for one candidate, and gathers the content behind a grant.
pub(super) struct Attempts {
    client: Arc<Client>,
    cache: Arc<Cache>,
    flights: Arc<Flights>,
}

impl Attempts {
    pub fn new(client: Arc<Client>, cache: Arc<Cache>, flights: Arc<Flights>) -> Self {
        Self { client, cache, flights }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn flights(&self) -> &Flights {
        &self.flights
    }

    /// Waits a little for a host that was down, in case it is back.
    pub async fn await_host(&self, access: &Access, retry_policy: RetryPolicy) {
        self.client.session(access, retry_policy).await_return().await;
    }

    pub(super) async fn attempt<Q: Query>(
        &self,
        request: &Request,
        access: &Access,
        query: &Q,
        retry_policy: RetryPolicy,
    ) -> Result<Attempted<Q::Answer>, AttemptError> {
        if request.is_warming() && self.cache.is_full_for(access) {
            let full = "this namespace's images do not all fit in the cache (--cache-size)";
            return Err(AttemptError::Final(Reason::Overloaded.because(full)));
        }
        let before = self.cache.record(access);
        let (checked, was_asked) = match &before {
            Some(record) if request.accepts(record) => {
                (Checked { record: record.clone(), content: None }, false)
            }
            _ => {
                let session = self.client.session(access, retry_policy);
                (self.flights.check(request, &session, Q::READS_CONTENT).await?, true)
            }
        };
        let grant = match checked.record {
            Record::Grant(grant) => grant.shared_with(access).ok_or_else(Error::stopping)?,
            Record::Refusal { refusal, .. } => {
                return Err(Error::Refused(Refusal::clone(&refusal)).into());
            }
        };
        let mut gathered = Gathered::new(&self.cache, access);
        if let (Some(digest), Some(content)) = (grant.digest(), checked.content) {
            gathered.add(ContentItem {
                address: ContentAddress::Manifest(digest.clone()),
                content,
                is_new: true,
            })?;
        }
        let reach = Reach::Registry(retry_policy);
        let value = self.complete(request, &grant, query, &mut gathered, reach).await;
        // Even if the answer failed: memory keeps too little of a config to store it later.
        if was_asked || gathered.items.iter().any(|item| item.is_new) {
            let sharing = self.cache.share_content(&grant, gathered.items.clone());
            request.wait_for(Party::Tier, sharing).await;
        }
        let value = value?;
        let is_unchanged =
            matches!(before, Some(Record::Grant(before)) if before.granted() == grant.granted());
        let status = match (was_asked, is_unchanged, gathered.items.iter().any(|it| it.is_new)) {
            (false, _, false) => CacheStatus::Hit,
            (true, true, false) => CacheStatus::Revalidated,
            _ => CacheStatus::Miss,
        };
        Ok(Attempted { answer: Answered::new(value, &grant, status), lacked: gathered.lacked })
    }

    /// Gathers content until `query` can be answered.
    pub(super) async fn complete<Q: Query>(
        &self,
        request: &Request,
        grant: &Grant,
        query: &Q,
        gathered: &mut Gathered,
        reach: Reach,
    ) -> Result<Q::Answer, AttemptError> {
        let mut absent: Option<(ContentAddress, Refusal)> = None;
        let is_offline = !matches!(reach, Reach::Registry(_));
        let mut uncached = Vec::new();
        let may_do_without = reach == Reach::WhatIsCached && request.takes_partial;
        for _ in 0..MAX_PIECES {
            let answer = {
                let reader = ContentReader::of_cache(&self.cache, request, grant)
                    .seeing_only(&gathered.items);
                query.answer(&if is_offline { reader.offline(&uncached) } else { reader })
            };
            let need = match answer {
                Ok(answer) => return Ok(answer),
                Err(ReadError::Failed(failure)) => return Err(AttemptError::Final(failure)),
                Err(ReadError::Missing(need)) => need,
            };
            let address = ContentAddress::of(&need);
            // The query has had its chance to do without.
            if let Some((_, refusal)) = absent.take().filter(|(absent, _)| *absent == address) {
                return Err(Error::Refused(refusal).into());
            }
            match self.gather(request, grant, need, reach).await {
                Ok(item) => gathered.add(item)?,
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
        &self,
        request: &Request,
        grant: &Grant,
        need: Need,
        reach: Reach,
    ) -> Result<ContentItem, Error> {
        let (access, address) = (grant.access(), ContentAddress::of(&need));
        let mut cached =
            self.cache.content(grant, &address).filter(|content| need.is_met_by(content));
        if cached.is_none() {
            let recovery =
                request.wait_for(Party::Tier, self.cache.recover_content(grant, &address));
            cached = recovery.await.filter(|content| need.is_met_by(content));
        }
        if let Some(content) = cached {
            return Ok(ContentItem { address, content, is_new: false });
        }
        if let Some(absence @ Record::Refusal { refusal, .. }) =
            &self.cache.absence(grant, &address)
            && request.accepts(absence)
        {
            return Err(Error::Refused(Refusal::clone(refusal)));
        }
        let Reach::Registry(retry_policy) = reach else {
            let host = access.host().to_owned();
            return Err(Error::Protocol { host, fault: "has content that is not cached" });
        };
        let content = self
            .flights
            .fetch(request, &self.client.session(access, retry_policy), grant, need)
            .await?;
        Ok(ContentItem { address, content, is_new: true })
    }
}
