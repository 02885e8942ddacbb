//! The inventory as metrics.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    Warmer,
    inventory::{Entry, Status},
    runnable,
};
use crate::{
    image::ImageRef,
    metrics::{self, ContainerFamily, ContainerSeries},
    proto::BindingStatus,
    support::excerpt,
};

/// The series are made anew this long after a change, and after `LOOK_ANYWAY` without one.
const SETTLE: Duration = Duration::from_secs(1);
/// Each pass reads every Secret in use, so those over a large cluster are far apart.
const SETTLE_PER_BINDING: Duration = Duration::from_millis(1);
const LOOK_ANYWAY: Duration = Duration::from_secs(15);
const CHUNK: usize = 256;

impl Warmer {
    /// Keeps at most `limit` series up to date, for as long as it is polled.
    pub async fn export(self: Arc<Self>, limit: usize) {
        metrics::publish_per_container(&[], limit, 0);
        self.cluster.listed().await;
        let (mut changes, mut news) = (self.cluster.changes(), self.news());
        loop {
            changes.mark_unchanged();
            news.mark_unchanged();
            let bindings = self.publish(limit).await;
            sleep(SETTLE.max(SETTLE_PER_BINDING * bindings)).await;
            tokio::select! {
                _ = changes.changed() => {}
                _ = news.changed() => {}
                () = sleep(LOOK_ANYWAY) => {}
            }
        }
    }

    /// Over the cap, containers in trouble are kept first, and namespaces take turns. Gives the
    /// number of bindings.
    async fn publish(&self, limit: usize) -> u32 {
        let mut kept = BTreeMap::new();
        let (mut count, mut dropped, mut seen) = (0, 0, 0);
        for (namespace, _) in self.cluster.revisions() {
            let (bindings, mut turns) = (self.cluster.bindings(&namespace), [0_usize; 2]);
            for chunk in bindings.chunks(CHUNK) {
                for entry in self.entries(chunk.iter().collect()).await {
                    let is_well = entry.status() != BindingStatus::Failing && !entry.has_drifted();
                    let (turn, series) = (&mut turns[usize::from(is_well)], series(&entry));
                    (*turn, seen, count) = (*turn + 1, seen + 1, count + series.count());
                    kept.insert((is_well, *turn, seen), series);
                    while count > limit
                        && let Some((_, last)) = kept.pop_last()
                    {
                        (count, dropped) = (count - last.count(), dropped + last.count());
                    }
                }
            }
        }
        let kept: Vec<_> = kept.into_values().collect();
        let bytes = metrics::publish_per_container(&kept, limit, dropped);
        // A pass or a scrape holds a second copy.
        self.cache.budget().set_long_lived("workload metrics", 2 * bytes as u64);
        seen
    }
}

fn series(entry: &Entry) -> ContainerSeries {
    let (binding, slot) = (entry.binding, entry.binding.slot());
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
    let user = entry.read().map(|read| excerpt(&read.user)).unwrap_or_default();
    let platforms = entry.read().map(|read| runnable::names(&read.platforms)).unwrap_or_default();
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
    if let Some(created) = entry.read().and_then(|read| read.created) {
        add(ContainerFamily::Created, &[], created.seconds);
    }
    if let Some(newer) = entry.newer() {
        let (tag, digest) = (newer.image.tag().unwrap_or_default(), newer.digest.to_string());
        add(ContainerFamily::Newer, &[("tag", tag), ("digest", &digest)], 1);
    }
    series
}
