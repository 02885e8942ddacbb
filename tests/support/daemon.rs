//! Runs `imgmeta serve`.

use std::process::{Command, ExitStatus};

use serde_json::Value;
use tonic::{
    Status,
    transport::{self, Channel, ClientTlsConfig, Endpoint},
};

use super::{
    Ca, Certificate, Cli, Client, Folder, Process, Signal, api::*, eventually, in_time,
    process::clean_command, tools, until,
};

pub struct DaemonBuilder {
    command: Command,
    home: Folder,
}

pub struct Daemon {
    /// Each gRPC listener, as `HOST:PORT` or `unix:PATH`.
    pub addresses: Vec<String>,
    pub admin_address: String,
    pub process: Process,
    channel: Channel,
    http: reqwest::Client,
    _home: Folder,
}

impl DaemonBuilder {
    pub fn args(mut self, args: &[&str]) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// Returns once the daemon is ready.
    pub async fn start(self) -> Daemon {
        let listeners = self.command.get_args().filter(|arg| *arg == "--listen").count().max(1);
        let mut process = Process::spawn(self.command);
        let (addresses, admin_address) = process
            .wait_for(async |process| {
                let logs = json_lines(&process.output());
                let (grpc, admin) = (listening(&logs, "grpc"), listening(&logs, "admin").pop()?);
                (grpc.len() >= listeners).then_some((grpc, admin))
            })
            .await;
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let channel = endpoint(&addresses[0]).connect_lazy();
        let daemon = Daemon { addresses, admin_address, process, channel, http, _home: self.home };
        until("readiness", async || daemon.admin("/readyz").await.0 == 200).await;
        daemon
    }

    /// Starts the daemon without waiting for anything.
    pub fn spawn(self) -> Process {
        Process::spawn(self.command)
    }

    /// Asserts that the daemon rejects its settings before it listens, and returns what it said.
    #[expect(clippy::wrong_self_convention, reason = "an assertion, not a predicate")]
    pub async fn is_rejected(self) -> String {
        let mut process = Process::spawn(self.command);
        let (status, output) = (process.exit().await, process.output());
        assert_eq!(status.code(), Some(2), "{output}");
        assert!(listening(&json_lines(&output), "grpc").is_empty(), "{output}");
        output
    }
}

impl Daemon {
    /// A daemon on free ports with JSON logs. These come from the environment, so flags win.
    pub fn builder() -> DaemonBuilder {
        let home = Folder::new();
        let mut command = clean_command(tools::imgmeta(), &home);
        command.arg("serve").envs([
            ("IMGMETA_LISTEN", "127.0.0.1:0"),
            ("IMGMETA_ADMIN_LISTEN", "127.0.0.1:0"),
            ("IMGMETA_LOG_FORMAT", "json"),
            // Tests that run in a pod must not find that pod's cluster.
            ("IMGMETA_SERVICE_ACCOUNT_DIR", home.root()),
        ]);
        DaemonBuilder { command, home }
    }

    pub async fn start(args: &[&str]) -> Self {
        Self::builder().args(args).start().await
    }

    pub fn address(&self) -> &str {
        &self.addresses[0]
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    /// A client on the connection that all of this daemon's shorthand calls share.
    pub fn client(&self) -> Client {
        client(self.channel(), None)
    }

    /// A new plain connection to one of [`Daemon::addresses`].
    pub fn connect(&self, address: &str) -> Client {
        client(endpoint(address).connect_lazy(), None)
    }

    /// A new TLS connection that trusts `ca` and presents `certificate`, if any.
    pub fn tls_channel(&self, ca: &Ca, certificate: Option<&Certificate>) -> Channel {
        let mut tls =
            ClientTlsConfig::new().ca_certificate(transport::Certificate::from_pem(&ca.pem));
        if let Some(own) = certificate {
            tls = tls.identity(transport::Identity::from_pem(&own.pem, &own.key_pem));
        }
        let endpoint = Endpoint::from_shared(format!("https://{}", self.address())).unwrap();
        endpoint.tls_config(tls).unwrap().connect_lazy()
    }

    /// A command line that asks this daemon.
    pub fn cli(&self, args: &[&str]) -> Cli {
        Cli::new(args).args(&["--addr", self.address()])
    }

    pub async fn get(
        &self,
        request: GetImageConfigRequest,
    ) -> Result<GetImageConfigResponse, Status> {
        Ok(in_time("GetImageConfig", self.client().get_image_config(request)).await?.into_inner())
    }

    pub async fn config(
        &self,
        image: &str,
        identity: &Identity,
    ) -> Result<GetImageConfigResponse, Status> {
        self.get(GetImageConfigRequest::new(image, identity)).await
    }

    /// As [`Daemon::config`], with a `max_age` of zero.
    pub async fn fresh_config(
        &self,
        image: &str,
        identity: &Identity,
    ) -> Result<GetImageConfigResponse, Status> {
        let request = GetImageConfigRequest::new(image, identity);
        self.get(GetImageConfigRequest { freshness: ask_again(), ..request }).await
    }

    pub async fn digest(
        &self,
        image: &str,
        identity: &Identity,
    ) -> Result<ResolveDigestResponse, Status> {
        let (image, identity) = (image.into(), Some(identity.clone()));
        let request = ResolveDigestRequest { image, identity, freshness: None };
        Ok(in_time("ResolveDigest", self.client().resolve_digest(request)).await?.into_inner())
    }

    /// Every tag that `ListTags` sends.
    pub async fn tags(&self, repository: &str, identity: &Identity) -> Result<Vec<String>, Status> {
        let (repository, identity) = (repository.into(), Some(identity.clone()));
        let request = ListTagsRequest { repository, identity, ..Default::default() };
        let mut stream = in_time("ListTags", self.client().list_tags(request)).await?.into_inner();
        let mut tags = Vec::new();
        while let Some(batch) = next(&mut stream).await? {
            tags.extend(batch.tags);
        }
        Ok(tags)
    }

    /// Every page of `ListBindings`.
    pub async fn bindings(&self, namespace: &str) -> Result<Vec<Binding>, Status> {
        let mut request = ListBindingsRequest { namespace: namespace.into(), ..Default::default() };
        let mut bindings = Vec::new();
        loop {
            let page = self.client().list_bindings(request.clone()).await?.into_inner();
            bindings.extend(page.bindings);
            if page.next_page_token.is_empty() {
                return Ok(bindings);
            }
            request.page_token = page.next_page_token;
        }
    }

    pub async fn resolve_pod(
        &self,
        namespace: &str,
        pod: &Value,
    ) -> Result<Vec<ResolvedContainer>, Status> {
        let request = ResolvePodRequest {
            namespace: namespace.into(),
            pod_json: pod.to_string().into(),
            ..Default::default()
        };
        let response = in_time("ResolvePod", self.client().resolve_pod(request)).await?;
        Ok(response.into_inner().containers)
    }

    /// The status and body of a GET on the admin listener.
    pub async fn admin(&self, path: &str) -> (u16, String) {
        let url = format!("http://{}{path}", self.admin_address);
        let response = self.http.get(url).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics(self.admin("/metrics").await.1)
    }

    /// Shorthand for one [`Metrics::sum`] of a new scrape.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.metrics().await.sum(name, labels)
    }

    /// The log so far, one object per line.
    pub fn logs(&self) -> Vec<Value> {
        json_lines(&self.process.output())
    }

    /// Waits for a log line that contains `text` in any field.
    pub async fn logged(&self, text: &str) -> Value {
        eventually(&format!("a log line with {text:?}"), async || {
            self.logs().into_iter().find(|line| line.to_string().contains(text))
        })
        .await
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    pub async fn exit(&mut self) -> ExitStatus {
        self.process.exit().await
    }

    /// Resident memory in bytes.
    pub fn resident_bytes(&self) -> u64 {
        self.status_bytes("VmRSS:")
    }

    /// The most that has been resident.
    pub fn peak_bytes(&self) -> u64 {
        self.status_bytes("VmHWM:")
    }

    fn status_bytes(&self, field: &str) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
    }
}

/// One scrape, in Prometheus' text format.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series called `name` that have all of `labels`; zero if there is none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let mut parts = series.split(['{', ',', '}']);
            (parts.next()? == name).then_some(())?;
            let present: Vec<_> = parts.collect();
            let wanted = labels.iter().all(|(k, v)| present.contains(&&*format!("{k}=\"{v}\"")));
            wanted.then(|| value.parse::<f64>().unwrap())
        };
        self.0.lines().filter_map(value).fold(0.0, |sum, value| sum + value)
    }
}

fn endpoint(address: &str) -> Endpoint {
    let scheme = if address.starts_with("unix:") { "" } else { "http://" };
    Endpoint::from_shared(format!("{scheme}{address}")).unwrap()
}

fn json_lines(output: &str) -> Vec<Value> {
    output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn listening(logs: &[Value], server: &str) -> Vec<String> {
    let lines = logs.iter().filter(|log| log["message"] == "listening" && log["server"] == server);
    lines.map(|log| log["address"].as_str().unwrap().to_owned()).collect()
}
