//! A miss, a hit and a refused second tenant, against a loopback registry of this program's own.
//!
//!     cargo run --example quickstart

use std::{env, error::Error, process::ExitCode, time::Duration};

use api::{
    GetImageConfigRequest, Identity, identity::Source,
    image_metadata_service_client::ImageMetadataServiceClient,
};
use axum::{
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{net::TcpListener, process::Command};
use tonic::{Code, transport::Channel};

#[allow(dead_code, clippy::enum_variant_names, reason = "generated")]
mod api {
    tonic::include_proto!("imgmeta.v1");
}

const CONFIG: &str =
    r#"{"os":"linux","architecture":"amd64","config":{"Entrypoint":["/billing","--serve"]}}"#;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    // The example starts itself as the daemon, so that nothing else has to be built first.
    if env::args().nth(1).as_deref() == Some("serve") {
        return Ok(imgmeta::main());
    }
    tokio::runtime::Runtime::new()?.block_on(demonstrate())?;
    Ok(ExitCode::SUCCESS)
}

async fn demonstrate() -> Result<(), Box<dyn Error>> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let registry = listener.local_addr()?.to_string();
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(private_registry)).into_future(),
    );

    let folder = tempfile::tempdir()?;
    let address = format!("unix:{}", folder.path().join("imgmeta.sock").display());
    let _daemon = Command::new(env::current_exe()?)
        .args(["serve", "--no-cluster", "--listen", &address, "--plain-http", &registry])
        .args(["--admin-listen", "127.0.0.1:0", "--log-level", "warn"])
        .kill_on_drop(true)
        .spawn()?;
    let mut client = connect(address).await?;

    for (username, password) in [("alice", "secret"), ("alice", "secret"), ("bob", "guess")] {
        let docker_config =
            json!({ "auths": { &registry: { "username": username, "password": password } } });
        let request = GetImageConfigRequest {
            image: format!("{registry}/billing:v1"),
            identity: Some(Identity {
                source: Some(Source::DockerConfig(docker_config.to_string().into())),
            }),
            ..Default::default()
        };
        match client.get_image_config(request).await.map(tonic::Response::into_inner) {
            Ok(answer) if username == "alice" => {
                let cache = answer.provenance.unwrap_or_default().cache();
                println!(
                    "{username}: {cache:?}, entrypoint {:?}",
                    answer.config.unwrap_or_default().entrypoint
                );
            }
            Err(status) if username == "bob" && status.code() == Code::PermissionDenied => {
                println!("{username}: {:?}, {}", status.code(), status.message());
            }
            unexpected => return Err(format!("{username} got {unexpected:?}").into()),
        }
    }
    Ok(())
}

async fn connect(address: String) -> Result<ImageMetadataServiceClient<Channel>, Box<dyn Error>> {
    for _ in 0..600 {
        if let Ok(client) = ImageMetadataServiceClient::connect(address.clone()).await {
            return Ok(client);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Err("the daemon did not start".into())
}

/// Holds one image, which only alice may read.
async fn private_registry(request: Request) -> Response {
    let alice = format!("Basic {}", BASE64_STANDARD.encode("alice:secret"));
    if request.headers().get(header::AUTHORIZATION).is_none_or(|presented| presented != &alice) {
        return (
            StatusCode::UNAUTHORIZED,
            [(header::WWW_AUTHENTICATE, r#"Basic realm="quickstart""#)],
        )
            .into_response();
    }
    if request.uri().path().contains("/blobs/") {
        return CONFIG.into_response();
    }
    let config = json!({
        "mediaType": "application/vnd.oci.image.config.v1+json",
        "digest": format!("sha256:{}", hex::encode(Sha256::digest(CONFIG))),
        "size": CONFIG.len(),
    });
    axum::Json(json!({ "schemaVersion": 2, "config": config, "layers": [] })).into_response()
}
