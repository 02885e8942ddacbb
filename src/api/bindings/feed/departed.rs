//! The feed's source of pods that have ended.
//!
//! Each namespace's log is read in order, and many namespaces at once, so that one tenant's slow
//! registry holds up no other's pods.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};

use super::sighting::{Sighting, Sightings, failure_reason};
use crate::{
    api::{Caller, bindings::message},
    cluster::{Binding, DepartureLog, LogPosition, Permission},
    image::{Failure, Reason},
    inventory::{Inventory, InventoryFilter},
};

const MAX_NAMESPACES_AT_ONCE: usize = 32;
/// The many pods of a rollout are taken together.
const DEBOUNCE: Duration = Duration::from_millis(250);

/// Reads the log for one stream.
pub struct DepartureReader {
    pub log: Arc<DepartureLog>,
    pub inventory: Arc<Inventory>,
    pub caller: Caller,
    /// Empty is all that the caller may see.
    pub namespace: String,
    pub filter: InventoryFilter,
    pub sightings: Sightings,
}

impl DepartureReader {
    /// Follows the log from `start`, and returns only with an error.
    pub async fn run(self, start: LogPosition) -> Result<(), Failure> {
        let reader = Arc::new(self);
        let mut changes = reader.log.changes();
        let mut positions: HashMap<Arc<str>, LogPosition> = HashMap::new();
        let mut being_read = HashSet::new();
        let mut tasks = JoinSet::new();
        let mut covered = start;
        let mut last_loss = start;
        loop {
            changes.mark_unchanged();
            let mut now_covered = reader.log.latest();
            let mut namespaces = reader.log.namespaces();
            namespaces.retain(|(name, _)| ["", &**name].contains(&reader.namespace.as_str()));
            let lost = reader.log.lost();
            if lost > covered.max(last_loss) {
                last_loss = lost;
                reader.send(Sighting::Gap).await?;
            }
            for (name, latest) in namespaces {
                let position = positions.get(&name).map_or(covered, |own| covered.max(*own));
                if position >= latest {
                    continue;
                }
                now_covered = now_covered.min(position);
                if tasks.len() < MAX_NAMESPACES_AT_ONCE && being_read.insert(name.clone()) {
                    tasks.spawn(reader.clone().read(name, position, latest));
                }
            }
            if now_covered > covered {
                covered = now_covered;
                positions.retain(|_, position| *position > covered);
                reader.send(Sighting::Covered(covered)).await?;
            }
            tokio::select! {
                Some(ended) = tasks.join_next() => {
                    let (name, position) = ended.map_err(|_| Failure::stopping())??;
                    being_read.remove(&name);
                    positions.insert(name, position);
                }
                _ = changes.changed() => sleep(DEBOUNCE).await,
            }
        }
    }

    /// Takes one namespace from `position` to `end` at least, and says how far that was.
    async fn read(
        self: Arc<Self>,
        namespace: Arc<str>,
        mut position: LogPosition,
        end: LogPosition,
    ) -> Result<(Arc<str>, LogPosition), Failure> {
        while position < end && self.may_see(&namespace).await? {
            let (next, lost) = self.log.first_after(&namespace, position);
            if lost > position {
                self.send(Sighting::Gap).await?;
            }
            let Some(departure) = next else { break };
            if let Some(sighting) = self.sighting_of(&departure.binding).await {
                self.send(sighting).await?;
            }
            position = departure.position;
        }
        Ok((namespace, position.max(end)))
    }

    async fn sighting_of(&self, binding: &Binding) -> Option<Sighting> {
        use Reason::{InvalidReference, InvalidRequest, NotAnImage, PlatformNotFound, RunsAsRoot};

        if !self.filter.may_match(binding) {
            return None;
        }
        let entry = self.inventory.entry_of_departed(binding).await;
        if !self.filter.matches(&entry) {
            return None;
        }
        let binding = message::whole(entry);
        let is_unknown = binding.digest.is_empty() && binding.running.is_empty();
        // Its Secret or its tag may have gone only after the node had pulled.
        let could_not_start = matches!(
            failure_reason(&binding),
            Some(InvalidReference | InvalidRequest | NotAnImage | PlatformNotFound | RunsAsRoot)
        );
        if is_unknown && !could_not_start {
            return Some(Sighting::Gap);
        }
        Some(Sighting::Departed(binding))
    }

    /// Asked apart from the live bindings' namespaces, since this one may have been deleted.
    async fn may_see(&self, namespace: &str) -> Result<bool, Failure> {
        let cluster_wide = if self.namespace.is_empty() { Some(None) } else { None };
        for extent in cluster_wide.into_iter().chain([Some(namespace)]) {
            match self.caller.authorize(Permission::WATCH_BINDINGS, extent).await {
                Err(failure) if failure.reason == Reason::NamespaceNotAllowed => {}
                result => return result.map(|()| true),
            }
        }
        Ok(false)
    }

    async fn send(&self, sighting: Sighting) -> Result<(), Failure> {
        self.sightings.send(Ok(sighting)).await.map_err(|_| Failure::stopping())
    }
}
