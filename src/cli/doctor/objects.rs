//! The little of each Kubernetes object that the checks read.

use std::collections::BTreeMap;

use crate::image::pod::{Named, lenient};

/// One page of objects.
#[derive(serde::Deserialize)]
pub struct ObjectList<T> {
    pub items: Vec<T>,
}

lenient! {
    pub struct ObjectMeta {
        pub name: String,
        pub namespace: String,
        pub labels: BTreeMap<String, String>,
        pub annotations: BTreeMap<String, String>,
        pub deletion_timestamp: Option<String>,
    }

    /// Any object, for its metadata alone.
    pub struct AnyObject {
        pub metadata: ObjectMeta,
    }

    pub struct Deployment {
        pub metadata: ObjectMeta,
        pub spec: DeploymentSpec,
        pub status: DeploymentStatus,
    }

    pub struct DeploymentSpec {
        pub replicas: u32,
        pub selector: LabelSelector,
        pub template: SeenPod,
    }

    pub struct DeploymentStatus {
        pub conditions: Vec<SeenCondition>,
    }

    /// A pod or a template.
    pub struct SeenPod {
        pub metadata: ObjectMeta,
        pub spec: SeenSpec,
        pub status: SeenStatus,
    }

    pub struct SeenSpec {
        pub containers: Vec<SeenContainer>,
        pub service_account_name: String,
        pub image_pull_secrets: Vec<Named>,
    }

    pub struct SeenContainer {
        pub image: String,
        pub image_pull_policy: String,
        pub args: Vec<String>,
    }

    pub struct SeenStatus {
        pub conditions: Vec<SeenCondition>,
        pub container_statuses: Vec<ContainerReport>,
    }

    pub struct ContainerReport {
        pub state: BTreeMap<String, SeenCondition>,
        pub last_state: BTreeMap<String, SeenCondition>,
    }

    /// Also a container's state, which has only the last two fields.
    pub struct SeenCondition {
        pub r#type: String,
        pub status: String,
        pub reason: String,
        pub message: String,
    }

    /// A MutatingWebhookConfiguration or a ValidatingWebhookConfiguration.
    pub struct Registration {
        pub metadata: ObjectMeta,
        pub webhooks: Vec<Hook>,
    }

    pub struct Hook {
        pub name: String,
        pub failure_policy: String,
        pub client_config: ClientConfig,
        pub namespace_selector: LabelSelector,
        pub object_selector: LabelSelector,
    }

    pub struct ClientConfig {
        pub service: ServiceReference,
    }

    pub struct ServiceReference {
        pub namespace: String,
        pub name: String,
        pub path: String,
    }

    pub struct LabelSelector {
        match_labels: BTreeMap<String, String>,
        match_expressions: Vec<LabelRequirement>,
    }

    struct LabelRequirement {
        key: String,
        operator: String,
        values: Vec<String>,
    }

    pub struct AccessReview {
        pub status: AccessStatus,
    }

    pub struct AccessStatus {
        pub allowed: bool,
    }
}

impl SeenPod {
    pub fn is_ready(&self) -> bool {
        let is_ready = |it: &SeenCondition| it.r#type == "Ready" && it.status == "True";
        self.metadata.deletion_timestamp.is_none() && self.status.conditions.iter().any(is_ready)
    }
}

impl Deployment {
    /// Each value that the chart gives the daemon for `flag`.
    pub fn flag(&self, flag: &str) -> impl Iterator<Item = &str> {
        let args = self.spec.template.spec.containers.iter().flat_map(|it| &it.args);
        let values = args.filter_map(move |arg| arg.strip_prefix(flag)?.strip_prefix('='));
        values.flat_map(|value| value.split(','))
    }
}

impl Hook {
    /// The first segment of its path, such as `mutate`.
    pub fn route(&self) -> &str {
        self.client_config.service.path.split('/').nth(1).unwrap_or_default()
    }

    /// Two while the token is rotated.
    pub fn tokens(&self) -> impl Iterator<Item = &str> {
        self.client_config.service.path.split('/').skip(2).filter(|token| !token.is_empty())
    }
}

impl LabelSelector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let is_met = |it: &LabelRequirement| {
            let value = labels.get(&it.key);
            let is_listed = value.is_some_and(|value| it.values.contains(value));
            match it.operator.as_str() {
                "In" => is_listed,
                "NotIn" => !is_listed,
                "Exists" => value.is_some(),
                _ => value.is_none(),
            }
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(is_met)
    }

    /// The fewest labels that it matches.
    pub fn example(&self) -> BTreeMap<String, String> {
        let required = self.match_expressions.iter();
        let required = required.filter(|it| ["In", "Exists"].contains(&it.operator.as_str()));
        let first = |it: &LabelRequirement| it.values.first().cloned().unwrap_or_default();
        required.map(|it| (it.key.clone(), first(it))).chain(self.match_labels.clone()).collect()
    }
}
