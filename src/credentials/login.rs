//! What is presented to a registry.

use std::time::{Duration, SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use zeroize::Zeroizing;

use super::Claims;
use crate::support::Secret;

/// The last second that a protobuf Timestamp holds.
const END_OF_TIME: Duration = Duration::from_secs(253_402_300_799);

/// What a password of Amazon ECR holds, in base64, beside its encrypted parts.
#[derive(Deserialize)]
struct EcrPassword {
    expiration: u64,
}

/// What is sent to a registry, or to its token service.
#[derive(Clone, Debug)]
pub enum Login {
    Anonymous,
    /// The username is masked too: some registries take a token there.
    Basic {
        username: Secret,
        password: Secret,
    },
    /// An OAuth2 refresh token, exchanged at the registry's token service.
    IdentityToken(Secret),
    /// A bearer token, sent to the registry as it is.
    RegistryToken(Secret),
}

impl Login {
    pub fn basic(username: impl Into<Vec<u8>>, password: Secret) -> Self {
        Self::Basic { username: Secret::new(username), password }
    }

    /// When its token says that it ends. Nothing vouches for that.
    pub fn expiry(&self) -> Option<SystemTime> {
        let [.., token] = self.parts();
        let of_ecr = || {
            let json = Zeroizing::new(BASE64_STANDARD.decode(token).ok()?);
            Some(Duration::from_secs(serde_json::from_slice::<EcrPassword>(&json).ok()?.expiration))
        };
        let end = Claims::of(token).and_then(|claims| claims.expiry()).or_else(of_ecr)?;
        // Some issuers write zero for "never".
        if end.is_zero() || end > END_OF_TIME { None } else { Some(SystemTime::UNIX_EPOCH + end) }
    }

    /// The kind, username and secret: all that tells one login from another.
    pub fn parts(&self) -> [&[u8]; 3] {
        match self {
            Self::Anonymous => [b"anonymous", b"", b""],
            Self::Basic { username, password } => [b"basic", username.expose(), password.expose()],
            Self::IdentityToken(token) => [b"identity-token", b"", token.expose()],
            Self::RegistryToken(token) => [b"registry-token", b"", token.expose()],
        }
    }
}
