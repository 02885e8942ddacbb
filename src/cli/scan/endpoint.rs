//! The registry endpoint that a scan reads from: a daemon's, or this process's own.

use std::{path::PathBuf, time::Duration};

use http::StatusCode;
use reqwest::Response;
use serde_json::Value;
use tonic::Status;
use url::{Position, Url};

use crate::{
    cli::{Error, args::Daemon, files::read, in_process::OwnEndpoint},
    image::{Digest, Failure, Reason, Selector},
    support::{
        Secret, root_cause,
        tls::{self, Roots},
    },
};

/// The endpoint takes any name.
pub const USER: &str = "imgmeta";
const TIMEOUT: Duration = Duration::from_secs(120);

/// Where the endpoint is, and how to log in to it.
pub struct ImageEndpoint {
    /// `HOST:PORT`.
    pub host: String,
    /// The PEM roots of its certificate, unless those are the system's.
    pub roots: Option<Vec<u8>>,
    url: Url,
    password: Password,
    client: reqwest::Client,
}

enum Password {
    None,
    Own(Secret),
    /// Read for each use, since the kubelet replaces it.
    InFile(PathBuf),
}

impl ImageEndpoint {
    pub fn own(own: &OwnEndpoint) -> Result<Self, Error> {
        let password = Password::Own(own.password.clone());
        Self::new(&format!("http://{}", own.address), password, None, None)
    }

    /// It is reached with the same token and certificates as the daemon's gRPC listener.
    pub fn of_daemon(address: Option<&str>, flags: &Daemon) -> Result<Self, Error> {
        let address = address.filter(|address| !address.is_empty()).ok_or_else(|| {
            Error::Usage(
                "with --addr, scan also needs --http-addr: the address of that daemon's \
                 --http-listen, where --serve-images serves the images"
                    .to_owned(),
            )
        })?;
        let roots = flags.server_ca_file.as_ref().map(|path| read("--server-ca-file", path));
        let roots = roots.transpose()?;
        let mut identity = None;
        if let (Some(certificate), Some(key)) = (&flags.client_cert_file, &flags.client_key_file) {
            let files = [read("--client-cert-file", certificate)?, read("--client-key-file", key)?];
            identity = Some(Secret::new(files.join(&b'\n')));
        }
        let wants_tls = roots.is_some() || identity.is_some() || flags.token_file.is_some();
        let url = match address {
            _ if address.starts_with("http://") && wants_tls => {
                let why = "--http-addr: a token or certificate needs https://";
                return Err(Error::Usage(why.to_owned()));
            }
            _ if address.contains("://") => address.to_owned(),
            _ => format!("{}://{address}", if wants_tls { "https" } else { "http" }),
        };
        let password = flags.token_file.clone().map_or(Password::None, Password::InFile);
        Self::new(&url, password, roots, identity)
    }

    fn new(
        url: &str,
        password: Password,
        roots: Option<Vec<u8>>,
        identity: Option<Secret>,
    ) -> Result<Self, Error> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.filter(|url| url.path() == "/").ok_or_else(|| {
            Error::Usage("--http-addr: expected HOST:PORT or https://HOST:PORT".to_owned())
        })?;
        let trusted = match &roots {
            Some(pem) => Roots::from_pem(pem)
                .map_err(|why| Error::Usage(format!("--server-ca-file: {why}")))?,
            None if url.scheme() == "https" => Roots::system(),
            None => Roots::default(),
        };
        let config = tls::client_config(&trusted, identity.as_ref().map(Secret::expose))
            .map_err(|why| Error::Usage(format!("--client-cert-file: {why}")))?;
        let client = tls::http_client(config).timeout(TIMEOUT).build();
        let client = client.map_err(|error| Error::Other(root_cause(&error)))?;
        let mut host = url[Position::BeforeHost..Position::AfterPort].to_owned();
        // Or a client would take a host with no dot for a user of Docker Hub.
        if let (None, Some(port)) = (url.port(), url.port_or_known_default()) {
            host = format!("{host}:{port}");
        }
        Ok(Self { host, roots, url, password, client })
    }

    /// `None` if the endpoint asks for none.
    pub fn password(&self) -> Result<Option<Secret>, Error> {
        Ok(match &self.password {
            Password::None => None,
            Password::Own(password) => Some(password.clone()),
            Password::InFile(path) => {
                let token = Secret::new(read("--token-file", path)?);
                Some(Secret::new(token.expose().trim_ascii()))
            }
        })
    }

    /// Fails unless the endpoint is on, and knows the caller.
    pub async fn ping(&self) -> Result<(), Error> {
        let reply = self.get("").await?.and_then(|reply| {
            if reply.headers().contains_key("docker-distribution-api-version") {
                return Ok(());
            }
            Err(Reason::InvalidRequest.because("it is no registry"))
        });
        reply.map_err(|failure| {
            let message = format!(
                "--http-addr {} must be the daemon's --http-listen, with --serve-images: {failure}",
                self.host
            );
            Status::from(Failure { message, ..failure }).into()
        })
    }

    /// The digest of a manifest, if `path` can read it. The outer error is for the token's file.
    pub async fn find(
        &self,
        path: &str,
        selector: &Selector,
    ) -> Result<Result<Digest, Failure>, Error> {
        let reply = self.get(&format!("{path}/manifests/{selector}")).await?;
        Ok(reply.and_then(|reply| {
            let named = reply.headers().get("docker-content-digest");
            let digest = named.and_then(|value| value.to_str().ok()?.parse().ok());
            digest.ok_or_else(|| Reason::InvalidRequest.because("the reply names no digest"))
        }))
    }

    /// Why no blob can be read by `path` just now, if that is so. Only the registry answers for a
    /// blob, so asking for any digest will do.
    pub async fn outage(&self, path: &str, digest: &Digest) -> Result<Option<Failure>, Error> {
        let reply = self.get(&format!("{path}/blobs/{digest}")).await?;
        Ok(reply.err().filter(|failure| failure.reason.is_transient()))
    }

    async fn get(&self, path: &str) -> Result<Result<Response, Failure>, Error> {
        let mut request = self.client.get(format!("{}v2/{path}", self.url));
        if let Some(password) = self.password()? {
            request = request.basic_auth(USER, Some(String::from_utf8_lossy(password.expose())));
        }
        Ok(match request.send().await {
            Ok(reply) if reply.status() == StatusCode::OK => Ok(reply),
            Ok(reply) => Err(failure_in(reply).await),
            Err(error) => {
                let cause = root_cause(&error.without_url());
                Err(Reason::RegistryUnavailable
                    .because(format!("cannot reach the daemon: {cause}")))
            }
        })
    }
}

async fn failure_in(reply: Response) -> Failure {
    let status = reply.status();
    let body: Value = reply.json().await.unwrap_or_default();
    let error = &body["errors"][0];
    match (error["detail"]["reason"].as_str().and_then(Reason::named), error["message"].as_str()) {
        (Some(reason), Some(message)) => reason.because(message),
        _ if status.is_server_error() => {
            Reason::RegistryUnavailable.because(format!("it answered {status}"))
        }
        _ => Reason::InvalidRequest
            .because(format!("it answered {status}, and not as imgmeta's --serve-images would")),
    }
}
