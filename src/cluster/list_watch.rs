//! The requests of a list and a watch. kube's own watcher begins a list again after any error, and
//! drops the `Retry-After` header.

use std::{io, time::Duration};

use futures::{AsyncBufReadExt, Stream, StreamExt, TryStreamExt};
use http::StatusCode;
use http_body_util::BodyExt;
use kube::{
    Resource,
    api::{DynamicObject, ListParams, WatchEvent, WatchParams},
    client::Body,
    core::watch::Bookmark,
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{Kind, connect::login_failure};
use crate::support::{retry_after, root_cause};

pub const WATCH_SECONDS: u32 = 60;
/// The API server ends a streaming list after this long, even in the middle.
const STREAMING_LIST_SECONDS: u32 = 600;
/// A page is held whole while it is parsed, and a real Pod is some 10 KiB.
const PAGE_SIZE: u32 = 250;
/// Nodes are watched even by a daemon that watches no workload, and so has little memory.
const NODE_PAGE_SIZE: u32 = 50;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

pub struct ListWatch {
    client: kube::Client,
    request: kube::core::Request,
    selector: Option<String>,
    page_size: u32,
}

#[derive(Deserialize)]
pub struct Page<O> {
    pub metadata: PageMetadata,
    pub items: Option<Vec<O>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PageMetadata {
    pub resource_version: String,
    /// Asks for the next page.
    pub r#continue: Option<String>,
}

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

impl ListWatch {
    pub fn new(
        client: kube::Client,
        kind: Kind,
        namespace: Option<&str>,
        selector: Option<String>,
    ) -> Self {
        let path = DynamicObject::url_path(&kind.resource(), namespace);
        let page_size = if kind == Kind::Node { NODE_PAGE_SIZE } else { PAGE_SIZE };
        Self { client, request: kube::core::Request::new(path), selector, page_size }
    }

    /// The first page, or the one that `token` names.
    pub async fn page<O: DeserializeOwned>(
        &self,
        token: Option<String>,
    ) -> Result<Page<O>, WatchError> {
        let mut params = ListParams::default().limit(self.page_size);
        (params.continue_token, params.field_selector) = (token, self.selector.clone());
        let body = self.send(self.request.list(&params).map_err(WatchError::broken)?).await?;
        let bytes = body.collect_bytes().await.map_err(WatchError::broken)?;
        serde_json::from_slice(&bytes).map_err(|_| WatchError::Undecodable)
    }

    /// What has happened since `version`, until the API server ends the watch.
    pub async fn events<O: DeserializeOwned>(
        &self,
        version: &str,
    ) -> Result<impl Stream<Item = Result<WatchEvent<O>, WatchError>> + use<O>, WatchError> {
        self.watch(WatchParams::default().timeout(WATCH_SECONDS), version).await
    }

    /// Each object that exists, then a bookmark for which `ends_list` holds, then what happens next.
    pub async fn streaming_list<O: DeserializeOwned>(
        &self,
    ) -> Result<impl Stream<Item = Result<WatchEvent<O>, WatchError>> + use<O>, WatchError> {
        // No version asks for the latest state.
        self.watch(WatchParams::streaming_lists().timeout(STREAMING_LIST_SECONDS), "").await
    }

    async fn watch<O: DeserializeOwned>(
        &self,
        mut params: WatchParams,
        version: &str,
    ) -> Result<impl Stream<Item = Result<WatchEvent<O>, WatchError>> + use<O>, WatchError> {
        params.field_selector.clone_from(&self.selector);
        let body =
            self.send(self.request.watch(&params, version).map_err(WatchError::broken)?).await?;
        let bytes = TryStreamExt::map_err(body.into_data_stream(), io::Error::other);
        Ok(bytes.into_async_read().lines().map(|line| {
            serde_json::from_str(&line.map_err(WatchError::broken)?)
                .map_err(|_| WatchError::Undecodable)
        }))
    }

    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<Body, WatchError> {
        let response =
            self.client.send(request.map(Body::from)).await.map_err(WatchError::broken)?;
        if response.status().is_success() {
            return Ok(response.into_body());
        }
        Err(WatchError::answered(response.status(), retry_after(response.headers())))
    }
}
