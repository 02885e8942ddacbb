//! One HTTP request on the wire: connection pools, TLS, proxies and the address guard.

use std::{collections::HashMap, error::Error as StdError, io, time::Duration};

use futures::future::BoxFuture;
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::{Certificate, ClientBuilder, Identity, Request, Response};
use url::Url;

use super::{
    Error, HostRule, Hosts,
    error::TlsFault,
    guard::{self, Blocked, GuardedResolver},
};
use crate::{
    model::{Endpoint, TlsSettings},
    support::{Key, root_cause},
};

/// Follows no redirect and adds no credential, so its connections are safe to share among tenants.
pub trait Transport: Send + Sync + 'static {
    /// `endpoint` gives the TLS settings; the URL may be its token service or storage.
    fn send<'a>(
        &'a self,
        endpoint: &'a Endpoint,
        request: Request,
    ) -> BoxFuture<'a, Result<Response, Error>>;
}

/// The system's roots and the operator's.
#[derive(Clone)]
pub struct Roots(Vec<Certificate>);

impl Roots {
    /// A system without roots is no error: every registry may have a private CA.
    pub fn system() -> Self {
        let mut usable = rustls::RootCertStore::empty();
        let system = rustls_native_certs::load_native_certs().certs.into_iter();
        let system = system.filter(|root| usable.add(root.clone()).is_ok());
        Self(system.filter_map(|root| Certificate::from_der(&root).ok()).collect())
    }

    pub fn add(&mut self, bundle: &[u8]) -> Result<(), &'static str> {
        let certificates =
            Certificate::from_pem_bundle(bundle).ok().filter(|found| !found.is_empty());
        self.0.extend(certificates.ok_or("the CA file holds no PEM certificate")?);
        Ok(())
    }

    pub fn client(&self) -> ClientBuilder {
        reqwest::Client::builder()
            .user_agent(concat!("imgmeta/", env!("CARGO_PKG_VERSION")))
            // Reqwest would restore Authorization on a second hop within the other origin.
            .redirect(reqwest::redirect::Policy::none())
            .tls_certs_only(self.0.iter().cloned())
            .pool_max_idle_per_host(16)
            // One dead HTTP/2 connection would otherwise hold every later request to its host.
            .http2_keep_alive_interval(Duration::from_secs(5))
            .http2_keep_alive_timeout(Duration::from_secs(5))
    }
}

pub struct HttpTransport {
    pools: HashMap<Key, Pool>,
    /// The hosts exempt from the address guard. `None` turns the guard off.
    exempt: Option<Vec<HostRule>>,
    proxies: Matcher,
}

struct Pool {
    open: reqwest::Client,
    guarded: reqwest::Client,
}

impl HttpTransport {
    pub fn new(
        roots: &Roots,
        hosts: &Hosts,
        exempt: Option<Vec<HostRule>>,
    ) -> Result<Self, String> {
        let mut pools = HashMap::new();
        for endpoint in hosts.all_endpoints() {
            if let std::collections::hash_map::Entry::Vacant(slot) =
                pools.entry(pool_key(&endpoint.tls))
            {
                let name = endpoint.authority.as_deref().unwrap_or("a registry");
                let pool = Pool::new(roots, &endpoint.tls, exempt.is_some());
                slot.insert(pool.map_err(|error| format!("TLS settings for {name}: {error}"))?);
            }
        }
        Ok(Self { pools, exempt, proxies: Matcher::from_env() })
    }

    fn client(&self, endpoint: &Endpoint, url: &Url) -> Result<&reqwest::Client, Error> {
        let pool = self.pools.get(&pool_key(&endpoint.tls));
        let pool =
            pool.ok_or_else(|| Error::NotAllowed("the endpoint was not declared".to_owned()))?;
        if self.exempt.as_ref().is_none_or(|exempt| exempt.iter().any(|rule| rule.covers_url(url)))
        {
            return Ok(&pool.open);
        }
        guard::check_literal(url).map_err(|_| blocked(url))?;
        // The only name resolved for a proxied request is the operator's proxy.
        let is_proxied =
            url.as_str().parse().is_ok_and(|uri| self.proxies.intercept(&uri).is_some());
        Ok(if is_proxied { &pool.open } else { &pool.guarded })
    }
}

impl Pool {
    fn new(roots: &Roots, tls: &TlsSettings, needs_guard: bool) -> Result<Self, String> {
        let mut roots = roots.clone();
        tls.roots.iter().try_for_each(|bundle| roots.add(bundle))?;
        let build = |mut builder: ClientBuilder| {
            if let Some(pem) = &tls.identity {
                builder = builder.identity(Identity::from_pem(pem.expose())?);
            }
            builder.tls_danger_accept_invalid_certs(tls.skip_verify).build()
        };
        let build = |builder| build(builder).map_err(|error| root_cause(&error));
        let open = build(roots.client())?;
        let guarded = match needs_guard {
            true => build(roots.client().no_proxy().dns_resolver(GuardedResolver))?,
            false => open.clone(),
        };
        Ok(Self { open, guarded })
    }
}

impl Transport for HttpTransport {
    fn send<'a>(
        &'a self,
        endpoint: &'a Endpoint,
        request: Request,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        Box::pin(async move {
            let url = request.url().clone();
            self.client(endpoint, &url)?
                .execute(request)
                .await
                .map_err(|error| classify(error, &url))
        })
    }
}

fn pool_key(tls: &TlsSettings) -> Key {
    let identity = tls.identity.as_ref().map(|pem| pem.expose()).unwrap_or_default();
    Key::of(&[&tls.roots.concat(), identity, &[u8::from(tls.skip_verify)]])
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
    // An I/O error's `source` skips the error that it wraps.
    let causes = std::iter::successors(Some(&error as &(dyn StdError + 'static)), |&cause| {
        match cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped),
            None => cause.source(),
        }
    });
    for cause in causes {
        if cause.is::<Blocked>() {
            return blocked(url);
        }
        if let Some(tls) = cause.downcast_ref::<rustls::Error>() {
            let fault = match tls {
                rustls::Error::InvalidCertificate(_) => TlsFault::Certificate,
                rustls::Error::InvalidMessage(_) => TlsFault::NotTls,
                _ => TlsFault::Handshake,
            };
            return Error::Tls { host, fault, cause: root_cause(tls) };
        }
    }
    Error::Unreachable { host, cause: root_cause(&error) }
}
