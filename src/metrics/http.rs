//! The HTTP listeners, admission and push events.

use metrics::counter;

declare! {
    describe_counter REQUESTS = "imgmeta_http_requests_total" "Requests to --http-listen.";
    describe_counter ADMISSIONS = "imgmeta_admissions_total" "Pods that admission decided on.";
    describe_counter PUSH_EVENTS = "imgmeta_push_events_total" "Notifications from registries.";
}

pub(super) fn start() {
    describe();
    for result in ["unchanged", "patched", "denied", "unchecked"] {
        counter!(ADMISSIONS, "result" => result).increment(0);
    }
}

pub fn request(route: &'static str, status: http::StatusCode) {
    counter!(REQUESTS, "route" => route, "code" => status.as_str().to_owned()).increment(1);
}

pub fn admission(result: &'static str) {
    counter!(ADMISSIONS, "result" => result).increment(1);
}

pub fn push_event(kind: &'static str, result: &'static str) {
    counter!(PUSH_EVENTS, "kind" => kind, "result" => result).increment(1);
}
