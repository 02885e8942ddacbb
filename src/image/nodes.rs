//! The platforms that the cluster's nodes have, as far as they are known.

use std::sync::Arc;

use super::Platform;

/// The platforms of the nodes that pods may land on.
#[derive(Clone, Debug, PartialEq)]
pub struct NodePlatforms {
    /// By preference, and never empty.
    pub platforms: Arc<[Platform]>,
    /// False if neither Nodes nor `--platforms` said which they are. `platforms` then only says
    /// which images to read first, and no answer may rest on it.
    pub are_known: bool,
}

impl NodePlatforms {
    /// Those that the operator `stated` come first, and then those that Nodes were `seen` to have.
    pub fn new(stated: &[Platform], mut seen: Vec<Platform>) -> Self {
        // An order that does not depend on the number of Nodes, so that scaling changes no answer.
        seen.sort_by_cached_key(|node| (node.os() != "linux", node.to_string()));
        let mut platforms = stated.to_vec();
        for node in seen {
            // A Node's labels have no variant, so a stated `linux/arm/v6` is the better description.
            let describes_node = |known: &Platform| {
                known.has_same_labels(&node) && known.windows_build() == node.windows_build()
            };
            if !platforms.iter().any(describes_node) {
                platforms.push(node);
            }
        }
        if platforms.is_empty() {
            let usual = ["amd64", "arm64"].map(|cpu| Platform::new("linux", cpu, ""));
            return Self { platforms: usual.into_iter().flatten().collect(), are_known: false };
        }
        Self { platforms: platforms.into(), are_known: true }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn platforms(names: &str) -> Vec<Platform> {
        names.split_whitespace().map(|name| name.parse().unwrap()).collect()
    }

    #[test]
    fn stated_platforms_come_first_and_stand_for_nodes_with_their_labels() {
        let seen =
            platforms("windows(10.0.17763)/amd64 linux/arm64 linux/arm linux/amd64 linux/arm64");
        let nodes = NodePlatforms::new(&platforms("linux/arm/v6"), seen);
        let expected = platforms("linux/arm/v6 linux/amd64 linux/arm64 windows(10.0.17763)/amd64");
        assert_eq!((&*nodes.platforms, nodes.are_known), (&*expected, true));
        assert!(!NodePlatforms::new(&[], Vec::new()).are_known);
    }
}
