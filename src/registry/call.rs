//! One request, and its reply.

use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use url::Url;

use super::{Error, body::Body, limits::BodyLimit, transport::host_of};
use crate::support::{Secret, without_bom};

pub const RETRIES: usize = 2;

/// A request to make, which may be sent several times and be redirected.
#[derive(Clone)]
pub struct RegistryRequest {
    pub method: Method,
    pub url: Url,
    pub accept: Option<HeaderValue>,
    /// Goes to the host of `url` and no other, as does `form`.
    pub authorization: Option<HeaderValue>,
    pub form: Option<Secret>,
    /// Whether that host gets the endpoint's headers even if it is not the endpoint.
    pub shares_headers: bool,
    pub limit: BodyLimit,
    /// Whether a success's body is left unread, on a connection that no other request shares.
    pub is_streamed: bool,
    /// After a lost connection or a transient 5xx.
    pub retries: usize,
}

impl RegistryRequest {
    pub fn get(url: Url, limit: BodyLimit) -> Self {
        Self {
            method: Method::GET,
            url,
            accept: None,
            authorization: None,
            form: None,
            shares_headers: false,
            limit,
            is_streamed: false,
            retries: RETRIES,
        }
    }

    /// Whether `url` is on the host that this call is for. A move to TLS is no move.
    pub fn is_home(&self, url: &Url) -> bool {
        url.origin() == self.url.origin()
            || (url.scheme() == "https"
                && (url.host(), url.port()) == (self.url.host(), self.url.port()))
    }
}

/// The response to a [`RegistryRequest`], of any status, with its body read.
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
    /// The body of a success, in place of `body`, if the request is streamed.
    pub unread: Option<Box<reqwest::Response>>,
    /// Where the last redirect led.
    pub url: Url,
}

impl Reply {
    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// By the body where there is one, since registries mislabel their JSON.
    pub fn is_web_page(&self) -> bool {
        match without_bom(&self.body).trim_ascii_start() {
            [b'{', ..] => false,
            // Blob storage states its errors in XML.
            body @ [b'<', ..] => {
                is_html(&self.headers)
                    || self.status.is_success()
                    || !(body.starts_with(b"<?xml") || body.starts_with(b"<Error"))
            }
            _ => is_html(&self.headers),
        }
    }

    pub fn unless_web_page(self) -> Result<Self, Error> {
        if self.is_web_page() { Err(web_page(&self.url, self.status)) } else { Ok(self) }
    }
}

pub fn web_page(url: &Url, status: StatusCode) -> Error {
    Error::WebPage { host: host_of(url), status }
}

pub fn is_html(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    kind.is_some_and(|kind| kind.to_ascii_lowercase().contains("html"))
}
