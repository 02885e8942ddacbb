//! Who is calling, and whether it may name a namespace.

use std::{sync::Arc, time::SystemTime};

use http::{HeaderMap, header::AUTHORIZATION};
use x509_cert::{
    Certificate,
    der::{Decode, oid::db::rfc4519},
};

use crate::{
    cluster::{Permission, Reviewer, User},
    credentials::Principal,
    model::{Failure, Reason},
    support::Secret,
};

/// How the callers of a listener prove themselves.
pub struct Authentication {
    /// `None` without a cluster, where a certificate still names a caller.
    pub reviewer: Option<Reviewer>,
    /// Empty if tokens are not accepted.
    pub token_audiences: Vec<String>,
}

/// What a caller presented. A stream keeps it, to check again on every poll.
#[derive(Clone)]
pub enum Caller {
    /// The listener is reachable only from the daemon's own pod.
    Local,
    Remote(Arc<Authentication>, Proof),
}

#[derive(Clone)]
pub enum Proof {
    Token(Secret),
    /// Verified in the handshake.
    Certificate {
        user: Arc<User>,
        expires: SystemTime,
    },
    None,
}

impl Caller {
    /// A token in `headers` counts before what the connection proved.
    pub fn of(
        headers: &HeaderMap,
        connection: &Proof,
        authentication: Option<&Arc<Authentication>>,
    ) -> Self {
        let Some(authentication) = authentication else { return Self::Local };
        let token = || {
            let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            let token = token.trim();
            (scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
                .then(|| Proof::Token(Secret::new(token)))
        };
        let token = token().filter(|_| !authentication.token_audiences.is_empty());
        Self::Remote(authentication.clone(), token.unwrap_or_else(|| connection.clone()))
    }

    pub fn principal(&self) -> Principal {
        match self {
            Self::Local => Principal::Local,
            Self::Remote(..) => Principal::Remote,
        }
    }

    pub async fn authenticate(&self) -> Result<(), Failure> {
        match self {
            Self::Local => Ok(()),
            Self::Remote(authentication, proof) => {
                Box::pin(authentication.user(proof)).await.map(drop)
            }
        }
    }

    /// `None` asks about every namespace at once.
    pub async fn authorize(
        &self,
        permission: Permission,
        namespace: Option<&str>,
    ) -> Result<(), Failure> {
        let Self::Remote(authentication, proof) = self else { return Ok(()) };
        Box::pin(async {
            let user = authentication.user(proof).await?;
            let reviewer = authentication.reviewer.as_ref();
            let reviewer = reviewer.ok_or_else(|| {
                Reason::NoCluster.because("without a cluster, a caller's access cannot be reviewed")
            })?;
            reviewer.authorize(&user, permission, namespace).await
        })
        .await
    }
}

impl Authentication {
    pub fn new(reviewer: Option<Reviewer>, token_audiences: Vec<String>) -> Arc<Self> {
        Arc::new(Self { reviewer, token_audiences })
    }

    async fn user(&self, proof: &Proof) -> Result<Arc<User>, Failure> {
        match (proof, &self.reviewer, &self.token_audiences[..]) {
            (Proof::Token(token), Some(reviewer), audiences @ [_, ..]) => {
                reviewer.authenticate_any(token, audiences).await
            }
            // A connection can outlast the certificate that opened it.
            (Proof::Certificate { user, expires }, ..) if SystemTime::now() <= *expires => {
                Ok(user.clone())
            }
            (Proof::Certificate { .. }, ..) => {
                Err(Reason::CallerUnknown.because("the client certificate has expired"))
            }
            (_, _, audiences @ [_, ..]) => Err(Reason::CallerUnknown.because(format!(
                "send a ServiceAccount token for the audience {} as \"authorization: Bearer\"",
                audiences.join(" or ")
            ))),
            (_, _, []) => {
                Err(Reason::CallerUnknown
                    .because("present a client certificate with a common name"))
            }
        }
    }
}

impl Proof {
    /// As the API server reads one: the common name is the user, and each organisation a group.
    pub fn from_certificate(der: &[u8]) -> Option<Self> {
        let parsed = Certificate::from_der(der).ok()?;
        let certificate = parsed.tbs_certificate();
        let values = |wanted| {
            let attributes =
                certificate.subject().iter().filter(move |attribute| attribute.oid == wanted);
            attributes
                .filter_map(|attribute| String::from_utf8(attribute.value.value().to_vec()).ok())
        };
        let user = User {
            name: values(rfc4519::CN).last().filter(|name| !name.is_empty())?,
            groups: values(rfc4519::O).chain(["system:authenticated".to_owned()]).collect(),
            ..User::default()
        };
        Some(Self::until_expiry(user, &parsed))
    }

    /// For a certificate whose issuer is trusted to vouch for `name` alone.
    pub fn from_certificate_of(name: &str, der: &[u8]) -> Option<Self> {
        let user = User { name: name.to_owned(), ..User::default() };
        Some(Self::until_expiry(user, &Certificate::from_der(der).ok()?))
    }

    fn until_expiry(user: User, certificate: &Certificate) -> Self {
        let not_after = certificate.tbs_certificate().validity().not_after;
        let expires = SystemTime::UNIX_EPOCH + not_after.to_unix_duration();
        Self::Certificate { user: Arc::new(user), expires }
    }
}
