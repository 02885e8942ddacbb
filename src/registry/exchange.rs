//! One request through to its reply: the scheme, redirects, retries and the timeout.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::future::select_ok;
use http::{HeaderValue, Method, StatusCode, header};
use reqwest::{Request, Response};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use url::Url;

use super::{
    Error, Hosts, Transport,
    body::Body,
    call::{RegistryRequest, Reply, is_html, web_page},
    guard,
    limits::{self, BodyLimit},
    status,
    throttle::{Pause, Throttles},
    transport::host_of,
};
use crate::{
    credentials::{Access, Login},
    metrics,
    support::tls::Fault,
    sync::budget::{Budget, Reservation},
};

const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(35)).with_jitter();
const ERROR_BODY_TIMEOUT: Duration = Duration::from_millis(500);

/// What every exchange shares, whichever host and credential it is for.
pub struct HttpClient {
    pub transport: Box<dyn Transport>,
    pub hosts: Hosts,
    pub budget: Arc<Budget>,
    pub throttles: Throttles,
    /// For one request.
    pub timeout: Duration,
    /// Whether a loopback registry that does not speak TLS is reached without.
    pub loopback_http: bool,
}

/// Whether a loopback host has been found to speak plain HTTP.
#[derive(Default)]
pub struct Scheme {
    is_plain_http: AtomicBool,
}

/// Sends requests on behalf of one [`Access`]. The caller says what each request presents.
pub struct Exchange {
    http: Arc<HttpClient>,
    access: Access,
    scheme: Arc<Scheme>,
}

/// When one request, with its redirects and its body, must be over.
struct Deadline {
    at: Instant,
    /// It moves once at most, for a try on a new connection.
    may_extend: bool,
}

impl Exchange {
    pub fn new(http: Arc<HttpClient>, access: Access, scheme: Arc<Scheme>) -> Self {
        Self { http, access, scheme }
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn timeout(&self) -> Duration {
        self.http.timeout
    }

    /// An empty reservation, charged to whoever the access is for.
    pub fn account(&self) -> Reservation {
        self.http.budget.account(self.access.tenant())
    }

    pub fn empty_body(&self, limit: BodyLimit) -> Body {
        Body::new(limit, self.account())
    }

    /// The pause that the registry has asked of this credential, if it is not over.
    pub fn pause(&self) -> Option<Pause> {
        self.http.throttles.pause(&self.access)
    }

    pub fn is_paused(&self) -> bool {
        self.pause().is_some()
    }

    /// The URL of `path` under the API root, in the scheme that the operator has set.
    pub fn url(&self, path: &str) -> Result<Url, Error> {
        let endpoint = self.access.endpoint();
        let host = self.access.host();
        if let Some(obstacle) = &endpoint.obstacle {
            return Err(Error::NotAllowed(format!("{host} is not asked: {obstacle}")));
        }
        let is_plain = endpoint.plain_http || self.http.hosts.is_plain_http(host);
        let scheme = if is_plain { "http" } else { "https" };
        let root = endpoint.api_root.as_deref().unwrap_or("/v2");
        Url::parse(&format!("{scheme}://{host}{root}/{path}")).map_err(|error| {
            Error::NotAllowed(format!("{host} is not an address that can be dialled: {error}"))
        })
    }

    pub fn repository_url(&self, resource: &str) -> Result<Url, Error> {
        let repository = self.access.repository();
        let endpoint = self.access.endpoint();
        let mut url = self.url(&format!("{}/{resource}", endpoint.path_of(repository)))?;
        if self.access.mirror().is_some() && !endpoint.omits_origin {
            url.query_pairs_mut().append_pair("ns", repository.registry());
        }
        Ok(url)
    }

    /// A GET of the API root, with no credential.
    pub fn root_call(&self) -> Result<RegistryRequest, Error> {
        let mut url = self.url("")?;
        self.apply_scheme(&mut url);
        Ok(RegistryRequest::get(url, limits::IGNORED))
    }

    /// Turns `url` to plain HTTP, if the host has been found to speak that.
    pub fn apply_scheme(&self, url: &mut Url) {
        if self.scheme.is_plain_http.load(Ordering::Relaxed) {
            _ = url.set_scheme("http");
        }
    }

    /// Checks a URL that the server at `from` named as a `role`.
    pub fn check_url(&self, from: &Url, mut to: Url, role: &str) -> Result<Url, Error> {
        let is_allowed = match to.scheme() {
            "https" => true,
            "http" => from.scheme() == "http" || self.http.hosts.is_plain_http(&host_of(&to)),
            _ => false,
        };
        // User info would become an Authorization header of the server's choosing.
        if !is_allowed || to.set_username("").and(to.set_password(None)).is_err() {
            return Err(Error::NotAllowed(format!(
                "{} named a {role} at {} without TLS; an operator can allow it with --plain-http",
                host_of(from),
                host_of(&to),
            )));
        }
        Ok(to)
    }

    /// Notes what `reply` says of rate limits, and turns anything but a success into its error.
    pub fn check_status(
        &self,
        login: &Login,
        call: &RegistryRequest,
        reply: Reply,
    ) -> Result<Reply, Error> {
        let is_from_registry = self.root_call()?.is_home(&reply.url);
        self.http.throttles.observe(&self.access, &reply, is_from_registry)?;
        if reply.status.is_success() {
            return Ok(reply);
        }
        let sent = call.authorization.iter().chain(self.access.endpoint().headers.values());
        Err(status::error_for(&reply, login, sent))
    }

    /// Sends `call`, falling back to plain HTTP for an insecure registry, and on loopback if that
    /// is enabled, as Docker does.
    pub async fn send_in_any_scheme(&self, call: &mut RegistryRequest) -> Result<Reply, Error> {
        let mut result = self.send(call).await;
        let is_insecure = self.access.endpoint().may_lack_tls;
        if !(is_insecure || self.http.loopback_http && guard::is_loopback(&call.url)) {
            return result;
        }
        let lacks_tls = match &result {
            Err(Error::Tls { fault: Fault::NotTls, host, .. }) => *host == host_of(&call.url),
            // Plain HTTP has a port of its own.
            Err(Error::Unreachable { host, .. }) => {
                is_insecure && call.url.port().is_none() && *host == host_of(&call.url)
            }
            _ => false,
        };
        if lacks_tls && call.url.scheme() == "https" {
            self.scheme.is_plain_http.store(true, Ordering::Relaxed);
            self.apply_scheme(&mut call.url);
            result = self.send(call).await;
        }
        // Should it turn to TLS, it will answer plain HTTP with a complaint or not at all.
        let may_speak_tls = match &result {
            Ok(reply) => {
                reply.status == StatusCode::BAD_REQUEST
                    && String::from_utf8_lossy(&reply.body).contains("HTTPS")
            }
            Err(error) => matches!(error, Error::Unreachable { .. }),
        };
        if may_speak_tls {
            self.scheme.is_plain_http.store(false, Ordering::Relaxed);
        }
        result
    }

    /// Retries a lost connection or a transient 5xx. A timeout has used up the caller's time already.
    pub async fn send(&self, call: &RegistryRequest) -> Result<Reply, Error> {
        for delay in BACKOFF.with_max_times(call.retries).build() {
            match self.send_once(call).await {
                Ok(reply) if is_transient(&reply) => {}
                Err(Error::Unreachable { .. }) => {}
                result => return result,
            }
            sleep(delay).await;
        }
        self.send_once(call).await
    }

    /// Follows redirects, and reads the last reply's body.
    #[tracing::instrument(name = "request", level = "debug", skip_all, fields(host = host_of(&call.url), method = %call.method, reads = call.limit.what))]
    pub async fn send_once(&self, call: &RegistryRequest) -> Result<Reply, Error> {
        let limit = self.http.timeout * call.limit.timeouts;
        let too_slow = |url: &Url| Error::Timeout { host: host_of(url), limit };
        let mut deadline = Deadline { at: Instant::now() + limit, may_extend: true };
        let mut url = call.url.clone();
        for _ in 0..=limits::REDIRECTS {
            let sent = self.await_headers(call, &url, &mut deadline).await;
            let sent = sent.unwrap_or_else(|| Err(too_slow(&url)));
            let status = sent.as_ref().ok().map(Response::status);
            let label = metrics::host_label(self.access.host(), self.access.tenant());
            metrics::registry_request(label, &call.method, status);
            tracing::trace!(host = host_of(&url), method = %call.method, ?status, "registry request");
            let response = sent?;
            if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
                let reply = timeout_at(deadline.at, self.receive(call, &url, response)).await;
                return reply.unwrap_or_else(|_| Err(too_slow(&url)));
            }
            url = self.check_url(&url, redirect_target(&url, &response)?, "redirect")?;
        }
        Err(limits::exceeded("the number of redirects", limits::REDIRECTS))
    }

    /// `None` on a timeout. No answer may only mean that a firewall has forgotten the pooled
    /// connections, so there is one more try, on a new connection.
    async fn await_headers(
        &self,
        call: &RegistryRequest,
        url: &Url,
        deadline: &mut Deadline,
    ) -> Option<Result<Response, Error>> {
        let transport = &self.http.transport;
        let endpoint = self.access.endpoint();
        if call.is_streamed {
            let sent = transport.send_alone(endpoint, self.http_request(call, url));
            return timeout_at(deadline.at, sent).await.ok();
        }
        let send = || transport.send(endpoint, self.http_request(call, url));

        let mut limit = self.http.timeout;
        // Both tries at a mirror fit in one timeout, which leaves a webhook time for the next host.
        if self.access.mirror().is_some() {
            limit /= 2;
        }
        let first_deadline = deadline.at.min(Instant::now() + limit);
        let pool = transport.pooled(endpoint, url);
        let mut first = send();
        if let Ok(sent) = timeout_at(first_deadline, &mut first).await {
            return Some(sent);
        }
        let mut tries = vec![first];
        if let Some(pool) = pool {
            pool.abandon();
            if deadline.may_extend {
                deadline.at = deadline.at.max(Instant::now() + limit);
                deadline.may_extend = false;
                tries.push(send());
            }
        }
        let sent = timeout_at(deadline.at, select_ok(tries)).await.ok()?;
        Some(sent.map(|(response, _)| response))
    }

    async fn receive(
        &self,
        call: &RegistryRequest,
        url: &Url,
        mut response: Response,
    ) -> Result<Reply, Error> {
        let status = response.status();
        let headers = std::mem::take(response.headers_mut());
        let mut unread = None;
        let body = if call.method == Method::HEAD {
            self.empty_body(call.limit)
        } else if status.is_success() && call.is_streamed {
            unread = Some(Box::new(response));
            self.empty_body(call.limit)
        } else if status.is_success() && call.limit.bytes > 0 {
            match self.empty_body(call.limit).read(response, url).await {
                Err(Error::TooLarge { .. }) if is_html(&headers) => {
                    return Err(web_page(url, status));
                }
                result => result?,
            }
        } else {
            // The status is the answer, so a body that is long, slow or broken is left out.
            let read = self.empty_body(limits::ERROR_BODY).read(response, url);
            match timeout(ERROR_BODY_TIMEOUT, read).await {
                Ok(Ok(body)) => body,
                _ => self.empty_body(limits::ERROR_BODY),
            }
        };
        Ok(Reply { status, headers, body, unread, url: url.clone() })
    }

    fn http_request(&self, call: &RegistryRequest, url: &Url) -> Request {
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
            // As in containerd, a login replaces what the endpoint's own headers say.
            if let Some(authorization) = &call.authorization {
                headers.insert(header::AUTHORIZATION, authorization.clone());
            }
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

/// A 5xx with `Retry-After` asks for a pause instead, which the throttles keep.
fn is_transient(reply: &Reply) -> bool {
    matches!(reply.status.as_u16(), 500 | 502..=504)
        && !reply.headers.contains_key(header::RETRY_AFTER)
}

fn redirect_target(from: &Url, response: &Response) -> Result<Url, Error> {
    let location = response.headers().get(header::LOCATION);
    let target = location.and_then(|value| from.join(str::from_utf8(value.as_bytes()).ok()?).ok());
    target.ok_or_else(|| Error::Protocol {
        host: host_of(from),
        fault: "sent a redirect with no usable location",
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::for_tests::{Fixture, authorization_of, respond};

    #[tokio::test(start_paused = true)]
    async fn a_transient_status_is_retried_twice_unless_it_names_a_time() {
        let failing = Fixture::new(|_| respond(502, &[], "")).await;
        assert_eq!(failing.exchange.send(&failing.call()).await.unwrap().status, 502);
        assert_eq!(failing.take_requests().len(), 3);

        let pausing = Fixture::new(|_| respond(503, &[("retry-after", "1")], "")).await;
        assert_eq!(pausing.exchange.send(&pausing.call()).await.unwrap().status, 503);
        assert_eq!(pausing.take_requests().len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_credential_does_not_follow_a_redirect_to_another_host() {
        let fixture = Fixture::new(|request| match request.url().host_str() {
            Some("reg.example") => respond(307, &[("location", "https://cdn.example/a")], ""),
            _ => respond(200, &[], &format!("got [{}]", authorization_of(request))),
        })
        .await;
        let authorization = Some(HeaderValue::from_static("Bearer secret"));
        let reply = fixture
            .exchange
            .send(&RegistryRequest { authorization, ..fixture.call() })
            .await
            .unwrap();
        assert_eq!(&*reply.body, b"got []");
    }

    #[tokio::test(start_paused = true)]
    async fn a_redirect_away_from_tls_is_not_followed() {
        let fixture =
            Fixture::new(|_| respond(307, &[("location", "http://cdn.example/a")], "")).await;
        let result = fixture.exchange.send(&fixture.call()).await;
        assert!(matches!(result, Err(Error::NotAllowed(_))));
        assert_eq!(fixture.take_requests().len(), 1);
    }
}
