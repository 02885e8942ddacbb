//! A node's `policy.json`: which images CRI-O refuses, whichever host would serve them.

use std::{collections::BTreeMap, iter::successors};

use serde::Deserialize;

use crate::{
    image::{Failure, Reason, Repository, Selector, split_port},
    support::{excerpt, without_bom},
};

/// The strictest requirement of each scope of the `docker` transport. The empty scope is the default.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct TrustPolicy(BTreeMap<String, Trust>);

/// What a scope asks of an image. Each is stricter than those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(tag = "type")]
enum Trust {
    #[serde(rename = "insecureAcceptAnything")]
    Anything,
    #[serde(rename = "signedBy", alias = "sigstoreSigned")]
    Signed,
    /// The library never implemented `signedBaseLayer`, which therefore rejects too.
    #[serde(rename = "reject", alias = "signedBaseLayer")]
    Nothing,
}

#[derive(Deserialize)]
struct PolicyFile {
    default: Vec<Trust>,
    #[serde(default)]
    transports: BTreeMap<String, BTreeMap<String, Vec<Trust>>>,
}

impl TrustPolicy {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let PolicyFile { default, mut transports } = serde_json::from_slice(without_bom(bytes))
            .map_err(|error| format!("line {}: {}", error.line(), excerpt(&error.to_string())))?;
        let mut scopes = transports.remove("docker").unwrap_or_default();
        scopes.entry(String::new()).or_insert(default);
        let strictest = |(scope, all): (String, Vec<Trust>)| match all.into_iter().max() {
            Some(trust) => Ok((scope, trust)),
            None => Err(format!("the scope \"{}\" has no requirement", excerpt(&scope))),
        };
        scopes.into_iter().map(strictest).collect::<Result<_, _>>().map(Self)
    }

    /// Fails if the image is rejected outright.
    pub fn check(&self, name: &Repository, selector: Option<&Selector>) -> Result<(), Failure> {
        match self.scope_of(name, selector) {
            Some((scope, Trust::Nothing)) => Err(Reason::ImageBlocked
                .because(format!("the nodes' policy.json rejects {name} {}", by_scope(scope)))),
            _ => Ok(()),
        }
    }

    /// A sentence, if a node wants a signature.
    pub fn unfollowed(&self, name: &Repository, selector: Option<&Selector>) -> Option<String> {
        let (scope, Trust::Signed) = self.scope_of(name, selector)? else { return None };
        Some(format!(
            "the nodes' policy.json wants a signature on {name} {}, which the daemon does not check",
            by_scope(scope)
        ))
    }

    /// Only the narrowest counts: the image, each part of its path, its host, and wildcards for that.
    fn scope_of(&self, name: &Repository, selector: Option<&Selector>) -> Option<(&str, Trust)> {
        let image = selector.map(|selector| match selector {
            Selector::Tag(tag) => format!("{name}:{tag}"),
            Selector::Digest(digest) => format!("{name}@{digest}"),
        });
        let paths = successors(Some(name.as_str()), |path| Some(path.rsplit_once('/')?.0));
        let hosts =
            successors(Some(split_port(name.registry()).0), |host| Some(host.split_once('.')?.1));
        let wildcards = hosts.skip(1).map(|domain| format!("*.{domain}"));
        let scopes = image.into_iter().chain(paths.map(str::to_owned)).chain(wildcards);
        let (scope, trust) =
            scopes.chain([String::new()]).find_map(|scope| self.0.get_key_value(&scope))?;
        Some((scope, *trust))
    }
}

fn by_scope(scope: &str) -> String {
    if scope.is_empty() { "by default".to_owned() } else { format!("under {scope}") }
}
