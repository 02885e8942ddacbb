//! An image's SBOM, provenance or other attested document, unwrapped.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    TopManifest,
    listing::list,
    reader::{AttachmentReader, Opened, OpenedContent, Rejections, document_too_large},
    verify::place_of,
};
use crate::{
    image::{
        AttachedLayer, AttachmentKind, CacheStatus, ConfigQuery, Digest, Discovery, Failure,
        ImageRef, Listed, Platform, Reason, Referrer, Repository, Selector, Wrapping,
        is_version_of,
    },
    registry::limits,
    resolver::{Answered, Provenance, Request, Resolver},
    signatures::{Signature, TrustRule},
    support::excerpt,
};

/// Which document is wanted.
pub struct DocumentQuery {
    /// `None` takes any.
    pub kind: Option<AttachmentKind>,
    /// `None` takes any. Otherwise this type, in any version.
    pub predicate_type: Option<String>,
    /// Picks the platform.
    pub platform: ConfigQuery,
    /// Where the attachments are kept, unless that is beside the image or a rule says.
    pub repository: Option<Repository>,
}

/// A document, and where it was found.
pub struct AttachedDocument {
    /// What the image's reference names.
    pub digest: Digest,
    /// What the document hangs on.
    pub subject: Digest,
    /// That of `subject`, if that is an entry of the index.
    pub platform: Option<Platform>,
    pub predicate_type: String,
    /// `repository@digest` of its manifest.
    pub reference: String,
    pub signature: Option<Signature>,
    /// Counts against the budget for as long as it is held.
    pub content: Bytes,
}

impl DocumentQuery {
    fn takes(&self, predicate_type: &str) -> bool {
        self.takes_kind(AttachmentKind::of_predicate(predicate_type))
            && self.predicate_type.as_ref().is_none_or(|it| is_version_of(predicate_type, it))
    }

    fn takes_kind(&self, kind: AttachmentKind) -> bool {
        kind != AttachmentKind::Signature && self.kind.is_none_or(|wanted| wanted == kind)
    }

    fn may_be_in(&self, referrer: &Referrer) -> bool {
        match referrer.listed_as() {
            Listed::Known(kind) => self.takes_kind(kind),
            Listed::Statements => true,
            Listed::Other => false,
        }
    }

    fn may_be(&self, layer: &AttachedLayer) -> bool {
        layer.wrapping != Wrapping::SimpleSigning
            && layer.predicate_type.as_ref().is_none_or(|stated| self.takes(stated))
    }

    fn describe(&self) -> String {
        let what = match self.kind {
            Some(AttachmentKind::Sbom) => "SBOM",
            Some(AttachmentKind::Provenance) => "provenance",
            _ => "attestation",
        };
        match &self.predicate_type {
            Some(uri) => format!("{what} of the type {}", excerpt(uri)),
            None => what.to_owned(),
        }
    }
}

/// The newest on the platform's manifest, or else on the index. `rules` is given the image's full
/// name. If it gives any, the document must be signed by a signer of one of them.
pub async fn attached_document(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    query: &DocumentQuery,
    rules: impl FnOnce(&Repository) -> Result<Vec<Arc<TrustRule>>, Failure>,
) -> Result<Answered<AttachedDocument>, Failure> {
    let (top, subjects) = read_subjects(resolver, request, image, &query.platform).await?;
    let rules = rules(&top.value.repository)?;
    rules.iter().try_for_each(|rule| rule.validate())?;
    let mut search = Search {
        resolver,
        request,
        query,
        top: &top.value,
        subjects: &subjects,
        provenance: top.provenance.clone(),
        rejections: Rejections::default(),
        has_unsigned: false,
    };
    let signers: Vec<_> =
        if rules.is_empty() { vec![None] } else { rules.iter().map(Some).collect() };
    for rule in signers {
        for subject in &subjects {
            if let Some(value) = search.find_on(subject, rule).await? {
                return Ok(Answered { value, provenance: search.provenance });
            }
        }
    }
    let mut failure = search.failure();
    if failure.reason == Reason::AttachmentNotFound
        && top.value.index.is_none()
        && matches!(image.selector(), Selector::Digest(_))
    {
        failure.message.push_str("; if that is one platform of an index, ask about the index");
    }
    Err(failure)
}

/// The digests that are this image: its platform's manifest, and then its index.
async fn read_subjects(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    platform: &ConfigQuery,
) -> Result<(Answered<TopManifest>, Vec<Digest>), Failure> {
    let top = TopManifest::read(resolver, request, image).await?;
    let mut subjects = vec![top.value.digest.clone()];
    let is_index = top.value.index.is_some();
    if !is_index && !platform.is_required {
        return Ok((top, subjects));
    }
    // By digest, since the tag may have moved.
    let pinned = image.in_repository(&top.value.repository).at_digest(&top.value.digest);
    let by_digest = Request { takes_static: false, ..request.of_any_age() };
    match resolver.config(&by_digest, &pinned, platform).await {
        Ok(view) if !is_index => {
            if let Some(own) = view.value.chosen.platform()
                && view.value.runs_on.is_empty()
            {
                let cause = format!("the image is built for {} alone", excerpt(own.as_str()));
                return Err(Reason::PlatformNotFound.because(cause));
            }
        }
        Ok(view) => {
            if let Ok(digest) = view.value.chosen.image.summary().manifest_digest.parse() {
                subjects.insert(0, digest);
            }
        }
        // An index of artifacts has no platforms.
        Err(failure) if failure.reason == Reason::NotAnImage => {}
        Err(failure) => return Err(failure),
    }
    Ok((top, subjects))
}

/// One search for one document.
struct Search<'a> {
    resolver: &'a Resolver,
    request: &'a Request,
    query: &'a DocumentQuery,
    top: &'a TopManifest,
    subjects: &'a [Digest],
    /// That of the image, resting on each list that has been read.
    provenance: Provenance,
    rejections: Rejections,
    /// Whether a document was passed over only for its signature.
    has_unsigned: bool,
}

impl Search<'_> {
    async fn find_on(
        &mut self,
        subject: &Digest,
        rule: Option<&Arc<TrustRule>>,
    ) -> Result<Option<AttachedDocument>, Failure> {
        let Self { resolver, request, query, top, .. } = *self;
        let elsewhere = rule.and_then(|it| it.repository.as_ref()).or(query.repository.as_ref());
        let (repository, asked) = place_of(elsewhere, top, subject);
        let is_detached = *repository != top.repository;
        let listed = match list(resolver, request, repository, asked).await {
            Err(failure) if is_detached && failure.reason == Reason::ImageNotFound => {
                return Ok(None);
            }
            listed => listed?,
        };
        self.provenance.rest_on(&listed.provenance);
        if let Err(doubt) = listed.value.require_whole() {
            self.rejections.note_unread(doubt);
        }

        let mut built = if is_detached { Vec::new() } else { top.attestations() };
        built.retain(|(described, _)| described == subject);
        let mut referrers = listed.value.newest_first();
        referrers
            .retain(|one| built.iter().all(|(_, it)| it.manifest.digest != one.manifest.digest));
        referrers.extend(built.iter().map(|(_, referrer)| referrer));
        referrers.retain(|referrer| query.may_be_in(referrer));
        // cosign has given up its `.sbom` tag, so anything beside it is newer.
        referrers.sort_by_key(|one| {
            one.discovery == Discovery::CosignTag && one.listed_as() != Listed::Statements
        });

        let reader = AttachmentReader::new(resolver, request, repository);
        for referrer in referrers {
            self.rejections.count()?;
            let layers = self.rejections.unless_unread(reader.layers(subject, referrer).await)?;
            let mut layers = layers.unwrap_or_default();
            layers.retain(|layer| query.may_be(layer));
            // cosign appends, while BuildKit puts the image's own SBOM before those of its build stages.
            if referrer.discovery == Discovery::CosignTag {
                layers.reverse();
            }
            for layer in layers {
                self.rejections.count()?;
                let opened = self.rejections.unless_unread(reader.open(referrer, layer).await)?;
                let Some(opened) = opened.flatten() else {
                    self.rejections.push("it is missing or malformed".to_owned());
                    continue;
                };
                if let Some(document) = self.accept(opened, referrer, subject, rule).await? {
                    reader.count_misses_in(&mut self.provenance);
                    return Ok(Some(document));
                }
            }
        }
        Ok(None)
    }

    /// The document, if it is of the wanted type, about this image and signed as `rule` demands.
    async fn accept(
        &mut self,
        mut opened: Opened,
        referrer: &Referrer,
        subject: &Digest,
        rule: Option<&Arc<TrustRule>>,
    ) -> Result<Option<AttachedDocument>, Failure> {
        let mut named = subject;
        let mut predicate_type = opened.layer.predicate_type.clone().unwrap_or_default();
        if let OpenedContent::Statement(statement) = &opened.content {
            if !self.query.takes(&statement.predicate_type) {
                return Ok(None);
            }
            match self.subjects.iter().find(|digest| statement.is_about(digest)) {
                Some(digest) => named = digest,
                None if referrer.discovery == Discovery::BuildKit
                    && statement.is_about_nothing() => {}
                None => {
                    self.rejections.push("it is about another image".to_owned());
                    return Ok(None);
                }
            }
            predicate_type.clone_from(&statement.predicate_type);
        }
        let mut signature = None;
        if let Some(rule) = rule {
            let (same, checked) = opened.check(rule, named).await?;
            opened = same;
            match checked {
                Ok(valid) => signature = Some(valid),
                Err(fault) => {
                    self.has_unsigned = true;
                    self.rejections.push(fault);
                    return Ok(None);
                }
            }
        }
        let Opened { content, mut memory, reference, .. } = opened;
        let content = match content {
            OpenedContent::Bytes(bytes) => bytes,
            OpenedContent::Statement(statement) => statement.into_document(&mut memory)?,
        };
        if content.len() as u64 > limits::ATTACHED_DOCUMENT_BYTES {
            return Err(document_too_large());
        }
        Ok(Some(AttachedDocument {
            digest: self.top.digest.clone(),
            subject: subject.clone(),
            platform: self.top.platform_of(subject),
            predicate_type,
            reference,
            signature,
            content: memory.attach(content),
        }))
    }

    fn failure(self) -> Failure {
        let TopManifest { repository, digest, .. } = self.top;
        let what = self.query.describe();
        let faults = match self.rejections.conclude() {
            Ok(faults) => {
                faults.map(|it| format!(": one is attached, but {it}")).unwrap_or_default()
            }
            Err(unread) => return unread,
        };
        if self.provenance.status == CacheStatus::Stale {
            let registry = repository.registry();
            let message =
                format!("{registry} is unavailable, and its last answer had no such {what}");
            return Reason::RegistryUnavailable.because(message);
        }
        let platform = self.subjects.first().and_then(|first| self.top.platform_of(first));
        let platform =
            platform.map(|it| format!(" for {}", excerpt(it.as_str()))).unwrap_or_default();
        let image = format!("{repository}@{digest}");
        if self.has_unsigned {
            return Reason::NotSigned
                .because(format!("{image} has no validly signed {what}{platform}{faults}"));
        }
        Reason::AttachmentNotFound.because(format!("{image} has no {what}{platform}{faults}"))
    }
}
