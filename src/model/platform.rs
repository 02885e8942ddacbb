//! Platforms, and which images a node of one platform runs, by containerd's rules.

use std::{fmt, str::FromStr, sync::Arc};

/// `os/architecture[/variant]`, as written but in lower case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Platform(Name);

/// A common name is never held as `Other`, so equal names are equal here.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Name {
    Common(&'static str),
    Other(Arc<str>),
}

/// Every cached index lists some of these, and none needs its own copy.
const COMMON: [&str; 11] = [
    "linux/amd64",
    "linux/arm64",
    "linux/arm64/v8",
    "linux/arm/v7",
    "linux/arm/v6",
    "linux/arm/v5",
    "linux/386",
    "linux/ppc64le",
    "linux/riscv64",
    "linux/s390x",
    "windows/amd64",
];

#[derive(Clone, Debug, thiserror::Error)]
#[error("a platform is os/architecture[/variant], such as linux/amd64 or linux/arm/v7")]
pub struct InvalidPlatform;

/// An architecture with aliases and defaults resolved.
#[derive(Clone, Copy, PartialEq)]
enum Cpu<'a> {
    I386,
    Amd64(u8),
    Arm(u8),
    Arm64(u8, u8),
    Other(&'a str, &'a str),
}

impl Platform {
    /// `None` without an architecture, which says nothing about where the image runs.
    pub fn new(os: &str, architecture: &str, variant: &str) -> Option<Self> {
        let os = if os.is_empty() { "linux" } else { os };
        let separator = if variant.is_empty() { "" } else { "/" };
        [os, "/", architecture, separator, variant].concat().parse().ok()
    }

    pub fn as_str(&self) -> &str {
        match &self.0 {
            Name::Common(name) => name,
            Name::Other(name) => name,
        }
    }

    pub fn os(&self) -> &str {
        self.parts().0
    }

    /// The architecture as the `kubernetes.io/arch` label spells it.
    pub fn architecture(&self) -> &str {
        match self.parts().1 {
            Cpu::I386 => "386",
            Cpu::Amd64(_) => "amd64",
            Cpu::Arm(_) => "arm",
            Cpu::Arm64(..) => "arm64",
            Cpu::Other(architecture, _) => architecture,
        }
    }

    /// Build attestations are filed under `unknown/unknown`.
    pub fn is_runnable(&self) -> bool {
        self.os() != "unknown" && self.architecture() != "unknown"
    }

    /// How far `image` is from what this node prefers; lower is better. `None` if it cannot run here.
    pub fn distance(&self, image: &Self) -> Option<u32> {
        const OTHER_FAMILY: u32 = 1000;
        if self == image {
            return Some(0);
        }
        let ((os, node), (image_os, image)) = (self.parts(), image.parts());
        let steps = |from: u8, to: u8| from.checked_sub(to).map(u32::from);
        match (node, image) {
            _ if os != image_os => None,
            _ if node == image => Some(0),
            (Cpu::Amd64(node), Cpu::Amd64(image @ 1..))
            | (Cpu::Arm(node), Cpu::Arm(image @ 5..)) => steps(node, image),
            (Cpu::Amd64(_), Cpu::I386) => Some(OTHER_FAMILY),
            (Cpu::Arm64(major, node), Cpu::Arm64(image_major, image)) if major == image_major => {
                steps(node, image)
            }
            // Armv9.N includes Armv8.(N+5).
            (Cpu::Arm64(9, node), Cpu::Arm64(8, image)) => {
                Some(OTHER_FAMILY / 2 + steps(node.saturating_add(5), image)?)
            }
            (Cpu::Arm64(..), Cpu::Arm(image @ 5..)) => Some(OTHER_FAMILY + steps(8, image)?),
            _ => None,
        }
    }

    fn parts(&self) -> (&str, Cpu<'_>) {
        let mut parts = self.as_str().split('/');
        let [os, architecture, variant] = [(); 3].map(|()| parts.next().unwrap_or(""));
        let level = variant.strip_prefix('v').unwrap_or(variant);
        let cpu = match (architecture, level) {
            ("386" | "i386", _) => Some(Cpu::I386),
            ("amd64" | "x86_64" | "x86-64", "") => Some(Cpu::Amd64(1)),
            ("amd64" | "x86_64" | "x86-64", level) => level.parse().ok().map(Cpu::Amd64),
            ("arm64" | "aarch64", "") => Some(Cpu::Arm64(8, 0)),
            ("arm64" | "aarch64", level) => {
                let (major, minor) = level.split_once('.').unwrap_or((level, "0"));
                major
                    .parse()
                    .ok()
                    .zip(minor.parse().ok())
                    .map(|(major, minor)| Cpu::Arm64(major, minor))
            }
            ("armhf", _) | ("arm", "") => Some(Cpu::Arm(7)),
            ("armel", _) => Some(Cpu::Arm(6)),
            ("arm", level) => level.parse().ok().map(Cpu::Arm),
            _ => None,
        };
        (
            if os == "macos" { "darwin" } else { os },
            cpu.unwrap_or(Cpu::Other(architecture, variant)),
        )
    }
}

impl FromStr for Platform {
    type Err = InvalidPlatform;

    fn from_str(text: &str) -> Result<Self, InvalidPlatform> {
        if let Some(name) = COMMON.into_iter().find(|name| name.eq_ignore_ascii_case(text)) {
            return Ok(Self(Name::Common(name)));
        }
        let is_word = |part: &str| {
            (1..=32).contains(&part.len())
                && part
                    .bytes()
                    .all(|b| b.is_ascii_alphanumeric() || matches!(b, b'_' | b'-' | b'.'))
        };
        if (2..=3).contains(&text.split('/').count()) && text.split('/').all(is_word) {
            Ok(Self(Name::Other(text.to_ascii_lowercase().into())))
        } else {
            Err(InvalidPlatform)
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::cases;

    fn choose<'a>(node: &str, offered: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
        let node: Platform = node.parse().unwrap();
        let runnable = offered
            .into_iter()
            .filter_map(|text| Some((node.distance(&text.parse().unwrap())?, text)));
        runnable.min_by_key(|(distance, _)| *distance).map(|(_, text)| text)
    }

    #[test]
    fn nodes_choose_as_containerd_does() {
        for case in cases("platforms") {
            let offered = case["offered"].as_array().unwrap().iter().map(|p| p.as_str().unwrap());
            assert_eq!(
                choose(case["want"].as_str().unwrap(), offered),
                case["chosen"].as_str(),
                "{case}"
            );
        }
    }

    #[test]
    fn arm64_variants_count_down() {
        let offered = ["linux/arm/v7", "linux/arm64", "linux/arm64/v8.2", "linux/arm64/v9.1"];
        assert_eq!(choose("linux/arm64/v9", offered), Some("linux/arm64/v8.2"));
        assert_eq!(choose("linux/arm64/v8.1", offered), Some("linux/arm64"));
    }
}
