//! Every metric. Labels come from closed sets or are capped.

use std::{sync::LazyLock, time::Duration};

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};

use crate::{
    image::{CacheStatus, Reason},
    sync::budget::Usage,
};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
const LATENCY_BUCKETS: &[f64] =
    &[0.000_1, 0.000_5, 0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];

const VALKEY_CODES: [&str; 5] = ["OOM", "NOAUTH", "NOPERM", "MISCONF", "other"];

const RPCS: [&str; 14] = [
    "GetImageConfig",
    "ResolveDigest",
    "ResolvePod",
    "ListTags",
    "SelectTag",
    "WatchImage",
    "ListReferrers",
    "ListManifests",
    "GetArtifact",
    "GetAttachment",
    "VerifyImage",
    "Invalidate",
    "Admission",
    "Gatekeeper",
];

/// The calls that count as look-ups, in the order of `RPCS`.
#[derive(Clone, Copy, Debug)]
pub enum Rpc {
    GetImageConfig,
    ResolveDigest,
    ResolvePod,
    ListTags,
    SelectTag,
    WatchImage,
    ListReferrers,
    ListManifests,
    GetArtifact,
    GetAttachment,
    VerifyImage,
    Invalidate,
    Admission,
    Gatekeeper,
}

impl Rpc {
    pub fn name(self) -> &'static str {
        RPCS[self as usize]
    }
}

/// Errors, and then each `CacheStatus` in its order.
const RESULTS: [&str; 6] = ["error", "hit", "miss", "revalidated", "stale", "static"];

fn result_index(result: Option<CacheStatus>) -> usize {
    result.map_or(0, |status| status as usize + 1)
}

macro_rules! declare {
    ($($describe:ident $constant:ident = $name:literal $help:literal;)*) => {
        $(const $constant: &str = $name;)*

        fn describe() {
            $(metrics::$describe!($name, $help);)*
        }
    };
}

// After the macro, which they use.
pub mod connections;
pub mod http;
mod identity;
mod open;
mod registry;
mod workloads;

pub use self::{identity::*, open::open_families, registry::*, workloads::*};

declare! {
    describe_counter LOOKUPS = "imgmeta_lookups_total" "Callers' look-ups.";
    describe_histogram LOOKUP_DURATION = "imgmeta_lookup_duration_seconds" "Time to answer a look-up.";
    describe_counter ERRORS = "imgmeta_errors_total" "Failures by reason.";
    describe_gauge CACHE_SIZE = "imgmeta_cache_size_bytes" "Estimated memory in the cache.";
    describe_gauge CACHE_ENTRIES = "imgmeta_cache_entries" "Grants, refusals and content in the cache.";
    describe_gauge STREAMS = "imgmeta_streams" "Open streams.";
    describe_counter SHARED_OPERATIONS = "imgmeta_shared_cache_operations_total" "Valkey operations.";
    describe_counter SHARED_REFUSALS = "imgmeta_shared_cache_refusals_total" "Commands that Valkey refused.";
    describe_counter DISK_OPERATIONS = "imgmeta_disk_cache_operations_total" "Operations on --cache-dir.";
    describe_counter EVICTIONS = "imgmeta_cache_evictions_total" "Entries dropped to make room.";
    describe_counter WARMING_SKIPPED = "imgmeta_cache_warming_skipped_total" "Images not warmed, since their namespace's do not all fit.";
    describe_gauge MEMORY_LIMIT = "imgmeta_memory_limit_bytes" "The memory budget, where there is one.";
    describe_gauge MEMORY_RESERVED = "imgmeta_memory_reserved_bytes" "What is reserved from it.";
    describe_counter MEMORY_REFUSALS = "imgmeta_memory_refusals_total" "Reservations that it refused.";
    describe_gauge TRUST_POLICY_FAILING = "imgmeta_trust_policy_reload_failing" "1 while --trust-policy does not load.";
    describe_gauge TASKS = "imgmeta_tasks" "Live asynchronous tasks.";
    describe_gauge BUILD_INFO = "imgmeta_build_info" "Always 1.";
}

/// Registered once, so that a hit looks nothing up by name.
static LOOKUP_HANDLES: LazyLock<[([Counter; RESULTS.len()], Histogram); RPCS.len()]> =
    LazyLock::new(|| {
        RPCS.map(|rpc| {
            let counters =
                RESULTS.map(|result| counter!(LOOKUPS, "rpc" => rpc, "result" => result));
            (counters, histogram!(LOOKUP_DURATION, "rpc" => rpc))
        })
    });

/// Installs the recorder. Series that alerts watch start at zero, so that their first rise shows.
pub fn install() -> Result<PrometheusHandle, BuildError> {
    let handle = PrometheusBuilder::new().set_buckets(LATENCY_BUCKETS)?.install_recorder()?;
    describe();
    connections::start();
    http::start();
    identity::start();
    registry::start();
    workloads::start();
    LazyLock::force(&LOOKUP_HANDLES);
    for reason in Reason::ALL {
        counter!(ERRORS, "reason" => reason.as_str()).increment(0);
    }
    counter!(WARMING_SKIPPED).increment(0);
    for operations in [DISK_OPERATIONS, SHARED_OPERATIONS] {
        counter!(operations, "result" => "error").increment(0);
    }
    for kind in ["bulk", "image"] {
        counter!(EVICTIONS, "kind" => kind).increment(0);
    }
    for code in VALKEY_CODES {
        counter!(SHARED_REFUSALS, "code" => code).increment(0);
    }
    streams().set(0);
    trust_policy_read(true);
    gauge!(BUILD_INFO, "version" => env!("CARGO_PKG_VERSION")).set(1);
    Ok(handle)
}

/// Latency samples pile up between scrapes unless they are folded into their buckets.
pub async fn keep_up(recorder: PrometheusHandle) {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        recorder.run_upkeep();
    }
}

/// `None` is an error.
pub fn lookup(rpc: Rpc, result: Option<CacheStatus>, took: Duration) {
    let (counters, duration) = &LOOKUP_HANDLES[rpc as usize];
    counters[result_index(result)].increment(1);
    duration.record(took);
}

pub fn error(reason: Reason) {
    counter!(ERRORS, "reason" => reason.as_str()).increment(1);
}

pub fn cache_size(bytes: u64, entries: u64) {
    gauge!(CACHE_SIZE).set(bytes as f64);
    gauge!(CACHE_ENTRIES).set(entries as f64);
}

pub fn trust_policy_read(is_valid: bool) {
    gauge!(TRUST_POLICY_FAILING).set(u8::from(!is_valid));
}

pub fn streams() -> Gauge {
    gauge!(STREAMS)
}

pub fn shared_operation(result: &'static str) {
    counter!(SHARED_OPERATIONS, "result" => result).increment(1);
}

pub fn shared_refusal(code: &str) {
    let code = VALKEY_CODES.into_iter().find(|known| *known == code).unwrap_or("other");
    counter!(SHARED_REFUSALS, "code" => code).increment(1);
}

pub fn disk_operation(result: &'static str) {
    counter!(DISK_OPERATIONS, "result" => result).increment(1);
}

pub fn cache_eviction(is_list_or_artifact: bool) {
    counter!(EVICTIONS, "kind" => if is_list_or_artifact { "bulk" } else { "image" }).increment(1);
}

pub fn warming_skipped() {
    counter!(WARMING_SKIPPED).increment(1);
}

pub fn memory(usage: Usage) {
    if let Some(limit) = usage.limit {
        gauge!(MEMORY_LIMIT).set(limit as f64);
    }
    gauge!(MEMORY_RESERVED, "for" => "standing").set(usage.long_lived as f64);
    gauge!(MEMORY_RESERVED, "for" => "in_flight").set(usage.in_flight as f64);
    counter!(MEMORY_REFUSALS).absolute(usage.refusals);
}

pub fn tasks(count: usize) {
    gauge!(TASKS).set(count as f64);
}
