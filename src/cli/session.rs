//! A client for the API: of a daemon, or of the same service run in this process.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::future;
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use super::{
    Error,
    args::{Common, Daemon, Format, Identity, Subject},
};
use crate::{
    app::{
        self, App,
        config::{Config, LogFormat},
    },
    credentials::{Dialect, DockerConfig, Fingerprinter, Origin, providers::docker_helpers},
    model::proto::{
        self, identity::Source, image_metadata_service_client::ImageMetadataServiceClient,
    },
    server::{
        Connection,
        grpc::{self, Router},
    },
    support::{Secret, root_cause},
};

const DEFAULT_DAEMON: &str = "127.0.0.1:50051";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 256 << 20;
/// A credential helper may ask its user to unlock a keychain.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Session {
    pub client: ImageMetadataServiceClient<Channel>,
    pub identity: Option<proto::Identity>,
    token_file: Option<PathBuf>,
    timeout: Option<Duration>,
    _in_process: JoinSet<()>,
}

impl Session {
    pub async fn open(common: Common, identity: Option<&Identity>) -> Result<Self, Error> {
        let message = identity.map(identity_message).transpose()?.flatten();
        let (token_file, timeout) = (common.daemon.token_file.clone(), common.timeout);
        let (channel, tasks) = match &common.daemon.addr {
            Some(address) => (dial(address, &common.daemon).await?, JoinSet::new()),
            None => in_process(common, identity, message.as_ref()).await?,
        };
        let client =
            ImageMetadataServiceClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
        Ok(Self { client, identity: message, token_file, timeout, _in_process: tasks })
    }

    /// For a command that means nothing without a daemon.
    pub async fn open_daemon(
        mut common: Common,
        identity: Option<&Identity>,
    ) -> Result<Self, Error> {
        common.daemon.addr.get_or_insert_with(|| DEFAULT_DAEMON.to_owned());
        Self::open(common, identity).await
    }

    pub fn request<T>(&self, message: T) -> Result<tonic::Request<T>, Error> {
        let mut request = tonic::Request::new(message);
        if let Some(timeout) = self.timeout {
            request.set_timeout(timeout);
        }
        if let Some(path) = &self.token_file {
            let token = Secret::new(read("--token-file", path)?);
            let header = tonic::metadata::AsciiMetadataValue::try_from(
                [b"Bearer ", token.expose().trim_ascii()].concat(),
            );
            let mut header = header.map_err(|_| {
                Error::Usage(format!("--token-file {}: it holds no token", path.display()))
            })?;
            header.set_sensitive(true);
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }

    /// Whether a token that was refused may since have been replaced.
    pub fn has_token_file(&self) -> bool {
        self.token_file.is_some()
    }
}

pub fn read(flag: &str, path: &Path) -> Result<Vec<u8>, Error> {
    fs::read(path).map_err(|error| Error::Usage(format!("{flag} {}: {error}", path.display())))
}

/// Checked here, where an error can name the file.
fn read_docker_config(path: &Path) -> Result<Vec<u8>, Error> {
    let content = super::text::to_utf8(read("the Docker config", path)?);
    DockerConfig::parse(
        &content,
        Dialect::Docker,
        &Origin::default(),
        &Fingerprinter::new(&Secret::default()),
    )
    .map_err(|error| {
        Error::Usage(format!("the Docker config {} is malformed: {error}", path.display()))
    })?;
    Ok(content)
}

fn identity_message(flags: &Identity) -> Result<Option<proto::Identity>, Error> {
    let namespace = flags.namespace.clone().unwrap_or_else(|| "default".to_owned());
    let source = if let Some(path) = &flags.docker_config {
        Source::DockerConfig(read_docker_config(path)?.into())
    } else if let Some(workload) = &flags.workload {
        let (kind, name) = workload
            .split_once('/')
            .ok_or(Error::Usage("--workload: expected KIND/NAME".to_owned()))?;
        Source::Workload(proto::WorkloadRef {
            namespace,
            kind: kind.to_owned(),
            name: name.to_owned(),
        })
    } else if flags.namespace.is_some()
        || flags.service_account.is_some()
        || !flags.pull_secret.is_empty()
    {
        let service_account = flags.service_account.clone().unwrap_or_default();
        Source::Pod(proto::PodIdentity {
            namespace,
            service_account,
            pull_secrets: flags.pull_secret.clone(),
        })
    } else {
        return Ok(None);
    };
    Ok(Some(proto::Identity { source: Some(source) }))
}

async fn dial(address: &str, flags: &Daemon) -> Result<Channel, Error> {
    let wants_tls = flags.server_ca_file.is_some()
        || flags.client_cert_file.is_some()
        || flags.token_file.is_some();
    let url = match address {
        _ if address.starts_with("http://") && wants_tls => {
            return Err(Error::Usage("--addr: a token or certificate needs https://".to_owned()));
        }
        _ if address.starts_with("unix:") || address.contains("://") => address.to_owned(),
        _ => format!("{}://{address}", if wants_tls { "https" } else { "http" }),
    };
    let bad_address = |error: tonic::transport::Error| {
        Error::Usage(format!("--addr {address}: {}", root_cause(&error)))
    };
    let mut endpoint =
        Endpoint::from_shared(url.clone()).map_err(bad_address)?.connect_timeout(CONNECT_TIMEOUT);
    if url.starts_with("https://") {
        endpoint = endpoint.tls_config(tls_config(flags)?).map_err(bad_address)?;
    }
    let unreachable = |error| {
        tonic::Status::unavailable(format!(
            "cannot reach the daemon at {address}: {}",
            root_cause(&error)
        ))
    };
    Ok(endpoint.connect().await.map_err(unreachable)?)
}

fn tls_config(flags: &Daemon) -> Result<ClientTlsConfig, Error> {
    let mut config = match &flags.server_ca_file {
        Some(path) => ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(read("--server-ca-file", path)?)),
        None => {
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ClientTlsConfig::new().trust_anchors(roots.roots)
        }
    };
    if let Some((certificate, key)) =
        flags.client_cert_file.as_ref().zip(flags.client_key_file.as_ref())
    {
        let (certificate, key) =
            (read("--client-cert-file", certificate)?, read("--client-key-file", key)?);
        config = config.identity(tonic::transport::Identity::from_pem(certificate, key));
    }
    Ok(config)
}

async fn in_process(
    common: Common,
    flags: Option<&Identity>,
    identity: Option<&proto::Identity>,
) -> Result<(Channel, JoinSet<()>), Error> {
    app::start_logging(LogFormat::Text, tracing::Level::ERROR);
    let mut config = Config::defaults().map_err(|error| Error::Other(error.to_string()))?;
    let source = identity.and_then(|identity| identity.source.as_ref());
    // A pod's look-up must not succeed on the strength of the user's own logins.
    let acts_as_pod = common.kubeconfig.is_some() && (flags.is_none() || source.is_some());
    config.sources.docker_config = own_docker_config().filter(|_| source.is_none() && !acts_as_pod);
    let helpers = match (source, &config.sources.docker_config) {
        (Some(Source::DockerConfig(content)), _) => docker_helpers(content),
        (_, Some(path)) => docker_helpers(&read_docker_config(path)?),
        _ => Vec::new(),
    };
    config.sources.provider_timeout = HELPER_TIMEOUT;
    config.registries.reach = common.reach;
    let cluster = &mut config.cluster;
    (cluster.no_cluster, cluster.no_warm, cluster.no_watch) =
        (common.kubeconfig.is_none(), true, true);
    cluster.kubeconfig = common.kubeconfig;
    if let Some(Source::Workload(workload)) = source {
        (cluster.no_watch, cluster.namespace) = (false, vec![workload.namespace.clone()]);
    }

    let App { api, mut background, .. } =
        App::build(&config, helpers).await.map_err(app::Error::Settings)?;
    let router = Router::new(api, None, Default::default());

    let (client_end, server_end) = tokio::io::duplex(64 << 10);
    background.spawn(grpc::serve(router, Connection::plain(server_end), Default::default()));
    let mut client_end = Some(TokioIo::new(client_end));
    let connector = tower::service_fn(move |_| {
        future::ready(client_end.take().ok_or("the in-process connection closed"))
    });
    Ok((
        Endpoint::from_static("http://in-process").connect_with_connector_lazy(connector),
        background,
    ))
}

fn own_docker_config() -> Option<PathBuf> {
    let dir = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let path = dir.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json");
    // Docker takes an empty file for no config.
    fs::metadata(&path).is_ok_and(|file| file.len() > 0).then_some(path)
}

/// A session for one image, and how to print its answer.
pub struct Asking {
    pub session: Session,
    pub image: String,
    pub identity: Option<proto::Identity>,
    pub format: Format,
}

impl Asking {
    pub async fn about(subject: Subject) -> Result<Self, Error> {
        let format = subject.common.output;
        let session = Session::open(subject.common, Some(&subject.identity)).await?;
        Ok(Self { identity: session.identity.clone(), session, image: subject.image, format })
    }
}
