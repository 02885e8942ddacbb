//! The daemon without HTTP/2 or a socket.

use bytes::Bytes;
use clap::{Args, Command, FromArgMatches};
use http_body_util::{BodyExt, Full};
use tokio::task::JoinSet;

use crate::{
    api::{CallerPolicy, Peer, Port, Proof},
    app::{App, config::Config},
    metrics,
    server::grpc::Router,
};

pub struct InProcess {
    router: Router,
    peer: Peer,
    _background: JoinSet<()>,
}

impl InProcess {
    /// Takes the flags of `serve`. It installs the metrics, so a process can start only one.
    pub async fn start(flags: &[&str]) -> Self {
        let command = Config::augment_args(Command::new("serve")).no_binary_name(true);
        let config = Config::from_arg_matches(&command.get_matches_from(flags)).unwrap();
        let recorder = metrics::install().unwrap();
        let App { api, trust, mut background, .. } = App::build(&config, Vec::new()).await.unwrap();
        background.spawn(metrics::keep_up(recorder));
        let peer = api.connections().admit(Port::Local, None).await;
        let router = Router::new(api, CallerPolicy::new(&trust, None), Default::default());
        Self { router, peer, _background: background }
    }

    /// Sends one gRPC frame to `path`, and returns the reply's. A failed call gives no bytes.
    pub async fn call(&self, path: &'static str, frame: Bytes) -> Bytes {
        let mut request = http::Request::new(Full::new(frame));
        *request.uri_mut() = http::Uri::from_static(path);
        let arrival = self.peer.arrive(&request);
        let reply = self.router.call(request, &Proof::None, arrival).await.into_body();
        reply.collect().await.unwrap().to_bytes()
    }
}
