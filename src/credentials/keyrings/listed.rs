//! The pull secrets that a pod or its ServiceAccount lists, one by one, to be described.

use std::{sync::Arc, time::SystemTime};

use super::{Keyrings, MAX_PULL_SECRETS, ObjectName, distinct, purpose, read_account, read_secret};
use crate::{
    credentials::{
        Authorized, DockerConfig, Keyring, Material, Reading, Scope, pattern::matching,
        pull_secret::SecretContent,
    },
    image::{Failure, Repository},
};

/// One name in a list of pull secrets.
pub struct ListedSecret {
    pub name: String,
    /// Only the ServiceAccount lists it, and the pod's own list takes the place of that.
    pub is_replaced: bool,
    pub content: Result<Arc<DockerConfig>, SecretFault>,
}

/// Why a listed Secret gives no login.
pub enum SecretFault {
    Missing,
    Invalid(String),
    Unreadable(Failure),
}

impl Keyrings {
    /// In the pod's order, and then the ServiceAccount's. Fails if the list itself is unknown.
    pub async fn listed_secrets(
        &self,
        owner: &Authorized<Scope>,
    ) -> Result<Vec<ListedSecret>, Failure> {
        let (Scope::Pod(pod), Some(store)) = (owner.scope(), self.store.as_deref()) else {
            return Ok(Vec::new());
        };
        let namespace = pod.namespace.as_str();
        // It only collects what stands in the way of each read.
        let mut notes = Keyring::new(owner, &self.sources);
        let purpose = purpose(&notes, Reading::Reuse);
        let account = ObjectName { kind: "ServiceAccount", namespace, name: &pod.service_account };
        let account = account.accept(read_account(store, pod, purpose).await, &mut notes);
        if let Some(failure) = notes.unreadable.take()
            && pod.inherits_pull_secrets
        {
            return Err(failure);
        }
        let of_account = account.iter().flat_map(|account| &account.pull_secrets);
        let mut names = distinct(&pod.pull_secrets)?.into_vec();
        let own = names.len();
        for name in of_account.take(MAX_PULL_SECRETS) {
            if !name.is_empty() && !names.contains(&name) {
                names.push(name);
            }
        }

        let mut listed = Vec::new();
        for (position, name) in names.into_iter().enumerate() {
            let read = read_secret(store, namespace, name, purpose).await;
            let secret = ObjectName { kind: "Secret", namespace, name }.accept(read, &mut notes);
            let content = match secret.as_ref().map(|secret| &secret.content) {
                None => Err(notes
                    .unreadable
                    .take()
                    .map_or(SecretFault::Missing, SecretFault::Unreadable)),
                Some(SecretContent::Config(config)) => match config.hint {
                    Some(hint) if config.entries.is_empty() => {
                        Err(SecretFault::Invalid(format!("it {hint}")))
                    }
                    _ => Ok(config.clone()),
                },
                Some(SecretContent::Ignored(why)) => Err(SecretFault::Invalid(why.clone())),
                Some(SecretContent::Malformed(error)) => Err(SecretFault::Invalid(format!(
                    "it is malformed, which fails every pull: {error}"
                ))),
            };
            let is_replaced = position >= own && !pod.inherits_pull_secrets;
            listed.push(ListedSecret { name: name.clone(), is_replaced, content });
        }
        Ok(listed)
    }
}

impl ListedSecret {
    pub fn matches(&self, repository: &Repository) -> bool {
        let has_login = |config: &Arc<DockerConfig>| {
            !matching(config.entries.iter(), repository.as_str()).is_empty()
        };
        self.content.as_ref().is_ok_and(has_login)
    }

    /// The first end that its logins for `repository` state, or that any does if none is for it.
    pub fn expiry(&self, repository: &Repository) -> Option<SystemTime> {
        let config = self.content.as_ref().ok()?;
        let mut entries = matching(config.entries.iter(), repository.as_str()).into_vec();
        if entries.is_empty() {
            entries.extend(config.entries.iter().take(MAX_PULL_SECRETS));
        }
        let ends = entries.into_iter().filter_map(|(_, credential)| match credential.material() {
            Material::Held(login) => login.expiry(),
            Material::Issued(_) => None,
        });
        ends.min()
    }
}
