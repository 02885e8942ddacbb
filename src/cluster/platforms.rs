//! The platforms of the cluster's Nodes, kept current for the resolver.

use std::sync::Arc;

use tokio::sync::watch::Sender;

use super::{
    Cluster, Kind,
    index::{CLUSTER_SCOPE, Item},
    watch::WatchHealth,
};
use crate::image::{NodePlatforms, Platform};

/// How a warning that the nodes' platforms are unknown begins.
pub const UNKNOWN_NODES: &str = "whether the nodes can run the images could not be checked";

impl Cluster {
    /// Completes once the first list of Nodes is in, or has failed.
    pub async fn nodes_listed(&self) {
        let Some(id) = self.watches.iter().position(|watch| watch.kind == Kind::Node) else {
            return;
        };
        let mut health = self.health.subscribe();
        while health.borrow_and_update()[id] == WatchHealth::NeverListed
            && !self.list_errors.lock().contains_key(&(id as u32))
        {
            _ = health.changed().await;
        }
    }

    /// Those that the operator `stated`, with those of the Nodes if their list is complete.
    pub fn node_platforms(&self, stated: &[Platform]) -> NodePlatforms {
        let health = self.health_of(CLUSTER_SCOPE, Kind::Node);
        let mut seen = Vec::new();
        if matches!(health, Some(WatchHealth::Up | WatchHealth::Down)) {
            let index = self.index.read();
            for (_, _, entry) in index.namespace(CLUSTER_SCOPE).iter().flat_map(|it| it.entries()) {
                if let Item::Node(Some(platform)) = &entry.item
                    && !seen.contains(&**platform)
                {
                    seen.push(Platform::clone(platform));
                }
            }
        }
        NodePlatforms::new(stated, seen)
    }

    /// Why the nodes' platforms are unknown, and what to do about it.
    pub fn unknown_nodes_warning(&self) -> String {
        let cause = match self.health_of(CLUSTER_SCOPE, Kind::Node) {
            None => "Nodes are not watched (--no-nodes)".to_owned(),
            Some(WatchHealth::Up | WatchHealth::Down) => "the cluster has no Nodes".to_owned(),
            Some(WatchHealth::Forbidden) => "RBAC forbids list on nodes, or their watch".to_owned(),
            Some(WatchHealth::NeverListed) => {
                let id = self.watches.iter().position(|watch| watch.kind == Kind::Node);
                let error = id.and_then(|id| self.list_errors.lock().get(&(id as u32)).cloned());
                let error = error.as_deref().unwrap_or("there is no answer yet");
                format!("list on nodes has not succeeded ({error})")
            }
        };
        format!("{UNKNOWN_NODES}: {cause}, and --platforms is not set")
    }

    /// Keeps `platforms` current, for as long as it is polled.
    pub async fn follow_nodes(
        self: Arc<Self>,
        stated: Vec<Platform>,
        platforms: Sender<NodePlatforms>,
    ) {
        let mut changes = self.changes();
        let mut health = self.health.subscribe();
        let mut last = None;
        loop {
            let version = (self.revision(CLUSTER_SCOPE), self.health_of(CLUSTER_SCOPE, Kind::Node));
            if last.replace(version) != Some(version) {
                let now = self.node_platforms(&stated);
                if *platforms.borrow() != now {
                    if now.are_known {
                        let names = Vec::from_iter(now.platforms.iter().map(Platform::to_string));
                        tracing::info!(platforms = names.join(","), "the nodes' platforms changed");
                    }
                    platforms.send_replace(now);
                }
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = health.changed() => {}
            }
        }
    }
}
