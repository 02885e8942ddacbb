//! Requests to registries.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use metrics::{counter, gauge};
use parking_lot::Mutex;

use crate::sync::budget::Tenant;

const MAX_HOST_LABELS: usize = 128;

declare! {
    describe_counter REGISTRY_REQUESTS = "imgmeta_registry_requests_total" "HTTP requests made for a registry.";
    describe_gauge QUOTA = "imgmeta_registry_quota_remaining" "The lowest pull quota left among credentials in use.";
}

pub(super) fn start() {
    describe();
}

/// The hosts that have a label of their own, each with the tenant that first asked for it.
#[derive(Default)]
struct HostLabels(HashMap<Arc<str>, Tenant>);

impl HostLabels {
    /// Tenants choose hosts, so each gets another label only while it has fewer than are free.
    fn get(&mut self, host: &str, tenant: Tenant) -> Arc<str> {
        if let Some((label, _)) = self.0.get_key_value(host) {
            return label.clone();
        }
        let taken = self.0.values().filter(|first| **first == tenant).count();
        if taken >= MAX_HOST_LABELS - self.0.len() {
            return "other".into();
        }
        let label = Arc::<str>::from(host);
        self.0.insert(label.clone(), tenant);
        label
    }
}

pub fn host_label(host: &str, tenant: Tenant) -> Arc<str> {
    static LABELS: LazyLock<Mutex<HostLabels>> = LazyLock::new(Mutex::default);
    LABELS.lock().get(host, tenant)
}

pub fn registry_request(
    host_label: Arc<str>,
    method: &http::Method,
    status: Option<http::StatusCode>,
) {
    let status = status.filter(|status| status.canonical_reason().is_some());
    let status = status.as_ref().map_or("error", http::StatusCode::as_str).to_owned();
    counter!(REGISTRY_REQUESTS, "host" => host_label, "method" => method.to_string(), "status" => status)
        .increment(1);
}

pub fn quota_remaining(host_label: Arc<str>, remaining: u32) {
    gauge!(QUOTA, "host" => host_label).set(remaining);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_tenant_cannot_take_every_host_label() {
        let mut labels = HostLabels::default();
        let (greedy, modest) = (Tenant::of("greedy"), Tenant::of("modest"));
        let hosts = (0..1000).map(|n| labels.get(&format!("{n}.example"), greedy));
        assert_eq!(hosts.filter(|label| &**label != "other").count(), 64);

        assert_eq!(&*labels.get("registry.example", modest), "registry.example");
        assert_eq!(&*labels.get("registry.example", greedy), "registry.example");
    }
}
