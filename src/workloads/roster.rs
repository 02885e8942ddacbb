//! One namespace's targets, kept in step with its bindings.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::RwLock;
use tokio::sync::Notify;

use super::{
    agenda::Agenda,
    queue::Class,
    target::{Goal, Record, Sign, State, Target},
};
use crate::cluster::Binding;

/// How many targets are renewed together.
const BATCH: usize = 32;

#[derive(Default)]
pub struct Roster {
    pub targets: RwLock<HashMap<Goal, Arc<Target>>>,
    /// Says that a target is doubted, or has begun to wait for credentials.
    pub nudge: Notify,
    news: AtomicU64,
    phases: RandomState,
}

/// What the bindings of one goal come to.
#[derive(Default)]
struct Demand {
    bindings: u32,
    touched: u32,
    signs: Vec<Sign>,
}

impl Roster {
    pub fn get(&self, goal: &Goal) -> Option<Arc<Target>> {
        self.targets.read().get(goal).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Target>> {
        self.targets.read().values().cloned().collect()
    }

    /// Changes whenever a look-up finds something else than the one before.
    pub fn news(&self) -> u64 {
        self.news.load(Ordering::Acquire)
    }

    pub fn announce(&self) {
        self.news.fetch_add(1, Ordering::Release);
    }

    pub fn doubt(&self, target: &Target) {
        target.record.lock().is_doubted = true;
        self.nudge.notify_one();
    }

    /// Targets that are new go on the agenda in `class`, the most recently touched first.
    pub fn reconcile(&self, bindings: &[Binding], agenda: &Agenda, class: Class) {
        let mut demands: HashMap<Goal, Demand> = HashMap::new();
        for binding in bindings {
            let demand = demands.entry(Goal::pull(binding)).or_default();
            demand.bindings += 1;
            demand.touched = demand.touched.max(binding.touched);
            demand.signs.extend(binding.running.iter().map(|(digest, _)| Sign::of(digest)));
            demand.signs.extend(binding.has_failing_pull.then_some(Sign::CANNOT_PULL));
            demands.extend(Goal::select(binding).map(|goal| (goal, Demand::default())));
        }
        let mut targets = self.targets.write();
        for (_, gone) in targets.extract_if(|goal, _| !demands.contains_key(goal)) {
            agenda.remove(&gone);
        }
        for (goal, Demand { bindings, touched, mut signs }) in demands {
            signs.sort_unstable();
            signs.dedup();
            if let Some(target) = targets.get(&goal) {
                if update(&mut target.record.lock(), bindings, signs) {
                    agenda.hasten(target);
                }
                continue;
            }
            let target = Arc::new(Target {
                goal: goal.clone(),
                phase: self.phases.hash_one(targets.len() / BATCH) as u16,
                record: Record { bindings, signs: signs.into(), ..Record::default() }.into(),
            });
            agenda.add(&target, class, if class == Class::Backlog { !touched } else { 0 });
            targets.insert(goal, target);
        }
    }
}

/// Whether a pod has newly run something else than the tag was last seen to name, or failed to pull.
fn update(record: &mut Record, bindings: u32, signs: Vec<Sign>) -> bool {
    let is_new = |sign: &&Sign| record.signs.binary_search(sign).is_err();
    let is_surprise = signs.iter().filter(is_new).any(|sign| match record.state {
        State::Ready { named, .. } => named != Some(*sign),
        State::Failing { .. } | State::Stale => *sign != Sign::CANNOT_PULL,
        State::Pending | State::Selected(_) => false,
    });
    (record.bindings, record.signs) = (bindings, signs.into());
    record.is_suspect |= is_surprise;
    is_surprise
}
