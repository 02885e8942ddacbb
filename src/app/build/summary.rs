//! The first line of the log.

use bytesize::ByteSize;
use humantime::format_duration;

use super::{cache, callers, cluster};
use crate::{app::config::Config, cluster::Location};

/// States the version, and the settings that decide who is served and how old an answer may be.
pub fn log_settings(config: &Config) {
    let cluster = match cluster::location(config) {
        None => "none",
        Some(Location::InCluster { .. }) => "in-cluster",
        Some(Location::Kubeconfig(_) | Location::Context(_)) => "kubeconfig",
    };
    let namespaces = match config.cluster.namespace.as_slice() {
        [] => "all".to_owned(),
        names => names.join(","),
    };
    let memory_limit = match cache::memory_limit(config) {
        Some(bytes) => ByteSize::b(bytes).to_string().replace(' ', ""),
        None => "none".to_owned(),
    };
    tracing::info!(
        version = %env!("CARGO_PKG_VERSION"),
        %cluster,
        %namespaces,
        caller_auth = callers::authenticates(config),
        ttl = %format_duration(config.cache.ttl),
        max_stale = %format_duration(config.cache.max_stale),
        %memory_limit,
        disk_cache = config.cache.cache_dir.is_some(),
        valkey = config.valkey.valkey_url.is_some(),
        "starting imgmeta"
    );
}
