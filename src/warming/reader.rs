//! Warming's way to the resolver and the cache, always with a workload's own credentials.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::job::{ImageLocation, JobKey, Task};
use crate::{
    cache::Cache,
    credentials::{Authority, PodScope, Principal, Scope, Subject},
    image::{ConfigQuery, Digest, Failure, ImageRef, ImageView, Nodes, pod::Placement},
    resolver::{Answered, Request, Resolver},
    signatures::TrustPolicy,
    support::Key,
};

/// Reads images as the workloads that are bound to them. It alone holds warming's authority.
pub struct WorkloadReader {
    authority: Authority,
    pub(super) resolver: Arc<Resolver>,
    pub(super) cache: Arc<Cache>,
    pub(super) ttl: Duration,
}

impl WorkloadReader {
    pub(super) fn new(
        authority: Authority,
        resolver: Arc<Resolver>,
        cache: Arc<Cache>,
        ttl: Duration,
    ) -> Self {
        Self { authority, resolver, cache, ttl }
    }

    /// What `ResolvePod` asks for such a pod, so that it then hits.
    pub fn query(&self, placement: &Placement, is_volume: bool) -> ConfigQuery {
        let query = self.resolver.query_for(placement);
        if is_volume { query.for_volume() } else { query }
    }

    pub fn nodes(&self) -> Arc<Nodes> {
        self.resolver.nodes()
    }

    pub fn trust_policy(&self) -> Option<Arc<TrustPolicy>> {
        self.resolver.trust_policy()
    }

    /// What the cache would answer with this scope's present credentials. Asks no registry.
    pub async fn peek(
        &self,
        scope: &Arc<PodScope>,
        image: &ImageRef,
        query: &ConfigQuery,
        is_in_outage: bool,
    ) -> Result<Option<Answered<Arc<ImageView>>>, Failure> {
        self.resolver.peek_config(&self.request(scope), image, query, is_in_outage).await
    }

    /// Brings an image into the cache once, for a scope that has no job for it.
    pub async fn fetch(
        &self,
        scope: &Arc<PodScope>,
        image: &ImageRef,
        query: &ConfigQuery,
    ) -> Result<(), Failure> {
        self.resolver.config(&self.request(scope), image, query).await.map(drop)
    }

    pub(super) fn request(&self, scope: &Arc<PodScope>) -> Request {
        let scope = self.authority.authorize(Principal::Warmer, Scope::Pod(scope.clone()));
        self.resolver.request(scope)
    }

    /// Changes whenever the credentials that this job would try do.
    pub(super) async fn credentials_version(&self, key: &JobKey) -> Option<Key> {
        let image = key.image()?;
        self.resolver.credentials_version(&self.request(&key.scope), &image).await
    }

    /// With the credentials that it was read with. Asks nobody, and leaves no trace in the cache.
    pub(super) fn would_hit(&self, key: &JobKey, location: &ImageLocation) -> bool {
        match location {
            ImageLocation::Static => true,
            ImageLocation::Cached { proved, handle } => {
                proved.elapsed() < self.ttl
                    && self.cache.holds(handle)
                    && !self.is_invalidated(key, *proved)
            }
            ImageLocation::Lost => false,
        }
    }

    pub(super) fn is_invalidated(&self, key: &JobKey, since: Instant) -> bool {
        let may_be = self.cache.invalidations().borrow().is_some_and(|latest| latest >= since);
        may_be
            && key.image().is_some_and(|image| {
                self.cache.is_invalidated(image.repository(), &key.subject(&image), since)
                    || (key.task == Task::Verify && self.may_be_signed_anew(key, &image, since))
            })
    }

    /// Whether something was pushed to a repository that holds the image's signatures.
    fn may_be_signed_anew(&self, key: &JobKey, image: &ImageRef, since: Instant) -> bool {
        let Some(policy) = self.trust_policy() else { return false };
        let rules = policy.rules_for(image.repository(), Some(&key.scope.namespace));
        // All of a repository's lists of referrers are invalidated together.
        let any_list = Subject::Referrers(Digest::Sha256([0; 32]));
        rules.unwrap_or_default().iter().any(|rule| {
            let repository = rule.repository.as_ref().unwrap_or(image.repository());
            self.cache.is_invalidated(repository, &any_list, since)
        })
    }
}
