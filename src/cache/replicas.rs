//! Tells the other replicas of each invalidation, over their gRPC listener.
//!
//! A message is sealed with the cache key, as Valkey's notices are, so only a replica can write or
//! read one. It travels in a header, so a stranger's body is never read. A replica sends only the
//! invalidations that began with it, so none can loop.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::join_all;
use http::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    net::lookup_host,
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use super::{
    invalidation::{Invalidation, InvalidationTimes},
    tier::{Event, Seal},
};
use crate::support::{
    Moment, Secret, root_cause,
    tls::{self, Roots},
};

pub const PATH: &str = "/replicas/invalidations";
pub const HEADER: &str = "imgmeta-invalidations";

/// For finding the replicas, and again for telling them.
const TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// These fit in the 16 KiB of headers that the listener takes.
const INVALIDATIONS_PER_MESSAGE: usize = 16;
/// A message dated further than this from its receiver's clock may be a replay.
const MAX_SKEW: Duration = Duration::from_secs(60);
const REFUSED: &str = "it refuses the message: it needs --replicas, the same --cache-key-file and \
                       a clock within a minute of this one";

/// Where the replicas are.
pub struct Settings {
    /// Each is a `HOST:PORT`, and stands for all of its addresses. This daemon may be among them.
    pub names: Vec<String>,
    pub uses_tls: bool,
    /// After this long, every grant that an invalidation covers has lapsed by itself.
    pub ttl: Duration,
}

/// The other replicas, and what they are to be told.
pub struct Replicas {
    settings: Settings,
    client: reqwest::Client,
    seal: Seal,
    /// By which this daemon knows its own messages.
    id: u64,
    outbox: Mutex<InvalidationTimes>,
    wake: Notify,
    /// When the last finished attempt to tell everyone began.
    attempted: watch::Sender<Option<Instant>>,
}

#[derive(Deserialize, Serialize)]
struct Message {
    sender: u64,
    /// Each with its age, so that the two clocks need not agree.
    invalidations: Vec<(Invalidation, Duration)>,
}

/// How far one replica has been told.
#[derive(Default)]
struct Delivery {
    told_until: Option<Instant>,
    is_failing: bool,
}

impl Replicas {
    pub fn new(settings: Settings, key: &Secret) -> Result<Arc<Self>, String> {
        // A pod's address is in no certificate. The seal protects the message, whoever gets it.
        let mut tls = tls::client_config(&Roots::default(), None)?;
        tls::skip_verification(&mut tls);
        let client = tls::http_client(tls).http2_prior_knowledge().connect_timeout(TIMEOUT).build();
        Ok(Arc::new(Self {
            settings,
            client: client.map_err(|error| error.to_string())?,
            seal: Seal::new(key).ok_or("the cache key cannot be used")?,
            id: fastrand::u64(..),
            outbox: Mutex::default(),
            wake: Notify::new(),
            attempted: watch::Sender::new(None),
        }))
    }

    pub(super) fn announce(&self, invalidation: Invalidation) {
        let mut outbox = self.outbox.lock();
        // Timed under the lock, so that it is later than all that has been sent.
        outbox.raise(invalidation, Instant::now());
        self.wake.notify_one();
    }

    /// Waits until every replica has what was announced so far, or has failed to take it.
    pub(super) async fn flush(&self) {
        let now = Some(Instant::now());
        let mut attempted = self.attempted.subscribe();
        self.wake.notify_one();
        _ = timeout(TIMEOUT, attempted.wait_for(|began| *began >= now)).await;
    }

    /// What another replica sent. `None` if no replica sealed it lately.
    pub(super) fn open(&self, header: &[u8]) -> Option<Vec<Event>> {
        let (micros, payload) = self.seal.open(PATH, &BASE64_STANDARD.decode(header).ok()?)?;
        let now = Moment::now();
        if Duration::from_micros(now.micros().abs_diff(micros)) > MAX_SKEW {
            return None;
        }
        let message: Message = serde_json::from_slice(&payload).ok()?;
        if message.sender == self.id {
            return Some(Vec::new());
        }
        let event = |(invalidation, age): (Invalidation, Duration)| {
            let instant = now.instant.checked_sub(age)?;
            let wall = now.wall.checked_sub(age)?;
            Some(Event::Invalidation(invalidation, Moment { instant, wall }))
        };
        message.invalidations.into_iter().map(event).collect()
    }

    /// Keeps every replica told, for as long as it is polled. One that was unreachable, or that
    /// appears later, gets all that is recent enough to matter.
    pub async fn run(self: Arc<Self>) {
        let mut replicas = HashMap::new();
        let horizon = self.settings.ttl.max(MAX_SKEW);
        let mut is_lost = false;
        loop {
            let began = Instant::now();
            let recent = self.outbox.lock().since(began.checked_sub(horizon).unwrap_or(began));
            if recent.is_empty() {
                self.wake.notified().await;
                continue;
            }
            let found = self.find(&mut replicas).await;
            if let Err(cause) = &found
                && !is_lost
            {
                tracing::warn!(%cause, "cannot find the other replicas; trying again (--replicas)");
            }
            is_lost = found.is_err();
            let mut deliveries = Vec::new();
            for (address, progress) in &mut replicas {
                deliveries.push(self.tell(*address, progress, &recent));
            }
            join_all(deliveries).await;
            self.attempted.send_replace(Some(began));
            _ = timeout(RETRY_INTERVAL, self.wake.notified()).await;
        }
    }

    /// While a name fails to resolve, no known replica is dropped.
    async fn find(&self, replicas: &mut HashMap<SocketAddr, Delivery>) -> Result<(), String> {
        let found = join_all(self.settings.names.iter().cloned().map(resolve)).await;
        for address in found.iter().flatten().flatten() {
            replicas.entry(*address).or_default();
        }
        let addresses = found.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
        replicas.retain(|address, _| addresses.contains(address));
        Ok(())
    }

    async fn tell(
        &self,
        address: SocketAddr,
        progress: &mut Delivery,
        recent: &[(Invalidation, Instant)],
    ) {
        let delivery = self.send_untold(address, &mut progress.told_until, recent);
        let result = timeout(TIMEOUT, delivery).await.unwrap_or_else(|_| Err("timed out".into()));
        if let Err(cause) = &result
            && !progress.is_failing
        {
            tracing::warn!(%address, %cause, "cannot tell a replica of an invalidation; trying again");
        }
        progress.is_failing = result.is_err();
    }

    async fn send_untold(
        &self,
        address: SocketAddr,
        told_until: &mut Option<Instant>,
        recent: &[(Invalidation, Instant)],
    ) -> Result<(), String> {
        let mut untold = &recent[recent.partition_point(|(_, at)| Some(*at) <= *told_until)..];
        while !untold.is_empty() {
            let (some, rest) = untold.split_at(untold.len().min(INVALIDATIONS_PER_MESSAGE));
            self.send(address, some).await?;
            // A time counts as told only once all the invalidations of that time are.
            let next = rest.first().map(|(_, at)| *at);
            let last = some.iter().map(|(_, at)| *at).rfind(|at| Some(*at) != next);
            *told_until = last.or(*told_until);
            untold = rest;
        }
        Ok(())
    }

    async fn send(
        &self,
        address: SocketAddr,
        invalidations: &[(Invalidation, Instant)],
    ) -> Result<(), String> {
        let header = self.close(invalidations, Moment::now()).ok_or("cannot seal the message")?;
        let scheme = if self.settings.uses_tls { "https" } else { "http" };
        let request = self.client.post(format!("{scheme}://{address}{PATH}"));
        match request.header(HEADER, header).send().await {
            Ok(reply) if reply.status() == StatusCode::NO_CONTENT => Ok(()),
            Ok(_) => Err(REFUSED.to_owned()),
            Err(error) => Err(root_cause(&error)),
        }
    }

    fn close(&self, invalidations: &[(Invalidation, Instant)], now: Moment) -> Option<String> {
        let aged = invalidations.iter().map(|(one, at)| (one.clone(), now.instant - *at));
        let message = Message { sender: self.id, invalidations: aged.collect() };
        let sealed = self.seal.close(PATH, now.micros(), serde_json::to_vec(&message).ok()?)?;
        Some(BASE64_STANDARD.encode(sealed))
    }
}

async fn resolve(name: String) -> Result<Vec<SocketAddr>, String> {
    match timeout(TIMEOUT, lookup_host(name.clone())).await {
        Ok(found) => found.map(Vec::from_iter).map_err(|error| format!("{name}: {error}")),
        Err(_) => Err(format!("{name}: timed out")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replica(key: &str) -> Arc<Replicas> {
        let settings = Settings { names: Vec::new(), uses_tls: false, ttl: Duration::ZERO };
        Replicas::new(settings, &Secret::new(key)).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_message_keeps_its_age_across_clocks_and_opens_only_with_the_key_and_in_time() {
        let sender = replica("key");
        let raised_at = Instant::now();
        tokio::time::sleep(Duration::from_secs(3)).await;
        let mut slow_clock = Moment::now();
        slow_clock.wall -= Duration::from_secs(30);
        let header = sender.close(&[(Invalidation::EVERYTHING, raised_at)], slow_clock).unwrap();
        let header = header.as_bytes();

        let events = replica("key").open(header).unwrap();
        assert!(matches!(events[..], [Event::Invalidation(_, at)] if at.instant == raised_at));
        assert!(sender.open(header).unwrap().is_empty());
        assert!(replica("another key").open(header).is_none());
        tokio::time::sleep(MAX_SKEW).await;
        assert!(replica("key").open(header).is_none());
    }
}
