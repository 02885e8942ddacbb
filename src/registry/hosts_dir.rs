//! Reads containerd's `certs.d` layout: one folder per registry, holding `hosts.toml` or, as for
//! Docker, only certificates.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
};

use http::{HeaderMap, HeaderName, HeaderValue};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde::Deserialize;
use url::{Position, Url};

use crate::{
    model::{Capabilities, DOCKER_HUB, Endpoint, TlsSettings},
    support::{Secret, excerpt, without_bom},
};

/// Each registry's endpoints in the order to try, under `host[:port]` or `_default`.
///
/// containerd passes over a broken `hosts.toml`. Here that is an error, since it would send to the
/// origin what the operator meant for a mirror.
pub fn load(dir: &Path) -> Result<HashMap<String, Vec<Endpoint>>, String> {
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
    mut clients: impl Iterator<Item = (PathBuf, PathBuf)>,
) -> Result<TlsSettings, String> {
    let roots = roots.map(|path| read_certificates(&path)).collect::<Result<_, _>>()?;
    let identity = clients.next().map(|(cert, key)| read_identity(&cert, &key)).transpose()?;
    for (cert, _) in clients {
        tracing::warn!(file = %cert.display(), "only a host's first client certificate is used");
    }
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
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const CERT: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----";
    const KEY: &str = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----";

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        dir
    }

    fn endpoints(hosts: &str) -> Result<Vec<Endpoint>, String> {
        let dir = tree(&[
            ("r.test/hosts.toml", hosts),
            ("r.test/cert.pem", CERT),
            ("r.test/key.pem", KEY),
            ("r.test/both.pem", &format!("{CERT}\n{KEY}")),
        ]);
        Ok(load(dir.path())?.remove("r.test").unwrap())
    }

    #[test]
    fn hosts_keep_the_order_of_the_file_and_end_with_the_server() {
        let list = endpoints(
            "server = 'https://s.test'\n[host.'http://z.test:81']\n[host.'a.test']\n\
             [host.'https://m.test'.header]\nx-a = ['1', '2']\nx-b = '3'",
        );
        let list = list.unwrap();
        let hosts: Vec<_> = list.iter().map(|e| e.authority.as_deref().unwrap()).collect();
        assert_eq!(hosts, ["z.test:81", "a.test", "m.test", "s.test"]);
        assert!(list[0].plain_http && !list[1].plain_http);
        assert_eq!(list[2].headers.values().collect::<Vec<_>>(), ["1", "2", "3"]);
        assert!(list[2].headers.values().all(HeaderValue::is_sensitive));
    }

    #[test]
    fn the_registry_under_another_spelling_is_no_mirror() {
        for (registry, address, expected) in [
            ("r.test", "https://r.test:443", true),
            ("r.test:443", "r.test:443", true),
            ("r.test:5000", "http://r.test:5000", true),
            ("docker.io", "https://registry-1.docker.io", true),
            ("r.test", "https://r.test:5000", false),
            ("r.test", "https://registry-1.docker.io", false),
        ] {
            assert_eq!(
                is_origin(&parse_address(address).unwrap(), registry),
                expected,
                "{address}"
            );
        }
    }

    #[test]
    fn the_api_root_ends_in_v2_unless_overridden() {
        for (path, overridden, expected) in [
            ("/", false, None),
            ("/v2/", false, None),
            ("/a//b/", false, Some("/a/b/v2")),
            ("/v2/proxy", false, Some("/v2/proxy/v2")),
            ("/v2/proxy", true, Some("/v2/proxy")),
            ("/", true, Some("")),
        ] {
            assert_eq!(api_root(path, overridden).as_deref(), expected, "{path}");
        }
    }

    #[test]
    fn capabilities_narrow_only_a_named_host() {
        let list = endpoints("capabilities = ['push']\n[host.'m.test']\ncapabilities = ['Pull']");
        let found: Vec<_> = list.unwrap().iter().map(|e| e.capabilities).collect();
        let pull = Capabilities { pull: true, resolve: false, referrers: false };
        assert_eq!(found, [pull, Capabilities::default()]);
    }

    #[test]
    fn ca_and_client_are_read_in_every_form() {
        for (ca, client, roots) in [
            ("'cert.pem'", "'both.pem'", 1),
            ("['cert.pem', 'both.pem']", "['both.pem', 'both.pem']", 2),
            ("[]", "[['cert.pem', 'key.pem']]", 0),
            ("[]", "[['both.pem', '']]", 0),
        ] {
            let tls = endpoints(&format!("ca = {ca}\nclient = {client}")).unwrap().remove(0).tls;
            assert_eq!(tls.roots.len(), roots);
            assert_eq!(tls.identity.unwrap().expose(), format!("{CERT}\n{KEY}").as_bytes());
        }
    }

    #[test]
    fn a_mounted_volume_in_dockers_layout_is_read_through_its_links() {
        let dir = tree(&[
            ("..2026/r.test_5000_/ca.crt", CERT),
            ("..2026/r.test_5000_/client.cert", CERT),
            ("..2026/r.test_5000_/client.key", KEY),
            ("r.test:5000/hosts.toml", "outranked"),
            ("README", ""),
        ]);
        symlink("..2026", dir.path().join("..data")).unwrap();
        symlink("..data/r.test_5000_", dir.path().join("r.test_5000_")).unwrap();
        let hosts = load(dir.path()).unwrap();
        assert_eq!(hosts.keys().collect::<Vec<_>>(), ["r.test:5000"]);
        let [origin] = &hosts["r.test:5000"][..] else { panic!("{hosts:?}") };
        assert_eq!((origin.tls.roots.len(), origin.tls.identity.is_some()), (1, true));
    }

    #[test]
    fn a_broken_file_is_named_without_its_secrets() {
        for (hosts, expected) in [
            ("\n[header]\nauthorization = hunter2", "line 3"),
            ("[header]\nauthorization = \"hunter2\\n\"", "not a valid HTTP header"),
            ("server = 'ftp://u:hunter2@m.test'", "not an HTTP or HTTPS address"),
            ("capabilities = ['pul']", "unknown capability"),
            ("ca = 'absent.pem'", "absent.pem"),
            ("ca = 'key.pem'", "no PEM certificate"),
            ("ca = 1", "a string or a list"),
            ("client = 'cert.pem'", "no PEM private key"),
        ] {
            let error = endpoints(hosts).unwrap_err();
            assert!(error.contains("r.test/hosts.toml") && error.contains(expected), "{error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
