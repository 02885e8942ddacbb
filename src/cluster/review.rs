//! Who a caller is and what it may do, by the API server's word. In an outage its last yes stands.

mod answers;
mod search;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};

use self::{
    answers::{Question, Reviews},
    search::Search,
};
use super::Cluster;
use crate::{
    credentials::{Claims, Held, ReadSettings},
    image::{Failure, Reason},
    support::{Key, Secret, bounded_cache, excerpt},
    sync::budget::Tenant,
};

const API_GROUP: &str = "imgmeta";
const SEARCHES_CAPACITY: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct User {
    pub name: String,
    pub groups: Vec<String>,
    pub uid: Option<String>,
    pub extra: Option<BTreeMap<String, Vec<String>>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Permission {
    pub verb: &'static str,
    pub resource: &'static str,
}

impl Permission {
    pub const GET_IMAGES: Self = Self { verb: "get", resource: "images" };
    pub const INVALIDATE_IMAGES: Self = Self { verb: "invalidate", resource: "images" };
    pub const LIST_BINDINGS: Self = Self { verb: "list", resource: "bindings" };
    pub const WATCH_BINDINGS: Self = Self { verb: "watch", resource: "bindings" };
    pub const GET_METRICS: Self = Self { verb: "get", resource: "metrics" };
}

impl User {
    /// A namespace can make any number of ServiceAccounts, so they count as one.
    pub fn tenant(&self) -> Tenant {
        Tenant::of(self.namespace().unwrap_or(&self.name))
    }

    /// `None` unless it is a ServiceAccount.
    fn namespace(&self) -> Option<&str> {
        self.name.strip_prefix("system:serviceaccount:")?.split(':').next()
    }
}

/// Its token is held beside it, to be reviewed again.
impl Held for Arc<User> {
    fn weight(&self) -> usize {
        2048
    }

    fn tenant(&self) -> Option<Tenant> {
        Some(User::tenant(self))
    }
}

#[derive(Clone)]
struct Allowed;

impl Held for Allowed {
    fn weight(&self) -> usize {
        128
    }
}

pub struct Reviewer {
    cluster: Arc<Cluster>,
    users: Reviews<Arc<User>>,
    decisions: Reviews<Allowed>,
    /// Where to ask first. Only `decisions` allows anything.
    searches: moka::sync::Cache<Key, Search>,
}

impl Reviewer {
    pub fn new(cluster: &Arc<Cluster>, settings: ReadSettings) -> Self {
        Self {
            cluster: cluster.clone(),
            users: Reviews::new(cluster, settings),
            decisions: Reviews::new(cluster, settings),
            searches: bounded_cache(SEARCHES_CAPACITY, |_| size_of::<Search>()).build(),
        }
    }

    /// The token must be for one of `audiences`.
    pub async fn authenticate_any(
        &self,
        token: &Secret,
        audiences: &[String],
    ) -> Result<Arc<User>, Failure> {
        let question = || OfToken { token: token.clone(), audiences: audiences.to_vec() };
        let parts = [token.expose()].into_iter().chain(audiences.iter().map(String::as_bytes));
        let answer = self.users.get(Key::of(&Vec::from_iter(parts)), question).await?;
        let has_expired = || {
            Claims::of(token.expose()).and_then(|claims| claims.time_left()) == Some(Duration::ZERO)
        };
        answer.filter(|yes| !(yes.is_old && has_expired())).map(|yes| yes.value).ok_or_else(|| {
            Reason::CallerUnknown.because(format!(
                "the token is invalid, expired or not for the audience {}",
                audiences.join(" or ")
            ))
        })
    }

    /// `None` asks about every namespace at once.
    pub async fn authorize(
        &self,
        user: &Arc<User>,
        permission: Permission,
        namespace: Option<&str>,
    ) -> Result<(), Failure> {
        if self.allows(user, permission, namespace).await? {
            return Ok(());
        }
        let Permission { verb, resource } = permission;
        let place = namespace.map_or("across the cluster".to_owned(), |namespace| {
            format!("in namespace {namespace}")
        });
        Err(Reason::NamespaceNotAllowed.because(format!(
            "{} needs the verb {verb} on {resource} of the API group {API_GROUP} {place}",
            excerpt(&user.name)
        )))
    }

    async fn allows(
        &self,
        user: &Arc<User>,
        permission: Permission,
        namespace: Option<&str>,
    ) -> Result<bool, Failure> {
        let question =
            || OfAccess { user: user.clone(), permission, namespace: namespace.map(str::to_owned) };
        let key = Key::of(&[format!("{user:?}{permission:?}{namespace:?}").as_bytes()]);
        Ok(self.decisions.get(key, question).await?.is_some())
    }
}

struct OfToken {
    token: Secret,
    audiences: Vec<String>,
}

impl Question for OfToken {
    type Review = TokenReview;
    type Answer = Arc<User>;

    /// Whose token it is, only the answer can say.
    fn tenant(&self) -> Tenant {
        Tenant::of(())
    }

    fn review(&self) -> TokenReview {
        let token = Some(String::from_utf8_lossy(self.token.expose()).into_owned());
        let spec = TokenReviewSpec { audiences: Some(self.audiences.clone()), token };
        TokenReview { spec, ..Default::default() }
    }

    fn answer(&self, review: TokenReview) -> Option<Arc<User>> {
        // An authenticator that knows nothing of audiences accepts the token and lists none.
        let status = review.status.filter(|status| {
            status.authenticated == Some(true)
                && status.audiences.iter().flatten().any(|it| self.audiences.contains(it))
        });
        let user = status?.user?;
        Some(Arc::new(User {
            name: user.username?,
            groups: user.groups.unwrap_or_default(),
            uid: user.uid,
            extra: user.extra,
        }))
    }
}

struct OfAccess {
    user: Arc<User>,
    permission: Permission,
    namespace: Option<String>,
}

impl Question for OfAccess {
    type Review = SubjectAccessReview;
    type Answer = Allowed;

    fn tenant(&self) -> Tenant {
        User::tenant(&self.user)
    }

    fn review(&self) -> SubjectAccessReview {
        let Self { user, permission, namespace } = self;
        let spec = SubjectAccessReviewSpec {
            user: Some(user.name.clone()),
            groups: Some(user.groups.clone()),
            uid: user.uid.clone(),
            extra: user.extra.clone(),
            resource_attributes: Some(ResourceAttributes {
                group: Some(API_GROUP.to_owned()),
                resource: Some(permission.resource.to_owned()),
                verb: Some(permission.verb.to_owned()),
                namespace: namespace.clone(),
                ..Default::default()
            }),
            ..Default::default()
        };
        SubjectAccessReview { spec, ..Default::default() }
    }

    fn answer(&self, review: SubjectAccessReview) -> Option<Allowed> {
        review.status?.allowed.then_some(Allowed)
    }
}
