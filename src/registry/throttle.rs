//! `Retry-After` and pull quotas, per host and credential.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{StatusCode, header};
use moka::sync::Cache;
use tokio::time::Instant;

use super::{Error, call::Reply};
use crate::{credentials::Access, metrics, support::Key};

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
const OPEN_PATIENCE: Duration = Duration::from_secs(10);

/// Whether a look-up waits out the pauses that a registry asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    None,
    Until(Instant),
    /// The caller set no deadline.
    Open,
}

impl Patience {
    /// `since` is when the request was first tried.
    pub fn allows(self, pause: Duration, since: Instant) -> bool {
        match self {
            Self::None => false,
            Self::Until(deadline) => Instant::now() + pause < deadline,
            Self::Open => since.elapsed() + pause <= OPEN_PATIENCE,
        }
    }
}

#[derive(Clone)]
struct Quota {
    host_label: Arc<str>,
    remaining: u32,
    reserve: u32,
    seen_at: Instant,
}

pub struct Throttles {
    pauses: Cache<Key, Instant>,
    quotas: Cache<Key, Quota>,
}

impl Throttles {
    pub fn new() -> Self {
        Self {
            pauses: Cache::builder().max_capacity(CAPACITY).time_to_live(MAX_PAUSE).build(),
            quotas: Cache::builder().max_capacity(CAPACITY).time_to_live(QUOTA_MEMORY).build(),
        }
    }

    /// What is left of the pause that this credential was asked for.
    pub fn pause(&self, access: &Access) -> Option<Duration> {
        let until = self.pauses.get(&access.quota_key())?;
        Some(until.saturating_duration_since(Instant::now())).filter(|left| !left.is_zero())
    }

    /// Fails if the pulls left to this credential should be kept for callers.
    pub fn check_reserve(&self, access: &Access) -> Result<(), Error> {
        match self.quotas.get(&access.quota_key()) {
            Some(quota)
                if quota.remaining <= quota.reserve && quota.seen_at.elapsed() < QUOTA_MEMORY =>
            {
                // Callers' own requests may bring better news well before the quota is forgotten.
                Err(Error::QuotaReserved {
                    host: access.host().to_owned(),
                    retry_after: DEFAULT_PAUSE,
                })
            }
            _ => Ok(()),
        }
    }

    /// Notes what `reply` says of limits, and fails if it is itself a 429.
    pub fn observe(&self, access: &Access, reply: &Reply) -> Result<(), Error> {
        // Docker Hub's form is `76;w=21600`.
        let count = |name| reply.header(name)?.split([';', ',']).next()?.trim().parse::<u32>().ok();
        if let Some(remaining) =
            count("ratelimit-remaining").or_else(|| count("x-ratelimit-remaining"))
        {
            let limit = count("ratelimit-limit").or_else(|| count("x-ratelimit-limit"));
            let reserve = limit.map_or(DEFAULT_RESERVE, |limit| limit / RESERVE);
            let quota = Quota {
                host_label: metrics::host_label(access.host()),
                remaining,
                reserve,
                seen_at: Instant::now(),
            };
            self.quotas.insert(access.quota_key(), quota);
        }
        let asked = reply.header(header::RETRY_AFTER).and_then(retry_after);
        let pause = match (reply.status, asked) {
            (StatusCode::TOO_MANY_REQUESTS, asked) => asked.unwrap_or(DEFAULT_PAUSE),
            (StatusCode::SERVICE_UNAVAILABLE, Some(asked)) => asked,
            _ => return Ok(()),
        };
        let pause = pause.min(MAX_PAUSE);
        self.pauses.insert(access.quota_key(), Instant::now() + pause);
        if reply.status == StatusCode::TOO_MANY_REQUESTS {
            Err(rate_limited(access, pause))
        } else {
            Ok(())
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

pub fn rate_limited(access: &Access, retry_after: Duration) -> Error {
    Error::RateLimited { host: access.host().to_owned(), retry_after }
}

fn retry_after(value: &str) -> Option<Duration> {
    let until_date = || {
        Some(
            httpdate::parse_http_date(value)
                .ok()?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        )
    };
    value.trim().parse().ok().map(Duration::from_secs).or_else(until_date)
}
