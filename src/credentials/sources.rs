//! The operator's credentials, which come after a pod's own.

use std::{collections::HashMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::RwLock;
use smallvec::SmallVec;

use super::{
    Authorized, Credential, Dialect, DockerConfig, Fingerprinter, Login, Material, Origin,
    Provider, Scope, minter::Minter, pattern::matching,
};
use crate::support::reload;

pub const DOCKER_CONFIG_SOURCE: &str = "docker-config";

pub struct Sources {
    pub(super) anonymous: Arc<Credential>,
    docker_config: Option<Arc<RwLock<DockerConfig>>>,
    providers: Vec<Arc<Credential>>,
    /// Sources that are lent only to the listed namespaces.
    limits: HashMap<String, Vec<String>>,
}

impl Sources {
    pub fn new(
        providers: Vec<Arc<dyn Provider>>,
        timeout: Duration,
        limits: HashMap<String, Vec<String>>,
        fingerprinter: &Fingerprinter,
    ) -> Self {
        let minted = |provider| Credential::minted(Minter::new(provider, timeout), fingerprinter);
        let providers = providers.into_iter().map(minted).collect();
        let anonymous =
            Credential::held(Login::Anonymous, Origin::of_kind("anonymous"), fingerprinter);
        Self { anonymous, docker_config: None, providers, limits }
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

    pub fn lends(&self, source: &str, borrower: &Authorized<Scope>) -> bool {
        let names_it = |allowed: &Vec<String>| {
            allowed.iter().any(|name| Some(&**name) == borrower.scope().namespace())
        };
        !borrower.is_stranger() && self.limits.get(source).is_none_or(names_it)
    }

    /// Appends the credentials on offer for `repository`, in order.
    pub(super) fn offer(
        &self,
        repository: &str,
        borrower: &Authorized<Scope>,
        to: &mut SmallVec<[Arc<Credential>; 2]>,
    ) {
        if let Some(config) =
            self.docker_config.as_ref().filter(|_| self.lends(DOCKER_CONFIG_SOURCE, borrower))
        {
            let config = config.read();
            to.extend(
                matching(config.entries.iter(), repository)
                    .into_iter()
                    .map(|(_, held)| held.clone()),
            );
        }
        let covers = |credential: &&Arc<Credential>| {
            matches!(credential.material(), Material::Minted(minter) if minter.provider().covers(repository))
                && self.lends(&credential.origin.kind, borrower)
        };
        to.extend(self.providers.iter().filter(covers).cloned());
    }
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").finish_non_exhaustive()
    }
}
