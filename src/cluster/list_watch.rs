//! The requests of a list and a watch. kube's own watcher begins a list again after any error, and
//! drops the `Retry-After` header.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use kube::{
    Resource,
    api::{DynamicObject, ListParams, ObjectMeta, WatchEvent, WatchParams},
    client::Body,
    core::watch::Bookmark,
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Kind,
    connect::login_failure,
    object::Watched,
    split::{Head, NotObjects, RawObject, Splitter},
    untracked::Untracked,
};
use crate::{
    support::{retry_after, root_cause},
    sync::{Capacity, FairQueue, Priority},
};

pub const WATCH_SECONDS: u32 = 60;
/// The API server ends a streaming list after this long, even in the middle.
const STREAMING_LIST_SECONDS: u32 = 600;
const PAGE_SIZE: u32 = 250;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// A watch needs a permit to buffer more of one object than this. A real Pod is some 10 KiB.
const LARGE_OBJECT_BYTES: usize = 128 << 10;
/// Those permits, for all watches together.
pub const LARGE_OBJECTS: Capacity = Capacity::new(2, 1);

/// Lists and watches one kind, and decodes its objects one at a time.
pub struct ListWatch {
    client: kube::Client,
    request: kube::core::Request,
    selector: Option<String>,
    kind: Kind,
    large_objects: Arc<FairQueue<Kind>>,
}

/// An object of a list or an event.
pub enum ListedObject<O> {
    Whole(O),
    /// With only its names and version.
    Untracked(Box<ObjectMeta>, Untracked),
}

impl<O: Watched> ListedObject<O> {
    pub fn meta(&self) -> &ObjectMeta {
        match self {
            Self::Whole(object) => object.meta(),
            Self::Untracked(metadata, _) => metadata,
        }
    }
}

/// What a watch delivers next.
pub type NextEvent<O> = Result<WatchEvent<ListedObject<O>>, WatchError>;

#[derive(Deserialize)]
struct PageEnvelope {
    metadata: PageMetadata,
}

/// Where a list goes on after a page.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PageMetadata {
    pub resource_version: String,
    /// Asks for the next page.
    pub r#continue: Option<String>,
}

/// Why a list or a watch ended.
#[derive(Debug, thiserror::Error)]
pub enum WatchError {
    #[error("the API server answered {status}{}", login_hint(*status))]
    Answered { status: StatusCode, retry_after: Option<Duration> },
    /// The decoder's own message may quote a Secret.
    #[error("the API server's reply could not be decoded")]
    Undecodable,
    #[error("{0}")]
    Broken(String),
}

/// What to add to an error that gives this status of the API server's.
pub fn login_hint(status: StatusCode) -> &'static str {
    if status == StatusCode::UNAUTHORIZED { ": the login is wrong or has expired" } else { "" }
}

impl WatchError {
    /// From the event with which a watch ends early.
    pub fn reported(status: &kube::core::Status) -> Self {
        let details = status.details.as_ref();
        let asked = details.map(|details| Duration::from_secs(details.retry_after_seconds.into()));
        let status = StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self::answered(status, asked)
    }

    pub fn status(&self) -> Option<StatusCode> {
        if let Self::Answered { status, .. } = self { Some(*status) } else { None }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Answered { retry_after, .. } = self { *retry_after } else { None }
    }

    fn answered(status: StatusCode, asked: Option<Duration>) -> Self {
        let retry_after = asked.map(|asked| asked.min(MAX_RETRY_AFTER));
        Self::Answered { status, retry_after }
    }

    fn broken(error: impl std::error::Error + 'static) -> Self {
        Self::Broken(login_failure(&error).unwrap_or_else(|| root_cause(&error)))
    }
}

/// Whether a streaming list has sent every object.
pub fn ends_list(bookmark: &Bookmark) -> bool {
    bookmark.metadata.annotations.contains_key("k8s.io/initial-events-end")
}

impl From<NotObjects> for WatchError {
    fn from(_: NotObjects) -> Self {
        Self::Undecodable
    }
}

impl ListWatch {
    pub fn new(
        client: kube::Client,
        kind: Kind,
        namespace: Option<&str>,
        selector: Option<String>,
        large_objects: Arc<FairQueue<Kind>>,
    ) -> Self {
        let request =
            kube::core::Request::new(DynamicObject::url_path(&kind.resource(), namespace));
        Self { client, request, selector, kind, large_objects }
    }

    /// Gives `apply` each object of the first page, or of the one that `token` names.
    pub async fn page<O: DeserializeOwned>(
        &self,
        token: Option<String>,
        mut apply: impl FnMut(ListedObject<O>),
    ) -> Result<PageMetadata, WatchError> {
        let mut params = ListParams::default().limit(PAGE_SIZE);
        params.continue_token = token;
        params.field_selector.clone_from(&self.selector);
        let request = self.request.list(&params).map_err(WatchError::broken)?;
        let mut items = self.send(request, Splitter::of_page()).await?;
        while let Some(item) = items.next(decode_item).await? {
            apply(item);
        }
        let envelope = serde_json::from_slice::<PageEnvelope>(items.splitter.envelope());
        Ok(envelope.map_err(|_| WatchError::Undecodable)?.metadata)
    }

    /// What has happened since `version`, until the API server ends the watch.
    pub async fn events<O: DeserializeOwned>(
        &self,
        version: &str,
    ) -> Result<impl Stream<Item = NextEvent<O>> + use<O>, WatchError> {
        self.watch(WatchParams::default().timeout(WATCH_SECONDS), version).await
    }

    /// Each object that exists, then a bookmark for which `ends_list` holds, then what happens next.
    pub async fn streaming_list<O: DeserializeOwned>(
        &self,
    ) -> Result<impl Stream<Item = NextEvent<O>> + use<O>, WatchError> {
        // No version asks for the latest state.
        self.watch(WatchParams::streaming_lists().timeout(STREAMING_LIST_SECONDS), "").await
    }

    async fn watch<O: DeserializeOwned>(
        &self,
        mut params: WatchParams,
        version: &str,
    ) -> Result<impl Stream<Item = NextEvent<O>> + use<O>, WatchError> {
        params.field_selector.clone_from(&self.selector);
        let request = self.request.watch(&params, version).map_err(WatchError::broken)?;
        let events = self.send(request, Splitter::of_events()).await?;
        Ok(stream::try_unfold(events, |mut events| async move {
            Ok(events.next(decode_event).await?.map(|event| (event, events)))
        }))
    }

    async fn send(
        &self,
        request: http::Request<Vec<u8>>,
        splitter: Splitter,
    ) -> Result<ObjectStream, WatchError> {
        let response =
            self.client.send(request.map(Body::from)).await.map_err(WatchError::broken)?;
        if !response.status().is_success() {
            return Err(WatchError::answered(response.status(), retry_after(response.headers())));
        }
        Ok(ObjectStream {
            body: response.into_body(),
            chunk: Bytes::new(),
            splitter,
            kind: self.kind,
            large_objects: self.large_objects.clone(),
        })
    }
}

/// The body of a page or a watch.
struct ObjectStream {
    body: Body,
    /// What has arrived and is not yet split.
    chunk: Bytes,
    splitter: Splitter,
    kind: Kind,
    large_objects: Arc<FairQueue<Kind>>,
}

impl ObjectStream {
    async fn next<T>(
        &mut self,
        decode: fn(&RawObject) -> Result<T, WatchError>,
    ) -> Result<Option<T>, WatchError> {
        let mut permit = None;
        loop {
            if let Some(object) = self.splitter.split(&mut self.chunk)? {
                return decode(&object).map(Some);
            }
            if permit.is_none() && self.splitter.buffered() > LARGE_OBJECT_BYTES {
                permit = Some(self.large_objects.acquire(self.kind, Priority::Foreground).await);
            }
            match self.body.frame().await.transpose().map_err(WatchError::broken)? {
                Some(frame) => self.chunk = frame.into_data().unwrap_or_default(),
                None if self.splitter.is_inside_object() => {
                    return Err(WatchError::Broken("the reply broke off".to_owned()));
                }
                None => return Ok(None),
            }
        }
    }
}

fn decode<T: DeserializeOwned>(raw: &RawObject) -> Result<T, Untracked> {
    raw.check_size()?;
    serde_json::from_slice(&raw.json).map_err(|_| Untracked::Undecodable)
}

fn decode_item<O: DeserializeOwned>(raw: &RawObject) -> Result<ListedObject<O>, WatchError> {
    decode(raw).map(ListedObject::Whole).or_else(|why| untracked(raw.head(), why))
}

fn decode_event<O: DeserializeOwned>(raw: &RawObject) -> NextEvent<O> {
    Ok(match decode(raw) {
        Ok(WatchEvent::Added(object)) => WatchEvent::Added(ListedObject::Whole(object)),
        Ok(WatchEvent::Modified(object)) => WatchEvent::Modified(ListedObject::Whole(object)),
        Ok(WatchEvent::Deleted(object)) => WatchEvent::Deleted(ListedObject::Whole(object)),
        Ok(WatchEvent::Bookmark(mark)) => WatchEvent::Bookmark(mark),
        Ok(WatchEvent::Error(status)) => WatchEvent::Error(status),
        Err(why) => {
            let head = raw.head();
            match head.event_type.as_deref() {
                Some("DELETED") => WatchEvent::Deleted(untracked(head, why)?),
                _ => WatchEvent::Modified(untracked(head, why)?),
            }
        }
    })
}

/// What has no name is no tenant's object, but a fault of the server's.
fn untracked<O>(head: Head, why: Untracked) -> Result<ListedObject<O>, WatchError> {
    let Head { namespace, name: name @ Some(_), resource_version, .. } = head else {
        return Err(WatchError::Undecodable);
    };
    let metadata = ObjectMeta { namespace, name, resource_version, ..ObjectMeta::default() };
    Ok(ListedObject::Untracked(Box::new(metadata), why))
}
