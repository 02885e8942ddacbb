//! The cluster's Nodes and RuntimeClasses, kept current for the resolver.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch::Sender, time::sleep};

use super::{
    Cluster, Kind,
    index::{CLUSTER_SCOPE, Item},
    watch::WatchHealth,
};
use crate::image::{Nodes, SeenNodes, StatedNodes, platform_list};

const KINDS: [Kind; 2] = [Kind::Node, Kind::RuntimeClass];
/// The many changes of a pool that scales are taken together.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// How a warning that the nodes' platforms are unknown begins.
pub const UNKNOWN_NODES: &str = "whether the nodes can run the images could not be checked";

impl Cluster {
    /// Completes once the first lists of Nodes and RuntimeClasses are in, or have failed.
    pub async fn nodes_listed(&self) {
        let mut health = self.health.subscribe();
        for kind in KINDS {
            let Some(id) = self.watches.iter().position(|watch| watch.kind == kind) else {
                continue;
            };
            while health.borrow_and_update()[id] == WatchHealth::NeverListed
                && !self.list_errors.lock().contains_key(&(id as u32))
            {
                _ = health.changed().await;
            }
        }
    }

    /// Sends the nodes as they are now, if they have changed.
    pub fn publish_nodes(&self, stated: &StatedNodes, nodes: &Sender<Arc<Nodes>>) {
        let seen = self.seen_nodes();
        if seen == *nodes.borrow().seen() {
            return;
        }
        let now = Nodes::new(stated.clone(), seen);
        let before = nodes.send_replace(now.clone());
        if now.are_known() && (!before.are_known() || before.query_for_any() != now.query_for_any())
        {
            let platforms = platform_list(now.platforms().iter());
            let runtimes = Vec::from_iter(now.runtimes().iter().map(ToString::to_string));
            tracing::info!(
                platforms,
                runtimes = runtimes.join(", "),
                "the nodes' platforms changed"
            );
        }
    }

    /// No Nodes until their list is complete.
    fn seen_nodes(&self) -> SeenNodes {
        let health = self.health_of(CLUSTER_SCOPE, Kind::Node);
        let has_nodes = matches!(health, Some(WatchHealth::Up | WatchHealth::Down));
        let mut seen = SeenNodes::default();
        let index = self.index.read();
        for (_, name, entry) in index.namespace(CLUSTER_SCOPE).iter().flat_map(|it| it.entries()) {
            match &entry.item {
                Item::Node(Some(node)) if has_nodes => {
                    seen.nodes.push((name.clone(), node.clone()))
                }
                Item::RuntimeClass(class) => _ = seen.classes.insert(name.clone(), class.clone()),
                _ => {}
            }
        }
        seen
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

    /// Keeps `nodes` current, for as long as it is polled.
    pub async fn follow_nodes(self: Arc<Self>, stated: StatedNodes, nodes: Sender<Arc<Nodes>>) {
        let mut changes = self.changes();
        let mut health = self.health.subscribe();
        let mut last = None;
        loop {
            let version = (self.revision(CLUSTER_SCOPE), self.health_of(CLUSTER_SCOPE, Kind::Node));
            if last.replace(version) != Some(version) {
                self.publish_nodes(&stated, &nodes);
                sleep(DEBOUNCE).await;
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = health.changed() => {}
            }
        }
    }
}
