//! What the watches have seen, by namespace: names and digests only, apart from watched pull Secrets.

use std::{
    collections::{BTreeMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use super::{
    Kind,
    workload::{Template, Workload},
};
use crate::{
    credentials::{PodScope, StoredAccount, StoredSecret},
    image::{Node, NodeLabel, pod::Placement},
};

/// Stands for the namespace of an object that has none.
pub const CLUSTER_SCOPE: &str = "";

/// Bytes of memory for a namespace, an object, and a distinct workload, template or scope.
const NAMESPACE_WEIGHT: usize = 4096;
const OBJECT_WEIGHT: usize = 150;
const SHARED_WEIGHT: usize = 270;

/// The few fields that are kept of a watched object.
#[derive(Clone)]
pub enum Item {
    Workload(Arc<Workload>),
    ServiceAccount(Box<StoredAccount>),
    Secret(Box<StoredSecret>),
    /// `None` for one that states no platform.
    Node(Option<Arc<Node>>),
    /// What it adds to its pods.
    RuntimeClass(Placement),
}

/// A watched object, with its version and age.
pub struct IndexedObject {
    pub item: Item,
    pub stamp: Stamp,
    /// In Unix seconds.
    pub created: u32,
}

/// Which list of which watch last reported an object.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    pub watch: u32,
    pub list: u32,
}

/// Changes whenever what it stands for does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Revision {
    pub workloads: u64,
    pub credentials: u64,
}

/// Every watched object, by namespace.
#[derive(Default)]
pub struct ObjectIndex {
    namespaces: BTreeMap<Arc<str>, Namespace>,
    changes: u64,
}

/// One namespace's objects. Equal templates and scopes are stored once.
#[derive(Default)]
pub struct Namespace {
    objects: BTreeMap<Kind, BTreeMap<Arc<str>, IndexedObject>>,
    workloads: Interner<Workload>,
    templates: Interner<Template>,
    scopes: Interner<PodScope>,
    node_labels: Interner<NodeLabel>,
    pub revision: Revision,
}

impl Item {
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Workload(a), Self::Workload(b)) => a == b,
            (Self::ServiceAccount(a), Self::ServiceAccount(b)) => a == b,
            (Self::Secret(a), Self::Secret(b)) => {
                a.type_name == b.type_name && a.data.expose() == b.data.expose()
            }
            (Self::Node(a), Self::Node(b)) => a == b,
            (Self::RuntimeClass(a), Self::RuntimeClass(b)) => a == b,
            _ => false,
        }
    }
}

impl ObjectIndex {
    /// Whether anything changed. Most updates, being to a status, change nothing.
    pub fn apply(
        &mut self,
        namespace: &str,
        kind: Kind,
        name: &str,
        mut entry: IndexedObject,
    ) -> bool {
        let namespace = self.namespaces.entry(namespace.into()).or_default();
        match &mut entry.item {
            Item::Workload(workload) => namespace.share(workload),
            Item::Node(Some(node)) => namespace.share_labels(node),
            _ => {}
        }
        let objects = namespace.objects.entry(kind).or_default();
        let has_changed = objects.get(name).is_none_or(|held| !held.item.is_same(&entry.item));
        objects.insert(name.into(), entry);
        if has_changed {
            namespace.touch(kind, &mut self.changes);
        }
        has_changed
    }

    pub fn delete(&mut self, namespace_name: &str, kind: Kind, name: &str, watch: u32) {
        let Some(namespace) = self.namespaces.get_mut(namespace_name) else { return };
        // A Secret made again with the other type belongs to the other watch.
        if let Some(objects) = namespace.objects.get_mut(&kind)
            && objects.get(name).is_some_and(|entry| entry.stamp.watch == watch)
        {
            objects.remove(name);
            namespace.touch(kind, &mut self.changes);
        }
        if namespace.objects.values().all(BTreeMap::is_empty) {
            self.namespaces.remove(namespace_name);
        }
    }

    /// Removes what a watch reported once but not in its latest list, and names each.
    pub fn sweep(
        &mut self,
        only: Option<&str>,
        kind: Kind,
        latest: Stamp,
    ) -> Vec<(Arc<str>, Arc<str>)> {
        let mut vanished = Vec::new();
        for (namespace, content) in &self.namespaces {
            let objects = content.objects.get(&kind);
            let objects = objects.filter(|_| only.is_none_or(|only| *only == **namespace));
            let stale = objects
                .into_iter()
                .flatten()
                .filter(|(_, entry)| entry.stamp.watch == latest.watch && entry.stamp != latest);
            vanished.extend(stale.map(|(name, _)| (namespace.clone(), name.clone())));
        }
        for (namespace, name) in &vanished {
            self.delete(namespace, kind, name, latest.watch);
        }
        vanished
    }

    pub fn namespace(&self, name: &str) -> Option<&Namespace> {
        self.namespaces.get(name)
    }

    pub fn get(&self, namespace: &str, kind: Kind, name: &str) -> Option<&IndexedObject> {
        Some(self.namespace(namespace)?.get(kind, name)?.1)
    }

    pub fn weight(&self) -> usize {
        let weigh = |one: &Namespace| {
            let objects: usize = one.objects.values().map(BTreeMap::len).sum();
            let shared = one.workloads.0.len()
                + one.templates.0.len()
                + one.scopes.0.len()
                + one.node_labels.0.len();
            NAMESPACE_WEIGHT + objects * OBJECT_WEIGHT + shared * SHARED_WEIGHT
        };
        self.namespaces.values().map(weigh).sum()
    }

    /// In order of name.
    pub fn revisions(&self) -> Vec<(Arc<str>, Revision)> {
        let namespaces = self.namespaces.iter().filter(|(name, _)| &***name != CLUSTER_SCOPE);
        namespaces.map(|(name, namespace)| (name.clone(), namespace.revision)).collect()
    }
}

impl Namespace {
    pub fn get(&self, kind: Kind, name: &str) -> Option<(&Arc<str>, &IndexedObject)> {
        self.objects.get(&kind)?.get_key_value(name)
    }

    pub fn entries(&self) -> impl Iterator<Item = (Kind, &Arc<str>, &IndexedObject)> {
        self.objects
            .iter()
            .flat_map(|(kind, objects)| objects.iter().map(|(name, entry)| (*kind, name, entry)))
    }

    fn touch(&mut self, kind: Kind, changes: &mut u64) {
        *changes += 1;
        if kind != Kind::Secret {
            self.revision.workloads = *changes;
        }
        if matches!(kind, Kind::Secret | Kind::ServiceAccount) {
            self.revision.credentials = *changes;
        }
    }

    fn share_labels(&mut self, node: &mut Arc<Node>) {
        for label in Arc::get_mut(node).into_iter().flat_map(|node| &mut node.labels) {
            self.node_labels.share(label, |_| {});
        }
    }

    fn share(&mut self, workload: &mut Arc<Workload>) {
        self.workloads.share(workload, |workload| {
            self.templates.share(&mut workload.template, |template| {
                self.scopes.share(&mut template.scope, |_| {});
            });
        });
    }
}

/// One copy of each value that is in use.
struct Interner<T>(HashSet<Arc<T>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: Eq + Hash> Interner<T> {
    /// Swaps `value` for the pool's copy. One that is new has its parts shared, and is kept.
    fn share(&mut self, value: &mut Arc<T>, share_parts: impl FnOnce(&mut T)) {
        if let Some(known) = self.0.get(value) {
            *value = known.clone();
            return;
        }
        if let Some(value) = Arc::get_mut(value) {
            share_parts(value);
        }
        // Sweep only when full, and leave room after, so that the cost is amortised.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|held| Arc::strong_count(held) > 1);
            self.0.reserve(self.0.len() / 4);
        }
        self.0.insert(value.clone());
    }
}
