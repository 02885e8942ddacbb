//! The settings that OpenShift writes to its nodes, worked out from the same objects.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{NamedBy, PullSource, RegistriesConf, RegistryEntry, ShortNameMode};
use crate::image::{Failure, MirrorSet, OpenShiftConfig, Reason, Repository, split_port};

const DEFAULT_SEARCH_REGISTRIES: [&str; 2] = ["registry.access.redhat.com", "docker.io"];
/// OpenShift lets its own release come through a mirror, even from a blocked registry.
const RELEASES: &str = "quay.io/openshift-release-dev";

/// The names that a node's `policy.json` refuses, whichever mirror holds them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct ScopePolicy {
    /// Empty allows all.
    allowed: Vec<String>,
    blocked: Vec<String>,
}

impl ScopePolicy {
    pub fn check(&self, name: &Repository, has_mirror: bool) -> Result<(), Failure> {
        let covers = |scopes: &[String]| is_within_any(name.as_str(), scopes);
        let is_mirrored_release = has_mirror && is_within(name.as_str(), RELEASES);
        let problem = if covers(&self.blocked) && !is_mirrored_release {
            "is among the blockedRegistries"
        } else if !self.allowed.is_empty() && !covers(&self.allowed) {
            "is not among the allowedRegistries"
        } else {
            return Ok(());
        };
        Err(Reason::ImageBlocked.because(format!("{name} {problem} of the cluster's image config")))
    }
}

impl From<&OpenShiftConfig> for RegistriesConf {
    fn from(config: &OpenShiftConfig) -> Self {
        let scopes = &config.registry_sources;
        let mut registries: BTreeMap<&str, RegistryEntry> = BTreeMap::new();
        let mut mirrored = Vec::new();
        for (sets, named_by) in
            [(&config.digest_mirrors, NamedBy::Digest), (&config.tag_mirrors, NamedBy::Tag)]
        {
            for (scope, sets) in by_source(sets) {
                let registry = registries.entry(scope).or_default();
                registry.is_blocked |=
                    sets.iter().any(|set| set.mirror_source_policy == "NeverContactSource");
                registry.sources.extend(merged_mirrors(scope, &sets).into_iter().map(|mirror| {
                    let is_insecure = is_within_any(mirror, &scopes.insecure_registries);
                    PullSource {
                        location: mirror.to_owned(),
                        is_insecure,
                        only_for: Some(named_by),
                    }
                }));
                mirrored.push(scope);
            }
        }
        for scope in scopes.blocked_registries.iter().chain(&scopes.insecure_registries) {
            if !registries.contains_key(&**scope) {
                let sources = inherited_mirrors(scope, &mirrored, &registries);
                registries.insert(scope, RegistryEntry { sources, is_blocked: false });
            }
        }
        for (scope, registry) in &mut registries {
            registry.is_blocked |= is_within_any(scope, &scopes.blocked_registries);
            registry.sources.push(PullSource {
                location: if scope.starts_with("*.") { String::new() } else { (*scope).to_owned() },
                is_insecure: is_within_any(scope, &scopes.insecure_registries),
                only_for: None,
            });
        }

        let mut search_registries = scopes.container_runtime_search_registries.clone();
        if search_registries.is_empty() {
            search_registries = DEFAULT_SEARCH_REGISTRIES.map(String::from).into();
        }
        Self {
            registries: registries.into_iter().map(|(scope, it)| (scope.to_owned(), it)).collect(),
            search_registries,
            short_name_mode: Some(ShortNameMode::Disabled),
            is_openshifts: true,
            policy: ScopePolicy {
                allowed: scopes.allowed_registries.clone(),
                blocked: scopes.blocked_registries.clone(),
            },
            ..Self::default()
        }
    }
}

/// A set that names no mirror but its source counts for nothing, and neither does its policy.
fn by_source(sets: &[MirrorSet]) -> BTreeMap<&str, Vec<&MirrorSet>> {
    let mut by_source: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for set in sets.iter().filter(|set| set.mirrors.iter().any(|mirror| *mirror != set.source)) {
        by_source.entry(&set.source).or_default().push(set);
    }
    by_source
}

/// One order that keeps each set's own as far as they agree, and is otherwise alphabetical.
fn merged_mirrors<'a>(source: &'a str, sets: &[&'a MirrorSet]) -> Vec<&'a str> {
    let mut predecessors: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for set in sets {
        let mut chain: Vec<&str> = set.mirrors.iter().map(String::as_str).collect();
        if !chain.contains(&source) {
            chain.push(source);
        }
        for pair in chain.windows(2) {
            predecessors.entry(pair[0]).or_default();
            predecessors.entry(pair[1]).or_default().insert(pair[0]);
        }
    }
    let mut order = Vec::new();
    let mut ready = VecDeque::new();
    loop {
        ready.extend(predecessors.extract_if(.., |_, before| before.is_empty()).map(|(it, _)| it));
        // With none ready, the sets contradict each other.
        let Some(next) = ready.pop_front().or_else(|| Some(predecessors.pop_first()?.0)) else {
            break;
        };
        predecessors.values_mut().for_each(|before| _ = before.remove(next));
        order.push(next);
    }
    order.pop_if(|last| *last == source);
    order
}

/// An entry of its own would otherwise hide the mirrors of a wider scope.
fn inherited_mirrors(
    scope: &str,
    mirrored: &[&str],
    registries: &BTreeMap<&str, RegistryEntry>,
) -> Vec<PullSource> {
    let inherited = mirrored.iter().find_map(|wider| {
        let rest = scope.strip_prefix(wider).filter(|rest| rest.starts_with('/'))?;
        let mirrors = registries.get(wider)?.sources.iter().cloned();
        Some(
            mirrors
                .map(|mirror| PullSource { location: mirror.location + rest, ..mirror })
                .collect(),
        )
    });
    inherited.unwrap_or_default()
}

fn is_within_any(name: &str, scopes: &[String]) -> bool {
    scopes.iter().any(|scope| is_within(name, scope))
}

fn is_within(name: &str, scope: &str) -> bool {
    match scope.strip_prefix('*') {
        Some(suffix) => split_port(name.split('/').next().unwrap_or(name)).0.ends_with(suffix),
        None => {
            name.strip_prefix(scope).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        }
    }
}
