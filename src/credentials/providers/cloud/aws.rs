//! Amazon ECR, private and public, with credentials from the standard AWS chain.

use std::{collections::HashMap, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider as WebIdentity, Credential,
    DefaultCredentialProvider, ECSCredentialProvider, EnvCredentialProvider,
    IMDSv2CredentialProvider, ProcessCredentialProvider, RequestSigner, SharedConfig,
};
use reqsign_core::SignRequest;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{
    Cloud, CloudClients, checked,
    ecr::{self, EcrApi, Variant},
    env,
    reqsign::Attempt,
    until,
};
use crate::{
    credentials::{Account, Login, ProviderError},
    support::Secret,
};

/// reqsign reads a missing profile as an empty one. A real one has at least one of these.
const PROFILE_KEYS: [&str; 5] =
    ["region", "aws_access_key_id", "role_arn", "credential_process", "sso_account_id"];

const ROLE: &str = "eks.amazonaws.com/role-arn";
const AUDIENCE: &str = "sts.amazonaws.com";
const MAX_SESSION_NAME: usize = 64;

/// Logins for ECR.
pub struct Aws;

impl Cloud for Aws {
    const NAME: &str = "aws";
    const ANNOTATIONS: &[&str] = &[ROLE];

    fn principal(&self) -> Option<String> {
        let key = env("AWS_SECRET_ACCESS_KEY").and(env("AWS_ACCESS_KEY_ID"));
        key.or_else(|| env("AWS_WEB_IDENTITY_TOKEN_FILE").and(env("AWS_ROLE_ARN")))
    }

    fn may_host(glob: &str) -> bool {
        ecr::is_ecr_domain(glob)
    }

    fn hosts(registry: &str) -> bool {
        EcrApi::of(registry).is_some()
    }

    async fn login(
        &self,
        transport: &CloudClients,
        registry: &str,
    ) -> Result<(Login, Duration), ProviderError> {
        let session = AwsEndpoints::new(transport, registry).await?;
        let credential = credential(&session).await?.ok_or_else(|| {
            failed("no AWS credentials: set up IRSA, Pod Identity or an instance role")
        })?;
        session.login(transport, &credential).await
    }

    async fn login_as(
        &self,
        transport: &CloudClients,
        registry: &str,
        account: &Account,
    ) -> Result<(Login, Duration), ProviderError> {
        let role = checked(account, ROLE, "the ARN of an IAM role", is_role)?.unwrap_or_default();
        let session = AwsEndpoints::new(transport, registry).await?;
        let token = account.token(AUDIENCE).await?;
        let mut name = format!("imgmeta.{}.{}", account.namespace, account.name);
        name.truncate(MAX_SESSION_NAME);
        let source =
            session.web_identity(name).with_role_arn(role).with_subject_token(token.text());
        let credential = session.attempt.ask("web identity", source).await?;
        session.login(transport, &credential.ok_or_else(|| failed("STS gave no keys"))?).await
    }
}

fn failed(message: &str) -> ProviderError {
    ProviderError::Failed(message.into())
}

fn is_role(arn: &str) -> bool {
    let ["arn", partition, "iam", "", account, role] = arn.splitn(6, ':').collect::<Vec<_>>()[..]
    else {
        return false;
    };
    partition.starts_with("aws")
        && account.len() == 12
        && account.bytes().all(|b| b.is_ascii_digit())
        && role.strip_prefix("role/").is_some_and(|name| !name.is_empty())
        && arn.bytes().all(|b| b.is_ascii_graphic())
}

/// The endpoints for one registry's token.
struct AwsEndpoints<'a> {
    api: EcrApi<'a>,
    attempt: Attempt,
    variant: Variant,
    sts_region: String,
}

impl<'a> AwsEndpoints<'a> {
    async fn new(transport: &CloudClients, registry: &'a str) -> Result<Self, ProviderError> {
        let api = EcrApi::of(registry).ok_or_else(|| failed("not an ECR registry"))?;
        let attempt = Attempt::new(transport, HashMap::new());
        // A malformed file is reported only where the credentials are to come from it.
        let profile = SharedConfig::new().load(&attempt.context).await.ok();
        let in_profile = |key: &str| profile.as_ref()?.get(key).map(str::to_owned);
        let setting = |key: &str| {
            env(&format!("AWS_{}", key.to_ascii_uppercase())).or_else(|| in_profile(key))
        };
        let is_on = |key| setting(key).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let variant = Variant {
            fips: is_on("use_fips_endpoint"),
            dual_stack: is_on("use_dualstack_endpoint"),
        };
        // A private cluster reaches STS only in its own region.
        let own_region = env("AWS_REGION").or_else(|| env("AWS_DEFAULT_REGION"));
        let has_endpoint = !is_on("ignore_configured_endpoint_urls")
            && ["endpoint_url_sts", "endpoint_url", "services"]
                .into_iter()
                .any(|key| setting(key).is_some());
        if variant == Variant::default() || has_endpoint {
            let sts_region = own_region.unwrap_or_else(|| api.region.into());
            return Ok(Self { api, attempt, variant, sts_region });
        }
        // reqsign knows neither setting, but each of its sources obeys these variables.
        let sts_region =
            own_region.or_else(|| in_profile("region")).unwrap_or_else(|| api.region.into());
        let variables = [
            ("AWS_ENDPOINT_URL_STS", format!("https://{}", variant.sts_host(&sts_region))),
            ("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "false".to_owned()),
            ("AWS_REGION", sts_region.clone()),
        ];
        let attempt =
            Attempt::new(transport, variables.map(|(name, value)| (name.to_owned(), value)).into());
        Ok(Self { api, attempt, variant, sts_region })
    }

    fn web_identity(&self, session_name: String) -> WebIdentity {
        WebIdentity::new()
            .with_region(self.sts_region.clone())
            .with_regional_sts_endpoint()
            .with_role_session_name(session_name)
    }

    async fn login(
        &self,
        transport: &CloudClients,
        credential: &Credential,
    ) -> Result<(Login, Duration), ProviderError> {
        let body = transport.send(Ok(token_request(self, credential).await?)).await?;
        decode(&body).ok_or_else(|| failed("ECR's answer holds no authorization token"))
    }
}

/// The first source that is configured decides. reqsign's own chain moves on after a failure, which
/// would hide the cause and put the node's role in place of the pod's.
async fn credential(session: &AwsEndpoints<'_>) -> Result<Option<Credential>, ProviderError> {
    let attempt = &session.attempt;
    macro_rules! offer {
        ($label:literal, $source:expr) => {
            if let Some(credential) = attempt.ask($label, $source).await? {
                return Ok(Some(credential));
            }
        };
    }
    let web_identity =
        session.web_identity(env("AWS_ROLE_SESSION_NAME").unwrap_or_else(|| "imgmeta".into()));
    offer!("environment", EnvCredentialProvider::new());
    offer!("web identity", web_identity.clone());
    let failed = |message| Err(failed(message));
    if env("AWS_WEB_IDENTITY_TOKEN_FILE").is_some() {
        return failed("web identity: AWS_ROLE_ARN is not set");
    }
    let Ok(profile) = SharedConfig::new().load(&attempt.context).await else {
        return failed("profile: the AWS config or credentials file is malformed");
    };
    if env("AWS_PROFILE").is_some() && PROFILE_KEYS.iter().all(|key| profile.get(key).is_none()) {
        return failed(
            "profile: AWS_PROFILE names no profile in the AWS config or credentials file",
        );
    }
    if let Some(role) = profile.get("role_arn")
        && let Some(file) = profile.get("web_identity_token_file")
    {
        offer!("profile", web_identity.with_role_arn(role).with_web_identity_token_file(file));
    }
    let profile = DefaultCredentialProvider::builder().no_env().no_web_identity().no_process();
    offer!("profile", profile.no_ecs().no_imds().build());
    offer!("credential_process", ProcessCredentialProvider::new());
    offer!("container credentials", ECSCredentialProvider::new());
    attempt.ask("instance metadata", IMDSv2CredentialProvider::new()).await
}

async fn token_request(
    AwsEndpoints { api, attempt, variant, .. }: &AwsEndpoints<'_>,
    credential: &Credential,
) -> Result<http::Request<Vec<u8>>, ProviderError> {
    let body = b"{}";
    let is_ignored = env("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
        .is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let configured = env(api.service.endpoint_variable).or_else(|| env("AWS_ENDPOINT_URL"));
    let url = configured
        .filter(|_| !is_ignored)
        .unwrap_or_else(|| format!("https://{}/", api.host(*variant)));
    let (mut head, ()) = http::Request::post(url)
        .header("content-type", "application/x-amz-json-1.1")
        .header("x-amz-target", api.service.target)
        // Without it reqsign leaves the body unsigned, which only S3 allows.
        .header("x-amz-content-sha256", hex::encode(Sha256::digest(body)))
        .body(())
        .map_err(|error| ProviderError::Failed(format!("invalid ECR endpoint: {error}")))?
        .into_parts();
    RequestSigner::new(api.service.signing_name, api.region)
        .sign_request(&attempt.context, &mut head, Some(credential), None)
        .await
        .map_err(|error| ProviderError::Failed(format!("cannot sign for ECR: {error}")))?;
    Ok(http::Request::from_parts(head, body.into()))
}

fn decode(body: &[u8]) -> Option<(Login, Duration)> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Answer {
        authorization_data: Data,
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Data {
        Private(Vec<Token>),
        Public(Token),
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Token {
        authorization_token: Secret,
        expires_at: Option<f64>,
    }

    let token = match serde_json::from_slice::<Answer>(body).ok()?.authorization_data {
        Data::Private(tokens) => tokens.into_iter().next()?,
        Data::Public(token) => token,
    };
    let pair = Secret::new(STANDARD.decode(token.authorization_token.expose()).ok()?);
    let mut parts = pair.expose().splitn(2, |b| *b == b':');
    let login = Login::basic(parts.next()?, Secret::new(parts.next()?));
    Some((login, token.expires_at.map(until).unwrap_or_default()))
}
