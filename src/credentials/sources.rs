//! The operator's credentials, which come after a pod's own.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::RwLock;

use super::{
    Credential, Dialect, DockerConfig, Fingerprinter, Material, Origin, Provider, minter::Minter,
    pattern::matching,
};
use crate::{few::Few, reload};

pub const DOCKER_CONFIG_SOURCE: &str = "docker-config";

/// Who is asking, as far as lending is concerned.
#[derive(Clone, Copy, Debug)]
pub enum Borrower<'a> {
    Namespace(&'a str),
    /// A container of the daemon's own pod that named no namespace.
    Local,
    /// A remote caller that named no namespace, and so passed no access review.
    Stranger,
}

#[derive(Default)]
pub struct Sources {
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
        Self { docker_config: None, providers: providers.into_iter().map(minted).collect(), limits }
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

    pub fn lends(&self, source: &str, borrower: Borrower) -> bool {
        match (borrower, self.limits.get(source)) {
            (Borrower::Stranger, _) | (Borrower::Local, Some(_)) => false,
            (Borrower::Namespace(namespace), Some(allowed)) => {
                allowed.iter().any(|name| name == namespace)
            }
            (_, None) => true,
        }
    }

    /// Appends the credentials on offer for `repository`, in order.
    pub(super) fn offer(
        &self,
        repository: &str,
        borrower: Borrower,
        to: &mut Few<Arc<Credential>>,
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
