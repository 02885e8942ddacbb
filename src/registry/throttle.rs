//! `Retry-After` and pull quotas, per host and credential.
//!
//! A tenant may choose where its repository redirects to, and which realm it names. So a reply from
//! any host but the registry's own counts for that repository alone.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::StatusCode;
use moka::sync::Cache;
use tokio::time::Instant;

use super::{Error, call::Reply, transport::host_of};
use crate::{
    credentials::Access,
    metrics,
    support::{Key, retry_after},
};

const CAPACITY: u64 = 10_000;
const DEFAULT_PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(600);
/// Warming leaves callers one part in this many of a quota.
const RESERVE: u32 = 5;
/// The reserve where a registry states no limit.
const DEFAULT_RESERVE: u32 = 10;
/// After this, warming may spend one pull to see whether the quota has recovered.
const QUOTA_MEMORY: Duration = Duration::from_secs(600);

/// How long one request may be kept waiting for a caller who set no deadline.
const MAX_BRIEF_WAIT: Duration = Duration::from_secs(10);

/// Whether a look-up waits out the pauses that a registry asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RetryPolicy {
    Never,
    Until(Instant),
    /// The caller set no deadline.
    Briefly,
}

impl RetryPolicy {
    /// `since` is when the request was first tried.
    pub fn allows(self, pause: Duration, since: Instant) -> bool {
        match self {
            Self::Never => false,
            Self::Until(deadline) => Instant::now() + pause < deadline,
            Self::Briefly => since.elapsed() + pause <= MAX_BRIEF_WAIT,
        }
    }
}

/// The pulls that a registry last said were left to one credential.
#[derive(Clone)]
struct Quota {
    host_label: Arc<str>,
    remaining: u32,
    reserve: u32,
    seen_at: Instant,
}

/// A time without requests that a host has asked for.
#[derive(Clone)]
pub struct Pause {
    host: String,
    until: Instant,
}

impl Pause {
    pub fn time_left(&self) -> Duration {
        self.until.saturating_duration_since(Instant::now())
    }
}

impl From<Pause> for Error {
    fn from(pause: Pause) -> Self {
        Self::RateLimited { retry_after: pause.time_left(), host: pause.host }
    }
}

/// The pauses and quotas that registries have stated, for all credentials.
pub struct Throttles {
    pauses: Cache<Key, Pause>,
    quotas: Cache<Key, Quota>,
}

impl Throttles {
    pub fn new() -> Self {
        Self {
            pauses: Cache::builder().max_capacity(CAPACITY).time_to_live(MAX_PAUSE).build(),
            quotas: Cache::builder().max_capacity(CAPACITY).time_to_live(QUOTA_MEMORY).build(),
        }
    }

    /// The longest pause that is in force for this credential and repository.
    pub fn pause(&self, access: &Access) -> Option<Pause> {
        let keys = [access.quota_key(), access.repository_quota_key()];
        let pauses = keys.iter().filter_map(|key| self.pauses.get(key));
        pauses.filter(|pause| !pause.time_left().is_zero()).max_by_key(|pause| pause.until)
    }

    /// Fails if the pulls left to this credential should be kept for callers.
    pub fn check_reserve(&self, access: &Access) -> Result<(), Error> {
        match self.quotas.get(&access.quota_key()) {
            Some(quota)
                if quota.remaining <= quota.reserve && quota.seen_at.elapsed() < QUOTA_MEMORY =>
            {
                // Callers' own requests may show a higher count well before the quota is forgotten.
                Err(Error::QuotaReserved {
                    host: access.host().to_owned(),
                    retry_after: DEFAULT_PAUSE,
                })
            }
            _ => Ok(()),
        }
    }

    /// Notes what `reply` says of limits, and fails if it is itself a 429.
    pub fn observe(
        &self,
        access: &Access,
        reply: &Reply,
        is_from_registry: bool,
    ) -> Result<(), Error> {
        if is_from_registry {
            self.note_quota(access, reply);
        }
        let asked = retry_after(&reply.headers);
        let length = match (reply.status, asked) {
            (StatusCode::TOO_MANY_REQUESTS, asked) => asked.unwrap_or(DEFAULT_PAUSE),
            (StatusCode::SERVICE_UNAVAILABLE, Some(asked)) => asked,
            _ => return Ok(()),
        };
        let length = length.min(MAX_PAUSE);
        let host = host_of(&reply.url);
        let key = if is_from_registry { access.quota_key() } else { access.repository_quota_key() };
        self.pauses.insert(key, Pause { host: host.clone(), until: Instant::now() + length });
        if reply.status == StatusCode::TOO_MANY_REQUESTS {
            Err(Error::RateLimited { host, retry_after: length })
        } else {
            Ok(())
        }
    }

    fn note_quota(&self, access: &Access, reply: &Reply) {
        // Docker Hub's form is `76;w=21600`.
        let count = |name| reply.header(name)?.split([';', ',']).next()?.trim().parse::<u32>().ok();
        if let Some(remaining) =
            count("ratelimit-remaining").or_else(|| count("x-ratelimit-remaining"))
        {
            let limit = count("ratelimit-limit").or_else(|| count("x-ratelimit-limit"));
            let reserve = limit.map_or(DEFAULT_RESERVE, |limit| limit / RESERVE);
            let quota = Quota {
                host_label: metrics::host_label(access.host(), access.tenant()),
                remaining,
                reserve,
                seen_at: Instant::now(),
            };
            self.quotas.insert(access.quota_key(), quota);
        }
    }

    pub fn report(&self) {
        let mut lowest = HashMap::new();
        for (_, quota) in &self.quotas {
            let remaining = lowest.entry(quota.host_label).or_insert(quota.remaining);
            *remaining = quota.remaining.min(*remaining);
        }
        for (host_label, remaining) in lowest {
            metrics::quota_remaining(host_label, remaining);
        }
    }
}
