//! `ListTags`, `SelectTag` and `WatchImage`.

mod search;

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::{FutureExt, Stream, StreamExt, TryFutureExt, stream};
use tracing::Instrument;

use super::{
    Api, Call, Caller, Replies,
    call::observed,
    convert::{self, duration, invalid},
};
use crate::{
    image::{Failure, Reason, Tags},
    metrics::Rpc,
    proto,
    registry::Progress,
    resolver::{Answered, PollSchedule, Polled, Selected, list_tags, parse_image, select_tag},
    sync::budget::Reservation,
};

const TAG_BATCH_BYTES: usize = 32 << 10;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
const INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(7 * 24 * 3600);

impl Api {
    pub async fn list_tags(
        &self,
        call: &Call,
        message: proto::ListTagsRequest,
    ) -> Result<Replies<proto::ListTagsResponse>, Failure> {
        let admitted = async {
            let request = self.admit(call, message.identity, message.freshness).await?;
            let repository = convert::repository(&message.repository)?;
            Ok((request, repository, self.open_stream(call)?, tracing::Span::current()))
        };
        let (mut request, repository, place, span) = observed("ListTags", admitted)
            .await
            .inspect_err(|_| call.count_error(Rpc::ListTags))?;
        let progress = request.progress.insert(Progress::default()).clone();
        let reservation = call.memory.account();
        let (call, resolver) = (call.detached(), self.resolver.clone());
        let listing = async move {
            call.counted(Rpc::ListTags, list_tags(&resolver, &request, &repository)).await
        };
        let listing = listing.instrument(span).boxed().shared();
        let report = move |progress: Progress| async move {
            message.report_progress.then_some(())?;
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let listed = progress.load(Ordering::Relaxed) as i64;
            Some((Ok(proto::ListTagsResponse { listed, ..Default::default() }), progress))
        };
        let tags =
            listing.clone().map(move |listed| batches(listed?, reservation)).try_flatten_stream();
        Ok(place.serve(stream::unfold(progress, report).take_until(listing).chain(tags)))
    }

    pub async fn select_tag(
        &self,
        call: &Call,
        message: proto::SelectTagRequest,
    ) -> Result<proto::SelectTagResponse, Failure> {
        let lookup = async {
            let request = self.admit(call, message.identity, message.freshness).await?;
            let name = search::subject(&message.repository, &message.image)?;
            let search = search::of(name, message.policy, message.runners_up)?;
            select_tag(&self.resolver, &request, &request, &search).await
        };
        call.look_up(Rpc::SelectTag, lookup).await.map(Into::into)
    }

    pub async fn watch_image(
        self: &Arc<Self>,
        call: &Call,
        message: proto::WatchImageRequest,
    ) -> Result<Replies<proto::WatchImageResponse>, Failure> {
        let open = async {
            let proto::WatchImageRequest { image, identity, policy, interval } = message;
            self.admit(call, identity.clone(), None).await?;
            let watched = match policy {
                Some(_) => Polled::Policy(search::of(search::name(&image)?, policy, 0)?),
                None => Polled::Image(parse_image(&image)?),
            };
            let interval = duration("interval", interval)?.unwrap_or(DEFAULT_INTERVAL);
            if !INTERVALS.contains(&interval) {
                return Err(invalid("interval must be between one second and seven days"));
            }
            let watch = PollSchedule::new(self.resolver.clone(), watched, interval);
            let (api, caller) = (self.clone(), call.caller.clone());
            let watcher =
                ImageWatcher { api, caller, identity, watch, has_polled: false, sent: None };
            self.until_drain(call, watcher, ImageWatcher::next)
        };
        observed("WatchImage", open).await
    }
}

/// The stream keeps the list for as long as its reader takes, whether or not the cache does.
fn batches(
    listed: Answered<Tags>,
    mut reservation: Reservation,
) -> Result<impl Stream<Item = Result<proto::ListTagsResponse, Failure>>, Failure> {
    let (all, provenance) = convert::parts(listed);
    reservation.try_grow(all.weight())?;
    let listed = all.iter().count() as i64;
    Ok(stream::iter(all.batches(TAG_BATCH_BYTES)).map(move |tags| {
        let _reservation = &reservation;
        Ok(proto::ListTagsResponse { tags, provenance: provenance.clone(), listed })
    }))
}

struct ImageWatcher {
    api: Arc<Api>,
    caller: Caller,
    identity: Option<proto::Identity>,
    watch: PollSchedule,
    has_polled: bool,
    sent: Option<Selected>,
}

impl ImageWatcher {
    async fn next(mut self) -> Result<(proto::WatchImageResponse, Self), Failure> {
        loop {
            if std::mem::replace(&mut self.has_polled, true) {
                self.watch.wait().await;
            }
            let call = Call::poll_by(&self.caller);
            let poll = async {
                let request = self.api.admit(&call, self.identity.clone(), None).await?;
                self.watch.poll(&request).await
            };
            let poll = poll.instrument(tracing::debug_span!("call", rpc = "WatchImage"));
            match call.counted(Rpc::WatchImage, Box::pin(poll)).await {
                Ok(answered) if self.sent.as_ref() != Some(&answered.value.chosen.selected) => {
                    self.sent = Some(answered.value.chosen.selected.clone());
                    return Ok((answered.into(), self));
                }
                Ok(_) => {}
                // The first tag to match may be just what the caller is waiting for.
                Err(Failure { reason, .. })
                    if reason.is_transient() || reason == Reason::NoMatchingTag => {}
                Err(failure) => return Err(failure),
            }
        }
    }
}
