//! The HTTP listeners, admission and push events.

use metrics::counter;

use crate::image::Reason;

declare! {
    describe_counter REQUESTS = "imgmeta_http_requests_total" "Requests to --http-listen.";
    describe_counter ADMISSIONS = "imgmeta_admissions_total" "Pods that admission decided on.";
    describe_counter REFUSALS = "imgmeta_admission_refusals_total" "Refusals at admission, real or would-be.";
    describe_counter BLOB_BYTES = "imgmeta_served_blob_bytes_total" "Bytes of blobs that --serve-images passed on.";
    describe_counter PUSH_EVENTS = "imgmeta_push_events_total" "Notifications from registries.";
}

pub(super) fn start() {
    describe();
    for webhook in ["mutate", "validate", "warn", "audit", "admission"] {
        for result in ["unchanged", "patched", "denied", "would_deny", "unchecked"] {
            counter!(ADMISSIONS, "webhook" => webhook, "result" => result).increment(0);
        }
    }
}

pub fn request(route: &'static str, status: http::StatusCode) {
    counter!(REQUESTS, "route" => route, "code" => status.as_str().to_owned()).increment(1);
}

pub fn blob_bytes(count: usize) {
    counter!(BLOB_BYTES).increment(count as u64);
}

pub fn admission(webhook: &'static str, result: &'static str) {
    counter!(ADMISSIONS, "webhook" => webhook, "result" => result).increment(1);
}

pub fn admission_refusal(mode: &'static str, object: &'static str, reason: Reason) {
    counter!(REFUSALS, "mode" => mode, "object" => object, "reason" => reason.as_str())
        .increment(1);
}

pub fn push_event(kind: &'static str, result: &'static str) {
    counter!(PUSH_EVENTS, "kind" => kind, "result" => result).increment(1);
}
