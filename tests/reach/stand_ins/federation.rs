//! Token services that trust one ServiceAccount of a real API server, and check each token's signature.

use std::{sync::Arc, time::UNIX_EPOCH};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use axum::{Json, response::IntoResponse};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    Call, Internet, Service,
    clouds::{Cloud, ENTRA_TOKEN, POOL, ROLE, ROLE_KEYS, SUBJECT_TOKEN},
};
use crate::support::Cluster;

/// The API server's published key.
#[derive(Clone)]
pub struct Verifier(Vec<u8>);

impl Verifier {
    pub async fn of(cluster: &Cluster) -> Self {
        let keys = cluster.send(Method::GET, "/openid/v1/jwks", "text/plain", &Value::Null).await;
        let [x, y] = ["x", "y"].map(|part| decode(keys["keys"][0][part].as_str().unwrap()));
        Self([vec![4], x, y].concat())
    }

    /// Panics unless `token` is signed, short-lived and for `audience` alone.
    pub fn claims(&self, token: &str, audience: &str) -> Value {
        let (signed, signature) = token.rsplit_once('.').unwrap();
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &self.0);
        key.verify(signed.as_bytes(), &decode(signature)).unwrap();
        let claims: Value =
            serde_json::from_slice(&decode(signed.split_once('.').unwrap().1)).unwrap();
        assert_eq!(claims["aud"], json!([audience]));
        let left = claims["exp"].as_u64().unwrap() - UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!((1..=600).contains(&left), "{claims}");
        claims
    }
}

fn decode(text: &str) -> Vec<u8> {
    URL_SAFE_NO_PAD.decode(text).unwrap()
}

/// A cloud in which one identity reads the image, and only `subject` or the daemon may take it.
pub struct Federation {
    pub cloud: Cloud,
    /// The annotation that names an identity, that identity, and one that trusts nobody.
    pub annotation: &'static str,
    pub trusting: String,
    pub distrusting: String,
    /// Each ServiceAccount token that arrived, with its claims.
    pub tokens: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Federation {
    pub fn all(internet: &Internet, verifier: &Verifier, subject: &str) -> [Self; 3] {
        Cloud::all(internet).map(|cloud| Self::new(cloud, internet, verifier, subject))
    }

    pub fn new(mut cloud: Cloud, internet: &Internet, verifier: &Verifier, subject: &str) -> Self {
        let tokens = Arc::<Mutex<Vec<_>>>::default();
        let (verifier, subject, seen) = (verifier.clone(), subject.to_owned(), tokens.clone());
        let is_trusted = move |token: &str, audience: &str| {
            token == SUBJECT_TOKEN || {
                let claims = verifier.claims(token, audience);
                seen.lock().push((token.to_owned(), claims.clone()));
                claims["sub"] == subject
            }
        };
        let issuer = cloud.issuer.clone();
        let (annotation, trusting);
        (annotation, trusting, cloud.identity_service) = match cloud.name {
            "aws" => (
                "eks.amazonaws.com/role-arn",
                ROLE,
                service(internet, "sts.eu-west-1.amazonaws.com", move |call| {
                    assert_eq!(call.header("authorization"), "");
                    let is_trusted =
                        is_trusted(call.field("WebIdentityToken"), "sts.amazonaws.com");
                    (is_trusted && call.field("RoleArn") == ROLE).then_some(ROLE_KEYS)
                }),
            ),
            "azure" => (
                "azure.workload.identity/client-id",
                "client",
                service(internet, "login.microsoftonline.com", move |call| {
                    assert_eq!(call.line(), "POST /tenant/oauth2/v2.0/token");
                    let is_trusted =
                        is_trusted(call.field("client_assertion"), "api://AzureADTokenExchange");
                    (is_trusted && call.field("client_id") == "client")
                        .then(|| Json(json!({"access_token": ENTRA_TOKEN})))
                }),
            ),
            _ => (
                "gcp.auth.fluxcd.io/workload-identity-provider",
                POOL.trim_start_matches("//iam.googleapis.com/"),
                service(internet, "sts.googleapis.com", move |call| {
                    assert_eq!(
                        call.field("subject_token_type"),
                        "urn:ietf:params:oauth:token-type:jwt"
                    );
                    let is_trusted =
                        is_trusted(call.field("subject_token"), call.field("audience"));
                    (is_trusted && call.field("audience") == POOL).then(|| issuer.oauth_answer())
                }),
            ),
        };
        Self {
            cloud,
            annotation,
            trusting: trusting.into(),
            distrusting: format!("{trusting}-2"),
            tokens,
        }
    }

    /// How often the daemon's own identity was used.
    pub fn own_exchanges(&self) -> usize {
        self.cloud.identity_service.calls().len() - self.tokens.lock().len()
    }
}

/// Its refusal repeats the request, token and all.
fn service<R: IntoResponse>(
    internet: &Internet,
    host: &str,
    reply: impl Fn(&Call) -> Option<R> + Send + Sync + 'static,
) -> Service {
    internet.service(host, move |call| {
        let token =
            ["WebIdentityToken", "client_assertion", "subject_token"].map(|f| call.field(f));
        reply(call).ok_or((StatusCode::FORBIDDEN, format!("no trust in {}", token.concat())))
    })
}
