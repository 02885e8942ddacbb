//! From bindings to the digests to scan, each with the bindings that use it.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{
        Notify,
        mpsc::{self, UnboundedSender},
    },
    time::{Instant, sleep},
};

use super::runner::Runner;
use crate::{
    cli::{
        Error, bindings, follow::follow, images::BindingQuery, output, render, session::ApiClient,
    },
    image::{Digest, ImageRef, Reason, Selector},
    proto::{
        Binding, BindingFilter, BindingStatus, WatchBindingsRequest, WatchBindingsResponse,
        WatchDigestsRequest, WatchDigestsResponse, watch_bindings_response, watch_digests_response,
    },
};

/// The least time between two lists. Listing takes at most a fifth of the time.
const RELIST_INTERVAL: Duration = Duration::from_secs(1);

/// A digest, and the bindings that name or run it.
pub type UsedDigest = (Digest, Vec<Binding>);

/// Finds what there is to scan.
pub struct Targets<'a> {
    pub session: &'a ApiClient,
    pub query: &'a BindingQuery,
    pub runner: &'a Runner,
    /// Each digest with each path that it was offered by, and the reason for which that binding was
    /// failing. Another path may read what one could not, and so may the same once it is mended.
    pub offered: HashSet<(Digest, String, Option<String>)>,
}

impl Targets<'_> {
    /// The digests that are new among `bindings`, in the order in which they first appear.
    pub async fn among(&mut self, bindings: Vec<Binding>) -> Result<Vec<UsedDigest>, Error> {
        let mut found: Vec<UsedDigest> = Vec::new();
        let mut positions = HashMap::new();
        for binding in bindings {
            for digest in self.digests_of(&binding).await? {
                let position = *positions.entry(digest.clone()).or_insert(found.len());
                match found.get_mut(position) {
                    Some((_, users)) => users.push(binding.clone()),
                    None => found.push((digest, vec![binding.clone()])),
                }
            }
        }
        found.retain(|(digest, users)| self.offer(digest, users));
        Ok(found)
    }

    /// Sends each new digest, until the daemon refuses the stream.
    pub async fn follow(self, scans: UnboundedSender<UsedDigest>) -> Result<(), Error> {
        if self.query.is_narrowed_here() {
            self.follow_lists(scans).await
        } else {
            self.follow_feed(scans).await
        }
    }

    /// The feed tells of pods that come and go between two looks. But it tells of each digest once,
    /// and of no failure, so the bindings are followed too: any of them may be the one that can read.
    async fn follow_feed(mut self, scans: UnboundedSender<UsedDigest>) -> Result<(), Error> {
        let (sender, mut seen) = mpsc::unbounded_channel();
        let (session, query) = (self.session, self.query);
        let feed = read_feed(session, query, |digest, binding| {
            _ = sender.send((Some(digest), binding));
        });
        let changes = read_bindings(session, query, |change| {
            if change.event() == watch_bindings_response::Event::Set
                && let Some(binding) = change.binding
                && binding.status() != BindingStatus::Pending
            {
                _ = sender.send((None, binding));
            }
        });
        let pass_on = async {
            while let Some((fed, binding)) = seen.recv().await {
                let digests = match fed {
                    Some(digest) => vec![digest],
                    None => self.digests_of(&binding).await?,
                };
                for digest in digests {
                    if let Some(used) = self.with_all_users(digest, binding.clone()).await {
                        _ = scans.send(used);
                    }
                }
            }
            Ok(())
        };
        tokio::select! {
            result = feed => result,
            result = changes => result,
            result = pass_on => result,
        }
    }

    /// For a choice that the daemon cannot make, it lists again after each change. The feed would
    /// tell of a digest only once, perhaps for a binding that is not chosen.
    async fn follow_lists(mut self, scans: UnboundedSender<UsedDigest>) -> Result<(), Error> {
        let (session, query) = (self.session, self.query);
        let changed = Notify::new();
        let watch = read_bindings(session, query, |_| changed.notify_one());
        let relist = async {
            loop {
                changed.notified().await;
                let began = Instant::now();
                match query.list(session, Duration::ZERO).await {
                    Ok(list) => {
                        let new = self.among(list.bindings).await?;
                        new.into_iter().for_each(|used| _ = scans.send(used));
                    }
                    // The workload may come back, and a daemon that does sends every binding again.
                    Err(Error::Call(status)) => self.runner.miss(status.message()),
                    Err(error) => return Err(error),
                }
                sleep(RELIST_INTERVAL.max(began.elapsed() * 4)).await;
            }
        };
        tokio::select! {
            result = watch => result,
            result = relist => result,
        }
    }

    /// A stream gives only one of a digest's bindings, whose workload may be gone by now.
    async fn with_all_users(&mut self, digest: Digest, first: Binding) -> Option<UsedDigest> {
        let is_wanted = self.query.digest().is_none_or(|only| only == digest)
            && !self.runner.has_scanned(&digest);
        if !is_wanted || !self.offer(&digest, std::slice::from_ref(&first)) {
            return None;
        }
        let filter = BindingFilter { digest: digest.to_string(), ..self.query.filter.clone() };
        let listed = self.session.bindings(&self.query.namespace, Some(filter)).await;
        let mut users = listed.map(|list| list.bindings).unwrap_or_default();
        self.offer(&digest, &users);
        if users.iter().all(|user| user.workload != first.workload) {
            users.insert(0, first);
        }
        Some((digest, users))
    }

    /// Whether any of `users` has yet to be tried for `digest`.
    fn offer(&mut self, digest: &Digest, users: &[Binding]) -> bool {
        let known = self.offered.len();
        self.offered.extend(users.iter().map(|user| {
            let reason = user.failure.as_ref().map(|failure| failure.reason.clone());
            (digest.clone(), user.proxy_path.clone(), reason)
        }));
        self.offered.len() > known
    }

    async fn digests_of(&self, binding: &Binding) -> Result<Vec<Digest>, Error> {
        if let Some(only) = self.query.digest() {
            return Ok(vec![only]);
        }
        let mut digests = Vec::from_iter(self.named_by(binding).await?);
        // As in the feed, an index stands for its platforms, whichever of the two a node reports.
        let others = binding.running.iter().filter(|one| one.drifted || binding.digest.is_empty());
        for running in others.filter_map(|one| one.digest.parse().ok()) {
            if !digests.contains(&running) {
                digests.push(running);
            }
        }
        Ok(digests)
    }

    /// `None`, after a warning, if it is unknown what the binding's reference names.
    async fn named_by(&self, binding: &Binding) -> Result<Option<Digest>, Error> {
        if let Ok(digest) = binding.digest.parse() {
            return Ok(Some(digest));
        }
        let image = binding.image.parse::<ImageRef>().ok();
        let reason = binding.failure.as_ref().and_then(|failure| Reason::named(&failure.reason));
        let mut failure = binding.failure.clone();
        match (image.as_ref().map(ImageRef::selector), reason) {
            (Some(Selector::Digest(pinned)), _) => return Ok(Some(pinned.clone())),
            // An image that no pod could start may still be there to read.
            (Some(tag), Some(reason)) if !is_unreadable(reason) => {
                match self.runner.endpoint.find(&binding.proxy_path, tag).await? {
                    Ok(digest) => return Ok(Some(digest)),
                    Err(unread) => failure = Some(unread.into()),
                }
            }
            _ => {}
        }
        let cause = match &failure {
            Some(failure) => render::describe(failure),
            // The list has a warning for those, and a watch sends them again.
            None if binding.status() == BindingStatus::Pending => return Ok(None),
            None if binding.never_pulled => "it is never pulled".to_owned(),
            None => "its static entry states no digest".to_owned(),
        };
        let namespace = bindings::namespace(binding);
        let workload = bindings::workload(binding);
        let container = bindings::container(binding);
        let name = format!("{namespace}/{workload}, {container},");
        if binding.running.is_empty() {
            self.runner.miss(&format!("{name} could not be scanned: {cause}"));
        } else if reason == Some(Reason::ImageNotFound) {
            // The tag names nothing, so nothing is left out.
            self.runner.warn(&format!("{name} is scanned only as its pods run it: {cause}"));
        } else {
            self.runner.miss(&format!("{name} has a tag that could not be scanned: {cause}"));
        }
        Ok(None)
    }
}

/// Whether the registry would not give the image, so that asking again at once is no use.
fn is_unreadable(reason: Reason) -> bool {
    reason.is_transient() || matches!(reason, Reason::CredentialsRejected | Reason::ImageNotFound)
}

async fn read_bindings(
    session: &ApiClient,
    query: &BindingQuery,
    on_change: impl Fn(WatchBindingsResponse),
) -> Result<(), Error> {
    let message = WatchBindingsRequest {
        namespace: query.namespace.clone(),
        filter: Some(query.filter.clone()),
    };
    let open = async || {
        let request = session.request(message.clone())?;
        Ok(session.client.clone().watch_bindings(request).await?.into_inner())
    };
    follow(session, open, |change: WatchBindingsResponse| {
        on_change(change);
        Ok(())
    })
    .await
}

/// Resumes after its last message whenever the stream breaks.
async fn read_feed(
    session: &ApiClient,
    query: &BindingQuery,
    on_digest: impl Fn(Digest, Binding),
) -> Result<(), Error> {
    let cursor = Mutex::new(String::new());
    let open = async || {
        let request = session.request(WatchDigestsRequest {
            namespace: query.namespace.clone(),
            filter: Some(query.filter.clone()),
            cursor: cursor.lock().clone(),
        })?;
        Ok(session.client.clone().watch_digests(request).await?.into_inner())
    };
    follow(session, open, |message: WatchDigestsResponse| {
        if message.event() == watch_digests_response::Event::Gap {
            output::note("warning", "the images of some short-lived pods may have been missed");
        }
        *cursor.lock() = message.cursor;
        if let (Ok(digest), Some(binding)) = (message.digest.parse(), message.binding) {
            on_digest(digest, binding);
        }
        Ok(())
    })
    .await
}
