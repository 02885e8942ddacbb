//! `ListReferrers`, `GetAttachment` and `VerifyImage`.

use std::sync::Arc;

use futures::{Stream, StreamExt, stream};

use super::{
    Api, Call, Replies,
    convert::{self, invalid},
};
use crate::{
    image::{AttachmentKind, Discovery, Failure, Platform, Reason, Repository, predicate_type},
    metrics::Rpc,
    proto,
    resolver::{
        self, Answered, AttachedDocument, Attachment, DocumentQuery, Platforms, TopManifest,
        VerifyOptions, parse_image,
    },
    signatures::{Evidence, Signer, SignerFields, TrustPolicy, TrustRule},
};

/// Far within the 4 MiB that gRPC clients accept by default, even as JSON.
const CHUNK_BYTES: usize = 256 << 10;

impl Api {
    pub async fn list_referrers(
        &self,
        call: &Call,
        message: proto::ListReferrersRequest,
    ) -> Result<proto::ListReferrersResponse, Failure> {
        let lookup = async {
            let request = self.admit(call, message.identity, message.freshness).await?;
            let image = parse_image(&message.image)?;
            let platforms = if message.all_platforms { Platforms::All } else { Platforms::None };
            let artifact_type = &message.artifact_type;
            resolver::attachments(&self.resolver, &request, &image, platforms, artifact_type).await
        };
        let (found, provenance) = convert::parts(call.look_up(Rpc::ListReferrers, lookup).await?);
        let referrers = found.all.iter().map(|one| referrer(&found.repository, one)).collect();
        Ok(proto::ListReferrersResponse { digest: found.digest.to_string(), referrers, provenance })
    }

    pub async fn get_attachment(
        &self,
        call: &Call,
        message: proto::GetAttachmentRequest,
    ) -> Result<Replies<proto::GetAttachmentResponse>, Failure> {
        let lookup = async {
            let kind = wanted_kind(message.kind)?;
            let request = self.admit(call, message.identity, message.freshness).await?;
            let image = parse_image(&message.image)?;
            let nodes = self.resolver.nodes();
            let query = DocumentQuery {
                kind,
                predicate_type: optional(&message.predicate_type, parse_predicate_type)?,
                platform: match optional(&message.platform, parse_platform)? {
                    Some(platform) => nodes.query_for_platform(platform),
                    None => nodes.query_for_any(),
                },
                repository: optional(&message.signature_repository, convert::repository)?,
            };
            if query.kind.is_none() && query.predicate_type.is_none() {
                return Err(invalid("set kind or predicate_type"));
            }
            let own_rule = message.signer.map(|signer| self.rule_of(signer)).transpose()?;
            let rules = |repository: &Repository| match own_rule {
                Some(rule) => Ok(vec![Arc::new(rule)]),
                None if message.signed => {
                    let rules = self.trust_policy()?.rules_for(repository, request.namespace())?;
                    if rules.is_empty() {
                        let cause = format!("the trust policy names no signer for {repository}");
                        return Err(Reason::NoTrustRule.because(cause));
                    }
                    Ok(rules)
                }
                None => Ok(Vec::new()),
            };
            let permit = self.open_stream(call)?;
            let found =
                resolver::attached_document(&self.resolver, &request, &image, &query, rules)
                    .await?;
            Ok(found.map(|document| (document, permit)))
        };
        let Answered { value: (value, permit), provenance } =
            call.look_up(Rpc::GetAttachment, lookup).await?;
        Ok(permit.serve(chunks(Answered { value, provenance }).map(Ok)))
    }

    /// An image that does not verify is a failure, so that no caller can take it for a pass.
    pub async fn verify_image(
        &self,
        call: &Call,
        message: proto::VerifyImageRequest,
    ) -> Result<proto::VerifyImageResponse, Failure> {
        let lookup = async {
            let request = self.admit(call, message.identity, message.freshness).await?;
            let image = parse_image(&message.image)?;
            let platform = optional(&message.platform, parse_platform)?;
            let options = VerifyOptions { platform: platform.as_ref(), rechecks: true };
            let attested = optional(&message.predicate_type, parse_predicate_type)?;
            let repository = optional(&message.signature_repository, convert::repository)?;
            let resolver = &*self.resolver;
            let (top, verified) = match message.signer {
                Some(signer) => {
                    let mut rule = self.rule_of(signer)?;
                    rule.repository = repository;
                    rule.evidence =
                        vec![attested.map_or(Evidence::Signature, Evidence::Attestation)];
                    let top = TopManifest::read(resolver, &request, &image).await?;
                    let rules = [Arc::new(rule)];
                    let verified =
                        resolver::verify(resolver, &request, &top, &rules, options).await;
                    (top, verified)
                }
                None if attested.is_some() || repository.is_some() => {
                    return Err(invalid(
                        "a predicate type or a signature repository needs a signer",
                    ));
                }
                None => {
                    let policy = self.trust_policy()?;
                    let top = TopManifest::read(resolver, &request, &image).await?;
                    let mut verified = top.verify(resolver, &request, &policy, options).await;
                    let name = &top.value.repository;
                    if !policy.has_rule_for(name, request.namespace()) {
                        let why = format!(
                            "no rule matches {name}, and the policy has `unmatched: allow`"
                        );
                        verified.provenance.warnings.push(why);
                    }
                    (top, verified)
                }
            };
            if let Some(failure) = verified.value.failure() {
                return Err(failure.clone());
            }
            let digest = top.value.verified_digest(&verified.value, platform.as_ref()).to_string();
            // With the digest even where a node might not find it, since the tag was not verified.
            let pinned_reference = image.in_repository(&top.value.repository).pinned(&digest);
            Ok(verified.map(|verification| proto::VerifyImageResponse {
                digest,
                pinned_reference,
                verification: Some((&verification).into()),
                provenance: None,
            }))
        };
        let (response, provenance) = convert::parts(call.look_up(Rpc::VerifyImage, lookup).await?);
        Ok(proto::VerifyImageResponse { provenance, ..response })
    }

    fn trust_policy(&self) -> Result<Arc<TrustPolicy>, Failure> {
        let missing = || invalid("name a key or an identity, since there is no --trust-policy");
        self.resolver.trust_policy().ok_or_else(missing)
    }

    fn rule_of(&self, signer: proto::Signer) -> Result<TrustRule, Failure> {
        let trusted_root = match signer.trusted_root.as_str() {
            "" => self.resolver.trust_policy().and_then(|policy| policy.trusted_root.clone()),
            json => Some(json.into()),
        };
        let fields = SignerFields {
            key: signer.public_key,
            identity: signer.certificate_identity,
            identity_regexp: signer.certificate_identity_regexp,
            issuer: signer.certificate_oidc_issuer,
            issuer_regexp: signer.certificate_oidc_issuer_regexp,
            ignores_tlog: signer.insecure_ignore_tlog,
            ignores_sct: signer.insecure_ignore_sct,
        };
        Ok(TrustRule::new(vec![Signer::try_from(fields).map_err(invalid)?], trusted_root))
    }
}

/// `None` for an empty field.
fn optional<T>(text: &str, parse: fn(&str) -> Result<T, Failure>) -> Result<Option<T>, Failure> {
    if text.is_empty() { Ok(None) } else { parse(text).map(Some) }
}

fn parse_platform(text: &str) -> Result<Platform, Failure> {
    text.parse::<Platform>().map_err(invalid)
}

fn parse_predicate_type(text: &str) -> Result<String, Failure> {
    predicate_type(text).map(str::to_owned).map_err(invalid)
}

fn wanted_kind(number: i32) -> Result<Option<AttachmentKind>, Failure> {
    match proto::AttachmentKind::try_from(number) {
        Ok(proto::AttachmentKind::Unspecified) => Ok(None),
        Ok(proto::AttachmentKind::Sbom) => Ok(Some(AttachmentKind::Sbom)),
        Ok(proto::AttachmentKind::Provenance) => Ok(Some(AttachmentKind::Provenance)),
        Ok(proto::AttachmentKind::Attestation) => Ok(Some(AttachmentKind::Attestation)),
        Ok(proto::AttachmentKind::Signature) | Err(_) => {
            Err(invalid("kind must be an SBOM, provenance or an attestation"))
        }
    }
}

/// The first message says what the document is. There is one even for an empty document.
fn chunks(found: Answered<AttachedDocument>) -> impl Stream<Item = proto::GetAttachmentResponse> {
    let (document, provenance) = convert::parts(found);
    let mut rest = document.content;
    let size = rest.len() as i64;
    let mut next_chunk = move || rest.split_to(rest.len().min(CHUNK_BYTES));
    let first = proto::GetAttachmentResponse {
        data: next_chunk(),
        size,
        predicate_type: document.predicate_type,
        digest: document.digest.to_string(),
        subject: document.subject.to_string(),
        platform: document.platform.map(|it| it.to_string()).unwrap_or_default(),
        reference: document.reference,
        signature: document.signature.as_ref().map(Into::into),
        provenance,
    };
    let later = std::iter::repeat_with(next_chunk).take_while(|data| !data.is_empty());
    let later = later.map(|data| proto::GetAttachmentResponse { data, ..Default::default() });
    stream::iter([first].into_iter().chain(later))
}

fn referrer(repository: &Repository, attachment: &Attachment) -> proto::Referrer {
    let Attachment { referrer, subject, platform, kinds } = attachment;
    let discovery = match referrer.discovery {
        Discovery::Api => proto::referrer::Discovery::Api,
        Discovery::FallbackTag => proto::referrer::Discovery::FallbackTag,
        Discovery::CosignTag => proto::referrer::Discovery::CosignTag,
        Discovery::BuildKit => proto::referrer::Discovery::Buildkit,
    };
    let kinds = kinds.iter().map(|kind| match kind {
        AttachmentKind::Signature => proto::AttachmentKind::Signature,
        AttachmentKind::Sbom => proto::AttachmentKind::Sbom,
        AttachmentKind::Provenance => proto::AttachmentKind::Provenance,
        AttachmentKind::Attestation => proto::AttachmentKind::Attestation,
    });
    proto::Referrer {
        reference: format!("{repository}@{}", referrer.manifest.digest),
        manifest: Some((&referrer.manifest).into()),
        artifact_type: referrer.manifest.artifact_type.clone(),
        discovery: discovery.into(),
        kinds: kinds.map(i32::from).collect(),
        subject: subject.to_string(),
        platform: platform.as_ref().map(ToString::to_string).unwrap_or_default(),
        tag: referrer.tag(subject).unwrap_or_default(),
    }
}
