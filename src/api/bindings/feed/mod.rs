//! One `WatchDigests` stream. It takes the bindings that a `WatchBindings` stream would send and
//! those of pods that have ended, and passes on each digest that its reader does not have.
//!
//! Each source is a task, so that a slow reader stops it between look-ups and never within one.

mod departed;
mod sighting;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use departed::DepartureReader;
use parking_lot::Mutex;
use prost::Message;
use sighting::{Sighting, Sightings, can_read};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::sync::DropGuard;

use super::stream::Watcher;
use crate::{
    api::{Api, Call},
    image::{Failure, ImageRef},
    inventory::{FeedCursor, FeedHistory, Inventory, Subscription},
    proto::{self, watch_bindings_response, watch_digests_response::Event},
    support::Key,
    sync::budget::{Reservation, Tenant},
};

/// How sure it is that the binding which a digest comes with can read it. The surest is first.
#[derive(Clone, Hash, PartialEq, Eq, PartialOrd, Ord)]
enum SentAs {
    /// The registry has given it to that binding.
    Named,
    /// Its pods run it, and its credentials open this repository, which may not hold it.
    RunFrom(String),
    Unreadable,
}

impl SentAs {
    fn of(digest: &str, binding: &proto::Binding) -> Self {
        if digest == binding.digest { Self::Named } else { Self::run_by(binding) }
    }

    fn run_by(binding: &proto::Binding) -> Self {
        match binding.image.parse::<ImageRef>() {
            Ok(image) if can_read(binding) => Self::RunFrom(image.repository().as_str().to_owned()),
            _ => Self::Unreadable,
        }
    }
}

type HeldDigests = BTreeMap<(SentAs, String), proto::Binding>;

/// The state of one stream.
pub struct DigestFeed {
    inventory: Arc<Inventory>,
    history: Arc<Mutex<FeedHistory>>,
    sightings: mpsc::Receiver<Result<Sighting, Failure>>,
    messages: VecDeque<proto::WatchDigestsResponse>,
    /// Until `SYNCED`, the digests for which a surer binding may yet come.
    held_back: Option<(HeldDigests, Reservation)>,
    _sources: JoinSet<()>,
    _is_open: DropGuard,
}

impl DigestFeed {
    /// The caller has been authorised for the request's namespace.
    pub fn open(
        api: &Arc<Api>,
        call: &Call,
        request: proto::WatchDigestsRequest,
    ) -> Result<Self, Failure> {
        let workloads = api.workloads()?;
        let cursor = FeedCursor::parse(&request.cursor)?;
        let namespace = request.namespace;
        let filter = request.filter.unwrap_or_default();
        let subscription = Subscription {
            caller: call.tenant,
            request: Key::of(&[namespace.as_bytes(), &filter.encode_to_vec()]),
        };
        let memory = || api.budget.account(Tenant::of(("WatchDigests", call.tenant)));
        let histories = workloads.inventory.feed_histories();
        let resumed = cursor.and_then(|cursor| histories.resume(subscription, cursor));
        let is_reset = cursor.is_some() && resumed.is_none();
        let mut history =
            resumed.unwrap_or_else(|| FeedHistory::new(workloads.cluster.departures(), memory()));
        history.account()?;

        let (sender, sightings) = mpsc::channel(1);
        let departures = DepartureReader {
            log: history.log.clone(),
            inventory: workloads.inventory.clone(),
            caller: call.caller.clone(),
            namespace: namespace.clone(),
            filter: api.filter_of(Some(filter.clone()))?,
            sightings: sender.clone(),
        };
        let watcher = Watcher::new(api.clone(), call, namespace, filter.try_into()?)?;
        let mut sources = JoinSet::new();
        sources.spawn(report_failure(departures.run(history.covered()), sender.clone()));
        sources.spawn(report_failure(follow_bindings(watcher, sender.clone()), sender));

        let (history, is_open) = histories.keep(subscription, history);
        let mut feed = Self {
            inventory: workloads.inventory.clone(),
            history,
            sightings,
            messages: VecDeque::new(),
            held_back: Some((BTreeMap::new(), memory())),
            _sources: sources,
            _is_open: is_open,
        };
        if is_reset {
            feed.queue(bare(Event::Reset));
        }
        Ok(feed)
    }

    pub async fn next(
        mut self: Box<Self>,
    ) -> Result<(proto::WatchDigestsResponse, Box<Self>), Failure> {
        loop {
            if let Some(message) = self.messages.pop_front() {
                return Ok((message, self));
            }
            match self.sightings.recv().await.ok_or_else(Failure::stopping)?? {
                // What its pods run may yet turn out to be part of what it names.
                Sighting::Live(binding) if is_unread(&binding) && self.inventory.is_warmed() => {}
                Sighting::Live(binding) => self.take(&binding, false),
                Sighting::Departed(binding) => self.take(&binding, true),
                Sighting::Synced => self.finish_listing(),
                Sighting::Covered(position) => self.history.lock().cover(position),
                Sighting::Gap => self.queue(bare(Event::Gap)),
            }
            self.history.lock().account()?;
        }
    }

    /// Queues what is new among the digests that `binding` names or runs.
    fn take(&mut self, binding: &proto::Binding, has_ended: bool) {
        let is_named =
            |running: &&proto::RunningImage| !binding.digest.is_empty() && !running.drifted;
        let (named, others): (Vec<_>, Vec<_>) = binding.running.iter().partition(is_named);
        // A pod that has ended counts for what it ran, and not for where its tag has moved since.
        if !binding.digest.is_empty() && (!has_ended || others.is_empty()) {
            self.offer(&binding.digest, binding, has_ended);
        }
        // A runtime may report one platform's manifest, which stays known after the tag has moved.
        for running in named {
            self.history.lock().learn((running.digest.as_str(), &SentAs::Named));
        }
        for running in others {
            self.offer(&running.digest, binding, has_ended);
        }
    }

    fn offer(&mut self, digest: &str, binding: &proto::Binding, has_ended: bool) {
        let sent_as = SentAs::of(digest, binding);
        let is_known = |sent_as: &SentAs| self.history.lock().knows((digest, sent_as));
        if is_known(&SentAs::Named) || is_known(&SentAs::run_by(binding)) {
            self.history.lock().learn((digest, &sent_as));
            return;
        }
        if let Some((held, memory)) = &mut self.held_back
            && sent_as != SentAs::Named
            && !has_ended
        {
            let key = (sent_as.clone(), digest.to_owned());
            if held.contains_key(&key) {
                return;
            }
            if memory.try_grow(super::message::weight(binding)).is_ok() {
                held.insert(key, binding.clone());
                return;
            }
        }
        self.queue(proto::WatchDigestsResponse {
            digest: digest.to_owned(),
            binding: Some(binding.clone()),
            ended: has_ended,
            ..bare(Event::Digest)
        });
        let mut history = self.history.lock();
        history.learn((digest, &sent_as));
        if sent_as != SentAs::Named {
            history.learn((digest, &SentAs::Unreadable));
        }
    }

    fn finish_listing(&mut self) {
        if let Some((held, _memory)) = self.held_back.take() {
            for ((_, digest), binding) in held {
                self.offer(&digest, &binding, false);
            }
        }
        self.queue(bare(Event::Synced));
    }

    fn queue(&mut self, message: proto::WatchDigestsResponse) {
        let cursor = self.history.lock().count_message();
        self.messages.push_back(proto::WatchDigestsResponse { cursor, ..message });
    }
}

/// Returns only with an error.
async fn follow_bindings(watcher: Watcher, sightings: Sightings) -> Result<(), Failure> {
    use watch_bindings_response::Event::{Set, Synced};

    let mut watcher = Box::new(watcher);
    loop {
        let change;
        (change, watcher) = watcher.next().await?;
        let sighting = match (change.event(), change.binding) {
            (Set, Some(binding)) => Sighting::Live(binding),
            (Synced, _) => Sighting::Synced,
            _ => continue,
        };
        sightings.send(Ok(sighting)).await.map_err(|_| Failure::stopping())?;
    }
}

async fn report_failure(source: impl Future<Output = Result<(), Failure>>, sightings: Sightings) {
    if let Err(failure) = source.await {
        _ = sightings.send(Err(failure)).await;
    }
}

fn is_unread(binding: &proto::Binding) -> bool {
    binding.status() == proto::BindingStatus::Pending
        && binding.digest.is_empty()
        && binding.failure.is_none()
}

fn bare(event: Event) -> proto::WatchDigestsResponse {
    proto::WatchDigestsResponse { event: event.into(), ..Default::default() }
}
