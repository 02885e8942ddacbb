//! Reads containerd's `certs.d` layout: one folder per registry, holding `hosts.toml` or, as for
//! Docker, only certificates.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
};

use http::{HeaderMap, HeaderName, HeaderValue};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde::{Deserialize, de::IgnoredAny};
use url::{Position, Url};

use super::{
    Hosts, Roots,
    node_files::{entries, not_followed, parse_toml, read, unreadable},
    reload,
    transport::tls_config,
};
use crate::{
    image::{Capabilities, DOCKER_HUB, Endpoint, Rewrite, TlsSettings},
    support::{Secret, excerpt, without_bom},
};

/// Each registry's endpoints in the order to try, under `host[:port]` or `_default`.
type Declared = HashMap<String, Vec<Endpoint>>;

/// Declares what `dir` holds now, and again whenever that changes.
pub fn follow(dir: &Path, roots: &Roots, hosts: &Hosts) -> Result<(), String> {
    if dir.join("registries.conf").exists() {
        tracing::warn!(
            "--hosts-dir: registries.conf is not read from here; name it in --registries-conf"
        );
    }
    let (roots, hosts) = (roots.clone(), hosts.clone());
    let for_load = hosts.clone();
    let apply = move |declared: Declared| {
        for (registry, endpoints) in &declared {
            for endpoint in endpoints {
                tls_config(&roots, &endpoint.tls).map_err(|error| {
                    format!("TLS settings for {}: {error}", endpoint.host(registry))
                })?;
                endpoint.unfollowed.iter().for_each(|key| tracing::warn!("--hosts-dir: {key}"));
            }
        }
        hosts.declare(declared);
        Ok(())
    };
    reload::follow(dir, move |dir| load(dir, &for_load), apply)
}

/// containerd passes over a broken `hosts.toml`. Here that is an error, since it would send to the
/// origin what the operator meant for a mirror.
fn load(dir: &Path, hosts: &Hosts) -> Result<Declared, String> {
    let mut folders = HashMap::new();
    for folder in entries(dir)?.into_iter().filter(|path| path.is_dir()) {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        // The kubelet keeps a mounted volume's real files under `..data`.
        if name.starts_with('.') {
            continue;
        }
        if let Some(registry) = unescape_port(&name) {
            folders.insert(registry, folder);
        } else {
            folders.entry(name).or_insert(folder);
        }
    }
    folders
        .into_iter()
        .map(|(registry, folder)| {
            let endpoints = Folder { registry: &registry, path: &folder, hosts }.load()?;
            Ok((registry, endpoints))
        })
        .collect()
}

/// `host_5000_` is `host:5000`, and wins over a folder of that name.
fn unescape_port(name: &str) -> Option<String> {
    let (host, port) = name.strip_suffix('_')?.rsplit_once('_')?;
    port.parse::<u16>().is_ok().then(|| format!("{host}:{port}"))
}

/// One registry's folder.
#[derive(Clone, Copy)]
struct Folder<'a> {
    registry: &'a str,
    path: &'a Path,
    hosts: &'a Hosts,
}

impl Folder<'_> {
    fn load(self) -> Result<Vec<Endpoint>, String> {
        let path = self.path.join("hosts.toml");
        let mut endpoints = match fs::read(&path) {
            Ok(bytes) if !bytes.is_empty() => {
                self.parse(&bytes).map_err(|problem| format!("{}: {problem}", path.display()))?
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(unreadable(&path, &error));
            }
            _ => vec![Endpoint { tls: docker_layout(self.path)?, ..Endpoint::default() }],
        };
        // Bottlerocket's.
        if self.path.join("credentials.toml").exists()
            && let Some(first) = endpoints.first_mut()
        {
            let registry = self.registry;
            let sentence = "is not read; give the daemon its login in --docker-config";
            first.unfollowed.push(format!("{registry}/credentials.toml {sentence}"));
        }
        Ok(endpoints)
    }

    fn parse(self, bytes: &[u8]) -> Result<Vec<Endpoint>, String> {
        let file: File = parse_toml(bytes)?;
        let mut endpoints = Vec::new();
        for (address, host) in file.host {
            let host: Host = host.try_into().map_err(|error| excerpt(error.message()))?;
            endpoints.push(host.endpoint(self, &address)?);
        }
        endpoints.push(file.root.endpoint(self, &file.server)?);
        Ok(endpoints)
    }
}

fn docker_layout(folder: &Path) -> Result<TlsSettings, String> {
    let files = entries(folder)?;
    let ending = |extension: &'static str| {
        files
            .iter()
            .filter(move |path| path.is_file() && path.extension() == Some(extension.as_ref()))
    };
    let clients = ending("cert").map(|cert| {
        let key = cert.with_extension("key");
        (cert.clone(), if key.exists() { key } else { cert.clone() })
    });
    read_tls(ending("crt").cloned(), clients)
}

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    server: String,
    /// A table, because it keeps the file's order.
    #[serde(default)]
    host: toml::Table,
    #[serde(flatten)]
    root: Host,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Host {
    capabilities: Vec<String>,
    ca: OneOrMany<PathBuf>,
    client: OneOrMany<Client>,
    skip_verify: bool,
    header: BTreeMap<String, OneOrMany<String>>,
    override_path: bool,
    /// From k3s and RKE2.
    rewrite: BTreeMap<String, String>,
    #[serde(flatten)]
    unknown: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list")]
enum OneOrMany<T> {
    // First, since two names in a flat list are two files and not one pair.
    Many(Vec<T>),
    One(T),
}

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl<T> OneOrMany<T> {
    fn iter(&self) -> std::slice::Iter<'_, T> {
        match self {
            Self::Many(items) => items.iter(),
            Self::One(item) => std::slice::from_ref(item).iter(),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Client {
    Combined(PathBuf),
    Pair(PathBuf, PathBuf),
}

impl Host {
    fn endpoint(&self, folder: Folder, address: &str) -> Result<Endpoint, String> {
        let rewrites = self.rewrite.iter().map(|(from, to)| Rewrite::new(from, to));
        let mut endpoint = Endpoint {
            headers: self.headers()?,
            rewrites: rewrites.collect::<Result<_, _>>()?,
            unfollowed: self.unfollowed(folder.registry),
            ..Endpoint::default()
        };
        let capabilities = self.capabilities()?;
        // As in containerd, an origin that `server` does not name keeps every capability.
        if !address.is_empty() {
            let url = parse_address(address)?;
            if !is_origin(&url, folder.registry) {
                endpoint.authority = Some(authority(&url).to_owned());
                endpoint.obstacle = folder.hosts.obstacle_to(&url);
            }
            endpoint.plain_http = url.scheme() == "http";
            endpoint.api_root = api_root(url.path(), self.override_path);
            endpoint.capabilities = capabilities;
        }
        // k3s keeps the certificates for its embedded mirror outside the folder.
        if endpoint.obstacle.is_none() {
            endpoint.tls = self.tls(folder.path)?;
        }
        Ok(endpoint)
    }

    fn tls(&self, folder: &Path) -> Result<TlsSettings, String> {
        let clients = self.client.iter().map(|client| match client {
            Client::Combined(both) => (folder.join(both), folder.join(both)),
            Client::Pair(cert, key) if key.as_os_str().is_empty() => {
                (folder.join(cert), folder.join(cert))
            }
            Client::Pair(cert, key) => (folder.join(cert), folder.join(key)),
        });
        let tls = read_tls(self.ca.iter().map(|ca| folder.join(ca)), clients)?;
        Ok(TlsSettings { skip_verify: self.skip_verify, ..tls })
    }

    fn unfollowed(&self, registry: &str) -> Vec<String> {
        let file = format!("{registry}/hosts.toml");
        self.unknown.keys().map(|key| not_followed(&file, key)).collect()
    }

    fn capabilities(&self) -> Result<Capabilities, String> {
        let all = self.capabilities.is_empty();
        let mut capabilities = Capabilities { pull: all, resolve: all, referrers: all };
        for name in &self.capabilities {
            match name.to_ascii_lowercase().as_str() {
                "pull" => capabilities.pull = true,
                "resolve" => capabilities.resolve = true,
                "referrers" => capabilities.referrers = true,
                "push" => {}
                _ => return Err(format!("unknown capability {name:?}")),
            }
        }
        Ok(capabilities)
    }

    fn headers(&self) -> Result<HeaderMap, String> {
        let mut headers = HeaderMap::new();
        for (name, values) in &self.header {
            let invalid = || format!("header {name:?} is not a valid HTTP header");
            let name = HeaderName::try_from(name).map_err(|_| invalid())?;
            for value in values.iter() {
                let mut value = HeaderValue::try_from(value).map_err(|_| invalid())?;
                value.set_sensitive(true);
                headers.try_append(&name, value).map_err(|_| invalid())?;
            }
        }
        Ok(headers)
    }
}

fn parse_address(address: &str) -> Result<Url, String> {
    let scheme = if address.contains("://") { "" } else { "https://" };
    let url = Url::parse(&format!("{scheme}{address}")).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
        let without_login = address.rsplit('@').next().unwrap_or_default();
        format!("{without_login:?} is not an HTTP or HTTPS address")
    })
}

fn authority(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

/// An address that names the registry itself is no mirror, and so gets the registry's credentials.
fn is_origin(url: &Url, registry: &str) -> bool {
    if registry == DOCKER_HUB {
        return matches!(authority(url), DOCKER_HUB | "index.docker.io" | "registry-1.docker.io");
    }
    Url::parse(&format!("{}://{registry}", url.scheme()))
        .is_ok_and(|own| authority(&own) == authority(url))
}

fn api_root(path: &str, override_path: bool) -> Option<String> {
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    let mut root: String = segments.flat_map(|segment| ["/", segment]).collect();
    if !override_path && !root.ends_with("/v2") {
        root.push_str("/v2");
    }
    (root != "/v2").then_some(root)
}

/// `clients` pairs each certificate file with the file that holds its key.
fn read_tls(
    roots: impl Iterator<Item = PathBuf>,
    clients: impl Iterator<Item = (PathBuf, PathBuf)>,
) -> Result<TlsSettings, String> {
    let roots = roots.map(|path| read_certificates(&path)).collect::<Result<_, _>>()?;
    let pairs: Vec<_> =
        clients.map(|(cert, key)| read_identity(&cert, &key)).collect::<Result<_, _>>()?;
    let pem: Vec<_> = pairs.iter().flat_map(|pair| [pair.expose(), b"\n"]).collect();
    let identity = (!pairs.is_empty()).then(|| Secret::new(pem.concat()));
    Ok(TlsSettings { roots, identity, skip_verify: false })
}

fn read_certificates(path: &Path) -> Result<Vec<u8>, String> {
    let pem = without_bom(&read(path)?).to_vec();
    match CertificateDer::from_pem_slice(&pem) {
        Ok(_) => Ok(pem),
        Err(_) => Err(format!("{} holds no PEM certificate", path.display())),
    }
}

fn read_identity(cert: &Path, key: &Path) -> Result<Secret, String> {
    let mut pem = read_certificates(cert)?;
    if key != cert {
        pem.push(b'\n');
        pem.extend(without_bom(&read(key)?));
    }
    let identity = Secret::new(pem);
    match PrivateKeyDer::from_pem_slice(identity.expose()) {
        Ok(_) => Ok(identity),
        Err(_) => Err(format!("{} holds no PEM private key", key.display())),
    }
}

#[cfg(test)]
mod tests;
