//! Checks and fetches. Each is shared by all who hold its credential, and takes a place in the queues.

use std::sync::Arc;

use tokio::time::{Instant, timeout_at};

use super::{
    Request,
    limits::{Limiter, Limits, Pass, Share, tenant},
};
use crate::{
    cache::{Address, Cache, Grant, Record},
    credentials::{Access, Subject},
    image::{Content, Failure, Need},
    registry::{Approach, Client, Error, RetryPolicy, Session, Verdict},
    support::Key,
    sync::{SingleFlight, budget::Reservation},
};

/// The tasks and buffers of a look-up that waits for a registry.
const WAITING_BYTES: usize = 16 << 10;

// In units of `--registry-timeout`.
const QUEUE_TIMEOUT: u32 = 3;
const FETCH_TIMEOUT: u32 = 12;
const LISTING_TIMEOUT: u32 = 120;

#[derive(Clone)]
pub(super) struct Checked {
    pub record: Record,
    pub content: Option<Content>,
}

/// Every request that the resolver makes of a registry, within the limits on load.
pub(super) struct Flights {
    client: Arc<Client>,
    cache: Arc<Cache>,
    limiter: Limiter,
    checks: SingleFlight<Key, Result<Checked, Error>>,
    fetches: SingleFlight<Key, Result<Content, Error>>,
}

impl Flights {
    pub fn new(client: Arc<Client>, cache: Arc<Cache>, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            client,
            cache,
            limiter: Limiter::new(limits),
            checks: SingleFlight::default(),
            fetches: SingleFlight::default(),
        })
    }

    /// Counts a look-up that has missed, or sheds it.
    pub fn admit(&self, request: &Request, registry: &str) -> Result<(Pass, Reservation), Failure> {
        let mut reservation = self.cache.budget().account(request.scope.tenant());
        reservation.try_grow(WAITING_BYTES)?;
        Ok((self.limiter.admit(request, registry)?, reservation))
    }

    /// Asks the registry, sharing a request that is under way unless it began too early to count.
    pub(super) async fn check(
        self: &Arc<Self>,
        request: &Request,
        session: &Session,
        reads_content: bool,
    ) -> Result<Checked, Error> {
        let access = session.access();
        loop {
            session.ready().await?;
            let (key, share) = self.lane(&self.checks, access.flight_key(b""), request, access);
            let mut ticket = self.checks.join(key, || {
                self.clone().check_and_file(request.clone(), session.clone(), share, reads_content)
            });
            let checked = match ticket.wait().await.unwrap_or_else(|| Err(Error::stopping())) {
                Err(error) if !ticket.leads && is_anothers(&error, request, session) => continue,
                result => result?,
            };
            let at = checked.record.at();
            if ticket.leads || (request.is_fresh(at) && self.cache.is_valid(access, at)) {
                return Ok(checked);
            }
        }
    }

    async fn check_and_file(
        self: Arc<Self>,
        request: Request,
        session: Session,
        share: Option<Share>,
        reads_content: bool,
    ) -> Result<Checked, Error> {
        let access = session.access();
        let _slot = self.slot(&request, access, share).await?;
        // Another check may have landed since the caller looked.
        if let Some(record) = self.cache.record(access).filter(|it| request.accepts(it)) {
            return Ok(Checked { record, content: None });
        }
        // Of all who want one manifest, the first pulls it. The rest prove their access by HEAD.
        let mut turn = None;
        if reads_content {
            turn = self.limiter.try_turn(access.hint_key());
            if turn.is_some() && self.cache.has_seen(access).await {
                turn = None;
            }
        }
        let is_list = *access.subject() == Subject::Tags;
        let patience = if is_list { LISTING_TIMEOUT } else { FETCH_TIMEOUT };
        let ask = |approach| {
            self.within(
                patience,
                &request,
                &session,
                session.check(approach, request.progress.as_ref()),
            )
        };
        if turn.is_none() {
            let verdict = ask(Approach::Head).await?;
            if !reads_content || !self.cache.lacks_content(&verdict).await {
                return Ok(self.file(&verdict).await);
            }
            turn = self.limiter.turn(access.hint_key(), self.client.timeout()).await;
            if !self.cache.lacks_content(&verdict).await {
                return Ok(self.file(&verdict).await);
            }
        }
        self.spare_quota(&request, access)?;
        // By tag again rather than by the digest that HEAD named, which registries get wrong.
        let checked = self.file(&ask(Approach::Get).await?).await;
        drop(turn);
        Ok(checked)
    }

    async fn file(&self, verdict: &Verdict) -> Checked {
        Checked { record: self.cache.file(verdict).await, content: verdict.content().cloned() }
    }

    pub(super) async fn fetch(
        self: &Arc<Self>,
        request: &Request,
        session: &Session,
        grant: &Grant,
        need: Need,
    ) -> Result<Content, Error> {
        let access = session.access();
        if matches!(need, Need::Manifest(_)) {
            self.spare_quota(request, access)?;
        }
        let object = [need.kind(), Address::of(&need).digest().hash()].concat();
        loop {
            session.ready().await?;
            let (key, share) =
                self.lane(&self.fetches, access.flight_key(&object), request, access);
            let mut ticket = self.fetches.join(key, || {
                let (request, session) = (request.clone(), session.clone());
                self.clone().fetch_and_keep(request, session, share, grant.clone(), need.clone())
            });
            match ticket.wait().await.unwrap_or_else(|| Err(Error::stopping())) {
                Err(error) if !ticket.leads && is_anothers(&error, request, session) => {}
                result => return result,
            }
        }
    }

    async fn fetch_and_keep(
        self: Arc<Self>,
        request: Request,
        session: Session,
        share: Option<Share>,
        grant: Grant,
        need: Need,
    ) -> Result<Content, Error> {
        let (access, address) = (grant.access(), Address::of(&need));
        let _slot = self.slot(&request, access, share).await?;
        let object = Key::of(&[need.kind(), &access.content_key(address.digest(), false).0]);
        let _turn = self.limiter.turn(object, self.client.timeout()).await;
        // Another fetch, with any credential, may have landed since the caller looked.
        if let Some(content) =
            self.cache.content(&grant, &address).filter(|content| need.is_met_by(content))
        {
            return Ok(content);
        }
        let fetch = async {
            match &need {
                Need::Manifest(digest) => session.manifest(digest).await,
                Need::Config(manifest) => session.image(manifest).await,
                Need::Blob(blob) => session.artifact_blob(blob).await,
            }
        };
        let result = self.within(FETCH_TIMEOUT, &request, &session, fetch).await;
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
        self.limiter.slot(request, access, share, self.client.timeout() * QUEUE_TIMEOUT).await
    }

    async fn within<T>(
        &self,
        patience: u32,
        request: &Request,
        session: &Session,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (began, limit) = (Instant::now(), self.client.timeout() * patience);
        let end = match session.retry_policy() {
            RetryPolicy::Until(deadline) => deadline.max(began + limit),
            RetryPolicy::Never | RetryPolicy::Briefly => began + limit,
        };
        let result = timeout_at(end, Box::pin(work)).await;
        request.note(|effort| {
            effort.exchanges += 1;
            effort.took += began.elapsed();
            effort.was_throttled |= session.is_paused();
        });
        let host = || session.access().host().to_owned();
        result.unwrap_or_else(|_| Err(Error::Timeout { host: host(), limit }))
    }

    /// Stops the warmer short of a metered pull that a caller may need.
    fn spare_quota(&self, request: &Request, access: &Access) -> Result<(), Error> {
        if request.is_warming() { self.client.check_reserve(access) } else { Ok(()) }
    }
}

/// Whether a shared flight gave up for a reason that holds for its leader alone.
fn is_anothers(error: &Error, request: &Request, session: &Session) -> bool {
    match error {
        Error::QuotaReserved { .. } => !request.is_warming(),
        Error::RateLimited { retry_after, .. } => {
            session.retry_policy().allows(*retry_after, request.asked_at)
        }
        _ => false,
    }
}
