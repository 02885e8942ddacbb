//! Reads `registries.conf`, and `policy.json` and the files in `registries.conf.d` beside it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::IgnoredAny};

use super::{
    NamedBy, PullSource, RegistriesConf, RegistryEntry, ShortNameMode, policy::TrustPolicy,
};
use crate::{
    image::Repository,
    registry::node_files::{entries, not_followed, parse_toml, read},
    support::excerpt,
};

type UnknownKeys = BTreeMap<String, IgnoredAny>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct ConfFile {
    registry: Vec<RegistryTable>,
    unqualified_search_registries: Option<Vec<String>>,
    short_name_mode: Option<String>,
    aliases: BTreeMap<String, String>,
    credential_helpers: Vec<String>,
    /// The format's first version.
    registries: Option<OldLists>,
    #[serde(flatten)]
    unknown: UnknownKeys,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct RegistryTable {
    prefix: String,
    location: String,
    insecure: bool,
    blocked: bool,
    mirror_by_digest_only: bool,
    pull_from_mirror: String,
    mirror: Vec<MirrorTable>,
    #[serde(flatten)]
    unknown: UnknownKeys,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct MirrorTable {
    location: String,
    insecure: bool,
    pull_from_mirror: String,
    #[serde(flatten)]
    unknown: UnknownKeys,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OldLists {
    search: OldList,
    insecure: OldList,
    block: OldList,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OldList {
    registries: Vec<String>,
}

/// `path` is the main file, which a node may lack if it has the `.d` folder, or the folder that
/// holds both. What CRI-O would refuse to start with is an error here too.
pub fn load(path: &Path) -> Result<RegistriesConf, String> {
    let is_parent = path.is_dir() && path.extension().is_none_or(|extension| extension != "d");
    let main = if is_parent { path.join("registries.conf") } else { path.to_owned() };
    let mut folder = main.clone().into_os_string();
    folder.push(".d");
    let folder = PathBuf::from(folder);

    let policy = main.with_file_name("policy.json");

    let mut files = Vec::new();
    if main.exists() || !folder.is_dir() {
        files.push(main);
    }
    if folder.is_dir() {
        let is_drop_in = |file: &PathBuf| {
            file.as_os_str().as_encoded_bytes().ends_with(b".conf") && file.is_file()
        };
        files.extend(entries(&folder)?.into_iter().filter(is_drop_in));
    }
    let mut conf = RegistriesConf::default();
    for file in files {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let bytes = read(&file)?;
        add(&mut conf, &name, &bytes)
            .map_err(|problem| format!("{}: {problem}", file.display()))?;
    }
    if policy.exists() {
        conf.trust = TrustPolicy::parse(&read(&policy)?)
            .map_err(|problem| format!("{}: {problem}", policy.display()))?;
    }
    Ok(conf)
}

/// Lays one more file over `conf`. It replaces whole entries, and never merges two.
pub(super) fn add(conf: &mut RegistriesConf, name: &str, bytes: &[u8]) -> Result<(), String> {
    let file = parse(bytes)?.upgraded()?;
    conf.unfollowed.extend(file.unfollowed(name));
    // Within one file, the first entry for a prefix wins.
    for table in file.registry.iter().rev() {
        let (prefix, registry) = table.read()?;
        let conflicts = |other: &RegistryTable| {
            other.identity() == table.identity()
                && (other.insecure != table.insecure || other.blocked != table.blocked)
        };
        if file.registry.iter().any(conflicts) {
            let location = excerpt(table.identity());
            return Err(format!("the entries for {location} disagree on insecure or blocked"));
        }
        conf.registries.insert(prefix, registry);
    }
    if let Some(hosts) = &file.unqualified_search_registries {
        conf.search_registries =
            hosts.iter().map(|host| search_registry(host)).collect::<Result<_, _>>()?;
    }
    match file.short_name_mode.as_deref() {
        None | Some("") => {}
        Some("disabled") => conf.short_name_mode = Some(ShortNameMode::Disabled),
        Some("permissive") => conf.short_name_mode = Some(ShortNameMode::Permissive),
        Some("enforcing") => conf.short_name_mode = Some(ShortNameMode::Enforcing),
        Some(other) => return Err(format!("\"{}\" is no short-name-mode", excerpt(other))),
    }
    for (short, full) in &file.aliases {
        conf.aliases.insert(short.clone(), alias(short, full)?);
    }
    Ok(())
}

/// Go matches a key in any case.
fn parse(bytes: &[u8]) -> Result<ConfFile, String> {
    let written: toml::Table = parse_toml(bytes)?;
    let folded = with_lower_case_keys(&written);
    if folded == written {
        // Only this way does an error have its line.
        return parse_toml(bytes);
    }
    folded.try_into().map_err(|error: toml::de::Error| excerpt(error.message()))
}

fn with_lower_case_keys(table: &toml::Table) -> toml::Table {
    fn fold(value: &toml::Value) -> toml::Value {
        match value {
            toml::Value::Table(table) => with_lower_case_keys(table).into(),
            toml::Value::Array(items) => toml::Value::Array(items.iter().map(fold).collect()),
            other => other.clone(),
        }
    }
    table.iter().map(|(key, value)| (key.to_ascii_lowercase(), fold(value))).collect()
}

impl ConfFile {
    /// One sentence for each key that has no effect here. In TOML, a key belongs to the last table
    /// above it, so most are known keys in the wrong place.
    fn unfollowed(&self, name: &str) -> Vec<String> {
        let mut sentences: Vec<_> =
            self.unknown.keys().map(|key| not_followed(name, key)).collect();
        if self.credential_helpers.iter().any(|helper| helper != "containers-auth.json") {
            sentences.push(not_followed(name, "credential-helpers"));
        }
        for table in &self.registry {
            let own = table.unknown.keys().map(|key| (key, "[[registry]]"));
            let of_mirrors = table.mirror.iter().flat_map(|mirror| mirror.unknown.keys());
            for (key, heading) in own.chain(of_mirrors.map(|key| (key, "[[registry.mirror]]"))) {
                sentences.push(format!(
                    "{name} has the key \"{}\" under {heading} for {}, where CRI-O ignores it too",
                    excerpt(key),
                    excerpt(table.identity().rsplit('@').next().unwrap_or_default()),
                ));
            }
        }
        sentences
    }

    /// With the first version's lists as entries.
    fn upgraded(mut self) -> Result<Self, String> {
        let Some(OldLists { search, insecure, block }) = self.registries.take() else {
            return Ok(self);
        };
        if !self.registry.is_empty() || self.unqualified_search_registries.is_some() {
            return Err("it mixes [registries.*] with the keys that replaced those".to_owned());
        }
        for location in insecure.registries.iter().chain(&block.registries) {
            self.registry.push(RegistryTable {
                location: location.clone(),
                insecure: insecure.registries.contains(location),
                blocked: block.registries.contains(location),
                ..RegistryTable::default()
            });
        }
        Ok(Self { unqualified_search_registries: Some(search.registries), ..self })
    }
}

impl RegistryTable {
    fn identity(&self) -> &str {
        if self.location.is_empty() { &self.prefix } else { &self.location }.trim_end_matches('/')
    }

    /// Its prefix, and the settings for that.
    fn read(&self) -> Result<(String, RegistryEntry), String> {
        let own = location(&self.location)?;
        let prefix = if self.prefix.is_empty() { own.clone() } else { location(&self.prefix)? };
        let invalid = |problem: &str| format!("the entry for \"{}\" {problem}", excerpt(&prefix));
        let is_wildcard = prefix.starts_with("*.");
        if own.is_empty() && !is_wildcard {
            return Err(invalid(
                "has no location, and its prefix is not of the form *.example.com",
            ));
        }
        if is_wildcard && prefix.contains(['/', '@', ':']) {
            return Err(invalid("has a port or path after its wildcard"));
        }
        if !self.pull_from_mirror.is_empty() {
            return Err(invalid("has pull-from-mirror, which belongs to a mirror"));
        }
        let mut sources = Vec::new();
        for mirror in &self.mirror {
            let only_for = match (&*mirror.pull_from_mirror, self.mirror_by_digest_only) {
                ("", true) | ("digest-only", false) => Some(NamedBy::Digest),
                ("tag-only", false) => Some(NamedBy::Tag),
                ("" | "all", false) => None,
                (_, true) => {
                    return Err(invalid("has both mirror-by-digest-only and pull-from-mirror"));
                }
                (_, false) => {
                    return Err(invalid(
                        "has a pull-from-mirror that is not all, digest-only or tag-only",
                    ));
                }
            };
            let location = location(&mirror.location)?;
            if location.is_empty() {
                return Err(invalid("has a mirror with no location"));
            }
            sources.push(PullSource { location, is_insecure: mirror.insecure, only_for });
        }
        sources.push(PullSource { location: own, is_insecure: self.insecure, only_for: None });
        Ok((prefix, RegistryEntry { sources, is_blocked: self.blocked }))
    }
}

fn location(text: &str) -> Result<String, String> {
    if text.starts_with("http://") || text.starts_with("https://") {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let without_login = excerpt(rest.rsplit('@').next().unwrap_or_default());
        return Err(format!("the location \"{without_login}\" has a scheme; remove {scheme}://"));
    }
    Ok(text.trim_end_matches('/').to_owned())
}

fn search_registry(text: &str) -> Result<String, String> {
    let host = location(text)?;
    if host.contains('/') || format!("{host}/a").parse::<Repository>().is_err() {
        return Err(format!("the search registry \"{}\" is not a host", excerpt(&host)));
    }
    Ok(host)
}

fn alias(short: &str, full: &str) -> Result<Option<Repository>, String> {
    let is_short = short.parse::<Repository>().is_ok_and(|name| name.short_name().is_some());
    match full.parse::<Repository>() {
        _ if is_short && full.is_empty() => Ok(None),
        Ok(full) if is_short && full.short_name().is_none() => Ok(Some(full)),
        _ => Err(format!(
            "the alias \"{}\" must lead from a name with no registry to one with, and have no tag",
            excerpt(short)
        )),
    }
}
