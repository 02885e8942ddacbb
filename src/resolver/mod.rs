//! Candidate order, coalescing, revalidation and the stale policy: the only route to an answer.

mod artifacts;
mod attachments;
mod attempt;
mod cached;
mod explain;
mod failures;
mod fallback;
mod fetch;
mod flights;
mod limits;
mod load;
mod miss;
mod plan;
pub mod pod;
mod pull_secrets;
mod pulls;
mod query;
mod repository;
mod request;
mod routes;
mod select;
mod stale;
mod statics;
mod tags;
mod waits;
mod watch;

use std::{sync::Arc, time::Duration};

pub use artifacts::artifact;
pub use attachments::{
    AttachedDocument, Attachment, DocumentQuery, Platforms, TopManifest, VerifyOptions,
    attached_document, attachments, manifest_closure, referrers, verify, verify_by_policy,
};
use attempt::Attempts;
pub use explain::explain;
use flights::Flights;
pub use limits::FetchLimits;
pub use load::load_config;
use miss::Misses;
use plan::{Plan, Target, read_keyring};
pub use pull_secrets::{SecretUse, pull_secret_uses};
use pulls::Depth;
use query::{DigestQuery, Query};
use repository::BlobQueue;
pub use repository::{Blob, RawManifest, blob_permit, blob_size, open_blob, raw_manifest};
pub use request::{Answered, Effort, Provenance, Request};
use routes::Routes;
pub use select::{Eligible, TagChoice, TagSearch, select_tag};
pub use statics::{STATIC_SOURCE, StaticImages};
pub use tags::{Selected, digest_within, list_tags};
use tokio::{sync::watch::Receiver, time::Instant};
pub use watch::{PollSchedule, Polled};

use crate::{
    cache::{Cache, Extent, GrantHandle, InvalidationKind},
    credentials::{
        Authorized, Keyring, Keyrings, Principal, Reading, Scope, Subject, is_namespace_name,
    },
    image::{
        ConfigQuery, Digest, Failure, ImageRef, ImageView, InvalidReference, Name, Nodes, Reason,
        Repository, Runtime, Selector, platform_list, pod::Placement,
    },
    registry::{Client, NamedBy},
    signatures::TrustPolicy,
    support::{Key, excerpt},
};

/// How long answers last, and whom the resolver serves.
#[derive(Clone, Debug)]
pub struct Settings {
    pub ttl: Duration,
    pub max_stale: Duration,
    pub negative_ttl: Duration,
    pub nodes: Receiver<Arc<Nodes>>,
    pub trust_policy: Option<Receiver<Arc<TrustPolicy>>>,
    /// Empty serves all.
    pub namespaces: Vec<String>,
    pub limits: FetchLimits,
}

/// Answers a request from a static entry, from memory, or else from a registry.
pub struct Resolver {
    settings: Settings,
    keyrings: Arc<Keyrings>,
    client: Arc<Client>,
    cache: Arc<Cache>,
    statics: StaticImages,
    misses: Arc<Misses>,
    blobs: BlobQueue,
    started: Instant,
}

impl Resolver {
    pub fn new(
        settings: Settings,
        keyrings: Arc<Keyrings>,
        client: Arc<Client>,
        cache: Arc<Cache>,
        statics: StaticImages,
    ) -> Arc<Self> {
        let flights = Flights::new(client.clone(), cache.clone(), settings.limits);
        let misses = Arc::new(Misses {
            attempts: Attempts::new(client.clone(), cache.clone(), flights),
            keyrings: keyrings.clone(),
            ttl: settings.ttl,
        });
        Arc::new(Self {
            blobs: BlobQueue::new(cache.budget().clone()),
            settings,
            keyrings,
            client,
            cache,
            statics,
            misses,
            started: Instant::now(),
        })
    }

    /// A request made now, with the daemon's own bounds on age.
    pub fn request(&self, scope: Authorized<Scope>) -> Request {
        let Settings { ttl: max_age, max_stale, negative_ttl, .. } = self.settings;
        Request {
            // Warming must go on trying until a call would be a hit.
            takes_partial: scope.principal() != Principal::Warmer,
            scope,
            asked_at: Instant::now(),
            max_age,
            max_stale,
            negative_ttl,
            takes_static: true,
            stale_after: None,
            deadline: None,
            progress: None,
            effort: None,
        }
    }

    /// The images to compare for a pod: one for each type of node that it may land on.
    pub fn query_for(&self, placement: &Placement) -> ConfigQuery {
        self.nodes().query_for(placement)
    }

    pub fn nodes(&self) -> Arc<Nodes> {
        self.settings.nodes.borrow().clone()
    }

    /// Changes whenever a Node comes or goes, or is labelled or tainted anew.
    pub fn node_changes(&self) -> Receiver<Arc<Nodes>> {
        self.settings.nodes.clone()
    }

    /// `None` without `--trust-policy`.
    pub fn trust_policy(&self) -> Option<Arc<TrustPolicy>> {
        self.settings.trust_policy.as_ref().map(|policy| policy.borrow().clone())
    }

    /// Changes whenever the trust policy is reloaded.
    pub fn trust_policy_changes(&self) -> Option<Receiver<Arc<TrustPolicy>>> {
        self.settings.trust_policy.clone()
    }

    pub async fn config(
        &self,
        request: &Request,
        image: &ImageRef,
        query: &ConfigQuery,
    ) -> Result<Answered<Arc<ImageView>>, Failure> {
        if let Some(known) = self.static_image(request, image) {
            return known.view(query).map(statics::marked);
        }
        let routes = Routes::new(self, request, image, query.runtimes());
        Ok(with_platform_warning(routes.look_up(query, Depth::Registry).await?, query))
    }

    /// What `config` would answer without waiting, given the request's keyring.
    fn cached_config(
        &self,
        request: &Request,
        keyring: &Keyring,
        image: &ImageRef,
        query: &ConfigQuery,
    ) -> Option<Result<Answered<Arc<ImageView>>, Failure>> {
        if let Some(known) = self.static_image(request, image) {
            return Some(known.view(query).map(statics::marked));
        }
        let target = Routes::new(self, request, image, query.runtimes()).into_single()?;
        let plan = Plan::new(target, keyring.clone(), true).ok()?;
        let hit = cached::answer(&self.cache, request, &plan, query)?;
        Some(hit.map(|hit| with_platform_warning(hit, query)))
    }

    pub async fn digest(
        &self,
        request: &Request,
        image: &ImageRef,
    ) -> Result<Answered<Digest>, Failure> {
        match self.static_digest(request, image) {
            Some(known) => Ok(known),
            None => self.registry_digest(request, image).await,
        }
    }

    /// What `config` would answer with this scope's present credentials. Asks no registry.
    pub async fn peek_config(
        &self,
        request: &Request,
        image: &ImageRef,
        query: &ConfigQuery,
        is_in_outage: bool,
    ) -> Result<Option<Answered<Arc<ImageView>>>, Failure> {
        if let Some(known) = self.static_image(request, image) {
            return known.view(query).map(statics::marked).map(Some);
        }
        let depth = if is_in_outage { Depth::Stale } else { Depth::Fresh };
        match Routes::new(self, request, image, query.runtimes()).look_up(query, depth).await {
            Err(failure) if failure == pulls::not_cached() => Ok(None),
            result => result.map(Some),
        }
    }

    /// For the first of this scope's candidates that has a grant, and content behind it.
    pub async fn grant_handle(&self, request: &Request, image: &ImageRef) -> Option<GrantHandle> {
        let mut handles = Vec::new();
        for &runtime in self.nodes().runtimes() {
            let Ok(plan) = self.plan_for_image(runtime, request, image, Reading::Reuse).await
            else {
                continue;
            };
            let last_named = || {
                let grants = plan.candidates.iter();
                let grants =
                    grants.filter_map(|access| self.cache.stale_grant(access, Duration::MAX));
                let latest = grants.max_by_key(|grant| grant.proved().instant)?;
                Some(Answered::stale(latest.digest()?.clone(), &latest))
            };
            if let Some(step) = plan.content_step(request, last_named) {
                let sources = step.plan.candidates.iter();
                handles.extend(sources.filter_map(|access| self.cache.grant_handle(access)));
            }
        }
        let held = handles.iter().position(|handle| self.cache.holds(handle));
        handles.into_iter().nth(held.unwrap_or(0))
    }

    /// Changes whenever the credentials that this scope would try for `image` do.
    pub async fn credentials_version(&self, request: &Request, image: &ImageRef) -> Option<Key> {
        let mut keys = Vec::new();
        for &runtime in self.nodes().runtimes() {
            if let Ok(plan) = self.plan_for_image(runtime, request, image, Reading::Again).await {
                keys.extend(plan.candidates.iter().flat_map(|access| access.grant_key().0));
            }
        }
        if keys.is_empty() { None } else { Some(Key::of(&[&keys])) }
    }

    /// Voids a tag or repository for everyone, if this scope may read it.
    pub async fn invalidate(
        &self,
        request: &Request,
        name: &Name,
    ) -> Result<Answered<()>, Failure> {
        // A live proof: during an outage, this would erase the stale answers that others depend on.
        let request = request.clone().with_max_age(Duration::ZERO).with_max_stale(Duration::ZERO);
        let (repository, tag, by_tag) = match name {
            Name::Repository(repository) => (repository, None, None),
            Name::Image(image) if matches!(image.selector(), Selector::Digest(_)) => {
                return Err(Reason::InvalidRequest
                    .because("what a digest names cannot change; name a tag or a repository"));
            }
            Name::Image(image) => {
                (image.repository(), image.tag(), Some(self.registry_digest(&request, image).await))
            }
        };
        let proof = match by_tag {
            Some(Ok(answered)) => answered.map(drop),
            Some(Err(failure)) if failure.reason != Reason::ImageNotFound => return Err(failure),
            // A tag that is gone proves nothing, but the list that it was on does.
            Some(Err(_)) | None => list_tags(self, &request, repository).await?.map(drop),
        };
        self.cache.invalidate(InvalidationKind::Invalidated, &Extent::of(repository, tag)).await;
        Ok(proof)
    }

    /// Makes everyone look again at `extent`. Stale answers survive it.
    pub async fn hint_push(&self, extent: &Extent) {
        self.cache.invalidate(InvalidationKind::Hinted, extent).await;
    }

    /// Takes another replica's invalidations. False if no replica sealed them.
    pub async fn hear_replica(&self, sealed: &[u8]) -> bool {
        self.cache.hear_replica(sealed).await
    }

    pub fn check_namespace(&self, namespace: &str) -> Result<(), Failure> {
        if !is_namespace_name(namespace) {
            return Err(Reason::InvalidRequest
                .because(format!("\"{}\" is not a valid namespace", excerpt(namespace))));
        }
        if !self.settings.namespaces.is_empty()
            && !self.settings.namespaces.iter().any(|served| served == namespace)
        {
            return Err(Reason::NamespaceNotAllowed.because(format!(
                "this daemon does not serve namespace {namespace} (--namespace)"
            )));
        }
        Ok(())
    }

    /// The most fetches that warming may have under way at one registry.
    pub fn warming_concurrency(&self) -> usize {
        self.settings.limits.warming_concurrency()
    }

    pub fn report_metrics(&self) {
        self.cache.report_metrics();
        self.client.report_metrics();
    }

    /// The one route to an answer: a fresh grant, else each candidate in turn, else a stale grant.
    async fn look_up<Q: Query>(
        &self,
        request: &Request,
        repository: &Repository,
        subject: Subject,
        query: &Q,
    ) -> Result<Answered<Q::Answer>, Failure> {
        self.look_up_at(request, self.target(request, repository, subject)?, query).await
    }

    fn look_up_at<Q: Query>(
        &self,
        request: &Request,
        target: Target,
        query: &Q,
    ) -> impl Future<Output = Result<Answered<Q::Answer>, Failure>> {
        pulls::answer(self, request, target, query, Depth::Registry)
    }

    /// By the route of the preferred node.
    fn target(
        &self,
        request: &Request,
        repository: &Repository,
        subject: Subject,
    ) -> Result<Target, Failure> {
        let runtime = self.nodes().runtimes().first().copied().unwrap_or_default();
        self.target_on(runtime, request, repository, subject)
    }

    fn target_on(
        &self,
        runtime: Runtime,
        request: &Request,
        repository: &Repository,
        subject: Subject,
    ) -> Result<Target, Failure> {
        if let Some(namespace) = request.namespace() {
            self.check_namespace(namespace)?;
        }
        let named_by = match subject {
            Subject::Manifest(Selector::Tag(_)) | Subject::Tags => NamedBy::Tag,
            Subject::Manifest(Selector::Digest(_))
            | Subject::Referrers(_)
            | Subject::Detached(_)
            | Subject::Layer(_) => NamedBy::Digest,
        };
        let selector =
            if let Subject::Manifest(selector) = &subject { Some(selector) } else { None };
        let route = self.client.hosts().route(repository, selector, named_by, runtime)?;
        Ok(Target::new(route, repository, subject))
    }

    async fn plan_for_image(
        &self,
        runtime: Runtime,
        request: &Request,
        image: &ImageRef,
        reading: Reading,
    ) -> Result<Plan, Failure> {
        let target = self.target_on(runtime, request, image.repository(), manifest_of(image))?;
        Plan::new(target, read_keyring(&self.keyrings, request, reading).await?, true)
    }

    async fn registry_digest(
        &self,
        request: &Request,
        image: &ImageRef,
    ) -> Result<Answered<Digest>, Failure> {
        let routes = Routes::new(self, request, image, self.nodes().query_for_any().runtimes());
        routes.look_up(&DigestQuery, Depth::Registry).await
    }

    /// Under `imagePullPolicy: Always` a node would not use its preloaded copy either.
    fn static_image(&self, request: &Request, image: &ImageRef) -> Option<&statics::StaticImage> {
        self.statics.get(image).filter(|_| {
            request.takes_static
                && request
                    .namespace()
                    .is_none_or(|namespace| self.check_namespace(namespace).is_ok())
                && self.keyrings.sources().allows(STATIC_SOURCE, &request.scope)
        })
    }

    fn static_digest(&self, request: &Request, image: &ImageRef) -> Option<Answered<Digest>> {
        self.static_image(request, image)?.digest.clone().map(statics::marked)
    }
}

/// A node takes a lone manifest whatever its platform, so this is no failure.
fn with_platform_warning(
    mut answered: Answered<Arc<ImageView>>,
    query: &ConfigQuery,
) -> Answered<Arc<ImageView>> {
    if let Some(built_for) = answered.value.chosen.platform()
        && query.is_required
        && answered.value.runs_on.is_empty()
    {
        let wanted = platform_list(query.platforms.iter());
        let warning = format!("the image is built for {built_for} alone, and not for {wanted}");
        answered.provenance.warnings.push(warning);
    }
    answered
}

fn manifest_of(image: &ImageRef) -> Subject {
    Subject::Manifest(image.selector().clone())
}

pub fn parse_image(text: &str) -> Result<ImageRef, Failure> {
    text.parse().map_err(|error| invalid_reference(text, &error))
}

/// `user:password@host/app` is a common slip, so text with an `@` that is no digest is not quoted.
pub fn invalid_reference(text: &str, error: &InvalidReference) -> Failure {
    let has_user_info = text
        .rsplit_once('@')
        .is_some_and(|(_, rest)| !rest.starts_with("sha") || rest.contains('/'));
    Reason::InvalidReference.because(match has_user_info {
        true => "invalid image reference: '@' must be followed by a digest, and credentials have no place in it".to_owned(),
        false => format!("invalid image reference \"{}\": {error}", excerpt(text)),
    })
}
