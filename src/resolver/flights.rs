//! Checks and fetches. Each is shared by all who hold its credential, and needs a permit to run.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{
    Request,
    limits::{FetchLimits, Limiter, Pending, PullLocks},
    waits::Party,
};
use crate::{
    cache::{Cache, ContentAddress, Grant, Record},
    credentials::{Access, Subject},
    image::{Content, Failure, Need},
    registry::{Approach, Client, Error, Refusal, RetryPolicy, Session, Verdict},
    support::Key,
    sync::{
        Permit, Priority, SingleFlight, Ticket, WeakMap,
        budget::{Reservation, Tenant},
    },
};

/// The tasks and buffers of a look-up that waits for a registry.
const WAITING_BYTES: usize = 16 << 10;

// In units of `--registry-timeout`.
const QUEUE_TIMEOUT: u32 = 3;
const FETCH_TIMEOUT: u32 = 12;
const LISTING_TIMEOUT: u32 = 120;

/// A registry's verdict as the cache has stored it, and any content that came with it.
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
    pull_locks: PullLocks,
    checks: SingleFlight<Key, Result<Checked, Error>>,
    fetches: SingleFlight<Key, Result<Content, Error>>,
    /// For each flight that must queue. It is cancelled when the flight leaves the queue.
    queued: WeakMap<Key, CancellationToken>,
    /// For each registry with requests under way, since when it has answered none.
    silences: WeakMap<String, Mutex<Instant>>,
}

/// How a flight comes by its permit.
enum Start {
    Now(Permit<Tenant>),
    /// Those who join it share the token.
    Queued(Arc<CancellationToken>),
    /// It is under way already, unless it has just ended.
    Running,
}

impl Start {
    fn queued(&self) -> Option<Arc<CancellationToken>> {
        if let Self::Queued(token) = self { Some(token.clone()) } else { None }
    }
}

impl Flights {
    pub fn new(client: Arc<Client>, cache: Arc<Cache>, limits: FetchLimits) -> Arc<Self> {
        Arc::new(Self {
            client,
            cache,
            limiter: Limiter::new(limits),
            pull_locks: PullLocks::default(),
            checks: SingleFlight::default(),
            fetches: SingleFlight::default(),
            queued: WeakMap::default(),
            silences: WeakMap::default(),
        })
    }

    /// Counts a look-up that has missed, or sheds it. Warming's scheduler bounds its own.
    pub fn admit(
        &self,
        request: &Request,
        registry: &str,
    ) -> Result<(Option<Pending>, Reservation), Failure> {
        let mut reservation = self.cache.budget().account(request.scope.tenant());
        reservation.try_grow(WAITING_BYTES)?;
        if request.is_warming() {
            return Ok((None, reservation));
        }
        Ok((Some(self.limiter.admit(request.scope.tenant(), registry)?), reservation))
    }

    /// A permit to ask for a layer, which goes to callers' look-ups first.
    pub async fn permit_behind_callers(&self, session: &Session) -> Result<Permit<Tenant>, Error> {
        session.ready().await?;
        let access = session.access();
        let limit = self.client.timeout() * FETCH_TIMEOUT;
        self.limiter.acquire(access.host(), access.tenant(), Priority::Background, limit).await
    }

    /// For how long `registry` has had requests and answered none.
    pub fn silence_of(&self, registry: &str) -> Duration {
        self.silent_since(registry).lock().elapsed()
    }

    fn silent_since(&self, registry: &str) -> Arc<Mutex<Instant>> {
        self.silences.get(registry.to_ascii_lowercase(), || Mutex::new(Instant::now()))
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
            let (key, start) =
                self.key_and_start(&self.checks, access.flight_key(b""), request, access);
            let queued = start.queued();
            let mut ticket = self.checks.join(key, || {
                self.clone().check_and_store(request.clone(), session.clone(), start, reads_content)
            });
            let checked = match outcome(&mut ticket, queued, request).await {
                Err(error) if !ticket.leads && is_leaders_own(&error, request, session) => continue,
                result => result?,
            };
            let at = checked.record.at();
            if ticket.leads || (request.is_fresh(at) && self.cache.is_valid(access, at)) {
                return Ok(checked);
            }
        }
    }

    async fn check_and_store(
        self: Arc<Self>,
        request: Request,
        session: Session,
        start: Start,
        reads_content: bool,
    ) -> Result<Checked, Error> {
        let access = session.access();
        let _permit = self.ensure_permit(&request, access, start).await?;
        // Another check may have landed since the caller looked.
        if let Some(record) = self.cache.record(access).filter(|it| request.accepts(it)) {
            return Ok(Checked { record, content: None });
        }
        // Of all who want one manifest, the first pulls it. The rest prove their access by HEAD.
        let mut pull_lock = None;
        if reads_content {
            pull_lock = self.pull_locks.try_lock(access.hint_key());
            if pull_lock.is_some()
                && request.wait_for(Party::Tier, self.cache.has_seen(access)).await
            {
                pull_lock = None;
            }
        }
        let is_list = *access.subject() == Subject::Tags;
        let timeouts = if is_list { LISTING_TIMEOUT } else { FETCH_TIMEOUT };
        let ask = |approach| {
            self.timed(
                timeouts,
                &request,
                &session,
                session.check(approach, request.progress.as_ref()),
            )
        };
        if pull_lock.is_none() {
            let verdict = ask(Approach::Head).await?;
            if !reads_content || !self.cache.lacks_content(&verdict).await {
                return Ok(self.store(&request, &verdict).await);
            }
            pull_lock = self.pull_locks.lock(access.hint_key(), self.client.timeout()).await;
            if !self.cache.lacks_content(&verdict).await {
                return Ok(self.store(&request, &verdict).await);
            }
        }
        self.spare_quota(&request, access)?;
        // By tag again rather than by the digest that HEAD named, which registries get wrong.
        let checked = self.store(&request, &ask(Approach::Get).await?).await;
        drop(pull_lock);
        Ok(checked)
    }

    async fn store(&self, request: &Request, verdict: &Verdict) -> Checked {
        let record = request.wait_for(Party::Tier, self.cache.store(verdict)).await;
        Checked { record, content: verdict.content().cloned() }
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
        let object = [need.kind(), ContentAddress::of(&need).digest().hash()].concat();
        loop {
            session.ready().await?;
            let (key, start) =
                self.key_and_start(&self.fetches, access.flight_key(&object), request, access);
            let queued = start.queued();
            let mut ticket = self.fetches.join(key, || {
                let request = request.clone();
                let session = session.clone();
                self.clone().fetch_and_keep(request, session, start, grant.clone(), need.clone())
            });
            match outcome(&mut ticket, queued, request).await {
                Err(error) if !ticket.leads && is_leaders_own(&error, request, session) => {}
                result => return result,
            }
        }
    }

    async fn fetch_and_keep(
        self: Arc<Self>,
        request: Request,
        session: Session,
        start: Start,
        grant: Grant,
        need: Need,
    ) -> Result<Content, Error> {
        let access = grant.access();
        let address = ContentAddress::of(&need);
        let _permit = self.ensure_permit(&request, access, start).await?;
        let object = Key::of(&[need.kind(), &access.content_key(address.digest(), false).0]);
        let _pull_lock = self.pull_locks.lock(object, self.client.timeout()).await;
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
        let result = self.timed(FETCH_TIMEOUT, &request, &session, fetch).await;
        match &result {
            Ok(content) => self.cache.keep(&grant, &address, content.clone()),
            Err(Error::Refused(refusal))
                if refusal.is_missing() && grant.digest() != Some(need.object()) =>
            {
                self.cache.note_absence(&grant, &address, refusal.clone());
            }
            Err(Error::Refused(refusal)) => {
                let is_midway = grant.digest() != Some(need.object());
                let refusal = Refusal { is_midway, ..refusal.clone() };
                self.cache.store(&Verdict::withdrawal(access, refusal)).await;
            }
            Err(_) => {}
        }
        result
    }

    /// The key to fly under, and a permit if one is free. Work that must queue is kept to its tenant
    /// and priority, so that another with the same credential, anonymous above all, does not wait
    /// in its backlog.
    fn key_and_start<V: Clone + Send + Sync + 'static>(
        &self,
        flights: &SingleFlight<Key, V>,
        key: Key,
        request: &Request,
        access: &Access,
    ) -> (Key, Start) {
        if flights.is_running(&key) {
            return (key, Start::Running);
        }
        let tenant = request.scope.tenant();
        let priority = priority(request);
        match self.limiter.try_acquire(access.host(), tenant, priority) {
            Some(permit) => (key, Start::Now(permit)),
            None => {
                let key = Key::of(&[&key.0, &tenant.to_bytes(), &[priority as u8]]);
                (key, Start::Queued(self.queued.get(key, CancellationToken::new)))
            }
        }
    }

    /// Waits for a permit, unless the flight began with one.
    async fn ensure_permit(
        &self,
        request: &Request,
        access: &Access,
        start: Start,
    ) -> Result<Permit<Tenant>, Error> {
        let _leaving = match start {
            Start::Now(permit) => return Ok(permit),
            Start::Queued(token) => Some((CancellationToken::clone(&token).drop_guard(), token)),
            Start::Running => None,
        };
        let limit = self.client.timeout() * QUEUE_TIMEOUT;
        self.limiter.acquire(access.host(), request.scope.tenant(), priority(request), limit).await
    }

    /// Runs `work` for at most this many `timeouts`, and adds it to the request's effort.
    async fn timed<T>(
        &self,
        timeouts: u32,
        request: &Request,
        session: &Session,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let began = Instant::now();
        let limit = self.client.timeout() * timeouts;
        let end = match session.retry_policy() {
            RetryPolicy::Until(deadline) => deadline.max(began + limit),
            RetryPolicy::Never | RetryPolicy::Briefly => began + limit,
        };
        let silent_since = self.silent_since(session.access().repository().registry());
        let result = timeout_at(end, Box::pin(work)).await;
        if matches!(result, Ok(Ok(_))) {
            *silent_since.lock() = Instant::now();
        }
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

/// Waits for a flight, whose time in the queue is the daemon's own.
async fn outcome<T: Clone>(
    ticket: &mut Ticket<Result<T, Error>>,
    queued: Option<Arc<CancellationToken>>,
    request: &Request,
) -> Result<T, Error> {
    if let Some(queued) = &queued {
        request.wait_for(Party::Queue, queued.run_until_cancelled(ticket.wait())).await;
    }
    ticket.wait().await.unwrap_or_else(|| Err(Error::stopping()))
}

fn priority(request: &Request) -> Priority {
    if request.is_warming() { Priority::Background } else { Priority::Foreground }
}

/// Whether a shared flight gave up for a reason that holds for its leader alone.
fn is_leaders_own(error: &Error, request: &Request, session: &Session) -> bool {
    match error {
        Error::QuotaReserved { .. } => !request.is_warming(),
        Error::RateLimited { retry_after, .. } => {
            session.retry_policy().allows(*retry_after, request.asked_at)
        }
        _ => false,
    }
}
