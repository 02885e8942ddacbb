//! Who a caller is and what it may do, by the API server's word. In an outage its last yes stands.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Client, Resource};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;

use super::{Cluster, store::Reads};
use crate::{
    credentials::{Claims, Lifetimes, Patience, ReadCache, StoreError},
    model::{Failure, Reason},
    support::{Key, Secret, excerpt},
};

const API_GROUP: &str = "imgmeta";
const CAPACITY: u64 = 4 << 20;
const CONCURRENCY: usize = 32;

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
}

pub struct Reviewer {
    users: Reviews<Arc<User>>,
    decisions: Reviews<()>,
}

impl Reviewer {
    /// Answers are reused for `ttl`.
    pub fn new(cluster: &Cluster, ttl: Duration) -> Self {
        Self::on(&cluster.client, &cluster.reads, Lifetimes { ttl, max_stale: Duration::ZERO })
    }

    /// How long a yes stands while the API server gives no answer.
    pub fn with_max_stale(self, max_stale: Duration) -> Self {
        let Reviews { client, reads, ttl, .. } = &self.users;
        Self::on(client, reads, Lifetimes { ttl: *ttl, max_stale })
    }

    fn on(client: &Client, reads: &Reads, lifetimes: Lifetimes) -> Self {
        Self {
            users: Reviews::new(client, reads, lifetimes),
            decisions: Reviews::new(client, reads, lifetimes),
        }
    }

    /// The token must be for one of `audiences`.
    pub async fn authenticate_any(
        &self,
        token: &Secret,
        audiences: &[String],
    ) -> Result<Arc<User>, Failure> {
        let review = || {
            let token = String::from_utf8_lossy(token.expose()).into_owned();
            let spec = TokenReviewSpec { audiences: Some(audiences.to_vec()), token: token.into() };
            let wanted = audiences.to_vec();
            (TokenReview { spec, ..Default::default() }, move |done| user_of(done, &wanted))
        };
        let parts = [token.expose()].into_iter().chain(audiences.iter().map(String::as_bytes));
        let answer = self.users.get(Key::of(&Vec::from_iter(parts)), review).await?;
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
        user: &User,
        permission: Permission,
        namespace: Option<&str>,
    ) -> Result<(), Failure> {
        let Permission { verb, resource } = permission;
        let review = || {
            let spec = SubjectAccessReviewSpec {
                user: Some(user.name.clone()),
                groups: Some(user.groups.clone()),
                uid: user.uid.clone(),
                extra: user.extra.clone(),
                resource_attributes: Some(ResourceAttributes {
                    group: Some(API_GROUP.to_owned()),
                    resource: Some(resource.to_owned()),
                    verb: Some(verb.to_owned()),
                    namespace: namespace.map(str::to_owned),
                    ..Default::default()
                }),
                ..Default::default()
            };
            let allows = |done: SubjectAccessReview| done.status?.allowed.then_some(());
            (SubjectAccessReview { spec, ..Default::default() }, allows)
        };
        let key = Key::of(&[format!("{user:?}{permission:?}{namespace:?}").as_bytes()]);
        if self.decisions.get(key, review).await?.is_some() {
            return Ok(());
        }
        let place = namespace.map_or("across the cluster".to_owned(), |namespace| {
            format!("in namespace {namespace}")
        });
        Err(Reason::NamespaceNotAllowed.because(format!(
            "{} needs the verb {verb} on {resource} of the API group {API_GROUP} {place}",
            excerpt(&user.name)
        )))
    }
}

fn user_of(review: TokenReview, audiences: &[String]) -> Option<Arc<User>> {
    // An authenticator that knows nothing of audiences accepts the token and lists none.
    let status = review.status.filter(|status| {
        status.authenticated == Some(true)
            && status.audiences.iter().flatten().any(|audience| audiences.contains(audience))
    });
    let user = status?.user?;
    Some(Arc::new(User {
        name: user.username?,
        groups: user.groups.unwrap_or_default(),
        uid: user.uid,
        extra: user.extra,
    }))
}

struct Reviews<T> {
    client: Client,
    reads: Reads,
    ttl: Duration,
    /// A no is an absent value.
    answers: Arc<ReadCache<Key, T>>,
    /// Renewing a yes has slots of its own, so that a flood of bad tokens shuts out no known caller.
    renewal_slots: Arc<Semaphore>,
    other_slots: Arc<Semaphore>,
}

struct Yes<T> {
    value: T,
    /// It has lapsed, and stands only because the API server gives no answer.
    is_old: bool,
}

impl<T: Clone + Send + Sync + 'static> Reviews<T> {
    fn new(client: &Client, reads: &Reads, lifetimes: Lifetimes) -> Self {
        Self {
            client: client.clone(),
            reads: reads.clone(),
            ttl: lifetimes.ttl,
            answers: ReadCache::new(lifetimes, reads.silence.clone(), CAPACITY, |_| 256),
            renewal_slots: Arc::new(Semaphore::new(CONCURRENCY)),
            other_slots: Arc::new(Semaphore::new(CONCURRENCY)),
        }
    }

    /// `review` gives the object to create, and the way to read the answer.
    async fn get<R, J>(
        &self,
        key: Key,
        review: impl Fn() -> (R, J),
    ) -> Result<Option<Yes<T>>, Failure>
    where
        R: Resource<DynamicType = ()> + Serialize + DeserializeOwned + Send + Sync + 'static,
        J: FnOnce(R) -> Option<T> + Send + 'static,
    {
        let ask = |last: Option<T>| {
            let slots =
                if last.is_some() { &self.renewal_slots } else { &self.other_slots }.clone();
            let (client, reads, (object, judge)) =
                (self.client.clone(), self.reads.clone(), review());
            async move {
                let _slot = slots.acquire().await;
                let done = reads.create(&client, &R::url_path(&(), None), &object).await?;
                done.map(judge).ok_or_else(|| StoreError::Unavailable("it answered 404".to_owned()))
            }
        };
        // A 403 is about the daemon and not the caller, so it is not remembered for long.
        let is_forbidden = self.answers.last(&key).is_some_and(|last| last.value.is_err());
        let max_age = if is_forbidden { self.ttl.min(Duration::from_secs(1)) } else { self.ttl };
        let read = self.answers.get(key, max_age, Patience::Short, ask).await;
        let cause = match (read.value, read.doubt) {
            (Ok(Some(value)), doubt) => return Ok(Some(Yes { value, is_old: doubt.is_some() })),
            (Ok(None), None) => return Ok(None),
            (_, Some(StoreError::Unavailable(cause)))
            | (Err(StoreError::Unavailable(cause)), _) => cause,
            _ => format!("the daemon's RBAC needs the verb create on {}", R::plural(&())),
        };
        Err(Reason::ClusterUnavailable
            .because(format!("the API server could not review the caller: {cause}")))
    }
}
