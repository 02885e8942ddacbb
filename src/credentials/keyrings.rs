//! From a scope to its keyring.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use moka::sync::Cache;
use smallvec::SmallVec;

use super::{
    Authorities, Authorized, Dialect, DockerConfig, Fingerprinter, Keyring, Origin,
    PULL_SECRET_TYPES, PodScope, Scope, SecretStore, Sources, StoreError, StoredSecret,
    docker_config::{MAX_CONFIG_BYTES, MalformedConfig},
    is_object_name,
    secret_cache::{Read, SecretCache},
};
use crate::{
    model::{Failure, Reason},
    support::{Key, bounded_cache, excerpt},
};

const MAX_PULL_SECRETS: usize = 64;
const INLINE_CAPACITY: u64 = 16 << 20;
const INLINE_LIFETIME: Duration = Duration::from_secs(600);
/// A look-up that is about to fail reads its Secrets again, but no more often than this.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub secret_ttl: Duration,
    pub max_stale: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    Reuse,
    Again,
}

pub struct Keyrings {
    store: Option<Arc<dyn SecretStore>>,
    secret_ttl: Duration,
    secrets: Arc<SecretCache<Arc<PullSecret>>>,
    service_accounts: Arc<SecretCache<Arc<[String]>>>,
    inline: Cache<Key, Arc<DockerConfig>>,
    sources: Arc<Sources>,
    fingerprinter: Fingerprinter,
}

struct PullSecret {
    /// Of its type and data, so that an unchanged Secret is not parsed again.
    version: Key,
    content: SecretContent,
}

enum SecretContent {
    Config(Arc<DockerConfig>),
    Malformed(MalformedConfig),
    Ignored(String),
}

impl Keyrings {
    pub fn new(
        settings: Settings,
        store: Option<Arc<dyn SecretStore>>,
        sources: Sources,
        fingerprinter: Fingerprinter,
    ) -> (Arc<Self>, Authorities) {
        let Settings { secret_ttl, max_stale } = settings;
        let keyrings = Self {
            store,
            secret_ttl,
            secrets: SecretCache::new(secret_ttl, max_stale, |secret| match &secret.content {
                SecretContent::Config(config) => config.weight,
                SecretContent::Malformed(_) | SecretContent::Ignored(_) => 512,
            }),
            service_accounts: SecretCache::new(secret_ttl, max_stale, |names| {
                names.iter().map(|name| 48 + name.len()).sum()
            }),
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
        self.secrets.forget(&qualified(namespace, name));
    }

    pub fn forget_service_account(&self, namespace: &str, name: &str) {
        self.service_accounts.forget(&qualified(namespace, name));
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
        let max_age = match reading {
            Reading::Reuse => self.secret_ttl,
            Reading::Again => self.secret_ttl.min(REREAD_INTERVAL),
        };

        // The ServiceAccount admission plugin copies the account's list only into a pod that has none.
        let inherited;
        let names = if pod.pull_secrets.is_empty() {
            inherited = self.service_account(store, pod, max_age, &mut keyring).await;
            inherited.as_deref().unwrap_or_default()
        } else {
            &pod.pull_secrets[..]
        };
        if names.len() > MAX_PULL_SECRETS {
            let message = format!(
                "the identity lists more than the limit of {MAX_PULL_SECRETS} pull secrets"
            );
            return Err(Reason::TooLarge.because(message));
        }
        let names = names.iter().filter(|name| !name.is_empty());
        let at_hand = names
            .clone()
            .map(|name| self.secrets.current(&qualified(&pod.namespace, name), max_age).map(Some));
        let reads: SmallVec<[_; 2]> = match at_hand.collect() {
            Some(reads) => reads,
            // All at once, so that a slow API server is waited for only once.
            None => {
                let read = |name| self.secret(store, &pod.namespace, name, max_age);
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

    async fn service_account(
        &self,
        store: &Arc<dyn SecretStore>,
        pod: &PodScope,
        max_age: Duration,
        keyring: &mut Keyring,
    ) -> Option<Arc<[String]>> {
        let (namespace, name) = (&pod.namespace, &pod.service_account);
        let read = |_| {
            let (store, namespace, name) = (store.clone(), namespace.clone(), name.clone());
            async move { Ok(store.service_account(&namespace, &name).await?.map(Arc::from)) }
        };
        let read = match is_object_name(name) {
            true => {
                Some(self.service_accounts.get(qualified(namespace, name), max_age, read).await)
            }
            false => None,
        };
        ObjectName { kind: "ServiceAccount", namespace, name }.accept(read, keyring)
    }

    /// `None` for a name that no Secret can have.
    async fn secret(
        &self,
        store: &Arc<dyn SecretStore>,
        namespace: &str,
        name: &str,
        max_age: Duration,
    ) -> Option<Read<Arc<PullSecret>>> {
        let read = |last: Option<Arc<PullSecret>>| {
            let (store, fingerprinter) = (store.clone(), self.fingerprinter.clone());
            let (namespace, name) = (namespace.to_owned(), name.to_owned());
            async move {
                let Some(stored) = store.secret(&namespace, &name).await? else { return Ok(None) };
                let version = Key::of(&[stored.type_name.as_bytes(), stored.data.expose()]);
                Ok(Some(last.filter(|last| last.version == version).unwrap_or_else(|| {
                    let content =
                        SecretContent::parse(&stored, qualified(&namespace, &name), &fingerprinter);
                    Arc::new(PullSecret { version, content })
                })))
            }
        };
        if !is_object_name(name) {
            return None;
        }
        Some(self.secrets.get(qualified(namespace, name), max_age, read).await)
    }
}

impl SecretContent {
    fn parse(stored: &StoredSecret, name: String, fingerprinter: &Fingerprinter) -> Self {
        let Some((_, key, dialect)) =
            PULL_SECRET_TYPES.iter().find(|(name, ..)| *name == stored.type_name)
        else {
            let (found, wanted) = (excerpt(&stored.type_name), PULL_SECRET_TYPES[0].0);
            return Self::Ignored(format!("its type is {found}, not {wanted}"));
        };
        if stored.data.expose().is_empty() {
            return Self::Ignored(format!("it has nothing under {key}"));
        }
        let origin = Origin { secret: name, ..Origin::of_kind("secret") };
        match DockerConfig::parse(stored.data.expose(), *dialect, &origin, fingerprinter) {
            Ok(config) => Self::Config(Arc::new(config)),
            Err(error) => Self::Malformed(error),
        }
    }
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
        let gap = match read.value {
            Ok(value) => {
                if read.failed_at.is_some() {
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
                "the daemon may not read {self}: its RBAC needs the verb get on {}s in namespace {}",
                self.kind.to_ascii_lowercase(),
                self.namespace,
            )),
            Err(StoreError::Unavailable(cause)) => Reason::ClusterUnavailable
                .because(format!("the API server is unavailable to read {self}: {cause}")),
        };
        keyring.warnings.push(gap.message.clone());
        keyring.gap.get_or_insert(gap);
        None
    }
}

impl std::fmt::Display for ObjectName<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, excerpt(self.name))
    }
}

fn qualified(namespace: &str, name: &str) -> String {
    [namespace, "/", name].concat()
}
