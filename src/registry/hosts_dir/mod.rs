//! Reads containerd's `certs.d` layout: one folder per registry, holding `hosts.toml` or, as for
//! Docker, only certificates.

mod reload;

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
};

use http::{HeaderMap, HeaderName, HeaderValue};
pub use reload::follow;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde::Deserialize;
use url::{Position, Url};

use crate::{
    image::{Capabilities, DOCKER_HUB, Endpoint, TlsSettings},
    support::{Secret, excerpt, without_bom},
};

/// Each registry's endpoints in the order to try, under `host[:port]` or `_default`.
type Declared = HashMap<String, Vec<Endpoint>>;

/// containerd passes over a broken `hosts.toml`. Here that is an error, since it would send to the
/// origin what the operator meant for a mirror.
fn load(dir: &Path) -> Result<Declared, String> {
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
        .map(|(registry, folder)| load_folder(&registry, &folder).map(|list| (registry, list)))
        .collect()
}

/// `host_5000_` is `host:5000`, and wins over a folder of that name.
fn unescape_port(name: &str) -> Option<String> {
    let (host, port) = name.strip_suffix('_')?.rsplit_once('_')?;
    port.parse::<u16>().is_ok().then(|| format!("{host}:{port}"))
}

fn entries(dir: &Path) -> Result<Vec<PathBuf>, String> {
    let mut paths: Vec<_> = fs::read_dir(dir)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .map_err(|error| format!("{}: {error}", dir.display()))?;
    paths.sort();
    Ok(paths)
}

fn load_folder(registry: &str, folder: &Path) -> Result<Vec<Endpoint>, String> {
    let path = folder.join("hosts.toml");
    let endpoints = match fs::read(&path) {
        Ok(bytes) if !bytes.is_empty() => parse(registry, folder, without_bom(&bytes)),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.to_string()),
        _ => return Ok(vec![Endpoint { tls: docker_layout(folder)?, ..Endpoint::default() }]),
    };
    endpoints.map_err(|problem| format!("{}: {problem}", path.display()))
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

fn parse(registry: &str, folder: &Path, bytes: &[u8]) -> Result<Vec<Endpoint>, String> {
    // The error's own text quotes the line, which may hold a header's secret.
    let describe = |error: toml::de::Error| match error.span().and_then(|at| bytes.get(..at.start))
    {
        Some(before) => {
            format!("line {}: {}", before.split(|b| *b == b'\n').count(), excerpt(error.message()))
        }
        None => excerpt(error.message()),
    };
    let file: File = toml::from_slice(bytes).map_err(describe)?;
    let mut endpoints = Vec::new();
    for (address, host) in file.host {
        let host: Host = host.try_into().map_err(describe)?;
        endpoints.push(host.endpoint(registry, folder, &address)?);
    }
    endpoints.push(file.root.endpoint(registry, folder, &file.server)?);
    Ok(endpoints)
}

impl Host {
    fn endpoint(&self, registry: &str, folder: &Path, address: &str) -> Result<Endpoint, String> {
        let clients = self.client.iter().map(|client| match client {
            Client::Combined(both) => (folder.join(both), folder.join(both)),
            Client::Pair(cert, key) if key.as_os_str().is_empty() => {
                (folder.join(cert), folder.join(cert))
            }
            Client::Pair(cert, key) => (folder.join(cert), folder.join(key)),
        });
        let tls = read_tls(self.ca.iter().map(|ca| folder.join(ca)), clients)?;
        let origin = Endpoint {
            tls: TlsSettings { skip_verify: self.skip_verify, ..tls },
            headers: self.headers()?,
            ..Endpoint::default()
        };
        let capabilities = self.capabilities()?;
        if address.is_empty() {
            // As in containerd, an origin that `server` does not name keeps every capability.
            return Ok(origin);
        }
        let url = parse_address(address)?;
        Ok(Endpoint {
            authority: (!is_origin(&url, registry)).then(|| authority(&url).to_owned()),
            plain_http: url.scheme() == "http",
            api_root: api_root(url.path(), self.override_path),
            capabilities,
            ..origin
        })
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

fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| format!("{}: {error}", path.display()))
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
