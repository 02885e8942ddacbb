//! From a namespace's objects to its bindings: pods fold into their owners, and are counted there.

mod fold;

use std::{collections::HashMap, sync::Arc};

use fold::{Ancestry, Member};

use super::{
    Kind,
    index::{IndexedObject, Item, Namespace},
    untracked::Untracked,
    workload::{Report, Slot, Template},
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
    /// The nearest first.
    pub owners: Box<[(Kind, Arc<str>)]>,
    template: Arc<Template>,
    slot: usize,
    /// What its own pods run, and how many of them, in order of digest.
    pub running: Box<[(Digest, u32)]>,
    /// Whether a kubelet says that it cannot pull the image.
    pub has_failing_pull: bool,
    /// Whether one of its pods has a `runAsUser`, as admission on OpenShift gives every pod.
    has_pod_with_user: bool,
    /// The one that admission gave its newest pod.
    added_user: Option<u32>,
    /// Whether `template` is its own copy of a pod's, since admission replaced the image.
    is_replaced: bool,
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

    /// That of a new pod.
    pub fn run_as_user(&self) -> Option<u32> {
        self.added_user.or(self.slot().run_as_user)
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
        let copy = if self.is_replaced { self.template.weight() } else { 0 };
        size_of::<Self>() + size_of_val(&*self.running) + size_of_val(&*self.owners) + copy
    }
}

/// What the objects that fold into one slot come to.
struct Tally<'a> {
    member: Member<'a>,
    running: HashMap<&'a Digest, u32>,
    has_failing_pull: bool,
    has_pod_with_user: bool,
    touched: u32,
    newest: Option<NewestPod<'a>>,
}

/// The best witness of what admission will make of the next pod.
struct NewestPod<'a> {
    created: u32,
    template: &'a Template,
    slot: usize,
    /// The binding's image, where that is not the one written in its workload.
    image: Option<&'a str>,
    added_user: Option<u32>,
}

/// In order of position. A slot that an owner already stands for is left out.
pub fn of(namespace_name: &str, namespace: &Namespace) -> Vec<Binding> {
    // An entry's name is at an address of its own, which is quicker to hash than its text.
    let mut tallies: HashMap<(*const u8, usize), Tally> = HashMap::new();
    for (kind, name, entry) in namespace.entries() {
        let IndexedObject { item: Item::Workload(workload), created, .. } = entry else { continue };
        let ancestry = Ancestry::of(namespace, Member { kind, name, workload });
        for (position, slot) in workload.template.slots.iter().enumerate() {
            let fold = ancestry.fold(position);
            let tally = tallies.entry((fold.member.name.as_ptr(), fold.slot)).or_insert(Tally {
                member: fold.member,
                running: HashMap::new(),
                has_failing_pull: false,
                has_pod_with_user: false,
                touched: 0,
                newest: None,
            });
            tally.touched = tally.touched.max(*created);
            if kind != Kind::Pod {
                continue;
            }
            tally.has_pod_with_user |= slot.user == UserRule::FromPod;
            match workload.reports.get(position) {
                Some(Report::Runs(digest)) => *tally.running.entry(digest).or_default() += 1,
                Some(Report::CannotPull) => tally.has_failing_pull = true,
                Some(Report::Nothing) | None => {}
            }
            if tally.newest.as_ref().is_none_or(|newest| newest.created <= *created) {
                tally.newest = Some(NewestPod {
                    created: *created,
                    template: &workload.template,
                    slot: position,
                    image: fold.image,
                    added_user: fold.added_user,
                });
            }
        }
    }
    let mut bindings: Vec<_> =
        tallies.into_iter().map(|((_, slot), tally)| tally.binding(namespace, slot)).collect();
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
            owners: Box::default(),
            template: template.clone(),
            slot: 0,
            running: Box::default(),
            has_failing_pull: false,
            has_pod_with_user: false,
            added_user: None,
            is_replaced: false,
            touched: entry.created,
            untracked: Some(why),
        })
    })
}

impl Tally<'_> {
    fn binding(self, namespace: &Namespace, slot: usize) -> Binding {
        let mut running: Box<[_]> =
            self.running.into_iter().map(|(digest, pods)| (digest.clone(), pods)).collect();
        running.sort_unstable_by(|a, b| a.0.hash().cmp(b.0.hash()));
        let written = &self.member.workload.template;
        let owners = Ancestry::of(namespace, self.member).owners();
        let mut binding = Binding {
            kind: self.member.kind,
            name: self.member.name.clone(),
            owners: owners.map(|owner| (owner.kind, owner.name.clone())).collect(),
            template: written.clone(),
            slot,
            running,
            has_failing_pull: self.has_failing_pull,
            has_pod_with_user: self.has_pod_with_user,
            added_user: self.newest.as_ref().and_then(|pod| pod.added_user),
            is_replaced: false,
            touched: self.touched,
            untracked: None,
        };
        if let Some(pod) = self.newest
            && let Some(image) = pod.image
        {
            binding.template = Arc::new(pod.in_place_of(written, slot, image));
            binding.slot = 0;
            binding.is_replaced = true;
        }
        binding
    }
}

impl NewestPod<'_> {
    /// Its one container, with its pull secrets. The rest is as its owner has written.
    fn in_place_of(&self, written: &Template, slot: usize, image: &str) -> Template {
        let own = &self.template.slots[self.slot];
        let slot = Slot {
            image: image.into(),
            is_never_pulled: own.is_never_pulled,
            overrides: own.overrides,
            ..written.slots[slot].clone()
        };
        Template {
            scope: self.template.scope.clone(),
            placement: written.placement.clone(),
            slots: [slot].into(),
            stray_annotation: written.stray_annotation.clone(),
        }
    }
}
