//! Azure Container Registry: an Entra token, exchanged at the registry for a refresh token.

use std::{path::PathBuf, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::Request;
use serde_json::Value;
use url::form_urlencoded::Serializer;

use super::{
    Cloud, Transport,
    azure_identity::{Application, Identity, Proof},
    env, until,
};
use crate::{
    credentials::{Login, ProviderError},
    support::Secret,
};

/// A token for this audience opens registries and nothing else in the subscription.
const AUDIENCE: &str = "https://containerregistry.azure.net";
const METADATA_SERVICE: &str = "http://169.254.169.254";
const METADATA_API_VERSION: &str = "2018-02-01";
const USERNAME: &str = "00000000-0000-0000-0000-000000000000";
/// For a refresh token that states no expiry. ACR's last three hours.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(3600);

pub struct Azure {
    /// Read for each token, so that a rotated secret is picked up.
    config: Option<PathBuf>,
    principal: Option<String>,
}

impl Azure {
    pub fn new(config: Option<PathBuf>) -> Result<Self, String> {
        let principal = match Identity::discover(config.as_deref(), env)? {
            Identity::Managed(id) => id,
            Identity::Application(app) => Some(format!("{}/{}", app.tenant, app.client)),
        };
        Ok(Self { config, principal })
    }

    async fn identity(&self) -> Result<Identity, String> {
        let config = self.config.clone();
        tokio::task::spawn_blocking(move || Identity::discover(config.as_deref(), env))
            .await
            .map_err(|error| error.to_string())?
    }
}

impl Cloud for Azure {
    const NAME: &str = "azure";

    fn principal(&self) -> Option<String> {
        self.principal.clone()
    }

    async fn login(
        &self,
        transport: &Transport,
        registry: &str,
    ) -> Result<(Login, Duration), ProviderError> {
        let identity = self.identity().await.map_err(ProviderError::Failed)?;
        let (request, tenant) = match &identity {
            Identity::Managed(id) => (metadata_request(id.as_deref()), None),
            Identity::Application(app) => {
                let proof = proof(&app.proof).await?;
                (entra_request(app, registry, &proof), Some(app.tenant.as_str()))
            }
        };
        let access_token = token(&transport.send(request).await?, "access_token")?;

        let mut form = vec![
            ("grant_type", "access_token"),
            ("service", registry),
            ("access_token", &access_token),
        ];
        form.extend(tenant.map(|tenant| ("tenant", tenant)));
        let exchange = post(format!("https://{registry}/oauth2/exchange"), &form);
        let refresh_token = token(&transport.send(exchange).await?, "refresh_token")?;
        let lifetime = expiry(&refresh_token).map_or(ASSUMED_LIFETIME, until);
        Ok((Login::basic(USERNAME, Secret::new(refresh_token)), lifetime))
    }
}

fn metadata_request(id: Option<&str>) -> http::Result<Request<Vec<u8>>> {
    let mut query = vec![("api-version", METADATA_API_VERSION), ("resource", AUDIENCE)];
    query.extend(id.map(|id| {
        let is_resource = id.to_ascii_lowercase().contains("/subscriptions/");
        (if is_resource { "msi_res_id" } else { "client_id" }, id)
    }));
    let service = env("AZURE_POD_IDENTITY_AUTHORITY_HOST");
    let service = service.as_deref().unwrap_or(METADATA_SERVICE).trim_end_matches('/');
    Request::get(format!("{service}/metadata/identity/oauth2/token?{}", encode(&query)))
        .header("metadata", "true")
        .body(Vec::new())
}

async fn proof(proof: &Proof) -> Result<String, ProviderError> {
    match proof {
        Proof::Secret(secret) => Ok(secret.clone()),
        Proof::TokenFile(path) => match tokio::fs::read_to_string(path).await {
            Ok(token) => Ok(token.trim().to_owned()),
            Err(error) => {
                Err(ProviderError::Failed(format!("cannot read {}: {error}", path.display())))
            }
        },
    }
}

fn entra_request(app: &Application, registry: &str, proof: &str) -> http::Result<Request<Vec<u8>>> {
    let scope = format!("{AUDIENCE}/.default");
    let mut form =
        vec![("grant_type", "client_credentials"), ("client_id", &app.client), ("scope", &scope)];
    match app.proof {
        Proof::Secret(_) => form.push(("client_secret", proof)),
        Proof::TokenFile(_) => form.extend([
            ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
            ("client_assertion", proof),
        ]),
    }
    post(app.token_url(registry), &form)
}

fn post(url: String, form: &[(&str, &str)]) -> http::Result<Request<Vec<u8>>> {
    Request::post(url)
        .header("content-type", "application/x-www-form-urlencoded")
        .body(encode(form).into())
}

fn encode(pairs: &[(&str, &str)]) -> String {
    Serializer::new(String::new()).extend_pairs(pairs).finish()
}

fn token(body: &[u8], field: &str) -> Result<String, ProviderError> {
    let answer: Value = serde_json::from_slice(body).unwrap_or_default();
    let token = answer[field].as_str().filter(|token| !token.is_empty()).map(Into::into);
    token.ok_or_else(|| ProviderError::Failed(format!("Azure's answer holds no {field}")))
}

/// The `exp` claim of a JWT. It only times the renewal, so the signature does not matter.
fn expiry(jwt: &str) -> Option<f64> {
    let claims = URL_SAFE_NO_PAD.decode(jwt.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()
}
