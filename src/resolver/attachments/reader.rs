//! Reads attachments by digest, one layer at a time, and has their signatures checked.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;
use tokio::task::spawn_blocking;

use crate::{
    credentials::Subject,
    image::{
        AttachedLayer, CacheStatus, Content, ContentSource, Digest, Discovery, Failure, Need,
        ReadError, Reason, Referrer, Repository, Selector, Statement, Wrapping,
        simply_signed_digest,
    },
    registry::limits,
    resolver::{
        Provenance, Request, Resolver,
        query::{ContentReader, Query},
    },
    signatures::{Signature, Signed, TrustRule},
    support::json::count_values,
    sync::budget::Reservation,
};

/// Checking a larger layer would hold up other calls.
const MAX_INLINE_BYTES: usize = 64 << 10;
/// Sigstore's verifier builds a tree of the statement, and copies its text.
const BYTES_PER_VALUE: usize = 100;
const VERIFIED_COPIES: usize = 3;

/// Reads the attachments that a list of one repository has just named.
pub(super) struct AttachmentReader<'a> {
    resolver: &'a Resolver,
    /// The list's grant is the proof of access, and what a digest names does not age.
    request: Request,
    repository: &'a Repository,
    has_missed: AtomicBool,
}

/// A layer, read and unwrapped.
pub(super) struct Opened {
    pub layer: AttachedLayer,
    pub content: OpenedContent,
    /// Counts `content`.
    pub memory: Reservation,
    /// `repository@digest` of its manifest.
    pub reference: String,
}

pub(super) enum OpenedContent {
    Bytes(Bytes),
    Statement(Statement),
}

#[derive(Clone)]
struct ContentQuery(Need);

impl Query for ContentQuery {
    type Answer = Content;

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &ContentReader) -> Result<Content, ReadError> {
        reader.get(self.0.clone())
    }
}

impl<'a> AttachmentReader<'a> {
    pub fn new(resolver: &'a Resolver, request: &Request, repository: &'a Repository) -> Self {
        Self { resolver, request: request.of_any_age(), repository, has_missed: false.into() }
    }

    /// None if the manifest is gone, is no artifact's, or refers to something other than `subject`.
    /// A list may outlive what it lists, but a tag does not: a tag without a manifest is `NotAnImage`.
    pub async fn layers(
        &self,
        subject: &Digest,
        referrer: &Referrer,
    ) -> Result<Vec<AttachedLayer>, Failure> {
        let digest = &referrer.manifest.digest;
        let manifest = match self.read(digest, Need::Manifest(digest.clone())).await? {
            Some(content) => content.manifest(),
            None if referrer.discovery == Discovery::CosignTag => {
                return Err(Reason::NotAnImage.because(format!(
                    "cosign's tag for {subject} names {digest}, which the registry does not serve \
                     as a manifest"
                )));
            }
            None => None,
        };
        let Some(manifest) = manifest.filter(|it| !it.refers_to_other_than(subject)) else {
            return Ok(Vec::new());
        };
        Ok(AttachedLayer::all_of(&manifest))
    }

    /// `None` if the layer is gone, or does not hold what its type says.
    pub async fn open(
        &self,
        referrer: &Referrer,
        layer: AttachedLayer,
    ) -> Result<Option<Opened>, Failure> {
        let limit = match layer.wrapping {
            Wrapping::Statement => limits::ATTACHED_LAYER.bytes,
            Wrapping::Plain | Wrapping::SimpleSigning => limits::ATTACHED_DOCUMENT_BYTES,
        };
        if layer.descriptor.size > limit {
            return Err(document_too_large());
        }
        let manifest = &referrer.manifest.digest;
        let need = Need::Blob(Box::new(layer.descriptor.clone()));
        let Some(blob) = self.read(manifest, need).await?.map(|content| content.raw()) else {
            return Ok(None);
        };
        let mut memory = self.resolver.cache.budget().account(self.request.scope.tenant());
        memory.record(blob.len());
        let (content, memory) = match layer.wrapping {
            Wrapping::Plain | Wrapping::SimpleSigning => (OpenedContent::Bytes(blob), memory),
            Wrapping::Statement => {
                let length = blob.len();
                let open = move || (Statement::open(&blob, &mut memory), memory);
                let (statement, mut memory) = run_by_size(length, open).await?;
                let Some(statement) = statement? else { return Ok(None) };
                if let Some(envelope) = &statement.envelope {
                    memory.shrink_to(envelope.payload.len());
                }
                (OpenedContent::Statement(statement), memory)
            }
        };
        let reference = format!("{}@{manifest}", self.repository);
        Ok(Some(Opened { layer, content, memory, reference }))
    }

    /// An answer for which content was fetched is no hit.
    pub fn count_misses_in(&self, provenance: &mut Provenance) {
        if self.has_missed.load(Ordering::Relaxed) && provenance.status != CacheStatus::Stale {
            provenance.status = CacheStatus::Miss;
        }
    }

    async fn read(&self, manifest: &Digest, need: Need) -> Result<Option<Content>, Failure> {
        let subject = Subject::Manifest(Selector::Digest(manifest.clone()));
        let query = ContentQuery(need);
        match self.resolver.look_up(&self.request, self.repository, subject, &query).await {
            Ok(read) => {
                let is_miss = read.provenance.status == CacheStatus::Miss;
                self.has_missed.fetch_or(is_miss, Ordering::Relaxed);
                Ok(Some(read.value))
            }
            Err(failure)
                if matches!(failure.reason, Reason::ImageNotFound | Reason::NotAnImage) =>
            {
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }
}

impl Opened {
    /// Gives itself back, with its signature or else the reason why it has none by `rule` for `subject`.
    pub async fn check(
        mut self,
        rule: &Arc<TrustRule>,
        subject: &Digest,
    ) -> Result<(Self, Result<Signature, String>), Failure> {
        let held = self.memory.bytes();
        if let OpenedContent::Statement(Statement { envelope: Some(envelope), .. }) = &self.content
        {
            let mut needed = envelope.payload.len();
            if rule.parses_statements() {
                needed =
                    needed * VERIFIED_COPIES + count_values(&envelope.payload) * BYTES_PER_VALUE;
            }
            self.memory.grow(needed).await?;
        }
        let rule = rule.clone();
        let subject = subject.clone();
        run_by_size(held, move || {
            let signature = self.signature(&rule, subject);
            self.memory.shrink_to(held);
            (self, signature)
        })
        .await
    }

    fn signature(&self, rule: &TrustRule, subject: Digest) -> Result<Signature, String> {
        const OTHER_IMAGE: &str = "it is about another image";
        const NOT_SIGNED: &str = "it is not signed";

        let layer = &self.layer.descriptor;
        let (signed, predicate_type) = match &self.content {
            OpenedContent::Bytes(_) if self.layer.wrapping == Wrapping::Plain => {
                return Err(NOT_SIGNED.to_owned());
            }
            OpenedContent::Bytes(payload) => {
                if simply_signed_digest(payload).as_ref() != Some(&subject) {
                    return Err(OTHER_IMAGE.to_owned());
                }
                (Signed::Payload { payload, layer }, String::new())
            }
            OpenedContent::Statement(statement) => {
                let envelope = statement.envelope.as_ref().ok_or(NOT_SIGNED)?;
                if !statement.is_about(&subject) {
                    return Err(OTHER_IMAGE.to_owned());
                }
                let signed = Signed::Statement { envelope, layer, subject: &subject };
                (signed, statement.predicate_type.clone())
            }
        };
        let by = rule.check(&signed)?;
        let reference = self.reference.clone();
        Ok(Signature { signer: by.signer, issuer: by.issuer, subject, predicate_type, reference })
    }
}

pub(super) fn document_too_large() -> Failure {
    let limit = bytesize::ByteSize(limits::ATTACHED_DOCUMENT_BYTES);
    Failure::from(&limits::exceeded("the attached document", limit))
}

/// Runs `work` on `bytes` of input, on a thread that serves no caller if that is much.
async fn run_by_size<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    if bytes <= MAX_INLINE_BYTES {
        tokio::task::consume_budget().await;
        return Ok(work());
    }
    spawn_blocking(work).await.map_err(|_| Failure::stopping())
}

/// Why the layers that were tried so far would not do.
#[derive(Default)]
pub(super) struct Rejections {
    faults: Vec<String>,
    /// For the first that could not be read, and so might have done.
    unread: Option<Failure>,
    tried: usize,
}

impl Rejections {
    /// Counts a manifest or layer that is about to be read.
    pub fn count(&mut self) -> Result<(), Failure> {
        const MAX_TRIED: usize = 1024;
        self.tried += 1;
        if self.tried > MAX_TRIED {
            return Err(Failure::from(&limits::exceeded(
                "the number of attachments to try",
                MAX_TRIED,
            )));
        }
        Ok(())
    }

    /// An outage ends the search. Any other failure leaves it to the other layers.
    pub fn unless_unread<T>(&mut self, result: Result<T, Failure>) -> Result<Option<T>, Failure> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(failure) if failure.reason.is_transient() => Err(failure),
            Err(failure) => {
                self.note_unread(failure);
                Ok(None)
            }
        }
    }

    pub fn note_unread(&mut self, failure: Failure) {
        self.unread.get_or_insert(failure);
    }

    pub fn push(&mut self, fault: String) {
        const MAX_FAULTS: usize = 3;
        if self.faults.len() < MAX_FAULTS && !self.faults.contains(&fault) {
            self.faults.push(fault);
        }
    }

    /// What was wrong, if anything was tried. Fails if a layer could not be read.
    pub fn conclude(self) -> Result<Option<String>, Failure> {
        match self.unread {
            Some(failure) => Err(failure),
            None if self.faults.is_empty() => Ok(None),
            None => Ok(Some(self.faults.join("; another: "))),
        }
    }
}
