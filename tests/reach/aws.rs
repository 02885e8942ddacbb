//! ECR, with each source of the standard chain.

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, response::IntoResponse};
use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;
use tonic::Code;

use crate::{
    stand_ins::{
        Internet, Service, assert_mentions,
        clouds::{
            Cloud, ECR, Issuer, ROLE, ROLE_KEY_ID, ROLE_KEYS, SUBJECT_TOKEN, assert_reads,
            sts_answer,
        },
    },
    support::*,
};

/// Asserts that `daemon` reads the image, signing as `key` with `session`.
async fn assert_signs_as(aws: &Cloud, daemon: DaemonBuilder, key: &str, session: &str) {
    assert_reads(aws, aws.allow(ECR, daemon)).await;
    let call = aws.api.as_ref().unwrap().last_call();
    assert_mentions(call.header("authorization"), &[&format!("Credential={key}/")]);
    assert_eq!(call.header("x-amz-security-token"), session);
}

fn temporary_keys(key: &str) -> Value {
    json!({
        "Code": "Success",
        "AccessKeyId": key,
        "SecretAccessKey": "secret",
        "Token": "session",
        "Expiration": "2999-01-01T00:00:00Z",
    })
}

fn instance_metadata() -> Service {
    Service::start(None, |call| {
        if call.line() == "PUT /latest/api/token" {
            assert_ne!(call.header("x-aws-ec2-metadata-token-ttl-seconds"), "");
            return "imds-token".into();
        }
        assert_eq!(call.header("x-aws-ec2-metadata-token"), "imds-token");
        match call.line().strip_prefix("GET /latest/meta-data/iam/security-credentials/") {
            Some("") => "node".into(),
            Some("node") => temporary_keys("NODEKEY").to_string(),
            _ => panic!("{call:?}"),
        }
    })
}

struct Moto {
    url: String,
    http: reqwest::Client,
    _process: Process,
}

impl Moto {
    async fn start() -> Option<Self> {
        let port = free_port().to_string();
        let command = Cli::program(tools::find("moto_server")?);
        let mut process = command.args(&["-H", "127.0.0.1", "-p", &port]).spawn();
        let url = format!("http://127.0.0.1:{port}");
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        process.wait_for(async |_| http.get(format!("{url}/moto-api/")).send().await.ok()).await;
        Some(Self { url, http, _process: process })
    }

    async fn iam(&self, action: &str, fields: &[(&str, &str)]) {
        let form = [&[("Action", action), ("Version", "2010-05-08")], fields].concat();
        let scope = "AWS4-HMAC-SHA256 Credential=a/20200101/us-east-1/iam/aws4_request";
        let request = self.http.post(&self.url).header("authorization", scope).form(&form);
        request.send().await.unwrap().error_for_status().unwrap();
    }

    /// From then on moto checks every signature and the signer's policy.
    async fn authenticate_after(&self, calls: &'static str) {
        let request = self.http.post(format!("{}/moto-api/reset-auth", self.url));
        request.body(calls).send().await.unwrap().error_for_status().unwrap();
    }

    /// moto takes any web identity token, so this relay keeps the token for the test to check.
    fn sts(&self, token: Arc<Mutex<String>>) -> Server {
        let (url, http) = (self.url.clone(), self.http.clone());
        let relay = move |body: Bytes| {
            let mut form = url::form_urlencoded::parse(&body);
            *token.lock() = form.find(|(name, _)| name == "WebIdentityToken").unwrap().1.into();
            let request =
                http.post(&url).header("content-type", "application/x-www-form-urlencoded");
            async move { request.body(body).send().await.unwrap().bytes().await.unwrap() }
        };
        Server::start(Router::new().fallback(relay), None)
    }
}

#[tokio::test]
async fn self_managed_irsa_works_against_moto_with_a_token_from_the_api_server() {
    let (Some(cluster), Some(moto)) = tokio::join!(Cluster::shared(), Moto::start()) else {
        return;
    };
    let namespace = cluster.namespace("irsa").await;
    let folder = Folder::new();
    let token = cluster.token(&namespace, "default", &["sts.amazonaws.com"]).await;
    let token_file = folder.write("token", token);

    let policy = json!({
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow", "Action": "ecr:GetAuthorizationToken", "Resource": "*"}],
    });
    for role in ["reader", "powerless"] {
        moto.iam("CreateRole", &[("RoleName", role), ("AssumeRolePolicyDocument", "{}")]).await;
    }
    let policy =
        [("RoleName", "reader"), ("PolicyName", "p"), ("PolicyDocument", &policy.to_string())];
    moto.iam("PutRolePolicy", &policy).await;

    let internet = Internet::start().await;
    let registry = internet.registry(ECR);
    let image = registry.push_for(&["AWS"], "app:1", &Manifest::image("/app"));
    registry.set_password("AWS", "123456789012-auth-token");
    let received = Arc::default();
    let sts = moto.sts(Arc::clone(&received));
    let look_up_as = async |role: &str| {
        // The one call that is not signed is the exchange of the token.
        moto.authenticate_after("1").await;
        let daemon = (internet.daemon().args(&["--aws-registry", ECR]))
            .env("AWS_ROLE_ARN", &ROLE.replace("reader", role))
            .env("AWS_WEB_IDENTITY_TOKEN_FILE", &token_file)
            .env("AWS_ENDPOINT_URL_STS", &sts.url())
            .env("AWS_ENDPOINT_URL_ECR", &moto.url);
        daemon.start().await.digest(&image, &anonymous()).await
    };

    assert_eq!(look_up_as("reader").await.unwrap().credential().kind, "aws");
    let error = look_up_as("powerless").await.fails_with(Code::Unavailable, "PROVIDER_FAILED");
    assert_mentions(&error, &["not authorized to perform: ecr:GetAuthorizationToken"]);

    let review = json!({"spec": {"token": *received.lock(), "audiences": ["sts.amazonaws.com"]}});
    let review = cluster.post("/apis/authentication.k8s.io/v1/tokenreviews", &review).await;
    let user = &review["status"]["user"]["username"];
    assert_eq!(*user, format!("system:serviceaccount:{namespace}:default"));
}

#[tokio::test]
async fn irsa_uses_the_sts_of_the_clusters_own_region() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    let sts = internet.service("sts.us-west-2.amazonaws.com", sts_answer);
    let daemon = aws.inject(internet.daemon()).env("AWS_REGION", "us-west-2");
    assert_signs_as(&aws, daemon, ROLE_KEY_ID, "role-session").await;
    assert_eq!(sts.last_call().field("WebIdentityToken"), SUBJECT_TOKEN);
}

#[tokio::test]
async fn pod_identity_is_asked_directly_with_its_token() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    let agent = Service::start(None, |call| {
        assert_eq!(
            (&*call.line(), call.header("authorization")),
            ("GET /v1/credentials", SUBJECT_TOKEN)
        );
        Json(temporary_keys("PODKEY"))
    });
    let daemon = (internet.daemon())
        .env(
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            &format!("{}/v1/credentials", agent.server.url()),
        )
        .env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &aws.token_file());
    assert_signs_as(&aws, daemon, "PODKEY", "session").await;
    assert_eq!(internet.hosts(), [ECR, "api.ecr.eu-west-1.amazonaws.com"]);
}

#[tokio::test]
async fn the_nodes_role_comes_from_instance_metadata() {
    let internet = Internet::start().await;
    let (aws, metadata) = (Cloud::aws(&internet), instance_metadata());
    let daemon = internet.daemon().env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.server.url());
    assert_signs_as(&aws, daemon, "NODEKEY", "session").await;
}

#[tokio::test]
async fn keys_in_the_environment_come_before_irsa() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    let daemon = (aws.inject(internet.daemon()))
        .env("AWS_ACCESS_KEY_ID", "ENVKEY")
        .env("AWS_SECRET_ACCESS_KEY", "secret");
    assert_signs_as(&aws, daemon, "ENVKEY", "").await;
}

#[tokio::test]
async fn a_profile_gives_keys_a_process_or_a_web_identity() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    let output = json!({"Version": 1, "AccessKeyId": "PROCESSKEY", "SecretAccessKey": "secret"});
    let (process, token) =
        (aws.folder.script("keys", &format!("echo '{output}'")), aws.token_file());
    let config = format!(
        "[profile keys]\naws_access_key_id = FILEKEY\naws_secret_access_key = secret\n\
         [profile process]\ncredential_process = {process}\n\
         [profile web]\nrole_arn = {ROLE}\nweb_identity_token_file = {token}\n"
    );
    let config = aws.folder.write("config", config);
    for (profile, key, session) in [
        ("keys", "FILEKEY", ""),
        ("process", "PROCESSKEY", ""),
        ("web", ROLE_KEY_ID, "role-session"),
    ] {
        let daemon = internet.daemon().env("AWS_CONFIG_FILE", &config).env("AWS_PROFILE", profile);
        assert_signs_as(&aws, daemon, key, session).await;
    }
}

#[tokio::test]
async fn a_profile_assumes_a_role_with_its_source_profiles_keys() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    let _sts = internet.service("sts.us-west-2.amazonaws.com", |call| {
        assert_eq!((call.field("Action"), call.field("RoleArn")), ("AssumeRole", ROLE));
        assert_mentions(call.header("authorization"), &["Credential=FILEKEY/", "/us-west-2/sts/"]);
        ROLE_KEYS.replace("WithWebIdentity", "")
    });
    let config = format!(
        "[default]\nregion = us-west-2\nrole_arn = {ROLE}\nsource_profile = keys\n\
         [profile keys]\naws_access_key_id = FILEKEY\naws_secret_access_key = secret\n"
    );
    let daemon = internet.daemon().env("AWS_CONFIG_FILE", &aws.folder.write("config", config));
    assert_signs_as(&aws, daemon, ROLE_KEY_ID, "role-session").await;
}

#[tokio::test]
async fn a_broken_identity_says_why_and_never_becomes_the_nodes_role() {
    let internet = Internet::start().await;
    let (aws, metadata) = (Cloud::aws(&internet), instance_metadata());
    let (irsa, bare) = (|| aws.inject(internet.daemon()), || internet.daemon());
    let malformed = aws.folder.write("config", "[default\naws_secret_access_key = hunter2");
    let closed = format!("http://127.0.0.1:{}", free_port());
    for (daemon, cause) in [
        (irsa().env("AWS_WEB_IDENTITY_TOKEN_FILE", "absent-token"), "absent-token"),
        (irsa().env("AWS_ROLE_ARN", ""), "AWS_ROLE_ARN is not set"),
        (bare().env("AWS_PROFILE", "absent"), "AWS_PROFILE names no profile"),
        (bare().env("AWS_CONFIG_FILE", &malformed), "malformed"),
        (bare().env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &closed), "container credentials"),
    ] {
        let daemon = daemon.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.server.url());
        let error = aws.allow(ECR, daemon).start().await.config(&aws.image, &anonymous()).await;
        assert_mentions(&error.fails_with(Code::Unavailable, "PROVIDER_FAILED"), &[cause]);
    }
    assert!(metadata.calls().is_empty());
}

#[tokio::test]
async fn without_credentials_the_error_says_what_to_set_up() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    let daemon = aws.allow(ECR, internet.daemon()).env("AWS_EC2_METADATA_DISABLED", "true");
    let error = daemon.start().await.config(&aws.image, &anonymous()).await;
    assert_mentions(&error.fails_with(Code::Unavailable, "PROVIDER_FAILED"), &["set up IRSA"]);
}

fn ecr(
    internet: &Internet,
    host: &str,
    api: &str,
    scope: &str,
) -> (Arc<Registry>, Issuer, Service) {
    let (registry, issuer) = Issuer::start(internet, host, "AWS");
    let (minter, scope) = (issuer.clone(), scope.to_owned());
    (registry, issuer, internet.service(api, move |call| minter.ecr_answer(call, &scope)))
}

async fn daemon_with_keys(internet: &Internet, patterns: &str) -> Daemon {
    let daemon = internet.daemon().args(&["--aws-registry", patterns]);
    daemon.env("AWS_ACCESS_KEY_ID", "KEY").env("AWS_SECRET_ACCESS_KEY", "secret").start().await
}

#[tokio::test]
async fn each_region_and_partition_gets_its_own_token() {
    let internet = Internet::start().await;
    let registries = [
        ("dkr.ecr.eu-west-1.amazonaws.com", "api.ecr.eu-west-1.amazonaws.com", "eu-west-1"),
        ("dkr.ecr.us-east-2.amazonaws.com", "api.ecr.us-east-2.amazonaws.com", "us-east-2"),
        (
            "dkr.ecr.cn-north-1.amazonaws.com.cn",
            "api.ecr.cn-north-1.amazonaws.com.cn",
            "cn-north-1",
        ),
        ("dkr-ecr-fips.us-gov-west-1.on.aws", "ecr-fips.us-gov-west-1.api.aws", "us-gov-west-1"),
    ]
    .map(|(host, api, region)| {
        ecr(&internet, &format!("123456789012.{host}"), api, &format!("{region}/ecr"))
    });
    let patterns = "*.dkr.ecr.*.amazonaws.com,*.dkr.ecr.*.amazonaws.com.cn,*.dkr-ecr*.*.on.aws";
    let daemon = daemon_with_keys(&internet, patterns).await;
    for (registry, issuer, _) in registries.iter().chain(&registries) {
        daemon.fresh_config(&registry.reference("acme/app:1"), &anonymous()).await.unwrap();
        assert_eq!(issuer.issued().len(), 1);
        assert_eq!(registry.count(|request| request.user.is_some() && request.status == 401), 0);
    }
}

#[tokio::test]
async fn a_token_that_ecr_public_answers_with_400_is_renewed_once() {
    let internet = Internet::start().await;
    let (api, scope) = ("api.ecr-public.us-east-1.amazonaws.com", "us-east-1/ecr-public");
    let (registry, issuer, _api) = ecr(&internet, "public.ecr.aws", api, scope);
    registry.hook(async |request, response| {
        let is_expired = request.user.is_some() && request.status == 401;
        if is_expired { StatusCode::BAD_REQUEST.into_response() } else { response }
    });
    let daemon = daemon_with_keys(&internet, "public.ecr.aws").await;
    let image = registry.reference("acme/app:1");
    daemon.config(&image, &anonymous()).await.unwrap();

    registry.set_password("AWS", "lapsed");
    let answer = daemon.fresh_config(&image, &anonymous()).await.unwrap();
    assert_eq!((&*answer.credential().kind, issuer.issued().len()), ("aws", 2));

    registry.fail_with(400);
    daemon.fresh_config(&image, &anonymous()).await.unwrap_err();
    assert!(issuer.issued().len() <= 3, "{} tokens", issuer.issued().len());
}

#[tokio::test]
async fn a_token_is_renewed_before_it_expires() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    aws.issuer.set_lifetime(8);
    let daemon = aws.enable(internet.daemon()).start().await;
    daemon.config(&aws.image, &anonymous()).await.unwrap();
    let last_moments = Instant::now() + Duration::from_millis(7400);
    // Only a look-up that begins late and still leaves one token counts, so load cannot fail this.
    until("a second token", async || {
        let is_late = Instant::now() > last_moments;
        daemon.fresh_config(&aws.image, &anonymous()).await.ok();
        let is_renewed = aws.issuer.issued().len() > 1;
        assert!(is_renewed || !is_late, "a token was used in its last moments");
        is_renewed
    })
    .await;
}

#[tokio::test]
async fn fips_and_dual_stack_settings_move_sts_and_ecr_unless_an_endpoint_is_given() {
    let (fips, dual_stack) =
        (("AWS_USE_FIPS_ENDPOINT", "true"), ("AWS_USE_DUALSTACK_ENDPOINT", "TRUE"));
    let folder = Folder::new();
    let both = "[default]\nuse_fips_endpoint = true\nuse_dualstack_endpoint = true\n";
    let both = folder.write("config", both);
    let (both, own) =
        (("AWS_CONFIG_FILE", &*both), ("AWS_ENDPOINT_URL_STS", "https://sts.example"));
    for (settings, sts, api) in [
        (&[fips][..], "sts-fips.eu-west-1.amazonaws.com", "api.ecr-fips.eu-west-1.amazonaws.com"),
        (&[dual_stack], "sts.eu-west-1.api.aws", "ecr.eu-west-1.api.aws"),
        (&[both], "sts-fips.eu-west-1.api.aws", "ecr-fips.eu-west-1.api.aws"),
        (&[both, (fips.0, "false")], "sts.eu-west-1.api.aws", "ecr.eu-west-1.api.aws"),
        (&[fips, own], "sts.example", "api.ecr-fips.eu-west-1.amazonaws.com"),
    ] {
        let internet = Internet::start().await;
        let aws = Cloud::aws(&internet);
        let issuer = aws.issuer.clone();
        let _sts = internet.service(sts, sts_answer);
        let _api = internet.service(api, move |call| issuer.ecr_answer(call, "eu-west-1/ecr"));
        let daemon = settings
            .iter()
            .fold(internet.daemon(), |daemon, (name, value)| daemon.env(name, value));
        assert_reads(&aws, aws.enable(daemon)).await;
        assert_eq!(internet.hosts(), [ECR, api, sts]);
    }
}

fn sts_error(code: &str) -> String {
    format!(
        "<ErrorResponse><Error><Code>{code}</Code><Message>no</Message></Error></ErrorResponse>"
    )
}

#[tokio::test]
async fn an_issuer_that_sts_cannot_reach_is_an_outage_and_an_invalid_token_is_not() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    aws.issuer.set_lifetime(0);
    let daemon = aws.enable(internet.daemon()).start().await;
    daemon.config(&aws.image, &anonymous()).await.unwrap();

    aws.identity_service.fail_with(400, sts_error("IDPCommunicationError"));
    let answer = daemon.fresh_config(&aws.image, &anonymous()).await.unwrap();
    assert_eq!(answer.cache(), api::CacheStatus::Stale);

    aws.identity_service.fail_with(400, sts_error("InvalidIdentityToken"));
    // A refusal stands even while the registry is down.
    aws.registry.fail_with(503);
    let before = aws.identity_service.calls().len();
    let error = daemon.fresh_config(&aws.image, &anonymous()).await.unwrap_err();
    assert_mentions(error.message(), &["InvalidIdentityToken"]);
    assert_eq!(aws.identity_service.calls().len() - before, 2);
}

#[tokio::test]
async fn a_token_that_sts_finds_invalid_once_is_accepted_at_the_second_try() {
    let internet = Internet::start().await;
    let aws = Cloud::aws(&internet);
    let is_first = Mutex::new(true);
    let _sts = internet.service("sts.eu-west-1.amazonaws.com", move |call| {
        if std::mem::take(&mut *is_first.lock()) {
            return (StatusCode::BAD_REQUEST, sts_error("InvalidIdentityToken")).into_response();
        }
        sts_answer(call).into_response()
    });
    assert_reads(&aws, aws.enable(internet.daemon())).await;
}
