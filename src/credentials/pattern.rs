//! The kubelet's rules for which images a Docker config key or `matchImages` entry covers.
//!
//! Keys are split here by Go's rules. A WHATWG URL parser would lower the case and drop `:443`,
//! and so match more than a node does.

use smallvec::SmallVec;

use crate::image::{DOCKER_HUB, split_port};

/// A key of a Docker config or an entry of `matchImages`, matched as the kubelet does.
#[derive(Clone, Debug)]
pub struct Pattern {
    /// `host[:port][/path]`, by which keys are ordered.
    text: String,
    host_len: usize,
}

impl Pattern {
    /// A `matchImages` entry, taken as written. `None` where the kubelet could not parse it.
    pub fn parse(text: &str) -> Option<Self> {
        let (authority, path) = split_url(text)?;
        Some(Self { text: [authority, path].concat(), host_len: authority.len() })
    }

    /// A Docker config key, less its scheme and API prefix. `None` where the kubelet skips it.
    pub fn from_key(key: &str) -> Option<Self> {
        let rest = key.strip_prefix("https://").or_else(|| key.strip_prefix("http://"));
        let (authority, mut path) = split_url(rest.unwrap_or(key))?;
        if path.starts_with("/v1/") || path.starts_with("/v2/") {
            path = &path[3..];
        }
        Self::parse(&[authority, if path == "/" { "" } else { path }].concat())
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// `host[:port]`.
    pub fn authority(&self) -> &str {
        &self.text[..self.host_len]
    }

    /// `repository` is `host[:port]/path`, with no tag or digest.
    pub fn matches(&self, repository: &str) -> bool {
        let (authority, path) =
            repository.split_at(repository.find('/').unwrap_or(repository.len()));
        if !path.starts_with(&self.text[self.host_len..]) {
            return false;
        }
        if authority == self.authority() {
            return true;
        }
        let ((glob, glob_port), (host, port)) =
            (split_port(self.authority()), split_port(authority));
        glob_port.unwrap_or("") == port.unwrap_or("") && host_matches(glob, host)
    }
}

/// The entries that the kubelet would try for `repository`, in its order: keys descending, and equal
/// keys as given.
pub fn matching<'a, T>(
    entries: impl Iterator<Item = &'a (Pattern, T)> + Clone,
    repository: &str,
) -> SmallVec<[&'a (Pattern, T); 2]> {
    let mut matches: SmallVec<[_; 2]> =
        entries.clone().filter(|(pattern, _)| pattern.matches(repository)).collect();
    matches.sort_by(|(a, _), (b, _)| b.text.cmp(&a.text));
    // The kubelet also takes any host without a dot for Docker Hub, and so sends it the Hub's login.
    if matches.is_empty() && repository.split('/').next() == Some(DOCKER_HUB) {
        matches.extend(entries.filter(|(pattern, _)| pattern.text == "index.docker.io"));
    }
    matches
}

/// Whether `host` has as many labels as `glob`, and each matches its own.
pub fn host_matches(glob: &str, host: &str) -> bool {
    glob.split('.').count() == host.split('.').count()
        && glob.split('.').zip(host.split('.')).all(|(glob, label)| label_matches(glob, label))
}

/// `*` is the only wildcard: `?` starts a query, and Go no longer parses brackets in a host name.
fn label_matches(glob: &str, label: &str) -> bool {
    let Some((head, tail)) = glob.split_once('*') else { return glob == label };
    let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
    let between = label.strip_prefix(head).and_then(|rest| rest.strip_suffix(last));
    between
        .and_then(|rest| {
            middle.split('*').try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))
        })
        .is_some()
}

fn split_url(url: &str) -> Option<(&str, &str)> {
    let url = url.split(['?', '#']).next()?;
    let (authority, path) = url.split_at(url.find('/').unwrap_or(url.len()));
    let authority = authority.rsplit('@').next()?;
    let port_is_numeric =
        split_port(authority).1.is_none_or(|port| port.bytes().all(|b| b.is_ascii_digit()));
    let is_legal = !url.contains(char::is_control)
        && !authority.contains([' ', '\\', '^', '`', '{', '|', '}']);
    (port_is_numeric && is_legal).then_some((authority, path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_stay_within_a_label() {
        for (glob, host, expected) in [
            ("eu*.reg.io", "eu-west.reg.io", true),
            ("a*b*c.io", "a1b2c.io", true),
            ("a*b*c.io", "a1c.io", false),
            ("ab*ba.io", "aba.io", false),
            ("*.reg.io", "a.b.reg.io", false),
            ("*.reg.io", "a.reg.io.evil.example", false),
        ] {
            assert_eq!(host_matches(glob, host), expected, "{glob} on {host}");
        }
    }
}
