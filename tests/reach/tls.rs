//! Private CAs, client certificates and plain HTTP.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, PublicKeyData, SigningKey};
use rustls::{
    DigitallySignedStruct, DistinguishedName, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{aws_lc_rs, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code;
use x509_cert::der::{Any, Decode, Encode, Tag, asn1::BitStringRef};

use crate::{
    stand_ins::{Internet, assert_mentions},
    support::*,
};

fn serving(tls: rustls::ServerConfig) -> (Registry, String) {
    let registry = Registry::start_with(Auth::Bearer, Some(tls));
    registry.make_public("app");
    let image = registry.push("app:1", &Manifest::image("/app"));
    (registry, image)
}

async fn with_files(registry: &Registry, files: &[(&str, &str)]) -> Daemon {
    let folder = Folder::new();
    for (name, content) in files {
        folder.write(&format!("{}/{name}", registry.host), content);
    }
    Daemon::start(&["--hosts-dir", folder.root()]).await
}

#[tokio::test]
async fn an_unknown_ca_is_an_error_that_says_which_host_and_what_to_set() {
    let (registry, image) = serving(Ca::new().server().server_config());
    let error = Daemon::start(&[]).await.config(&image, &anonymous()).await;
    let error = error.fails_with(Code::FailedPrecondition, "TLS_FAILED");
    assert_mentions(&error, &[&registry.host, "--ca-file", "--hosts-dir"]);
}

#[tokio::test]
async fn ca_file_is_trusted_for_every_host_but_not_for_the_wrong_name() {
    let (first, second) = (Ca::new(), Ca::new());
    let daemon = Daemon::start(&["--ca-file", &first.file, "--ca-file", &second.file]).await;
    for ca in [&first, &second] {
        let (_registry, image) = serving(ca.server().server_config());
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
    }
    let (_registry, image) = serving(first.server_for(&["other.example"]).server_config());
    daemon.config(&image, &anonymous()).await.fails_with(Code::FailedPrecondition, "TLS_FAILED");
}

#[tokio::test]
async fn a_hosts_own_ca_or_skip_verify_applies_to_that_host_alone() {
    let ca = Ca::new();
    let (registry, image) = serving(ca.server().server_config());
    let (_other, other_image) = serving(ca.server().server_config());
    for files in [
        &[("hosts.toml", "ca = 'root.pem'"), ("root.pem", &ca.pem)][..],
        &[("ca.crt", &ca.pem)],
        &[("hosts.toml", "skip_verify = true")],
    ] {
        let daemon = with_files(&registry, files).await;
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
        let refused = daemon.config(&other_image, &anonymous()).await;
        refused.fails_with(Code::FailedPrecondition, "TLS_FAILED");
    }
}

#[tokio::test]
async fn a_client_certificate_is_presented_in_either_layout() {
    let ca = Ca::new();
    let (registry, image) = serving(ca.server().mutual_server_config(&ca));
    let client = ca.client("node", None);
    let hosts =
        format!("ca = '{}'\nclient = [['{}', '{}']]", ca.file, client.file, client.key_file);
    for files in [
        &[("hosts.toml", &*hosts)][..],
        &[("ca.crt", &ca.pem), ("node.cert", &client.pem), ("node.key", &client.key_pem)],
    ] {
        let daemon = with_files(&registry, files).await;
        assert_eq!(daemon.config(&image, &anonymous()).await.unwrap().entrypoint(), "/app");
    }

    let daemon = with_files(&registry, &[("ca.crt", &ca.pem)]).await;
    let error = daemon.config(&image, &anonymous()).await.unwrap_err();
    assert_mentions(error.message(), &[&registry.host]);
}

#[tokio::test]
async fn plain_http_is_used_only_by_a_hosts_own_opt_in() {
    let (internet, registry) = (Internet::start().await, Registry::start(Auth::Anonymous));
    registry.push("app:1", &Manifest::image("/app"));
    let folder = Folder::new();
    folder.write("file.example/hosts.toml", "server = 'http://file.example'");
    let daemon = internet.daemon().args(&["--plain-http", "flag.example"]);
    let daemon = daemon.args(&["--hosts-dir", folder.root()]).start().await;

    for (host, is_allowed) in
        [("flag.example", true), ("file.example", true), ("no.example", false)]
    {
        internet.route(host, &registry.host);
        let answer = daemon.config(&format!("{host}/app:1"), &anonymous()).await;
        assert_eq!(!registry.take_requests().is_empty(), is_allowed, "{host}");
        match answer {
            Ok(_) => assert!(is_allowed),
            Err(error) => assert_mentions(error.message(), &["no.example", "--plain-http"]),
        }
    }
}

#[tokio::test]
async fn a_ca_file_without_a_certificate_stops_the_start() {
    let folder = Folder::new();
    let file = folder.write("empty.pem", "not a certificate");
    let output = Daemon::builder().args(&["--ca-file", &file]).is_rejected().await;
    assert_mentions(&output, &["empty.pem"]);
}

/// As `openssl req -x509` makes it: its own issuer, with `CA:TRUE`.
fn self_signed(
    folder: &Folder,
    name: &str,
    algorithm: &'static rcgen::SignatureAlgorithm,
) -> Certificate {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate_for(algorithm).unwrap();
    let (pem, key_pem) = (params.self_signed(&key).unwrap().pem(), key.serialize_pem());
    let file = folder.write(&format!("{}.crt", fastrand::u64(..)), &pem);
    Certificate { file, key_file: String::new(), pem, key_pem }
}

#[tokio::test]
async fn a_self_signed_certificate_is_accepted_if_it_is_trusted_and_for_that_name() {
    let (folder, p256) = (Folder::new(), &rcgen::PKCS_ECDSA_P256_SHA256);
    let [trusted, untrusted, misnamed] =
        ["127.0.0.1", "127.0.0.1", "other.example"].map(|name| self_signed(&folder, name, p256));
    let p521 = self_signed(&folder, "127.0.0.1", &rcgen::PKCS_ECDSA_P521_SHA512);
    let roots = [&*trusted.file, &misnamed.file, &p521.file].join(",");
    let daemon = Daemon::start(&["--ca-file", &roots]).await;
    let read_from = async |server: &Certificate| {
        let (_registry, image) = serving(server.server_config());
        daemon.config(&image, &anonymous()).await
    };
    read_from(&trusted).await.unwrap();
    read_from(&p521).await.unwrap();
    read_from(&untrusted).await.fails_with(Code::FailedPrecondition, "TLS_FAILED");
    let error = read_from(&misnamed).await.fails_with(Code::FailedPrecondition, "TLS_FAILED");
    assert_mentions(&error, &["not valid for name"]);
}

#[tokio::test]
async fn a_chain_signed_with_p521_and_sha512_is_accepted() {
    let (folder, key) =
        (Folder::new(), || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512).unwrap());
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (ca, key) = (rcgen::CertifiedIssuer::self_signed(params, key()).unwrap(), key());
    let pem = CertificateParams::new(["127.0.0.1".to_owned()])
        .unwrap()
        .signed_by(&key, &ca)
        .unwrap()
        .pem();
    let server = Certificate {
        pem,
        key_pem: key.serialize_pem(),
        file: String::new(),
        key_file: String::new(),
    };
    let (_registry, image) = serving(server.server_config());
    let daemon = Daemon::start(&["--ca-file", &folder.write("ca.crt", ca.pem())]).await;
    daemon.config(&image, &anonymous()).await.unwrap();
}

/// What `openssl x509 -req` long made: no version field and no extensions.
fn version_1(key: &KeyPair) -> Vec<u8> {
    let modern = CertificateParams::default().self_signed(key).unwrap();
    let [signed, algorithm, _]: [Any; 3] =
        Vec::<Any>::from_der(modern.der()).unwrap().try_into().unwrap();
    let signed = signed.decode_as::<Vec<Any>>().unwrap()[1..7].to_vec().to_der().unwrap();
    let signature = key.sign(&signed).unwrap();
    let signature = BitStringRef::from_bytes(&signature).unwrap().to_der().unwrap();
    let parts = [signed, algorithm.to_der().unwrap(), signature].concat();
    Any::new(Tag::Sequence, parts).unwrap().to_der().unwrap()
}

/// Admits the holder of one certificate. rustls's own verifier cannot read version 1.
#[derive(Debug)]
struct OnlyClient {
    certificate: Vec<u8>,
    public_key: Vec<u8>,
}

impl ClientCertVerifier for OnlyClient {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let is_known = presented[..] == self.certificate[..];
        is_known.then(ClientCertVerified::assertion).ok_or(rustls::Error::NoCertificatesPresented)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::General("TLS 1.3 only".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        _: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(
            message,
            &self.public_key[..].into(),
            signature,
            &algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}

#[tokio::test]
async fn a_version_1_client_certificate_is_presented() {
    let (ca, key) = (Ca::new(), KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap());
    let (server, certificate) = (ca.server(), version_1(&key));
    let pem = format!(
        "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
        BASE64_STANDARD.encode(&certificate)
    );
    let only = Arc::new(OnlyClient { certificate, public_key: key.subject_public_key_info() });
    let chain = vec![CertificateDer::from_pem_slice(server.pem.as_bytes()).unwrap()];
    let server_key = PrivateKeyDer::from_pem_slice(server.key_pem.as_bytes()).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = config.with_client_cert_verifier(only);
    let (registry, image) = serving(config.with_single_cert(chain, server_key).unwrap());

    let files = [("ca.crt", &*ca.pem), ("client.cert", &pem), ("client.key", &key.serialize_pem())];
    with_files(&registry, &files).await.config(&image, &anonymous()).await.unwrap();
}

#[tokio::test]
async fn of_several_client_certificates_the_one_from_the_servers_ca_is_presented() {
    let (ca, stranger) = (Ca::new(), Ca::new().client("node", None));
    let (registry, image) = serving(ca.server().mutual_server_config(&ca));
    let client = ca.client("node", None);
    let files = [
        ("ca.crt", &*ca.pem),
        ("a.cert", &stranger.pem),
        ("a.key", &stranger.key_pem),
        ("b.cert", &client.pem),
        ("b.key", &client.key_pem),
    ];
    with_files(&registry, &files).await.config(&image, &anonymous()).await.unwrap();
}

#[tokio::test]
async fn a_client_certificate_with_anothers_key_stops_the_start() {
    let (ca, folder) = (Ca::new(), Folder::new());
    folder.write("r.example/client.cert", ca.client("a", None).pem);
    folder.write("r.example/client.key", ca.client("b", None).key_pem);
    let output = Daemon::builder().args(&["--hosts-dir", folder.root()]).is_rejected().await;
    assert_mentions(&output, &["r.example", "does not match its key"]);
}

#[tokio::test]
async fn with_no_cipher_in_common_the_error_names_ciphers() {
    /// What OpenSSL and Go answer when they have only `ECDHE-ECDSA-AES128-SHA`.
    const HANDSHAKE_FAILURE: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 40];
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let image = format!("{}/app:1", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            client.read_u8().await.unwrap();
            client.write_all(&HANDSHAKE_FAILURE).await.unwrap();
            _ = client.read_to_end(&mut Vec::new()).await;
        }
    });
    let error = Daemon::start(&[]).await.config(&image, &anonymous()).await;
    assert_mentions(&error.fails_with(Code::FailedPrecondition, "TLS_FAILED"), &["cipher", "CBC"]);
}
