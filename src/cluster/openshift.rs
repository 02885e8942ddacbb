//! OpenShift's mirror sets and image config.
//!
//! They are listed at intervals and not watched. They are few and small, and a change takes minutes
//! to reach the nodes.

use std::time::Duration;

use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::timeout;

use super::{Cluster, Kind, index::CLUSTER_SCOPE, watch::WatchHealth};
use crate::{
    image::{MirrorSet, OpenShiftConfig, RegistrySources},
    support::root_cause,
};

const CONFIG_API: &str = "/apis/config.openshift.io/v1";
const OPERATOR_API: &str = "/apis/operator.openshift.io/v1alpha1";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 4 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigList {
    items: Vec<ConfigObject>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigObject {
    spec: ConfigSpec,
}

/// Each kind has one of these fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigSpec {
    #[serde(
        alias = "imageDigestMirrors",
        alias = "imageTagMirrors",
        alias = "repositoryDigestMirrors"
    )]
    mirror_sets: Vec<MirrorSet>,
    registry_sources: RegistrySources,
}

impl Cluster {
    /// Whether RBAC hides the Nodes of what is OpenShift, as it does from most of its users.
    pub async fn hides_openshift_nodes(&self) -> bool {
        self.health_of(CLUSTER_SCOPE, Kind::Node) == Some(WatchHealth::Forbidden)
            && matches!(get::<ConfigList>(&self.client, CONFIG_API, "").await, Ok(Some(_)))
    }

    /// `None` if this is not OpenShift. An error says what could not be read, and why.
    pub async fn openshift_config(&self) -> Result<Option<OpenShiftConfig>, String> {
        let client = &self.client;
        // Anyone may read this, while RBAC answers 403 even for a resource that does not exist.
        if get::<ConfigList>(client, CONFIG_API, "").await?.is_none() {
            return Ok(None);
        }
        let (digest_mirrors, older_mirrors, tag_mirrors, image) = tokio::try_join!(
            mirror_sets(client, CONFIG_API, "/imagedigestmirrorsets"),
            mirror_sets(client, OPERATOR_API, "/imagecontentsourcepolicies"),
            mirror_sets(client, CONFIG_API, "/imagetagmirrorsets"),
            get::<ConfigObject>(client, CONFIG_API, "/images/cluster"),
        )?;
        Ok(Some(OpenShiftConfig {
            digest_mirrors: [digest_mirrors, older_mirrors].concat(),
            tag_mirrors,
            registry_sources: image.unwrap_or_default().spec.registry_sources,
        }))
    }
}

async fn mirror_sets(
    client: &kube::Client,
    api: &str,
    path: &str,
) -> Result<Vec<MirrorSet>, String> {
    let list = get::<ConfigList>(client, api, path).await?.unwrap_or_default();
    Ok(list.items.into_iter().flat_map(|object| object.spec.mirror_sets).collect())
}

/// `None` for what the API server does not have.
async fn get<T: DeserializeOwned>(
    client: &kube::Client,
    api: &str,
    path: &str,
) -> Result<Option<T>, String> {
    let path = format!("{api}{path}");
    let read = async {
        let request = http::Request::get(&path).body(Body::empty()).map_err(|it| it.to_string())?;
        let response = client.send(request).await.map_err(|error| root_cause(&error))?;
        match response.status() {
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::FORBIDDEN => return Err("RBAC forbids it".to_owned()),
            status if !status.is_success() => return Err(format!("the answer was {status}")),
            _ => {}
        }
        let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
        let body = body.map_err(|error| root_cause(&*error))?.to_bytes();
        serde_json::from_slice(&body).map(Some).map_err(|error| root_cause(&error))
    };
    let result = timeout(REQUEST_TIMEOUT, read).await;
    let result = result.unwrap_or_else(|_| Err("there was no answer in time".to_owned()));
    result.map_err(|cause| format!("cannot read {path}: {cause}"))
}
