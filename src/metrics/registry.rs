//! Requests to registries.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
};

use metrics::{counter, gauge};
use parking_lot::Mutex;

const MAX_HOST_LABELS: usize = 64;

declare! {
    describe_counter REGISTRY_REQUESTS = "imgmeta_registry_requests_total" "HTTP requests made for a registry.";
    describe_gauge QUOTA = "imgmeta_registry_quota_remaining" "The lowest pull quota left among credentials in use.";
}

pub(super) fn start() {
    describe();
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
