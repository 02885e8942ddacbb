//! The daemon's own annotations on a workload.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};

use crate::{image::Fact, support::excerpt};

const PREFIX: &str = "imgmeta/";

/// A tag policy as its annotations spell it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyText {
    pub rule: String,
    pub pattern: String,
    pub extract: String,
    /// One regular expression on each line.
    pub exclude: String,
    pub min_age: String,
}

impl PolicyText {
    /// The names of its annotations, after `imgmeta/`.
    pub const NAMES: [&str; 5] = ["policy", "pattern", "extract", "exclude", "min-age"];

    /// Whether it asks that the image be left alone.
    pub fn is_exemption(&self) -> bool {
        self.rule.is_empty() || self.rule.eq_ignore_ascii_case("ignore")
    }

    pub fn exclusions(&self) -> Vec<&str> {
        self.exclude.lines().map(str::trim).filter(|line| !line.is_empty()).collect()
    }

    pub fn min_age(&self) -> Result<Option<Duration>, String> {
        if self.min_age.is_empty() {
            return Ok(None);
        }
        humantime::parse_duration(&self.min_age).map(Some).map_err(|_| {
            format!("min-age \"{}\" is no duration such as 12h or 3d", excerpt(&self.min_age))
        })
    }
}

/// Admission's facts and all others are never copied. One of them often holds the whole object, a Secret's data included.
#[derive(Clone, Default)]
pub struct Annotations(pub BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Annotations {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of annotations")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key.starts_with(PREFIX) && Fact::of_annotation(&key).is_none() {
                self.0.insert(key, map.next_value()?);
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(self)
    }
}

/// The policy for one container. Its own annotation comes before the general one, and of equals the
/// first in `sources`. An empty one exempts the container.
pub fn policy<'a>(
    sources: impl Iterator<Item = &'a BTreeMap<String, String>> + Clone,
    container: &str,
) -> Option<Arc<PolicyText>> {
    if sources.clone().all(BTreeMap::is_empty) {
        return None;
    }
    let find = |key: String| sources.clone().find_map(|source| source.get(&key));
    let value = |name| {
        let own = find(format!("{PREFIX}{name}.{container}"));
        // A YAML block scalar leaves a line break at the end.
        Some(own.or_else(|| find(format!("{PREFIX}{name}")))?.trim().to_owned())
    };
    Some(Arc::new(PolicyText {
        rule: value("policy")?,
        pattern: value("pattern").unwrap_or_default(),
        extract: value("extract").unwrap_or_default(),
        exclude: value("exclude").unwrap_or_default(),
        min_age: value("min-age").unwrap_or_default(),
    }))
}

/// The first key that is misspelt, names none of `containers`, or refines a policy that is not there.
/// An empty value asks for nothing, so it may name a container that is injected later.
pub fn stray<'a>(
    sources: impl Iterator<Item = &'a BTreeMap<String, String>> + Clone,
    containers: &[&str],
) -> Option<Box<str>> {
    let has = |key: String| sources.clone().any(|source| source.contains_key(&key));
    let has_policy = |container: &str| {
        has(format!("{PREFIX}policy")) || has(format!("{PREFIX}policy.{container}"))
    };
    let applies = |key: &str| {
        let name = key.strip_prefix(PREFIX).unwrap_or(key);
        match name.split_once('.') {
            Some((name, container)) => {
                PolicyText::NAMES.contains(&name)
                    && containers.contains(&container)
                    && has_policy(container)
            }
            None => PolicyText::NAMES.contains(&name) && containers.iter().copied().any(has_policy),
        }
    };
    let (key, _) =
        sources.clone().flatten().find(|(key, value)| !value.trim().is_empty() && !applies(key))?;
    Some(key.as_str().into())
}
