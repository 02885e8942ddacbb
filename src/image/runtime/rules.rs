//! Where the runtimes differ in what they make of an image.

use std::cmp::Reverse;

use crate::image::{IndexEntry, Platform};

/// How well an index entry suits a node. The lowest wins, and of equals the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank<'a> {
    distance: u32,
    preference: Preference<'a>,
}

/// What decides between entries of one platform.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Preference<'a> {
    Zstd,
    OsVersion(Reverse<&'a str>),
    None,
}

/// An entry with no platform comes after all that have a suitable one.
const UNLISTED: u32 = u32::MAX;

/// One runtime's way of reading an image.
pub struct ImageRules {
    /// `None` if the entry is not for this node.
    pub rank: for<'a> fn(&'a IndexEntry, &Platform) -> Option<Rank<'a>>,
    pub opens_nested_indexes: bool,
    /// Whether a descriptor's `data` stands in for the registry's copy.
    pub takes_inline_data: bool,
    /// Whether it also pulls entries that suit it as well as the chosen one, or have no platform.
    pub pulls_rivals: bool,
    pub mounts_artifacts: bool,
    /// Whether an entrypoint of one empty word counts as none.
    pub drops_empty_entrypoint: bool,
    /// Whether it makes no sandbox for a pod that sets a group and no user.
    pub refuses_group_alone: bool,
}

pub const CONTAINERD_1: ImageRules = ImageRules {
    rank: by_distance,
    opens_nested_indexes: true,
    takes_inline_data: true,
    pulls_rivals: true,
    mounts_artifacts: false,
    drops_empty_entrypoint: true,
    refuses_group_alone: true,
};

pub const CONTAINERD_2_1: ImageRules = ImageRules { rank: by_os_version_too, ..CONTAINERD_1 };

pub const CONTAINERD_2_3: ImageRules = ImageRules { rank: by_os_features_too, ..CONTAINERD_1 };

pub const CRI_O: ImageRules = ImageRules {
    rank: by_exact_name,
    opens_nested_indexes: false,
    takes_inline_data: false,
    pulls_rivals: false,
    mounts_artifacts: true,
    drops_empty_entrypoint: false,
    refuses_group_alone: false,
};

fn by_distance<'a>(entry: &'a IndexEntry, node: &Platform) -> Option<Rank<'a>> {
    let distance = entry.platform.as_ref().map_or(Some(UNLISTED), |own| node.distance(own))?;
    Some(Rank { distance, preference: Preference::None })
}

/// Versions of Windows are compared as text, so revision 999 beats 1000.
fn by_os_version_too<'a>(entry: &'a IndexEntry, node: &Platform) -> Option<Rank<'a>> {
    let rank = by_distance(entry, node)?;
    Some(match &entry.os_version {
        Some(version) => Rank { preference: Preference::OsVersion(Reverse(version)), ..rank },
        None => rank,
    })
}

fn by_os_features_too<'a>(entry: &'a IndexEntry, node: &Platform) -> Option<Rank<'a>> {
    if entry.needs_os_features { None } else { by_os_version_too(entry, node) }
}

/// CRI-O knows no alias, no level of amd64 and no older architecture.
fn by_exact_name<'a>(entry: &'a IndexEntry, node: &Platform) -> Option<Rank<'a>> {
    let distance = match &entry.platform {
        _ if !entry.is_literal => return None,
        None => UNLISTED,
        Some(listed) => {
            let (os, rest) = listed.as_str().split_once('/')?;
            let (architecture, variant) = rest.split_once('/').unwrap_or((rest, ""));
            if os != node.os() || architecture != node.architecture() {
                return None;
            }
            variants_for(node).iter().position(|wanted| *wanted == variant)? as u32
        }
    };
    let preference = if entry.is_zstd { Preference::Zstd } else { Preference::None };
    Some(Rank { distance, preference })
}

/// By preference.
fn variants_for(node: &Platform) -> &'static [&'static str] {
    const ARM: &[&str] = &["v8", "v7", "v6", "v5", ""];
    match (node.architecture(), node.arm_level()) {
        ("arm64", _) => &["v8", ""],
        (_, Some(level @ 5..=8)) => &ARM[usize::from(8 - level)..],
        _ => &[""],
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use serde_json::{Value, json};

    use crate::image::{Content, Digest, MANIFEST_MEDIA_TYPES, Runtime};

    /// The position of the entry that is taken.
    fn choose(runtime: Runtime, node: &str, platforms: &[Value]) -> Option<usize> {
        let entry = |platform| {
            let (media_type, digest) = (MANIFEST_MEDIA_TYPES[2], Digest::sha256(b""));
            json!({"mediaType": media_type, "digest": digest, "size": 1, "platform": platform})
        };
        let raw = json!({"manifests": Vec::from_iter(platforms.iter().map(entry))}).to_string();
        let Ok(Content::Index(index)) = Content::parse(Digest::sha256(b""), Bytes::from(raw))
        else {
            panic!("no index");
        };
        let node = node.parse().unwrap();
        let ranks = index.entries.iter().map(|entry| (runtime.rules().rank)(entry, &node));
        ranks.enumerate().filter_map(|(at, rank)| Some((rank?, at))).min().map(|(_, at)| at)
    }

    #[test]
    fn of_the_windows_builds_that_suit_the_highest_wins_from_containerd_2_1_on() {
        let offered = ["10.0.20348.9", "10.0.26100.1000", "10.0.26100.999", "10.0.30000.1"].map(
            |version| json!({"os": "windows", "architecture": "amd64", "os.version": version, "os.features": ["win32k"]}),
        );
        let on = |runtime| choose(runtime, "windows(10.0.26100)/amd64", &offered);
        assert_eq!(on(Runtime::Containerd1), Some(0));
        assert_eq!(on(Runtime::Containerd2_1), Some(2));
        assert_eq!(on(Runtime::Containerd2_3), Some(2));
    }

    #[test]
    fn from_containerd_2_3_on_an_entry_that_needs_a_feature_is_passed_over() {
        let plain = json!({"os": "linux", "architecture": "amd64"});
        let offered =
            [json!({"os": "linux", "architecture": "amd64", "os.features": ["erofs"]}), plain];
        assert_eq!(choose(Runtime::Containerd2_1, "linux/amd64", &offered), Some(0));
        assert_eq!(choose(Runtime::Containerd2_3, "linux/amd64", &offered), Some(1));
    }

    #[test]
    fn cri_o_counts_arm_variants_down_and_takes_none_last() {
        let offered = [("arm", ""), ("arm", "v6"), ("arm", "v8"), ("arm64", ""), ("arm64", "v8")]
            .map(|(cpu, variant)| json!({"os": "linux", "architecture": cpu, "variant": variant}));
        for (node, expected) in [("linux/arm", 1), ("linux/arm/v5", 0), ("linux/arm64", 4)] {
            assert_eq!(choose(Runtime::CriO1_34, node, &offered), Some(expected), "{node}");
        }
        assert_eq!(choose(Runtime::CriO1_34, "linux/arm64", &offered[..3]), None);
    }
}
