//! One request through to its reply: redirects, body caps, the timeout and retries.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use reqwest::{Request, Response};
use tokio::time::{sleep, timeout};
use url::Url;

use super::{
    Client, Error,
    limits::{self, BodyLimit},
    transport::{classify, host_of},
};
use crate::{
    credentials::Access,
    metrics,
    support::{Secret, jittered},
};

const RETRIES: u32 = 2;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const ERROR_BODY_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub url: Url,
    pub accept: Option<HeaderValue>,
    /// Goes to the origin of `url` and no other, as does `form`.
    pub authorization: Option<HeaderValue>,
    pub form: Option<Secret>,
    pub limit: BodyLimit,
}

impl Call {
    pub fn get(url: Url, limit: BodyLimit) -> Self {
        Self { method: Method::GET, url, accept: None, authorization: None, form: None, limit }
    }
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// Where the last redirect led.
    pub url: Url,
}

impl Reply {
    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

impl Client {
    /// Retries a lost connection or a passing 5xx. A timeout has used up the caller's time already.
    pub(super) async fn exchange(&self, access: &Access, call: &Call) -> Result<Reply, Error> {
        let mut retries = 0;
        loop {
            let result = self.exchange_once(access, call).await;
            let is_passing = match &result {
                Ok(reply) => {
                    matches!(reply.status.as_u16(), 500 | 502..=504)
                        && !reply.headers.contains_key(header::RETRY_AFTER)
                }
                Err(error) => matches!(error, Error::Unreachable { .. }),
            };
            if !is_passing || retries == RETRIES {
                return result;
            }
            sleep(jittered(FIRST_RETRY_DELAY * 2_u32.pow(retries), 0.5, 1.5)).await;
            retries += 1;
        }
    }

    #[tracing::instrument(name = "request", level = "debug", skip_all, fields(host = host_of(&call.url), method = %call.method, reads = call.limit.what))]
    pub(super) async fn exchange_once(&self, access: &Access, call: &Call) -> Result<Reply, Error> {
        let limit = self.settings.timeout * call.limit.patience;
        let mut url = call.url.clone();
        match timeout(limit, self.follow(access, call, &mut url)).await {
            Ok(result) => result,
            Err(_) => {
                metrics::registry_request(access.host(), &call.method, None);
                Err(Error::Timeout { host: host_of(&url), limit })
            }
        }
    }

    async fn follow(&self, access: &Access, call: &Call, url: &mut Url) -> Result<Reply, Error> {
        for _ in 0..=limits::REDIRECTS {
            let sent = self.transport.send(access.endpoint(), request(access, call, url)).await;
            let status = sent.as_ref().ok().map(Response::status);
            metrics::registry_request(access.host(), &call.method, status);
            tracing::trace!(host = host_of(url), method = %call.method, ?status, "registry request");
            let mut response = sent?;
            let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
            if matches!(status.as_u16(), 301..=303 | 307 | 308) {
                let location = headers
                    .get(header::LOCATION)
                    .and_then(|value| url.join(value.to_str().ok()?).ok());
                let next = location.ok_or_else(|| Error::Protocol {
                    host: host_of(url),
                    fault: "sent a redirect with no usable location",
                })?;
                *url = self.vet(url, next, "redirect")?;
                continue;
            }
            let body = match status.is_success() {
                _ if call.method == Method::HEAD || call.limit.bytes == 0 => Bytes::new(),
                true => read(response, call.limit, url).await?,
                false => {
                    let limit = BodyLimit { bytes: limits::ERROR_BODY_BYTES, ..call.limit };
                    let body = timeout(ERROR_BODY_PATIENCE, read(response, limit, url)).await;
                    body.ok().and_then(Result::ok).unwrap_or_default()
                }
            };
            return Ok(Reply { status, headers, body, url: url.clone() });
        }
        Err(limits::exceeded("the number of redirects", limits::REDIRECTS))
    }

    /// Checks a URL that the server at `from` named as a `role`.
    pub(super) fn vet(&self, from: &Url, mut to: Url, role: &str) -> Result<Url, Error> {
        let is_allowed = match to.scheme() {
            "https" => true,
            "http" => from.scheme() == "http" || self.hosts.is_plain_http(&host_of(&to)),
            _ => false,
        };
        // User info would become an Authorization header of the server's choosing.
        if !is_allowed || to.set_username("").and(to.set_password(None)).is_err() {
            let (from, to) = (host_of(from), host_of(&to));
            let message = format!(
                "{from} named a {role} at {to} without TLS; an operator can allow it with --plain-http"
            );
            return Err(Error::NotAllowed(message));
        }
        Ok(to)
    }
}

fn request(access: &Access, call: &Call, url: &Url) -> Request {
    let mut request = Request::new(call.method.clone(), url.clone());
    let headers = request.headers_mut();
    let default_port = if url.scheme() == "https" { ":443" } else { ":80" };
    if host_of(url).eq_ignore_ascii_case(access.host().trim_end_matches(default_port)) {
        headers.extend(access.endpoint().headers.clone());
    }
    headers.extend(call.accept.clone().map(|accept| (header::ACCEPT, accept)));
    if url.origin() == call.url.origin() {
        headers.extend(call.authorization.clone().map(|value| (header::AUTHORIZATION, value)));
        if let Some(form) = &call.form {
            headers.insert(
                header::CONTENT_TYPE,
                HeaderValue::from_static("application/x-www-form-urlencoded"),
            );
            *request.body_mut() = Some(form.expose().to_vec().into());
        }
    }
    request
}

/// Counts bytes after decompression, so the cap holds for a gzip bomb as for an endless body.
async fn read(mut response: Response, limit: BodyLimit, url: &Url) -> Result<Bytes, Error> {
    let announced = response.content_length().unwrap_or(0);
    if announced > limit.bytes {
        return Err(limit.exceeded());
    }
    let mut body = Vec::with_capacity(announced as usize);
    while let Some(chunk) = response.chunk().await.map_err(|error| classify(error, url))? {
        if (body.len() + chunk.len()) as u64 > limit.bytes {
            return Err(limit.exceeded());
        }
        body.extend_from_slice(&chunk);
    }
    body.shrink_to_fit();
    Ok(body.into())
}
