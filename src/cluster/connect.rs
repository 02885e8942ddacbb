//! Finding the API server.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::watch::WATCH_SECONDS;
use crate::support::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A watch is renewed each `WATCH_SECONDS`, so a longer silence is a dead connection.
const READ_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);

#[derive(Clone, Debug)]
pub enum Location {
    Kubeconfig(PathBuf),
    InCluster { url: String, service_account_dir: PathBuf },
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
        let (mut config, name) = match self {
            Self::Kubeconfig(path) => {
                (from_kubeconfig(path).await, format!("--kubeconfig {}", path.display()))
            }
            Self::InCluster { url, service_account_dir: dir } => {
                (from_mount(url, dir), dir.display().to_string())
            }
        };
        if let Ok(config) = &mut config {
            (config.connect_timeout, config.read_timeout) =
                (Some(CONNECT_TIMEOUT), Some(READ_TIMEOUT));
            config.default_retry = false;
        }
        let client =
            config.and_then(|config| Client::try_from(config).map_err(|error| root_cause(&error)));
        client.map_err(|error| format!("{name}: {error}"))
    }
}

async fn from_kubeconfig(path: &Path) -> Result<Config, String> {
    let kubeconfig = Kubeconfig::read_from(path).map_err(|error| match error {
        kube::config::KubeconfigError::ReadConfig(cause, _) => cause.to_string(),
        // The parser's own message quotes the lines around the fault, which may hold a token.
        _ => "it is not a valid kubeconfig".to_owned(),
    })?;
    let config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
    let mut config = config.map_err(|error| root_cause(&error))?;
    // HTTPS_PROXY is set for registries, and must not divert the API server's traffic.
    config.proxy_url = None;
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
