//! The arguments of `imgmeta verify`, `sbom` and `provenance`. Where cosign has a flag, its name is kept.

use std::path::PathBuf;

use clap::{ArgGroup, Args, builder::NonEmptyStringValueParser};

use super::LookupArgs;

/// The arguments of `imgmeta verify`.
#[derive(Args)]
#[command(
    after_help = "With no key or identity, the rules of --trust-policy apply, or the daemon's.\n\
    Exits with 6 if the image does not verify, and with 5 if that could not be told."
)]
pub struct VerifyArgs {
    /// If the index is not signed, accept this platform's signature [default: every platform's]
    #[arg(long)]
    pub platform: Option<String>,
    /// Demand an attestation in place of a signature: a URI, or a name such as spdxjson or slsaprovenance1
    #[arg(long = "type", value_name = "TYPE", requires = "signer", value_parser = NonEmptyStringValueParser::new())]
    pub predicate_type: Option<String>,
    #[command(flatten)]
    pub lookup: LookupArgs,
    #[command(flatten, next_help_heading = "Signer")]
    pub signer: SignerArgs,
}

/// The arguments of `imgmeta sbom` and `imgmeta provenance`.
#[derive(Args)]
pub struct DocumentArgs {
    /// os/architecture[/variant] [default: linux/amd64, else linux/arm64, else any]
    #[arg(long)]
    pub platform: Option<String>,
    /// Only this type: a URI, or a name such as spdx, cyclonedx or slsaprovenance1
    #[arg(long = "type", value_name = "TYPE")]
    pub predicate_type: Option<String>,
    /// Only a document signed by a signer that the trust policy names for the image
    #[arg(long, conflicts_with = "signer")]
    pub signed: bool,
    #[command(flatten)]
    pub lookup: LookupArgs,
    #[command(flatten, next_help_heading = "Signer")]
    pub signer: SignerArgs,
}

/// Whose signature is demanded.
#[derive(Args)]
#[command(
    group = ArgGroup::new("signer").args(["key", "certificate_identity", "certificate_identity_regexp"]),
    group = ArgGroup::new("identity").args(["certificate_identity", "certificate_identity_regexp"]).requires("issuer"),
    group = ArgGroup::new("issuer").args(["certificate_oidc_issuer", "certificate_oidc_issuer_regexp"]).requires("identity").conflicts_with("key"),
)]
pub struct SignerArgs {
    /// The signer's public key, in PEM
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// The identity in the signer's certificate, such as an email address or a workflow's URL
    #[arg(long, value_name = "IDENTITY")]
    pub certificate_identity: Option<String>,
    /// A regular expression for that identity; as for cosign, it may match anywhere
    #[arg(long, value_name = "REGEXP")]
    pub certificate_identity_regexp: Option<String>,
    /// Who vouched for that identity
    #[arg(long, value_name = "URL")]
    pub certificate_oidc_issuer: Option<String>,
    /// A regular expression for that issuer
    #[arg(long, value_name = "REGEXP")]
    pub certificate_oidc_issuer_regexp: Option<String>,
    /// A Sigstore trusted root, in JSON [default: the trust policy's, else that of Sigstore's public instance]
    #[arg(long, value_name = "FILE", requires = "signer")]
    pub trusted_root: Option<PathBuf>,
    /// Accept a signature that is in no transparency log
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", requires = "signer")]
    pub insecure_ignore_tlog: Option<bool>,
    /// Accept a certificate that is in no certificate transparency log
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", requires = "signer")]
    pub insecure_ignore_sct: Option<bool>,
    /// Where the signatures are kept, unless that is beside the image [default with a signer: COSIGN_REPOSITORY]
    #[arg(long, value_name = "REPOSITORY")]
    pub signature_repository: Option<String>,
}
