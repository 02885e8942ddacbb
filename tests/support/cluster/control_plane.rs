//! kube-apiserver on etcd. There are no controllers and no nodes.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;

use super::super::{Ca, Folder, Process, free_port, process::clean_command};

pub const ADMIN_TOKEN: &str = "admin-token";

pub struct ControlPlane {
    pub port: u16,
    pub api_server: Process,
    etcd: Process,
    pub ca: Ca,
    /// The file of the API server's own certificate.
    pub certificate: String,
    /// Signs users' certificates.
    pub client_ca: CertifiedIssuer<'static, KeyPair>,
    pub folder: Folder,
}

impl ControlPlane {
    pub async fn start(api_server: &Path, etcd: &Path) -> Self {
        let (folder, ca, port) = (Folder::new(), Ca::new(), free_port());
        let [client_url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let mut command = clean_command(etcd, &folder);
        command.args([
            format!("--data-dir={}", folder.path("etcd")),
            format!("--listen-client-urls={client_url}"),
            format!("--advertise-client-urls={client_url}"),
            format!("--listen-peer-urls={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster=default={peer_url}"),
            "--unsafe-no-fsync".into(),
        ]);
        let etcd = Process::spawn(command);

        let tls = ca.server();
        let signer = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let client_ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        // A request is logged before it is handled, so the log is never behind a response.
        let audit = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["ResponseStarted", "ResponseComplete"],
            "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
        });
        let file =
            |flag: &str, content: String| format!("--{flag}={}", folder.write(flag, content));
        let mut command = clean_command(api_server, &folder);
        command.args([
            format!("--etcd-servers={client_url}"),
            format!("--secure-port={port}"),
            format!("--tls-cert-file={}", tls.file),
            format!("--tls-private-key-file={}", tls.key_file),
            format!("--audit-log-path={}", folder.path("audit.log")),
            file("audit-policy-file", audit.to_string()),
            file("client-ca-file", client_ca.pem()),
            file("service-account-key-file", signer.public_key_pem()),
            file("service-account-signing-key-file", signer.serialize_pem()),
            file("token-auth-file", format!("{ADMIN_TOKEN},admin,admin,system:masters\n")),
        ]);
        command.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-account-issuer=https://cluster.test",
            "--authorization-mode=RBAC",
            "--feature-gates=ImageVolume=true",
            "--enable-priority-and-fairness=false",
            // With this etcd, only a kind that has no watch cache has streaming lists.
            "--watch-cache-sizes=statefulsets.apps#0",
        ]);
        let (api_server, certificate) = (Process::spawn(command), tls.file);
        let mut plane = Self { port, api_server, etcd, ca, certificate, client_ca, folder };
        plane.ready().await;
        plane
    }

    pub async fn ready(&mut self) {
        let (http, url) = (self.ca.http_client(), format!("{}/readyz", self.url()));
        let probe = async |_: &Process| {
            http.get(&url).bearer_auth(ADMIN_TOKEN).send().await.ok()?.error_for_status().ok()
        };
        self.api_server.wait_for(probe).await;
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// Stands in for `drop`, which a static never gets: a shell waits for the end of a pipe that
    /// closes when the test process exits, then kills the servers and removes their files.
    pub fn clean_up_at_exit(&self) {
        let script = r#"read -r _; kill -9 "$1" "$2"; shift 2; sleep 1; rm -rf "$@""#;
        let servers = [&self.api_server, &self.etcd];
        let shell = Command::new("sh")
            .args(["-c", script, "sh"])
            .args(servers.map(|server| server.id().to_string()))
            .args(servers.map(|server| server.folder().root()))
            .args([self.folder.root(), self.ca.folder.root()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        std::mem::forget(shell);
    }
}
