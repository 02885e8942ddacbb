//! Azure Container Registry: an Entra token, exchanged at the registry for a refresh token.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use http::Request;
use serde_json::Value;
use url::form_urlencoded::Serializer;

use super::{
    Cloud, CloudClients,
    azure_identity::{Application, AzureIdentity, ClientCredential, Directory},
    checked, env,
};
use crate::{
    credentials::{Account, Claims, Login, ProviderError, is_object_name},
    support::Secret,
};

/// A token for this audience opens registries and nothing else in the subscription.
const AUDIENCE: &str = "https://containerregistry.azure.net";
const METADATA_SERVICE: &str = "http://169.254.169.254";
const METADATA_API_VERSION: &str = "2018-02-01";
const USERNAME: &str = "00000000-0000-0000-0000-000000000000";
/// For a refresh token that states no expiry. ACR's last three hours.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(3600);
/// The metadata service answers 404 or 410 while it is updated, and asks to be tried again.
const METADATA_PAUSES: [u64; 4] = [250, 500, 1000, 2000];
const CLIENT_ID: &str = "azure.workload.identity/client-id";
const TENANT_ID: &str = "azure.workload.identity/tenant-id";
const TOKEN_AUDIENCE: &str = "api://AzureADTokenExchange";

/// Logins for Azure Container Registry.
pub struct Azure {
    /// Read for each token, so that a rotated secret is picked up.
    config: Option<PathBuf>,
    principal: Option<String>,
}

impl Azure {
    pub fn new(config: Option<PathBuf>) -> Result<Self, String> {
        let principal = match AzureIdentity::discover(config.as_deref(), env)? {
            AzureIdentity::Managed(id) => id,
            AzureIdentity::Application(app) => Some(format!("{}/{}", app.tenant, app.client)),
        };
        Ok(Self { config, principal })
    }

    async fn read<T: Send + 'static>(
        &self,
        discover: fn(Option<&Path>) -> Result<T, String>,
    ) -> Result<T, ProviderError> {
        let config = self.config.clone();
        let read = tokio::task::spawn_blocking(move || discover(config.as_deref())).await;
        read.unwrap_or_else(|error| Err(error.to_string())).map_err(ProviderError::Failed)
    }
}

impl Cloud for Azure {
    const NAME: &str = "azure";
    const ANNOTATIONS: &[&str] = &[CLIENT_ID, TENANT_ID];

    fn principal(&self) -> Option<String> {
        self.principal.clone()
    }

    async fn login(
        &self,
        transport: &CloudClients,
        registry: &str,
    ) -> Result<(Login, Duration), ProviderError> {
        match self.read(|config| AzureIdentity::discover(config, env)).await? {
            AzureIdentity::Managed(id) => {
                exchange(transport, registry, None, &ask_metadata(transport, id.as_deref()).await?)
                    .await
            }
            AzureIdentity::Application(app) => sign_in(transport, registry, &app).await,
        }
    }

    async fn login_as(
        &self,
        transport: &CloudClients,
        registry: &str,
        account: &Account,
    ) -> Result<(Login, Duration), ProviderError> {
        let is_id = |id: &str| is_object_name(&id.to_ascii_lowercase());
        let client =
            checked(account, CLIENT_ID, "a client ID", is_id)?.unwrap_or_default().to_owned();
        let tenant = checked(account, TENANT_ID, "a tenant ID", is_id)?.map(str::to_owned);
        let directory = self.read(|config| Directory::discover(config, env)).await?;
        let tenant = tenant.or(directory.tenant).ok_or_else(|| {
            ProviderError::Failed(format!(
                "set the annotation {TENANT_ID}, or the daemon's AZURE_TENANT_ID"
            ))
        })?;
        let proof =
            ClientCredential::Token(account.token(TOKEN_AUDIENCE).await?.text().into_owned());
        let app = Application { authority: directory.authority, tenant, client, proof };
        sign_in(transport, registry, &app).await
    }
}

async fn sign_in(
    transport: &CloudClients,
    registry: &str,
    app: &Application,
) -> Result<(Login, Duration), ProviderError> {
    let answer = transport.send(entra_request(app, registry, &proof(&app.proof).await?)).await?;
    exchange(transport, registry, Some(&app.tenant), &answer).await
}

/// Trades the Entra token in `answer` for the registry's own.
async fn exchange(
    transport: &CloudClients,
    registry: &str,
    tenant: Option<&str>,
    answer: &[u8],
) -> Result<(Login, Duration), ProviderError> {
    let access_token = token(answer, "access_token")?;
    let mut form = vec![
        ("grant_type", "access_token"),
        ("service", registry),
        ("access_token", &access_token),
    ];
    form.extend(tenant.map(|tenant| ("tenant", tenant)));
    let exchange = post(format!("https://{registry}/oauth2/exchange"), &form);
    let refresh_token = token(&transport.send(exchange).await?, "refresh_token")?;
    let lifetime = Claims::of(refresh_token.as_bytes()).and_then(|claims| claims.time_left());
    Ok((Login::basic(USERNAME, Secret::new(refresh_token)), lifetime.unwrap_or(ASSUMED_LIFETIME)))
}

async fn ask_metadata(
    transport: &CloudClients,
    id: Option<&str>,
) -> Result<Vec<u8>, ProviderError> {
    let mut pauses = METADATA_PAUSES.into_iter().map(Duration::from_millis);
    loop {
        let cause = match transport.exchange(metadata_request(id)).await? {
            Ok(answer) => return Ok(answer),
            Err((status, cause)) if matches!(status.as_u16(), 404 | 410 | 429 | 500..) => cause,
            Err((_, refusal)) => return Err(refusal),
        };
        let pause = pauses.next().ok_or_else(|| ProviderError::Unavailable(cause.to_string()))?;
        tokio::time::sleep(pause).await;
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

async fn proof(proof: &ClientCredential) -> Result<String, ProviderError> {
    match proof {
        ClientCredential::Secret(secret) | ClientCredential::Token(secret) => Ok(secret.clone()),
        ClientCredential::TokenFile(path) => match tokio::fs::read_to_string(path).await {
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
        ClientCredential::Secret(_) => form.push(("client_secret", proof)),
        ClientCredential::Token(_) | ClientCredential::TokenFile(_) => form.extend([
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
