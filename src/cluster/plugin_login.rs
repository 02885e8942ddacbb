//! How the kubectl plugin shows the daemon who its user is, with nothing that the API server accepts.
//!
//! The API server writes its own word for the creator into each CertificateSigningRequest, and nobody
//! can change that. So the plugin makes up a token, and creates a request that is named after the
//! token's hash. The daemon reads the request of that name. Nothing is ever approved or signed.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::support::{Key, Secret};

/// From the request's creation.
pub const PLUGIN_LOGIN_LIFETIME: Duration = Duration::from_secs(3600);
pub const SIGNING_REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const TOKEN_PREFIX: &str = "imgmeta-login.";
/// Under a reserved domain, so that no signer takes it for its own.
pub(super) const SIGNER: &str = "imgmeta.invalid/login";
/// The API server demands a well-formed request. This one's private key was never kept.
const UNUSED_REQUEST: &str = "\
-----BEGIN CERTIFICATE REQUEST-----
MIHoMIGOAgEAMCwxKjAoBgNVBAMMIWltZ21ldGEgbG9naW4sIG5ldmVyIHRvIGJl
IHNpZ25lZDBZMBMGByqGSM49AgEGCCqGSM49AwEHA0IABETdZQW/DNxCJctW5yyD
Nw05juRVG4DW6xZk7wcZoNJ+X76rMkVi5SyQqGNvki9aZwku4CYk5vYrb4pP0XhW
fzqgADAKBggqhkjOPQQDAgNJADBGAiEAuMlAJ21/BggwlgxPP9Q1I9TvnCWYez5U
3WD+d/eh3RQCIQC3N0rOZaxVIld3xhaqZsKy8cgrdhYzI7AIar12rr9dqg==
-----END CERTIFICATE REQUEST-----
";

/// A token that stands for whoever creates its request, at one daemon.
pub struct PluginLogin {
    pub token: Secret,
    /// Of the request. It may be seen, since it does not give the token away.
    pub name: String,
}

impl PluginLogin {
    /// `None` if the system gives no random bytes.
    pub fn new(audience: &str) -> Option<Self> {
        let mut random = [0; 32];
        aws_lc_rs::rand::fill(&mut random).ok()?;
        Self::of(&Secret::new(format!("{TOKEN_PREFIX}{}", hex::encode(random))), audience)
    }

    /// `None` for any other kind of token.
    pub(super) fn of(token: &Secret, audience: &str) -> Option<Self> {
        if !token.expose().starts_with(TOKEN_PREFIX.as_bytes()) {
            return None;
        }
        let hash = Key::of(&[audience.as_bytes(), token.expose()]);
        Some(Self { token: token.clone(), name: format!("imgmeta-login-{}", hex::encode(hash.0)) })
    }

    /// The object to create.
    pub fn request(&self) -> Value {
        json!({
            "metadata": {"name": self.name},
            "spec": {
                "signerName": SIGNER,
                "request": BASE64_STANDARD.encode(UNUSED_REQUEST),
                "usages": ["digital signature"],
            },
        })
    }
}
