//! The metrics that anyone who reaches the admin port may read.

/// Totals that name nothing of a tenant's, and that a refused look-up moves alike whether or not
/// another tenant has read the image. The counts of registry requests, of cache entries and of the
/// tiers' operations fail that test: a cached image is checked by HEAD, and an unknown one by GET.
const OPEN: [&str; 21] = [
    "imgmeta_admission_refusals_total",
    "imgmeta_admissions_total",
    "imgmeta_bindings",
    "imgmeta_build_info",
    "imgmeta_cache_warming_skipped_total",
    "imgmeta_connections",
    "imgmeta_errors_total",
    "imgmeta_http_requests_total",
    "imgmeta_lookup_duration_seconds",
    "imgmeta_lookups_total",
    "imgmeta_memory_limit_bytes",
    "imgmeta_memory_refusals_total",
    "imgmeta_push_events_total",
    "imgmeta_streams",
    "imgmeta_trust_policy_reload_failing",
    "imgmeta_turned_away_total",
    "imgmeta_warm_remaining",
    "imgmeta_warm_total",
    "imgmeta_watch_errors_total",
    "imgmeta_watch_last_success_timestamp_seconds",
    "imgmeta_watch_up",
];

/// The open families of a rendered scrape, in which a blank line ends each family.
pub fn open_families(scrape: &str) -> String {
    let is_open = |family: &&str| {
        let declared = family.lines().find_map(|line| line.strip_prefix("# TYPE "));
        declared.and_then(|line| line.split_once(' ')).is_some_and(|(name, _)| OPEN.contains(&name))
    };
    scrape.split_inclusive("\n\n").filter(is_open).collect()
}
