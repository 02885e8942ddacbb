//! What the watches have seen, by namespace: names only, apart from watched pull Secrets.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use super::Kind;
use crate::credentials::{PodScope, StoredSecret};

type Name = (Kind, Arc<str>);

#[derive(Clone)]
pub enum Item {
    Workload(Workload),
    ServiceAccount(Vec<String>),
    Secret(Box<StoredSecret>),
}

#[derive(Clone, PartialEq)]
pub struct Workload {
    pub template: Arc<Template>,
    pub owner: Option<Name>,
    /// False for a finished Pod or Job, and a superseded ReplicaSet.
    pub is_active: bool,
}

/// Shared by all the pods of one workload.
#[derive(PartialEq, Eq, Hash)]
pub struct Template {
    pub scope: Arc<PodScope>,
    /// Each container's name and image.
    pub containers: Box<[(Arc<str>, Arc<str>)]>,
}

/// One container of one workload. There is no map from an image to credentials, here or anywhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub kind: Kind,
    pub name: Arc<str>,
    pub container: Arc<str>,
    pub image: Arc<str>,
    pub scope: Arc<PodScope>,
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

#[derive(Default)]
pub struct Index {
    namespaces: BTreeMap<Arc<str>, Namespace>,
    changes: u64,
}

#[derive(Default)]
struct Namespace {
    objects: BTreeMap<Name, (Stamp, Item)>,
    templates: HashSet<Arc<Template>>,
    revision: Revision,
}

impl Item {
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Workload(a), Self::Workload(b)) => a == b,
            (Self::ServiceAccount(a), Self::ServiceAccount(b)) => a == b,
            (Self::Secret(a), Self::Secret(b)) => {
                a.type_name == b.type_name && a.data.expose() == b.data.expose()
            }
            _ => false,
        }
    }
}

impl Index {
    /// Whether anything changed. Most updates, being to a status, change nothing.
    pub fn apply(
        &mut self,
        namespace: &str,
        kind: Kind,
        name: &str,
        stamp: Stamp,
        mut item: Item,
    ) -> bool {
        let namespace = self.namespaces.entry(namespace.into()).or_default();
        if let Item::Workload(workload) = &mut item {
            workload.template = namespace.intern(&workload.template);
        }
        let before = namespace.objects.insert((kind, name.into()), (stamp, item.clone()));
        let has_changed = before.is_none_or(|(_, before)| !before.is_same(&item));
        if has_changed {
            namespace.touch(kind, &mut self.changes);
        }
        has_changed
    }

    pub fn delete(&mut self, namespace_name: &str, kind: Kind, name: &str, watch: u32) {
        let Some(namespace) = self.namespaces.get_mut(namespace_name) else { return };
        let name = (kind, name.into());
        // A Secret made again with the other type belongs to the other watch.
        if namespace.objects.get(&name).is_some_and(|(stamp, _)| stamp.watch == watch) {
            namespace.objects.remove(&name);
            namespace.touch(kind, &mut self.changes);
        }
        if namespace.objects.is_empty() {
            self.namespaces.remove(namespace_name);
        }
    }

    /// Removes what this watch reported once but not in its latest list, and names each.
    pub fn sweep(&mut self, latest: Stamp) -> Vec<(Arc<str>, Arc<str>)> {
        let mut vanished = Vec::new();
        for (namespace, content) in &self.namespaces {
            let stale = content
                .objects
                .iter()
                .filter(|(_, (stamp, _))| stamp.watch == latest.watch && *stamp != latest);
            vanished.extend(stale.map(|(name, _)| (namespace.clone(), name.clone())));
        }
        for (namespace, (kind, name)) in &vanished {
            self.delete(namespace, *kind, name, latest.watch);
        }
        vanished.into_iter().map(|(namespace, (_, name))| (namespace, name)).collect()
    }

    pub fn get(&self, namespace: &str, kind: Kind, name: &str) -> Option<&(Stamp, Item)> {
        self.namespaces.get(namespace)?.objects.get(&(kind, name.into()))
    }

    /// In order of name.
    pub fn revisions(&self) -> Vec<(Arc<str>, Revision)> {
        self.namespaces.iter().map(|(name, namespace)| (name.clone(), namespace.revision)).collect()
    }

    /// By kind and name, then in spec order. A container that an owner already stands for is left out.
    pub fn bindings(&self, namespace: &str) -> Vec<Binding> {
        let Some(namespace) = self.namespaces.get(namespace) else { return Vec::new() };
        let mut bindings = Vec::new();
        for ((kind, name), (_, item)) in &namespace.objects {
            let Item::Workload(workload @ Workload { is_active: true, template, .. }) = item else {
                continue;
            };
            let owners = std::iter::successors(namespace.owner_of(workload), |owner| {
                namespace.owner_of(owner)
            });
            let owners = owners.filter(|owner| {
                owner.is_active && namespace.pulls_alike(&owner.template.scope, &template.scope)
            });
            let covered: Vec<_> = owners
                .flat_map(|owner| &owner.template.containers)
                .map(|(_, image)| image)
                .collect();
            bindings.extend(
                template.containers.iter().filter(|(_, image)| !covered.contains(&image)).map(
                    |(container, image)| Binding {
                        kind: *kind,
                        name: name.clone(),
                        container: container.clone(),
                        image: image.clone(),
                        scope: template.scope.clone(),
                    },
                ),
            );
        }
        bindings
    }
}

impl Namespace {
    fn touch(&mut self, kind: Kind, changes: &mut u64) {
        *changes += 1;
        if kind != Kind::Secret {
            self.revision.workloads = *changes;
        }
        if matches!(kind, Kind::Secret | Kind::ServiceAccount) {
            self.revision.credentials = *changes;
        }
    }

    fn intern(&mut self, template: &Arc<Template>) -> Arc<Template> {
        if let Some(known) = self.templates.get(template) {
            return known.clone();
        }
        if self.templates.len() == self.templates.capacity() {
            self.templates.retain(|template| Arc::strong_count(template) > 1);
        }
        self.templates.insert(template.clone());
        template.clone()
    }

    fn owner_of(&self, workload: &Workload) -> Option<&Workload> {
        let (_, Item::Workload(owner)) = self.objects.get(workload.owner.as_ref()?)? else {
            return None;
        };
        Some(owner)
    }

    /// A Pod has its ServiceAccount's pull secrets copied in, where its owner's template has none.
    fn pulls_alike(&self, owner: &PodScope, owned: &PodScope) -> bool {
        let inherited = || match self
            .objects
            .get(&(Kind::ServiceAccount, owner.service_account.as_str().into()))
        {
            Some((_, Item::ServiceAccount(names))) => *names == owned.pull_secrets,
            _ => false,
        };
        owner == owned
            || (owner.pull_secrets.is_empty()
                && owner.service_account == owned.service_account
                && inherited())
    }
}
