//! One candidate's try: get its grant, then the content behind it. Each request is coalesced.

use std::sync::Arc;

use tokio::time::timeout;

use super::{
    Answered, Request, Resolver,
    limits::{Pass, Share, tenant},
    query::{Gap, Need, Query, Reader},
};
use crate::{
    cache::{Address, Grant, Piece, Record},
    credentials::{Access, Subject},
    model::{Content, Failure, proto::CacheStatus},
    registry::{Approach, Error, Refusal, Verdict, limits},
    support::{Key, SingleFlight},
};

/// Manifests, configs and blobs behind one answer.
const MAX_PIECES: usize = 256;
const MAX_PIECE_BYTES: u64 = 24 << 20;
// In units of `--registry-timeout`.
const QUEUE_PATIENCE: u32 = 3;
const FETCH_PATIENCE: u32 = 12;
const LISTING_PATIENCE: u32 = 120;

pub(super) enum Setback {
    /// The next candidate may fare better.
    Candidate(Error),
    Final(Failure),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Candidate(error)
    }
}

#[derive(Clone)]
pub(super) struct Checked {
    record: Record,
    content: Option<Content>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Registry,
    CachesOnly,
}

impl Resolver {
    pub(super) async fn attempt<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        access: &Access,
        query: &Q,
    ) -> Result<Answered<Q::Answer>, Setback> {
        if request.is_warming() && self.cache.lacks_room_for(access) {
            let full = "this namespace's images do not all fit in the cache (--cache-size)";
            return Err(Setback::Final(crate::model::Reason::Overloaded.because(full)));
        }
        let before = self.cache.record(access);
        let (checked, was_asked) = match &before {
            Some(record) if self.settles(request, record) => {
                (Checked { record: record.clone(), content: None }, false)
            }
            _ => (self.check(request, access, Q::READS_CONTENT).await?, true),
        };
        let grant = match checked.record {
            Record::Grant(grant) => grant.shared_with(access).ok_or_else(stopping)?,
            Record::Refusal { refusal, .. } => {
                return Err(Error::Refused(Refusal::clone(&refusal)).into());
            }
        };
        let mut pieces = Vec::new();
        if let (Some(digest), Some(content)) = (grant.digest(), checked.content) {
            let address = Address::Manifest(digest.clone());
            pieces.push(Piece { address, content, is_new: true });
        }
        let value = self.complete(request, &grant, query, &mut pieces, Reach::Registry).await?;
        let is_unchanged =
            matches!(before, Some(Record::Grant(before)) if before.granted() == grant.granted());
        let status = match (was_asked, is_unchanged, pieces.iter().any(|piece| piece.is_new)) {
            (false, _, false) => CacheStatus::Hit,
            (true, true, false) => CacheStatus::Revalidated,
            _ => CacheStatus::Miss,
        };
        if status != CacheStatus::Hit {
            self.cache.share_content(&grant, &pieces).await;
        }
        Ok(Answered::new(value, &grant, status))
    }

    /// Whether `record` is recent enough to stand for the registry's answer to this request.
    pub(super) fn settles(&self, request: &Request, record: &Record) -> bool {
        request.is_fresh(record.at())
            && (matches!(record, Record::Grant(_))
                || record.at().is_within(self.settings.negative_ttl, request.asked_at))
    }

    /// Gathers content until `query` can be answered.
    pub(super) async fn complete<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        grant: &Grant,
        query: &Q,
        pieces: &mut Vec<Piece>,
        reach: Reach,
    ) -> Result<Q::Answer, Setback> {
        let mut absent: Option<(Address, Error)> = None;
        for _ in 0..MAX_PIECES {
            let need = match query.answer(&Reader::new(self, grant, Some(pieces))) {
                Ok(answer) => return Ok(answer),
                Err(Gap::Failed(failure)) => return Err(Setback::Final(failure)),
                Err(Gap::Needs(need)) => need,
            };
            let address = need.address();
            // The query has had its chance to do without.
            if let Some((_, error)) = absent.take().filter(|(absent, _)| *absent == address) {
                return Err(error.into());
            }
            match self.gather(request, grant, need, reach).await {
                Ok(piece) => {
                    pieces.retain(|held| held.address != address);
                    pieces.push(piece);
                    if pieces.iter().map(|piece| piece.content.weight() as u64).sum::<u64>()
                        > MAX_PIECE_BYTES
                    {
                        return Err(limits::exceeded(
                            "the content behind one answer",
                            bytesize::ByteSize(MAX_PIECE_BYTES),
                        )
                        .into());
                    }
                }
                Err(error) if error.is_missing() => absent = Some((address, error)),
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
            && self.settles(request, absence)
        {
            return Err(Error::Refused(Refusal::clone(refusal)));
        }
        if reach == Reach::CachesOnly {
            return Err(Error::Protocol {
                host: access.host().to_owned(),
                fault: "has content that is not cached",
            });
        }
        if matches!(need, Need::Manifest(_)) {
            self.spare_quota(request, access)?;
        }
        let key = access.flight_key(&[need.kind(), address.digest().hash()].concat());
        let (key, share) = self.lane(&self.fetches, key, request, access);
        let mut ticket = self
            .fetches
            .join(key, || self.clone().fetch(request.clone(), share, grant.clone(), need));
        let content = ticket.wait().await.unwrap_or_else(|| Err(stopping()))?;
        Ok(Piece { address, content, is_new: true })
    }

    async fn fetch(
        self: Arc<Self>,
        request: Request,
        share: Option<Share>,
        grant: Grant,
        need: Need,
    ) -> Result<Content, Error> {
        let (access, address) = (grant.access(), need.address());
        let _slot = self.slot(&request, access, share).await?;
        // Another fetch may have landed since the caller looked.
        if let Some(content) =
            self.cache.content(&grant, &address).filter(|content| need.is_met_by(content))
        {
            return Ok(content);
        }
        let fetch = async {
            match &need {
                Need::Manifest(digest) => self.client.manifest(access, digest).await,
                Need::Config(manifest) => self.client.image(access, manifest).await,
                Need::Blob(blob) => self.client.artifact_blob(access, blob).await,
            }
        };
        let result = self.within(FETCH_PATIENCE, access, fetch).await;
        match &result {
            Ok(content) => self.cache.keep(&grant, &address, content.clone()),
            Err(Error::Refused(refusal))
                if refusal.is_missing() && grant.digest() != Some(need.object()) =>
            {
                self.cache.note_absence(&grant, &address, refusal.clone());
            }
            Err(Error::Refused(refusal)) => {
                _ = self.cache.file(&Verdict::withdrawal(access, refusal.clone())).await
            }
            Err(_) => {}
        }
        result
    }

    /// Asks the registry, sharing a request that is under way unless it began too early to count.
    async fn check(
        self: &Arc<Self>,
        request: &Request,
        access: &Access,
        reads_content: bool,
    ) -> Result<Checked, Error> {
        loop {
            let (key, share) = self.lane(&self.checks, access.flight_key(b""), request, access);
            let mut ticket = self.checks.join(key, || {
                self.clone().check_and_file(request.clone(), access.clone(), share, reads_content)
            });
            let checked = match ticket.wait().await.unwrap_or_else(|| Err(stopping())) {
                // That was the warmer's flight, and the reserve is for callers such as this one.
                Err(Error::QuotaReserved { .. }) if !request.is_warming() => continue,
                result => result?,
            };
            let at = checked.record.at();
            if ticket.leads || (request.is_fresh(at) && self.cache.stands(access, at)) {
                return Ok(checked);
            }
        }
    }

    async fn check_and_file(
        self: Arc<Self>,
        request: Request,
        access: Access,
        share: Option<Share>,
        reads_content: bool,
    ) -> Result<Checked, Error> {
        let _slot = self.slot(&request, &access, share).await?;
        // Another check may have landed since the caller looked.
        if let Some(record) =
            self.cache.record(&access).filter(|record| self.settles(&request, record))
        {
            return Ok(Checked { record, content: None });
        }
        let check = async {
            let progress = request.progress.as_ref();
            if !reads_content || self.cache.has_seen(&access).await {
                let verdict = self.client.check(&access, Approach::Head, progress).await?;
                // By tag again rather than by the digest that HEAD named, which registries get wrong.
                if !reads_content || !self.cache.lacks_content(&verdict).await {
                    return Ok(verdict);
                }
            }
            self.spare_quota(&request, &access)?;
            self.client.check(&access, Approach::Get, progress).await
        };
        let patience =
            if *access.subject() == Subject::Tags { LISTING_PATIENCE } else { FETCH_PATIENCE };
        let verdict = self.within(patience, &access, check).await?;
        Ok(Checked { record: self.cache.file(&verdict).await, content: verdict.content().cloned() })
    }

    /// The key to fly under. Work that must queue for its tenant's share is kept to that tenant, so
    /// that another with the same credential, anonymous above all, does not wait in its backlog.
    fn lane<V: Clone + Send + Sync + 'static>(
        &self,
        flights: &SingleFlight<Key, V>,
        key: Key,
        request: &Request,
        access: &Access,
    ) -> (Key, Option<Share>) {
        if flights.is_running(&key) {
            return (key, None);
        }
        match self.limiter.try_share(request, access) {
            Some(share) => (key, Some(share)),
            None => (Key::of(&[&key.0, &tenant(request).0]), None),
        }
    }

    async fn slot(
        &self,
        request: &Request,
        access: &Access,
        share: Option<Share>,
    ) -> Result<Pass, Error> {
        self.limiter.slot(request, access, share, self.client.timeout() * QUEUE_PATIENCE).await
    }

    async fn within<T>(
        &self,
        patience: u32,
        access: &Access,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let limit = self.client.timeout() * patience;
        timeout(limit, work)
            .await
            .unwrap_or_else(|_| Err(Error::Timeout { host: access.host().to_owned(), limit }))
    }

    /// Stops the warmer short of a metered pull that a caller may need.
    fn spare_quota(&self, request: &Request, access: &Access) -> Result<(), Error> {
        if request.is_warming() { self.client.check_reserve(access) } else { Ok(()) }
    }
}

fn stopping() -> Error {
    Error::Overloaded("the daemon is stopping".to_owned())
}
