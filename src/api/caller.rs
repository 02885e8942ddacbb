//! Who is calling, and whether it may name a namespace.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use http::{HeaderMap, header::AUTHORIZATION};
use tokio::time::{sleep, timeout};
use x509_cert::{
    Certificate,
    der::{Decode, oid::db::rfc4519},
};

use super::{Arrival, Port};
use crate::{
    cluster::{Permission, Reviewer, User},
    credentials::{Authority, Principal},
    image::{Failure, Reason},
    support::{Secret, bounded_cache},
    sync::budget::Tenant,
};

/// How long an authorised call vouches for its user's later ones, until they too are checked.
const KNOWN_FOR: Duration = Duration::from_secs(600);
const KNOWN_USERS_CAPACITY: u64 = 1 << 20;
/// How long a user's other calls get to be authorised, where the search for a role is slow or fails.
const ROLE_TIMEOUT: Duration = Duration::from_millis(500);

/// How the callers of a listener prove themselves.
pub struct Authentication {
    /// `None` without a cluster, where a certificate still names a caller.
    pub reviewer: Option<Reviewer>,
    /// Empty if tokens are not accepted.
    pub token_audiences: Vec<String>,
    /// The users that were lately allowed something. It opens no access, only a share of memory.
    known: moka::sync::Cache<Tenant, ()>,
}

/// The right to let callers in unchecked. Only the wiring has one, since it takes an [`Authority`].
pub struct Trust(());

/// How one listener tells who is calling. Its transport can use this, but not change it.
#[derive(Clone)]
pub struct CallerPolicy {
    /// `None` trusts every caller.
    authentication: Option<Arc<Authentication>>,
}

/// Who is calling, as far as a listener or a shared token can say.
///
/// A call authenticates its caller once. A copy has not been authenticated, so a stream, which
/// keeps a copy, checks the proof again on every poll.
pub struct Caller {
    kind: CallerKind,
    /// What [`Caller::authenticate_once`] found.
    user: Option<Arc<User>>,
    /// The request that it sent. `None` for a copy, and without a transport.
    arrival: Option<Arrival>,
    /// It has a right to be here. Every pod can get a token, so a user also needs some role.
    is_proven: AtomicBool,
}

#[derive(Clone)]
enum CallerKind {
    /// Trusted with every namespace: a container of the daemon's own pod, or the API server.
    Local,
    Remote(Arc<Authentication>, Proof),
    /// It holds a shared token, which opens the token's own path and no operation of the API.
    TokenHolder,
}

/// What a remote caller presents to show who it is.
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

impl Trust {
    pub fn new(_: &Authority) -> Self {
        Self(())
    }
}

impl CallerPolicy {
    /// `authentication` is `None` for a listener that only the daemon's own pod can reach.
    pub fn new(_: &Trust, authentication: Option<Arc<Authentication>>) -> Self {
        Self { authentication }
    }

    /// The pool for the listener's new connections, if it is at `port`.
    pub fn port(&self, port: Port) -> Port {
        if self.authentication.is_some() { port } else { Port::Local }
    }

    /// A token in `headers` counts before what the connection proved.
    pub fn caller(&self, headers: &HeaderMap, connection: &Proof, arrival: Arrival) -> Caller {
        let arrival = Some(arrival);
        let Some(authentication) = &self.authentication else {
            return Caller { arrival, ..Caller::of(CallerKind::Local) };
        };
        let proof = match bearer_token(headers) {
            Some(token) if !authentication.token_audiences.is_empty() => {
                Proof::Token(Secret::new(token))
            }
            _ => connection.clone(),
        };
        Caller { arrival, ..Caller::remote(authentication.clone(), proof) }
    }
}

impl Clone for Caller {
    fn clone(&self) -> Self {
        Self::of(self.kind.clone())
    }
}

impl Caller {
    fn of(kind: CallerKind) -> Self {
        Self { kind, user: None, arrival: None, is_proven: AtomicBool::new(false) }
    }

    pub fn local(_: &Trust) -> Self {
        Self::of(CallerKind::Local)
    }

    pub fn remote(authentication: Arc<Authentication>, proof: Proof) -> Self {
        Self::of(CallerKind::Remote(authentication, proof))
    }

    pub(super) fn token_holder() -> Self {
        Self::of(CallerKind::TokenHolder)
    }

    /// For a request that turns out to hold a shared token.
    pub fn replaced_by(self, holder: Self) -> Self {
        Self { arrival: self.arrival, ..holder }
    }

    /// Counts `bytes` against the caller's connection, for a call that cannot be begun yet.
    pub fn hold(&self, bytes: usize) {
        if let Some(arrival) = &self.arrival {
            arrival.hold(bytes);
        }
    }

    pub fn is_local(&self) -> bool {
        matches!(self.kind, CallerKind::Local)
    }

    /// Whether it has to prove itself, and presents nothing.
    pub fn lacks_proof(&self) -> bool {
        matches!(self.kind, CallerKind::Remote(_, Proof::None))
    }

    pub fn principal(&self) -> Principal {
        if self.is_local() { Principal::Local } else { Principal::Remote }
    }

    /// Checks the proof for the whole of one call, and gives whose share of the limits that takes.
    /// A local caller has no share to keep to.
    pub(super) async fn authenticate_once(&mut self) -> Result<Option<Tenant>, Failure> {
        let tenant = match &self.kind {
            CallerKind::Local => None,
            CallerKind::TokenHolder => Some(Tenant::of(Port::Http)),
            CallerKind::Remote(authentication, proof) => {
                // Or a stranger could pile up requests while its token is reviewed.
                let _pause = self.arrival.as_ref().map(Arrival::pause);
                let user = Box::pin(authentication.user(proof, self.sender())).await?;
                Some(self.user.insert(user).tenant())
            }
        };
        if let Some(arrival) = &self.arrival
            && self.is_known()
        {
            *self.is_proven.get_mut() = true;
            arrival.prove(tenant.unwrap_or(Tenant::of(Port::Local)));
            arrival.hand_to_budget();
        }
        Ok(tenant)
    }

    /// Stands for the address that the request came from.
    fn sender(&self) -> Tenant {
        self.arrival.as_ref().map_or_else(|| Tenant::of(()), Arrival::sender)
    }

    /// Whether an authenticated caller needs no review to be given a share.
    fn is_known(&self) -> bool {
        let (CallerKind::Remote(authentication, _), Some(user)) = (&self.kind, &self.user) else {
            return true;
        };
        authentication.reviewer.is_none()
            || authentication.known.contains_key(&Tenant::of(&user.name))
    }

    /// Follows each review that allows the user something.
    fn note_allowed(&self, user: &User) {
        if let (CallerKind::Remote(authentication, _), Some(arrival)) = (&self.kind, &self.arrival)
            && !self.is_proven.swap(true, Ordering::Relaxed)
        {
            authentication.known.insert(Tenant::of(&user.name), ());
            arrival.prove(user.tenant());
        }
    }

    /// Whether the connection takes on `bytes` of the request, in place of the budget.
    ///
    /// Only the request says which namespace to review, so a user that has yet to be allowed anything
    /// gets that little. To send more, it must first be found to have a role somewhere.
    pub(super) async fn is_carried(&self, bytes: usize) -> Result<bool, Failure> {
        let Some(arrival) = &self.arrival else { return Ok(false) };
        if self.is_proven.load(Ordering::Relaxed) {
            return Ok(false);
        }
        if arrival.try_hold(bytes) {
            return Ok(true);
        }
        Box::pin(self.find_role(arrival)).await.map(|()| false)
    }

    /// The search cannot find every role, so another call of the user's that is allowed will do too.
    async fn find_role(&self, arrival: &Arrival) -> Result<(), Failure> {
        let search = async {
            let mut search = pin!(self.authorize_anywhere(Permission::GET_IMAGES));
            let pause = arrival.pause();
            let prompt = timeout(ROLE_TIMEOUT, &mut search).await;
            drop(pause);
            let found = match prompt {
                Ok(found) => found,
                Err(_) => search.await,
            };
            if found.is_err() {
                sleep(ROLE_TIMEOUT).await;
            }
            found
        };
        let known = async {
            while !self.is_known() {
                sleep(ROLE_TIMEOUT / 10).await;
            }
        };
        tokio::select! {
            biased;
            () = known => Ok(()),
            found = search => found,
        }
    }

    /// Passes for any caller that the API knows, whatever it may do.
    pub async fn authenticate(&self) -> Result<(), Failure> {
        self.to_review().await.map(drop)
    }

    /// Whose access is to be reviewed, and by what. `None` for a local caller, which needs no review.
    async fn to_review(&self) -> Result<Option<(Arc<User>, Option<&Reviewer>)>, Failure> {
        let (authentication, proof) = match &self.kind {
            CallerKind::Local => return Ok(None),
            CallerKind::Remote(authentication, proof) => (authentication, proof),
            CallerKind::TokenHolder => {
                return Err(Reason::CallerUnknown.because("a shared token opens only its own path"));
            }
        };
        let user = match &self.user {
            Some(user) => user.clone(),
            None => Box::pin(authentication.user(proof, self.sender())).await?,
        };
        Ok(Some((user, authentication.reviewer.as_ref())))
    }

    /// `None` asks about every namespace at once.
    pub async fn authorize(
        &self,
        permission: Permission,
        namespace: Option<&str>,
    ) -> Result<(), Failure> {
        let Some((user, reviewer)) = self.to_review().await? else { return Ok(()) };
        let reviewer = reviewer.ok_or_else(|| {
            Reason::NoCluster.because("without a cluster, a caller's access cannot be reviewed")
        })?;
        Box::pin(reviewer.authorize(&user, permission, namespace)).await?;
        self.note_allowed(&user);
        Ok(())
    }

    /// For a call that names no namespace. Every pod can get a token, so that alone is not enough.
    pub async fn authorize_anywhere(&self, permission: Permission) -> Result<(), Failure> {
        let Some((user, reviewer)) = self.to_review().await? else { return Ok(()) };
        // Without a cluster there are no roles, and the operator's CA decides who may call.
        let Some(reviewer) = reviewer else { return Ok(()) };
        Box::pin(reviewer.authorize_anywhere(&user, permission)).await?;
        self.note_allowed(&user);
        Ok(())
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
        let known = bounded_cache(KNOWN_USERS_CAPACITY, |()| 0).time_to_live(KNOWN_FOR).build();
        Arc::new(Self { reviewer, token_audiences, known })
    }

    async fn user(&self, proof: &Proof, sender: Tenant) -> Result<Arc<User>, Failure> {
        match (proof, &self.reviewer, &self.token_audiences[..]) {
            (Proof::Token(token), Some(reviewer), audiences @ [_, ..]) => {
                reviewer.authenticate_any(token, audiences, sender).await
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
