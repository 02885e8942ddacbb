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
    image::{Failure, Reason},
    support::Secret,
    sync::budget::Tenant,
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
    /// Verified when the connection opened.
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
        let proof = match bearer_token(headers) {
            Some(token) if !authentication.token_audiences.is_empty() => {
                Proof::Token(Secret::new(token))
            }
            _ => connection.clone(),
        };
        Self::Remote(authentication.clone(), proof)
    }

    pub fn principal(&self) -> Principal {
        match self {
            Self::Local => Principal::Local,
            Self::Remote(..) => Principal::Remote,
        }
    }

    /// Gives whose share of the limits its calls take. A local caller has no share to keep to.
    pub async fn authenticate(&self) -> Result<Option<Tenant>, Failure> {
        let Self::Remote(authentication, proof) = self else { return Ok(None) };
        Ok(Some(Box::pin(authentication.user(proof)).await?.tenant()))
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

    /// For a call that names no namespace. Every pod can get a token, so that alone is not enough.
    pub async fn authorize_anywhere(&self, permission: Permission) -> Result<(), Failure> {
        let Self::Remote(authentication, proof) = self else { return Ok(()) };
        Box::pin(async {
            let user = authentication.user(proof).await?;
            match &authentication.reviewer {
                Some(reviewer) => reviewer.authorize_anywhere(&user, permission).await,
                // Without a cluster there are no roles, and the operator's CA decides who may call.
                None => Ok(()),
            }
        })
        .await
    }

    /// Whether it may read the metrics that tell of tenants.
    pub async fn authorize_scrape(&self) -> Result<(), Failure> {
        self.authorize(Permission::GET_METRICS, None).await
    }
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let token = token.trim();
    if scheme.eq_ignore_ascii_case("bearer") && !token.is_empty() { Some(token) } else { None }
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
            (_, _, []) => Err(Reason::CallerUnknown.because(
                "present a current client certificate from a trusted CA, with a common name",
            )),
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
