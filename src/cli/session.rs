//! A client for the API: of a daemon, or of the same service run in this process.

mod dial;
mod tunnel;

use std::{path::PathBuf, time::Duration};

pub use dial::{blame_tls, plain_address};
use tokio::task::JoinSet;
use tonic::transport::Channel;
use tunnel::{LoginSession, Needs, Tunnel};

use super::{
    Error,
    args::{Common, Format, IdentityArgs, SubjectArgs},
    files::{read, read_docker_config},
    in_process::{self, OwnEndpoint, Work},
    target::{Concern, Destination},
};
use crate::{
    proto::{self, identity::Source, image_metadata_service_client::ImageMetadataServiceClient},
    support::Secret,
};

/// How many calls a command makes at once, where it has one for each image.
pub const CONCURRENT_CALLS: usize = 16;
const MAX_REPLY_BYTES: usize = 256 << 20;

/// A command's connection to a daemon, or to the API in its own process.
pub struct ApiClient {
    pub client: ImageMetadataServiceClient<Channel>,
    /// The registry endpoint in this process, for a scan without a daemon.
    pub own_endpoint: Option<OwnEndpoint>,
    token_file: Option<PathBuf>,
    /// The kubectl plugin's, at the cluster's daemon.
    login: Option<LoginSession>,
    timeout: Option<Duration>,
    in_process: JoinSet<()>,
}

impl ApiClient {
    pub async fn open(common: Common, target: &Destination, work: Work<'_>) -> Result<Self, Error> {
        if target.address.is_some() && common.reach.trust_policy.is_some() {
            let conflict = "--trust-policy: a daemon (--addr, IMGMETA_ADDR) applies only its own";
            return Err(Error::Usage(conflict.to_owned()));
        }
        let tunnel = match (needs(work), &common.reach.trust_policy) {
            (Some(needs), None) if let Some(cluster) = target.cluster_with_daemon()? => {
                Tunnel::open(&cluster, &needs).await?
            }
            _ => None,
        };
        let (tunnel, login) = tunnel.map(|tunnel| (tunnel.channel, tunnel.login)).unzip();
        let (channel, tasks, own_endpoint) = match (tunnel, &target.address) {
            (Some(channel), _) => (channel, JoinSet::new(), None),
            (None, Some(address)) => {
                (dial::dial(address, &common.daemon, common.timeout).await?, JoinSet::new(), None)
            }
            (None, None) => {
                in_process::start(common.reach, common.node_auth_file, target.cluster()?, work)
                    .await?
            }
        };
        let client =
            ImageMetadataServiceClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
        let token_file =
            common.daemon.token_file.filter(|_| target.address.is_some() && login.is_none());
        Ok(Self {
            client,
            own_endpoint,
            token_file,
            login,
            timeout: common.timeout,
            in_process: tasks,
        })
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
        let token = match &self.token_file {
            Some(path) => Some(Secret::new(read("--token-file", path)?)),
            None => self.login.as_ref().and_then(LoginSession::token),
        };
        if let Some(token) = token {
            let header = tonic::metadata::AsciiMetadataValue::try_from(
                [b"Bearer ", token.expose().trim_ascii()].concat(),
            );
            let mut header = header.map_err(|_| {
                let path = self.token_file.clone().unwrap_or_default();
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
    pub fn renews_token(&self) -> bool {
        self.token_file.is_some() || self.login.is_some()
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

/// What a daemon must serve to do `work`. `None` for work that stays in this process.
fn needs(work: Work<'_>) -> Option<Needs<'_>> {
    let (namespace, inventory) = match work {
        Work::Inventory(namespace) => (namespace, true),
        Work::Image(Some(Source::Workload(workload))) => (workload.namespace.as_str(), true),
        Work::Image(Some(Source::Pod(pod))) => (pod.namespace.as_str(), false),
        Work::Image(_) | Work::Pods => ("", false),
        Work::Scan { .. } => return None,
    };
    Some(Needs { namespace, inventory })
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
