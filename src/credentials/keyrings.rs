//! From a scope to its keyring.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use moka::sync::Cache;
use smallvec::SmallVec;
use tokio::time::timeout;
use tracing::Instrument;

use super::{
    Authorities, Authorized, Dialect, DockerConfig, Fingerprinter, Keyring, Origin, PodScope,
    Principal, Scope, SecretStore, Sources, StoreError, StoredAccount,
    docker_config::MAX_CONFIG_BYTES,
    is_object_name,
    pattern::matching,
    pull_secret::{PullSecret, SecretContent},
    reads::{Need, ObjectCache, Read, ReadSettings, Reading, Source, Turns, qualified},
};
use crate::{
    image::{Failure, Reason, Repository},
    support::{Key, bounded_cache, excerpt},
    sync::budget::Tenant,
};

const MAX_PULL_SECRETS: usize = 64;
const INLINE_CAPACITY: u64 = 16 << 20;
const INLINE_LIFETIME: Duration = Duration::from_secs(600);
const HINT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Keyrings {
    store: Option<Arc<dyn SecretStore>>,
    secrets: ObjectCache<Arc<PullSecret>>,
    service_accounts: ObjectCache<Arc<StoredAccount>>,
    inline: Cache<Key, Arc<DockerConfig>>,
    sources: Arc<Sources>,
    fingerprinter: Fingerprinter,
}

impl Keyrings {
    pub fn new(
        settings: ReadSettings,
        store: Option<Arc<dyn SecretStore>>,
        sources: Sources,
        fingerprinter: Fingerprinter,
    ) -> (Arc<Self>, Authorities) {
        let breaker = store.as_ref().map(|store| store.breaker()).unwrap_or_default();
        let turns = Arc::new(Turns::new());
        let keyrings = Self {
            store,
            secrets: ObjectCache::new(settings, breaker.clone(), turns.clone()),
            service_accounts: ObjectCache::new(settings, breaker, turns),
            inline: bounded_cache(INLINE_CAPACITY, |config: &Arc<DockerConfig>| config.weight)
                .time_to_live(INLINE_LIFETIME)
                .build(),
            sources: Arc::new(sources),
            fingerprinter,
        };
        (Arc::new(keyrings), Authorities::new())
    }

    pub async fn of(
        &self,
        owner: &Authorized<Scope>,
        reading: Reading,
    ) -> Result<Keyring, Failure> {
        let empty = || Keyring::new(owner, &self.sources);
        match owner.scope() {
            Scope::None => Ok(empty()),
            Scope::Inline(bytes) => self.inline(empty(), bytes),
            Scope::Pod(pod) => match self.pod(empty(), pod, reading).await {
                Err(Failure { reason: Reason::MalformedCredentials, .. })
                    if reading == Reading::Reuse =>
                {
                    Box::pin(self.pod(empty(), pod, Reading::Again)).await
                }
                keyring => keyring,
            },
        }
    }

    pub fn forget_secret(&self, namespace: &str, name: &str) {
        self.secrets.forget(namespace, name);
    }

    pub fn forget_service_account(&self, namespace: &str, name: &str) {
        self.service_accounts.forget(namespace, name);
    }

    /// Whether a provider reads this annotation of ServiceAccounts.
    pub fn reads_annotation(&self, key: &str) -> bool {
        self.sources.reads_annotation(key)
    }

    /// What else could have opened `repository` for a keyring that failed to, and why it was not tried.
    pub async fn hints(&self, keyring: &Keyring, repository: &Repository) -> Vec<String> {
        let hidden = timeout(HINT_TIMEOUT, self.hidden_secret(keyring, repository)).await;
        hidden.ok().flatten().into_iter().chain(keyring.passed_over(repository)).collect()
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    fn inline(&self, mut keyring: Keyring, bytes: &[u8]) -> Result<Keyring, Failure> {
        if bytes.len() > MAX_CONFIG_BYTES {
            return Err(
                Reason::TooLarge.because("the inline Docker config exceeds the limit of 1 MiB")
            );
        }
        let parse = || {
            DockerConfig::parse(
                bytes,
                Dialect::Docker,
                &Origin::of_kind("inline"),
                &self.fingerprinter,
            )
        };
        let config = self
            .inline
            .try_get_with(Key::of(&[bytes]), || parse().map(Arc::new))
            .map_err(|error| {
                Reason::MalformedCredentials
                    .because(format!("the inline Docker config is malformed: {error}"))
            })?;
        keyring.warnings.extend(config.hint.map(|hint| format!("the inline Docker config {hint}")));
        keyring.configs.push(config);
        Ok(keyring)
    }

    async fn pod(
        &self,
        mut keyring: Keyring,
        pod: &PodScope,
        reading: Reading,
    ) -> Result<Keyring, Failure> {
        let store = self.store.as_ref().ok_or_else(|| {
            Reason::NoCluster
                .because("a pod identity needs a cluster: run in one or set --kubeconfig")
        })?;
        let need = need(&keyring, reading);

        let inherits = pod.inherits_pull_secrets;
        let is_identity = self.sources.act_as_accounts();
        let mut account = None;
        if inherits || is_identity {
            let (namespace, name) = (&pod.namespace, &pod.service_account);
            let read = match self.service_accounts.at_hand(namespace, name, need) {
                None => Box::pin(self.service_account(store, pod, need)).await,
                read => read,
            };
            account =
                ObjectName { kind: "ServiceAccount", namespace, name }.accept(read, &mut keyring);
            keyring.account = account.clone().filter(|_| is_identity);
        }
        let names = match &account {
            Some(account) if inherits => &account.pull_secrets,
            _ => &pod.pull_secrets,
        };
        let names = distinct(names)?.into_iter();
        let at_hand =
            names.clone().map(|name| self.secrets.at_hand(&pod.namespace, name, need).map(Some));
        let reads: SmallVec<[_; 2]> = match at_hand.collect() {
            Some(reads) => reads,
            // All at once, so that a slow API server is waited for only once.
            None => {
                let read = |name| self.secret(store, &pod.namespace, name, need);
                Box::pin(join_all(names.clone().map(String::as_str).map(read))).await.into()
            }
        };
        for (name, read) in names.zip(reads) {
            let object = ObjectName { kind: "Secret", namespace: &pod.namespace, name };
            let Some(secret) = object.accept(read, &mut keyring) else { continue };
            match &secret.content {
                SecretContent::Config(config) => {
                    keyring.warnings.extend(config.hint.map(|hint| format!("{object} {hint}")));
                    keyring.configs.push(config.clone());
                }
                SecretContent::Ignored(why) => {
                    keyring.warnings.push(format!("{object} is skipped: {why}"))
                }
                // On a node, too, one malformed Secret fails the pull.
                SecretContent::Malformed(error) => {
                    return Err(Reason::MalformedCredentials
                        .because(format!("{object} is malformed: {error}")));
                }
            }
        }
        Ok(keyring)
    }

    /// A Secret of the ServiceAccount that matches, where the pod's own list takes its place.
    async fn hidden_secret(&self, keyring: &Keyring, repository: &Repository) -> Option<String> {
        let (Scope::Pod(pod), Some(store)) = (keyring.owner().scope(), &self.store) else {
            return None;
        };
        if pod.inherits_pull_secrets {
            return None;
        }
        let need = need(keyring, Reading::Reuse);
        let account = self.service_account(store, pod, need).await?.value.ok()??;
        let hidden = account.pull_secrets.iter().filter(|name| !pod.pull_secrets.contains(name));
        for name in hidden.take(MAX_PULL_SECRETS) {
            let read = self.secret(store, &pod.namespace, name, need).await;
            if let Some(secret) = read.and_then(|read| read.value.ok()?)
                && let SecretContent::Config(config) = &secret.content
                && !matching(config.entries.iter(), repository.as_str()).is_empty()
            {
                let PodScope { namespace, service_account, .. } = &**pod;
                let cause = if pod.pull_secrets.is_empty() {
                    "an account's pull secrets are copied only when a pod is created: create the pod again"
                } else {
                    "the pod's own imagePullSecrets replace the account's: list it there too"
                };
                return Some(format!(
                    "Secret {namespace}/{name} of ServiceAccount {service_account} matches but is not \
                     tried, because {cause}"
                ));
            }
        }
        None
    }

    /// `None` for a name that no ServiceAccount can have.
    async fn service_account(
        &self,
        store: &Arc<dyn SecretStore>,
        pod: &PodScope,
        need: Need,
    ) -> Option<Read<Arc<StoredAccount>>> {
        let (namespace, name) = (&pod.namespace, &pod.service_account);
        if !is_object_name(name) {
            return None;
        }
        let parts = (store.clone(), self.sources.clone(), namespace.clone(), name.clone());
        let read = move |_| {
            let (store, sources, namespace, name) = parts.clone();
            let span = tracing::debug_span!("secret", name = qualified(&namespace, &name));
            let read = async move {
                let account = store.service_account(&namespace, &name).await?;
                Ok(account.map(|mut account| {
                    account.annotations.retain(|key, _| sources.reads_annotation(key));
                    Arc::new(account)
                }))
            };
            read.instrument(span)
        };
        let is_watched = store.watches_service_account(namespace, name);
        let source = Source::new(Tenant::of(namespace), read);
        Some(self.service_accounts.get(namespace, name, need, is_watched, source).await)
    }

    /// `None` for a name that no Secret can have.
    async fn secret(
        &self,
        store: &Arc<dyn SecretStore>,
        namespace: &str,
        name: &str,
        need: Need,
    ) -> Option<Read<Arc<PullSecret>>> {
        if !is_object_name(name) {
            return None;
        }
        let parts =
            (store.clone(), self.fingerprinter.clone(), namespace.to_owned(), name.to_owned());
        let read = move |last| {
            let (store, fingerprinter, namespace, name) = parts.clone();
            let full_name = qualified(&namespace, &name);
            let span = tracing::debug_span!("secret", name = full_name);
            let read = async move {
                let stored = store.secret(&namespace, &name).await?;
                Ok(stored.map(|stored| PullSecret::new(&stored, full_name, last, &fingerprinter)))
            };
            read.instrument(span)
        };
        let is_watched = store.watches_secret(namespace, name);
        let source = Source::new(Tenant::of(namespace), read);
        Some(self.secrets.get(namespace, name, need, is_watched, source).await)
    }
}

/// Without empty and repeated names, which add no login.
fn distinct(names: &[String]) -> Result<SmallVec<[&String; 2]>, Failure> {
    let mut distinct = SmallVec::new();
    for name in names {
        if name.is_empty() || distinct.contains(&name) {
            continue;
        }
        if distinct.len() == MAX_PULL_SECRETS {
            return Err(Reason::TooLarge.because(format!(
                "the identity lists more than the limit of {MAX_PULL_SECRETS} pull secrets"
            )));
        }
        distinct.push(name);
    }
    Ok(distinct)
}

fn need(keyring: &Keyring, reading: Reading) -> Need {
    Need { reading, is_callers: !matches!(keyring.owner().principal(), Principal::Warmer) }
}

struct ObjectName<'a> {
    kind: &'static str,
    namespace: &'a str,
    name: &'a str,
}

impl ObjectName<'_> {
    /// The object, if there is one to use. Whatever stands in the way is noted on `keyring`.
    fn accept<T>(&self, read: Option<Read<T>>, keyring: &mut Keyring) -> Option<T> {
        let Some(read) = read else {
            keyring.warnings.push(format!("{self} was not found: that is not a valid name"));
            return None;
        };
        let unreadable = match read.value {
            Ok(value) => {
                if read.doubt.is_some() {
                    let age = read.read_at.elapsed().as_secs();
                    keyring.warnings.push(format!(
                        "the API server is unavailable; using {self} as read {age}s ago"
                    ));
                }
                if value.is_none() {
                    keyring.warnings.push(format!("{self} was not found"));
                }
                return value;
            }
            Err(StoreError::Forbidden) => Reason::SecretUnreadable.because(format!(
                "imgmeta may not read {self}: the account that it runs as needs the verb get on {}s in namespace {}",
                self.kind.to_ascii_lowercase(),
                self.namespace,
            )),
            Err(StoreError::Unavailable(cause)) => Reason::ClusterUnavailable
                .because(format!("the API server is unavailable to read {self}: {cause}")),
        };
        keyring.warnings.push(unreadable.message.clone());
        keyring.unreadable.get_or_insert(unreadable);
        None
    }
}

impl std::fmt::Display for ObjectName<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, excerpt(self.name))
    }
}
