//! The daemon's own API, run in this process on the user's credentials.

use std::{net::Ipv4Addr, path::PathBuf, sync::Arc, time::Duration};

use futures::future;
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;
use tonic::transport::{Channel, Endpoint};

use super::{
    Error,
    files::{own_docker_config, read_docker_config},
};
use crate::{
    api::{Api, Authentication, CallerPolicy, Port, TokenFile, Trust},
    app::{
        self, App,
        config::{Config, LogFormat, ReachFlags},
    },
    cluster::Location,
    credentials::{KeyRules, providers::docker_helpers},
    proto::identity::Source,
    server::{
        Address, Connection, Listener,
        grpc::{self, Router},
        http::{self, Routes, ServeImages},
    },
    support::Secret,
};

/// A credential helper may ask its user to unlock a keychain.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// Longer than an inventory takes, so that no image is read twice.
const INVENTORY_TTL: Duration = Duration::from_secs(3600);

/// Fetches under way at one registry. A command has no other tenant to leave room for.
const CONCURRENCY: u32 = 32;

/// What a command will ask, so that only the parts it needs are started.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    Image(Option<&'a Source>),
    Pods,
    /// Of one namespace. An empty one is all.
    Inventory(&'a str),
    /// An inventory, and its images. With `follows`, it is kept up to date.
    Scan {
        namespace: &'a str,
        follows: bool,
    },
}

/// A registry endpoint on loopback, which knows one password.
pub struct OwnEndpoint {
    pub address: Address,
    pub password: Secret,
}

/// The API serves the channel until the tasks are dropped.
pub async fn start(
    reach: ReachFlags,
    node_auth_file: Option<PathBuf>,
    cluster: Option<Location>,
    work: Work<'_>,
) -> Result<(Channel, JoinSet<()>, Option<OwnEndpoint>), Error> {
    app::start_logging(LogFormat::Text, tracing::Level::ERROR);
    let mut config = Config::defaults().map_err(|error| Error::Other(error.to_string()))?;
    // A pod's look-up must not succeed on the strength of the user's own logins.
    let acts_as_user = matches!((work, &cluster), (Work::Image(None), _) | (Work::Pods, None));
    config.sources.docker_config =
        node_auth_file.or_else(|| own_docker_config().filter(|_| acts_as_user));
    let helpers = match (work, &config.sources.docker_config) {
        (Work::Image(Some(Source::DockerConfig(content))), _) => docker_helpers(content),
        (_, Some(path)) => docker_helpers(&read_docker_config(path)?),
        _ => Vec::new(),
    };
    if acts_as_user || matches!(work, Work::Image(Some(Source::DockerConfig(_)))) {
        config.sources.key_rules = KeyRules::Docker;
    }
    config.sources.provider_timeout = HELPER_TIMEOUT;
    config.registries.reach = reach;
    config.load.namespace_concurrency = CONCURRENCY;

    let listed = match work {
        Work::Image(Some(Source::Workload(workload))) => Some(workload.namespace.as_str()),
        Work::Inventory(namespace) | Work::Scan { namespace, .. } => Some(namespace),
        Work::Image(_) | Work::Pods => None,
    };
    let is_inventory = matches!(work, Work::Inventory(_) | Work::Scan { .. });
    let is_one_shot = is_inventory && !matches!(work, Work::Scan { follows: true, .. });
    let flags = &mut config.cluster;
    (flags.no_cluster, flags.no_watch) = (cluster.is_none(), listed.is_none());
    (flags.location, flags.no_warm, flags.one_shot) = (cluster, !is_inventory, is_one_shot);
    flags.namespace.extend(listed.filter(|name| !name.is_empty()).map(str::to_owned));
    if is_one_shot {
        config.cache.ttl = INVENTORY_TTL;
    }

    let App { api, trust, mut background, .. } =
        App::build(&config, helpers).await.map_err(app::Error::Settings)?;
    let endpoint = match work {
        Work::Scan { .. } => Some(serve_images(&api, &trust, &mut background)?),
        _ => None,
    };
    let peer = api.connections().admit(Port::Local, None).await;
    let router = Router::new(api, CallerPolicy::new(&trust, None), Default::default());

    let (client_end, server_end) = tokio::io::duplex(64 << 10);
    background.spawn(grpc::serve(router, Connection::plain(server_end, peer), Default::default()));
    let mut client_end = Some(TokioIo::new(client_end));
    let connector = tower::service_fn(move |_| {
        future::ready(client_end.take().ok_or("the in-process connection closed"))
    });
    Ok((
        Endpoint::from_static("http://in-process").connect_with_connector_lazy(connector),
        background,
        endpoint,
    ))
}

/// Other users of the machine can reach loopback, so the listener trusts nobody but the password's
/// holder, and that only under `/v2/`.
fn serve_images(
    api: &Arc<Api>,
    trust: &Trust,
    tasks: &mut JoinSet<()>,
) -> Result<OwnEndpoint, Error> {
    let mut random = [0; 32];
    aws_lc_rs::rand::fill(&mut random)
        .map_err(|_| Error::Other("the system gives no random bytes".to_owned()))?;
    let password = Secret::new(hex::encode(random));
    let passwords = Some(TokenFile::of(password.clone()).trusted(trust));
    let settings = http::Settings { images: Some(ServeImages { passwords }), ..Default::default() };
    let routes = Routes::new(api.clone(), settings);
    let nobody = CallerPolicy::new(trust, Some(Authentication::new(None, Vec::new())));
    let handler = move |connection, draining| {
        http::serve(routes.clone(), nobody.clone(), connection, draining)
    };
    let (listener, address) = Listener::bind(&Address::Tcp((Ipv4Addr::LOCALHOST, 0).into()))?;
    tasks.spawn(listener.serve(api.connections(), Port::Http, None, handler, future::pending()));
    Ok(OwnEndpoint { address, password })
}
