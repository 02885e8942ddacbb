//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;

use axum::{Router, routing::get};
use futures::FutureExt;
use http::{StatusCode, header};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{net::TcpListener, sync::Mutex, task::spawn_blocking};
use tower::ServiceExt;

use super::{Connection, Listener, http::connection};
use crate::{metrics, support::Lifecycle};

/// `refresh` brings the gauges up to date, and is called for each scrape.
pub async fn serve(
    listener: TcpListener,
    recorder: PrometheusHandle,
    lifecycle: Lifecycle,
    refresh: impl Fn() + Send + Sync + 'static,
) {
    let (refresh, scraped) = (Arc::new(refresh), recorder.clone());
    let turn = Arc::new(Mutex::new(()));
    let scrape = move || async move {
        // It visits every binding, which no hit should wait behind.
        let turn = turn.lock_owned().await;
        let render = spawn_blocking(move || {
            let _turn = turn;
            refresh();
            scraped.render() + &metrics::per_container()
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
