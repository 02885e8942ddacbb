//! Extractors for a request's head. They stand in for axum's own, whose rejections are plain text.

use std::{convert::Infallible, time::Duration};

use axum::extract::{FromRequestParts, Path};
use http::{HeaderMap, Uri, request::Parts};

use super::reply::HttpError;
use crate::api::Caller;

/// What a route's wildcard matched, with its escapes decoded. It is empty where there is none.
pub struct Wildcard(pub String);

/// The parameters of the URL's query.
pub struct Parameters(Uri);

/// The listener has left it in the request's extensions. It is not authenticated yet.
impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = HttpError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, HttpError> {
        head.extensions.remove().ok_or_else(|| HttpError::unknown_caller("the call has no caller"))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Wildcard {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, Infallible> {
        Ok(match Option::<Path<String>>::from_request_parts(head, state).await {
            Ok(Some(Path(text))) => Self(text),
            Ok(None) => Self(String::new()),
            // It is not UTF-8, and so is no token and no name.
            Err(_) => Self(char::REPLACEMENT_CHARACTER.into()),
        })
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Parameters {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(head.uri.clone()))
    }
}

impl Parameters {
    /// The first value of that name.
    pub fn get(&self, name: &str) -> Option<String> {
        let mut pairs = url::form_urlencoded::parse(self.0.query()?.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    /// How long the caller will wait, as the API server says it: `?timeout=10s`.
    pub fn timeout_or(&self, default: Duration) -> Result<Duration, HttpError> {
        let Some(text) = self.get("timeout") else { return Ok(default) };
        humantime::parse_duration(&text).map_err(|_| HttpError::invalid("timeout must be like 3s"))
    }
}

/// `None` also for a value that is not ASCII.
pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
