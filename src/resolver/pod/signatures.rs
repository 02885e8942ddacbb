//! What the trust policy makes of each image of a pod: of the very digest that its look-up gave.

use futures::{StreamExt, stream};

use super::{ImageRead, Lookup, MAX_CONCURRENT_LOOKUPS, PodLookups, reference};
use crate::{
    image::{CacheStatus, Digest, Failure, Reason, pod::PodImage},
    resolver::{Answered, Request, Resolver, TopManifest, VerifyOptions, verify},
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
                Some(verify_read(self.resolver, self.request, read, policy, options).await)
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

/// What `policy` makes of an image that has been read.
pub async fn verify_read(
    resolver: &Resolver,
    request: &Request,
    read: &Answered<ImageRead>,
    policy: &TrustPolicy,
    options: VerifyOptions<'_>,
) -> Verification {
    let repository = read.provenance.qualified.as_ref().unwrap_or(read.value.image.repository());
    let rules = match policy.rules_for(repository, request.namespace()) {
        Ok(rules) if rules.is_empty() => return Verification::Exempt,
        Ok(rules) => rules,
        Err(unmatched) => return Verification::Failed(unmatched),
    };
    let view = read.value.view().filter(|_| read.provenance.status != CacheStatus::Static);
    let top = match view.and_then(|view| Some((view.digest.clone()?, view.index.clone()))) {
        Some((digest, index)) => Answered {
            value: TopManifest { repository: repository.clone(), digest, index },
            provenance: read.provenance.clone(),
        },
        None => match Box::pin(read_top(resolver, request, &read.value)).await {
            Ok(top) => top,
            Err(failure) => return Verification::Failed(failure),
        },
    };
    verify(resolver, request, &top, &rules, options).await.value
}

/// Where the registry gave only the digest, or a static entry did.
async fn read_top(
    resolver: &Resolver,
    request: &Request,
    read: &ImageRead,
) -> Result<Answered<TopManifest>, Failure> {
    let Some(digest) = read.digest().and_then(|text| text.parse::<Digest>().ok()) else {
        return Err(Reason::NotSigned.because("its static entry states no digest to verify"));
    };
    // By its name first, whose grant also serves in an outage.
    match TopManifest::read(resolver, request, &read.image).await {
        Ok(top) if top.value.digest == digest => Ok(top),
        _ => TopManifest::read(resolver, request, &read.image.at_digest(&digest)).await,
    }
}
