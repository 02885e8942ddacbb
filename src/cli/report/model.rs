//! All that a report says. Its JSON is this, and the page and the summary are drawn from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use serde::Serialize;

use super::{
    charts::{self, Chart},
    findings::{Finding, Findings, Gap},
    rows::{ContainerRow, ImageRow, SecretRow},
};
use crate::{
    cli::{
        images::{BindingQuery, Evidence},
        keep::Retention,
        secrets::SecretList,
    },
    proto::ListBindingsResponse,
};

/// What was asked and answered.
pub struct ReportInput<'a> {
    pub cluster: String,
    pub query: &'a BindingQuery,
    pub selector: Option<String>,
    pub list: ListBindingsResponse,
    pub evidence: Evidence,
    pub secrets: SecretList,
    /// Or why it is unknown.
    pub retention: Result<Retention, String>,
}

/// The state of a cluster's images, or of one namespace's.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub generated: String,
    /// The kubeconfig's context, where that is what was asked.
    pub cluster: String,
    /// Empty is all.
    pub namespace: String,
    pub selector: String,
    pub totals: Totals,
    /// The most pressing first.
    pub findings: Vec<Finding>,
    pub unchecked: Vec<Gap>,
    pub charts: Vec<Chart>,
    pub containers: Vec<ContainerRow>,
    pub images: Vec<ImageRow>,
    pub secrets: Vec<SecretRow>,
}

/// How much there is of each thing.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub namespaces: usize,
    pub workloads: usize,
    pub images: usize,
    pub running_containers: u64,
    pub secrets: usize,
    /// What `imgmeta keep` would list. Absent unless all of it is known.
    pub digests_to_keep: Option<usize>,
}

impl Report {
    pub fn of(input: ReportInput) -> Self {
        let ReportInput { cluster, query, selector, list, evidence, secrets, retention } = input;
        let mut findings = Findings::new(query, selector.as_deref());
        findings.note_list_gaps(&list.warnings);
        findings.note_secret_gaps(&secrets.warnings);
        let mut containers = Vec::new();
        let mut images: BTreeMap<_, ImageRow> = BTreeMap::new();
        for binding in &list.bindings {
            let row = ContainerRow::of(binding, findings.judge_binding(binding, &evidence));
            // A workload that is not tracked names no image.
            if !binding.image.is_empty() {
                let image = images.entry((row.image.clone(), &binding.digest)).or_default();
                image.add(binding, &row, &evidence);
            }
            containers.push(row);
        }
        let judge = |summary| SecretRow { findings: findings.judge_secret(&summary), summary };
        let secrets = Vec::from_iter(secrets.secrets.into_iter().map(judge));
        let digests_to_keep = findings.judge_retention(&retention);
        let mut images = Vec::from_iter(images.into_values());
        let charts = charts::draw(&mut images);

        let workloads = containers.iter().map(|row| (&row.namespace, &row.workload));
        let totals = Totals {
            namespaces: BTreeSet::from_iter(containers.iter().map(|row| &row.namespace)).len(),
            workloads: BTreeSet::from_iter(workloads).len(),
            images: images.len(),
            running_containers: containers.iter().map(|row| row.pods).sum(),
            secrets: secrets.len(),
            digests_to_keep,
        };
        let (findings, unchecked) = findings.finish();
        Self {
            generated: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            cluster,
            namespace: query.namespace.clone(),
            selector: selector.unwrap_or_default(),
            totals,
            findings,
            unchecked,
            charts,
            containers,
            images,
            secrets,
        }
    }

    pub fn title(&self) -> String {
        let place = if self.namespace.is_empty() { "all namespaces" } else { &self.namespace };
        format!("Images in {place}")
    }
}
