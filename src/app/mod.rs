//! Wiring, and the order of start-up and shutdown.

mod build;
pub mod config;

use std::io;

pub use build::App;
use config::{Config, LogFormat};
use tokio::{
    runtime::Handle,
    signal::unix::{Signal, SignalKind, signal},
    task::JoinSet,
    time::{sleep, timeout},
};
use tonic_health::{ServingStatus, server::HealthReporter};
use tracing_subscriber::{
    Layer, filter::Targets, fmt::format::FmtSpan, layer::SubscriberExt, util::SubscriberInitExt,
};

use crate::{
    api::{CallerPolicy, Port},
    metrics,
    server::{
        Address, Listener, admin, bind_tcp,
        grpc::{self, Router, SERVICE_NAME},
        raise_file_limit,
    },
    support::{Lifecycle, resident},
    warming,
};

/// The whole server's, and the API's.
const HEALTH_NAMES: [&str; 2] = ["", SERVICE_NAME];

/// Why the daemon did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.join("\nerror: "))]
    Settings(Vec<String>),
    #[error("cannot listen on {0}: {1}")]
    Bind(String, io::Error),
    #[error("cannot start: {0}")]
    Start(String),
    #[error("a background task failed: {0}")]
    Crashed(tokio::task::JoinError),
    #[error("stopped with calls still in flight")]
    Interrupted,
}

/// Only the daemon's own events are logged: kube's, for one, can quote a whole Secret.
pub fn start_logging(format: LogFormat, level: tracing::Level) {
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    // Spans are at the debug level, where each logs its time as it closes.
    let layer = layer.with_span_events(FmtSpan::CLOSE);
    let layer = match format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    let own_events = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    _ = tracing_subscriber::registry().with(layer).with(own_events).try_init();
}

pub async fn serve(config: Config) -> Result<(), Error> {
    start_logging(config.listeners.log_format, config.listeners.log_level);
    build::log_settings(&config);
    let cannot_start = |error: &dyn std::error::Error| Error::Start(error.to_string());
    let mut signals = Signals::new().map_err(|error| cannot_start(&error))?;
    let recorder = metrics::install().map_err(|error| cannot_start(&error))?;
    let App { api, cache, lifecycle, trust, authentication, tls, mut http, mut background } =
        App::build(&config, Vec::new()).await.map_err(Error::Settings)?;

    raise_file_limit();
    let mut listeners = Vec::new();
    for address in &config.listeners.listen {
        listeners.push(
            Listener::bind(address).map_err(|error| Error::Bind(address.to_string(), error))?,
        );
    }
    let admin_failed = |error| Error::Bind(config.listeners.admin_listen.to_string(), error);
    let admin_listener = bind_tcp(config.listeners.admin_listen).map_err(admin_failed)?;
    let admin_address = admin_listener.local_addr().map_err(admin_failed)?;
    let scrapers =
        admin::Scrapers::new(admin_address, http.metrics_tokens.take(), authentication.clone());

    let mut health = HealthReporter::new();
    set_ready(&lifecycle, &health, true).await;
    let mut servers = JoinSet::new();
    // First, so that every port is open once a gRPC call has been answered.
    http.serve(&api, &trust, authentication.as_ref(), &lifecycle, &mut servers)?;
    for (listener, address) in listeners {
        let authentication = authentication.clone().filter(|_| matches!(address, Address::Tcp(_)));
        let callers = CallerPolicy::new(&trust, authentication);
        let port = callers.port(Port::Grpc);
        let router = Router::new(api.clone(), callers, health.clone());
        let handler = move |connection, draining| grpc::serve(router.clone(), connection, draining);
        servers.spawn(listener.serve(
            api.connections(),
            port,
            tls.clone(),
            handler,
            lifecycle.draining(),
        ));
        tracing::info!(server = "grpc", %address, "listening");
    }

    background.spawn(resident::keep_returning());
    background.spawn(api.connections().keep_up());
    let probed = api.clone();
    background.spawn(admin::serve(
        admin_listener,
        api.connections(),
        scrapers,
        recorder,
        lifecycle.clone(),
        move || probed.is_listing(),
        move || {
            metrics::tasks(
                Handle::current().metrics().num_alive_tasks() + warming::thread::alive_tasks(),
            );
            api.report_metrics();
        },
    ));
    tracing::info!(server = "admin", address = %admin_address, "listening");

    tokio::select! {
        () = signals.next() => {}
        // Better a restart than a daemon whose watches have silently stopped.
        error = first_crash(&mut background) => return Err(Error::Crashed(error)),
    }
    tracing::info!("draining");
    set_ready(&lifecycle, &health, false).await;
    let drain = async {
        sleep(config.listeners.shutdown_delay).await;
        lifecycle.begin_drain();
        // This ends health watches, which would hold their connections open.
        for name in HEALTH_NAMES {
            health.clear_service_status(name).await;
        }
        if timeout(config.listeners.drain_timeout, servers.join_all()).await.is_err() {
            tracing::warn!("closing the connections that outlasted --drain-timeout");
        }
        cache.flush().await;
    };
    tokio::select! {
        () = drain => Ok(()),
        () = signals.next() => Err(Error::Interrupted),
    }
}

async fn set_ready(lifecycle: &Lifecycle, health: &HealthReporter, is_ready: bool) {
    lifecycle.set_ready(is_ready);
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in HEALTH_NAMES {
        health.set_service_status(name, status).await;
    }
}

/// A task with nothing to do simply returns, and that is no crash.
async fn first_crash(tasks: &mut JoinSet<()>) -> tokio::task::JoinError {
    while let Some(result) = tasks.join_next().await {
        if let Err(error) = result {
            return error;
        }
    }
    std::future::pending().await
}

/// The first two end the daemon. The third would, if a limit on file size were reached.
struct Signals([Signal; 3]);

impl Signals {
    fn new() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?,
        ]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt, _] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
