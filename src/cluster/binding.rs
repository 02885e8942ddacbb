//! From a namespace's objects to its bindings: pods fold into their owners, and are counted there.

use std::{collections::HashMap, sync::Arc};

use super::{
    Kind,
    index::{IndexedObject, Item, Namespace},
    untracked::Untracked,
    workload::{Report, Slot, Template, Workload},
};
use crate::{
    credentials::PodScope,
    image::{
        Digest, Failure,
        pod::{Placement, UserRule},
    },
};

/// One container or image volume of one workload. There is no map from an image to credentials,
/// here or anywhere.
#[derive(Clone, Debug)]
pub struct Binding {
    pub kind: Kind,
    pub name: Arc<str>,
    template: Arc<Template>,
    slot: usize,
    /// What its own pods run, and how many of them, in order of digest.
    pub running: Box<[(Digest, u32)]>,
    /// Whether a kubelet says that it cannot pull the image.
    pub has_failing_pull: bool,
    /// Whether one of its pods has a `runAsUser`, as admission on OpenShift gives every pod.
    has_pod_with_user: bool,
    /// When the youngest object that it stands for was created, in Unix seconds.
    pub touched: u32,
    /// If set, this binding stands for the whole workload, and names no container or image.
    untracked: Option<Untracked>,
}

impl Binding {
    pub fn scope(&self) -> &Arc<PodScope> {
        &self.template.scope
    }

    pub fn placement(&self) -> &Placement {
        &self.template.placement
    }

    pub fn slot(&self) -> &Slot {
        &self.template.slots[self.slot]
    }

    /// The workload's containers and image volumes, with this one, in order of image.
    pub fn all_slots(&self) -> &[Slot] {
        &self.template.slots
    }

    /// That of a new pod.
    pub fn user_rule(&self) -> UserRule {
        match self.slot().user {
            UserRule::NonRootFromImage if self.has_pod_with_user => UserRule::FromPod,
            own => own,
        }
    }

    /// Why the workload's containers are unknown, if they are.
    pub fn untracked(&self) -> Option<Failure> {
        Some(self.untracked?.failure(&format!("{} {}", self.kind.name(), self.name)))
    }

    pub fn stray_annotation(&self) -> Option<&str> {
        self.template.stray_annotation.as_deref()
    }

    /// Unique in a namespace, and the order of its bindings.
    pub fn position(&self) -> (&'static str, &str, &str, bool) {
        (self.kind.name(), &self.name, &self.slot().name, self.slot().is_volume)
    }

    /// Roughly the bytes that it holds beyond what the index does.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.running)
    }
}

/// An object that holds a workload.
#[derive(Clone, Copy)]
struct Member<'a> {
    kind: Kind,
    name: &'a Arc<str>,
    workload: &'a Workload,
}

struct Tally<'a> {
    member: Member<'a>,
    running: HashMap<&'a Digest, u32>,
    has_failing_pull: bool,
    has_pod_with_user: bool,
    touched: u32,
}

/// In order of position. A slot that an owner already stands for is left out.
pub fn of(namespace_name: &str, namespace: &Namespace) -> Vec<Binding> {
    // An entry's name is at an address of its own, which is quicker to hash than its text.
    let mut tallies: HashMap<(*const u8, usize), Tally> = HashMap::new();
    let mut owners = Vec::new();
    for (kind, name, entry) in namespace.entries() {
        let IndexedObject { item: Item::Workload(workload), created, .. } = entry else { continue };
        let (member, template) = (Member { kind, name, workload }, &workload.template);
        owners.clear();
        owners.extend(
            std::iter::successors(owner_of(namespace, member), |one| owner_of(namespace, *one))
                .filter(|owner| {
                    pulls_alike(namespace, &owner.workload.template.scope, &template.scope)
                }),
        );
        for (position, slot) in template.slots.iter().enumerate() {
            let highest_with = |image: &str| {
                let find = |owner: &Member| owner.workload.template.find(image, slot);
                owners.iter().rev().find_map(|owner| Some((*owner, find(owner)?)))
            };
            let covering = highest_with(&slot.image);
            // A pod that a webhook pinned is a binding of its own, but also runs its owner's tag.
            let pinned_from = slot.image.split_once('@').filter(|_| covering.is_none());
            let pinned_from = pinned_from.and_then(|(unpinned, _)| highest_with(unpinned));
            let bound = [covering.unwrap_or((member, position))].into_iter().chain(pinned_from);
            let is_pod_with_user = kind == Kind::Pod && slot.user == UserRule::FromPod;
            for (member, slot) in bound {
                let tally = tallies.entry((member.name.as_ptr(), slot)).or_insert_with(|| Tally {
                    member,
                    running: HashMap::new(),
                    has_failing_pull: false,
                    has_pod_with_user: false,
                    touched: 0,
                });
                tally.has_pod_with_user |= is_pod_with_user;
                tally.touched = tally.touched.max(*created);
                match workload.reports.get(position) {
                    Some(Report::Runs(digest)) => *tally.running.entry(digest).or_default() += 1,
                    Some(Report::CannotPull) => tally.has_failing_pull = true,
                    Some(Report::Nothing) | None => {}
                }
            }
        }
    }
    let mut bindings: Vec<_> =
        tallies.into_iter().map(|((_, slot), tally)| tally.binding(slot)).collect();
    bindings.extend(of_untracked(namespace_name, namespace));
    bindings.sort_unstable_by(|a, b| a.position().cmp(&b.position()));
    bindings
}

/// One for each workload that is not tracked.
fn of_untracked(namespace_name: &str, namespace: &Namespace) -> impl Iterator<Item = Binding> {
    let template = Arc::new(Template::untracked(namespace_name));
    let workloads = namespace.entries().filter(|(kind, ..)| Kind::WORKLOADS.contains(kind));
    workloads.filter_map(move |(kind, name, entry)| {
        let Item::Untracked(why) = entry.item else { return None };
        Some(Binding {
            kind,
            name: name.clone(),
            template: template.clone(),
            slot: 0,
            running: Box::default(),
            has_failing_pull: false,
            has_pod_with_user: false,
            touched: entry.created,
            untracked: Some(why),
        })
    })
}

impl Tally<'_> {
    fn binding(self, slot: usize) -> Binding {
        let mut running: Box<[_]> =
            self.running.into_iter().map(|(digest, pods)| (digest.clone(), pods)).collect();
        running.sort_unstable_by(|a, b| a.0.hash().cmp(b.0.hash()));
        Binding {
            kind: self.member.kind,
            name: self.member.name.clone(),
            template: self.member.workload.template.clone(),
            slot,
            running,
            has_failing_pull: self.has_failing_pull,
            has_pod_with_user: self.has_pod_with_user,
            touched: self.touched,
            untracked: None,
        }
    }
}

fn owner_of<'a>(namespace: &'a Namespace, member: Member) -> Option<Member<'a>> {
    let (kind, name) = member.workload.owner.as_ref()?;
    let (name, IndexedObject { item: Item::Workload(workload), .. }) =
        namespace.get(*kind, name)?
    else {
        return None;
    };
    Some(Member { kind: *kind, name, workload })
}

/// A Pod has its ServiceAccount's pull secrets copied in, where its owner's template has none.
fn pulls_alike(namespace: &Namespace, owner: &Arc<PodScope>, owned: &Arc<PodScope>) -> bool {
    let inherited = || match namespace.get(Kind::ServiceAccount, &owner.service_account) {
        Some((_, IndexedObject { item: Item::ServiceAccount(account), .. })) => {
            account.pull_secrets == owned.pull_secrets
        }
        _ => false,
    };
    owner == owned
        || (owner.pull_secrets.is_empty()
            && owner.service_account == owned.service_account
            && inherited())
}
