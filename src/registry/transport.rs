//! One HTTP request on the wire: connection pools, TLS, proxies and the address guard.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use moka::{policy::EvictionPolicy, sync::Cache};
use reqwest::{Request, Response};
use rustls::ClientConfig;
use url::Url;

use super::{
    Error, HostRule, Hosts,
    guard::{self, Blocked, GuardedResolver},
};
use crate::{
    image::{Endpoint, TlsSettings},
    support::{
        Key,
        proxy::Proxies,
        root_cause,
        tls::{self, Roots},
    },
};

const MAX_POOLS: u64 = 1024;
const MAX_TLS_CONFIGS: u64 = 64;
/// Warming at full speed has about this many requests under way.
const IDLE_CONNECTIONS: usize = 96;
/// Each keeps the large buffer that its last layer needed.
const IDLE_STREAM_CONNECTIONS: usize = 4;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Follows no redirect and adds no credential, so its connections are safe to share among tenants.
pub trait Transport: Send + Sync + 'static {
    /// `endpoint` gives the TLS settings; the URL may be its token service or storage.
    fn send<'a>(
        &'a self,
        endpoint: &'a Endpoint,
        request: Request,
    ) -> BoxFuture<'a, Result<Response, Error>>;

    /// The same for a body that may be read slowly, over HTTP/1.1. On a shared HTTP/2 connection
    /// it would fill the window, and hold up every other request to that host.
    fn send_alone<'a>(
        &'a self,
        endpoint: &'a Endpoint,
        request: Request,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        self.send(endpoint, request)
    }

    /// The connections that a request to `url` could now reuse, if any.
    fn pooled(&self, _endpoint: &Endpoint, _url: &Url) -> Option<Arc<Pool>> {
        None
    }
}

/// The real network.
pub struct HttpTransport {
    roots: Roots,
    hosts: Hosts,
    /// The hosts exempt from the address guard, beside those that `hosts` names. `None` turns it off.
    exempt: Option<Vec<HostRule>>,
    tls_configs: Cache<Key, ClientConfig>,
    pools: Cache<Key, Arc<Pool>>,
}

/// The connections to one origin. Reqwest cannot close some of a client's, so each has its own.
pub struct Pool {
    client: reqwest::Client,
    has_answered: AtomicBool,
    is_abandoned: AtomicBool,
}

/// Whether requests may be under way together on one connection.
#[derive(Clone, Copy, PartialEq)]
enum Multiplexing {
    Allowed,
    Never,
}

impl Pool {
    /// Later requests get new connections.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }
}

impl HttpTransport {
    pub fn new(roots: &Roots, hosts: &Hosts, exempt: Option<Vec<HostRule>>) -> Self {
        let pools = Cache::builder().max_capacity(MAX_POOLS).eviction_policy(EvictionPolicy::lru());
        let tls_configs = Cache::new(MAX_TLS_CONFIGS);
        Self {
            roots: roots.clone(),
            hosts: hosts.clone(),
            exempt,
            tls_configs,
            pools: pools.build(),
        }
    }

    fn is_guarded(&self, url: &Url) -> bool {
        let exempt = self.exempt.as_ref();
        exempt
            .is_some_and(|it| !it.iter().any(|rule| rule.covers_url(url)) && !self.hosts.names(url))
    }

    async fn execute(
        &self,
        endpoint: &Endpoint,
        request: Request,
        multiplexing: Multiplexing,
    ) -> Result<Response, Error> {
        let url = request.url().clone();
        let pool = self.pool(endpoint, &url, multiplexing)?;
        let response = pool.client.execute(request).await.map_err(|error| classify(error, &url))?;
        pool.has_answered.store(true, Ordering::Relaxed);
        Ok(response)
    }

    fn pool(
        &self,
        endpoint: &Endpoint,
        url: &Url,
        multiplexing: Multiplexing,
    ) -> Result<Arc<Pool>, Error> {
        let is_guarded = self.is_guarded(url);
        if is_guarded {
            guard::check_literal(url).map_err(|_| blocked(url))?;
        }
        let proxy = Proxies::from_env().for_url(url);
        let proxy = proxy.map_err(|error| Error::NotAllowed(error.to_string()))?;
        let settings = &endpoint.tls_for(url);
        let make = || {
            let config =
                self.tls_configs.try_get_with(settings.key(), || tls_config(&self.roots, settings));
            let config = config.map_err(|error| error.to_string())?;
            let builder = match multiplexing {
                Multiplexing::Allowed => {
                    tls::http_client(config).pool_max_idle_per_host(IDLE_CONNECTIONS)
                }
                // A digest names the bytes as they are stored, whatever their `Content-Encoding`.
                Multiplexing::Never => tls::http1_client(config)
                    .no_gzip()
                    .pool_max_idle_per_host(IDLE_STREAM_CONNECTIONS),
            };
            let builder = builder.pool_idle_timeout(IDLE_TIMEOUT);
            let builder = match proxy {
                // The only name resolved for a proxied request is the operator's proxy.
                Some(proxy) => reqwest::Proxy::all(proxy.clone()).map(|proxy| builder.proxy(proxy)),
                None if is_guarded => Ok(builder.dns_resolver(GuardedResolver)),
                None => Ok(builder),
            };
            let client = builder
                .and_then(|it| it.build())
                .map_err(|error| root_cause(&error.without_url()))?;
            Ok(Arc::new(Pool { client, has_answered: false.into(), is_abandoned: false.into() }))
        };
        let key = pool_key(settings, url, is_guarded, multiplexing);
        if self.pools.get(&key).is_some_and(|pool| pool.is_abandoned.load(Ordering::Relaxed)) {
            self.pools.invalidate(&key);
        }
        self.pools.try_get_with(key, make).map_err(|cause: Arc<String>| Error::Unreachable {
            host: host_of(url),
            cause: cause.to_string(),
        })
    }
}

impl Transport for HttpTransport {
    fn send<'a>(
        &'a self,
        endpoint: &'a Endpoint,
        request: Request,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        Box::pin(self.execute(endpoint, request, Multiplexing::Allowed))
    }

    fn send_alone<'a>(
        &'a self,
        endpoint: &'a Endpoint,
        request: Request,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        Box::pin(self.execute(endpoint, request, Multiplexing::Never))
    }

    fn pooled(&self, endpoint: &Endpoint, url: &Url) -> Option<Arc<Pool>> {
        let pool = self.pool(endpoint, url, Multiplexing::Allowed).ok();
        pool.filter(|pool| pool.has_answered.load(Ordering::Relaxed))
    }
}

pub fn tls_config(roots: &Roots, settings: &TlsSettings) -> Result<ClientConfig, String> {
    let mut roots = roots.clone();
    settings.roots.iter().try_for_each(|bundle| roots.add(bundle))?;
    let mut config =
        tls::client_config(&roots, settings.identity.as_ref().map(|pem| pem.expose()))?;
    if settings.skip_verify {
        tls::skip_verification(&mut config);
    }
    Ok(config)
}

fn pool_key(
    settings: &TlsSettings,
    url: &Url,
    is_guarded: bool,
    multiplexing: Multiplexing,
) -> Key {
    let origin = &url[..url::Position::AfterPort];
    Key::of(&[&settings.key().0, origin.as_bytes(), &[u8::from(is_guarded), multiplexing as u8]])
}

/// `host[:port]`: all of a URL that is safe to show.
pub fn host_of(url: &Url) -> String {
    crate::support::excerpt(&url[url::Position::BeforeHost..url::Position::AfterPort])
}

fn blocked(url: &Url) -> Error {
    Error::NotAllowed(format!(
        "{} is refused: {Blocked}; an operator can name it in --allow-address",
        host_of(url)
    ))
}

pub fn classify(error: reqwest::Error, url: &Url) -> Error {
    let (error, host) = (error.without_url(), host_of(url));
    if tls::causes(&error).any(|cause| cause.is::<Blocked>()) {
        return blocked(url);
    }
    match tls::diagnose(&error) {
        Some((fault, cause)) => Error::Tls { host, fault, cause },
        None => Error::Unreachable { host, cause: root_cause(&error) },
    }
}
