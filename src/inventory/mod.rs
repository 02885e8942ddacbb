//! What has become of each binding: what its own credentials can read just now, beside what its
//! pods run. It asks no registry, but for a pod that has ended.

mod departed;
mod description;
mod digests;
mod entry;
mod export;
mod feed_history;
mod filter;
mod runnable;
mod snapshot;
mod verification;

use std::{sync::Arc, time::Duration};

use description::Description;
pub use digests::{KnownDigests, ShortHash};
pub use entry::{BindingState, Status};
pub use export::Exporter;
use feed_history::FeedHistories;
pub use feed_history::{FeedCursor, FeedHistory, Subscription};
pub use filter::InventoryFilter;
use futures::{StreamExt, stream};
use runnable::Runnable;
pub use snapshot::{Diff, Snapshot};
use tokio::sync::watch;

use crate::{
    cluster::{Binding, Cluster},
    image::{CacheStatus, Failure, Reason, pod::runs_anywhere},
    resolver::{Answered, parse_image},
    sync::{
        Capacity, FairQueue, Priority, WeakMap,
        budget::{Budget, Exhausted, Tenant},
    },
    warming::{JobKey, Outcome, PolicyChoice, Warmer, platform_names},
};

/// How many entries are made at once. Each may have to read a Secret.
const CONCURRENCY: usize = 16;
/// How many readers may have entries made at once, in all and of one namespace. Nobody reserves the
/// memory for that work, and it must leave CPU for admission.
const READERS: Capacity = Capacity::new(16, 1);
/// For how long a snapshot that did not fit is taken to be as large as it was.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(10);
const MAX_REFUSED_SNAPSHOTS: u64 = 10_000;
/// Each of a workload's containers is compared with this many, which bounds the work for a huge one.
const MAX_CONTAINERS_COMPARED: usize = 32;

/// Joins the cluster's bindings with the cache and with warming's jobs.
pub struct Inventory {
    cluster: Arc<Cluster>,
    warmer: Arc<Warmer>,
    budget: Arc<Budget>,
    /// By namespace and the revision of its workloads.
    snapshots: WeakMap<(Arc<str>, u64), Snapshot>,
    /// The bytes of each namespace's snapshot that did not fit, so that it is not made again in vain.
    refused_snapshots: moka::sync::Cache<Arc<str>, usize>,
    readers: Arc<FairQueue<Tenant>>,
    feed_histories: FeedHistories,
}

/// Changes whenever a namespace's workloads do, or what warming has found for them.
#[derive(Clone, Copy, PartialEq)]
pub struct Generation {
    workloads: u64,
    jobs: u64,
}

impl Inventory {
    pub fn new(cluster: Arc<Cluster>, warmer: Arc<Warmer>, budget: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            warmer,
            budget,
            snapshots: WeakMap::default(),
            refused_snapshots: moka::sync::Cache::builder()
                .max_capacity(MAX_REFUSED_SNAPSHOTS)
                .time_to_live(REFUSAL_LIFETIME)
                .build(),
            readers: Arc::new(FairQueue::new(READERS)),
            feed_histories: FeedHistories::default(),
        })
    }

    pub fn feed_histories(&self) -> &FeedHistories {
        &self.feed_histories
    }

    /// One of these changes whenever the version of any namespace does.
    pub fn changes(&self) -> [watch::Receiver<()>; 2] {
        [self.cluster.changes(), self.warmer.jobs().changes()]
    }

    pub fn version(&self, namespace: &str) -> Generation {
        Generation {
            workloads: self.cluster.revision(namespace).workloads,
            jobs: self.warmer.jobs().revision(namespace),
        }
    }

    /// A namespace's bindings, no older than `version`. The first to ask pays for their memory.
    pub fn snapshot(
        &self,
        namespace: &Arc<str>,
        version: Generation,
        tenant: Tenant,
    ) -> Result<Arc<Snapshot>, Exhausted> {
        self.snapshots.try_get((namespace.clone(), version.workloads), || {
            let mut memory = self.budget.account(tenant);
            memory.try_grow(self.refused_snapshots.get(namespace).unwrap_or(0))?;
            memory.shrink_to(0);
            let bindings = self.cluster.bindings(namespace);
            let bytes = bindings.iter().map(Binding::weight).sum();
            let fits = memory.try_grow(bytes);
            fits.inspect_err(|_| self.refused_snapshots.insert(namespace.clone(), bytes))?;
            Ok(Snapshot::new(bindings, memory))
        })
    }

    pub fn report_metrics(&self) {
        self.warmer.report_metrics();
    }

    /// In the same order. They are of one namespace, which waits for its turn.
    pub async fn entries<'a>(&self, bindings: Vec<&'a Binding>) -> Vec<BindingState<'a>> {
        let Some(first) = bindings.first() else { return Vec::new() };
        let tenant = Tenant::of(&first.scope().namespace);
        let _turn = self.readers.acquire(tenant, Priority::Foreground).await;
        let entries: Vec<_> = bindings.into_iter().map(|binding| self.entry(binding)).collect();
        stream::iter(entries).buffered(CONCURRENCY).collect().await
    }

    async fn entry<'a>(&self, binding: &'a Binding) -> BindingState<'a> {
        // Hits never wait, and a whole cluster of them should not hold the thread.
        tokio::task::consume_budget().await;
        let mut description = None;
        let mut image = Box::pin(self.image_status(binding, &mut description)).await;
        let choice = JobKey::select(binding).and_then(|key| self.choice_status(&key, &image));
        let verification = verification::status(&self.warmer, binding, &image);
        if let Some(status) = kubelets_word(binding, &image) {
            image = status;
            description = None;
        }
        BindingState { verification, binding, image, description, choice }
    }

    /// It comes from a grant held now, never from a job's memory of one.
    async fn image_status(
        &self,
        binding: &Binding,
        description: &mut Option<Description>,
    ) -> Status<Answered<Runnable>> {
        if let Some(failure) = binding.untracked() {
            return Status::Failing(Arc::new(failure));
        }
        let image = match parse_image(&binding.slot().image) {
            Ok(image) => image,
            Err(failure) => return Status::Failing(Arc::new(failure)),
        };
        let job = self.warmer.jobs().get(&JobKey::pull(binding));
        let outcome = job.as_ref().map(|job| job.outcome()).unwrap_or_default();
        let is_stale = matches!(outcome, Outcome::Stale);
        let reader = self.warmer.reader();
        let query = reader.query(binding.placement(), binding.slot().is_volume);
        let peeked = reader.peek(binding.scope(), &image, &query, is_stale).await;
        let read = peeked.and_then(|found| {
            *description = found.as_ref().map(|one| Description::of(&one.value, binding));
            let nodes = reader.nodes();
            found.map(|one| Runnable::of(one, &nodes, &query, &image, binding)).transpose()
        });
        match (read, outcome) {
            (Ok(Some(read)), _) => match self.check_shared_platform(binding, &read.value).await {
                Ok(()) => Status::Read(read),
                Err(failure) => Status::Failing(Arc::new(failure)),
            },
            (Err(failure), _) => Status::Failing(Arc::new(failure)),
            (Ok(None), Outcome::Failing { failure, .. }) => Status::Failing(failure),
            (Ok(None), Outcome::Pending) => Status::Pending,
            (Ok(None), _) => {
                if let Some(job) = job {
                    self.warmer.jobs().recheck(&job);
                }
                Status::Pending
            }
        }
    }

    /// Fails if the workload's other containers leave this one no node to run on.
    async fn check_shared_platform(
        &self,
        binding: &Binding,
        own: &Runnable,
    ) -> Result<(), Failure> {
        let Some(own) = own.only_on.as_ref().filter(|_| !binding.slot().is_volume) else {
            return Ok(());
        };
        let reader = self.warmer.reader();
        let query = reader.query(binding.placement(), false);
        let mut shared = own.clone();
        let others =
            binding.all_slots().iter().filter(|slot| !slot.is_volume && !slot.is_never_pulled);
        for other in others.take(MAX_CONTAINERS_COMPARED) {
            let Ok(image) = parse_image(&other.image) else { continue };
            // One that cannot be read, or runs nowhere, fails by itself.
            if let Ok(Some(read)) = reader.peek(binding.scope(), &image, &query, false).await
                && !read.value.runs_on.is_empty()
                && !runs_anywhere(&read.value, other.overrides)
            {
                shared.retain(|node| read.value.runs_on.contains(node));
            }
        }
        if !shared.is_empty() {
            return Ok(());
        }
        Err(Reason::PlatformNotFound.because(format!(
            "the workload's images share no platform; this one runs on {}",
            platform_names(own)
        )))
    }

    /// A choice is remembered, so it is told only while the registry accepts the workload's credentials.
    fn choice_status<T>(
        &self,
        key: &JobKey,
        image: &Status<T>,
    ) -> Option<Status<Arc<PolicyChoice>>> {
        use Reason::{ImageNotFound, InvalidRequest, NotAnImage, PlatformNotFound, RunsAsRoot};

        let outcome = self.warmer.jobs().get(key).map(|job| job.outcome()).unwrap_or_default();
        match (outcome, image) {
            (Outcome::Failing { failure, .. }, _) => Some(Status::Failing(failure)),
            (Outcome::Selected(_), Status::Pending) => None,
            (Outcome::Selected(_), Status::Failing(failure))
                if !matches!(
                    failure.reason,
                    ImageNotFound | InvalidRequest | NotAnImage | PlatformNotFound | RunsAsRoot
                ) =>
            {
                Some(Status::Failing(failure.clone()))
            }
            (Outcome::Selected(choice), _) => Some(Status::Read(choice)),
            _ if self.warmer.is_running() => Some(Status::Pending),
            _ => {
                let message = "this daemon applies no policy, since it does not warm (--no-warm)";
                Some(Status::Failing(Arc::new(Reason::InvalidRequest.because(message))))
            }
        }
    }
}

/// The status of an image that is never pulled, in place of what was `read`. The registry may have
/// anything under its name, so only the operator's static entry stands.
fn kubelets_word<T>(binding: &Binding, read: &Status<Answered<T>>) -> Option<Status<Answered<T>>> {
    match read {
        _ if !binding.slot().is_never_pulled => None,
        _ if binding.has_failing_pull => {
            let message =
                "the pull policy is Never, and a kubelet says that its node lacks the image";
            Some(Status::Failing(Arc::new(Reason::ImageNotFound.because(message))))
        }
        Status::Read(read) if read.provenance.status == CacheStatus::Static => None,
        Status::Failing(failure) if failure.reason == Reason::InvalidReference => None,
        _ => Some(Status::Pending),
    }
}
