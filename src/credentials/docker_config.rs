//! Docker config files, decoded as the kubelet decodes them.

use std::sync::Arc;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use smallvec::SmallVec;
use zeroize::Zeroizing;

use super::{Credential, Fingerprinter, Login, Origin, Pattern, pattern::matching};
use crate::{
    image::DOCKER_HUB,
    support::{
        Secret, excerpt,
        go_json::{self, Map, Raw, Text, go_structs},
        without_bom,
    },
};

/// The most that a Secret holds.
pub const MAX_CONFIG_BYTES: usize = 1 << 20;
const MAX_ENTRIES: usize = 10_000;

/// Whose rules a Docker config is read by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    /// A `kubernetes.io/dockerconfigjson` Secret.
    ConfigJson,
    /// A `kubernetes.io/dockercfg` Secret, with its entries at the top level.
    Dockercfg,
    /// A `config.json` as Docker reads it: tokens count, and entries left to a helper do not.
    Docker,
}

/// Which keys of a Docker config apply to an image.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum KeyRules {
    #[default]
    Kubelet,
    /// For the command line's user: where no key matches as it stands, hosts alone are compared.
    Docker,
}

type KeyedCredential = (Pattern, Arc<Credential>);

impl KeyRules {
    /// The entries to try for `repository`, a `host/path`, in order.
    pub(super) fn matching<'a>(
        self,
        entries: impl Iterator<Item = &'a KeyedCredential> + Clone,
        repository: &str,
    ) -> SmallVec<[&'a KeyedCredential; 2]> {
        let matches = matching(entries.clone(), repository);
        if self == Self::Kubelet || !matches.is_empty() {
            return matches;
        }
        let (host, path) = repository.split_once('/').unwrap_or((repository, ""));
        let applies = |key: &str| match key.strip_prefix("index.docker.io/") {
            // crane's name for one repository of Docker Hub.
            Some(key_path) if host == DOCKER_HUB => key_path == path,
            _ => host != DOCKER_HUB && host_of_key(key) == host,
        };
        entries.filter(|(_, credential)| applies(&credential.origin.key)).collect()
    }
}

/// A key's `host[:port]`, as Docker reads it.
pub(super) fn host_of_key(key: &str) -> &str {
    let address = key.split_once("://").map_or(key, |(_, rest)| rest);
    address.split_once('/').map_or(address, |(host, _)| host)
}

/// Why a whole Docker config cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum MalformedConfig {
    #[error(transparent)]
    Json(#[from] go_json::Error),
    #[error("it starts with a byte-order mark, which the kubelet rejects")]
    ByteOrderMark,
    #[error("it has more than the limit of {MAX_ENTRIES} entries")]
    TooManyEntries,
    #[error("in the entry for {key}, {fault}")]
    Entry { key: String, fault: MalformedEntry },
}

/// Why one entry of a Docker config cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum MalformedEntry {
    #[error(transparent)]
    Json(#[from] go_json::Error),
    #[error("\"auth\" is not valid base64")]
    Base64,
    #[error("\"auth\" does not decode to username:password")]
    NoColon,
}

/// The logins of one Docker config, each under its key.
#[derive(Debug, Default)]
pub struct DockerConfig {
    pub(super) entries: Vec<KeyedCredential>,
    /// Why it yields less than its author probably meant.
    pub(super) hint: Option<&'static str>,
    pub(super) weight: usize,
}

go_structs! {
    pub struct ConfigJson<'a> {
        "auths" => auths: Map<'a, Raw<'a>>,
    }

    pub struct AuthEntry<'a> {
        "username" => username: Secret,
        "password" => password: Secret,
        "auth" => auth: Secret,
        // Unused, but the kubelet rejects one that is no string.
        "email" => _email: Text<'a>,
        // The kubelet does not know these two, so they may have any type there.
        "registrytoken" => registry_token: Raw<'a>,
        "identitytoken" => identity_token: Raw<'a>,
    }
}

impl DockerConfig {
    pub fn parse(
        bytes: &[u8],
        dialect: Dialect,
        origin: &Origin,
        fingerprinter: &Fingerprinter,
    ) -> Result<Self, MalformedConfig> {
        if dialect != Dialect::Docker && without_bom(bytes).len() != bytes.len() {
            return Err(MalformedConfig::ByteOrderMark);
        }
        let bytes = without_bom(bytes);
        let entries: Map<Raw> = match dialect {
            Dialect::Dockercfg => go_json::from_slice(bytes)?,
            Dialect::ConfigJson | Dialect::Docker => {
                go_json::from_slice::<ConfigJson>(bytes)?.auths
            }
        };
        if entries.len() > MAX_ENTRIES {
            return Err(MalformedConfig::TooManyEntries);
        }
        let mut config = Self { weight: bytes.len() + entries.len() * 400, ..Self::default() };
        match dialect {
            Dialect::ConfigJson if entries.is_empty() => {
                config.hint = Some("has no entries under \"auths\"")
            }
            Dialect::Dockercfg if entries.iter().any(|(key, _)| key == "auths") => {
                config.hint =
                    Some("has \"auths\", which needs the type kubernetes.io/dockerconfigjson");
            }
            _ => {}
        }
        for (key, entry) in entries.iter() {
            let key = without_user_info(key.to_string());
            let login = read_login(*entry, dialect)
                .map_err(|fault| MalformedConfig::Entry { key: excerpt(&key), fault })?;
            match (Pattern::from_key(&key), login) {
                (Some(pattern), Some(login)) => {
                    let origin = Origin { key, ..origin.clone() };
                    config.entries.push((pattern, Credential::held(login, origin, fingerprinter)));
                }
                (None, _) => config.hint = Some("has a key that is not a valid host or URL"),
                (_, None) => {}
            }
        }
        Ok(config)
    }
}

/// Keys are shown to callers, and `user:password@host` is a legal one.
fn without_user_info(key: String) -> String {
    let start = key.find("://").map_or(0, |scheme| scheme + 3);
    let authority = key[start..].split('/').next().unwrap_or_default();
    match authority.rfind('@') {
        Some(at) => [&key[..start], &key[start + at + 1..]].concat(),
        None => key,
    }
}

fn read_login(entry: Raw, dialect: Dialect) -> Result<Option<Login>, MalformedEntry> {
    let entry: AuthEntry = entry.parse()?;
    let (username, password) = if entry.auth.expose().is_empty() {
        (entry.username, entry.password)
    } else {
        decode_auth(entry.auth.expose())?
    };
    if dialect == Dialect::Docker {
        let read = |token: Raw, name: &'static str| {
            token.parse::<Secret>().map_err(|_| go_json::Error::Field(name))
        };
        let token = read(entry.registry_token, "registrytoken")?;
        if !token.expose().is_empty() {
            return Ok(Some(Login::RegistryToken(token)));
        }
        let token = read(entry.identity_token, "identitytoken")?;
        if !token.expose().is_empty() {
            return Ok(Some(Login::IdentityToken(token)));
        }
        if username.expose().is_empty() && password.expose().is_empty() {
            return Ok(None);
        }
    }
    Ok(Some(Login::Basic { username, password }))
}

/// Go's decoder: line breaks pass, spaces do not, and padding is either whole or absent.
fn decode_auth(auth: &[u8]) -> Result<(Secret, Secret), MalformedEntry> {
    let text = Zeroizing::new(
        auth.iter().copied().filter(|b| !matches!(b, b'\r' | b'\n')).collect::<Vec<_>>(),
    );
    let padding = if text.ends_with(b"=") {
        DecodePaddingMode::RequireCanonical
    } else {
        DecodePaddingMode::RequireNone
    };
    let lenient = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(padding);
    let decoded = GeneralPurpose::new(&alphabet::STANDARD, lenient).decode(&*text);
    let decoded = Zeroizing::new(decoded.map_err(|_| MalformedEntry::Base64)?);
    let colon = decoded.iter().position(|&b| b == b':').ok_or(MalformedEntry::NoColon)?;
    Ok((Secret::new(&decoded[..colon]), Secret::new(&decoded[colon + 1..])))
}
