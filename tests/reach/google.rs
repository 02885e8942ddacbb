//! Artifact Registry and GCR, with each kind of Application Default Credentials.

use aws_lc_rs::{
    encoding::AsDer,
    rsa::{KeyPair, KeySize},
    signature::{KeyPair as _, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey},
};
use axum::Json;
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    stand_ins::{
        Internet, Service, assert_mentions,
        clouds::{Cloud, SUBJECT_TOKEN, assert_reads},
    },
    support::*,
};

const ACCOUNT: &str = "reader@acme.iam.gserviceaccount.com";

#[tokio::test]
async fn the_metadata_server_is_asked_directly_and_its_refusal_is_passed_on() {
    let internet = Internet::start().await;
    let google = Cloud::google_at(&internet, "gcr.io");
    let issuer = google.issuer.clone();
    let metadata = Service::start(None, move |call| {
        assert_eq!(call.line(), "GET /computeMetadata/v1/instance/service-accounts/default/token");
        assert_eq!(call.header("metadata-flavor"), "Google");
        issuer.oauth_answer()
    });
    let daemon = || {
        google.allow("gcr.io", internet.daemon()).env("GCE_METADATA_HOST", &metadata.server.host())
    };
    assert_reads(&google, daemon()).await;
    assert_eq!(internet.hosts(), ["gcr.io"]);

    metadata.fail_with(403, "Unable to generate access token");
    let error = daemon().start().await.config(&google.image, &anonymous()).await;
    let error = error.fails_with(Code::Unavailable, "PROVIDER_FAILED");
    assert_mentions(&error, &["metadata server", "Unable to generate access token"]);
}

#[tokio::test]
async fn federation_exchanges_the_pods_token() {
    let internet = Internet::start().await;
    let google = Cloud::google(&internet);
    assert_reads(&google, google.enable(internet.daemon())).await;
    assert_eq!(google.last_subject_token(), SUBJECT_TOKEN);
    assert_mentions(google.identity_service.last_call().field("scope"), &["cloud-platform"]);
}

#[tokio::test]
async fn federation_can_impersonate_a_service_account() {
    let internet = Internet::start().await;
    let google = Cloud::google(&internet);
    let path = format!("/v1/projects/-/serviceAccounts/{ACCOUNT}:generateAccessToken");
    let mut account = google.external_account();
    account["service_account_impersonation_url"] =
        format!("https://iamcredentials.googleapis.com{path}").into();
    google.folder.write("google.json", account.to_string());

    let issuer = google.issuer.clone();
    let _iam = internet.service("iamcredentials.googleapis.com", move |call| {
        assert_eq!(call.line(), format!("POST {path}"));
        assert_eq!(call.header("authorization"), format!("Bearer {}", issuer.issued()[0]));
        assert_mentions(call.field("scope"), &["cloud-platform"]);
        let token = &issuer.oauth_answer()["access_token"];
        Json(json!({"accessToken": token, "expireTime": "2999-01-01T00:00:00Z"}))
    });
    assert_reads(&google, google.enable(internet.daemon())).await;
    assert_eq!(google.issuer.issued().len(), 2);
}

#[tokio::test]
async fn a_json_key_signs_an_assertion_that_its_public_key_verifies() {
    let internet = Internet::start().await;
    let google = Cloud::google(&internet);
    let key = KeyPair::generate(KeySize::Rsa2048).unwrap();
    let der = STANDARD.encode(key.as_der().unwrap().as_ref());
    let token_uri = "https://oauth2.googleapis.com/token";
    let file = json!({
        "type": "service_account",
        "client_email": ACCOUNT,
        "private_key": format!("-----BEGIN PRIVATE KEY-----\n{der}\n-----END PRIVATE KEY-----\n"),
        "token_uri": token_uri,
    });
    google.folder.write("google.json", file.to_string());

    let public = key.public_key().as_ref().to_vec();
    let public = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, public);
    let issuer = google.issuer.clone();
    let _oauth = internet.service("oauth2.googleapis.com", move |call| {
        assert_eq!(call.field("grant_type"), "urn:ietf:params:oauth:grant-type:jwt-bearer");
        let (signed, signature) = call.field("assertion").rsplit_once('.').unwrap();
        public.verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).unwrap()).unwrap();
        let claims = URL_SAFE_NO_PAD.decode(signed.split_once('.').unwrap().1).unwrap();
        let claims: Value = serde_json::from_slice(&claims).unwrap();
        assert_eq!([&claims["iss"], &claims["aud"]], [ACCOUNT, token_uri]);
        issuer.oauth_answer()
    });
    assert_reads(&google, google.enable(internet.daemon())).await;
}
