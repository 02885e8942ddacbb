//! What several topics share: calls, failures by name, and replies that no registry should send.

use std::{convert::Infallible, fmt::Debug, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::stream;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tonic::{Code, Status};

pub use crate::support::{api::*, *};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A daemon whose requests time out only where a test sets `--registry-timeout`.
pub fn patient(builder: DaemonBuilder) -> DaemonBuilder {
    builder.env("IMGMETA_REGISTRY_TIMEOUT", "2m")
}

pub async fn daemon(flags: &[&str]) -> Daemon {
    patient(Daemon::builder()).args(flags).start().await
}

/// An open registry, and the reference of its image `app:v1`.
pub fn public_image() -> (Registry, String) {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:v1", &Manifest::image("/app"));
    (registry, image)
}

/// A registry whose image `app:v1` Alice and Bob may read, and its reference.
pub fn private_image(auth: Auth) -> (Registry, String) {
    let registry = Registry::start(auth);
    let image = registry.push_for(&["alice", "bob"], "app:v1", &Manifest::image("/app"));
    (registry, image)
}

/// Tags in byte order.
pub fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|n| format!("t{n:06}")).collect()
}

/// Pushes `count` tags of one image, and returns their references.
pub fn push_many(registry: &Registry, repository: &str, count: usize) -> Vec<String> {
    registry.push_tags(repository, numbered(count), &Manifest::image("/app"));
    numbered(count).iter().map(|tag| registry.reference(&format!("{repository}:{tag}"))).collect()
}

/// An image whose config has exactly this many bytes, nearly all in its command.
pub fn image_with_config_of(bytes: usize) -> Manifest {
    let head = r#"{"architecture":"s390x","config":{"Cmd":[""#;
    let tail = &format!(r#""]}},"rootfs":{{"type":"layers","diff_ids":["{}"]}}}}"#, sha256(""));
    let padding = "x".repeat(bytes - head.len() - tail.len());
    Image::new("").raw_config([head, &padding, tail].concat()).build()
}

pub fn pod_of(images: &[&str]) -> Value {
    json!({"spec": cluster::objects::pod_spec(images, &[])})
}

pub fn status(code: u16) -> StatusCode {
    StatusCode::from_u16(code).unwrap()
}

pub fn too_many_requests(retry_after: &str) -> Response {
    (status(429), [("retry-after", retry_after)]).into_response()
}

pub fn web_page(code: u16) -> Response {
    (status(code), axum::response::Html("<!DOCTYPE html><title>Sign in</title>")).into_response()
}

/// An error in the registry protocol's envelope.
pub fn explained(code: u16, message: &str) -> Response {
    let body = json!({"errors": [{"code": "DENIED", "message": message}]});
    (status(code), body.to_string()).into_response()
}

/// This many pieces of 64 KiB, with no length announced.
pub fn spaces(pieces: usize) -> Body {
    let piece = Ok::<_, Infallible>(Bytes::from(vec![b' '; 64 * KIB]));
    Body::from_stream(stream::iter(std::iter::repeat_n(piece, pieces)))
}

pub fn endless() -> Body {
    spaces(usize::MAX)
}

/// A body that begins and then neither goes on nor ends.
pub fn stalled() -> Body {
    let start = stream::iter([Ok::<_, Infallible>("{")]);
    Body::from_stream(futures::StreamExt::chain(start, stream::pending()))
}

pub type Calls = JoinSet<Result<GetImageConfigResponse, Status>>;

/// Starts a look-up of each image, and waits for none.
pub fn look_up_all(daemon: &Daemon, images: &[String], identity: &Identity) -> Calls {
    let call = |image: &String| {
        let (mut client, request) = (daemon.client(), GetImageConfigRequest::new(image, identity));
        async move { Ok(client.get_image_config(request).await?.into_inner()) }
    };
    images.iter().map(call).collect()
}

pub async fn all_succeed(calls: Calls) {
    for answer in in_time("the calls to end", calls.join_all()).await {
        answer.unwrap();
    }
}

pub fn semver(range: &str) -> TagPolicy {
    TagPolicy { rule: Some(tag_policy::Rule::Semver(range.into())), ..Default::default() }
}

pub fn by_build_time(order: tag_policy::Order, pattern: &str) -> TagPolicy {
    let rule = Some(tag_policy::Rule::Created(order.into()));
    TagPolicy { rule, pattern: pattern.into(), ..Default::default() }
}

impl Daemon {
    /// The daemon's own answer to a call with a deadline. On a loaded machine the deadline can pass
    /// while that answer is on its way, and the call is then made again.
    pub async fn get_within(
        &self,
        message: GetImageConfigRequest,
        deadline: Duration,
    ) -> Result<GetImageConfigResponse, Status> {
        eventually("an answer ahead of the deadline", async || {
            let mut request = tonic::Request::new(message.clone());
            request.set_timeout(deadline);
            match self.client().get_image_config(request).await {
                Err(status) if status.details().is_empty() => None,
                answer => Some(answer.map(tonic::Response::into_inner)),
            }
        })
        .await
    }

    pub async fn select(
        &self,
        repository: &str,
        policy: TagPolicy,
    ) -> Result<SelectTagResponse, Status> {
        let (repository, policy) = (repository.into(), Some(policy));
        let request = SelectTagRequest { repository, policy, ..Default::default() };
        Ok(in_time("SelectTag", self.client().select_tag(request)).await?.into_inner())
    }

    /// Polls every second.
    pub async fn watch(
        &self,
        image: &str,
        identity: &Identity,
        policy: Option<TagPolicy>,
    ) -> Result<tonic::Streaming<WatchImageResponse>, Status> {
        let (image, identity) = (image.into(), Some(identity.clone()));
        let request = WatchImageRequest { image, identity, policy, interval: seconds(1) };
        Ok(in_time("WatchImage", self.client().watch_image(request)).await?.into_inner())
    }

    /// Always asks the registry.
    pub async fn referrers(&self, image: &str) -> Result<ListReferrersResponse, Status> {
        let (image, freshness) = (image.into(), ask_again());
        let request = ListReferrersRequest { image, freshness, ..Default::default() };
        Ok(in_time("ListReferrers", self.client().list_referrers(request)).await?.into_inner())
    }

    pub async fn artifact(
        &self,
        reference: &str,
        max_bytes: usize,
    ) -> Result<GetArtifactResponse, Status> {
        let (reference, max_bytes) = (reference.into(), max_bytes as i64);
        let request = GetArtifactRequest { reference, max_bytes, ..Default::default() };
        Ok(in_time("GetArtifact", self.client().get_artifact(request)).await?.into_inner())
    }
}

#[track_caller]
pub fn assert_names(message: &str, name: &str) {
    assert!(message.contains(name), "{name:?} is not in: {message}");
}

/// The failures that these tests expect most. `named` must be part of the message.
#[expect(clippy::wrong_self_convention, reason = "these read as assertions")]
pub trait Failures: Outcome + Sized {
    #[track_caller]
    fn is_unavailable(self) -> String {
        self.fails_with(Code::Unavailable, "REGISTRY_UNAVAILABLE")
    }

    #[track_caller]
    fn is_rate_limited(self) {
        self.fails_with(Code::ResourceExhausted, "RATE_LIMITED");
    }

    #[track_caller]
    fn is_overloaded(self, named: &str) {
        assert_names(&self.fails_with(Code::ResourceExhausted, "OVERLOADED"), named);
    }

    #[track_caller]
    fn is_too_large(self, named: &str) {
        assert_names(&self.fails_with(Code::FailedPrecondition, "TOO_LARGE"), named);
    }

    #[track_caller]
    fn is_not_allowed(self, named: &str) {
        assert_names(&self.fails_with(Code::PermissionDenied, "REGISTRY_NOT_ALLOWED"), named);
    }
}

impl<T: Debug> Failures for Result<T, Status> {}

/// A namespace on the shared API server, and an account for a daemon that serves it.
pub struct Team {
    pub cluster: Cluster,
    pub namespace: String,
    pub account: cluster::Account,
}

impl Team {
    pub async fn new() -> Option<Self> {
        let cluster = Cluster::shared().await?;
        let namespace = cluster.namespace("team").await;
        let account = cluster.account(&[&namespace], &cluster::rbac::default_rules()).await;
        Some(Self { cluster, namespace, account })
    }

    pub async fn daemon(&self, registry: &Registry, flags: &[&str]) -> Daemon {
        let builder = patient(self.account.daemon()).args(&["--plain-http", &registry.host]);
        builder.args(flags).start().await
    }

    pub async fn deploy(&self, name: &str, image: &str) {
        let spec = cluster::objects::pod_spec(&[image], &[]);
        let deployment = cluster::objects::workload("Deployment", &self.namespace, name, spec);
        self.cluster.apply(&deployment).await;
    }
}
