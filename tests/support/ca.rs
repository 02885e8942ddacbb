//! A certificate authority for one test.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use rustls::{
    RootCertStore, ServerConfig,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

use super::Folder;

pub struct Ca {
    pub pem: String,
    /// A file that holds `pem`.
    pub file: String,
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub(super) folder: Folder,
}

/// A certificate and its key as PEM. The files last as long as the [`Ca`].
#[derive(Clone)]
pub struct Certificate {
    pub pem: String,
    pub key_pem: String,
    pub file: String,
    pub key_file: String,
}

impl Ca {
    pub fn new() -> Self {
        let mut params = named(&format!("test CA {}", fastrand::u32(..)), &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let (pem, folder) = (issuer.pem(), Folder::new());
        Self { file: folder.write("ca.crt", &pem), pem, issuer, folder }
    }

    /// A server certificate for `127.0.0.1` and `localhost`.
    pub fn server(&self) -> Certificate {
        self.server_for(&["127.0.0.1", "localhost"])
    }

    pub fn server_for(&self, hosts: &[&str]) -> Certificate {
        self.sign(named("server", hosts), ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// A client certificate that names a user and a group as Kubernetes does.
    pub fn client(&self, user: &str, group: Option<&str>) -> Certificate {
        let mut params = named(user, &[]);
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        self.sign(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// An HTTP client that trusts this authority alone.
    pub fn http_client(&self) -> reqwest::Client {
        let root = reqwest::Certificate::from_pem(self.pem.as_bytes()).unwrap();
        reqwest::Client::builder().no_proxy().tls_certs_only([root]).build().unwrap()
    }

    fn sign(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> Certificate {
        params.extended_key_usages.push(usage);
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().unwrap();
        let (pem, key_pem) =
            (params.signed_by(&key, &self.issuer).unwrap().pem(), key.serialize_pem());
        let name = fastrand::u64(..);
        Certificate {
            file: self.folder.write(&format!("{name}.crt"), &pem),
            key_file: self.folder.write(&format!("{name}.key"), &key_pem),
            pem,
            key_pem,
        }
    }
}

impl Certificate {
    pub fn server_config(&self) -> ServerConfig {
        self.config(WebPkiClientVerifier::no_client_auth())
    }

    /// Demands a client certificate signed by `clients`.
    pub fn mutual_server_config(&self, clients: &Ca) -> ServerConfig {
        let mut roots = RootCertStore::empty();
        roots.add(clients.issuer.der().clone()).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
        self.config(verifier.build().unwrap())
    }

    fn config(&self, clients: Arc<dyn ClientCertVerifier>) -> ServerConfig {
        let chain = vec![CertificateDer::from_pem_slice(self.pem.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes()).unwrap();
        let builder = ServerConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        builder.with_client_cert_verifier(clients).with_single_cert(chain, key).unwrap()
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn named(name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(|host| host.to_string()).collect();
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}
