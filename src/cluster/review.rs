//! Who a caller is and what it may do, by the API server's word. Any doubt is a refusal.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use moka::sync::Cache;
use tokio::{sync::Semaphore, time::Instant};

use super::{Cluster, store::describe};
use crate::{
    model::{Failure, Reason},
    support::{Key, Secret, SingleFlight, bounded_cache, excerpt},
};

const API_GROUP: &str = "imgmeta";
const CAPACITY: u64 = 4 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);
const CONCURRENCY: usize = 32;
/// How long after its answer has lapsed that a caller still counts as known.
const MEMORY: Duration = Duration::from_secs(600);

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
    client: Client,
    users: Arc<Reviews<Option<Arc<User>>>>,
    decisions: Arc<Reviews<bool>>,
}

impl Reviewer {
    pub fn new(cluster: &Cluster, ttl: Duration) -> Self {
        Self {
            client: cluster.client.clone(),
            users: Reviews::new("tokenreviews", ttl, Option::is_some),
            decisions: Reviews::new("subjectaccessreviews", ttl, |allowed| *allowed),
        }
    }

    pub async fn authenticate(&self, token: &Secret, audience: &str) -> Result<Arc<User>, Failure> {
        let review = || {
            let (api, audience) =
                (Api::<TokenReview>::all(self.client.clone()), audience.to_owned());
            let token = String::from_utf8_lossy(token.expose()).into_owned();
            let spec =
                TokenReviewSpec { audiences: Some(vec![audience.clone()]), token: token.into() };
            async move {
                let status = api
                    .create(&PostParams::default(), &TokenReview { spec, ..Default::default() })
                    .await?
                    .status;
                // An authenticator that knows nothing of audiences accepts the token and lists none.
                let status = status.filter(|status| {
                    status.authenticated == Some(true)
                        && status.audiences.iter().flatten().any(|a| *a == audience)
                });
                Ok(status.and_then(|status| status.user).and_then(|user| {
                    Some(Arc::new(User {
                        name: user.username?,
                        groups: user.groups.unwrap_or_default(),
                        uid: user.uid,
                        extra: user.extra,
                    }))
                }))
            }
        };
        let user = self.users.get(Key::of(&[token.expose(), audience.as_bytes()]), review).await?;
        user.ok_or_else(|| {
            Reason::CallerUnknown.because(format!(
                "the token is invalid, expired or not for the audience {audience}"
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
            let api = Api::<SubjectAccessReview>::all(self.client.clone());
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
            async move {
                let review = api
                    .create(
                        &PostParams::default(),
                        &SubjectAccessReview { spec, ..Default::default() },
                    )
                    .await?;
                Ok(review.status.is_some_and(|status| status.allowed))
            }
        };
        let key = Key::of(&[format!("{user:?}{permission:?}{namespace:?}").as_bytes()]);
        if self.decisions.get(key, review).await? {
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

/// Answers are reused for `ttl`. Failures never are, and no answer outlives `ttl` in an outage.
struct Reviews<T> {
    resource: &'static str,
    ttl: Duration,
    answers: Cache<Key, (Instant, T)>,
    flights: SingleFlight<Key, Result<T, Failure>>,
    is_yes: fn(&T) -> bool,
    /// Renewing a yes has slots of its own, so that a flood of bad tokens shuts out no known caller.
    renewal_slots: Semaphore,
    other_slots: Semaphore,
}

impl<T: Clone + Send + Sync + 'static> Reviews<T> {
    fn new(resource: &'static str, ttl: Duration, is_yes: fn(&T) -> bool) -> Arc<Self> {
        let answers = bounded_cache(CAPACITY, |_| 256).time_to_live(ttl + MEMORY).build();
        Arc::new(Self {
            resource,
            ttl,
            answers,
            flights: SingleFlight::default(),
            is_yes,
            renewal_slots: Semaphore::new(CONCURRENCY),
            other_slots: Semaphore::new(CONCURRENCY),
        })
    }

    async fn get<F>(self: &Arc<Self>, key: Key, review: impl FnOnce() -> F) -> Result<T, Failure>
    where
        F: Future<Output = kube::Result<T>> + Send + 'static,
    {
        if let Some(answer) = self.current(&key) {
            return Ok(answer);
        }
        let mut ticket = self.flights.join(key, || self.clone().run(key, review()));
        ticket.wait().await.unwrap_or_else(|| Err(Failure::stopping()))
    }

    fn current(&self, key: &Key) -> Option<T> {
        let (asked_at, answer) = self.answers.get(key)?;
        (asked_at.elapsed() < self.ttl).then_some(answer)
    }

    async fn run(
        self: Arc<Self>,
        key: Key,
        review: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Failure> {
        // Another review may have landed between the caller's look and this task's start.
        if let Some(answer) = self.current(&key) {
            return Ok(answer);
        }
        let asked_at = Instant::now();
        let in_slot = async {
            let is_renewal =
                self.answers.get(&key).is_some_and(|(_, answer)| (self.is_yes)(&answer));
            let _slot =
                if is_renewal { &self.renewal_slots } else { &self.other_slots }.acquire().await;
            review.await
        };
        let cause = match tokio::time::timeout(TIMEOUT, in_slot).await {
            Ok(Ok(answer)) => {
                self.answers.insert(key, (asked_at, answer.clone()));
                return Ok(answer);
            }
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
                format!("the daemon's RBAC needs the verb create on {}", self.resource)
            }
            Ok(Err(error)) => describe(&error),
            Err(_) => format!("no answer within {TIMEOUT:?}"),
        };
        Err(Reason::ClusterUnavailable
            .because(format!("the API server could not review the caller: {cause}")))
    }
}
