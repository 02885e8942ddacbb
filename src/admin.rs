//! `/metrics`, `/healthz` and `/readyz`.

use std::{sync::Arc, time::Duration};

use axum::{Router, routing::get};
use http::{StatusCode, header};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;

use crate::{lifecycle::Lifecycle, metrics};

/// Latency samples pile up between scrapes unless they are folded into their buckets.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// `refresh` brings the gauges up to date, and is called for each scrape.
pub async fn serve(
    listener: TcpListener,
    recorder: PrometheusHandle,
    lifecycle: Lifecycle,
    refresh: impl Fn() + Send + Sync + 'static,
) {
    let (refresh, scraped) = (Arc::new(refresh), recorder.clone());
    let scrape = move || async move {
        refresh();
        metrics::tasks(tokio::runtime::Handle::current().metrics().num_alive_tasks());
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], scraped.render())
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
    let upkeep = async {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            recorder.run_upkeep();
        }
    };
    tokio::select! {
        _ = axum::serve(listener, routes) => {}
        () = upkeep => {}
    }
}
