//! Every job, by namespace, kept in step with the bindings.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::RwLock;
use tokio::sync::{Notify, watch};

use super::{
    job::{DigestPrefix, Job, JobKey, JobState, Outcome, Task},
    queue::Class,
    scheduler::Scheduler,
};
use crate::cluster::Binding;

/// How many jobs are renewed together.
const BATCH: usize = 32;

/// The jobs of all namespaces.
#[derive(Default)]
pub struct Jobs {
    namespaces: RwLock<HashMap<Arc<str>, Arc<NamespaceJobs>>>,
    changes: watch::Sender<()>,
    is_complete: AtomicBool,
}

impl Jobs {
    pub fn get(&self, key: &JobKey) -> Option<Arc<Job>> {
        self.namespace(&key.scope.namespace)?.jobs.read().get(key).cloned()
    }

    /// Changes whenever a look-up finds something new, in any namespace.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Changes whenever one does in this namespace.
    pub fn revision(&self, namespace: &str) -> u64 {
        self.namespace(namespace).map_or(0, |jobs| jobs.revision.load(Ordering::Acquire))
    }

    /// Has a job checked soon for a grant or credentials that have gone.
    pub fn recheck(&self, job: &Job) {
        if let Some(jobs) = self.namespace(&job.key.scope.namespace) {
            job.state.lock().needs_recheck = true;
            jobs.recheck_wanted.notify_one();
        }
    }

    /// Tells those who follow the jobs that this one has a new outcome.
    pub(super) fn announce(&self, job: &Job) {
        let Some(jobs) = self.namespace(&job.key.scope.namespace) else { return };
        if job.state.lock().outcome.awaits_credentials() {
            jobs.recheck_wanted.notify_one();
        }
        jobs.revision.fetch_add(1, Ordering::Release);
        self.changes.send_replace(());
    }

    pub(super) fn add_namespace(&self, name: Arc<str>) -> Arc<NamespaceJobs> {
        self.namespaces.write().entry(name).or_default().clone()
    }

    pub(super) fn remove_namespace(&self, name: &str) {
        self.namespaces.write().remove(name);
    }

    pub(super) fn namespaces(&self) -> Vec<Arc<NamespaceJobs>> {
        self.namespaces.read().values().cloned().collect()
    }

    /// Whether each binding of the first lists has its job.
    pub(super) fn is_complete(&self) -> bool {
        self.is_complete.load(Ordering::Acquire)
    }

    pub(super) fn mark_complete(&self) {
        self.is_complete.store(true, Ordering::Release);
    }

    fn namespace(&self, name: &str) -> Option<Arc<NamespaceJobs>> {
        self.namespaces.read().get(name).cloned()
    }
}

/// The jobs of one namespace.
#[derive(Default)]
pub struct NamespaceJobs {
    jobs: RwLock<HashMap<JobKey, Arc<Job>>>,
    /// Says that a job needs a recheck, or has begun to wait for credentials.
    pub recheck_wanted: Notify,
    revision: AtomicU64,
    phases: RandomState,
}

/// What the bindings of one job come to.
#[derive(Default)]
struct Demand {
    bindings: u32,
    touched: u32,
    running: Vec<DigestPrefix>,
}

impl NamespaceJobs {
    pub fn all(&self) -> Vec<Arc<Job>> {
        self.jobs.read().values().cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.jobs.read().len()
    }

    /// Adds and removes jobs to match `bindings`. New ones are queued in `class`, the most
    /// recently touched first.
    pub fn reconcile(
        &self,
        bindings: &[Binding],
        verifies: bool,
        scheduler: &Scheduler,
        class: Class,
    ) {
        let demands = demands(bindings, verifies);
        let mut jobs = self.jobs.write();
        for (_, gone) in jobs.extract_if(|key, _| !demands.contains_key(key)) {
            scheduler.remove(&gone);
        }
        for (key, Demand { bindings, touched, mut running }) in demands {
            running.sort_unstable();
            running.dedup();
            if let Some(job) = jobs.get(&key) {
                let mut state = job.state.lock();
                let is_contradicted = is_contradicted(&state, &running);
                state.must_revalidate |= is_contradicted;
                state.bindings = bindings;
                state.running = running.into();
                drop(state);
                if is_contradicted {
                    scheduler.requeue(job);
                }
                continue;
            }
            // Applying a policy takes many look-ups, so it is not tried from the tiers alone.
            let class = match (class, &key.task) {
                (Class::Load, Task::Select { .. } | Task::Verify) => Class::Backlog,
                _ => class,
            };
            let job = Arc::new(Job {
                key: key.clone(),
                phase: self.phases.hash_one(jobs.len() / BATCH) as u16,
                state: JobState { bindings, running: running.into(), ..JobState::default() }.into(),
            });
            scheduler.add(&job, class, !touched);
            jobs.insert(key, job);
        }
    }
}

fn demands(bindings: &[Binding], verifies: bool) -> HashMap<JobKey, Demand> {
    let mut demands: HashMap<JobKey, Demand> = HashMap::new();
    for binding in bindings.iter().filter(|binding| binding.untracked().is_none()) {
        let demand = demands.entry(JobKey::pull(binding)).or_default();
        // The registry has no say in the status of an image that is never pulled.
        demand.bindings += u32::from(!binding.slot().is_never_pulled);
        demand.touched = demand.touched.max(binding.touched);
        demand.running.extend(binding.running.iter().map(|(digest, _)| DigestPrefix::of(digest)));
        if binding.has_failing_pull {
            demand.running.push(DigestPrefix::CANNOT_PULL);
        }
        if verifies {
            let demand = demands.entry(JobKey::pull(binding).verify()).or_default();
            demand.touched = demand.touched.max(binding.touched);
        }
        if let Some(key) = JobKey::select(binding) {
            demands.insert(key, Demand::default());
        }
    }
    demands
}

/// Whether a pod has newly run something other than the tag was last seen to name, or failed to pull.
fn is_contradicted(state: &JobState, running: &[DigestPrefix]) -> bool {
    let mut new = running.iter().filter(|prefix| state.running.binary_search(prefix).is_err());
    new.any(|prefix| match state.outcome {
        Outcome::Ready { digest, .. } => digest != Some(*prefix),
        Outcome::Failing { .. } | Outcome::Stale => *prefix != DigestPrefix::CANNOT_PULL,
        Outcome::Pending | Outcome::Selected(_) | Outcome::Judged(_) => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::warming::job::ImageLocation;

    fn prefix(digit: &str) -> DigestPrefix {
        DigestPrefix::of(&format!("sha256:{}", digit.repeat(64)).parse().unwrap())
    }

    #[test]
    fn only_a_pod_that_newly_differs_contradicts_a_job() {
        let outcome = Outcome::Ready { location: ImageLocation::Static, digest: Some(prefix("2")) };
        let mut state = JobState { outcome, running: [prefix("1")].into(), ..JobState::default() };
        assert!(!is_contradicted(&state, &[prefix("1"), prefix("2")]));
        assert!(is_contradicted(&state, &[prefix("3")]));
        assert!(is_contradicted(&state, &[DigestPrefix::CANNOT_PULL]));

        state.outcome = Outcome::Stale;
        assert!(!is_contradicted(&state, &[DigestPrefix::CANNOT_PULL]));
        assert!(is_contradicted(&state, &[prefix("2")]));
    }
}
