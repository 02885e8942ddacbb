//! The series of `--workload-metrics`. They come and go with workloads, and the recorder can drop
//! none, so they are kept as text beside it.

use std::fmt::{Display, Write};

use bytes::Bytes;
use metrics_exporter_prometheus::formatting::{
    sanitize_label_value, write_help_line, write_type_line,
};
use parking_lot::RwLock;

/// In the order of `ContainerFamily`.
const FAMILIES: [(&str, &str); 4] = [
    ("imgmeta_workload_image_status", "Always 1, with a container's status as labels."),
    ("imgmeta_workload_image_running_pods", "Pods that run a digest."),
    ("imgmeta_workload_image_created_timestamp_seconds", "When a container's image was built."),
    ("imgmeta_workload_image_newer", "1 while a container's tag policy prefers another image."),
];
const CAP: [(&str, &str); 3] = [
    ("imgmeta_workload_series", "Series exported for containers."),
    ("imgmeta_workload_series_limit", "The cap on those series."),
    ("imgmeta_workload_series_dropped", "Series left out for the cap."),
];

static PUBLISHED: RwLock<Bytes> = RwLock::new(Bytes::new());

/// The metrics that have a series for each container.
#[derive(Clone, Copy)]
pub enum ContainerFamily {
    Status,
    Running,
    Created,
    Newer,
}

/// All of one container's.
#[derive(Default)]
pub struct ContainerSeries {
    lines: [String; FAMILIES.len()],
    count: usize,
}

impl ContainerSeries {
    pub fn add<'a>(
        &mut self,
        family: ContainerFamily,
        labels: impl IntoIterator<Item = &'a (&'a str, &'a str)>,
        value: impl Display,
    ) {
        // The library takes a backslash for the start of an escape, unless it is doubled.
        let label = |(name, value): &(&str, &str)| {
            format!("{name}=\"{}\"", sanitize_label_value(&value.replace('\\', r"\\")))
        };
        let labels = labels.into_iter().map(label).collect::<Vec<_>>().join(",");
        let name = FAMILIES[family as usize].0;
        self.lines[family as usize].push_str(&format!("{name}{{{labels}}} {value}\n"));
        self.count += 1;
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

/// Replaces what `per_container` gives, and says how many bytes that is.
pub fn publish_per_container(kept: &[ContainerSeries], limit: usize, dropped: usize) -> usize {
    let lines = kept.iter().flat_map(|series| &series.lines);
    let mut text = String::with_capacity(lines.map(String::len).sum::<usize>() + 2048);
    let header = |text: &mut String, (name, help)| {
        write_help_line(text, name, None, None, help);
        write_type_line(text, name, None, None, "gauge");
    };
    for (position, family) in FAMILIES.into_iter().enumerate() {
        header(&mut text, family);
        text.extend(kept.iter().map(|series| series.lines[position].as_str()));
    }
    let exported = kept.iter().map(ContainerSeries::count).sum();
    for (gauge, value) in CAP.into_iter().zip([exported, limit, dropped]) {
        header(&mut text, gauge);
        _ = writeln!(text, "{} {value}", gauge.0);
    }
    let bytes = text.len();
    *PUBLISHED.write() = text.into();
    bytes
}

/// To append to a scrape. Empty without `--workload-metrics`.
pub fn per_container() -> Bytes {
    PUBLISHED.read().clone()
}
