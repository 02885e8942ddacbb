//! The ordered credentials of exactly one scope.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Authorized, Credential, DockerConfig, Pattern, Scope, Sources, StoredAccount};
use crate::image::{DOCKER_HUB, Failure, Repository, split_port};

const MAX_HINTS: usize = 16;

/// Has no way to merge with another, so one workload's login cannot reach another's look-up.
#[derive(Clone, Debug)]
pub struct Keyring {
    owner: Authorized<Scope>,
    sources: Arc<Sources>,
    /// In the pod's order.
    pub(super) configs: SmallVec<[Arc<DockerConfig>; 2]>,
    /// The pod's, where a provider may act as it.
    pub(super) account: Option<Arc<StoredAccount>>,
    /// What was passed over.
    pub warnings: Vec<String>,
    /// Those of `warnings` that the pod's author can mend, such as a Secret that does not exist.
    pub faults: Vec<String>,
    /// A Secret or ServiceAccount that the kubelet could read and the daemon could not.
    pub unreadable: Option<Failure>,
}

impl Keyring {
    pub(super) fn new(owner: &Authorized<Scope>, sources: &Arc<Sources>) -> Self {
        let (owner, sources) = (owner.clone(), sources.clone());
        let (configs, warnings, faults) = Default::default();
        Self { owner, sources, configs, account: None, warnings, faults, unreadable: None }
    }

    pub(super) fn note_fault(&mut self, fault: String) {
        self.warnings.push(fault.clone());
        self.faults.push(fault);
    }

    pub(super) fn owner(&self) -> &Authorized<Scope> {
        &self.owner
    }

    pub(super) fn anonymous(&self) -> Arc<Credential> {
        self.sources.anonymous.clone()
    }

    /// For `name`, a `host/path`: the scope's own, then those that the operator allows it.
    pub(super) fn credentials(&self, name: &str) -> SmallVec<[Arc<Credential>; 2]> {
        let own = self.sources.key_rules.matching(self.entries(), name).into_iter();
        let mut credentials = own.map(|(_, credential)| credential.clone()).collect();
        self.sources.offer(name, &self.owner, self.account.as_deref(), &mut credentials);
        credentials
    }

    /// The login that the runtime itself holds for `name`: the Docker config's closest match.
    pub(super) fn node_login(&self, name: &str) -> Option<Arc<Credential>> {
        let mut logins = SmallVec::new();
        self.sources.offer_docker_config(name, &self.owner, &mut logins);
        logins.into_iter().next()
    }

    /// Providers that cover `repository` but do not serve this scope, each with the reason.
    pub(super) fn passed_over(&self, repository: &Repository) -> Vec<String> {
        self.sources.passed_over(repository.as_str(), &self.owner, self.account.as_deref())
    }

    /// The operator's sources that are kept for other namespaces.
    pub fn withheld(&self, repository: &Repository) -> Vec<String> {
        self.sources.withheld(repository.as_str(), &self.owner)
    }

    /// Entries that look meant for `repository` but do not match it, and where else a node may differ.
    pub fn near_misses(&self, repository: &Repository) -> Vec<String> {
        let tried = self.sources.key_rules.matching(self.entries(), repository.as_str());
        let untried =
            self.entries().filter(|entry| !tried.iter().any(|tried| std::ptr::eq(*tried, *entry)));
        let hints = untried.filter_map(|(pattern, credential)| {
            Some(format!("{} is not tried: {}", credential.origin, near_miss(pattern, repository)?))
        });
        let as_accounts = self.credentials(repository.as_str()).into_iter();
        let as_accounts =
            as_accounts.filter(|credential| !credential.origin.service_account.is_empty());
        let unbound = as_accounts.map(|credential| {
            format!(
                "{} gets a token that is bound to no pod: a trust policy that tests pod claims refuses it",
                credential.origin
            )
        });
        hints.take(MAX_HINTS).chain(unbound).collect()
    }

    fn entries(&self) -> impl Iterator<Item = &(Pattern, Arc<Credential>)> + Clone {
        self.configs.iter().flat_map(|config| &config.entries)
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
