//! `imgmeta verify`, `sbom` and `provenance`.

use std::{env, path::Path};

use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::{
    Error,
    args::{DocumentArgs, Format, SignerArgs, VerifyArgs},
    document::{self, Layout},
    files::read,
    output::{self, field, line},
    render,
    session::Asking,
};
use crate::{image::Reason, proto, signatures::Verification, support::documents::to_utf8};

pub async fn verify(args: VerifyArgs) -> Result<(), Error> {
    let freshness = args.lookup.freshness.message();
    let (signer, signature_repository) = signer_of(args.signer)?;
    let Asking { mut session, image, identity, format } =
        Asking::about(args.lookup.subject).await?;
    let request = session.request(proto::VerifyImageRequest {
        image,
        identity,
        freshness,
        signer,
        predicate_type: args.predicate_type.unwrap_or_default(),
        platform: args.platform.unwrap_or_default(),
        signature_repository,
    })?;
    let response = match session.client.verify_image(request).await {
        Ok(response) => response.into_inner(),
        Err(status) => return Err(refusal(status, format)),
    };
    if !format.is_text() {
        return document::print(&response, format, Layout::Alone);
    }
    render::provenance_warnings(response.provenance.as_ref());
    let verification = response.verification.unwrap_or_default();
    if verification.status() == proto::VerificationStatus::Exempt {
        output::note("note", "the trust policy demands no signature of this image");
        return field("Exempt", [&response.pinned_reference]);
    }
    field("Verified", [&response.pinned_reference])?;
    for signature in &verification.signatures {
        line("")?;
        let is_key = signature.issuer.is_empty();
        field(if is_key { "Key" } else { "Identity" }, [&signature.signer])?;
        field("Issuer", [&signature.issuer])?;
        field("Type", [&signature.predicate_type])?;
        field("Subject", [&signature.subject])?;
        field("Found in", [&signature.reference])?;
    }
    Ok(())
}

/// Prints the SBOM or the provenance.
pub async fn document(kind: proto::AttachmentKind, args: DocumentArgs) -> Result<(), Error> {
    let freshness = args.lookup.freshness.message();
    let (signer, signature_repository) = signer_of(args.signer)?;
    let has_policy = args.lookup.subject.common.reach.trust_policy.is_some();
    let signed = args.signed || (has_policy && signer.is_none());
    let Asking { mut session, image, identity, format } =
        Asking::about(args.lookup.subject).await?;
    let request = session.request(proto::GetAttachmentRequest {
        image,
        identity,
        freshness,
        kind: kind.into(),
        predicate_type: args.predicate_type.unwrap_or_default(),
        platform: args.platform.unwrap_or_default(),
        signer,
        signed,
        signature_repository,
    })?;
    let mut chunks = session.client.get_attachment(request).await?.into_inner();
    // Nothing is printed until the document is whole, so that a part cannot pass for it.
    let mut response = chunks.message().await?.unwrap_or_default();
    let mut data = response.data.to_vec();
    while let Some(chunk) = chunks.message().await? {
        data.extend_from_slice(&chunk.data);
    }
    if !format.is_text() {
        response.data = data.into();
        return document::print(&response, format, Layout::Alone);
    }
    render::provenance_warnings(response.provenance.as_ref());
    output::raw(&data)
}

/// The signer, if the flags name one, and the signature repository.
fn signer_of(args: SignerArgs) -> Result<(Option<proto::Signer>, String), Error> {
    let names_identity =
        args.certificate_identity.is_some() || args.certificate_identity_regexp.is_some();
    if args.key.is_none() && !names_identity {
        return Ok((None, args.signature_repository.unwrap_or_default()));
    }
    let trusted_root = args.trusted_root.map(|path| text_of("--trusted-root", &path));
    let signer = proto::Signer {
        public_key: args.key.as_deref().map(public_key).transpose()?.unwrap_or_default(),
        certificate_identity: args.certificate_identity.unwrap_or_default(),
        certificate_identity_regexp: args.certificate_identity_regexp.unwrap_or_default(),
        certificate_oidc_issuer: args.certificate_oidc_issuer.unwrap_or_default(),
        certificate_oidc_issuer_regexp: args.certificate_oidc_issuer_regexp.unwrap_or_default(),
        trusted_root: trusted_root.transpose()?.unwrap_or_default(),
        insecure_ignore_tlog: args.insecure_ignore_tlog.unwrap_or_default(),
        insecure_ignore_sct: args.insecure_ignore_sct.unwrap_or_default(),
    };
    let repository = args.signature_repository.or_else(|| env::var("COSIGN_REPOSITORY").ok());
    Ok((Some(signer), repository.unwrap_or_default()))
}

/// Checked here, so that a private key is never sent to a daemon.
fn public_key(path: &Path) -> Result<String, Error> {
    let usage = |cause| Error::Usage(format!("--key {}: {cause}", path.display()));
    if path.to_string_lossy().contains("://") {
        return Err(usage("only a file can be named; `cosign public-key` exports one"));
    }
    let pem = text_of("--key", path)?;
    if pem.contains("PRIVATE KEY") {
        return Err(usage("it holds a private key; give the public one, such as cosign.pub"));
    }
    if !pem.contains("BEGIN PUBLIC KEY") {
        return Err(usage("it holds no PEM block of the type PUBLIC KEY"));
    }
    Ok(pem)
}

fn text_of(flag: &str, path: &Path) -> Result<String, Error> {
    let usage = |cause| Error::Usage(format!("{flag} {}: {cause}", path.display()));
    match String::from_utf8(to_utf8(read(flag, path)?)) {
        // An empty field would be taken for one that is not set.
        Ok(text) if text.trim().is_empty() => Err(usage("it is empty")),
        Ok(text) => Ok(text),
        Err(_) => Err(usage("it is not UTF-8 or UTF-16; save it as UTF-8")),
    }
}

/// A definite "no" is an answer, which JSON and YAML show as a document.
fn refusal(status: Status, format: Format) -> Error {
    let reason = status.get_details_error_info().and_then(|info| Reason::named(&info.reason));
    let Some(reason) = reason.filter(|reason| reason.is_unverified()) else {
        return undecided(status);
    };
    if format.is_text() {
        return status.into();
    }
    let failure = reason.because(status.message());
    let verification = Some((&Verification::Failed(failure.clone())).into());
    let response = proto::VerifyImageResponse { verification, ..Default::default() };
    match document::print(&response, format, Layout::Alone) {
        Ok(()) => Error::Shown(failure.into()),
        // A closed pipe must not turn the refusal into a success.
        Err(_) => status.into(),
    }
}

/// A failure that has no exit code of its own means that the image could not be judged.
fn undecided(status: Status) -> Error {
    use Code::{InvalidArgument, NotFound, PermissionDenied, Unauthenticated};

    if matches!(status.code(), InvalidArgument | NotFound | PermissionDenied | Unauthenticated) {
        return status.into();
    }
    let details = status.details().to_vec().into();
    Status::with_details(Code::Unavailable, status.message(), details).into()
}
