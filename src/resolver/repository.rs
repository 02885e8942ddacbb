//! A repository as a registry client reads it: any manifest as it is, and any blob as a stream.
//!
//! Nothing here asks which image a digest belongs to. A manifest needs a grant of its own, as any
//! reference does. A blob is never cached, so the registry itself decides on each request for one,
//! made with one of the scope's credentials at this repository.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::timeout;

use super::{
    Answered, Request, Resolver,
    failures::Failures,
    plan::{Plan, Target, read_keyring},
    query::{ContentReader, Query},
};
use crate::{
    credentials::{Reading, Subject},
    image::{
        BlobPart, ByteRange, ContentSource, Digest, DocumentKind, Failure, Need, ReadError, Reason,
        Repository, Selector,
    },
    registry::{BlobStream, Error, NamedBy, PullRoute, RetryPolicy, Session},
    sync::{
        Capacity, FairQueue, Permit, Priority,
        budget::{Budget, Reservation, Tenant},
    },
};

/// The HTTP client's buffers, of which a few may be alive at once, and the pieces in hand.
const STREAM_BYTES: usize = 2 << 20;
/// Streams may take one part in this many of the memory limit.
const STREAM_SHARE: u64 = 4;
const MIN_STREAMS: u64 = 4;
const MAX_STREAMS: u64 = 128;
/// About as long as scanners wait for an image.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(300);

/// A manifest or index, with the bytes that its digest names.
pub struct RawManifest {
    pub digest: Digest,
    pub kind: DocumentKind,
    pub bytes: Bytes,
}

/// Bounds the blobs that are under way. A stream lasts as long as its reader likes, so it holds
/// none of the permits that look-ups and warming wait for.
pub(super) struct BlobQueue {
    queue: Arc<FairQueue<Tenant>>,
    budget: Arc<Budget>,
}

/// The right to stream one blob, and the memory for that.
pub struct BlobPermit {
    _permit: Permit<Tenant>,
    _memory: Reservation,
}

/// A blob that is under way.
pub struct Blob {
    stream: BlobStream,
    _permit: BlobPermit,
}

#[derive(Clone)]
struct ManifestQuery;

impl Query for ManifestQuery {
    type Answer = RawManifest;

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &ContentReader) -> Result<RawManifest, ReadError> {
        let digest = reader.digest()?.clone();
        let content = reader.get(Need::Manifest(digest.clone()))?;
        let kind = content.header().map_or(DocumentKind::Manifest, |header| header.kind);
        if kind == DocumentKind::Index {
            reader.keep_entries_by_digest();
        }
        Ok(RawManifest { digest, kind, bytes: content.raw() })
    }
}

impl BlobQueue {
    pub fn new(budget: Arc<Budget>) -> Self {
        let memory = budget.usage().limit.unwrap_or(u64::MAX) / STREAM_SHARE;
        let total = (memory / STREAM_BYTES as u64).clamp(MIN_STREAMS, MAX_STREAMS) as usize;
        Self { queue: Arc::new(FairQueue::new(Capacity::new(total, total / 2))), budget }
    }
}

impl Blob {
    pub fn part(&self) -> &BlobPart {
        self.stream.part()
    }

    /// `None` comes only once the digest has matched.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        self.stream.next().await.map_err(|error| Failure::from(&error))
    }
}

pub async fn raw_manifest(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
    selector: Selector,
) -> Result<Answered<RawManifest>, Failure> {
    let mut failure = None;
    for target in targets(resolver, request, repository, Subject::Manifest(selector))? {
        match resolver.look_up_at(request, target, &ManifestQuery).await {
            Ok(answered) => return Ok(answered),
            Err(next) => failure = weightier(failure, next),
        }
    }
    Err(failure.unwrap_or_else(Failure::stopping))
}

/// Waits for the request's namespace to have its turn.
pub async fn blob_permit(resolver: &Resolver, request: &Request) -> Result<BlobPermit, Failure> {
    let BlobQueue { queue, budget } = &resolver.blobs;
    let turn = queue.acquire(request.scope.tenant(), Priority::Background);
    let permit = timeout(QUEUE_TIMEOUT, turn).await.map_err(|_| {
        Reason::Overloaded.because("too many layers are being read at once (--memory-limit)")
    })?;
    // All streams are one tenant, so that none uses up its namespace's share for admission.
    let mut memory = budget.account(Tenant::of("blob streams"));
    memory.grow(STREAM_BYTES).await?;
    Ok(BlobPermit { _permit: permit, _memory: memory })
}

pub async fn open_blob(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
    digest: &Digest,
    range: Option<ByteRange>,
    permit: BlobPermit,
) -> Result<Blob, Failure> {
    let open = |session: Session| async move {
        let turn = resolver.misses.attempts.flights().permit_behind_callers(&session).await?;
        let mut stream = session.blob(digest, range).await?;
        drop(turn);
        // So that a short blob that is wrong at one host is taken from the next.
        stream.read_ahead().await?;
        Ok(stream)
    };
    let stream = first_to_serve(resolver, request, repository, digest, open).await?;
    Ok(Blob { stream, _permit: permit })
}

/// `None` if the registry has the blob, and does not say how large it is.
pub async fn blob_size(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
    digest: &Digest,
) -> Result<Option<u64>, Failure> {
    let ask = |session: Session| async move {
        let _turn = resolver.misses.attempts.flights().permit_behind_callers(&session).await?;
        session.blob_size(digest).await
    };
    first_to_serve(resolver, request, repository, digest, ask).await
}

/// Asks with each candidate in turn. No verdict is kept: a scan of a cluster would make a grant for
/// every layer, and those would push out the ones that admission needs.
async fn first_to_serve<T, F: Future<Output = Result<T, Error>>>(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
    digest: &Digest,
    ask: impl Fn(Session) -> F,
) -> Result<T, Failure> {
    let mut failure = None;
    for target in targets(resolver, request, repository, Subject::Layer(digest.clone()))? {
        let mut failures = Failures::default();
        let keyring = read_keyring(&resolver.keyrings, request, Reading::Reuse).await?;
        let mut plan = Plan::new(target, keyring, false)?;
        for reading in [Reading::Reuse, Reading::Again] {
            // A Secret may have been created or rotated since it was last read.
            if reading == Reading::Again && !failures.is_all_outages() {
                plan.update(read_keyring(&resolver.keyrings, request, reading).await?)?;
                failures.retain(&plan.candidates);
            }
            for access in plan.candidates.iter() {
                if failures.contains(access) || !failures.calls_for(access) {
                    continue;
                }
                match ask(resolver.client.session(access, RetryPolicy::Briefly)).await {
                    Ok(served) => return Ok(served),
                    Err(error) => failures.push(access.clone(), error, RetryPolicy::Briefly),
                }
            }
        }
        failure = weightier(failure, failures.failure(&plan.candidates));
    }
    Err(failure.unwrap_or_else(Failure::stopping))
}

/// Each distinct route by which a node may have pulled `subject`. There is nearly always one. But a
/// path does not say which runtime its pod has, nor whether the pod named a tag, and CRI-O has
/// mirrors that serve only such pulls.
fn targets(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
    subject: Subject,
) -> Result<Vec<Target>, Failure> {
    let mut routes: Vec<Result<PullRoute, Failure>> =
        vec![resolver.target(request, repository, subject.clone()).map(|target| target.route)];
    let selector = if let Subject::Manifest(selector) = &subject { Some(selector) } else { None };
    // Hosts may differ on what a tag names, so only the preferred node's answer will do for one.
    if !matches!(selector, Some(Selector::Tag(_))) {
        for &runtime in resolver.nodes().runtimes() {
            let route =
                |named_by| resolver.client.hosts().route(repository, selector, named_by, runtime);
            routes.extend([NamedBy::Digest, NamedBy::Tag].map(route));
        }
    }
    let hosts = |route: &PullRoute| {
        let names = route.endpoints.iter().map(|endpoint| {
            endpoint.own_name(endpoint.qualified.as_ref().unwrap_or(repository)).into_owned()
        });
        Vec::from_iter(names)
    };
    let mut targets: Vec<Target> = Vec::new();
    for route in routes.iter().flatten() {
        if targets.iter().all(|known| hosts(&known.route) != hosts(route)) {
            targets.push(Target::new(route.clone(), repository, subject.clone()));
        }
    }
    match routes.swap_remove(0) {
        Err(failure) if targets.is_empty() || failure.reason == Reason::NamespaceNotAllowed => {
            Err(failure)
        }
        _ => Ok(targets),
    }
}

/// The first failure, unless only a later one may pass.
fn weightier(earlier: Option<Failure>, later: Failure) -> Option<Failure> {
    earlier.filter(|it| it.reason.is_transient() || !later.reason.is_transient()).or(Some(later))
}
