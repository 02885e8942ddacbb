//! ACR, with each kind of identity.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use http::StatusCode;
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    stand_ins::{
        Internet, Service, assert_mentions,
        clouds::{ACR, ACR_AUDIENCE, Cloud, ENTRA_TOKEN, SUBJECT_TOKEN, assert_reads},
    },
    support::{api::CacheStatus, *},
};

fn with_config(azure: &Cloud, daemon: DaemonBuilder, config: &Value) -> DaemonBuilder {
    let file = azure.folder.write("azure.json", config.to_string());
    azure.allow(&azure.registry.host, daemon).args(&["--azure-config", &file])
}

fn principal(secret: &str) -> Value {
    json!({"tenantId": "tenant", "aadClientId": "client", "aadClientSecret": secret})
}

#[tokio::test]
async fn workload_identity_comes_from_the_environment_or_azure_json() {
    let internet = Internet::start().await;
    let azure = Cloud::azure(&internet);
    let mut config = principal("");
    config["useFederatedWorkloadIdentityExtension"] = true.into();
    config["aadFederatedTokenFile"] = azure.token_file().into();

    assert_reads(&azure, azure.enable(internet.daemon())).await;
    assert_reads(&azure, with_config(&azure, internet.daemon(), &config)).await;
    let calls = azure.identity_service.calls();
    assert_eq!(calls.len(), 2);
    for call in calls {
        let kind = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
        assert_eq!(call.field("client_assertion_type"), kind);
        assert_eq!(call.field("client_assertion"), SUBJECT_TOKEN);
    }
    assert_eq!(azure.registry.count(|r| r.params.get("tenant").is_some_and(|t| t == "tenant")), 2);
}

#[tokio::test]
async fn a_service_principals_secret_goes_to_entra() {
    let internet = Internet::start().await;
    let azure = Cloud::azure(&internet);
    let daemon = (azure.enable(internet.daemon()))
        .env("AZURE_FEDERATED_TOKEN_FILE", "")
        .env("AZURE_CLIENT_SECRET", "a+b&c=d");
    assert_reads(&azure, daemon).await;
    assert_eq!(azure.identity_service.last_call().field("client_secret"), "a+b&c=d");
}

#[tokio::test]
async fn a_secret_rotated_in_azure_json_is_picked_up() {
    let internet = Internet::start().await;
    let azure = Cloud::azure(&internet);
    azure.issuer.set_lifetime(0);
    let daemon = with_config(&azure, internet.daemon(), &principal("old")).start().await;
    for secret in ["old", "new"] {
        azure.folder.write("azure.json", principal(secret).to_string());
        daemon.fresh_config(&azure.image, &anonymous()).await.unwrap();
        assert_eq!(azure.identity_service.last_call().field("client_secret"), secret);
    }
}

#[tokio::test]
async fn a_managed_identity_is_asked_for_directly_by_client_or_resource_id() {
    let internet = Internet::start().await;
    let azure = Cloud::azure(&internet);
    let metadata = Service::start(None, |call| {
        assert_eq!(call.line(), "GET /metadata/identity/oauth2/token");
        assert_eq!(call.header("metadata"), "true");
        assert_eq!(
            (call.field("api-version"), call.field("resource")),
            ("2018-02-01", ACR_AUDIENCE)
        );
        Json(json!({"access_token": ENTRA_TOKEN, "expires_in": "86400"}))
    });
    let daemon =
        || internet.daemon().env("AZURE_POD_IDENTITY_AUTHORITY_HOST", &metadata.server.url());
    let assert_asks_for = async |daemon, expected: [&str; 2]| {
        assert_reads(&azure, daemon).await;
        let call = metadata.last_call();
        assert_eq!([call.field("client_id"), call.field("msi_res_id")], expected);
    };

    assert_asks_for(azure.allow(ACR, daemon()), ["", ""]).await;
    assert_asks_for(azure.allow(ACR, daemon()).env("AZURE_CLIENT_ID", "own"), ["own", ""]).await;
    let resource = "/subscriptions/s/resourceGroups/g/kubelet";
    for (id, expected) in [("kubelet", ["kubelet", ""]), (resource, ["", resource])] {
        // As AKS writes it, with a placeholder for the secret.
        let mut config = principal("msi");
        config["useManagedIdentityExtension"] = true.into();
        config["userAssignedIdentityID"] = id.into();
        assert_asks_for(with_config(&azure, daemon(), &config), expected).await;
    }
    assert_eq!(internet.hosts(), [ACR]);
}

#[tokio::test]
async fn sovereign_and_custom_clouds_use_their_own_authority() {
    let internet = Internet::start().await;
    let china = Cloud::azure_at(&internet, "acme.azurecr.cn", "login.chinacloudapi.cn");
    assert_reads(&china, china.enable(internet.daemon())).await;

    let government = Cloud::azure_at(&internet, "acme.azurecr.us", "login.microsoftonline.us");
    let mut config = principal("secret");
    config["cloud"] = "AzureUSGovernmentCloud".into();
    assert_reads(&government, with_config(&government, internet.daemon(), &config)).await;

    let custom = Cloud::azure_at(&internet, "acme.azurecr.cloud.example", "login.cloud.example");
    let authority = "https://login.cloud.example/";
    let file = json!({"activeDirectoryEndpoint": authority}).to_string();
    let file = custom.folder.write("cloud.json", file);
    for (name, value) in
        [("AZURE_AUTHORITY_HOST", authority), ("AZURE_ENVIRONMENT_FILEPATH", &file)]
    {
        assert_reads(&custom, custom.enable(internet.daemon()).env(name, value)).await;
    }
}

#[tokio::test]
async fn a_refused_exchange_gives_the_registrys_reason() {
    let internet = Internet::start().await;
    let azure = Cloud::azure(&internet);
    azure.registry.replace(|request| {
        let errors = json!({"errors": [{"code": "DENIED", "message": "tenant is unknown"}]});
        (request.kind == Kind::Other).then_some((StatusCode::UNAUTHORIZED, Json(errors)))
    });
    let daemon = azure.enable(internet.daemon()).start().await;
    let error = daemon.config(&azure.image, &anonymous()).await;
    let error = error.fails_with(Code::Unavailable, "PROVIDER_FAILED");
    assert_mentions(&error, &[ACR, "401", "DENIED: tenant is unknown"]);
}

#[tokio::test]
async fn a_redirected_exchange_does_not_carry_the_entra_token_away() {
    let internet = Internet::start().await;
    let (azure, other) = (Cloud::azure(&internet), internet.service("other.example", |_| ()));
    azure.registry.replace(|request| {
        let away = axum::response::Redirect::temporary("https://other.example/");
        (request.kind == Kind::Other).then_some(away)
    });
    let daemon = azure.enable(internet.daemon()).start().await;
    let error = daemon.config(&azure.image, &anonymous()).await;
    assert_mentions(&error.fails_with(Code::Unavailable, "PROVIDER_FAILED"), &["307"]);
    assert!(other.calls().is_empty());
}

#[tokio::test]
async fn the_metadata_services_404_and_410_are_retried_and_then_count_as_an_outage() {
    let internet = Internet::start().await;
    let (azure, calls) = (Cloud::azure(&internet), AtomicUsize::new(0));
    azure.issuer.set_lifetime(0);
    let metadata = Service::start(None, move |_| match calls.fetch_add(1, Ordering::Relaxed) {
        0 => Err(StatusCode::NOT_FOUND),
        2 => Ok(Json(json!({"access_token": ENTRA_TOKEN}))),
        _ => Err(StatusCode::GONE),
    });
    let daemon = internet.daemon().env("AZURE_POD_IDENTITY_AUTHORITY_HOST", &metadata.server.url());
    let daemon = azure.allow(ACR, daemon).start().await;
    daemon.config(&azure.image, &anonymous()).await.unwrap();

    let answer = daemon.fresh_config(&azure.image, &anonymous()).await.unwrap();
    assert_eq!(answer.cache(), CacheStatus::Stale);
    assert_mentions(&answer.warnings(), &["410"]);

    metadata.fail_with(400, "Identity not found");
    let before = metadata.calls().len();
    daemon
        .fresh_config(&azure.image, &anonymous())
        .await
        .fails_with(Code::Unavailable, "PROVIDER_FAILED");
    assert_eq!(metadata.calls().len(), before + 1);
}
