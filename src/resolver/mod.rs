//! Candidate order, coalescing, revalidation and the stale policy: the only route to an answer.

mod artifacts;
mod attempt;
mod config;
mod explain;
mod failures;
mod fallback;
mod flights;
mod limits;
mod lookup;
mod pod;
mod query;
mod request;
mod rounds;
mod statics;
mod tags;
mod target;
mod watch;

use std::{sync::Arc, time::Duration};

pub use config::{ConfigQuery, Configs, Others, Pick};
pub use limits::Limits;
pub use pod::ImageRead;
use query::{DigestQuery, Query};
pub use request::{Answered, Effort, Provenance, Request};
pub use statics::{STATIC_SOURCE, StaticImages};
pub use tags::Selected;
use tokio::{sync::watch::Receiver, time::Instant};
pub use watch::{Watch, Watched};

use crate::{
    cache::{Cache, Extent, Floor, GrantHandle},
    credentials::{Authorized, Keyrings, Principal, Reading, Scope, Subject, is_namespace_name},
    image::{
        Content, Digest, Failure, ImageRef, InvalidReference, Name, NodePlatforms, Reason, Selector,
    },
    registry::{self, Client},
    support::{Key, excerpt},
    sync::SingleFlight,
};

#[derive(Clone, Debug)]
pub struct Settings {
    pub ttl: Duration,
    pub max_stale: Duration,
    pub negative_ttl: Duration,
    pub nodes: Receiver<NodePlatforms>,
    /// Empty serves all.
    pub namespaces: Vec<String>,
    pub limits: Limits,
}

pub struct Resolver {
    settings: Settings,
    keyrings: Arc<Keyrings>,
    client: Arc<Client>,
    cache: Arc<Cache>,
    statics: StaticImages,
    limiter: limits::Limiter,
    checks: SingleFlight<Key, Result<flights::Checked, registry::Error>>,
    fetches: SingleFlight<Key, Result<Content, registry::Error>>,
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
        let (limiter, checks, fetches) = (
            limits::Limiter::new(settings.limits),
            SingleFlight::default(),
            SingleFlight::default(),
        );
        Arc::new(Self {
            settings,
            keyrings,
            client,
            cache,
            statics,
            limiter,
            checks,
            fetches,
            started: Instant::now(),
        })
    }

    /// A request made now, with the daemon's own bounds on age.
    pub fn request(&self, scope: Authorized<Scope>) -> Request {
        let Settings { ttl: max_age, max_stale, .. } = self.settings;
        Request {
            // Warming must go on trying until a call would be a hit.
            takes_partial: scope.principal() != Principal::Warmer,
            scope,
            asked_at: Instant::now(),
            max_age,
            max_stale,
            takes_static: true,
            stale_after: None,
            deadline: None,
            progress: None,
            effort: None,
        }
    }

    pub fn for_preferred_node(&self) -> ConfigQuery {
        let nodes = self.settings.nodes.borrow().clone();
        let unknown_nodes = if nodes.are_known { None } else { Some(Default::default()) };
        ConfigQuery { unknown_nodes, ..ConfigQuery::any_of(nodes.platforms) }
    }

    /// Changes whenever the cluster gains or loses a platform.
    pub fn node_platforms(&self) -> Receiver<NodePlatforms> {
        self.settings.nodes.clone()
    }

    pub async fn config(
        self: &Arc<Self>,
        request: &Request,
        image: &ImageRef,
        query: &ConfigQuery,
    ) -> Result<Answered<Configs>, Failure> {
        if let Some(known) = self.static_image(request, image) {
            return known.configs(query).map(statics::marked);
        }
        let mut answered = self.ask(request, image.repository(), manifest_of(image), query).await?;
        if let Some(built_for) = answered.value.chosen.platform()
            && query.is_required
            && answered.value.runs_on.is_empty()
        {
            let warning = format!(
                "the image is built for {built_for} alone, and will not run on {}",
                config::names(query.platforms.iter())
            );
            answered.provenance.warnings.push(warning);
        }
        Ok(answered)
    }

    pub async fn digest(
        self: &Arc<Self>,
        request: &Request,
        image: &ImageRef,
    ) -> Result<Answered<Digest>, Failure> {
        match self.static_digest(request, image) {
            Some(known) => Ok(known),
            None => self.registry_digest(request, image).await,
        }
    }

    /// What `config` would answer from memory with this scope's present credentials.
    pub async fn peek_config(
        self: &Arc<Self>,
        request: &Request,
        image: &ImageRef,
        query: &ConfigQuery,
        is_in_outage: bool,
    ) -> Result<Option<Answered<Configs>>, Failure> {
        if let Some(known) = self.static_image(request, image) {
            return known.configs(query).map(statics::marked).map(Some);
        }
        self.peek_at(request, image, query, is_in_outage).await
    }

    /// Asks no registry.
    async fn peek_at<Q: Query>(
        self: &Arc<Self>,
        request: &Request,
        image: &ImageRef,
        query: &Q,
        is_in_outage: bool,
    ) -> Result<Option<Answered<Q::Answer>>, Failure> {
        let target = self.target(request, image.repository(), manifest_of(image))?;
        let candidates = self.candidates(request, &target, Reading::Reuse).await?;
        match self.recall(request, &target, &candidates, query) {
            None if is_in_outage => {
                let stale = self.any_stale(request, &target, &candidates, query).await;
                Ok(stale.map(|stale| stale.with_warnings(candidates.keyring().warnings.clone())))
            }
            found => found.transpose(),
        }
    }

    /// For the first of this scope's candidates that has a grant, and content behind it.
    pub async fn grant_handle(&self, request: &Request, image: &ImageRef) -> Option<GrantHandle> {
        let target = self.target(request, image.repository(), manifest_of(image)).ok()?;
        let mut candidates = self.candidates(request, &target, Reading::Reuse).await.ok()?;
        if target.is_pulled_in_two_steps() {
            let grants = candidates.iter().filter_map(|access| self.cache.last_grant(access));
            let latest = grants.max_by_key(|grant| grant.proved().instant)?;
            candidates = target.sources(&candidates, latest.digest()?).ok()?;
        }
        let mut grant_handles =
            candidates.iter().filter_map(|access| self.cache.grant_handle(access));
        grant_handles
            .clone()
            .find(|grant_handle| self.cache.holds(grant_handle))
            .or_else(|| grant_handles.next())
    }

    /// Changes whenever the credentials that this scope would try for `image` do.
    pub async fn credentials_version(&self, request: &Request, image: &ImageRef) -> Option<Key> {
        let target = self.target(request, image.repository(), manifest_of(image)).ok()?;
        let candidates = self.candidates(request, &target, Reading::Again).await.ok()?;
        let keys: Vec<_> = candidates.iter().flat_map(|access| access.grant_key().0).collect();
        Some(Key::of(&[&keys]))
    }

    /// Voids a tag or repository for everyone, if this scope may read it.
    pub async fn invalidate(
        self: &Arc<Self>,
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
            Some(Err(_)) | None => self.tags(&request, repository).await?.map(drop),
        };
        self.cache.invalidate(Floor::Invalidated, &Extent::of(repository, tag)).await;
        Ok(proof)
    }

    /// Makes everyone look again at `extent`. Stale answers survive it.
    pub async fn hint_push(&self, extent: &Extent) {
        self.cache.invalidate(Floor::Hinted, extent).await;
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

    fn is_static(&self, request: &Request, image: &ImageRef) -> bool {
        self.static_image(request, image).is_some()
    }

    /// The most fetches that warming may have under way at one registry.
    pub fn warming_concurrency(&self) -> usize {
        self.settings.limits.warming_concurrency()
    }

    pub fn report_metrics(&self) {
        self.cache.report_metrics();
        self.client.report_metrics();
    }

    async fn registry_digest(
        self: &Arc<Self>,
        request: &Request,
        image: &ImageRef,
    ) -> Result<Answered<Digest>, Failure> {
        self.ask(request, image.repository(), manifest_of(image), &DigestQuery).await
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
