//! Asking the API server for a review, and reusing its answer.

use std::{sync::Arc, time::Duration};

use kube::Resource;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;

use crate::{
    cluster::reader::{ApiRead, Payload, Reader, Requests},
    credentials::{ReadPurpose, ReadSettings, Reading, StoreError},
    image::{Failure, Reason},
    support::Key,
    sync::{Priority, budget::Tenant},
};

const CAPACITY: u64 = 4 << 20;
const CONCURRENCY: usize = 32;
/// A 403 is about the daemon and not the caller, so it is not remembered for long.
const MAX_DENIAL_TTL: Duration = Duration::from_secs(1);

/// Something to ask the API server about a caller.
pub trait Question: Send + Sync + 'static {
    type Review: Resource<DynamicType = ()> + Serialize + DeserializeOwned + Send + Sync;
    type Answer: Payload;

    fn tenant(&self) -> Tenant;

    /// The object to create.
    fn review(&self) -> Self::Review;

    /// `None` is a no.
    fn answer(&self, review: Self::Review) -> Option<Self::Answer>;
}

/// A review that knows or allows the caller.
pub struct Yes<T> {
    pub value: T,
    /// It has expired, and is used only because the API server gives no answer.
    pub is_old: bool,
}

/// The answers to one kind of [`Question`].
pub struct Reviews<T: Payload> {
    asker: Arc<Asker>,
    /// A no is an absent value.
    answers: Arc<Reader<Key, T>>,
}

impl<T: Payload> Reviews<T> {
    pub fn new(requests: &Arc<Requests>, settings: ReadSettings) -> Self {
        let asker = Asker {
            requests: requests.clone(),
            renewals: Semaphore::new(CONCURRENCY),
            others: Semaphore::new(CONCURRENCY),
        };
        let denial_ttl = settings.ttl.min(MAX_DENIAL_TTL);
        let answers = Reader::new(settings, denial_ttl, CAPACITY, requests.breaker.clone());
        Self { asker: Arc::new(asker), answers }
    }

    pub async fn get<Q: Question<Answer = T>>(
        &self,
        key: Key,
        question: impl FnOnce() -> Q,
    ) -> Result<Option<Yes<T>>, Failure> {
        let query = || {
            let asker = self.asker.clone();
            let question = Arc::new(question());
            ApiRead::new(question.tenant(), move |last| {
                asker.clone().ask(question.clone(), last.is_some())
            })
        };
        let purpose = ReadPurpose { reading: Reading::Reuse, priority: Priority::Foreground };
        let read = self.answers.get(&key, purpose, query).await;
        let cause = match (read.value, read.renewal_error) {
            (Ok(Some(value)), error) => return Ok(Some(Yes { value, is_old: error.is_some() })),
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
    requests: Arc<Requests>,
    /// Renewing a yes has permits of its own, so that a flood of bad tokens shuts out no known caller.
    renewals: Semaphore,
    others: Semaphore,
}

impl Asker {
    async fn ask<Q: Question>(
        self: Arc<Self>,
        question: Arc<Q>,
        is_renewal: bool,
    ) -> Result<Option<Q::Answer>, StoreError> {
        let permits = if is_renewal { &self.renewals } else { &self.others };
        let _permit = permits.acquire().await;
        let path = Q::Review::url_path(&(), None);
        let done = self.requests.create(&path, &question.review()).await?;
        let done = done.ok_or_else(|| StoreError::Unavailable("it answered 404".to_owned()))?;
        Ok(question.answer(done))
    }
}
