//! `ListTags` and `WatchImage`, and what all streams share.
//!
//! A stream does its work only when its reader asks for more, so a slow one queues nothing.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::{FutureExt, Stream, StreamExt, TryFutureExt, stream};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};
use tonic::Status;

use super::{
    Service,
    call::Call,
    convert::{self, duration, invalid},
};
use crate::{
    failure::{Failure, Reason},
    image::Tags,
    metrics::{self, Rpc},
    proto,
    registry::Progress,
    resolver::{Answered, Selected, Watch, Watched, parse_image},
};

const TAG_BATCH_BYTES: usize = 32 << 10;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
const INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(7 * 24 * 3600);

pub type Replies<T> = stream::BoxStream<'static, Result<T, Status>>;

/// A place among `--max-streams`.
pub struct Open(#[expect(dead_code, reason = "held for its drop")] OwnedSemaphorePermit);

impl Open {
    /// Called from a stream's closure, which thereby owns this for the life of the stream.
    fn hold(&self) {}
}

impl Drop for Open {
    fn drop(&mut self) {
        metrics::streams().decrement(1);
    }
}

impl Service {
    pub(super) fn open_stream(&self) -> Result<Open, Failure> {
        let permit = self.streams.clone().try_acquire_owned();
        let permit = permit.map_err(|_| {
            Reason::Overloaded.because("the limit of open streams is reached (--max-streams)")
        })?;
        metrics::streams().increment(1);
        Ok(Open(permit))
    }

    /// Calls `next` until it fails or the daemon drains. Either ends the stream with that error.
    pub(super) fn until_drain<S, T, F>(&self, open: Open, state: S, next: fn(S) -> F) -> Replies<T>
    where
        S: Send + 'static,
        T: Send + 'static,
        F: Future<Output = Result<(T, S), Failure>> + Send + 'static,
    {
        let lifecycle = self.lifecycle.clone();
        let step = move |(state, open): (S, Open)| {
            let draining = lifecycle.draining();
            async move {
                let (reply, state) = tokio::select! {
                    biased;
                    () = draining => Err(Failure::stopping()),
                    result = next(state) => result,
                }?;
                Ok(Some((reply, (state, open))))
            }
        };
        stream::try_unfold((state, open), step).boxed()
    }

    pub(super) async fn tag_stream(
        self: Arc<Self>,
        call: Call,
        message: proto::ListTagsRequest,
    ) -> Result<Replies<proto::ListTagsResponse>, Failure> {
        let admitted = async {
            let request = self.admit(&call, message.identity, message.freshness).await?;
            Ok::<_, Failure>((
                request,
                convert::repository(&message.repository)?,
                self.open_stream()?,
            ))
        };
        let (mut request, repository, open) =
            admitted.await.inspect_err(|_| call.record_error(Rpc::ListTags))?;
        let progress = request.progress.insert(Progress::default()).clone();
        let listing = async move {
            call.counted(Rpc::ListTags, self.resolver.tags(&request, &repository)).await
        }
        .boxed()
        .shared();
        let report = |progress: Progress| async move {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let listed = progress.load(Ordering::Relaxed) as i64;
            Some((Ok(proto::ListTagsResponse { listed, ..Default::default() }), progress))
        };
        let reports = stream::unfold(progress, report).take(if message.report_progress {
            usize::MAX
        } else {
            0
        });
        let tags = listing
            .clone()
            .map(|listed| listed.map(batches).map_err(Status::from))
            .try_flatten_stream();
        Ok(reports.take_until(listing).chain(tags).inspect(move |_| open.hold()).boxed())
    }

    pub(super) async fn image_stream(
        self: Arc<Self>,
        call: Call,
        message: proto::WatchImageRequest,
    ) -> Result<Replies<proto::WatchImageResponse>, Failure> {
        self.admit(&call, message.identity.clone(), None).await?;
        let watched = match message.policy {
            Some(policy) => Watched::Policy(
                convert::repository(&message.image)?,
                convert::policy(Some(policy))?,
            ),
            None => Watched::Image(parse_image(&message.image)?),
        };
        let interval = duration("interval", message.interval)?.unwrap_or(DEFAULT_INTERVAL);
        if !INTERVALS.contains(&interval) {
            return Err(invalid("interval must be between one second and seven days"));
        }
        let watch = Watch::new(self.resolver.clone(), watched, interval);
        let watcher = ImageWatcher {
            service: self.clone(),
            call,
            identity: message.identity,
            watch,
            has_polled: false,
            sent: None,
        };
        Ok(self.until_drain(self.open_stream()?, watcher, ImageWatcher::next))
    }
}

fn batches(listed: Answered<Tags>) -> impl Stream<Item = Result<proto::ListTagsResponse, Status>> {
    let (count, provenance) =
        (listed.value.iter().count() as i64, proto::Provenance::from(listed.provenance));
    stream::iter(listed.value.batches(TAG_BATCH_BYTES)).map(move |tags| {
        Ok(proto::ListTagsResponse { tags, provenance: Some(provenance.clone()), listed: count })
    })
}

struct ImageWatcher {
    service: Arc<Service>,
    call: Call,
    identity: Option<proto::Identity>,
    watch: Watch,
    has_polled: bool,
    sent: Option<Selected>,
}

impl ImageWatcher {
    async fn next(mut self) -> Result<(proto::WatchImageResponse, Self), Failure> {
        loop {
            if std::mem::replace(&mut self.has_polled, true) {
                self.watch.wait().await;
            }
            let call =
                Call { began: Instant::now(), deadline: None, caller: self.call.caller.clone() };
            let poll = async {
                let request = self.service.admit(&call, self.identity.clone(), None).await?;
                self.watch.poll(&request).await
            };
            match call.counted(Rpc::WatchImage, Box::pin(poll)).await {
                Ok(answered) if self.sent.as_ref() != Some(&answered.value) => {
                    self.sent = Some(answered.value.clone());
                    let proto::SelectTagResponse { tag, digest, pinned_reference, provenance } =
                        answered.into();
                    return Ok((
                        proto::WatchImageResponse { tag, digest, pinned_reference, provenance },
                        self,
                    ));
                }
                Ok(_) => {}
                // The first tag to match may be just what the caller is waiting for.
                Err(failure)
                    if failure.reason.is_transient() || failure.reason == Reason::NoMatchingTag => {
                }
                Err(failure) => return Err(failure),
            }
        }
    }
}
