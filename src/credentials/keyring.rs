//! The ordered credentials of exactly one scope.

use std::sync::Arc;

use super::{
    Access, Borrower, Credential, DockerConfig, Keyrings, Material, Pattern, Subject,
    access::lookup_name, pattern::matching,
};
use crate::{
    endpoint::Endpoint,
    failure::{Failure, Reason},
    few::Few,
    image::{DOCKER_HUB, Repository, Selector, split_port},
};

const MAX_CANDIDATES: usize = 128;
const MAX_HINTS: usize = 16;

/// Has no way to merge with another, so one workload's login cannot reach another's look-up.
#[derive(Debug, Default)]
pub struct Keyring {
    /// In the pod's order.
    pub(super) configs: Few<Arc<DockerConfig>>,
    /// What was passed over.
    pub warnings: Vec<String>,
    /// A Secret or ServiceAccount that the kubelet could read and the daemon could not.
    pub gap: Option<Failure>,
}

impl Keyring {
    /// Everything to try for `subject`: each endpoint in turn, and at each the kubelet's order.
    pub fn accesses(
        &self,
        keyrings: &Keyrings,
        borrower: Borrower,
        endpoints: &[Arc<Endpoint>],
        repository: &Repository,
        subject: &Subject,
    ) -> Result<Vec<Access>, Failure> {
        let mut accesses = Vec::with_capacity(1);
        for (position, endpoint) in endpoints.iter().enumerate() {
            let withheld = matches!(borrower, Borrower::Stranger) && endpoint.carries_credentials();
            if withheld || !serves(endpoint, subject, position + 1 == endpoints.len()) {
                continue;
            }
            let name = lookup_name(endpoint, repository);
            let mut credentials = self.matching(&name);
            keyrings.sources().offer(&name, borrower, &mut credentials);
            if credentials.len() > MAX_CANDIDATES {
                let message = format!(
                    "more than the limit of {MAX_CANDIDATES} credentials match {repository}"
                );
                return Err(Reason::TooLarge.because(message));
            }
            let any_matched = !credentials.is_empty();
            let any_held = credentials
                .iter()
                .any(|credential| matches!(credential.material(), Material::Held(_)));
            let access = |credential, last_resort| {
                Access::new(endpoint, repository, subject, credential, last_resort)
            };
            accesses.extend(credentials.into_iter().map(|credential| access(credential, false)));
            if !any_held {
                accesses.push(access(keyrings.anonymous().clone(), any_matched));
            }
        }
        if accesses.is_empty() {
            return Err(Reason::RegistryNotAllowed.because(format!(
                "--hosts-dir leaves this call no endpoint for {}: none has the capability, or each holds \
                 the daemon's credentials and the call names no namespace",
                repository.registry()
            )));
        }
        Ok(accesses)
    }

    /// Entries that look meant for `repository` but do not match it, each with the reason.
    pub fn near_misses(&self, repository: &Repository) -> Vec<String> {
        let tried = matching(self.entries(), repository.as_str());
        let untried =
            self.entries().filter(|entry| !tried.iter().any(|tried| std::ptr::eq(*tried, *entry)));
        let hints = untried.filter_map(|(pattern, credential)| {
            Some(format!("{} is not tried: {}", credential.origin, near_miss(pattern, repository)?))
        });
        hints.take(MAX_HINTS).collect()
    }

    pub(super) fn matching(&self, name: &str) -> Few<Arc<Credential>> {
        matching(self.entries(), name)
            .into_iter()
            .map(|(_, credential)| credential.clone())
            .collect()
    }

    fn entries(&self) -> impl Iterator<Item = &(Pattern, Arc<Credential>)> + Clone {
        self.configs.iter().flat_map(|config| &config.entries)
    }
}

fn serves(endpoint: &Endpoint, subject: &Subject, is_upstream: bool) -> bool {
    let can = endpoint.capabilities;
    match subject {
        Subject::Manifest(Selector::Tag(_)) => can.resolve && can.pull,
        Subject::Manifest(Selector::Digest(_)) => can.pull,
        // A mirror lists only what it happens to hold, and a list must be complete.
        Subject::Tags => is_upstream,
        Subject::Referrers(_) => can.referrers || is_upstream,
    }
}

fn near_miss(pattern: &Pattern, repository: &Repository) -> Option<String> {
    let registry = repository.registry();
    let ((key_host, key_port), (host, port)) =
        (split_port(pattern.authority()), split_port(registry));
    let is_hub_alias = key_host.ends_with(".docker.io") || key_host.ends_with("hub.docker.com");
    if registry == DOCKER_HUB && is_hub_alias && pattern.as_str() != "index.docker.io" {
        Some(
            "for Docker Hub the kubelet takes only docker.io or https://index.docker.io/v1/"
                .to_owned(),
        )
    } else if !super::host_matches(&key_host.to_ascii_lowercase(), &host.to_ascii_lowercase()) {
        None
    } else if key_port != port {
        Some(format!("its port must be written exactly as in the image, {registry}"))
    } else if !super::host_matches(key_host, host) {
        Some(format!("hosts are compared case-sensitively, and the image has {registry}"))
    } else {
        Some(format!("its path is not a prefix of {}", repository.path()))
    }
}
