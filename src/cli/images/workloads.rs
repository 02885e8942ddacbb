//! Workloads as the user may list them, for what the daemon does not keep, such as their labels.

use std::collections::HashSet;

use serde::{Deserialize, de::DeserializeOwned};
use tonic::Status;
use url::form_urlencoded::Serializer;

use crate::{
    cli::{Error, target::Destination},
    cluster::{ApiRefusal, Kind, UserClient},
    credentials::is_namespace_name,
    proto::WorkloadRef,
};

const PAGE_SIZE: &str = "250";

/// Lists objects from the API server, as the user.
pub struct WorkloadLister {
    client: UserClient,
    /// Empty is all.
    namespace: String,
}

#[derive(Deserialize)]
struct ObjectPage<T> {
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct PageMetadata {
    r#continue: Option<String>,
}

#[derive(Deserialize)]
struct NamedObject {
    metadata: ObjectNames,
}

#[derive(Deserialize)]
struct ObjectNames {
    namespace: String,
    name: String,
}

impl WorkloadLister {
    /// `purpose` is the flag or command that needs it.
    pub async fn connect(
        target: &Destination,
        namespace: &str,
        purpose: &str,
    ) -> Result<Self, Error> {
        if !namespace.is_empty() && !is_namespace_name(namespace) {
            return Err(Error::Usage(format!("\"{namespace}\" is not a valid namespace")));
        }
        let location = target.cluster()?.ok_or_else(|| {
            Error::Usage(format!(
                "{purpose} asks the API server, and there is no kubeconfig: set KUBECONFIG or pass --kubeconfig"
            ))
        })?;
        let client = UserClient::connect(&location).await.map_err(Error::Usage)?;
        Ok(Self { client, namespace: namespace.to_owned() })
    }

    /// The workloads whose own labels match, by the API server's rules.
    pub async fn labelled(&self, selector: &str) -> Result<HashSet<WorkloadRef>, Error> {
        let mut found = HashSet::new();
        for kind in Kind::WORKLOADS {
            let add = |NamedObject { metadata: ObjectNames { namespace, name } }| {
                found.insert(WorkloadRef { namespace, kind: kind.name().to_owned(), name });
            };
            self.pages(kind.name(), Some(selector), add).await?;
        }
        Ok(found)
    }

    /// Every object of a built-in kind, a page at a time.
    pub async fn for_each<T: DeserializeOwned>(
        &self,
        kind: &str,
        each: impl FnMut(T),
    ) -> Result<(), Error> {
        self.pages(kind, None, each).await
    }

    /// With a selector, only the objects' metadata is read.
    async fn pages<T: DeserializeOwned>(
        &self,
        kind: &str,
        selector: Option<&str>,
        mut each: impl FnMut(T),
    ) -> Result<(), Error> {
        let plural = format!("{}s", kind.to_ascii_lowercase());
        let collection = match self.namespace.as_str() {
            "" => format!("{}/{plural}", api_of(kind)),
            namespace => format!("{}/namespaces/{namespace}/{plural}", api_of(kind)),
        };
        let mut token = String::new();
        loop {
            let query = Serializer::new(String::new())
                .append_pair("limit", PAGE_SIZE)
                .append_pair("continue", &token)
                .append_pair("labelSelector", selector.unwrap_or_default())
                .finish();
            let path = format!("{collection}?{query}");
            let reply = match selector {
                Some(_) => self.client.list_metadata::<ObjectPage<T>>(&path).await,
                None => self.client.get(&path).await,
            };
            let unlisted = |cause| format!("{plural} cannot be listed: {cause}");
            let page = match reply.map_err(|cause| Status::unavailable(unlisted(cause)))?.outcome {
                Ok(page) => page,
                Err(ApiRefusal { code: 400, message }) if selector.is_some() => {
                    return Err(Error::Usage(format!("--selector: {message}")));
                }
                Err(ApiRefusal { code: 401 | 403, message }) => {
                    let hint =
                        if self.namespace.is_empty() { "; name one namespace with -n" } else { "" };
                    return Err(Status::permission_denied(format!("{message}{hint}")).into());
                }
                Err(refusal) => return Err(Status::unavailable(unlisted(refusal.message)).into()),
            };
            page.items.into_iter().flatten().for_each(&mut each);
            token = page.metadata.r#continue.unwrap_or_default();
            if token.is_empty() {
                return Ok(());
            }
        }
    }
}

/// The API group of a built-in kind that holds a pod or its template.
pub fn group_of(kind: &str) -> &'static str {
    match kind {
        "Pod" | "ReplicationController" => "",
        "Job" | "CronJob" => "batch",
        _ => "apps",
    }
}

fn api_of(kind: &str) -> String {
    match group_of(kind) {
        "" => "/api/v1".to_owned(),
        group => format!("/apis/{group}/v1"),
    }
}
