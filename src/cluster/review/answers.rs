//! Asking the API server for a review, and reusing its answer.

use std::{sync::Arc, time::Duration};

use kube::Resource;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    cluster::reader::{ApiRead, Overdue, Payload, ReadSettings, Reader, RequestClass, Requests},
    credentials::{ReadPurpose, Reading, StoreError},
    image::{Failure, Reason},
    support::Key,
    sync::{Priority, budget::Tenant},
};

const CAPACITY: u64 = 4 << 20;
/// A 403 is about the daemon and not the caller, so it is not remembered for long.
const MAX_DENIAL_TTL: Duration = Duration::from_secs(1);

/// Something to ask the API server about a caller.
pub trait Question: Send + Sync + 'static {
    type Review: Resource<DynamicType = ()> + Serialize + DeserializeOwned + Send + Sync;
    type Answer: Payload;

    /// What the daemon's RBAC needs for it.
    const VERB: &str = "create";

    /// `None` if only the answer can say.
    fn tenant(&self) -> Option<Tenant>;

    /// Whose share it waits in while it has no tenant.
    fn sender(&self) -> Tenant;

    fn review(&self) -> ReviewRequest<Self::Review>;

    /// `None` is a no.
    fn answer(&self, review: Self::Review) -> Option<Self::Answer>;
}

/// How to get the object that holds an answer.
pub enum ReviewRequest<R> {
    Create(R),
    /// By its name. That there is none is a no.
    Get(String),
}

/// A review that knows or allows the caller.
pub struct Yes<T> {
    pub value: T,
    /// It has expired, and is used only because the API server gives no answer.
    pub is_old: bool,
}

/// The answers to one kind of [`Question`].
pub struct Reviews<T: Payload> {
    requests: Arc<Requests>,
    /// A no is an absent value.
    answers: Arc<Reader<Key, T>>,
}

impl<T: Payload> Reviews<T> {
    pub fn new(requests: &Arc<Requests>, settings: ReadSettings) -> Self {
        let denial_ttl = settings.ttl.min(MAX_DENIAL_TTL);
        let answers =
            Reader::new(settings, denial_ttl, CAPACITY, requests.breaker(RequestClass::Review));
        Self { requests: requests.clone(), answers }
    }

    /// The last answer, whatever its age. It says only what is worth asking.
    pub fn was_yes(&self, key: &Key) -> Option<bool> {
        self.answers.was_present(key)
    }

    pub async fn get<Q: Question<Answer = T>>(
        &self,
        key: Key,
        question: impl FnOnce() -> Q,
    ) -> Result<Option<Yes<T>>, Failure> {
        let query = || {
            let requests = self.requests.clone();
            let question = Arc::new(question());
            ApiRead::new(question.tenant().unwrap_or(Tenant::of(())), move |last, overdue| {
                ask(requests.clone(), question.clone(), last, overdue)
            })
        };
        let purpose = ReadPurpose { reading: Reading::Reuse, priority: Priority::Foreground };
        let read = self.answers.get(&key, purpose, query).await;
        let cause = match (read.value, read.renewal_error) {
            (Ok(Some(value)), error) => return Ok(Some(Yes { value, is_old: error.is_some() })),
            (Ok(None), None) => return Ok(None),
            (_, Some(StoreError::Unavailable(cause)))
            | (Err(StoreError::Unavailable(cause)), _) => cause,
            (Err(StoreError::Overloaded(cause) | StoreError::TooLarge(cause)), _) => {
                return Err(Reason::Overloaded
                    .because(format!("imgmeta could not have the caller reviewed: {cause}")));
            }
            _ => format!(
                "the daemon's RBAC needs the verb {} on {}",
                Q::VERB,
                Q::Review::plural(&())
            ),
        };
        Err(Reason::ClusterUnavailable
            .because(format!("the API server could not review the caller: {cause}")))
    }
}

async fn ask<Q: Question>(
    requests: Arc<Requests>,
    question: Arc<Q>,
    last: Option<Q::Answer>,
    overdue: Overdue,
) -> Result<Option<Q::Answer>, StoreError> {
    let (class, tenant) = match question.tenant().or_else(|| last?.tenant()) {
        Some(tenant) => (RequestClass::Review, tenant),
        None => (RequestClass::FirstReview, question.sender()),
    };
    let path = Q::Review::url_path(&(), None);
    let done = match question.review() {
        ReviewRequest::Create(review) => {
            let done = requests.create(class, tenant, &path, review, &overdue).await?;
            Some(done.ok_or_else(|| StoreError::Unavailable("it answered 404".to_owned()))?)
        }
        ReviewRequest::Get(name) => {
            requests.get_in(class, tenant, &format!("{path}/{name}"), &overdue).await?
        }
    };
    Ok(done.and_then(|done| question.answer(done)))
}
