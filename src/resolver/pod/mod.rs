//! Every image of one pod, read with that pod's keyring.

mod layers;
mod resolution;
mod signatures;

use std::{borrow::Cow, time::Duration};

use futures::{FutureExt, StreamExt, stream};
pub use resolution::{ImageRead, Lookup, PodResolution};
pub use signatures::verify_read;

use super::{Answered, Request, Resolver, parse_image, plan::read_keyring};
use crate::{
    credentials::{Keyring, Reading},
    image::{
        CacheStatus, ConfigQuery, Digest, Failure, ImageRef, Reason, Selector,
        pod::{PodImage, PodSpec, PullPolicy},
    },
};

/// So that no pod fills its namespace's queue by itself, which would pass for an outage.
const MAX_CONCURRENT_LOOKUPS: usize = 32;

/// How thoroughly a pod's images are read.
#[derive(Clone, Copy, Default)]
pub struct PodOptions {
    /// Read no config.
    pub digests_only: bool,
    /// Ask the registry what each tag names now.
    pub revalidates_tags: bool,
    /// Also ask for the digest that each tag names, as a node does.
    pub checks_digests: bool,
    /// Also ask whether the registry has each layer.
    pub checks_layers: bool,
    /// The answer is for pinning, so a digest is wanted even where the image cannot be read.
    pub is_for_pinning: bool,
}

/// The look-ups for one pod.
pub struct PodLookups<'a> {
    pub resolver: &'a Resolver,
    pub request: &'a Request,
    pub options: PodOptions,
    /// Told of each look-up as it ends. `None` is a failure.
    pub on_end: &'a (dyn Fn(Option<CacheStatus>) + Sync),
}

impl PodLookups<'_> {
    /// Reads each wanted image once, however many containers name it.
    pub async fn resolve<'p>(
        &self,
        pod: &'p PodSpec,
        is_wanted: impl Fn(&PodImage) -> bool,
    ) -> PodResolution<'p> {
        let nodes = self.resolver.nodes().narrowed(&pod.placement());
        let mut distinct: Vec<PodImage> = Vec::new();
        let mut images = Vec::new();
        for named in pod.images() {
            let mut position = None;
            if is_wanted(&named) {
                position = distinct.iter().position(|other| is_read_alike(other, &named));
                if position.is_none() {
                    position = Some(distinct.len());
                    distinct.push(named);
                }
            }
            images.push((named, position));
        }
        let mut lookups = self.read_all(&distinct, &nodes.query).await;
        for read in lookups.iter_mut().filter_map(|lookup| lookup.read.as_mut()) {
            if let Some(view) = read.value.view() {
                read.provenance.warnings.extend(nodes.warnings(view));
            }
        }
        if let Some(policy) = self.resolver.trust_policy() {
            // Boxed, so that a daemon with no policy does not pay for the size of this future.
            Box::pin(self.verify_all(&policy, &distinct, &mut lookups)).await;
        }
        PodResolution::new(images, lookups, nodes.query.platforms)
    }

    /// In the same order.
    async fn read_all(&self, images: &[PodImage<'_>], query: &ConfigQuery) -> Vec<Lookup> {
        let mut keyring = None;
        if !images.is_empty() {
            // If this fails, each image's own look-up says so.
            keyring =
                read_keyring(&self.resolver.keyrings, self.request, Reading::Reuse).await.ok();
        }
        let mut lookups = Vec::with_capacity(images.len());
        let mut misses = Vec::new();
        for (position, named) in images.iter().enumerate() {
            match keyring.as_ref().and_then(|keyring| self.recall(keyring, named, query)) {
                Some(hit) => lookups.push((position, self.ended(hit))),
                None => {
                    let miss = Box::pin(self.read(named, query));
                    misses.push(miss.map(move |lookup| (position, self.ended(lookup))));
                }
            }
        }
        if !misses.is_empty() {
            // Unordered, so that one slow registry keeps no other image from starting.
            let misses = stream::iter(misses).buffer_unordered(MAX_CONCURRENT_LOOKUPS);
            lookups.extend(misses.collect::<Vec<_>>().await);
            lookups.sort_unstable_by_key(|(position, _)| *position);
        }
        lookups.into_iter().map(|(_, lookup)| lookup).collect()
    }

    /// The look-up, if it needs no request.
    fn recall(&self, keyring: &Keyring, named: &PodImage, query: &ConfigQuery) -> Option<Lookup> {
        let image = reference(named).ok()?;
        let is_checked =
            self.options.checks_digests && matches!(image.selector(), Selector::Tag(_));
        if self.options.digests_only || self.options.checks_layers || is_checked {
            return None;
        }
        let request = self.request_for(named, &image);
        let hit = self.resolver.cached_config(&request, keyring, &image, &query_for(named, query));
        Some(Lookup::read(hit?.ok()?.map(|view| ImageRead::of_view(image, view))))
    }

    async fn read(&self, named: &PodImage<'_>, query: &ConfigQuery) -> Lookup {
        let image = match reference(named) {
            Ok(image) => image,
            Err(failure) => return Lookup::failed(failure),
        };
        let request = self.request_for(named, &image);
        let read = if self.options.digests_only {
            self.read_digest(&request, &image).await
        } else {
            self.read_view(&request, &image, &query_for(named, query)).await
        };
        match read {
            Ok(read) => match self.check_digest_is_served(&image, &read).await {
                Ok(()) => Lookup::read(read),
                Err(failure) => Lookup::failed(failure),
            },
            Err(failure) if self.options.is_for_pinning => {
                self.find_digest(named, &image, failure).await
            }
            Err(failure) => Lookup::failed(failure),
        }
    }

    async fn read_view(
        &self,
        request: &Request,
        image: &ImageRef,
        query: &ConfigQuery,
    ) -> Result<Answered<ImageRead>, Failure> {
        let view = self.resolver.config(request, image, query).await?;
        if self.options.checks_layers {
            layers::check(self.resolver, request, image, &view.value, query.preferred_runtime())
                .await?;
        }
        Ok(view.map(|view| ImageRead::of_view(image.clone(), view)))
    }

    async fn read_digest(
        &self,
        request: &Request,
        image: &ImageRef,
    ) -> Result<Answered<ImageRead>, Failure> {
        let digest = self.resolver.digest(request, image).await?;
        Ok(digest.map(|digest| ImageRead::of_digest(image.clone(), &digest)))
    }

    /// What can still be had of an image whose config was not read.
    async fn find_digest(
        &self,
        named: &PodImage<'_>,
        image: &ImageRef,
        failure: Failure,
    ) -> Lookup {
        // An image that the registry has is pinned even if it cannot run, since its tag may move.
        if matches!(failure.reason, Reason::NotAnImage | Reason::PlatformNotFound) {
            let read = self.read_digest(self.request, image).await.ok();
            return Lookup { read, ..Lookup::failed(failure) };
        }
        // During an outage, `app:1@DIGEST` is known if `app:1` last named that digest. Otherwise
        // a webhook's second pass would refuse the very pin that its first pass made.
        if failure.reason.is_transient()
            && let Some((tag, pin)) = named.image.split_once('@')
            && let Ok(by_tag) = parse_image(tag)
            && let Ok(read) = self.read_digest(self.request, &by_tag).await
            && read.value.digest() == Some(pin)
        {
            return Lookup::read(read);
        }
        Lookup::failed(failure)
    }

    /// Fails if the registry names a digest for a tag, and then definitely refuses that digest.
    /// containerd asks for both, and a proxy with an old tag answers them differently.
    async fn check_digest_is_served(
        &self,
        image: &ImageRef,
        read: &Answered<ImageRead>,
    ) -> Result<(), Failure> {
        if !self.options.checks_digests
            || matches!(image.selector(), Selector::Digest(_))
            || read.provenance.keeps_tag
            || matches!(read.provenance.status, CacheStatus::Stale | CacheStatus::Static)
        {
            return Ok(());
        }
        let pinned = parse_image(&read.pinned_reference())?;
        match self.resolver.registry_digest(&self.request.briefly(), &pinned).await {
            Err(failure) if !failure.reason.is_transient() => {
                let message = format!("{image} names a digest that cannot be pulled: {failure}");
                Err(Failure { message, ..failure })
            }
            _ => Ok(()),
        }
    }

    fn request_for(&self, named: &PodImage, image: &ImageRef) -> Cow<'_, Request> {
        let mut request = Cow::Borrowed(self.request);
        if self.options.revalidates_tags && matches!(image.selector(), Selector::Tag(_)) {
            request = Cow::Owned(request.revalidating());
        }
        if named.policy == PullPolicy::Always {
            request = Cow::Owned(request.into_owned().with_max_age(Duration::ZERO));
        }
        request
    }

    fn ended(&self, lookup: Lookup) -> Lookup {
        let read = if lookup.failure.is_none() { lookup.read.as_ref() } else { None };
        (self.on_end)(read.map(|read| read.provenance.status));
        lookup
    }
}

fn reference(named: &PodImage) -> Result<ImageRef, Failure> {
    if named.image.parse::<Digest>().is_ok() {
        return Err(Reason::InvalidReference
            .because("this is an image ID, which only a node that holds the image can resolve"));
    }
    parse_image(named.image)
}

fn query_for<'q>(named: &PodImage, query: &'q ConfigQuery) -> Cow<'q, ConfigQuery> {
    match named.container {
        Some(_) => Cow::Borrowed(query),
        None => Cow::Owned(query.for_volume()),
    }
}

/// Whether one look-up serves both.
fn is_read_alike(one: &PodImage, other: &PodImage) -> bool {
    let how = |named: &PodImage| (named.policy == PullPolicy::Always, named.container.is_some());
    one.image == other.image && how(one) == how(other)
}
