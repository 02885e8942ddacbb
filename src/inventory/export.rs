//! The inventory as metrics.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    Inventory,
    entry::{BindingState, Status},
};
use crate::{
    image::ImageRef,
    metrics::{self, ContainerFamily, ContainerSeries},
    proto::BindingStatus,
    support::excerpt,
    warming::platform_names,
};

/// The series are made anew this long after a change, and after `RESYNC_INTERVAL` without one.
const DEBOUNCE: Duration = Duration::from_secs(1);
/// Each export reads every Secret in use, so those of a large cluster are far apart.
const DEBOUNCE_PER_BINDING: Duration = Duration::from_millis(1);
const RESYNC_INTERVAL: Duration = Duration::from_secs(15);
const CHUNK: usize = 256;

/// Publishes a few series for each container.
pub struct Exporter {
    pub inventory: Arc<Inventory>,
    pub max_series: usize,
}

impl Exporter {
    /// Keeps the series up to date, for as long as it is polled.
    pub async fn run(self) {
        metrics::publish_per_container(&[], self.max_series, 0);
        self.inventory.cluster.listed().await;
        let [mut workloads, mut jobs] = self.inventory.changes();
        loop {
            workloads.mark_unchanged();
            jobs.mark_unchanged();
            let bindings = self.publish().await;
            sleep(DEBOUNCE.max(DEBOUNCE_PER_BINDING * bindings)).await;
            tokio::select! {
                _ = workloads.changed() => {}
                _ = jobs.changed() => {}
                () = sleep(RESYNC_INTERVAL) => {}
            }
        }
    }

    /// Over the cap, containers in trouble are kept first, and namespaces take turns. Gives the
    /// number of bindings.
    async fn publish(&self) -> u32 {
        let Inventory { cluster, budget, .. } = &*self.inventory;
        let mut kept = BTreeMap::new();
        let mut kept_series = 0;
        let mut dropped_series = 0;
        let mut seen = 0;
        for (namespace, _) in cluster.revisions() {
            let bindings = cluster.bindings(&namespace);
            // How many of this namespace's containers were in trouble so far, and how many well.
            let mut ranks = [0_usize; 2];
            for chunk in bindings.chunks(CHUNK) {
                for entry in self.inventory.entries(chunk.iter().collect()).await {
                    let is_well = entry.status() != BindingStatus::Failing && !entry.has_drifted();
                    let rank = &mut ranks[usize::from(is_well)];
                    let series = series(&entry);
                    *rank += 1;
                    seen += 1;
                    kept_series += series.count();
                    kept.insert((is_well, *rank, seen), series);
                    while kept_series > self.max_series
                        && let Some((_, last)) = kept.pop_last()
                    {
                        kept_series -= last.count();
                        dropped_series += last.count();
                    }
                }
            }
        }
        let kept: Vec<_> = kept.into_values().collect();
        let bytes = metrics::publish_per_container(&kept, self.max_series, dropped_series);
        // An export or a scrape holds a second copy.
        budget.set_long_lived("workload metrics", 2 * bytes as u64);
        seen
    }
}

fn series(entry: &BindingState) -> ContainerSeries {
    let binding = entry.binding;
    let slot = binding.slot();
    let container =
        if slot.is_volume { format!("volume:{}", slot.name) } else { slot.name.to_string() };
    let own = [
        ("workload_namespace", binding.scope().namespace.as_str()),
        ("workload_kind", binding.kind.name()),
        ("workload", &binding.name),
        ("workload_container", &container),
        // What is no reference may hold a password.
        ("image", if slot.image.parse::<ImageRef>().is_ok() { &slot.image } else { "" }),
    ];
    let mut series = ContainerSeries::default();
    let mut add = |family, labels: &[(&str, &str)], value: i64| {
        series.add(family, own.iter().chain(labels), value);
    };
    let status = match entry.status() {
        BindingStatus::Ready => "ready",
        BindingStatus::Stale => "stale",
        BindingStatus::Failing => "failing",
        BindingStatus::Pending | BindingStatus::Unspecified => "pending",
    };
    let reason =
        if let Status::Failing(failure) = &entry.image { failure.reason.as_str() } else { "" };
    let digest = entry.digest().map(ToString::to_string).unwrap_or_default();
    let user = excerpt(&entry.user().text);
    let description = entry.description.as_ref();
    let platforms = description.map(|it| platform_names(&it.platforms)).unwrap_or_default();
    let labels = [
        ("status", status),
        ("reason", reason),
        ("digest", &digest),
        ("user", &user),
        ("platforms", &platforms),
    ];
    add(ContainerFamily::Status, &labels, 1);
    for (digest, pods) in &binding.running {
        let drifted = if entry.is_drift(digest) { "true" } else { "false" };
        let labels = [("digest", &*digest.to_string()), ("drifted", drifted)];
        add(ContainerFamily::Running, &labels, (*pods).into());
    }
    if let Some(created) = description.and_then(|it| it.created) {
        add(ContainerFamily::Created, &[], created.seconds);
    }
    if let Some(newer) = entry.newer() {
        let tag = newer.image.tag().unwrap_or_default();
        let digest = newer.digest.to_string();
        add(ContainerFamily::Newer, &[("tag", tag), ("digest", &digest)], 1);
    }
    series
}
