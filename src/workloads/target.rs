//! One thing to keep warm for one scope, and what is known of it. Equal bindings share one.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::queue::{Route, Spot};
use crate::{
    cache::GrantHandle,
    cluster::{Binding, PolicyText},
    credentials::{PodScope, Subject},
    image::{
        Digest, Failure, ImageRef, Reason,
        pod::{Placement, UserRule},
    },
    resolver::Selected,
    support::Key,
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Goal {
    pub scope: Arc<PodScope>,
    /// As written. Parsed at each use, which is cheaper than keeping both forms.
    pub image: Arc<str>,
    pub task: Task,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Task {
    Pull { placement: Placement, is_volume: bool, user: UserRule },
    Select(Arc<PolicyText>),
}

impl Goal {
    pub fn pull(binding: &Binding) -> Self {
        let (placement, is_volume) = (binding.placement().clone(), binding.slot().is_volume);
        Self::of(binding, Task::Pull { placement, is_volume, user: binding.user_rule() })
    }

    pub fn select(binding: &Binding) -> Option<Self> {
        Some(Self::of(binding, Task::Select(binding.slot().policy.clone()?)))
    }

    pub fn image(&self) -> Option<ImageRef> {
        self.image.parse().ok()
    }

    /// What an invalidation would have to cover.
    pub fn subject(&self, image: &ImageRef) -> Subject {
        match self.task {
            Task::Pull { .. } => Subject::Manifest(image.selector().clone()),
            Task::Select(_) => Subject::Tags,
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

pub struct Target {
    pub goal: Goal,
    /// Sets when it is renewed. Some of a namespace's targets share one, and so a read of its Secrets.
    pub phase: u16,
    pub record: Mutex<Record>,
}

#[derive(Default)]
pub struct Record {
    pub state: State,
    pub place: Place,
    /// When the last look-up began.
    pub tried_at: Option<Instant>,
    /// In a row.
    pub failures: u8,
    /// How many bindings it stands for.
    pub bindings: u32,
    /// What its pods were last seen to run.
    pub signs: Box<[Sign]>,
    /// A pod has shown that the cached answer may be out of date.
    pub is_suspect: bool,
    /// Its grant or its credentials may have gone.
    pub is_doubted: bool,
}

#[derive(Clone, Default)]
pub enum State {
    #[default]
    Pending,
    Ready {
        held: Held,
        named: Option<Sign>,
    },
    Selected(Arc<PolicyChoice>),
    /// The registry is down, and the last grant stands in.
    Stale,
    Failing {
        failure: Arc<Failure>,
        /// The version of those that failed.
        credentials: Option<Key>,
    },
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
pub enum Held {
    Static,
    Cached {
        proved: Instant,
        grant_handle: GrantHandle,
    },
    /// The cache did not keep it.
    Lost,
}

impl State {
    /// Whether other credentials might end it, so that they are worth looking out for.
    pub fn awaits_credentials(&self) -> bool {
        use Reason::{InvalidReference, InvalidRequest, Overloaded, RegistryUnavailable};
        matches!(self, Self::Failing { failure, .. } if !matches!(
            failure.reason,
            InvalidReference | InvalidRequest | Overloaded | RegistryUnavailable
        ))
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Place {
    Asleep(Instant),
    Queued(Spot),
    Running {
        /// Something changed that this look-up may have missed.
        again: bool,
    },
    /// Not yet on the agenda, or no longer.
    #[default]
    Nowhere,
}

/// Enough of a digest to notice that it changed. No answer rests on it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sign([u8; 8]);

impl Sign {
    pub const CANNOT_PULL: Self = Self([0; 8]);

    pub fn of(digest: &Digest) -> Self {
        Self(digest.hash().first_chunk().copied().unwrap_or_default())
    }
}
