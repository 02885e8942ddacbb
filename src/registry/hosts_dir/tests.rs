//! The folder in each form that containerd reads.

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

fn load(dir: &Path) -> Result<Declared, String> {
    super::load(dir, &Hosts::new(Default::default(), Vec::new(), Vec::new()))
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
        assert_eq!(is_origin(&parse_address(address).unwrap(), registry), expected, "{address}");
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
        let identity = format!("{CERT}\n{KEY}\n").repeat(roots.max(1));
        assert_eq!(tls.identity.unwrap().expose(), identity.as_bytes());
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
        ("[rewrite]\n'(' = 'a'", "rewrite \"(\""),
        ("ca = 1", "a string or a list"),
        ("client = 'cert.pem'", "no PEM private key"),
    ] {
        let error = endpoints(hosts).unwrap_err();
        assert!(error.contains("r.test/hosts.toml") && error.contains(expected), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}
