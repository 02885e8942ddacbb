//! One request through to its reply: redirects, body caps, the timeout and retries.

use std::time::Duration;

use bytes::Bytes;
use futures::future::select_ok;
use http::{HeaderValue, Method, header};
use reqwest::{Request, Response};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use url::Url;

use super::{
    Error, Session,
    call::{Call, Reply, is_html, web_page},
    limits::{self, BodyLimit},
    transport::{classify, host_of},
};
use crate::{metrics, support::jittered, sync::budget::Reservation};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const ERROR_BODY_TIMEOUT: Duration = Duration::from_millis(500);

impl Session {
    /// Retries a lost connection or a passing 5xx. A timeout has used up the caller's time already.
    pub(super) async fn exchange(&self, call: &Call) -> Result<Reply, Error> {
        for retry in 0..call.retries {
            match self.exchange_once(call).await {
                Ok(reply) if is_passing(&reply) => {}
                Err(Error::Unreachable { .. }) => {}
                result => return result,
            }
            sleep(jittered(FIRST_RETRY_DELAY * 2_u32.pow(retry), 0.5, 1.5)).await;
        }
        self.exchange_once(call).await
    }

    #[tracing::instrument(name = "request", level = "debug", skip_all, fields(host = host_of(&call.url), method = %call.method, reads = call.limit.what))]
    pub(super) async fn exchange_once(&self, call: &Call) -> Result<Reply, Error> {
        let limit = self.client.settings.timeout * call.limit.timeouts;
        let too_slow = |url: &Url| Error::Timeout { host: host_of(url), limit };
        let mut deadline = Deadline { at: Instant::now() + limit, may_extend: true };
        let mut url = call.url.clone();
        for _ in 0..=limits::REDIRECTS {
            let sent =
                self.send(call, &url, &mut deadline).await.unwrap_or_else(|| Err(too_slow(&url)));
            let status = sent.as_ref().ok().map(Response::status);
            let label = metrics::host_label(self.access.host(), self.access.tenant());
            metrics::registry_request(label, &call.method, status);
            tracing::trace!(host = host_of(&url), method = %call.method, ?status, "registry request");
            let response = sent?;
            if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
                let reply = timeout_at(deadline.at, self.receive(call, &url, response)).await;
                return reply.unwrap_or_else(|_| Err(too_slow(&url)));
            }
            let location = response.headers().get(header::LOCATION);
            let next =
                location.and_then(|value| url.join(str::from_utf8(value.as_bytes()).ok()?).ok());
            let next = next.ok_or_else(|| Error::Protocol {
                host: host_of(&url),
                fault: "sent a redirect with no usable location",
            })?;
            url = self.vet(&url, next, "redirect")?;
        }
        Err(limits::exceeded("the number of redirects", limits::REDIRECTS))
    }

    /// `None` on a timeout. Silence may only mean that a firewall has forgotten the pooled
    /// connections, so it earns one more try, on a new connection.
    async fn send(
        &self,
        call: &Call,
        url: &Url,
        deadline: &mut Deadline,
    ) -> Option<Result<Response, Error>> {
        let (transport, endpoint) = (&self.client.transport, self.access.endpoint());
        let send = || transport.send(endpoint, self.http_request(call, url));
        let sent_at = Instant::now();
        let mut limit = self.client.settings.timeout;
        // Both tries at a mirror fit in one timeout, which leaves a webhook time for the next host.
        if self.access.mirror().is_some() {
            limit /= 2;
        }
        let (pooled, mut first) = (transport.pooled(endpoint, url), send());
        if let Ok(sent) = timeout_at(deadline.at.min(sent_at + limit), &mut first).await {
            return Some(sent);
        }
        let mut tries = vec![first];
        if pooled.inspect(|pool| pool.abandon()).is_some() && deadline.may_extend {
            *deadline = Deadline { at: deadline.at.max(Instant::now() + limit), may_extend: false };
            tries.push(send());
        }
        Some(timeout_at(deadline.at, select_ok(tries)).await.ok()?.map(|(response, _)| response))
    }

    async fn receive(
        &self,
        call: &Call,
        url: &Url,
        mut response: Response,
    ) -> Result<Reply, Error> {
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        let mut reservation = self.account();
        let body = if call.method == Method::HEAD {
            Bytes::new()
        } else if status.is_success() && call.limit.bytes > 0 {
            read(response, call.limit, url, &mut reservation).await.map_err(
                |error| match error {
                    Error::TooLarge { .. } if is_html(&headers) => web_page(url, status),
                    other => other,
                },
            )?
        } else {
            let body = read(response, limits::ERROR_BODY, url, &mut reservation);
            timeout(ERROR_BODY_TIMEOUT, body).await.ok().and_then(Result::ok).unwrap_or_default()
        };
        Ok(Reply { status, headers, body, url: url.clone(), reservation })
    }

    /// Checks a URL that the server at `from` named as a `role`.
    pub(super) fn vet(&self, from: &Url, mut to: Url, role: &str) -> Result<Url, Error> {
        let is_allowed = match to.scheme() {
            "https" => true,
            "http" => from.scheme() == "http" || self.client.hosts.is_plain_http(&host_of(&to)),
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

    fn http_request(&self, call: &Call, url: &Url) -> Request {
        let mut request = Request::new(call.method.clone(), url.clone());
        let headers = request.headers_mut();
        let default_port = if url.scheme() == "https" { ":443" } else { ":80" };
        if host_of(url).eq_ignore_ascii_case(self.access.host().trim_end_matches(default_port))
            || (call.shares_headers && call.is_home(url))
        {
            headers.extend(self.access.endpoint().headers.clone());
        }
        headers.extend(call.accept.clone().map(|accept| (header::ACCEPT, accept)));
        if call.is_home(url) {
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
}

struct Deadline {
    at: Instant,
    may_extend: bool,
}

fn is_passing(reply: &Reply) -> bool {
    matches!(reply.status.as_u16(), 500 | 502..=504)
        && !reply.headers.contains_key(header::RETRY_AFTER)
}

/// Counts bytes after decompression, so the cap holds for a gzip bomb as for an endless body.
async fn read(
    mut response: Response,
    limit: BodyLimit,
    url: &Url,
    reservation: &mut Reservation,
) -> Result<Bytes, Error> {
    let announced = response.content_length().unwrap_or(0);
    if announced > limit.bytes {
        return Err(limit.exceeded());
    }
    reservation.grow(announced as usize * limit.copies).await?;
    let mut body = Vec::with_capacity(announced as usize);
    while let Some(chunk) = response.chunk().await.map_err(|error| classify(error, url))? {
        let length = body.len() + chunk.len();
        if length as u64 > limit.bytes {
            return Err(limit.exceeded());
        }
        if length > body.capacity() {
            let capacity = length.max(body.capacity() * 2).min(limit.bytes as usize);
            // The old buffer lives until it has been copied.
            let needed = (capacity * limit.copies).max(capacity + body.capacity());
            reservation.grow(needed.saturating_sub(reservation.bytes())).await?;
            body.reserve_exact(capacity - body.len());
        }
        body.extend_from_slice(&chunk);
    }
    body.shrink_to_fit();
    reservation.shrink_to(body.len() * limit.copies);
    Ok(body.into())
}
