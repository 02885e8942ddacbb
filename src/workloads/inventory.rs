//! What each binding's own credentials can read just now, beside what its pods run.

use std::sync::{Arc, atomic::Ordering};

use futures::{StreamExt, stream};

use super::{
    Warmer,
    runnable::{self, Runnable},
    target::{Goal, PolicyChoice, State},
};
use crate::{
    cluster::Binding,
    image::{CacheStatus, Digest, Failure, Reason, Selector},
    proto::BindingStatus,
    resolver::{Answered, Selected, parse_image},
    support::excerpt,
};

/// Each may have to read a Secret.
const CONCURRENCY: usize = 16;

pub struct Entry<'a> {
    pub binding: &'a Binding,
    pub image: Status<Answered<Runnable>>,
    /// What its tag policy prefers, if it has one.
    pub choice: Option<Status<Arc<PolicyChoice>>>,
}

pub enum Status<T> {
    Pending,
    Read(T),
    Failing(Arc<Failure>),
}

impl Entry<'_> {
    pub fn read(&self) -> Option<&Runnable> {
        if let Status::Read(read) = &self.image { Some(&read.value) } else { None }
    }

    pub fn digest(&self) -> Option<&Digest> {
        self.read()?.digest.as_ref()
    }

    pub fn status(&self) -> BindingStatus {
        match (&self.image, &self.choice) {
            (Status::Pending, _) | (_, Some(Status::Pending)) => BindingStatus::Pending,
            (Status::Failing(_), _) => BindingStatus::Failing,
            (Status::Read(read), _) if read.provenance.status == CacheStatus::Stale => {
                BindingStatus::Stale
            }
            (Status::Read(_), _) => BindingStatus::Ready,
        }
    }

    /// Whether the reference names `digest` now, or an index that holds it.
    pub fn names(&self, digest: &Digest) -> bool {
        self.read().is_some_and(|read| read.goes_by(digest))
    }

    /// False while it is unknown what the reference names.
    pub fn is_drift(&self, running: &Digest) -> bool {
        self.digest().is_some() && !self.names(running)
    }

    pub fn has_drifted(&self) -> bool {
        self.binding.running.iter().any(|(digest, _)| self.is_drift(digest))
    }

    /// The policy's choice, unless the reference names it already, or one of the images in its index.
    pub fn newer(&self) -> Option<&Selected> {
        let Some(Status::Read(choice)) = &self.choice else { return None };
        let PolicyChoice { selected, own_entry } = &**choice;
        let is_chosen =
            |digest: &Digest| *digest == selected.digest || own_entry.as_ref() == Some(digest);
        let written = parse_image(&self.binding.slot().image).ok()?;
        let is_current = match written.selector() {
            Selector::Digest(pinned) => is_chosen(pinned),
            Selector::Tag(_) => {
                written.tag() == selected.image.tag() || self.digest().is_some_and(is_chosen)
            }
        };
        if is_current { None } else { Some(selected) }
    }

    /// Why its policy, or another annotation of its workload, could not be applied.
    pub fn policy_failure(&self) -> Option<Failure> {
        if let Some(Status::Failing(failure)) = &self.choice {
            return Some(Failure::clone(failure));
        }
        let key = excerpt(self.binding.stray_annotation()?);
        Some(Reason::InvalidRequest.because(format!(
            "the annotation {key} is misspelt, or names no container of this workload"
        )))
    }
}

impl Warmer {
    /// In the same order. Asks no registry.
    pub async fn entries<'a>(&self, bindings: Vec<&'a Binding>) -> Vec<Entry<'a>> {
        let entries: Vec<_> = bindings.into_iter().map(|binding| self.entry(binding)).collect();
        stream::iter(entries).buffered(CONCURRENCY).collect().await
    }

    async fn entry<'a>(&self, binding: &'a Binding) -> Entry<'a> {
        // Hits never wait, and a whole cluster of them should not hold the thread.
        tokio::task::consume_budget().await;
        let image = Box::pin(self.image_status(binding)).await;
        let choice = Goal::select(binding).and_then(|goal| self.choice_status(&goal, &image));
        Entry { binding, image, choice }
    }

    /// It comes from a grant held now, never from the warmer's memory of one.
    async fn image_status(&self, binding: &Binding) -> Status<Answered<Runnable>> {
        let image = match parse_image(&binding.slot().image) {
            Ok(image) => image,
            Err(failure) => return Status::Failing(Arc::new(failure)),
        };
        let roster = self.roster(&binding.scope().namespace);
        let target = roster.as_ref().and_then(|roster| roster.get(&Goal::pull(binding)));
        let state = target.as_ref().map(|target| target.record.lock().state.clone());
        let (request, is_volume) = (self.request(binding.scope()), binding.slot().is_volume);
        let is_stale = matches!(state, Some(State::Stale));
        let query = runnable::query(&self.resolver, binding.placement(), is_volume);
        let peeked = self.resolver.peek_config(&request, &image, &query, is_stale).await;
        let read = peeked.and_then(|found| {
            found.map(|one| Runnable::of(one, &query, binding.user_rule())).transpose()
        });
        match (read, state) {
            (Ok(Some(read)), _) => Status::Read(read),
            (Err(failure), _) => Status::Failing(Arc::new(failure)),
            (Ok(None), Some(State::Failing { failure, .. })) => Status::Failing(failure),
            (Ok(None), Some(State::Pending) | None) => Status::Pending,
            (Ok(None), Some(_)) => {
                if let Some((roster, target)) = roster.zip(target) {
                    roster.doubt(&target);
                }
                Status::Pending
            }
        }
    }

    /// A choice is remembered, so it is told only while the registry accepts the workload's credentials.
    fn choice_status<T>(
        &self,
        goal: &Goal,
        image: &Status<T>,
    ) -> Option<Status<Arc<PolicyChoice>>> {
        use Reason::{ImageNotFound, PlatformNotFound, RunsAsRoot};

        let target = self.roster(&goal.scope.namespace).and_then(|roster| roster.get(goal));
        match (target.map(|target| target.record.lock().state.clone()), image) {
            (Some(State::Failing { failure, .. }), _) => Some(Status::Failing(failure)),
            (Some(State::Selected(_)), Status::Pending) => None,
            (Some(State::Selected(_)), Status::Failing(failure))
                if !matches!(failure.reason, ImageNotFound | PlatformNotFound | RunsAsRoot) =>
            {
                Some(Status::Failing(failure.clone()))
            }
            (Some(State::Selected(choice)), _) => Some(Status::Read(choice)),
            _ if self.is_running.load(Ordering::Acquire) => Some(Status::Pending),
            _ => {
                let message = "this daemon applies no policy, since it does not warm (--no-warm)";
                Some(Status::Failing(Arc::new(Reason::InvalidRequest.because(message))))
            }
        }
    }
}
