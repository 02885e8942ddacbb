//! The operator's credentials, which come after a pod's own.

use std::{collections::HashMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use moka::sync::Cache;
use parking_lot::RwLock;
use smallvec::SmallVec;

use super::{
    Account, AccountProvider, Authorized, Credential, Dialect, DockerConfig, Fingerprinter,
    KeyRules, Login, Origin, OwnIdentity, Provider, Scope, StoredAccount, TokenIssuer,
    account::AccountTokens,
    acting::{ActingProvider, CachedProvider},
};
use crate::support::{Key, bounded_cache, reload};

pub const DOCKER_CONFIG_SOURCE: &str = "docker-config";
pub const EVERY_NAMESPACE: &str = "*";
const NOT_ALLOWED: &str = "--source-namespace does not allow the daemon's own identity";
const ACCOUNTS_CAPACITY: u64 = 16 << 20;
/// An account's names and its credential.
const ACCOUNT_WEIGHT: usize = 1024;

/// The operator's Docker config and providers, and which namespaces may use each.
pub struct Sources {
    pub(super) anonymous: Arc<Credential>,
    docker_config: Option<Arc<RwLock<DockerConfig>>>,
    /// Each with the credential that it has as the daemon.
    providers: Vec<(Arc<CachedProvider>, Arc<Credential>)>,
    /// `Some` with `--service-account-tokens`.
    accounts: Option<Accounts>,
    provider_timeout: Duration,
    fingerprinter: Fingerprinter,
    /// Sources that are allowed only in the listed namespaces.
    limits: HashMap<String, Vec<String>>,
    pub(super) key_rules: KeyRules,
}

struct Accounts {
    tokens: Arc<AccountTokens>,
    /// By provider and account. Each remembers when a refusal last forced a new login.
    credentials: Cache<(usize, Key), Arc<Credential>>,
}

impl Sources {
    pub fn new(
        providers: Vec<Arc<dyn Provider>>,
        timeout: Duration,
        limits: HashMap<String, Vec<String>>,
        fingerprinter: &Fingerprinter,
    ) -> Self {
        let issued = |provider| {
            let cached = CachedProvider::new(provider, timeout);
            (cached.clone(), Credential::issued(ActingProvider::new(cached, None), fingerprinter))
        };
        let providers = providers.into_iter().map(issued).collect();
        let anonymous =
            Credential::held(Login::Anonymous, Origin::of_kind("anonymous"), fingerprinter);
        let fingerprinter = fingerprinter.clone();
        Self {
            anonymous,
            docker_config: None,
            providers,
            accounts: None,
            provider_timeout: timeout,
            fingerprinter,
            limits,
            key_rules: KeyRules::Kubelet,
        }
    }

    /// Sets how the keys of every Docker config are matched.
    pub fn set_key_rules(&mut self, rules: KeyRules) {
        self.key_rules = rules;
    }

    /// Allows the daemon's own cloud identities only where the limits say so. No node has them, so
    /// in a cluster they would show a tenant images that its pods cannot pull.
    pub fn restrict_cloud_identities(&mut self) {
        for (cached, _) in &self.providers {
            let name = cached.provider.name();
            let own_identity = cached.provider.for_accounts().map(|one| one.terms().own_identity);
            if own_identity != Some(OwnIdentity::WhenAllowed) || self.limits.contains_key(name) {
                continue;
            }
            self.limits.insert(name.to_owned(), Vec::new());
            if self.accounts.is_none() {
                tracing::warn!(
                    "the daemon's own {name} identity serves no namespace: \
                     add --source-namespace {name}=NAMESPACE, or {name}=* for all"
                );
            }
        }
    }

    /// Lets providers act as each pod's ServiceAccount.
    pub fn use_account_tokens(&mut self, issuer: TokenIssuer) {
        let weigh = |credential: &Arc<Credential>| {
            let annotations = credential.account().into_iter().flat_map(|one| &one.annotations);
            ACCOUNT_WEIGHT + annotations.map(|(key, value)| key.len() + value.len()).sum::<usize>()
        };
        let credentials = bounded_cache(ACCOUNTS_CAPACITY, weigh).build();
        let tokens = AccountTokens::new(issuer, self.provider_timeout);
        self.accounts = Some(Accounts { tokens, credentials });
    }

    pub(super) fn act_as_accounts(&self) -> bool {
        self.account_providers().next().is_some()
    }

    /// The annotations of ServiceAccounts that any provider reads.
    pub fn annotation_keys(&self) -> Vec<String> {
        self.account_providers().flat_map(|one| one.terms().annotation_keys.clone()).collect()
    }

    fn account_providers(&self) -> impl Iterator<Item = &dyn AccountProvider> {
        let providers = self.providers.iter().filter(|_| self.accounts.is_some());
        providers.filter_map(|(cached, _)| cached.provider.for_accounts())
    }

    /// Adds a Docker config file, and follows its changes. Removing the file withdraws its logins.
    pub fn follow_docker_config(
        &mut self,
        path: PathBuf,
        fingerprinter: Fingerprinter,
    ) -> Result<(), String> {
        let parse = move |[bytes]: [&[u8]; 1]| {
            DockerConfig::parse(
                bytes,
                Dialect::Docker,
                &Origin::of_kind(DOCKER_CONFIG_SOURCE),
                &fingerprinter,
            )
            .map_err(|error| error.to_string())
        };
        self.docker_config = Some(reload::follow([path], parse, || Some(DockerConfig::default()))?);
        Ok(())
    }

    pub fn allows(&self, source: &str, asker: &Authorized<Scope>) -> bool {
        let names_it = |allowed: &Vec<String>| {
            allowed
                .iter()
                .any(|name| name == EVERY_NAMESPACE || Some(&**name) == asker.scope().namespace())
        };
        !asker.is_stranger() && self.limits.get(source).is_none_or(names_it)
    }

    /// Appends the credentials on offer for `repository`, in order.
    pub(super) fn offer(
        &self,
        repository: &str,
        asker: &Authorized<Scope>,
        account: Option<&StoredAccount>,
        to: &mut SmallVec<[Arc<Credential>; 2]>,
    ) {
        self.offer_docker_config(repository, asker, to);
        for (position, (cached, own)) in self.providers.iter().enumerate() {
            if cached.provider.covers(repository) {
                to.extend(self.as_account(position, asker, account));
                to.extend(self.allows_own(&*cached.provider, asker).then(|| own.clone()));
            }
        }
    }

    /// The same for the Docker config alone, which stands for the node's own logins.
    pub(super) fn offer_docker_config(
        &self,
        repository: &str,
        asker: &Authorized<Scope>,
        to: &mut SmallVec<[Arc<Credential>; 2]>,
    ) {
        if let Some(config) =
            self.docker_config.as_ref().filter(|_| self.allows(DOCKER_CONFIG_SOURCE, asker))
        {
            let config = config.read();
            let matches = self.key_rules.matching(config.entries.iter(), repository);
            to.extend(matches.into_iter().map(|(_, held)| held.clone()));
        }
    }

    /// Why each provider that covers `repository` and could act as an account offers nothing.
    pub(super) fn passed_over(
        &self,
        repository: &str,
        asker: &Authorized<Scope>,
        account: Option<&StoredAccount>,
    ) -> Vec<String> {
        let providers = self.providers.iter().map(|(cached, _)| &*cached.provider);
        let unused =
            providers.filter(|one| one.covers(repository) && !self.allows_own(*one, asker));
        let reason = |provider: &dyn Provider| {
            let (name, acting) = (provider.name(), provider.for_accounts()?);
            let is_cloud = acting.terms().own_identity == OwnIdentity::WhenAllowed;
            let why = match (asker.scope(), account) {
                _ if asker.is_stranger() || !(is_cloud || self.allows(name, asker)) => {
                    return None;
                }
                _ if self.accounts.is_none() && is_cloud => {
                    return Some(format!("{name} is not tried: {NOT_ALLOWED}"));
                }
                _ if self.accounts.is_none() => {
                    "it has tokenAttributes, and --service-account-tokens is not set".to_owned()
                }
                (Scope::Pod(pod), Some(account)) => {
                    let objection = acting.objection(&account.annotations)?;
                    format!("ServiceAccount {}/{} {objection}", pod.namespace, pod.service_account)
                }
                (Scope::Pod(_), None) => "the pod's ServiceAccount is not to be had".to_owned(),
                _ => "the call names no ServiceAccount".to_owned(),
            };
            let why = if is_cloud { format!("{why}, and {NOT_ALLOWED}") } else { why };
            Some(format!("{name} is not tried: {why}"))
        };
        unused.filter_map(reason).collect()
    }

    /// A sentence for the Docker config and each plugin that `--source-namespace` keeps from `asker`.
    /// It does not depend on what the Docker config holds, which is not the asker's to know.
    pub(super) fn withheld(&self, repository: &str, asker: &Authorized<Scope>) -> Vec<String> {
        let is_cloud = |provider: &dyn Provider| {
            let acting = provider.for_accounts();
            acting.is_some_and(|one| one.terms().own_identity == OwnIdentity::WhenAllowed)
        };
        let providers = self.providers.iter().map(|(cached, _)| &*cached.provider);
        let plugins = providers.filter(|one| one.covers(repository) && !is_cloud(*one));
        let mut names = Vec::from_iter(plugins.map(|plugin| plugin.name()));
        if self.docker_config.is_some() {
            names.insert(0, DOCKER_CONFIG_SOURCE);
        }
        names.retain(|name| !asker.is_stranger() && !self.allows(name, asker));
        let sentence =
            |name| format!("{name} is not tried: --source-namespace keeps it for others");
        names.into_iter().map(sentence).collect()
    }

    fn allows_own(&self, provider: &dyn Provider, asker: &Authorized<Scope>) -> bool {
        let has_tokens = self.accounts.is_some();
        let may_be_allowed = match provider.for_accounts().map(|one| one.terms().own_identity) {
            None | Some(OwnIdentity::WhenAllowed) => true,
            Some(OwnIdentity::Never) => false,
            Some(OwnIdentity::WithoutPod) => has_tokens && asker.scope().namespace().is_none(),
        };
        may_be_allowed && self.allows(provider.name(), asker)
    }

    /// The credential of the provider at `position` as the asker's own ServiceAccount.
    fn as_account(
        &self,
        position: usize,
        asker: &Authorized<Scope>,
        stored: Option<&StoredAccount>,
    ) -> Option<Arc<Credential>> {
        let (accounts, stored, (cached, _)) =
            (self.accounts.as_ref()?, stored?, &self.providers[position]);
        let (Scope::Pod(pod), acting) = (asker.scope(), cached.provider.for_accounts()?) else {
            return None;
        };
        // For a cloud, `--source-namespace` limits the daemon's identity. For a plugin it limits the plugin.
        let terms = acting.terms();
        let is_open = terms.own_identity == OwnIdentity::WhenAllowed
            || self.allows(cached.provider.name(), asker);
        if !is_open || acting.objection(&stored.annotations).is_some() {
            return None;
        }
        let passed =
            stored.annotations.iter().filter(|(key, _)| terms.annotation_keys.contains(key));
        let account = Account::new(
            accounts.tokens.clone(),
            [&pod.namespace, &pod.service_account, &stored.uid],
            passed.map(|(key, value)| (key.clone(), value.clone())).collect(),
        );
        Some(accounts.credentials.get_with((position, account.key()), || {
            Credential::issued(
                ActingProvider::new(cached.clone(), Some(account)),
                &self.fingerprinter,
            )
        }))
    }
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").finish_non_exhaustive()
    }
}
