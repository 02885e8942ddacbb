//! The kubectl plugin's way to the cluster's daemon: TLS through a port-forward, as the kubeconfig's user.

mod announcement;
mod login;

use std::time::Duration;

use announcement::Announcement;
pub use announcement::Needs;
use hyper_util::rt::TokioIo;
pub use login::LoginSession;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use url::form_urlencoded::byte_serialize;

use super::dial;
use crate::{
    cli::{Error, output},
    cluster::{Location, UserClient},
    image::pod::lenient,
    support::{root_cause, tls},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The API server and the kubelet end a port-forward that stays silent.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const WITHOUT_DAEMON: &str = "working without one, with your own rights";

/// A connection to the cluster's daemon, and the login for it.
pub struct Tunnel {
    pub channel: Channel,
    pub login: LoginSession,
}

#[derive(Deserialize)]
struct ReplicaList {
    items: Vec<ReplicaPod>,
}

lenient! {
    struct ReplicaPod {
        metadata: ReplicaMetadata,
        status: ReplicaStatus,
    }

    struct ReplicaMetadata {
        name: String,
        deletion_timestamp: Option<String>,
    }

    struct ReplicaStatus {
        conditions: Vec<ReplicaCondition>,
    }

    struct ReplicaCondition {
        r#type: String,
        status: String,
    }
}

impl Tunnel {
    /// `None` if there is no daemon to be had. Either way, it says so. A daemon with the wrong
    /// certificate is an error.
    pub async fn open(cluster: &Location, needs: &Needs<'_>) -> Result<Option<Self>, Error> {
        let client = UserClient::connect(cluster).await.map_err(Error::Usage)?;
        let daemon = match Announcement::find(&client, needs).await {
            Ok(daemon) => daemon,
            Err(why) => {
                output::note("note", &format!("{why}; {WITHOUT_DAEMON}"));
                return Ok(None);
            }
        };
        let name = &daemon.server_name;
        let tunnel = match connect(&client, &daemon).await? {
            Ok(channel) => {
                let login = LoginSession::start(client, name.clone()).await;
                login.map(|login| Self { channel, login })
            }
            Err(cause) => Err(cause),
        };
        match &tunnel {
            Ok(_) => output::note("note", &format!("asking the cluster's daemon, {name}")),
            Err(cause) => {
                let text = format!("the daemon {name} cannot be used: {cause}; {WITHOUT_DAEMON}");
                output::note("warning", &text);
            }
        }
        Ok(tunnel.ok())
    }
}

/// The inner error is one that the command can do without the daemon for.
async fn connect(
    client: &UserClient,
    daemon: &Announcement,
) -> Result<Result<Channel, String>, Error> {
    let Announcement { server_name: name, port, ca, .. } = daemon;
    let tls = match ca.trim() {
        "" => dial::system_roots(),
        ca => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)),
    };
    let endpoint = Endpoint::from_shared(format!("https://{name}:{port}"));
    let endpoint = match endpoint.and_then(|endpoint| endpoint.tls_config(tls)) {
        Ok(endpoint) => endpoint,
        Err(error) => return Ok(Err(format!("its ConfigMap is invalid: {}", root_cause(&error)))),
    };
    let endpoint = endpoint.connect_timeout(CONNECT_TIMEOUT).http2_keep_alive_interval(KEEP_ALIVE);
    let route = (client.clone(), daemon.clone());
    let connector = tower::service_fn(move |_| {
        let (client, daemon) = route.clone();
        async move { forward(&client, &daemon).await.map(TokioIo::new) }
    });
    let error = match endpoint.connect_with_connector(connector).await {
        Ok(channel) => return Ok(Ok(channel)),
        Err(error) => error,
    };
    match tls::diagnose(&error) {
        None => Ok(Err(root_cause(&error))),
        Some((tls::Fault::Untrusted, _)) if ca.trim().is_empty() => {
            Ok(Err("its chart publishes no CA for its TLS certificate (kubectlPlugin.caBundle)"
                .to_owned()))
        }
        Some((fault, cause)) => Err(Error::Other(format!(
            "TLS with the daemon {name} failed: {cause}; {}. `helm upgrade` publishes its CA anew, and --no-daemon does without it",
            fault.advice()
        ))),
    }
}

/// To any replica that is ready. It is called again if that one goes away.
async fn forward(
    client: &UserClient,
    daemon: &Announcement,
) -> Result<impl AsyncRead + AsyncWrite + Unpin + Send + use<>, String> {
    let port = daemon.port.parse().map_err(|_| "its ConfigMap has no port")?;
    let selector = String::from_iter(byte_serialize(daemon.selector.as_bytes()));
    let path = format!("/api/v1/namespaces/{}/pods?labelSelector={selector}", daemon.namespace);
    let pods = client.get::<ReplicaList>(&path).await?.outcome;
    let mut pods = pods.map_err(|refusal| refusal.message)?.items;
    pods.retain(ReplicaPod::is_ready);
    fastrand::shuffle(&mut pods);
    let mut cause = "no replica is ready".to_owned();
    for pod in pods {
        match client.forward(&daemon.namespace, &pod.metadata.name, port).await {
            Ok(stream) => return Ok(stream),
            Err(error) => cause = error,
        }
    }
    Err(cause)
}

impl ReplicaPod {
    fn is_ready(&self) -> bool {
        let is_ready = |one: &ReplicaCondition| one.r#type == "Ready" && one.status == "True";
        self.metadata.deletion_timestamp.is_none() && self.status.conditions.iter().any(is_ready)
    }
}
