//! Image references, by the grammar of distribution/reference.

use std::{
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::Arc,
};

use super::{Digest, digest::InvalidDigest};

pub const DOCKER_HUB: &str = "docker.io";

const MAX_REFERENCE: usize = 1024;
const MAX_PATH: usize = 255;
const MAX_TAG: usize = 128;

/// Why a node would refuse an image's name.
#[derive(Clone, Debug, thiserror::Error)]
pub enum InvalidReference {
    #[error("the image name is empty")]
    Empty,
    #[error("the reference is longer than {MAX_REFERENCE} bytes")]
    TooLong,
    #[error("64 hex digits are an image ID, not a name; write NAME@sha256:HEX")]
    ImageId,
    #[error("an image reference has no scheme such as https://")]
    Scheme,
    #[error("the registry must be a host name or IP address, with an optional numeric port")]
    Registry,
    #[error("the repository must be in lower case")]
    UpperCase,
    #[error("the repository must be letters and digits joined by '.', '_', '__', '-' or '/'")]
    Path,
    #[error("the repository is longer than {MAX_PATH} characters")]
    PathTooLong,
    #[error(
        "a tag is 1 to {MAX_TAG} letters, digits, '_', '.' or '-', and starts with neither '.' nor '-'"
    )]
    Tag,
    #[error(transparent)]
    Digest(#[from] InvalidDigest),
    #[error("expected a repository, without a tag or digest")]
    NotARepository,
}

/// A normalised `registry/path`, such as `docker.io/library/nginx`. How it was written has no
/// part in equality.
#[derive(Clone, Debug, Eq)]
pub struct Repository {
    name: Arc<str>,
    registry_len: u16,
    /// Zero if it was written with a registry.
    short_len: u16,
}

impl Repository {
    pub fn as_str(&self) -> &str {
        &self.name
    }

    /// The host, with its port if one was written.
    pub fn registry(&self) -> &str {
        &self.name[..self.registry_len.into()]
    }

    pub fn path(&self) -> &str {
        &self.name[usize::from(self.registry_len) + 1..]
    }

    /// The name as it was written, if that had no registry. Only containerd takes it for Docker Hub's.
    pub fn short_name(&self) -> Option<&str> {
        let start = self.name.len() - usize::from(self.short_len);
        Some(&self.name[start..]).filter(|short| !short.is_empty())
    }

    fn normalise(name: &str) -> Result<Self, InvalidReference> {
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => (DOCKER_HUB, path),
            Some((first, path)) if looks_like_registry(first) => (first, path),
            _ => (DOCKER_HUB, name),
        };
        let prefix = if registry == DOCKER_HUB && !path.contains('/') { "/library/" } else { "/" };
        if !is_registry(registry) {
            return Err(InvalidReference::Registry);
        }
        if !path.as_bytes().split(|&b| b == b'/').all(is_path_component) {
            let has_capitals = path.bytes().any(|b| b.is_ascii_uppercase());
            return Err(if has_capitals {
                InvalidReference::UpperCase
            } else {
                InvalidReference::Path
            });
        }
        if prefix.len() - 1 + path.len() > MAX_PATH {
            return Err(InvalidReference::PathTooLong);
        }
        let unchanged =
            name.len() == registry.len() + prefix.len() + path.len() && name.starts_with(registry);
        // Both fit, since a reference has at most `MAX_REFERENCE` bytes.
        let short_len = if path.len() == name.len() { name.len() as u16 } else { 0 };
        let name = if unchanged { name.into() } else { [registry, prefix, path].concat().into() };
        Ok(Self { name, registry_len: registry.len() as u16, short_len })
    }
}

impl PartialEq for Repository {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Hash for Repository {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl FromStr for Repository {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        match Name::parse(text)? {
            Name::Repository(repository) => Ok(repository),
            Name::Image(_) => Err(InvalidReference::NotARepository),
        }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// What a registry is asked for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    Tag(Arc<str>),
    Digest(Digest),
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => f.write_str(tag),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

/// An image as a pod spec names it. With both a tag and a digest, the digest decides.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ImageRef {
    repository: Repository,
    tag: Option<Arc<str>>,
    selector: Selector,
}

impl ImageRef {
    /// `tag` must pass [`is_tag`].
    pub fn tagged(repository: Repository, tag: &str) -> Self {
        let tag: Arc<str> = tag.into();
        Self { repository, tag: Some(tag.clone()), selector: Selector::Tag(tag) }
    }

    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn selector(&self) -> &Selector {
        &self.selector
    }

    /// The same tag and digest in another repository.
    pub fn in_repository(&self, repository: &Repository) -> Self {
        Self { repository: repository.clone(), ..self.clone() }
    }

    /// The same name, as a node pulls it once `digest` has been added.
    pub fn at_digest(&self, digest: &Digest) -> Self {
        Self { selector: Selector::Digest(digest.clone()), ..self.clone() }
    }

    /// `registry/path[:tag]@digest`.
    pub fn pinned(&self, digest: &str) -> String {
        let name = self.repository.as_str();
        match self.tag() {
            Some(tag) => [name, ":", tag, "@", digest].concat(),
            None => [name, "@", digest].concat(),
        }
    }
}

impl FromStr for ImageRef {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        Ok(match Name::parse(text)? {
            Name::Image(image) => image,
            Name::Repository(repository) => Self::tagged(repository, "latest"),
        })
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.selector {
            Selector::Tag(tag) => write!(f, "{}:{tag}", self.repository),
            Selector::Digest(digest) => f.write_str(&self.pinned(&digest.to_string())),
        }
    }
}

/// A reference before `latest` is assumed.
#[derive(Clone, Debug)]
pub enum Name {
    Repository(Repository),
    Image(ImageRef),
}

impl Name {
    pub fn parse(text: &str) -> Result<Self, InvalidReference> {
        match text.len() {
            0 => return Err(InvalidReference::Empty),
            64 if text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')) => {
                return Err(InvalidReference::ImageId);
            }
            length if length > MAX_REFERENCE => return Err(InvalidReference::TooLong),
            _ => {}
        }
        if text.split_once(':').is_some_and(|(_, rest)| rest.starts_with("//")) {
            return Err(InvalidReference::Scheme);
        }
        let (tagged, digest) = match text.split_once('@') {
            Some((tagged, digest)) => (tagged, Some(digest.parse()?)),
            None => (text, None),
        };
        let (name, tag) = match tagged.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (tagged, None),
        };
        if tag.is_some_and(|tag| !is_tag(tag)) {
            return Err(InvalidReference::Tag);
        }
        let repository = Repository::normalise(name)?;
        Ok(match (tag, digest) {
            (None, None) => Self::Repository(repository),
            (Some(tag), None) => Self::Image(ImageRef::tagged(repository, tag)),
            (tag, Some(digest)) => Self::Image(ImageRef {
                repository,
                tag: tag.map(Arc::from),
                selector: Selector::Digest(digest),
            }),
        })
    }
}

pub fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|b| b.is_ascii_alphanumeric() || matches!(b, b'_' | b'.' | b'-'))
}

/// Splits `host[:port]`. An IPv6 host keeps its brackets.
pub fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if !port.contains(']') => (host, Some(port)),
        _ => (authority, None),
    }
}

fn looks_like_registry(first: &str) -> bool {
    first == "localhost" || first.bytes().any(|b| matches!(b, b'.' | b':' | b'A'..=b'Z'))
}

fn is_registry(registry: &str) -> bool {
    let (host, port) = split_port(registry);
    let is_label = |label: &[u8]| {
        !matches!(label, [] | [b'-', ..] | [.., b'-'])
            && label.iter().all(|&b| b.is_ascii_alphanumeric() || b == b'-')
    };
    let host_is_valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => {
            !address.is_empty() && address.bytes().all(|b| b.is_ascii_hexdigit() || b == b':')
        }
        None => host.as_bytes().split(|&b| b == b'.').all(is_label),
    };
    host_is_valid
        && port.is_none_or(|port| !port.is_empty() && port.bytes().all(|b| b.is_ascii_digit()))
}

fn is_path_component(bytes: &[u8]) -> bool {
    let is_word = |b: &u8| matches!(b, b'a'..=b'z' | b'0'..=b'9');
    let is_separator =
        |run: &[u8]| matches!(run, b"." | b"_" | b"__") || run.iter().all(|&b| b == b'-');
    bytes.first().is_some_and(is_word)
        && bytes.last().is_some_and(is_word)
        && bytes.chunk_by(|a, b| is_word(a) == is_word(b)).skip(1).step_by(2).all(is_separator)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::cases;

    #[test]
    fn references_parse_as_in_distribution() {
        for case in cases("references") {
            let parsed = case["image"].as_str().unwrap().parse::<ImageRef>();
            assert_eq!(parsed.is_ok(), case["valid"], "{case}: {parsed:?}");
            let Ok(image) = parsed else { continue };
            assert_eq!(image.repository().registry(), case["registry"], "{case}");
            assert_eq!(image.repository().path(), case["repository"], "{case}");
            assert_eq!(image.tag(), case["tag"].as_str(), "{case}");
            let selector = case["digest"].as_str().or(case["tag"].as_str());
            assert_eq!(image.selector().to_string(), selector.unwrap(), "{case}");
        }
    }

    #[test]
    fn a_repository_takes_no_tag() {
        assert_eq!("nginx".parse::<Repository>().unwrap().as_str(), "docker.io/library/nginx");
        assert!(matches!("nginx:1".parse::<Repository>(), Err(InvalidReference::NotARepository)));
    }
}
