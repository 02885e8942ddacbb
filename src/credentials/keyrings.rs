//! From a scope to its keyring.

mod listed;

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
pub use listed::{ListedSecret, SecretFault};
use moka::sync::Cache;
use smallvec::SmallVec;
use tokio::time::timeout;

use super::{
    Authorized, Dialect, DockerConfig, Fingerprinter, Keyring, Origin, PodScope, Principal,
    PullSecret, Read, ReadPurpose, Reading, Scope, SecretStore, Sources, StoreError, StoredAccount,
    docker_config::MAX_CONFIG_BYTES, is_object_name, pattern::matching, pull_secret::SecretContent,
};
use crate::{
    image::{Failure, Reason, Repository},
    support::{Key, bounded_cache, excerpt},
    sync::Priority,
};

/// The most that one identity may list.
pub const MAX_PULL_SECRETS: usize = 64;
const INLINE_CAPACITY: u64 = 16 << 20;
const INLINE_LIFETIME: Duration = Duration::from_secs(600);
const HINT_TIMEOUT: Duration = Duration::from_secs(1);

/// Builds the keyring of any scope, from its Secrets or inline config and the operator's sources.
pub struct Keyrings {
    store: Option<Arc<dyn SecretStore>>,
    inline: Cache<Key, Arc<DockerConfig>>,
    sources: Arc<Sources>,
    fingerprinter: Fingerprinter,
}

impl Keyrings {
    pub fn new(
        store: Option<Arc<dyn SecretStore>>,
        sources: Sources,
        fingerprinter: Fingerprinter,
    ) -> Arc<Self> {
        let keyrings = Self {
            store,
            inline: bounded_cache(INLINE_CAPACITY, |config: &Arc<DockerConfig>| config.weight)
                .time_to_live(INLINE_LIFETIME)
                .build(),
            sources: Arc::new(sources),
            fingerprinter,
        };
        Arc::new(keyrings)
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

    /// The failure of a call whose deadline came while its Secrets were being read.
    pub fn lateness(&self) -> Failure {
        if self.store.as_ref().is_some_and(|store| store.is_backlogged()) {
            return Reason::Overloaded.because(
                "the call's time went in the daemon's own queue of reads from the API server",
            );
        }
        Reason::ClusterUnavailable
            .because("the API server did not answer before the call's deadline")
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
        let store = self.store.as_deref().ok_or_else(|| {
            Reason::NoCluster
                .because("a pod identity needs a cluster: run in one or set --kubeconfig")
        })?;
        let purpose = purpose(&keyring, reading);

        let inherits = pod.inherits_pull_secrets;
        let is_identity = self.sources.act_as_accounts();
        let mut account = None;
        if inherits || is_identity {
            let PodScope { namespace, service_account: name, .. } = pod;
            let read = match store.cached_service_account(namespace, name, purpose) {
                None => read_account(store, pod, purpose).await,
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
        let cached =
            names.clone().map(|name| store.cached_secret(&pod.namespace, name, purpose).map(Some));
        let reads: SmallVec<[_; 2]> = match cached.collect() {
            Some(reads) => reads,
            // All at once, so that a slow API server is waited for only once.
            None => {
                let read = |name| read_secret(store, &pod.namespace, name, purpose);
                Box::pin(join_all(names.clone().map(String::as_str).map(read))).await.into()
            }
        };
        for (name, read) in names.zip(reads) {
            let object = ObjectName { kind: "Secret", namespace: &pod.namespace, name };
            let Some(secret) = object.accept(read, &mut keyring) else { continue };
            match &secret.content {
                SecretContent::Config(config) => {
                    if let Some(hint) = config.hint {
                        keyring.note_fault(format!("{object} {hint}"));
                    }
                    keyring.configs.push(config.clone());
                }
                SecretContent::Ignored(why) => {
                    keyring.note_fault(format!("{object} is skipped: {why}"))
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
        let (Scope::Pod(pod), Some(store)) = (keyring.owner().scope(), self.store.as_deref())
        else {
            return None;
        };
        if pod.inherits_pull_secrets {
            return None;
        }
        let purpose = purpose(keyring, Reading::Reuse);
        let account = read_account(store, pod, purpose).await?.value.ok()??;
        let hidden = account.pull_secrets.iter().filter(|name| !pod.pull_secrets.contains(name));
        for name in hidden.take(MAX_PULL_SECRETS) {
            let read = read_secret(store, &pod.namespace, name, purpose).await;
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
}

/// `None` for a name that no ServiceAccount can have.
async fn read_account(
    store: &dyn SecretStore,
    pod: &PodScope,
    purpose: ReadPurpose,
) -> Option<Read<Arc<StoredAccount>>> {
    if !is_object_name(&pod.service_account) {
        return None;
    }
    Some(store.service_account(&pod.namespace, &pod.service_account, purpose).await)
}

/// `None` for a name that no Secret can have.
async fn read_secret(
    store: &dyn SecretStore,
    namespace: &str,
    name: &str,
    purpose: ReadPurpose,
) -> Option<Read<Arc<PullSecret>>> {
    if !is_object_name(name) {
        return None;
    }
    Some(store.secret(namespace, name, purpose).await)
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

fn purpose(keyring: &Keyring, reading: Reading) -> ReadPurpose {
    let priority = match keyring.owner().principal() {
        Principal::Local | Principal::Remote => Priority::Foreground,
        Principal::Warmer => Priority::Background,
    };
    ReadPurpose { reading, priority }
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
            keyring.note_fault(format!("{self} was not found: that is not a valid name"));
            return None;
        };
        let unreadable = match read.value {
            Ok(value) => {
                if read.renewal_error.is_some() {
                    let age = read.read_at.elapsed().as_secs();
                    keyring.warnings.push(format!(
                        "the API server is unavailable; using {self} as read {age}s ago"
                    ));
                }
                if value.is_none() {
                    keyring.note_fault(format!("{self} was not found"));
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
            Err(StoreError::Overloaded(cause)) => {
                Reason::Overloaded.because(format!("imgmeta did not read {self}: {cause}"))
            }
            Err(StoreError::TooLarge(cause)) => {
                Reason::TooLarge.because(format!("imgmeta did not read {self}: {cause}"))
            }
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
