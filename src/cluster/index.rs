//! What the watches have seen, by namespace: names and digests only, apart from watched pull Secrets.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Kind,
    history::DepartedPods,
    interner::Interner,
    untracked::Untracked,
    workload::{Template, Workload, scope_weight},
};
use crate::{
    credentials::{PodScope, StoredAccount, StoredSecret},
    image::{
        LabelRun, Node,
        pod::{EarlierImage, Placement, RevisionKey},
    },
};

/// Stands for the namespace of an object that has none.
pub const CLUSTER_SCOPE: &str = "";

/// Bytes of memory for a namespace, and for an object beside its name and its item.
const NAMESPACE_WEIGHT: usize = 4096;
const OBJECT_WEIGHT: usize = 120;
/// What a container costs outside the index: warming's job for each distinct one, with its failure,
/// and a binding for each while its namespace is being read.
const JOB_COST: usize = 700;
const BINDING_COST: usize = 200;
/// All namespaces together may cost one part in this many of the memory limit.
const INDEX_SHARE: usize = 2;
/// One namespace may cost one part in this many of what they leave of that. So a namespace alone
/// gets an eighth of the limit, and there is always memory for a light one.
const NAMESPACE_SHARE: usize = 3;
/// A namespace's further untracked objects are left out altogether.
const MAX_UNTRACKED: usize = 1000;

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
    Untracked(Untracked),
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
pub struct ObjectIndex {
    namespaces: BTreeMap<Arc<str>, Namespace>,
    changes: u64,
    /// The most that all namespaces may cost.
    capacity: usize,
    /// The sum of their lasting costs.
    cost: usize,
}

/// What [`ObjectIndex::apply`] made of an object.
pub struct Applied {
    /// Most updates, being to a status, change nothing.
    pub has_changed: bool,
    pub untracked: Option<Untracked>,
}

/// One namespace's objects. Equal templates and scopes are stored once.
#[derive(Default)]
pub struct Namespace {
    objects: BTreeMap<Kind, BTreeMap<Arc<str>, IndexedObject>>,
    workloads: Interner<Workload>,
    templates: Interner<Template>,
    scopes: Interner<PodScope>,
    node_labels: Interner<LabelRun>,
    departed: DepartedPods,
    footprint: Footprint,
    /// For each kind of which objects were left out, the last list that lacks some.
    incomplete: BTreeMap<Kind, Stamp>,
    pub revision: Revision,
}

/// What a namespace's objects take, in the index and beyond it.
#[derive(Clone, Copy, Default)]
struct Footprint {
    bytes: usize,
    /// The containers of its distinct templates.
    jobs: usize,
    /// The containers of all its objects.
    bindings: usize,
    untracked: usize,
}

impl Footprint {
    fn lasting_cost(&self) -> usize {
        self.bytes + self.jobs * JOB_COST
    }

    fn peak_cost(&self) -> usize {
        self.lasting_cost() + self.bindings * BINDING_COST
    }
}

impl Item {
    fn workload(&self) -> Option<&Arc<Workload>> {
        if let Self::Workload(workload) = self { Some(workload) } else { None }
    }

    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Workload(a), Self::Workload(b)) => a == b,
            (Self::ServiceAccount(a), Self::ServiceAccount(b)) => a == b,
            (Self::Secret(a), Self::Secret(b)) => {
                a.type_name == b.type_name && a.data.expose() == b.data.expose()
            }
            (Self::Node(a), Self::Node(b)) => a == b,
            (Self::RuntimeClass(a), Self::RuntimeClass(b)) => a == b,
            (Self::Untracked(a), Self::Untracked(b)) => a == b,
            _ => false,
        }
    }

    /// The bytes of memory that it holds, beside what it shares.
    fn weight(&self) -> usize {
        match self {
            Self::ServiceAccount(account) => account.weight(),
            Self::Secret(secret) => size_of::<StoredSecret>() + secret.data.expose().len(),
            Self::Node(Some(node)) => size_of::<Node>() + size_of_val(&*node.labels),
            _ => 0,
        }
    }
}

impl ObjectIndex {
    pub fn new(memory_limit: Option<u64>) -> Self {
        let limit = memory_limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        Self { namespaces: BTreeMap::new(), changes: 0, capacity: limit / INDEX_SHARE, cost: 0 }
    }

    /// An object that would take its namespace past its share is kept as untracked.
    ///
    /// The share has the form of the budget's, but is no reservation. A watch does not send an object
    /// again, so a refusal lasts, and must not turn on what calls happen to hold at that moment.
    pub fn apply(
        &mut self,
        namespace_name: &str,
        kind: Kind,
        name: &str,
        entry: IndexedObject,
    ) -> Applied {
        let namespace = self.namespaces.entry(namespace_name.into()).or_default();
        let before = namespace.footprint;
        self.cost -= before.lasting_cost();
        let IndexedObject { mut item, stamp, created } = entry;
        // The new before the old, so that what the two have in common stays shared.
        namespace.hold(name, &mut item);
        let old = namespace.remove(kind, name);
        namespace.note_departure(kind, old.as_ref(), Some(&item));

        let now = namespace.footprint;
        let share = self.capacity.saturating_sub(self.cost + now.peak_cost()) / NAMESPACE_SHARE;
        // What has no namespace is the operator's.
        if now.peak_cost() > share.max(before.peak_cost())
            && namespace_name != CLUSTER_SCOPE
            && !matches!(item, Item::Untracked(_))
        {
            namespace.release(name, &item);
            item = Item::Untracked(Untracked::NamespaceFull);
            namespace.hold(name, &mut item);
        }

        let untracked = if let Item::Untracked(why) = item { Some(why) } else { None };
        let mut has_changed = old.as_ref().is_none_or(|old| !old.item.is_same(&item));
        if namespace.footprint.untracked > MAX_UNTRACKED {
            namespace.release(name, &item);
            namespace.incomplete.insert(kind, stamp);
            has_changed = old.is_some();
        } else {
            let objects = namespace.objects.entry(kind).or_default();
            objects.insert(name.into(), IndexedObject { item, stamp, created });
        }
        if has_changed {
            namespace.touch(kind, &mut self.changes);
        }
        self.cost += namespace.footprint.lasting_cost();
        Applied { has_changed, untracked }
    }

    pub fn delete(&mut self, namespace_name: &str, kind: Kind, name: &str, watch: u32) {
        let Some(namespace) = self.namespaces.get_mut(namespace_name) else { return };
        // A Secret made again with the other type belongs to the other watch.
        if namespace.get(kind, name).is_some_and(|(_, entry)| entry.stamp.watch == watch) {
            self.cost -= namespace.footprint.lasting_cost();
            let old = namespace.remove(kind, name);
            namespace.note_departure(kind, old.as_ref(), None);
            self.cost += namespace.footprint.lasting_cost();
            namespace.touch(kind, &mut self.changes);
        }
        if namespace.objects.values().all(BTreeMap::is_empty) {
            self.cost -= namespace.departed.weight();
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
        let is_outdated = |stamp: &Stamp| stamp.watch == latest.watch && *stamp != latest;
        for (namespace, content) in &mut self.namespaces {
            content.incomplete.retain(|_, stamp| !is_outdated(stamp));
            let objects = content.objects.get(&kind);
            let objects = objects.filter(|_| only.is_none_or(|only| *only == **namespace));
            let stale =
                objects.into_iter().flatten().filter(|(_, entry)| is_outdated(&entry.stamp));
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
        self.namespaces.values().map(|one| NAMESPACE_WEIGHT + one.footprint.bytes).sum()
    }

    /// The namespaces that have objects of which not even the name is kept.
    pub fn incomplete(&self) -> impl Iterator<Item = &str> {
        let namespaces = self.namespaces.iter().filter(|(_, one)| !one.incomplete.is_empty());
        namespaces.map(|(name, _)| &**name)
    }

    pub fn is_incomplete(&self, namespace: &str) -> bool {
        self.namespace(namespace).is_some_and(|one| !one.incomplete.is_empty())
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

    /// The workloads of one kind, and when each was created.
    pub fn workloads(&self, kind: Kind) -> impl Iterator<Item = (&Arc<Workload>, u32)> {
        let objects = self.objects.get(&kind).into_iter().flat_map(BTreeMap::values);
        objects.filter_map(|object| Some((object.item.workload()?, object.created)))
    }

    pub fn earlier_images(&self, revision: RevisionKey) -> Vec<EarlierImage> {
        self.departed.earlier_images(self.workloads(Kind::Pod), revision)
    }

    fn note_departure(&mut self, kind: Kind, old: Option<&IndexedObject>, new: Option<&Item>) {
        if kind == Kind::Pod
            && let Some(IndexedObject { item: Item::Workload(pod), created, .. }) = old
        {
            self.footprint.bytes -= self.departed.weight();
            self.departed.note(pod, *created, new.and_then(Item::workload).map(|next| &**next));
            self.footprint.bytes += self.departed.weight();
        }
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

    fn remove(&mut self, kind: Kind, name: &str) -> Option<IndexedObject> {
        let entry = self.objects.get_mut(&kind)?.remove(name)?;
        self.release(name, &entry.item);
        Some(entry)
    }

    /// Counts an object's memory, and shares its parts with the others'.
    fn hold(&mut self, name: &str, item: &mut Item) {
        let Self { workloads, templates, scopes, node_labels, footprint, .. } = self;
        footprint.bytes += OBJECT_WEIGHT + name.len() + item.weight();
        footprint.untracked += usize::from(matches!(item, Item::Untracked(_)));
        if let Item::Node(Some(node)) = item {
            for label in Arc::get_mut(node).into_iter().flat_map(|node| &mut node.labels) {
                node_labels.share(label, |new| footprint.bytes += new.weight());
            }
        }
        let Item::Workload(workload) = item else { return };
        footprint.bindings += workload.template.slots.len();
        workloads.share(workload, |workload| {
            footprint.bytes += workload.weight();
            templates.share(&mut Arc::make_mut(workload).template, |template| {
                footprint.bytes += template.weight();
                footprint.jobs += template.slots.len();
                let scope = &mut Arc::make_mut(template).scope;
                scopes.share(scope, |scope| footprint.bytes += scope_weight(scope));
            });
        });
    }

    /// Undoes [`Self::hold`].
    fn release(&mut self, name: &str, item: &Item) {
        let Self { workloads, templates, scopes, node_labels, footprint, .. } = self;
        footprint.bytes -= OBJECT_WEIGHT + name.len() + item.weight();
        footprint.untracked -= usize::from(matches!(item, Item::Untracked(_)));
        if let Item::Node(Some(node)) = item {
            let released = node.labels.iter().filter(|label| node_labels.release(label));
            footprint.bytes -= released.map(|run| run.weight()).sum::<usize>();
        }
        let Item::Workload(workload) = item else { return };
        let template = &workload.template;
        footprint.bindings -= template.slots.len();
        if !workloads.release(workload) {
            return;
        }
        footprint.bytes -= workload.weight();
        if !templates.release(template) {
            return;
        }
        footprint.bytes -= template.weight();
        footprint.jobs -= template.slots.len();
        if scopes.release(&template.scope) {
            footprint.bytes -= scope_weight(&template.scope);
        }
    }
}
