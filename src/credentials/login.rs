//! What is presented to a registry.

use crate::support::Secret;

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
