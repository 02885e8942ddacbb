//! Whether a caller has a role anywhere. Kubernetes has no such review, so each namespace is tried.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{API_GROUP, Permission, Reviewer, User};
use crate::{
    image::{Failure, Reason},
    support::{Key, excerpt},
};

/// A caller with no role costs one review for each namespace this often, however much it retries.
const SEARCH_INTERVAL: Duration = Duration::from_secs(60);

/// What the last search for one user's permission came to.
#[derive(Clone)]
pub enum Search {
    /// `None` is across the cluster.
    Found(Option<Arc<str>>),
    Failed(Instant),
}

impl Reviewer {
    /// For a call that names no namespace.
    pub async fn authorize_anywhere(
        &self,
        user: &Arc<User>,
        permission: Permission,
    ) -> Result<(), Failure> {
        // A user gets a new `extra` with each token, so that is left out.
        let key = Key::of(&[format!("{:?}", (&user.name, &user.groups, permission)).as_bytes()]);
        let last = self.searches.get(&key);
        if let Some(Search::Found(namespace)) = &last
            && self.allows(user, permission, namespace.as_deref()).await?
        {
            return Ok(());
        }
        let is_found_in = async |namespace: Option<Arc<str>>| {
            let is_allowed = self.allows(user, permission, namespace.as_deref()).await?;
            if is_allowed {
                self.searches.insert(key, Search::Found(namespace));
            }
            Ok::<_, Failure>(is_allowed)
        };
        if is_found_in(None).await? {
            return Ok(());
        }
        if let Some(own) = user.namespace()
            && is_found_in(Some(own.into())).await?
        {
            return Ok(());
        }
        if !matches!(last, Some(Search::Failed(at)) if at.elapsed() < SEARCH_INTERVAL) {
            for namespace in self.known_namespaces().await? {
                if is_found_in(Some(namespace)).await? {
                    return Ok(());
                }
            }
            self.searches.insert(key, Search::Failed(Instant::now()));
        }
        let Permission { verb, resource } = permission;
        Err(Reason::NamespaceNotAllowed.because(format!(
            "{} needs the verb {verb} on {resource} of the API group {API_GROUP} across the cluster, \
             in its own namespace or in a watched one; a new role can take a minute to be found",
            excerpt(&user.name)
        )))
    }

    async fn known_namespaces(&self) -> Result<Vec<Arc<str>>, Failure> {
        match self.cluster.check_listed().await {
            Ok(()) => Ok(self.cluster.revisions().into_iter().map(|(name, _)| name).collect()),
            Err(failure) if failure.reason == Reason::NoCluster => Ok(Vec::new()),
            Err(failure) => Err(failure),
        }
    }
}
