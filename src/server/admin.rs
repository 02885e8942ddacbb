//! `/metrics`, `/healthz` and `/readyz`.

use std::{net::SocketAddr, sync::Arc};

use axum::{Router, routing::get};
use futures::FutureExt;
use http::{HeaderMap, StatusCode, header};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{net::TcpListener, sync::Mutex, task::spawn_blocking};
use tower::ServiceExt;

use super::{Connection, Listener, http::connection};
use crate::{
    api::{Authentication, Caller, Proof, TokenFile, bearer_token},
    image::{Failure, Reason},
    metrics,
    support::{Lifecycle, Secret, printable},
};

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

/// `refresh` brings the gauges up to date, and is called for each scrape.
pub async fn serve(
    listener: TcpListener,
    scrapers: Scrapers,
    recorder: PrometheusHandle,
    lifecycle: Lifecycle,
    refresh: impl Fn() + Send + Sync + 'static,
) {
    let scrapers = Arc::new(scrapers);
    let refresh = Arc::new(refresh);
    let scraped = recorder.clone();
    let turn = Arc::new(Mutex::new(()));
    let scrape = move |headers: HeaderMap| async move {
        // A refusal is no error, so that hit rates still arrive while the API server is down.
        let access = scrapers.check(&headers).await;
        // It visits every binding, which no hit should wait behind.
        let turn = turn.lock_owned().await;
        let render = spawn_blocking(move || {
            let _turn = turn;
            refresh();
            match access {
                Ok(()) => scraped.render() + &metrics::per_container(),
                Err(refusal) => format!(
                    "# Only the open series follow. For the rest: {}\n{}",
                    printable(&refusal.message),
                    metrics::open_families(&scraped.render())
                ),
            }
        });
        let text = render.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE);
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
    };
    let readiness = move || async move {
        if lifecycle.is_ready() {
            (StatusCode::OK, "ok\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "starting or draining\n")
        }
    };
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness));
    let handler = move |connection: Connection, draining| {
        let routes = routes.clone();
        let answer = move |request| routes.clone().oneshot(request).map(|Ok(reply)| reply);
        connection::serve(connection.io, answer, draining)
    };
    tokio::select! {
        () = Listener::Tcp(listener).serve(handler, None, std::future::pending()) => {}
        () = metrics::keep_up(recorder) => {}
    }
}
