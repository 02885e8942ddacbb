//! The daemon without HTTP/2 or a socket.

use std::sync::Arc;

use bytes::Bytes;
use clap::{Args, Command, FromArgMatches};
use http_body_util::{BodyExt, Full};
use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    app::App,
    config::Config,
    grpc::{Proof, Router},
    metrics,
};

pub struct InProcess {
    router: Router,
    _background: JoinSet<()>,
}

impl InProcess {
    /// Takes the flags of `serve`. It installs the metrics, so a process can start only one.
    pub async fn start(flags: &[&str]) -> Self {
        let command = Config::augment_args(Command::new("serve")).no_binary_name(true);
        let config = Config::from_arg_matches(&command.get_matches_from(flags)).unwrap();
        let recorder = metrics::install().unwrap();
        let App { service, mut background, .. } = App::build(&config, Vec::new()).await.unwrap();
        background.spawn(metrics::keep_up(recorder));
        let calls = Arc::new(Semaphore::new(config.load.max_calls as usize));
        let router = Router::new(service, Default::default(), calls);
        Self { router, _background: background }
    }

    /// Sends one gRPC frame to `path`, and returns the reply's. A failed call gives no bytes.
    pub async fn call(&self, path: &'static str, frame: Bytes) -> Bytes {
        let mut request = http::Request::new(Full::new(frame));
        *request.uri_mut() = http::Uri::from_static(path);
        let reply = self.router.call(request, &Proof::None).await.unwrap().into_body();
        reply.collect().await.unwrap().to_bytes()
    }
}
