//! `/metrics`, `/healthz` and `/readyz`.

use std::{convert::Infallible, future::ready, net::SocketAddr, sync::Arc};

use axum::{Extension, Router, body::Body, routing::get};
use bytes::Bytes;
use futures::{FutureExt, stream};
use http::{HeaderMap, Request, StatusCode, header};
use hyper::body::Incoming;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{net::TcpListener, sync::Mutex, task::spawn_blocking};
use tower::ServiceExt;

use super::{Connection, Listener, connection::HttpVersions};
use crate::{
    api::{Arrival, Authentication, Caller, Connections, Port, Proof, TokenFile, bearer_token},
    image::{Failure, Reason},
    metrics,
    support::{Lifecycle, Secret, printable},
};

/// The most that an unsent scrape counts for, so that a huge one does not evict itself.
const MAX_COUNTED_BYTES: usize = 4 << 20;

/// Who may read every series. Anyone else gets those that tell nothing of a tenant.
pub enum Scrapers {
    /// The listener is reachable only from the daemon's own pod.
    Local,
    /// The holders of a token, and callers whose role allows it.
    Named { tokens: Option<TokenFile>, authentication: Option<Arc<Authentication>> },
}

impl Scrapers {
    /// As on the other listeners, loopback is trusted until some proof is configured.
    pub fn new(
        address: SocketAddr,
        tokens: Option<TokenFile>,
        authentication: Option<Arc<Authentication>>,
    ) -> Self {
        if address.ip().is_loopback() && tokens.is_none() && authentication.is_none() {
            return Self::Local;
        }
        Self::Named { tokens, authentication }
    }

    async fn check(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let Self::Named { tokens, authentication } = self else { return Ok(()) };
        match (bearer_token(headers), tokens, authentication) {
            (Some(token), Some(tokens), _) if tokens.holder(token).is_some() => Ok(()),
            (Some(token), _, Some(authentication)) => {
                let proof = Proof::Token(Secret::new(token));
                Caller::remote(authentication.clone(), proof).authorize_scrape().await
            }
            _ => Err(Reason::CallerUnknown.because(
                "send a token from --metrics-token-file, or a caller's, as \"authorization: Bearer\"",
            )),
        }
    }
}

/// The state of `/metrics`.
struct Scrapes {
    scrapers: Scrapers,
    recorder: PrometheusHandle,
    refresh: Box<dyn Fn() + Send + Sync>,
    /// One is rendered at a time.
    rendering: Arc<Mutex<()>>,
    /// Strangers queue here first, so that a scraper waits for one of them at most.
    strangers: Mutex<()>,
}

impl Scrapes {
    async fn answer(self: Arc<Self>, headers: HeaderMap, arrival: Arrival) -> Option<Body> {
        // A refusal is no error, so that hit rates still arrive while the API server is down.
        let access = {
            let _pause = arrival.pause();
            self.scrapers.check(&headers).await
        };
        let _queued = if access.is_ok() {
            arrival.prove_scraper();
            None
        } else {
            Some(self.strangers.lock().await)
        };
        let rendering = self.rendering.clone().lock_owned().await;
        let scrapes = self.clone();
        // It visits every binding, which no hit should wait behind.
        let render = spawn_blocking(move || {
            let _rendering = rendering;
            scrapes.render(access)
        });
        let parts = render.await.ok()?;
        arrival.hold(parts.iter().map(Bytes::len).sum::<usize>().min(MAX_COUNTED_BYTES));
        Some(Body::from_stream(stream::iter(parts.map(Ok::<_, Infallible>))))
    }

    /// In two parts, since every scrape shares one copy of the containers' series.
    fn render(&self, access: Result<(), Failure>) -> [Bytes; 2] {
        (self.refresh)();
        let all = self.recorder.render();
        let Err(refusal) = access else { return [all.into(), metrics::per_container()] };
        let why = printable(&refusal.message);
        let note = format!("# Only the open series follow. For the rest: {why}\n");
        [note.into(), metrics::open_families(&all).into()]
    }
}

/// `refresh` brings the gauges up to date, and is called for each scrape.
pub async fn serve(
    listener: TcpListener,
    connections: Arc<Connections>,
    scrapers: Scrapers,
    recorder: PrometheusHandle,
    lifecycle: Lifecycle,
    is_listing: impl Fn() -> bool + Clone + Send + Sync + 'static,
    refresh: impl Fn() + Send + Sync + 'static,
) {
    let scrapes = Arc::new(Scrapes {
        scrapers,
        recorder: recorder.clone(),
        refresh: Box::new(refresh),
        rendering: Arc::default(),
        strangers: Mutex::default(),
    });
    let scrape = move |Extension(arrival): Extension<Arrival>, headers: HeaderMap| async move {
        let text = scrapes.answer(headers, arrival).await.ok_or(StatusCode::SERVICE_UNAVAILABLE);
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
    };
    let readiness = move |is_listing: bool| {
        ready(match (lifecycle.is_ready(), is_listing) {
            (false, _) => (StatusCode::SERVICE_UNAVAILABLE, "starting or draining\n"),
            (true, true) => (StatusCode::SERVICE_UNAVAILABLE, "listing workloads\n"),
            (true, false) => (StatusCode::OK, "ok\n"),
        })
    };
    let once_listed = readiness.clone();
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(move || readiness(false)))
        .route("/readyz/listed", get(move || once_listed(is_listing())));
    let handler = move |connection: Connection, draining| {
        let routes = routes.clone();
        let answer = move |mut request: Request<Incoming>, _: &Proof, arrival: Arrival| {
            request.extensions_mut().insert(arrival);
            routes.clone().oneshot(request).map(|Ok(reply)| reply)
        };
        connection.serve(HttpVersions::Http, answer, draining)
    };
    let never = std::future::pending();
    tokio::select! {
        () = Listener::Tcp(listener).serve(connections, Port::Admin, None, handler, never) => {}
        () = metrics::keep_up(recorder) => {}
    }
}
