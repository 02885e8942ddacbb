//! A client certificate that does not verify proves nothing, and shuts nobody out.

use std::sync::Arc;

use rustls::{
    ClientConfig, RootCertStore, SupportedProtocolVersion,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use serde_json::json;

use crate::support::*;

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

fn der(pem: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
}

/// Offers `certificate` whatever the server asks for, and signs with `key_pem`.
fn offering(
    ca: &Ca,
    version: &'static SupportedProtocolVersion,
    certificate: CertificateDer<'static>,
    key_pem: &str,
) -> reqwest::Client {
    let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).unwrap();
    let key = aws_lc_rs::sign::any_supported_type(&key).unwrap();
    let offered = SingleCertAndKey::from(CertifiedKey::new(vec![certificate], key));
    let mut roots = RootCertStore::empty();
    roots.add(der(&ca.pem)).unwrap();
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(roots)
        .with_client_cert_resolver(Arc::new(offered));
    reqwest::Client::builder().no_proxy().tls_backend_preconfigured(config).build().unwrap()
}

#[tokio::test]
async fn a_certificate_from_another_ca_is_no_proof_and_does_not_shut_out_a_token() {
    let (registry, folder, ca) = (Registry::start(Auth::Anonymous), Folder::new(), Ca::new());
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let server = ca.server();
    let trusted = ca.client("scanner", None);
    let foreign = Ca::new().client("scanner", None);
    for ca_flag in ["--client-ca-file", "--gatekeeper-ca-file"] {
        let daemon = Daemon::builder()
            .args(&["--http-listen", "127.0.0.1:0", ca_flag, &ca.file])
            .args(&["--tls-cert-file", &server.file, "--tls-key-file", &server.key_file])
            .args(&["--push-token-file", &folder.write("push", TOKEN)])
            .start()
            .await;
        let listening = daemon.logs().into_iter().find(|line| line["server"] == "http").unwrap();
        let url = format!("https://{}", listening["address"].as_str().unwrap());
        let status = async |request: reqwest::RequestBuilder| {
            request.send().await.ok().map(|reply| reply.status().as_u16())
        };
        let push = |client: &reqwest::Client| {
            let request = client.post(format!("{url}/push/distribution"));
            request.bearer_auth(TOKEN).json(&json!({"events": []}))
        };
        let look_up = |client: &reqwest::Client| {
            let request =
                client.post(format!("{url}/imgmeta.v1.ImageMetadataService/ResolveDigest"));
            request.json(&json!({"image": image}))
        };

        for version in rustls::ALL_VERSIONS {
            for certificate in [der(&foreign.pem), b"not X.509 v3".to_vec().into()] {
                let client = offering(&ca, version, certificate, &foreign.key_pem);
                assert_eq!(status(push(&client)).await, Some(200));
                assert_eq!(status(look_up(&client)).await, Some(401));
            }
            let holder = offering(&ca, version, der(&trusted.pem), &trusted.key_pem);
            assert_eq!(status(look_up(&holder)).await, Some(200));
            let without_the_key = offering(&ca, version, der(&trusted.pem), &foreign.key_pem);
            assert_eq!(status(look_up(&without_the_key)).await, None);
        }
    }
}
