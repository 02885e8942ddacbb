//! The containers of pods that have ended, for the readers of the digest feed.
//!
//! A pod may come and go between two looks at the index, or while a reader is away. Nothing is
//! kept unless some reader holds the log.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{
    Binding, Kind, binding,
    index::{IndexedObject, Item, ObjectIndex, Stamp},
    workload::{Report, Slot, Template, Workload, scope_weight},
};
use crate::sync::budget::Reservation;

/// Bytes of memory, which is enough for some 4,000 containers that differ in image or identity.
const CAPACITY: usize = 4 << 20;
/// When the log is full, what is this old goes before what the heaviest namespace has.
const OUTDATED: Duration = Duration::from_secs(900);

/// Counts the entries that the log has ever had. A reader at one position has had all up to it.
pub type LogPosition = u64;

/// A bounded log for each namespace, with one entry for each identity, image and digest.
pub struct DepartureLog {
    state: Mutex<LogState>,
    changes: watch::Sender<()>,
}

/// One container of a pod that has ended.
#[derive(Clone)]
pub struct Departure {
    pub binding: Binding,
    pub position: LogPosition,
    noted_at: Instant,
    weight: usize,
}

struct LogState {
    /// None is empty.
    namespaces: BTreeMap<Arc<str>, NamespaceLog>,
    latest: LogPosition,
    lost: LogPosition,
    memory: Reservation,
}

#[derive(Default)]
struct NamespaceLog {
    /// In order of position.
    entries: VecDeque<Departure>,
    weight: usize,
    lost: LogPosition,
}

impl DepartureLog {
    pub(super) fn new(memory: Reservation) -> Self {
        let state = LogState { namespaces: BTreeMap::new(), latest: 0, lost: 0, memory };
        Self { state: Mutex::new(state), changes: watch::Sender::new(()) }
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn latest(&self) -> LogPosition {
        self.state.lock().latest
    }

    /// The last loss that may be any namespace's.
    pub fn lost(&self) -> LogPosition {
        self.state.lock().lost
    }

    /// Each with the position of its last entry.
    pub fn namespaces(&self) -> Vec<(Arc<str>, LogPosition)> {
        let state = self.state.lock();
        let namespaces = state.namespaces.iter();
        namespaces
            .filter_map(|(name, log)| Some((name.clone(), log.entries.back()?.position)))
            .collect()
    }

    /// Also gives the position of the namespace's last entry that was dropped for lack of room.
    pub fn first_after(
        &self,
        namespace: &str,
        position: LogPosition,
    ) -> (Option<Departure>, LogPosition) {
        let state = self.state.lock();
        let Some(NamespaceLog { entries, lost, .. }) = state.namespaces.get(namespace) else {
            return (None, state.lost);
        };
        (entries.get(entries.partition_point(|entry| entry.position <= position)).cloned(), *lost)
    }

    /// Takes those containers of `pod` that its `successor` does not stand for.
    pub(super) fn note(&self, name: &str, pod: &Workload, successor: Option<&Workload>) {
        for (position, slot) in pod.template.slots.iter().enumerate() {
            let report = pod.reports.get(position).unwrap_or(&Report::Nothing);
            let lives_on = successor.is_some_and(|next| {
                next.template.find(&slot.image, slot).is_some_and(|position| {
                    *report == Report::Nothing || next.reports.get(position) == Some(report)
                })
            });
            let may_have_run = match report {
                Report::Runs(_) => true,
                // Its tag says nothing of a node's own copy.
                Report::Nothing => !slot.is_never_pulled,
                Report::CannotPull => false,
            };
            if may_have_run && !lives_on {
                self.add(name, container_alone(pod, slot, report));
            }
        }
    }

    /// Says that pods may have come and gone unseen, as when their watch was lost.
    pub(super) fn note_gap(&self) {
        let mut state = self.state.lock();
        state.latest += 1;
        state.lost = state.latest;
        self.changes.send_replace(());
    }

    fn add(&self, name: &str, pod: Workload) {
        let template = &pod.template;
        let weight = size_of::<Departure>()
            + name.len()
            + pod.weight()
            + template.weight()
            + scope_weight(&template.scope);
        let Some(binding) = binding_of(name, pod) else { return };
        let mut state = self.state.lock();
        state.latest += 1;
        let position = state.latest;
        state.push(Departure { binding, position, noted_at: Instant::now(), weight });
        while state.memory.bytes() > CAPACITY && state.evict().is_some() {}
        self.changes.send_replace(());
    }
}

impl LogState {
    fn push(&mut self, new: Departure) {
        let namespace = new.binding.scope().namespace.as_str();
        let log = self.namespaces.entry(namespace.into()).or_default();
        let is_alike = |old: &Departure| {
            old.binding.slot().image == new.binding.slot().image
                && old.binding.running == new.binding.running
                && old.binding.scope() == new.binding.scope()
        };
        if let Some(old) =
            log.entries.iter().position(is_alike).and_then(|at| log.entries.remove(at))
        {
            log.weight -= old.weight;
            self.memory.shrink_to(self.memory.bytes() - old.weight);
        }
        log.weight += new.weight;
        self.memory.record(new.weight);
        log.entries.push_back(new);
    }

    /// Drops one entry, so that a namespace with many short pods costs the others nothing.
    fn evict(&mut self) -> Option<()> {
        let now = Instant::now();
        let (name, log) = self.namespaces.iter_mut().max_by_key(|(_, log)| {
            (log.entries.front().is_some_and(|first| now - first.noted_at > OUTDATED), log.weight)
        })?;
        let dropped = log.entries.pop_front()?;
        log.weight -= dropped.weight;
        log.lost = dropped.position;
        self.memory.shrink_to(self.memory.bytes() - dropped.weight);
        if log.entries.is_empty() {
            let name = name.clone();
            self.namespaces.remove(&name);
            self.lost = self.lost.max(dropped.position);
        }
        Some(())
    }
}

/// A pod with only this container and no owner, which keeps none of the others alive.
fn container_alone(pod: &Workload, slot: &Slot, report: &Report) -> Workload {
    let template = Template {
        scope: pod.template.scope.clone(),
        placement: pod.template.placement.clone(),
        slots: [Slot { policy: None, ..slot.clone() }].into(),
        stray_annotation: None,
    };
    Workload {
        template: Arc::new(template),
        owner: None,
        reports: [report.clone()].into(),
        ..pod.clone()
    }
}

/// The binding that `pod` would have in a namespace of its own.
fn binding_of(name: &str, pod: Workload) -> Option<Binding> {
    let namespace = pod.template.scope.namespace.clone();
    let item = Item::Workload(Arc::new(pod));
    let entry = IndexedObject { item, stamp: Stamp { watch: 0, list: 0 }, created: 0 };
    let mut index = ObjectIndex::new(None);
    index.apply(&namespace, Kind::Pod, name, entry);
    binding::of(&namespace, index.namespace(&namespace)?).pop()
}
