//! The generated client, and shorthand for its messages.

use std::{fmt::Debug, time::Duration};

use tonic::{
    Code, Status, Streaming,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};
use tonic_types::StatusExt;

use super::in_time;

mod generated {
    tonic::include_proto!("imgmeta.v1");
}
pub use generated::*;

pub type Client = image_metadata_service_client::ImageMetadataServiceClient<
    InterceptedService<Channel, BearerToken>,
>;

/// A client that sends `token`, if any, with every call.
pub fn client(channel: Channel, token: Option<&str>) -> Client {
    Client::new(InterceptedService::new(channel, BearerToken(token.map(str::to_owned))))
        .max_decoding_message_size(32 << 20)
}

#[derive(Clone)]
pub struct BearerToken(Option<String>);

impl Interceptor for BearerToken {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, Status> {
        if let Some(token) = &self.0 {
            let value = format!("Bearer {token}").parse().unwrap();
            request.metadata_mut().insert("authorization", value);
        }
        Ok(request)
    }
}

pub fn anonymous() -> Identity {
    Identity::default()
}

pub fn inline(docker_config: impl Into<Vec<u8>>) -> Identity {
    Identity { source: Some(identity::Source::DockerConfig(docker_config.into())) }
}

/// A pod of the default ServiceAccount.
pub fn pod(namespace: &str, pull_secrets: &[&str]) -> Identity {
    let pod = PodIdentity {
        namespace: namespace.into(),
        service_account: String::new(),
        pull_secrets: pull_secrets.iter().map(|name| name.to_string()).collect(),
    };
    Identity { source: Some(identity::Source::Pod(pod)) }
}

pub fn workload(namespace: &str, kind: &str, name: &str) -> Identity {
    let workload =
        WorkloadRef { namespace: namespace.into(), kind: kind.into(), name: name.into() };
    Identity { source: Some(identity::Source::Workload(workload)) }
}

pub fn seconds(seconds: u64) -> Option<prost_types::Duration> {
    Duration::from_secs(seconds).try_into().ok()
}

/// Freshness that makes the daemon ask the registry again.
pub fn ask_again() -> Option<Freshness> {
    Some(Freshness { max_age: seconds(0), max_stale: None })
}

/// The next message of a stream, `None` at its end, or the status that ended it.
pub async fn next<T>(stream: &mut Streaming<T>) -> Result<Option<T>, Status> {
    in_time("a message on the stream", stream.message()).await
}

/// The `ErrorInfo` reason that every failed call carries.
#[track_caller]
pub fn reason(status: &Status) -> String {
    let Some(info) = status.get_details_error_info() else { panic!("no ErrorInfo in {status:?}") };
    info.reason
}

/// Assertions on the result of a call.
pub trait Outcome {
    /// Asserts that the call failed with this code and reason, and returns its message.
    #[track_caller]
    fn fails_with(self, code: Code, reason: &str) -> String;

    /// Asserts that the registry accepted none of the credentials, and returns the message.
    #[track_caller]
    #[expect(clippy::wrong_self_convention, reason = "an assertion, not a predicate")]
    fn is_refused(self) -> String
    where
        Self: Sized,
    {
        self.fails_with(Code::PermissionDenied, "CREDENTIALS_REJECTED")
    }
}

impl<T: Debug> Outcome for Result<T, Status> {
    fn fails_with(self, code: Code, expected: &str) -> String {
        let status = self.expect_err(expected);
        assert_eq!((status.code(), &*reason(&status)), (code, expected), "{}", status.message());
        status.message().to_owned()
    }
}

impl GetImageConfigRequest {
    pub fn new(image: &str, identity: &Identity) -> Self {
        Self { image: image.into(), identity: Some(identity.clone()), ..Self::default() }
    }
}

impl GetImageConfigResponse {
    /// The entrypoint's words, joined by spaces.
    pub fn entrypoint(&self) -> String {
        self.config.as_ref().unwrap().entrypoint.join(" ")
    }
}

macro_rules! provenance_shorthand {
    ($($message:ty),*) => {$(
        impl $message {
            pub fn cache(&self) -> CacheStatus {
                self.provenance.as_ref().unwrap().cache()
            }

            pub fn credential(&self) -> &CredentialSource {
                self.provenance.as_ref().unwrap().credential.as_ref().unwrap()
            }

            pub fn warnings(&self) -> String {
                self.provenance.as_ref().unwrap().warnings.join("\n")
            }
        }
    )*};
}

provenance_shorthand!(
    GetImageConfigResponse,
    ResolveDigestResponse,
    ResolvedContainer,
    Binding,
    ListTagsResponse,
    SelectTagResponse,
    WatchImageResponse,
    ListReferrersResponse,
    GetArtifactResponse
);
