//! The container runtimes whose rules the daemon follows.

mod rules;

use std::{fmt, str::FromStr};

pub(super) use rules::ImageRules;

/// A runtime, with its version told apart only where a rule changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Runtime {
    /// Up to 2.0.
    Containerd1,
    /// 2.1 and 2.2. Of the Windows builds that suit a node, the highest wins.
    #[default]
    Containerd2_1,
    /// From 2.3 on, an index entry's `os.features` count too.
    Containerd2_3,
    /// Up to 1.33.
    CriO1,
    /// From 1.34 on, a short name that several registries could serve is refused.
    CriO1_34,
}

/// The text names no runtime that the daemon has rules for.
#[derive(Clone, Debug, thiserror::Error)]
#[error("a runtime is containerd or cri-o, perhaps with a version as in containerd://2.3")]
pub struct UnknownRuntime;

impl Runtime {
    /// From a Node's `containerRuntimeVersion`, such as `containerd://2.1.5-k3s1`.
    pub fn of_node(container_runtime_version: &str) -> Option<Self> {
        container_runtime_version.parse().ok()
    }

    pub fn is_cri_o(self) -> bool {
        matches!(self, Self::CriO1 | Self::CriO1_34)
    }

    /// Whether it does so by default, where several registries could serve one.
    pub fn may_refuse_short_names(self) -> bool {
        self == Self::CriO1_34
    }

    pub(super) fn rules(self) -> &'static ImageRules {
        match self {
            Self::Containerd1 => &rules::CONTAINERD_1,
            Self::Containerd2_1 => &rules::CONTAINERD_2_1,
            Self::Containerd2_3 => &rules::CONTAINERD_2_3,
            Self::CriO1 | Self::CriO1_34 => &rules::CRI_O,
        }
    }
}

impl FromStr for Runtime {
    type Err = UnknownRuntime;

    fn from_str(text: &str) -> Result<Self, UnknownRuntime> {
        let (name, version) = text.split_once("://").unwrap_or((text, ""));
        let mut numbers = version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
        let mut number = || numbers.next()?.parse::<u32>().ok();
        match (name, number().zip(number())) {
            ("containerd", Some(version)) if version < (2, 1) => Ok(Self::Containerd1),
            ("containerd", Some(version)) if version >= (2, 3) => Ok(Self::Containerd2_3),
            ("containerd", _) => Ok(Self::Containerd2_1),
            ("cri-o", Some(version)) if version < (1, 34) => Ok(Self::CriO1),
            ("cri-o", _) => Ok(Self::CriO1_34),
            _ => Err(UnknownRuntime),
        }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Containerd1 => "containerd before 2.1",
            Self::Containerd2_1 => "containerd 2.1",
            Self::Containerd2_3 => "containerd 2.3",
            Self::CriO1 => "CRI-O before 1.34",
            Self::CriO1_34 => "CRI-O",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_version_picks_the_rules() {
        for (stated, runtime) in [
            ("containerd://1.7.28+unknown", Some(Runtime::Containerd1)),
            ("containerd://2.1.5-k3s1", Some(Runtime::Containerd2_1)),
            ("containerd://v2.10.0", Some(Runtime::Containerd2_3)),
            ("containerd://Unknown", Some(Runtime::Containerd2_1)),
            ("cri-o://1.31.5-5.rhaos4.18.git6dfa0a6.el9", Some(Runtime::CriO1)),
            ("cri-o", Some(Runtime::CriO1_34)),
            ("docker://27.3.1", None),
            ("", None),
        ] {
            assert_eq!(Runtime::of_node(stated), runtime, "{stated}");
        }
    }
}
