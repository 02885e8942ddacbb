//! Watches, bindings and warming.

mod containers;

use std::time::SystemTime;

pub use containers::{ContainerFamily, ContainerSeries, per_container, publish_per_container};
use metrics::{counter, gauge};

use super::RESULTS;
use crate::image::CacheStatus;

declare! {
    describe_gauge WATCH_UP = "imgmeta_watch_up" "1 while every watch of a kind is listed and connected.";
    describe_counter WATCH_ERRORS = "imgmeta_watch_errors_total" "Failed lists and watches.";
    describe_gauge WATCH_SUCCESS = "imgmeta_watch_last_success_timestamp_seconds" "When a kind's watch was last up.";
    describe_counter UNTRACKED = "imgmeta_watch_untracked_total" "Times that a watch delivered an object of which only the name is kept.";
    describe_gauge BINDINGS = "imgmeta_bindings" "Containers and image volumes being warmed.";
    describe_counter WARM = "imgmeta_warm_total" "Warming look-ups.";
    describe_gauge WARM_REMAINING = "imgmeta_warm_remaining" "Images and tag policies not yet tried.";
    describe_gauge WARM_IN_FLIGHT = "imgmeta_warm_in_flight" "Warming look-ups under way.";
}

pub(super) fn start() {
    describe();
    for result in RESULTS {
        counter!(WARM, "result" => result).increment(0);
    }
}

pub fn warmed(result: Option<CacheStatus>) {
    counter!(WARM, "result" => RESULTS[super::result_index(result)]).increment(1);
}

pub fn warming(remaining: usize, in_flight: usize) {
    gauge!(WARM_REMAINING).set(remaining as f64);
    gauge!(WARM_IN_FLIGHT).set(in_flight as f64);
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

pub fn untracked_object(kind: &'static str, reason: &'static str) {
    counter!(UNTRACKED, "kind" => kind, "reason" => reason).increment(1);
}

pub fn bindings(state: &'static str, count: usize) {
    gauge!(BINDINGS, "state" => state).set(count as f64);
}
