//! CRI-O's rules for where a name is pulled from, which are those of containers/image.

mod file;
mod openshift;
mod policy;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

pub use file::load;

use super::PullRoute;
use crate::image::{
    Caveat, CaveatReason, Endpoint, Failure, MirrorLogins, Reason, Repository, Runtime, Selector,
    TlsSettings,
};

/// A node's `registries.conf` with its drop-in files, or what OpenShift would write there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RegistriesConf {
    /// By prefix.
    registries: BTreeMap<String, RegistryEntry>,
    search_registries: Vec<String>,
    /// `None` takes back the alias of an earlier file.
    aliases: BTreeMap<String, Option<Repository>>,
    short_name_mode: Option<ShortNameMode>,
    /// OpenShift's nodes have aliases that are not in here, and its Windows nodes get these mirrors too.
    pub(super) is_openshifts: bool,
    policy: openshift::ScopePolicy,
    /// From the `policy.json` beside the file, if there is one.
    trust: policy::TrustPolicy,
    /// One sentence for each key that is not followed.
    pub(super) unfollowed: Vec<String>,
}

/// The settings for the names that begin with one prefix.
#[derive(Clone, Debug, Default, PartialEq)]
struct RegistryEntry {
    /// In the order to try, ending with the registry's own location.
    sources: Vec<PullSource>,
    is_blocked: bool,
}

/// A mirror, or a registry's own location.
#[derive(Clone, Debug, Default, PartialEq)]
struct PullSource {
    /// Takes the place of the prefix. Empty leaves the name as it is.
    location: String,
    is_insecure: bool,
    /// `None` serves both.
    only_for: Option<NamedBy>,
}

/// How a pod names an image. `TAG@DIGEST` names it by digest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NamedBy {
    Tag,
    Digest,
}

/// What becomes of a short name that several registries could serve.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ShortNameMode {
    Disabled,
    Permissive,
    Enforcing,
}

/// One name to pull, and what else its route depends on.
#[derive(Clone, Copy)]
pub(super) struct Pull<'a> {
    pub repository: &'a Repository,
    /// `None` where no one image is meant.
    pub selector: Option<&'a Selector>,
    pub named_by: NamedBy,
    pub runtime: Runtime,
    /// The CAs and client certificate for a host, which CRI-O takes from its own `certs.d`.
    pub tls_of: &'a dyn Fn(&str) -> TlsSettings,
}

impl RegistriesConf {
    pub(super) fn route(&self, pull: Pull) -> Result<PullRoute, Failure> {
        let (names, caveat) = self.candidates(pull)?;
        let mut route = PullRoute::of_cri_o(self.endpoints(&names, pull)?.into());
        route.unfollowed.clone_from(&self.unfollowed);
        for name in &names {
            route.unfollowed.extend(self.trust.unfollowed(name, pull.selector));
            if self.blocks_source_of(name) {
                route.unasked.push(format!(
                    "the nodes' registry settings block {name} itself, so only its mirrors are asked"
                ));
            }
        }
        if pull.named_by == NamedBy::Tag {
            let by_digest = Pull { selector: None, named_by: NamedBy::Digest, ..pull };
            let pinned = self.endpoints(&names, by_digest);
            route.changes_when_pinned = !pinned.is_ok_and(|pinned| *pinned == *route.endpoints);
            route.caveat = caveat;
        }
        Ok(route)
    }

    /// Each `host[:port]` that it sends pulls to, and whether that is insecure.
    pub(super) fn hosts(&self) -> impl Iterator<Item = (&str, bool)> {
        self.registries.values().flat_map(|registry| {
            let used = registry.sources.len().saturating_sub(registry.is_blocked.into());
            registry.sources[..used]
                .iter()
                .filter_map(|source| Some((source.location.split('/').next()?, source.is_insecure)))
        })
    }

    /// The full names that CRI-O tries for what a pod wrote.
    fn candidates(&self, pull: Pull) -> Result<(Vec<Repository>, Option<Caveat>), Failure> {
        let Some(short) = pull.repository.short_name().filter(|_| pull.runtime.is_cri_o()) else {
            return Ok((vec![pull.repository.clone()], None));
        };
        if let Some(Some(alias)) = self.aliases.get(short) {
            return Ok((vec![alias.clone()], None));
        }
        let refuse = |why: &str| {
            Reason::InvalidReference.because(format!(
                "{short} names no registry, which CRI-O refuses {why}; write its full name"
            ))
        };
        let names = self.search_registries.iter().map(|host| format!("{host}/{short}").parse());
        let names: Vec<Repository> = names.filter_map(Result::ok).collect();
        let may_refuse = names.len() > 1 && pull.runtime.may_refuse_short_names();
        let doubt = match self.short_name_mode {
            _ if names.is_empty() => return Err(refuse("without an alias or a search registry")),
            Some(ShortNameMode::Enforcing) if may_refuse => {
                return Err(refuse("when it has several search registries"));
            }
            None | Some(ShortNameMode::Permissive) if may_refuse => Some(
                "the name has no registry and several could serve it, so CRI-O refuses it unless its short_name_mode is disabled",
            ),
            _ if self.is_openshifts => {
                Some("the name has no registry, and the nodes may have an alias for it")
            }
            _ => None,
        };
        Ok((names, doubt.map(|doubt| CaveatReason::NodeConfigUnknown.because(doubt))))
    }

    /// Fails if that leaves none.
    fn endpoints(&self, names: &[Repository], pull: Pull) -> Result<Vec<Arc<Endpoint>>, Failure> {
        let mut endpoints = Vec::new();
        let mut obstacle = None;
        for name in names {
            match self.endpoints_for(name, pull) {
                Ok(more) => endpoints.extend(more.into_iter().map(Arc::new)),
                Err(failure) => obstacle = Some(failure),
            }
        }
        match obstacle {
            Some(failure) if endpoints.is_empty() => Err(failure),
            _ => Ok(endpoints),
        }
    }

    fn endpoints_for(&self, name: &Repository, pull: Pull) -> Result<Vec<Endpoint>, Failure> {
        self.trust.check(name, pull.selector)?;
        let mut endpoints = Vec::new();
        let Some((matched, registry)) = self.registry_of(name) else {
            self.policy.check(name, false)?;
            return Ok(vec![endpoint(name, name, false, pull)]);
        };
        self.policy.check(name, registry.sources.len() > 1)?;
        for source in &registry.sources {
            if source.only_for.is_some_and(|only| only != pull.named_by) {
                continue;
            }
            let moved = source.rename(name, matched)?;
            if !self.blocks(&moved) {
                endpoints.push(endpoint(name, &moved, source.is_insecure, pull));
            }
        }
        if endpoints.is_empty() {
            let by = if pull.named_by == NamedBy::Tag { "tag" } else { "digest" };
            return Err(Reason::ImageBlocked.because(format!(
                "the nodes' registry settings block {name}, and have no mirror that serves it by {by}"
            )));
        }
        Ok(endpoints)
    }

    /// What counts is the entry for the name that is asked for, which may be a mirror's.
    fn blocks(&self, asked: &Repository) -> bool {
        self.registry_of(asked).is_some_and(|(_, entry)| entry.is_blocked)
    }

    fn blocks_source_of(&self, name: &Repository) -> bool {
        let Some((matched, registry)) = self.registry_of(name) else { return false };
        let source = registry.sources.last().and_then(|own| own.rename(name, matched).ok());
        source.is_some_and(|source| self.blocks(&source))
    }

    /// The entry with the longest prefix, and how much of `name` that prefix stands for.
    fn registry_of(&self, name: &Repository) -> Option<(usize, &RegistryEntry)> {
        let matches = self.registries.iter().filter_map(|(prefix, registry)| {
            Some((prefix.len(), matched_length(prefix, name.as_str())?, registry))
        });
        // Of equally long ones, the first in order.
        let longest = matches.rev().max_by_key(|(length, ..)| *length);
        longest.map(|(_, matched, registry)| (matched, registry))
    }
}

impl PullSource {
    fn rename(&self, name: &Repository, matched: usize) -> Result<Repository, Failure> {
        if self.location.is_empty() {
            return Ok(name.clone());
        }
        let text = [&self.location, &name.as_str()[matched..]].concat();
        let moved = text.parse::<Repository>().ok().filter(|moved| moved.as_str() == text);
        moved.ok_or_else(|| {
            Reason::InvalidReference.because(format!(
                "the nodes' registry settings turn {name} into {text}, which is no full name, so CRI-O gives up"
            ))
        })
    }
}

/// The endpoint that serves `name` as `moved`.
fn endpoint(name: &Repository, moved: &Repository, is_insecure: bool, pull: Pull) -> Endpoint {
    let is_elsewhere = moved.registry() != name.registry();
    // The kubelet picks a short name's logins as Docker Hub's, and no other registry is sent those.
    let has_images_host = !is_elsewhere && name.registry() == pull.repository.registry();
    Endpoint {
        authority: if is_elsewhere { Some(moved.registry().to_owned()) } else { None },
        path: if moved.path() == name.path() { None } else { Some(moved.path().to_owned()) },
        qualified: if name == pull.repository { None } else { Some(name.clone()) },
        logins: if has_images_host { MirrorLogins::Image } else { MirrorLogins::Node },
        tls: TlsSettings { skip_verify: is_insecure, ..(pull.tls_of)(moved.registry()) },
        may_lack_tls: is_insecure,
        omits_origin: true,
        ..Endpoint::default()
    }
}

/// A prefix ends where a part of the name does, so `r.test` covers `r.test:5000/app` too.
fn matched_length(prefix: &str, name: &str) -> Option<usize> {
    let end = match prefix.strip_prefix('*').filter(|suffix| suffix.starts_with('.')) {
        Some(suffix) => {
            name.find(suffix).filter(|start| !name[..*start].contains('/'))? + suffix.len()
        }
        None => name.len() - name.strip_prefix(prefix)?.len(),
    };
    matches!(name.as_bytes().get(end), None | Some(b':' | b'/')).then_some(end)
}
