//! What the trust policy makes of each image of a pod: of the very digest that its look-up gave.

use futures::{StreamExt, stream};

use super::{ImageRead, Lookup, MAX_CONCURRENT_LOOKUPS, PodLookups, reference};
use crate::{
    image::{CacheStatus, Digest, Failure, Reason, pod::PodImage},
    resolver::{Answered, Request, Resolver, TopManifest, VerifyOptions},
    signatures::{TrustPolicy, Verification},
};

impl PodLookups<'_> {
    /// `lookups` are those of `images`, in the same order.
    pub(super) async fn verify_all(
        &self,
        policy: &TrustPolicy,
        images: &[PodImage<'_>],
        lookups: &mut [Lookup],
    ) {
        let each =
            images.iter().zip(lookups).map(|(named, lookup)| self.verify(policy, named, lookup));
        let each = stream::iter(Vec::from_iter(each)).buffer_unordered(MAX_CONCURRENT_LOOKUPS);
        each.collect::<()>().await;
    }

    async fn verify(&self, policy: &TrustPolicy, named: &PodImage<'_>, lookup: &mut Lookup) {
        // Those who revalidate tags are about to admit the pod, or refuse it.
        let options =
            VerifyOptions { rechecks: self.options.revalidates_tags, ..Default::default() };
        lookup.verification = match (&lookup.read, &lookup.failure) {
            (Some(read), _) => {
                Some(read.verify(self.resolver, self.request, policy, options).await)
            }
            (None, Some(failure)) => Some(match reference(named) {
                Ok(image) => {
                    policy.verify_unread(image.repository(), self.request.namespace(), failure)
                }
                Err(invalid) => Verification::Failed(invalid),
            }),
            (None, None) => None,
        };
    }
}

impl Answered<ImageRead> {
    pub async fn verify(
        &self,
        resolver: &Resolver,
        request: &Request,
        policy: &TrustPolicy,
        options: VerifyOptions<'_>,
    ) -> Verification {
        let repository =
            self.provenance.qualified.as_ref().unwrap_or(self.value.image.repository());
        let rules = match policy.rules_for(repository, request.namespace()) {
            Ok(rules) if rules.is_empty() => return Verification::Exempt,
            Ok(rules) => rules,
            Err(unmatched) => return Verification::Failed(unmatched),
        };
        let view = self.value.view().filter(|_| self.provenance.status != CacheStatus::Static);
        let top = match view.and_then(|view| Some((view.digest.clone()?, view.index.clone()))) {
            Some((digest, index)) => Answered {
                value: TopManifest { repository: repository.clone(), digest, index },
                provenance: self.provenance.clone(),
            },
            None => match Box::pin(self.read_top(resolver, request)).await {
                Ok(top) => top,
                Err(failure) => return Verification::Failed(failure),
            },
        };
        crate::resolver::verify(resolver, request, &top, &rules, options).await.value
    }

    /// Where the registry gave only the digest, or a static entry did.
    async fn read_top(
        &self,
        resolver: &Resolver,
        request: &Request,
    ) -> Result<Answered<TopManifest>, Failure> {
        let Some(digest) = self.value.digest().and_then(|text| text.parse::<Digest>().ok()) else {
            return Err(Reason::NotSigned.because("its static entry states no digest to verify"));
        };
        let image = &self.value.image;
        // By its name first, whose grant also serves in an outage.
        match TopManifest::read(resolver, request, image).await {
            Ok(top) if top.value.digest == digest => Ok(top),
            _ => TopManifest::read(resolver, request, &image.at_digest(&digest)).await,
        }
    }
}
