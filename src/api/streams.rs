//! What all streams share. A stream works only when its reader asks for more, so a slow one queues nothing.

use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::{Api, Call, limit::CallPermit, report};
use crate::{image::Failure, metrics};

/// The replies of a streaming call. An error is the last.
pub type Replies<T> = stream::BoxStream<'static, Result<T, Failure>>;

/// One stream's part of `--max-streams`.
pub struct StreamPermit(#[expect(dead_code, reason = "held for its drop")] CallPermit);

impl StreamPermit {
    /// Holds the permit for the life of `replies`, and reports their failure.
    pub fn serve<T>(
        self,
        replies: impl Stream<Item = Result<T, Failure>> + Send + 'static,
    ) -> Replies<T> {
        Box::pin(replies.inspect_err(move |failure| {
            let _permit = &self;
            report(failure);
        }))
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        metrics::streams().decrement(1);
    }
}

impl Api {
    pub(super) fn open_stream(&self, call: &Call) -> Result<StreamPermit, Failure> {
        let permit = self.streams.acquire(call.tenant)?;
        metrics::streams().increment(1);
        Ok(StreamPermit(permit))
    }

    /// Calls `next` until it fails or the daemon drains. Either ends the stream with that error.
    pub(super) fn until_drain<S, T, F>(
        &self,
        call: &Call,
        state: S,
        next: fn(S) -> F,
    ) -> Result<Replies<T>, Failure>
    where
        S: Send + 'static,
        T: Send + 'static,
        F: Future<Output = Result<(T, S), Failure>> + Send + 'static,
    {
        let lifecycle = self.lifecycle.clone();
        let step = move |state| {
            let draining = lifecycle.draining();
            async move {
                tokio::select! {
                    biased;
                    () = draining => Err(Failure::stopping()),
                    result = next(state) => result.map(Some),
                }
            }
        };
        Ok(self.open_stream(call)?.serve(stream::try_unfold(state, step).boxed()))
    }
}
