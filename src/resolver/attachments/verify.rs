//! Whether an image has the signatures that rules demand.
//!
//! A hit is the caller's own grant for the list of attachments, and then what was found in that list.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::{
    CONCURRENCY, TopManifest,
    listing::{Listing, list},
    reader::{AttachmentReader, OpenedContent, Rejections},
};
use crate::{
    credentials::Subject,
    image::{
        AttachedLayer, AttachmentKind, CacheStatus, Digest, Discovery, Failure, ImageRef, Listed,
        Platform, Reason, Referrer, Repository, Wrapping, is_bundle,
    },
    resolver::{Answered, Provenance, Request, Resolver},
    signatures::{Evidence, Finding, Signature, TrustPolicy, TrustRule, Verification},
    support::{Key, Moment, excerpt},
};

/// How an image is verified.
#[derive(Clone, Copy, Default)]
pub struct VerifyOptions<'a> {
    /// Where the index is not signed, this platform's signature will do, in place of every one's.
    pub platform: Option<&'a Platform>,
    /// Believe "not signed" only for as long as a refusal. An image is often deployed as it is signed.
    pub rechecks: bool,
}

/// What the trust policy makes of `image`. `None` without a policy.
pub async fn verify_by_policy(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
) -> Option<Verification> {
    let policy = resolver.trust_policy()?;
    Some(match TopManifest::read(resolver, request, image).await {
        Ok(top) => top.verify(resolver, request, &policy, VerifyOptions::default()).await.value,
        Err(failure) => policy.verify_unread(image.repository(), request.namespace(), &failure),
    })
}

impl Answered<TopManifest> {
    /// By the rules that `policy` has for it.
    pub async fn verify(
        &self,
        resolver: &Resolver,
        request: &Request,
        policy: &TrustPolicy,
        options: VerifyOptions<'_>,
    ) -> Answered<Verification> {
        match policy.rules_for(&self.value.repository, request.namespace()) {
            Ok(rules) => verify(resolver, request, self, &rules, options).await,
            Err(unmatched) => Answered {
                value: Verification::Failed(unmatched),
                provenance: self.provenance.clone(),
            },
        }
    }
}

/// Each of `rules` must be met.
pub async fn verify(
    resolver: &Resolver,
    request: &Request,
    top: &Answered<TopManifest>,
    rules: &[Arc<TrustRule>],
    options: VerifyOptions<'_>,
) -> Answered<Verification> {
    let answered = Search::new(resolver, request, top, options).run(rules).await;
    let is_unsigned = answered.value.failure().is_some_and(|it| it.reason.is_unverified());
    if !options.rechecks || !is_unsigned {
        return answered;
    }
    let recent = request.briefly().with_max_age(request.negative_ttl);
    Box::pin(Search::new(resolver, &recent, top, options).run(rules)).await
}

/// One search for the signatures of one image.
struct Search<'a> {
    resolver: &'a Resolver,
    request: &'a Request,
    top: &'a TopManifest,
    platform: Option<&'a Platform>,
    /// That of the image, resting on each list that has been read.
    provenance: Mutex<Provenance>,
}

impl<'a> Search<'a> {
    fn new(
        resolver: &'a Resolver,
        request: &'a Request,
        top: &'a Answered<TopManifest>,
        options: VerifyOptions<'a>,
    ) -> Self {
        let provenance = Mutex::new(top.provenance.clone());
        Self { resolver, request, top: &top.value, platform: options.platform, provenance }
    }

    async fn run(self, rules: &[Arc<TrustRule>]) -> Answered<Verification> {
        let value = match self.meet_all(rules).await {
            Ok(_) if rules.is_empty() => Verification::Exempt,
            Ok(signatures) => Verification::Verified(signatures),
            Err(failure) => Verification::Failed(failure),
        };
        Answered { value, provenance: self.provenance.into_inner() }
    }

    async fn meet_all(&self, rules: &[Arc<TrustRule>]) -> Result<Vec<Arc<Signature>>, Failure> {
        let mut signatures = Vec::new();
        for rule in rules {
            for evidence in &rule.evidence {
                match self.find(rule, evidence, &self.top.digest).await {
                    Ok(signature) => signatures.push(signature),
                    Err(own) => {
                        let others = Box::pin(self.find_on_platforms(rule, evidence, own)).await;
                        signatures.extend(others.map_err(|it| self.explain(rule, evidence, it))?);
                    }
                }
            }
        }
        Ok(signatures)
    }

    /// An index that is not signed passes if every image in it is, since a node may take any.
    /// `own` is why the index itself did not pass.
    async fn find_on_platforms(
        &self,
        rule: &Arc<TrustRule>,
        evidence: &Evidence,
        own: Failure,
    ) -> Result<Vec<Arc<Signature>>, Failure> {
        if !self.top.is_sound_index() {
            return Err(own);
        }
        let Ok(entries) = self.entries_to_verify() else { return Err(own) };
        let Some((first, rest)) = entries.split_first() else {
            return Err(match self.platform {
                Some(platform) if own.reason.is_unverified() => Reason::PlatformNotFound
                    .because(format!("the index is not signed, and has no image for {platform}")),
                _ => own,
            });
        };
        let on_all = async {
            // Alone, since most indexes that are not signed have no signed platform either.
            let mut signatures = vec![self.find_on_entry(rule, evidence, first).await?];
            let rest = rest.iter().map(|entry| self.find_on_entry(rule, evidence, entry));
            let rest = stream::iter(Vec::from_iter(rest)).buffered(CONCURRENCY);
            signatures.extend(rest.try_collect::<Vec<_>>().await?);
            Ok(signatures)
        };
        on_all.await.map_err(|of_entry: Failure| {
            // Any doubt outranks a "no".
            match (own.reason.is_unverified(), of_entry.reason.is_unverified()) {
                (false, _) => own,
                (true, false) => of_entry,
                (true, true) => own.reason.because(format!("on the index, {own}; {of_entry}")),
            }
        })
    }

    /// Each with its platform's name.
    fn entries_to_verify(&self) -> Result<Vec<(Digest, String)>, Failure> {
        let mut entries = self.top.entries()?;
        if let Some(node) = self.platform {
            // By each listing of a digest, since one may be listed for several platforms.
            let listed = self.top.index.iter().flat_map(|index| &index.entries);
            let suits = |platform: &Platform| {
                node.has_same_labels(platform) || node.distance(platform).is_some()
            };
            let mut suitable: Vec<_> =
                listed.filter(|entry| entry.platform.as_ref().is_none_or(suits)).collect();
            // An older architecture's image is taken only where the node's own has none.
            let is_own = |platform: &Platform| {
                node.has_same_labels(platform) && node.distance(platform).is_some()
            };
            if suitable.iter().any(|entry| entry.platform.as_ref().is_some_and(is_own)) {
                suitable
                    .retain(|it| it.platform.as_ref().is_none_or(|it| node.has_same_labels(it)));
            }
            entries.retain(|(digest, _)| {
                suitable.iter().any(|entry| entry.digest.as_ref().is_ok_and(|it| it == digest))
            });
        }
        let named = entries.into_iter().map(|(digest, platform)| {
            let name = platform.map_or_else(|| digest.to_string(), |it| excerpt(it.as_str()));
            (digest, name)
        });
        Ok(named.collect())
    }

    async fn find_on_entry(
        &self,
        rule: &Arc<TrustRule>,
        evidence: &Evidence,
        (digest, name): &(Digest, String),
    ) -> Result<Arc<Signature>, Failure> {
        self.find(rule, evidence, digest).await.map_err(|failure| match failure.reason {
            Reason::NotSigned => failure.reason.because(format!("on {name}, {failure}")),
            // The registry holds only some of the platforms, so a node may get this one elsewhere.
            Reason::ImageNotFound => {
                Reason::NotSigned.because(format!("the registry lacks the image for {name}"))
            }
            _ => failure,
        })
    }

    async fn find(
        &self,
        rule: &Arc<TrustRule>,
        evidence: &Evidence,
        subject: &Digest,
    ) -> Result<Arc<Signature>, Failure> {
        let (repository, asked) = place_of(rule.repository.as_ref(), self.top, subject);
        let is_detached = matches!(asked, Subject::Detached(_));
        let listed = match list(self.resolver, self.request, repository, asked).await {
            Err(failure) if is_detached && failure.reason == Reason::ImageNotFound => {
                rule.validate()?;
                return Err(Reason::NotSigned.because(format!("{repository} holds none")));
            }
            listed => listed?,
        };
        let status = listed.provenance.status;
        self.rest_on(&listed.provenance);

        let cache = &self.resolver.cache;
        let key = finding_key(rule, evidence, repository, subject, &listed.value);
        let finding = match cache.finding(&key, self.request.scope.tenant()) {
            Some(Finding::Signed(signature)) => {
                if matches!(status, CacheStatus::Miss | CacheStatus::Revalidated) {
                    Box::pin(cache.share_finding(key, &signature, false)).await;
                }
                return Ok(signature);
            }
            Some(finding @ Finding::NotSigned { at, .. }) if self.request.is_fresh(at) => finding,
            _ => {
                let place = (repository, subject);
                Box::pin(self.work_out(key, rule, evidence, place, &listed.value)).await?
            }
        };
        match finding {
            Finding::Signed(signature) => Ok(signature),
            Finding::NotSigned { .. } if status == CacheStatus::Stale => {
                Err(Reason::RegistryUnavailable.because(format!(
                    "{} is unavailable, and its last answer had no valid signature for {subject}",
                    repository.registry()
                )))
            }
            Finding::NotSigned { why, .. } => {
                listed.value.require_whole()?;
                Err(Reason::NotSigned.because(why))
            }
        }
    }

    /// From a tier, or else from the attachments themselves.
    async fn work_out(
        &self,
        key: Key,
        rule: &Arc<TrustRule>,
        evidence: &Evidence,
        (repository, subject): (&Repository, &Digest),
        listing: &Listing,
    ) -> Result<Finding, Failure> {
        rule.validate()?;
        let cache = &self.resolver.cache;
        let tenant = self.request.scope.tenant();
        if listing.iter().next().is_some()
            && let Some(finding) = cache.recover_finding(key, tenant).await
        {
            return Ok(finding);
        }
        let reader = AttachmentReader::new(self.resolver, self.request, repository);
        let finding = examine(&reader, rule, evidence, subject, listing).await?;
        reader.count_misses_in(&mut self.provenance.lock());
        cache.keep_finding(key, finding.clone(), tenant);
        if let Finding::Signed(signature) = &finding {
            cache.share_finding(key, signature, true).await;
        }
        Ok(finding)
    }

    fn rest_on(&self, list: &Provenance) {
        self.provenance.lock().rest_on(list);
    }

    fn explain(&self, rule: &TrustRule, evidence: &Evidence, failure: Failure) -> Failure {
        if !failure.reason.is_unverified() {
            return failure;
        }
        let TopManifest { repository, digest, .. } = self.top;
        let what = match evidence {
            Evidence::Signature => "signature".to_owned(),
            Evidence::Attestation(uri) => format!("attestation of the type {}", excerpt(uri)),
        };
        let by = if rule.name.is_empty() { "that signer" } else { &rule.name };
        failure
            .reason
            .because(format!("{repository}@{digest} has no valid {what} for {by}: {failure}"))
    }
}

/// Which list holds the attachments of `subject`, where they may be kept `elsewhere`.
pub(super) fn place_of<'a>(
    elsewhere: Option<&'a Repository>,
    top: &'a TopManifest,
    subject: &Digest,
) -> (&'a Repository, Subject) {
    match elsewhere {
        Some(other) if *other != top.repository => (other, Subject::Detached(subject.clone())),
        _ => (&top.repository, Subject::Referrers(subject.clone())),
    }
}

/// Holds all that a finding depends on.
fn finding_key(
    rule: &TrustRule,
    evidence: &Evidence,
    repository: &Repository,
    subject: &Digest,
    listing: &Listing,
) -> Key {
    let predicate_type = match evidence {
        Evidence::Signature => "",
        Evidence::Attestation(uri) => uri.as_str(),
    };
    let mut parts: Vec<&[u8]> = vec![
        b"finding",
        &rule.fingerprint.0,
        predicate_type.as_bytes(),
        repository.as_str().as_bytes(),
        subject.hash(),
    ];
    parts.extend(listing.iter().map(|one| one.manifest.digest.hash()));
    Key::of(&parts)
}

/// Tries each layer that could be `evidence`, until one is.
async fn examine(
    reader: &AttachmentReader<'_>,
    rule: &Arc<TrustRule>,
    evidence: &Evidence,
    subject: &Digest,
    listing: &Listing,
) -> Result<Finding, Failure> {
    let at = Moment::now();
    let mut referrers = listing.newest_first();
    referrers.retain(|referrer| may_hold(referrer, evidence));
    // They are small, and an SBOM may not be.
    referrers.sort_by_key(|one| one.listed_as() != Listed::Known(AttachmentKind::Signature));
    let mut rejections = Rejections::default();
    for referrer in referrers {
        rejections.count()?;
        let layers = rejections.unless_unread(reader.layers(subject, referrer).await)?;
        let mut layers = layers.unwrap_or_default();
        layers.retain(|layer| may_be(layer, evidence));
        for layer in layers.into_iter().rev() {
            rejections.count()?;
            let opened = rejections.unless_unread(reader.open(referrer, layer).await)?;
            let Some(opened) = opened.flatten() else {
                rejections.push("it is missing or malformed".to_owned());
                continue;
            };
            if !is_evidence(&opened.content, evidence) {
                continue;
            }
            match opened.check(rule, subject).await?.1 {
                Ok(signature) => return Ok(Finding::Signed(signature.into())),
                Err(fault) => rejections.push(fault),
            }
        }
    }
    let why = match rejections.conclude()? {
        Some(faults) => format!("one is attached, but {faults}"),
        None if *evidence == Evidence::Signature
            && listing.iter().any(|one| one.listed_as() == Listed::Statements) =>
        {
            "none is attached, and an attestation outside a bundle is no signature".to_owned()
        }
        None => "none is attached".to_owned(),
    };
    Ok(Finding::NotSigned { why: why.into(), at })
}

/// By its entry in the list.
fn may_hold(referrer: &Referrer, evidence: &Evidence) -> bool {
    match (evidence, referrer.listed_as()) {
        (_, Listed::Other) => false,
        (Evidence::Signature, listed) => {
            is_bundle(&referrer.manifest.artifact_type)
                || (listed == Listed::Known(AttachmentKind::Signature)
                    && !referrer.manifest.artifact_type.contains("notary"))
        }
        (Evidence::Attestation(uri), Listed::Known(kind)) => {
            kind == AttachmentKind::of_predicate(uri) && referrer.discovery != Discovery::CosignTag
        }
        (Evidence::Attestation(_), Listed::Statements) => true,
    }
}

/// By its entry in the manifest.
fn may_be(layer: &AttachedLayer, evidence: &Evidence) -> bool {
    match evidence {
        Evidence::Signature => layer.wrapping != Wrapping::Plain,
        Evidence::Attestation(uri) => {
            layer.wrapping == Wrapping::Statement
                && layer.predicate_type.as_ref().is_none_or(|stated| stated == uri)
        }
    }
}

/// By what is signed, which alone counts.
fn is_evidence(content: &OpenedContent, evidence: &Evidence) -> bool {
    match (content, evidence) {
        (OpenedContent::Bytes(_), evidence) => *evidence == Evidence::Signature,
        (OpenedContent::Statement(statement), Evidence::Signature) => {
            statement.envelope.as_ref().is_some_and(|envelope| envelope.bundle.is_some())
        }
        (OpenedContent::Statement(statement), Evidence::Attestation(uri)) => {
            statement.predicate_type == *uri
        }
    }
}
