//! The rows of a report's tables.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::{
    cli::{bindings, images::Evidence, secrets::SecretSummary},
    proto::{Binding, VerificationStatus},
};

/// One container of one workload.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerRow {
    pub namespace: String,
    pub workload: String,
    container: String,
    pub image: String,
    status: String,
    message: String,
    pub pods: u64,
    user: String,
    root: Option<bool>,
    newer: String,
    /// By their IDs.
    findings: Vec<String>,
}

/// One reference at one digest, whoever uses it.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageRow {
    image: String,
    digest: String,
    pub platforms: Vec<String>,
    pub age_days: Option<u64>,
    pub base: String,
    pub signature: Signature,
    sbom: Option<bool>,
    /// Whether its config could be read.
    pub is_read: bool,
    namespaces: BTreeSet<String>,
    containers: usize,
    pods: u64,
    findings: BTreeSet<String>,
    /// For each chart, the position of its bar.
    pub bars: Vec<usize>,
}

/// One pull secret.
#[derive(Serialize)]
pub struct SecretRow {
    #[serde(flatten)]
    pub summary: SecretSummary,
    pub findings: Vec<String>,
}

impl ContainerRow {
    pub fn of(binding: &Binding, findings: Vec<String>) -> Self {
        let pods = binding.running.iter().map(|running| u64::from(running.count.unsigned_abs()));
        Self {
            namespace: bindings::namespace(binding),
            workload: bindings::workload(binding),
            container: bindings::container(binding),
            image: bindings::image_to_share(binding).to_owned(),
            status: bindings::status(binding),
            message: binding.failure.as_ref().map(|it| it.message.clone()).unwrap_or_default(),
            pods: pods.sum(),
            user: binding.user.clone(),
            root: binding.root,
            newer: binding.newer.as_ref().map(|newer| newer.tag.clone()).unwrap_or_default(),
            findings,
        }
    }
}

impl ImageRow {
    pub fn add(&mut self, binding: &Binding, row: &ContainerRow, evidence: &Evidence) {
        if !self.is_read {
            let attached = evidence.attached(binding).ok();
            self.image.clone_from(&row.image);
            self.digest.clone_from(&binding.digest);
            self.platforms.clone_from(&binding.platforms);
            self.age_days = bindings::age(binding).map(|age| age.as_secs() / 86_400);
            self.base.clone_from(&binding.base_name);
            self.sbom = attached.map(|attached| attached.has_sbom);
            self.is_read = bindings::why_unread(binding).is_none();
        }
        // Each namespace may have its own trust rule.
        self.signature = self.signature.max(Signature::of(binding, evidence));
        self.namespaces.insert(row.namespace.clone());
        self.containers += 1;
        self.pods += row.pods;
        self.findings.extend(row.findings.iter().cloned());
    }
}

/// What is known of an image's signatures. Of two, the later is the one to show.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Signature {
    #[default]
    Unknown,
    Unsigned,
    /// It has one, and no trust policy says whose it must be.
    Signed,
    Verified,
    /// It has none that the trust policy accepts.
    Untrusted,
}

impl Signature {
    fn of(binding: &Binding, evidence: &Evidence) -> Self {
        let verdict = binding.verification.as_ref().map(|verification| verification.status());
        match (verdict, evidence.attached(binding).map(|attached| attached.has_signature)) {
            (Some(VerificationStatus::Verified), _) => Self::Verified,
            (_, Ok(false)) => Self::Unsigned,
            (Some(VerificationStatus::Unverified), _) => Self::Untrusted,
            (_, Ok(true)) => Self::Signed,
            (_, Err(_)) => Self::Unknown,
        }
    }
}
