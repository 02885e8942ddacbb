//! The patterns of a trust policy, which see through the many ways to spell one repository.

use std::{net::IpAddr, str::FromStr};

use url::Host;

use crate::image::{DOCKER_HUB, Repository, split_port};

const DOCKER_HUB_ALIASES: [&str; 4] =
    ["index.docker.io", "registry-1.docker.io", "registry.docker.io", "registry.hub.docker.com"];

/// A repository, spelt the one way that patterns are compared with.
pub struct CanonicalName<'a> {
    host: String,
    /// Empty for 80 and 443.
    port: &'a str,
    /// Without Docker Hub's `library/`.
    path: &'a str,
}

impl<'a> CanonicalName<'a> {
    pub fn of(repository: &'a Repository) -> Self {
        let (host, port) = split_port(repository.registry());
        let host = canonical_host(host);
        let mut path = repository.path();
        if host == DOCKER_HUB {
            path = path.strip_prefix("library/").filter(|rest| !rest.contains('/')).unwrap_or(path);
        }
        Self { host, port: canonical_port(port.unwrap_or_default()), path }
    }
}

/// A repository's name in which `*` stands for any text: within the host, or within the whole path.
#[derive(Debug)]
pub struct ImagePattern {
    host: String,
    port: String,
    path: String,
}

impl ImagePattern {
    pub fn matches(&self, name: &CanonicalName) -> bool {
        let is_official = || name.host == DOCKER_HUB && !name.path.contains('/');
        matches(&self.host, &name.host)
            && matches(&self.port, name.port)
            && (matches(&self.path, name.path)
                || (is_official() && matches(&self.path, &format!("library/{}", name.path))))
    }
}

impl FromStr for ImagePattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_any = |part: &str| !part.is_empty() && part.bytes().all(|b| b == b'*');
        let is_host = |part: &str| {
            part.eq_ignore_ascii_case("localhost") || part.contains(['.', ':']) || is_any(part)
        };
        let (registry, path) = match text.split_once('/') {
            _ if text.contains("://") => return Err("a pattern has no scheme such as https://"),
            Some((first, path)) if is_host(first) => (first, path),
            None if is_any(text) => (text, text),
            None if is_host(text) => {
                return Err(
                    "a pattern is HOST/PATH, with no tag; write HOST/* for a whole registry",
                );
            }
            _ => (DOCKER_HUB, text),
        };
        if path.contains([':', '@']) {
            return Err("a pattern names repositories, with no tag or digest, since a pod can \
                        name any image by its digest alone");
        }
        if path.contains(".*") || registry.starts_with('.') {
            return Err("a pattern is no regular expression; write * alone for any text");
        }
        if format!("r.test/{}", path.replace('*', "a")).parse::<Repository>().is_err() {
            return Err("a pattern's path is lower-case letters, digits and '*', joined by '.', \
                        '_', '-' or '/'");
        }
        let (host, port) = split_port(registry);
        let port = port.unwrap_or(if is_any(host) { "*" } else { "" });
        let is_in_host = |b: u8| b.is_ascii_alphanumeric() || b".-*[]:".contains(&b);
        if host.is_empty()
            || host.ends_with('.')
            || !host.bytes().all(is_in_host)
            || !port.bytes().all(|b| b.is_ascii_digit() || b == b'*')
        {
            return Err("a pattern's registry is a host name or address, with an optional port");
        }
        let port = canonical_port(port).to_owned();
        Ok(Self { host: canonical_host(host), port, path: path.to_owned() })
    }
}

/// Whether `text` is `pattern`, in which `*` stands for any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(mut text) = text.strip_prefix(start).and_then(|text| text.strip_suffix(end)) else {
        return false;
    };
    middle.split('*').all(|part| match text.split_once(part) {
        Some((_, after)) => {
            text = after;
            true
        }
        None => false,
    })
}

fn canonical_host(host: &str) -> String {
    let is_numeric = host.starts_with(|c: char| c.is_ascii_digit() || c == '[');
    // This also reads `127.1` and `0x7f.0.0.1`, as a resolver does.
    let address = match if is_numeric { Host::parse(host).ok() } else { None } {
        Some(Host::Ipv4(address)) => IpAddr::V4(address),
        Some(Host::Ipv6(address)) => address.to_canonical(),
        _ if DOCKER_HUB_ALIASES.iter().any(|alias| alias.eq_ignore_ascii_case(host)) => {
            return DOCKER_HUB.to_owned();
        }
        _ => return host.to_ascii_lowercase(),
    };
    match address.to_string() {
        text if text == "127.0.0.1" || text == "::1" => "localhost".to_owned(),
        text => text,
    }
}

fn canonical_port(port: &str) -> &str {
    match port.trim_start_matches('0') {
        "80" | "443" => "",
        port => port,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_match(pattern: &str, name: &str) -> bool {
        pattern.parse::<ImagePattern>().unwrap().matches(&CanonicalName::of(&name.parse().unwrap()))
    }

    #[test]
    fn every_spelling_of_a_name_matches_every_spelling_of_its_pattern() {
        let spellings: [&[&str]; 3] = [
            &[
                "nginx",
                "library/nginx",
                "docker.io/nginx",
                "Docker.IO/nginx",
                "index.docker.io:443/nginx",
                "registry-1.docker.io/library/nginx",
            ],
            &["r.test/a/b", "R.Test/a/b", "r.test:443/a/b", "r.test:0443/a/b", "r.test:80/a/b"],
            &["localhost:5000/a", "127.1:05000/a", "[::1]:5000/a", "[::ffff:7f00:1]:5000/a"],
        ];
        for (at, patterns) in spellings.iter().enumerate() {
            for (other, names) in spellings.iter().enumerate() {
                for pattern in *patterns {
                    for name in *names {
                        assert_eq!(is_match(pattern, name), at == other, "{pattern} {name}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_star_spans_a_path_and_never_leaves_the_host() {
        assert!(is_match("r.test/team/*", "r.test/team/a/b"));
        assert!(is_match("docker.io/library/*", "nginx") && is_match("*", "r.test:5000/a"));
        assert!(!is_match("docker.io/library/*", "team/nginx"));
        assert!(!is_match("r.test/team/*", "r.test/teams/a"));
        assert!(!is_match("*.r.test/*", "evil.test/x.r.test/a"));
        assert!(!is_match("r.test/*", "r.test:5000/a") && is_match("r.test:*/*", "r.test/a"));
        assert!(!is_match("r.test/ab*ba", "r.test/aba"));
    }

    #[test]
    fn a_pattern_that_could_never_match_is_refused() {
        let patterns = [
            "",
            "r.test",
            "r.test/",
            "r.test/a:v1",
            "a:v1",
            "https://r.test/a",
            "r.test/A",
            "r.test/a?",
            "r.test/team/.*",
            ".*.r.test/a",
            "r.test/-a",
        ];
        for pattern in patterns {
            assert!(pattern.parse::<ImagePattern>().is_err(), "{pattern}");
        }
    }
}
