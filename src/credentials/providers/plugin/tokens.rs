//! A plugin's `tokenAttributes`, under the kubelet's rules.

use std::collections::HashSet;

use serde::Deserialize;

use crate::{credentials::is_object_name, support::excerpt};

/// The part of a kubelet plugin's config that asks for ServiceAccount tokens.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenAttributes {
    #[serde(default, rename = "serviceAccountTokenAudience")]
    pub audience: String,
    pub require_service_account: bool,
    cache_type: Option<String>,
    required_service_account_annotation_keys: Option<Vec<String>>,
    optional_service_account_annotation_keys: Option<Vec<String>>,
}

impl TokenAttributes {
    /// Whether the plugin's logins end with the token, and may be the token itself.
    pub fn is_cached_by_token(&self) -> bool {
        self.cache_type.as_deref() == Some("Token")
    }

    pub fn required_keys(&self) -> impl Iterator<Item = &String> {
        self.required_service_account_annotation_keys.iter().flatten()
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.required_keys().chain(self.optional_service_account_annotation_keys.iter().flatten())
    }

    pub fn check(&self, api_version: &str, api_audiences: &[String]) -> Result<(), String> {
        let mut seen = HashSet::new();
        let problem = if api_version != "credentialprovider.kubelet.k8s.io/v1" {
            "they need apiVersion credentialprovider.kubelet.k8s.io/v1".to_owned()
        } else if self.audience.is_empty() {
            "serviceAccountTokenAudience is empty".to_owned()
        } else if api_audiences.contains(&self.audience) {
            "serviceAccountTokenAudience is the API server's own, so that the plugin could act as \
             any ServiceAccount"
                .to_owned()
        } else if !matches!(self.cache_type.as_deref(), Some("Token" | "ServiceAccount")) {
            "cacheType must be Token or ServiceAccount".to_owned()
        } else if !self.require_service_account && self.required_keys().next().is_some() {
            "requiredServiceAccountAnnotationKeys needs requireServiceAccount: true".to_owned()
        } else if let Some(key) = self.keys().find(|key| !is_annotation_key(key)) {
            format!("\"{}\" is not an annotation key", excerpt(key))
        } else if let Some(key) = self.keys().find(|key| !seen.insert(*key)) {
            format!("the annotation key {key} is listed twice")
        } else {
            return Ok(());
        };
        Err(format!("tokenAttributes: {problem}"))
    }
}

/// `[DOMAIN/]NAME`, in either case.
fn is_annotation_key(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let (domain, name) = key.split_once('/').map_or((None, &*key), |(a, b)| (Some(a), b));
    domain.is_none_or(is_object_name) && name.len() <= 63 && is_object_name(&name.replace('_', "-"))
}
