//! A ServiceAccount's Google identity: its token, exchanged in a workload identity pool.

use std::time::Duration;

use http::Request;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::OnceCell;
use url::form_urlencoded::Serializer;

use super::{AnnotationMap, CloudClients, annotation, checked, env, until};
use crate::{
    credentials::{Account, ProviderError, is_object_name},
    support::Secret,
};

const IMPERSONATED: &str = "iam.gke.io/gcp-service-account";
const POOL_PROVIDER: &str = "gcp.auth.fluxcd.io/workload-identity-provider";
/// How an account on GKE that holds its roles itself takes part.
const PULLS_AS_ITSELF: &str = "iam.gke.io/enable-wi-image-pull";
pub const ANNOTATIONS: [&str; 3] = [IMPERSONATED, POOL_PROVIDER, PULLS_AS_ITSELF];

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const TOKEN_SERVICE: &str = "https://sts.googleapis.com/v1/token";
const ACCOUNTS: &str = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts";

pub fn takes_part(annotations: &AnnotationMap) -> bool {
    annotation(annotations, IMPERSONATED).or(annotation(annotations, POOL_PROVIDER)).is_some()
        || annotation(annotations, PULLS_AS_ITSELF) == Some("true")
}

/// Exchanges a ServiceAccount's token for Google's, through a workload identity pool.
#[derive(Default)]
pub struct Federation {
    gke: OnceCell<IdentityPool>,
}

#[derive(Clone)]
struct IdentityPool {
    token_audience: String,
    /// How the token service is told of it.
    name: String,
}

impl Federation {
    pub async fn access_token(
        &self,
        transport: &CloudClients,
        account: &Account,
    ) -> Result<(Secret, Duration), ProviderError> {
        let email = checked(account, IMPERSONATED, "a Google service account's email", is_email)?;
        let form = "projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/PROVIDER";
        let pool = match checked(account, POOL_PROVIDER, form, is_pool_provider)? {
            Some(provider) => {
                let name = format!("//iam.googleapis.com/{provider}");
                IdentityPool { token_audience: name.clone(), name }
            }
            None => self.gke.get_or_try_init(|| gke_pool(transport)).await?.clone(),
        };
        let token = account.token(&pool.token_audience).await?;
        let federated = exchange(transport, &pool, &token.text()).await?;
        match email {
            Some(email) => impersonate(transport, email, &federated.0).await,
            None => Ok(federated),
        }
    }
}

fn is_email(email: &str) -> bool {
    email.split_once('@').is_some_and(|(name, domain)| {
        is_object_name(name) && is_object_name(domain) && domain.ends_with(".gserviceaccount.com")
    })
}

fn is_pool_provider(name: &str) -> bool {
    matches!(
        name.split('/').collect::<Vec<_>>()[..],
        ["projects", number, "locations", "global", "workloadIdentityPools", pool, "providers", provider]
            if number.parse::<u64>().is_ok() && is_object_name(pool) && is_object_name(provider)
    )
}

/// The pool that GKE gives the cluster in which the daemon runs.
async fn gke_pool(transport: &CloudClients) -> Result<IdentityPool, ProviderError> {
    let host = env("GCE_METADATA_HOST").unwrap_or_else(|| "metadata.google.internal".to_owned());
    let ask = |path| {
        let request = Request::get(format!("http://{host}/computeMetadata/v1/{path}"));
        transport.send(request.header("metadata-flavor", "Google").body(Vec::new()))
    };
    let answers = tokio::try_join!(
        ask("project/project-id"),
        ask("instance/attributes/cluster-location"),
        ask("instance/attributes/cluster-name"),
    );
    let advised = |why| format!("{why}; outside GKE, set the annotation {POOL_PROVIDER}");
    let answers = answers.map_err(|error| error.map_message(advised))?;
    let [project, location, cluster] =
        <[_; 3]>::from(answers).map(|answer| String::from_utf8_lossy(&answer).trim().to_owned());
    let token_audience = format!("{project}.svc.id.goog");
    let name = format!(
        "identitynamespace:{token_audience}:https://container.googleapis.com/v1/projects/{project}\
         /locations/{location}/clusters/{cluster}"
    );
    Ok(IdentityPool { token_audience, name })
}

async fn exchange(
    transport: &CloudClients,
    pool: &IdentityPool,
    token: &str,
) -> Result<(Secret, Duration), ProviderError> {
    #[derive(Deserialize)]
    struct Answer {
        access_token: Secret,
        #[serde(default)]
        expires_in: u64,
    }
    let form = [
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("audience", &pool.name),
        ("scope", SCOPE),
        ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
        ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
        ("subject_token", token),
    ];
    let body = Serializer::new(String::new()).extend_pairs(form).finish();
    let request =
        Request::post(TOKEN_SERVICE).header("content-type", "application/x-www-form-urlencoded");
    let answer: Answer = decode(&transport.send(request.body(body.into())).await?)?;
    Ok((answer.access_token, Duration::from_secs(answer.expires_in)))
}

async fn impersonate(
    transport: &CloudClients,
    email: &str,
    federated: &Secret,
) -> Result<(Secret, Duration), ProviderError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Answer {
        access_token: Secret,
        expire_time: String,
    }
    let request = Request::post(format!("{ACCOUNTS}/{email}:generateAccessToken"))
        .header("content-type", "application/json")
        .header("authorization", [b"Bearer ", federated.expose()].concat())
        .body(json!({ "scope": [SCOPE] }).to_string().into());
    let answer: Answer = decode(&transport.send(request).await?)?;
    let expiry = answer.expire_time.parse::<jiff::Timestamp>();
    Ok((answer.access_token, expiry.map(|time| until(time.as_second() as f64)).unwrap_or_default()))
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, ProviderError> {
    serde_json::from_slice(body)
        .map_err(|_| ProviderError::Failed("Google gave no access token".into()))
}
