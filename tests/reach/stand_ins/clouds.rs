//! Each cloud's registry and token services, set up for workload identity.

use std::{
    sync::{Arc, Weak},
    time::{SystemTime, UNIX_EPOCH},
};

use axum::Json;
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Call, Internet, Service};
use crate::support::{DaemonBuilder, Folder, Manifest, Registry};

pub const ECR: &str = "123456789012.dkr.ecr.eu-west-1.amazonaws.com";
pub const ROLE: &str = "arn:aws:iam::123456789012:role/reader";
pub const ACR: &str = "acme.azurecr.io";
pub const ACR_AUDIENCE: &str = "https://containerregistry.azure.net";
pub const ENTRA_TOKEN: &str = "entra-access-token";
pub const ARTIFACT_REGISTRY: &str = "europe-docker.pkg.dev";
pub const POOL: &str =
    "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/k8s";
/// What the projected token file holds at first.
pub const SUBJECT_TOKEN: &str = "first-subject-token";

/// A registry whose one user has short-lived passwords. Only the newest is accepted.
#[derive(Clone)]
pub struct Issuer {
    registry: Weak<Registry>,
    user: &'static str,
    state: Arc<Mutex<(Vec<String>, u64)>>,
}

impl Issuer {
    /// Also pushes `acme/app:1`, whose entrypoint is `/private`.
    pub fn start(internet: &Internet, host: &str, user: &'static str) -> (Arc<Registry>, Self) {
        let registry = Arc::new(internet.registry(host));
        registry.push_for(&[user], "acme/app:1", &Manifest::image("/private"));
        let state = Arc::new(Mutex::new((Vec::new(), 3600)));
        (registry.clone(), Self { registry: Arc::downgrade(&registry), user, state })
    }

    pub fn set_lifetime(&self, seconds: u64) {
        self.state.lock().1 = seconds;
    }

    pub fn issued(&self) -> Vec<String> {
        self.state.lock().0.clone()
    }

    /// Shaped as a JWT, since that is how ACR states the expiry.
    fn issue(&self) -> (String, u64) {
        let (issued, lifetime) = &mut *self.state.lock();
        let claims = json!({"exp": now() as u64 + *lifetime, "jti": fastrand::u64(..)});
        let token = format!("e30.{}.", URL_SAFE_NO_PAD.encode(claims.to_string()));
        self.registry.upgrade().unwrap().set_password(self.user, &token);
        issued.push(token.clone());
        (token, *lifetime)
    }

    pub fn oauth_answer(&self) -> Json<Value> {
        let (token, lifetime) = self.issue();
        Json(json!({"access_token": token, "expires_in": lifetime, "token_type": "Bearer"}))
    }

    /// ECR's `GetAuthorizationToken`, for `scope` such as `eu-west-1/ecr`.
    pub fn ecr_answer(&self, call: &Call, scope: &str) -> Json<Value> {
        let is_public = scope.ends_with("-public");
        let service = if is_public {
            "SpencerFrontendService"
        } else {
            "AmazonEC2ContainerRegistry_V20150921"
        };
        assert_eq!(call.line(), "POST /");
        assert_eq!(call.header("x-amz-target"), format!("{service}.GetAuthorizationToken"));
        assert_eq!(call.header("content-type"), "application/x-amz-json-1.1");
        assert!(call.header("authorization").contains(&format!("/{scope}/aws4_request")));
        let (token, lifetime) = self.issue();
        let data = json!({
            "authorizationToken": STANDARD.encode(format!("AWS:{token}")),
            "expiresAt": now() + lifetime as f64,
        });
        Json(json!({"authorizationData": if is_public { data } else { json!([data]) }}))
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

pub struct Cloud {
    pub name: &'static str,
    pub registry: Arc<Registry>,
    pub image: String,
    pub issuer: Issuer,
    /// Takes the pod's projected token.
    pub identity_service: Service,
    /// ECR's API.
    pub api: Option<Service>,
    pub folder: Folder,
    /// The field of a call to `identity_service` that holds the projected token.
    token_field: &'static str,
    env: Vec<(&'static str, String)>,
}

impl Cloud {
    pub fn all(internet: &Internet) -> [Self; 3] {
        [Self::aws(internet), Self::azure(internet), Self::google(internet)]
    }

    pub fn aws(internet: &Internet) -> Self {
        let (registry, issuer) = Issuer::start(internet, ECR, "AWS");
        let sts = internet.service("sts.eu-west-1.amazonaws.com", sts_answer);
        let ecr = issuer.clone();
        let mut cloud = Self::new("aws", registry, issuer, sts, "WebIdentityToken");
        cloud.api = Some(internet.service("api.ecr.eu-west-1.amazonaws.com", move |call| {
            ecr.ecr_answer(call, "eu-west-1/ecr")
        }));
        cloud.env = vec![
            ("AWS_ROLE_ARN", ROLE.into()),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", cloud.token_file()),
        ];
        cloud
    }

    pub fn azure(internet: &Internet) -> Self {
        Self::azure_at(internet, ACR, "login.microsoftonline.com")
    }

    pub fn azure_at(internet: &Internet, host: &'static str, authority: &str) -> Self {
        let (registry, issuer) =
            Issuer::start(internet, host, "00000000-0000-0000-0000-000000000000");
        let exchange = issuer.clone();
        registry.replace(move |request| {
            (request.path == "/oauth2/exchange").then(|| {
                assert_eq!(request.method, "POST");
                let sent = ["grant_type", "service", "access_token"].map(|f| &request.params[f]);
                assert_eq!(sent, ["access_token", host, ENTRA_TOKEN]);
                Json(json!({"refresh_token": exchange.issue().0}))
            })
        });
        let entra = internet.service(authority, |call| {
            assert_eq!(call.line(), "POST /tenant/oauth2/v2.0/token");
            assert_eq!(call.field("grant_type"), "client_credentials");
            assert_eq!(call.field("client_id"), "client");
            assert_eq!(call.field("scope"), format!("{ACR_AUDIENCE}/.default"));
            Json(json!({"access_token": ENTRA_TOKEN, "expires_in": 3599}))
        });
        let mut cloud = Self::new("azure", registry, issuer, entra, "client_assertion");
        cloud.env = vec![
            ("AZURE_TENANT_ID", "tenant".into()),
            ("AZURE_CLIENT_ID", "client".into()),
            ("AZURE_FEDERATED_TOKEN_FILE", cloud.token_file()),
        ];
        cloud
    }

    pub fn google(internet: &Internet) -> Self {
        Self::google_at(internet, ARTIFACT_REGISTRY)
    }

    pub fn google_at(internet: &Internet, host: &str) -> Self {
        let (registry, issuer) = Issuer::start(internet, host, "oauth2accesstoken");
        let exchange = issuer.clone();
        let sts = internet.service("sts.googleapis.com", move |call| {
            assert_eq!(call.line(), "POST /v1/token");
            assert_eq!(call.field("grant_type"), "urn:ietf:params:oauth:grant-type:token-exchange");
            assert_eq!(call.field("audience"), POOL);
            let scope = call.field("scope").strip_prefix("https://www.googleapis.com/auth/");
            assert!(matches!(scope, Some("cloud-platform" | "iam")), "{scope:?}");
            exchange.oauth_answer()
        });
        let mut cloud = Self::new("google", registry, issuer, sts, "subject_token");
        let file = cloud.folder.write("google.json", cloud.external_account().to_string());
        cloud.env = vec![("GOOGLE_APPLICATION_CREDENTIALS", file)];
        cloud
    }

    fn new(
        name: &'static str,
        registry: Arc<Registry>,
        issuer: Issuer,
        identity_service: Service,
        token_field: &'static str,
    ) -> Self {
        let (image, folder) = (registry.reference("acme/app:1"), Folder::new());
        folder.write("token", format!("{SUBJECT_TOKEN}\n"));
        let (api, env) = (None, Vec::new());
        Self { name, registry, image, issuer, identity_service, api, folder, token_field, env }
    }

    pub fn token_file(&self) -> String {
        self.folder.path("token")
    }

    pub fn external_account(&self) -> Value {
        json!({
            "type": "external_account",
            "audience": POOL,
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": "https://sts.googleapis.com/v1/token",
            "credential_source": {"file": self.token_file()},
        })
    }

    /// The projected token of the latest exchange.
    pub fn last_subject_token(&self) -> String {
        self.identity_service.last_call().field(self.token_field).into()
    }

    /// Gives `daemon` the identity, as the cloud's webhook would, without turning the cloud on.
    pub fn inject(&self, daemon: DaemonBuilder) -> DaemonBuilder {
        self.env.iter().fold(daemon, |daemon, (name, value)| daemon.env(name, value))
    }

    /// Turns the cloud on for `pattern`, without giving an identity.
    pub fn allow(&self, pattern: &str, daemon: DaemonBuilder) -> DaemonBuilder {
        daemon.args(&[&format!("--{}-registry", self.name), pattern])
    }

    pub fn enable(&self, daemon: DaemonBuilder) -> DaemonBuilder {
        self.allow(&self.registry.host, self.inject(daemon))
    }
}

pub const ROLE_KEY_ID: &str = "ASIAROLEKEYEXAMPLE";
pub const ROLE_KEYS: &str =
    "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
       <AccessKeyId>ASIAROLEKEYEXAMPLE</AccessKeyId>
       <SecretAccessKey>role-secret</SecretAccessKey>
       <SessionToken>role-session</SessionToken>
       <Expiration>2999-01-01T00:00:00Z</Expiration>
     </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>";

pub fn sts_answer(call: &Call) -> &'static str {
    assert_eq!(call.line(), "POST /");
    assert_eq!(call.field("Action"), "AssumeRoleWithWebIdentity");
    assert_eq!((call.field("RoleArn"), call.field("Version")), (ROLE, "2011-06-15"));
    ROLE_KEYS
}

/// Starts `daemon` and asserts that it reads the cloud's private image with the cloud's identity.
pub async fn assert_reads(cloud: &Cloud, daemon: DaemonBuilder) {
    let daemon = daemon.start().await;
    let answer = daemon.config(&cloud.image, &crate::support::anonymous()).await.unwrap();
    assert_eq!((&*answer.entrypoint(), &*answer.credential().kind), ("/private", cloud.name));
}
