//! Every metric, in one place. Labels come from closed sets or are capped.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;

use crate::model::{Reason, proto::CacheStatus};

const MAX_HOST_LABELS: usize = 64;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
const LATENCY_BUCKETS: &[f64] =
    &[0.000_1, 0.000_5, 0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];

const RPCS: [&str; 9] = [
    "GetImageConfig",
    "ResolveDigest",
    "ResolvePod",
    "ListTags",
    "SelectTag",
    "WatchImage",
    "ListReferrers",
    "GetArtifact",
    "Invalidate",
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
    GetArtifact,
    Invalidate,
}

impl Rpc {
    pub fn name(self) -> &'static str {
        RPCS[self as usize]
    }
}

/// In the order of `CacheStatus`, with errors in the place of its unspecified value.
const RESULTS: [&str; 6] = ["error", "hit", "miss", "revalidated", "stale", "static"];

macro_rules! declare {
    ($($describe:ident $constant:ident = $name:literal $help:literal;)*) => {
        $(const $constant: &str = $name;)*

        fn describe() {
            $(metrics::$describe!($name, $help);)*
        }
    };
}

declare! {
    describe_counter LOOKUPS = "imgmeta_lookups_total" "Callers' look-ups.";
    describe_histogram LOOKUP_DURATION = "imgmeta_lookup_duration_seconds" "Time to answer a look-up.";
    describe_counter ERRORS = "imgmeta_errors_total" "Failures by reason.";
    describe_counter REGISTRY_REQUESTS = "imgmeta_registry_requests_total" "HTTP requests made for a registry.";
    describe_gauge QUOTA = "imgmeta_registry_quota_remaining" "The lowest pull quota left among credentials in use.";
    describe_gauge CACHE_SIZE = "imgmeta_cache_size_bytes" "Estimated memory in the cache.";
    describe_gauge CACHE_ENTRIES = "imgmeta_cache_entries" "Grants, refusals and content in the cache.";
    describe_counter PROVIDER_REQUESTS = "imgmeta_provider_requests_total" "Runs of a plugin or cloud provider.";
    describe_counter SECRET_READS = "imgmeta_secret_reads_total" "Reads of a Secret or ServiceAccount by name.";
    describe_gauge WATCH_UP = "imgmeta_watch_up" "1 while every watch of a kind is listed and connected.";
    describe_counter WATCH_ERRORS = "imgmeta_watch_errors_total" "Failed lists and watches.";
    describe_gauge WATCH_SUCCESS = "imgmeta_watch_last_success_timestamp_seconds" "When a kind's watch was last up.";
    describe_gauge BINDINGS = "imgmeta_bindings" "Containers being warmed.";
    describe_counter WARM = "imgmeta_warm_total" "Warming look-ups.";
    describe_gauge STREAMS = "imgmeta_streams" "Open streams.";
    describe_counter SHARED_OPERATIONS = "imgmeta_shared_cache_operations_total" "Valkey operations.";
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
    LazyLock::force(&LOOKUP_HANDLES);
    for reason in Reason::ALL {
        counter!(ERRORS, "reason" => reason.as_str()).increment(0);
    }
    for result in RESULTS {
        counter!(WARM, "result" => result).increment(0);
    }
    streams().set(0);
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
    counters[result.unwrap_or_default() as usize].increment(1);
    duration.record(took);
}

pub fn warmed(result: Option<CacheStatus>) {
    counter!(WARM, "result" => RESULTS[result.unwrap_or_default() as usize]).increment(1);
}

pub fn error(reason: Reason) {
    counter!(ERRORS, "reason" => reason.as_str()).increment(1);
}

/// Tenants choose hosts, so only the first few get a label of their own.
pub fn host_label(host: &str) -> Arc<str> {
    static HOSTS: LazyLock<Mutex<HashSet<Arc<str>>>> = LazyLock::new(Mutex::default);
    let mut hosts = HOSTS.lock();
    if hosts.len() < MAX_HOST_LABELS {
        hosts.insert(host.into());
    }
    hosts.get(host).cloned().unwrap_or_else(|| "other".into())
}

pub fn registry_request(host: &str, method: &http::Method, status: Option<http::StatusCode>) {
    let status = status.filter(|status| status.canonical_reason().is_some());
    let status = status.as_ref().map_or("error", http::StatusCode::as_str).to_owned();
    counter!(REGISTRY_REQUESTS, "host" => host_label(host), "method" => method.to_string(), "status" => status)
        .increment(1);
}

pub fn quota_remaining(host_label: Arc<str>, remaining: u32) {
    gauge!(QUOTA, "host" => host_label).set(remaining);
}

pub fn cache_size(bytes: u64, entries: u64) {
    gauge!(CACHE_SIZE).set(bytes as f64);
    gauge!(CACHE_ENTRIES).set(entries as f64);
}

pub fn provider_request(provider: &str, succeeded: bool) {
    let result = if succeeded { "ok" } else { "error" };
    counter!(PROVIDER_REQUESTS, "provider" => provider.to_owned(), "result" => result).increment(1);
}

pub fn secret_read(kind: &'static str, result: &'static str) {
    counter!(SECRET_READS, "kind" => kind, "result" => result).increment(1);
}

pub fn watch_state(kind: &'static str, up: bool) {
    gauge!(WATCH_UP, "kind" => kind).set(u8::from(up));
    let last_success = gauge!(WATCH_SUCCESS, "kind" => kind);
    if up {
        last_success.set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    }
}

pub fn watch_error(kind: &'static str, reason: &'static str) {
    counter!(WATCH_ERRORS, "kind" => kind, "reason" => reason).increment(1);
}

pub fn bindings(state: &'static str, count: usize) {
    gauge!(BINDINGS, "state" => state).set(count as f64);
}

pub fn streams() -> Gauge {
    gauge!(STREAMS)
}

pub fn shared_operation(result: &'static str) {
    counter!(SHARED_OPERATIONS, "result" => result).increment(1);
}

pub fn tasks(count: usize) {
    gauge!(TASKS).set(count as f64);
}
