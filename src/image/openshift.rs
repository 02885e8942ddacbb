//! What OpenShift's API says of the registries that its nodes pull from.

use serde::Deserialize;

/// The objects from which OpenShift writes each node's `registries.conf` and `policy.json`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpenShiftConfig {
    /// From each `ImageDigestMirrorSet` and `ImageContentSourcePolicy`.
    pub digest_mirrors: Vec<MirrorSet>,
    /// From each `ImageTagMirrorSet`.
    pub tag_mirrors: Vec<MirrorSet>,
    pub registry_sources: RegistrySources,
}

/// One source, with its mirrors by preference.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MirrorSet {
    pub source: String,
    pub mirrors: Vec<String>,
    pub mirror_source_policy: String,
}

/// `spec.registrySources` of the cluster's `Image`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RegistrySources {
    pub allowed_registries: Vec<String>,
    pub blocked_registries: Vec<String>,
    pub insecure_registries: Vec<String>,
    pub container_runtime_search_registries: Vec<String>,
}
