//! Which owner stands for a container, and what admission made of that owner's template.

use std::{iter::successors, sync::Arc};

use crate::{
    cluster::{
        Kind,
        index::{IndexedObject, Item, Namespace},
        workload::{CurrentPods, Slot, Template, Workload},
    },
    credentials::PodScope,
    image::ImageRef,
};

/// A container is sought by name among this many, which bounds the work for a huge template.
const MAX_SLOTS_SEARCHED: usize = 64;

/// An object that holds a workload.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub kind: Kind,
    pub name: &'a Arc<str>,
    pub workload: &'a Workload,
}

/// The slot that stands for a container: its own, or that of one of its owners.
pub struct Fold<'a> {
    pub member: Member<'a>,
    pub slot: usize,
    /// Set where admission has changed what that slot says. Istio replaces a gateway's `auto`, and
    /// a pod of an earlier revision stands for itself, but without the digest that it was given.
    pub image: Option<&'a str>,
    /// A `runAsUser` that admission gave the pod, as on OpenShift.
    pub added_user: Option<u32>,
}

/// An object with its owners, nearest first.
pub struct Ancestry<'a> {
    namespace: &'a Namespace,
    member: Member<'a>,
    owners: [Option<Member<'a>>; 2],
}

impl<'a> Member<'a> {
    fn template(self) -> &'a Template {
        &self.workload.template
    }

    fn owner(self, namespace: &'a Namespace) -> Option<Self> {
        let (kind, name) = self.workload.owner.as_ref()?;
        let (name, IndexedObject { item: Item::Workload(workload), .. }) =
            namespace.get(*kind, name)?
        else {
            return None;
        };
        Some(Self { kind: *kind, name, workload })
    }

    fn slot_named_as(self, other: &Slot) -> Option<&'a Slot> {
        let mut slots = self.template().slots.iter().take(MAX_SLOTS_SEARCHED);
        slots.find(|own| own.name == other.name && own.is_volume == other.is_volume)
    }
}

impl<'a> Ancestry<'a> {
    pub fn of(namespace: &'a Namespace, member: Member<'a>) -> Self {
        let mut owners = successors(member.owner(namespace), |one| one.owner(namespace));
        Self { namespace, member, owners: [owners.next(), owners.next()] }
    }

    /// For the object's slot at `position`.
    pub fn fold(&self, position: usize) -> Fold<'a> {
        let own = &self.member.template().slots[position];
        let alike = self.highest(self.member, &own.image, own).or_else(|| self.pinned_from(own));
        let replaced = if alike.is_none() { self.replaced_from(own) } else { None };
        let (member, slot) = alike.or(replaced).unwrap_or((self.member, position));
        let added_user = self.added_user(own, &member.template().slots[slot]);
        let image = match (alike, replaced) {
            (Some(_), _) => None,
            (None, Some(_)) => Some(&*own.image),
            (None, None) => self.before_pinning(own),
        };
        Fold { member, slot, image, added_user }
    }

    pub fn owners(&self) -> impl DoubleEndedIterator<Item = Member<'a>> + use<'a> {
        self.owners.into_iter().flatten()
    }

    /// The tag of a pinned pod whose owner names this container by a tag alone.
    fn before_pinning(&self, own: &'a Slot) -> Option<&'a str> {
        let (unpinned, _) = own.image.split_once('@')?;
        let has_tag = unpinned.rsplit('/').next()?.contains(':');
        let written = &self.owners[0]?.slot_named_as(own)?.image;
        let is_pinned = self.member.kind == Kind::Pod && has_tag && !written.contains('@');
        is_pinned.then_some(unpinned)
    }

    /// The highest owner that has `image`, and pulls it as `puller` does.
    fn highest(&self, puller: Member, image: &str, own: &Slot) -> Option<(Member<'a>, usize)> {
        self.owners().rev().find_map(|owner| {
            let slot = owner.template().find(image, own)?;
            let scopes = [owner.template(), puller.template()].map(|template| &template.scope);
            if pulls_alike(self.namespace, scopes) { Some((owner, slot)) } else { None }
        })
    }

    fn pinned_from(&self, own: &Slot) -> Option<(Member<'a>, usize)> {
        let (unpinned, _) = own.image.split_once('@')?;
        self.highest(self.member, unpinned, own).or_else(|| {
            // A webhook may spell the name out in full, and some drop the tag.
            let written = &self.owners[0]?.slot_named_as(own)?.image;
            let pin: ImageRef = own.image.parse().ok()?;
            let tag: ImageRef = written.parse().ok()?;
            let is_pin = !written.contains('@')
                && pin.repository() == tag.repository()
                && pin.tag().map_or(self.maker().is_some(), |own| Some(own) == tag.tag());
            if is_pin { self.highest(self.member, written, own) } else { None }
        })
    }

    /// Whatever replaces an image may add the pull secret for it, so those need not be alike.
    fn replaced_from(&self, own: &Slot) -> Option<(Member<'a>, usize)> {
        let maker = self.maker()?;
        let written = maker.slot_named_as(own).filter(|written| written.image != own.image)?;
        self.highest(maker, &written.image, own)
    }

    /// `standing` is the slot that stands for `own`. It may be a later revision's, with another user.
    fn added_user(&self, own: &Slot, standing: &Slot) -> Option<u32> {
        let user = own.run_as_user.filter(|_| own.run_as_user != standing.run_as_user)?;
        let written = self.maker()?.slot_named_as(own)?;
        if written.run_as_user == standing.run_as_user { Some(user) } else { None }
    }

    /// The owner whose template, as it is now, this pod was made from. Only admission can then
    /// have made the two differ.
    fn maker(&self) -> Option<Member<'a>> {
        let (pod, owner) = (self.member.workload, self.owners[0]?);
        let is_current = match owner.workload.current_pods {
            CurrentPods::All => true,
            CurrentPods::Of(revision) => pod.revision == Some(revision),
            CurrentPods::Unknown => false,
        };
        let is_unedited_pod = self.member.kind == Kind::Pod && pod.current_pods == CurrentPods::All;
        if is_current && is_unedited_pod { Some(owner) } else { None }
    }
}

/// A Pod has its ServiceAccount's pull secrets copied in, where its owner's template has none.
fn pulls_alike(namespace: &Namespace, [owner, owned]: [&Arc<PodScope>; 2]) -> bool {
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
