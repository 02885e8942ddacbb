//! What each binding's own credentials can read just now.

use std::sync::Arc;

use futures::{StreamExt, stream};

use super::{Warmer, target::State};
use crate::{
    cluster::Binding,
    model::{Digest, Failure},
    resolver::{Answered, parse_image},
};

/// Each may have to read a Secret.
const CONCURRENCY: usize = 16;

pub enum Status {
    Pending,
    Read(Answered<Digest>),
    Failing(Arc<Failure>),
}

impl Warmer {
    pub async fn statuses(&self, bindings: Vec<Binding>) -> Vec<(Binding, Status)> {
        let with_status = |binding: Binding| async move {
            let status = self.status(&binding).await;
            // Hits never wait, and a whole cluster of them should not hold the thread.
            tokio::task::consume_budget().await;
            (binding, status)
        };
        stream::iter(bindings).map(with_status).buffered(CONCURRENCY).collect().await
    }

    /// The digest comes from a grant held now, never from the warmer's memory of one.
    async fn status(&self, binding: &Binding) -> Status {
        let target = self.target(binding);
        let state = target.as_ref().map(|target| target.state.lock().clone()).unwrap_or_default();
        let peeked = match parse_image(&binding.image) {
            Ok(image) => {
                self.resolver
                    .peek(&self.request(&binding.scope), &image, state == State::Stale)
                    .await
            }
            Err(failure) => Err(failure),
        };
        match (peeked, state) {
            (Ok(Some(_)), State::Failing(failure)) if !is_about_access(&failure) => {
                Status::Failing(failure)
            }
            (Ok(Some(answered)), _) => Status::Read(answered),
            (Err(failure), _) => Status::Failing(Arc::new(failure)),
            (Ok(None), State::Failing(failure)) => Status::Failing(failure),
            (Ok(None), _) => {
                target.inspect(|target| target.nudge.notify_one());
                Status::Pending
            }
        }
    }
}

/// Whether a grant shows that `failure` is over. It does not for an unreadable config, say.
fn is_about_access(failure: &Failure) -> bool {
    use crate::model::Reason::{DigestMismatch, NotAnImage, PlatformNotFound, TooLarge};
    !matches!(failure.reason, DigestMismatch | NotAnImage | PlatformNotFound | TooLarge)
}
