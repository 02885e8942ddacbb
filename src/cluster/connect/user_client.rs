//! Requests that a command makes as its user, with the API server's own words for a refusal.

use http::{Request, header};
use http_body_util::{BodyExt, Limited};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, core::Status};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Location, login_failure};
use crate::support::{root_cause, tls};

const MAX_BODY: usize = 32 << 20;
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// A client with no cache, queue or retry.
#[derive(Clone)]
pub struct UserClient(Client);

/// What the API server answered.
pub struct ApiReply<T> {
    pub outcome: Result<T, ApiRefusal>,
    /// Those that `kubectl` would print.
    pub warnings: Vec<String>,
}

/// A status other than success.
pub struct ApiRefusal {
    pub code: u16,
    /// It may quote a webhook's path, and so a token.
    pub message: String,
}

impl UserClient {
    pub async fn connect(location: &Location) -> Result<Self, String> {
        location.client().await.map(Self)
    }

    /// Fails only if the API server gives no answer.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<ApiReply<T>, String> {
        self.send(Request::get(path).body(Vec::new())).await
    }

    /// The same for a list, of whose objects only the metadata is sent.
    pub async fn list_metadata<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<ApiReply<T>, String> {
        self.send(Request::get(path).header(header::ACCEPT, METADATA_LIST).body(Vec::new())).await
    }

    /// Fails only if the API server gives no answer.
    pub async fn create<T: DeserializeOwned>(
        &self,
        path: &str,
        object: &Value,
    ) -> Result<ApiReply<T>, String> {
        let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
        self.send(request.body(object.to_string().into_bytes())).await
    }

    /// Fails only if the API server gives no answer.
    pub async fn delete(&self, path: &str) -> Result<ApiReply<IgnoredAny>, String> {
        self.send(Request::delete(path).body(Vec::new())).await
    }

    /// A connection to a pod's port, through the API server and the kubelet.
    pub async fn forward(
        &self,
        namespace: &str,
        pod: &str,
        port: u16,
    ) -> Result<impl AsyncRead + AsyncWrite + Unpin + Send + use<>, String> {
        let pods = Api::<Pod>::namespaced(self.0.clone(), namespace);
        let mut forwarder = pods.portforward(pod, &[port]).await.map_err(|error| match error {
            kube::Error::Api(status) => status.message.clone(),
            error => cause(&error),
        })?;
        forwarder.take_stream(port).ok_or_else(|| "the port-forward has no stream".to_owned())
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: http::Result<Request<Vec<u8>>>,
    ) -> Result<ApiReply<T>, String> {
        let request = request.map_err(|error| cause(&error))?;
        let response = self.0.send(request.map(Into::into)).await;
        let (head, body) = response.map_err(|error| cause(&error))?.into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await;
        let body = body.map_err(|error| cause(&*error))?.to_bytes();
        let warnings = head.headers.get_all(header::WARNING).iter();
        let warnings = warnings.map(|value| warning_text(value.as_bytes())).collect();
        let outcome = if head.status.is_success() {
            // The decoder's message may quote a Secret.
            Ok(serde_json::from_slice(&body).map_err(|_| "its reply could not be decoded")?)
        } else {
            let status = serde_json::from_slice::<Status>(&body);
            let message = status.map_or_else(|_| head.status.to_string(), |status| status.message);
            Err(ApiRefusal { code: head.status.as_u16(), message })
        };
        Ok(ApiReply { outcome, warnings })
    }
}

/// The header is `299 - "TEXT"`.
fn warning_text(header: &[u8]) -> String {
    let header = String::from_utf8_lossy(header);
    let quoted = header.splitn(3, ' ').last().unwrap_or_default();
    serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned())
}

fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    login_failure(error).or_else(|| tls::explain(error)).unwrap_or_else(|| root_cause(error))
}
