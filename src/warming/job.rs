//! One thing to keep warm for one scope, and what is known of it. Equal bindings share one job.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::queue::{Queued, Route};
use crate::{
    cache::GrantHandle,
    cluster::{Binding, PolicyText},
    credentials::{PodScope, Subject},
    image::{
        Digest, Failure, ImageRef, Reason,
        pod::{Placement, UserRule},
    },
    resolver::Selected,
    signatures::Verification,
    support::Key,
};

/// What a job is to do, and with whose credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct JobKey {
    pub scope: Arc<PodScope>,
    /// As written. Parsed at each use, which is cheaper than keeping both forms.
    pub image: Arc<str>,
    pub task: Task,
}

/// What to do with an image reference.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Task {
    /// Read the image as a pod with these settings would need it.
    Pull { placement: Placement, is_volume: bool, user: UserRule },
    /// Apply a tag policy to its repository, for a pod with these settings.
    Select { policy: Arc<PolicyText>, placement: Placement, is_volume: bool },
    /// Apply the trust policy to it. Without one there is no such job.
    Verify,
}

impl JobKey {
    pub fn pull(binding: &Binding) -> Self {
        let task = Task::Pull {
            placement: binding.placement().clone(),
            is_volume: binding.slot().is_volume,
            user: binding.user_rule(),
        };
        Self::of(binding, task)
    }

    /// `None` if the binding has no tag policy.
    pub fn select(binding: &Binding) -> Option<Self> {
        let task = Task::Select {
            policy: binding.slot().policy.clone().filter(|policy| !policy.is_exemption())?,
            placement: binding.placement().clone(),
            is_volume: binding.slot().is_volume,
        };
        Some(Self::of(binding, task))
    }

    /// For the same image and credentials as this one.
    pub fn verify(self) -> Self {
        Self { task: Task::Verify, ..self }
    }

    pub fn image(&self) -> Option<ImageRef> {
        self.image.parse().ok()
    }

    /// What an invalidation would have to cover.
    pub fn subject(&self, image: &ImageRef) -> Subject {
        match self.task {
            Task::Pull { .. } | Task::Verify => Subject::Manifest(image.selector().clone()),
            Task::Select { .. } => Subject::Tags,
        }
    }

    pub fn route(&self) -> Route {
        let registry = self.image().map(|image| image.repository().registry().to_ascii_lowercase());
        Route {
            registry: registry.unwrap_or_default().into(),
            namespace: self.scope.namespace.as_str().into(),
        }
    }

    fn of(binding: &Binding, task: Task) -> Self {
        Self { scope: binding.scope().clone(), image: binding.slot().image.clone(), task }
    }
}

/// A look-up that is repeated for as long as some binding needs it.
pub struct Job {
    pub key: JobKey,
    /// Sets when it is renewed. Some of a namespace's jobs share one, and so a read of its Secrets.
    pub phase: u16,
    pub state: Mutex<JobState>,
}

impl Job {
    pub fn outcome(&self) -> Outcome {
        self.state.lock().outcome.clone()
    }
}

/// The parts of a job that change.
#[derive(Default)]
pub struct JobState {
    pub outcome: Outcome,
    pub stage: Stage,
    /// When the last look-up began.
    pub tried_at: Option<Instant>,
    /// In a row.
    pub failures: u8,
    /// How many bindings it stands for.
    pub bindings: u32,
    /// What its pods were last seen to run, in order.
    pub running: Box<[DigestPrefix]>,
    /// A pod has shown that the cached answer may be out of date.
    pub must_revalidate: bool,
    /// Its grant or its credentials may have gone.
    pub needs_recheck: bool,
}

/// What a job's last look-up found.
#[derive(Clone, Default)]
pub enum Outcome {
    /// It has had none yet.
    #[default]
    Pending,
    Ready {
        location: ImageLocation,
        digest: Option<DigestPrefix>,
    },
    Selected(Arc<PolicyChoice>),
    /// What the trust policy makes of this digest.
    Judged(Arc<(Digest, Verification)>),
    /// The registry is down, and the last grant stands in.
    Stale,
    Failing {
        failure: Arc<Failure>,
        /// The version of those that failed.
        credentials: Option<Key>,
    },
}

impl Outcome {
    /// Whether other credentials might end it, so that they are worth looking out for.
    pub fn awaits_credentials(&self) -> bool {
        use Reason::{InvalidReference, InvalidRequest, Overloaded, RegistryUnavailable};
        matches!(self, Self::Failing { failure, .. } if !matches!(
            failure.reason,
            InvalidReference | InvalidRequest | Overloaded | RegistryUnavailable
        ))
    }
}

/// What a tag policy prefers.
#[derive(PartialEq)]
pub struct PolicyChoice {
    pub selected: Selected,
    /// The digest of the workload's own image, if the chosen index lists it.
    pub own_entry: Option<Digest>,
}

/// Where an image that was read is to be found.
#[derive(Clone)]
pub enum ImageLocation {
    Static,
    Cached {
        proved: Instant,
        handle: GrantHandle,
    },
    /// The cache did not keep it.
    Lost,
}

/// Where a job is in the scheduler.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stage {
    /// Not yet added, or removed.
    #[default]
    Unscheduled,
    /// Until it is due.
    Sleeping(Instant),
    Queued(Queued),
    Running {
        /// Something changed that this look-up may have missed.
        again: bool,
    },
}

/// Enough of a digest to notice that it changed. No answer rests on it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DigestPrefix([u8; 8]);

impl DigestPrefix {
    /// Stands for a pod that runs nothing, because its node cannot pull the image.
    pub const CANNOT_PULL: Self = Self([0; 8]);

    pub fn of(digest: &Digest) -> Self {
        Self(digest.hash().first_chunk().copied().unwrap_or_default())
    }
}
