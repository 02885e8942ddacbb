//! Finding the API server.

mod context;
mod lenient;
mod login;
mod tidy;
mod user_client;

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

pub use context::Context;
use kube::{Client, Config, config::ExecInteractiveMode};
pub(super) use login::login_failure;
pub use user_client::{ApiRefusal, ApiReply, UserClient};

use super::watch::WATCH_SECONDS;
use crate::{credentials::Claims, support::excerpt};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A watch is renewed each `WATCH_SECONDS`, so a longer silence is a dead connection.
const READ_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);
const USUAL_AUDIENCES: [&str; 3] = [
    "https://kubernetes.default.svc.cluster.local",
    "https://kubernetes.default.svc",
    "kubernetes.default.svc",
];

/// Where to find the API server, and the login for it.
#[derive(Clone, Debug)]
pub enum Location {
    /// The daemon's.
    Kubeconfig(PathBuf),
    /// A user's, reached as kubectl would reach it.
    Context(Box<Context>),
    InCluster {
        url: String,
        service_account_dir: PathBuf,
    },
}

impl Location {
    /// `None` outside a pod, and in one that mounts no token.
    pub fn in_cluster(service_account_dir: &Path) -> Option<Self> {
        let (host, port) =
            (env::var("KUBERNETES_SERVICE_HOST").ok()?, env::var("KUBERNETES_SERVICE_PORT").ok()?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let location = Self::InCluster {
            url: format!("https://{host}:{port}"),
            service_account_dir: service_account_dir.to_owned(),
        };
        service_account_dir.join("token").exists().then_some(location)
    }

    /// Contacts nothing, so the daemon can start while the API server is down.
    pub async fn client(&self) -> Result<Client, String> {
        let (config, name) = match self {
            Self::Kubeconfig(path) => {
                (from_kubeconfig(path).await, format!("--kubeconfig {}", path.display()))
            }
            Self::Context(context) => {
                (context.config().await, format!("context {}", context.name()))
            }
            Self::InCluster { url, service_account_dir: dir } => {
                (from_mount(url, dir), dir.display().to_string())
            }
        };
        let is_at_terminal = matches!(self, Self::Context(_));
        login::catch_bad_token(|| client(config?, is_at_terminal))
            .map_err(|error| format!("{name}: {error}"))
    }

    /// Audiences that the API server accepts: the usual ones, and those of the daemon's own token.
    pub fn audiences(&self) -> Vec<String> {
        let token = match self {
            Self::Kubeconfig(path) => Context::current(path).ok().and_then(|own| own.token()),
            Self::Context(context) => context.token(),
            Self::InCluster { service_account_dir: dir, .. } => {
                fs::read_to_string(dir.join("token")).ok()
            }
        };
        let claims = token.and_then(|token| Claims::of(token.as_bytes()));
        claims.iter().flat_map(Claims::audiences).chain(USUAL_AUDIENCES.map(String::from)).collect()
    }
}

fn client(mut config: Config, is_at_terminal: bool) -> Result<Client, String> {
    (config.connect_timeout, config.read_timeout) = (Some(CONNECT_TIMEOUT), Some(READ_TIMEOUT));
    config.default_retry = false;
    if let Some(client) = lenient::client(&config) {
        return client;
    }
    let plugin = config.auth_info.exec.clone();
    Client::try_from(config).map_err(|error| match error {
        // Its own message has the URL, which may hold a password.
        kube::Error::ProxyProtocolUnsupported { .. } => {
            "the proxy's scheme must be http, https or socks5".to_owned()
        }
        kube::Error::Auth(error) => login::explain(&error, plugin.as_ref(), is_at_terminal),
        kube::Error::HttpError(error) => {
            format!("the identity to impersonate (as) is not valid in an HTTP header: {error}")
        }
        error => excerpt(&error.to_string()),
    })
}

async fn from_kubeconfig(path: &Path) -> Result<Config, String> {
    let context = Context::current(path)?;
    // The daemon's HTTPS_PROXY is set for registries, and must not divert the API server's traffic.
    let mut config = context.config().await?;
    config.proxy_url = context.proxy()?;
    // In any other mode the plugin writes straight to the daemon's log.
    if let Some(plugin) = &mut config.auth_info.exec {
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    Ok(config)
}

/// Needs only `token` and `ca.crt`, as a projected volume mounted by hand may have nothing else.
fn from_mount(url: &str, dir: &Path) -> Result<Config, String> {
    use rustls::pki_types::{CertificateDer, pem::PemObject};

    let ca_file = dir.join("ca.crt");
    let roots = CertificateDer::pem_file_iter(&ca_file)
        .and_then(|roots| roots.map(|root| Ok(root?.to_vec())).collect());
    let mut config =
        Config::new(url.parse().map_err(|_| "KUBERNETES_SERVICE_HOST or _PORT is not an address")?);
    config.root_cert = Some(roots.map_err(|error| format!("ca.crt: {error}"))?);
    config.root_cert_file = Some(ca_file);
    config.auth_info.token_file = Some(dir.join("token").display().to_string());
    Ok(config)
}
