//! Asking the API server for a review, and reusing its answer.

use std::{sync::Arc, time::Duration};

use kube::{Client, Resource};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;

use crate::{
    cluster::{Cluster, store::Reads},
    credentials::{Held, Patience, ReadCache, ReadSettings, Source, StoreError, Wish},
    image::{Failure, Reason},
    support::Key,
    sync::budget::Tenant,
};

const CAPACITY: u64 = 4 << 20;
const CONCURRENCY: usize = 32;

pub trait Question: Send + Sync + 'static {
    type Review: Resource<DynamicType = ()> + Serialize + DeserializeOwned + Send + Sync;
    type Answer: Held;

    fn tenant(&self) -> Tenant;

    /// The object to create.
    fn review(&self) -> Self::Review;

    /// `None` is a no.
    fn answer(&self, review: Self::Review) -> Option<Self::Answer>;
}

pub struct Yes<T> {
    pub value: T,
    /// It has lapsed, and stands only because the API server gives no answer.
    pub is_old: bool,
}

pub struct Reviews<T> {
    asker: Arc<Asker>,
    ttl: Duration,
    /// A no is an absent value.
    answers: Arc<ReadCache<Key, T>>,
}

impl<T: Held> Reviews<T> {
    pub fn new(cluster: &Cluster, settings: ReadSettings) -> Self {
        let asker = Asker {
            client: cluster.client.clone(),
            reads: cluster.reads.clone(),
            renewal_slots: Semaphore::new(CONCURRENCY),
            other_slots: Semaphore::new(CONCURRENCY),
        };
        let answers = ReadCache::new(settings, cluster.reads.breaker.clone(), CAPACITY);
        Self { asker: Arc::new(asker), ttl: settings.ttl, answers }
    }

    pub async fn get<Q: Question<Answer = T>>(
        &self,
        key: Key,
        question: impl FnOnce() -> Q,
    ) -> Result<Option<Yes<T>>, Failure> {
        let source = || {
            let (asker, question) = (self.asker.clone(), Arc::new(question()));
            Source::new(question.tenant(), move |last| {
                asker.clone().ask(question.clone(), last.is_some())
            })
        };
        // A 403 is about the daemon and not the caller, so it is not remembered for long.
        let is_forbidden = self.answers.last(&key).is_some_and(|last| last.value.is_err());
        let max_age = if is_forbidden { self.ttl.min(Duration::from_secs(1)) } else { self.ttl };
        let wish = Wish { max_age, patience: Patience::Short, is_callers: true };
        let read = self.answers.get(key, wish, source).await;
        let cause = match (read.value, read.doubt) {
            (Ok(Some(value)), doubt) => return Ok(Some(Yes { value, is_old: doubt.is_some() })),
            (Ok(None), None) => return Ok(None),
            (_, Some(StoreError::Unavailable(cause)))
            | (Err(StoreError::Unavailable(cause)), _) => cause,
            _ => format!("the daemon's RBAC needs the verb create on {}", Q::Review::plural(&())),
        };
        Err(Reason::ClusterUnavailable
            .because(format!("the API server could not review the caller: {cause}")))
    }
}

struct Asker {
    client: Client,
    reads: Reads,
    /// Renewing a yes has slots of its own, so that a flood of bad tokens shuts out no known caller.
    renewal_slots: Semaphore,
    other_slots: Semaphore,
}

impl Asker {
    async fn ask<Q: Question>(
        self: Arc<Self>,
        question: Arc<Q>,
        is_renewal: bool,
    ) -> Result<Option<Q::Answer>, StoreError> {
        let slots = if is_renewal { &self.renewal_slots } else { &self.other_slots };
        let _slot = slots.acquire().await;
        let path = Q::Review::url_path(&(), None);
        let done = self.reads.create(&self.client, &path, &question.review()).await?;
        let done = done.ok_or_else(|| StoreError::Unavailable("it answered 404".to_owned()))?;
        Ok(question.answer(done))
    }
}
