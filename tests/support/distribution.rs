//! CNCF distribution with TLS and htpasswd, and the clients that push to it.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{
    Ca, Cli, Folder, Manifest, Process, api::Identity, docker_config, free_port, inline, password,
    process::clean_command, sha256, tools,
};

/// bcrypt hashes of [`password`], at the lowest cost.
const HTPASSWD: &str = "\
alice:$2b$04$7kYZit/v/LigEQmPj2/7jeBRI/8KWm8rDgYhgejeAXmuYbMbD3Gt2
bob:$2b$04$GNWTt2HuVajAFZPwlrMfr.bznOAxHhrtwjZmumnOiIfT09mKVDhm.
";

/// A registry in which `alice` and `bob` may do anything, and nobody else may read.
pub struct Distribution {
    /// `127.0.0.1:PORT`.
    pub host: String,
    pub process: Process,
    pub ca: Ca,
    crane: PathBuf,
    _storage: Folder,
}

impl Distribution {
    pub async fn start() -> Option<Self> {
        Self::notifying(&[]).await
    }

    /// Sends its notifications to `endpoints`, which are as in its configuration file.
    pub async fn notifying(endpoints: &[Value]) -> Option<Self> {
        let (program, crane) = (tools::find("docker-registry")?, tools::find("crane")?);
        let (folder, ca) = (Folder::new(), Ca::new());
        let (host, tls) = (format!("127.0.0.1:{}", free_port()), ca.server());
        let config = json!({
            "version": "0.1",
            "log": {"level": "error"},
            "notifications": {"endpoints": endpoints},
            "storage": {
                "filesystem": {"rootdirectory": folder.path("data")},
                "delete": {"enabled": true},
            },
            "http": {"addr": host, "tls": {"certificate": tls.file, "key": tls.key_file}},
            "auth": {"htpasswd": {"realm": "test", "path": folder.write("htpasswd", HTPASSWD)}},
        });
        let mut command = clean_command(program, &folder);
        command.args(["serve", &folder.write("config.yml", config.to_string())]);
        let process = Process::spawn(command);
        let mut registry = Self { host, process, ca, crane, _storage: folder };
        registry.ready().await;
        Some(registry)
    }

    pub fn stop(&mut self) {
        self.process.kill();
    }

    /// Comes back on the same port with the same images.
    pub async fn restart(&mut self) {
        self.process.respawn();
        self.ready().await;
    }

    /// The flags that let a daemon reach this registry, with or without a cluster.
    pub fn flags(&self) -> [&str; 4] {
        ["--ca-file", &self.ca.file, "--allow-address", &self.host]
    }

    /// `name` with this registry's host in front.
    pub fn reference(&self, name: &str) -> String {
        format!("{}/{name}", self.host)
    }

    pub fn docker_config(&self, user: &str) -> String {
        docker_config(&self.host, user, &password(user))
    }

    pub fn login(&self, user: &str) -> Identity {
        inline(self.docker_config(user))
    }

    /// Pushes `manifest` as `repository:tag` with crane, and returns the full reference.
    pub async fn push(&self, name: &str, manifest: &Manifest) -> String {
        let layout = Folder::new();
        layout.write("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
        let index = json!({"schemaVersion": 2, "manifests": [manifest.descriptor()]});
        layout.write("index.json", index.to_string());
        for manifest in manifest.flatten() {
            for blob in manifest.blobs.iter().chain([&manifest.bytes()]) {
                layout.write(&format!("blobs/{}", sha256(blob).replace(':', "/")), blob);
            }
        }
        let reference = self.reference(name);
        self.crane(&["push", layout.root(), &reference]).await;
        reference
    }

    /// Runs crane as `alice` and returns its standard output.
    pub async fn crane(&self, args: &[&str]) -> String {
        self.tool(&self.crane).args(args).stdout().await
    }

    /// A registry client, such as oras, that trusts this registry and is logged in as `alice`.
    pub fn tool(&self, program: &std::path::Path) -> Cli {
        let cli = Cli::program(program).env("SSL_CERT_FILE", &self.ca.file);
        cli.logged_in(&self.docker_config("alice"))
    }

    /// Distribution's own access log, one `"METHOD PATH PROTOCOL" STATUS` line per request of the
    /// daemon. A line is written just after its response.
    pub fn access_log(&self) -> Vec<String> {
        let output = self.process.output();
        let lines =
            output.lines().filter(|line| line.contains("\"imgmeta") && line.contains("] \""));
        lines.map(|line| line.split_once("] ").unwrap().1.to_owned()).collect()
    }

    async fn ready(&mut self) {
        let (http, url) = (self.ca.http_client(), format!("https://{}/v2/", self.host));
        self.process.wait_for(async |_| http.get(&url).send().await.ok()).await;
    }
}
