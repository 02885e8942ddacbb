//! A client for the API: of a daemon, or of the same service run in this process.

use std::{io, iter, path::PathBuf, time::Duration};

use backon::{ConstantBuilder, Retryable};
use tokio::{task::JoinSet, time::Instant};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use super::{
    Error,
    args::{Common, Daemon, Format, IdentityArgs, SubjectArgs},
    files::{read, read_docker_config},
    in_process::{self, OwnEndpoint, Work},
    target::{Concern, Destination},
};
use crate::{
    proto::{self, identity::Source, image_metadata_service_client::ImageMetadataServiceClient},
    support::{Secret, root_cause},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a daemon that was started a moment ago may take to listen.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const START_POLL: Duration = Duration::from_millis(50);
const MAX_REPLY_BYTES: usize = 256 << 20;

/// A command's connection to a daemon, or to the API in its own process.
pub struct ApiClient {
    pub client: ImageMetadataServiceClient<Channel>,
    /// The registry endpoint in this process, for a scan without a daemon.
    pub own_endpoint: Option<OwnEndpoint>,
    token_file: Option<PathBuf>,
    timeout: Option<Duration>,
    in_process: JoinSet<()>,
}

impl ApiClient {
    pub async fn open(common: Common, target: &Destination, work: Work<'_>) -> Result<Self, Error> {
        if target.address.is_some() && common.reach.trust_policy.is_some() {
            let conflict = "--trust-policy: a daemon (--addr, IMGMETA_ADDR) applies only its own";
            return Err(Error::Usage(conflict.to_owned()));
        }
        let (channel, tasks, own_endpoint) = match &target.address {
            Some(address) => {
                (dial(address, &common.daemon, common.timeout).await?, JoinSet::new(), None)
            }
            None => {
                in_process::start(common.reach, common.node_auth_file, target.cluster()?, work)
                    .await?
            }
        };
        let client =
            ImageMetadataServiceClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
        let token_file = common.daemon.token_file.filter(|_| target.address.is_some());
        Ok(Self { client, own_endpoint, token_file, timeout: common.timeout, in_process: tasks })
    }

    /// Every page, as one.
    pub async fn bindings(
        &self,
        namespace: &str,
        filter: Option<proto::BindingFilter>,
    ) -> Result<proto::ListBindingsResponse, Error> {
        self.detailed_bindings(namespace, filter, proto::BindingDetails::default()).await
    }

    pub async fn detailed_bindings(
        &self,
        namespace: &str,
        filter: Option<proto::BindingFilter>,
        details: proto::BindingDetails,
    ) -> Result<proto::ListBindingsResponse, Error> {
        let mut message = proto::ListBindingsRequest {
            namespace: namespace.to_owned(),
            filter,
            details: Some(details),
            ..Default::default()
        };
        let mut all = proto::ListBindingsResponse::default();
        loop {
            let request = self.request(message.clone())?;
            let mut page = self.client.clone().list_bindings(request).await?.into_inner();
            all.bindings.append(&mut page.bindings);
            page.warnings.retain(|warning| !all.warnings.contains(warning));
            all.warnings.append(&mut page.warnings);
            if page.next_page_token.is_empty() {
                return Ok(all);
            }
            message.page_token = page.next_page_token;
        }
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

    pub fn is_in_process(&self) -> bool {
        !self.in_process.is_empty()
    }

    /// Whether a token that was refused may since have been replaced.
    pub fn has_token_file(&self) -> bool {
        self.token_file.is_some()
    }
}

/// The identity that the flags name, and where to ask.
fn identify(
    common: &Common,
    flags: &IdentityArgs,
    concern: Option<Concern>,
) -> Result<(Destination, Option<Source>), Error> {
    let is_pod = flags.docker_config.is_none()
        && (flags.namespace.is_some()
            || flags.service_account.is_some()
            || !flags.pull_secret.is_empty()
            || flags.workload.is_some()
            || common.context.is_some());
    let own_concern = if is_pod { Concern::ImageOfPod } else { Concern::Image };
    let target = Destination::of(common, concern.unwrap_or(own_concern));
    if !is_pod {
        let config = flags.docker_config.as_deref().map(read_docker_config).transpose()?;
        return Ok((target, config.map(|config| Source::DockerConfig(config.into()))));
    }
    let namespace = flags.namespace.clone().map_or_else(|| target.namespace(), Ok)?;
    let source = match &flags.workload {
        Some(workload) => Source::Workload(workload.within(namespace)),
        None => Source::Pod(proto::PodIdentity {
            namespace,
            service_account: flags.service_account.clone().unwrap_or_default(),
            pull_secrets: flags.pull_secret.clone(),
        }),
    };
    Ok((target, Some(source)))
}

async fn dial(address: &str, flags: &Daemon, timeout: Option<Duration>) -> Result<Channel, Error> {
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
    let began = Instant::now();
    let timeout = timeout.unwrap_or(START_TIMEOUT);
    let connect = (|| endpoint.connect())
        .retry(ConstantBuilder::new().with_delay(START_POLL).without_max_times())
        .when(|error| is_not_listening(error) && began.elapsed() < timeout);
    connect.await.map_err(|error| {
        let text = format!("cannot reach the daemon at {address}: {}", root_cause(&error));
        tonic::Status::unavailable(text).into()
    })
}

/// The port is closed, or the Unix socket is not there yet.
fn is_not_listening(error: &(dyn std::error::Error + 'static)) -> bool {
    let causes = iter::successors(Some(error), |error| error.source());
    let mut kinds = causes.filter_map(|cause| Some(cause.downcast_ref::<io::Error>()?.kind()));
    kinds.any(|kind| matches!(kind, io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound))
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

/// A session for one image, and how to print its answer.
pub struct Asking {
    pub session: ApiClient,
    pub image: String,
    pub identity: Option<proto::Identity>,
    pub format: Format,
}

impl Asking {
    pub async fn about(subject: SubjectArgs) -> Result<Self, Error> {
        Self::open(subject, None).await
    }

    /// For a command that means nothing without a daemon.
    pub async fn a_daemon_about(subject: SubjectArgs) -> Result<Self, Error> {
        Self::open(subject, Some(Concern::Daemon)).await
    }

    async fn open(subject: SubjectArgs, concern: Option<Concern>) -> Result<Self, Error> {
        let format = subject.common.output;
        let (target, source) = identify(&subject.common, &subject.identity, concern)?;
        let session =
            ApiClient::open(subject.common, &target, Work::Image(source.as_ref())).await?;
        let identity = source.map(|source| proto::Identity { source: Some(source) });
        Ok(Self { identity, session, image: subject.image, format })
    }
}
