//! Docker's credential helpers, for the command line. The daemon never runs a program that a
//! Docker config names.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use serde::Deserialize;
use tokio::process::Command;

use super::{environment::ambient_identity, exec, registry_of};
use crate::{
    credentials::{
        Issued, Login, Provider, ProviderError, ProviderIdentity, Reuse, docker_config::host_of_key,
    },
    image::DOCKER_HUB,
    support::{
        Secret,
        go_json::{self, Map, Text, go_structs},
        without_bom,
    },
};

/// The name under which `docker login` stores Docker Hub's login.
const HUB_SERVER: &str = "https://index.docker.io/v1/";
const NOT_FOUND: &[u8] = b"credentials not found in native keychain";
/// Helpers state no expiry.
const LIFETIME: Duration = Duration::from_secs(300);

go_structs! {
    pub struct HelperSettings<'a> {
        "credHelpers" => cred_helpers: Map<'a, Text<'a>>,
        "credsStore" => creds_store: Option<Text<'a>>,
    }
}

/// One provider for each helper that `credHelpers` or `credsStore` names.
pub fn docker_helpers(docker_config: &[u8]) -> Vec<Arc<dyn Provider>> {
    // Whoever reads `auths` from the same bytes reports a malformed file.
    let file: HelperSettings = go_json::from_slice(without_bom(docker_config)).unwrap_or_default();
    let by_server = file.cred_helpers.iter();
    let routes = Arc::new(Routes {
        by_registry: by_server
            .map(|(server, name)| (registry_named(server), name.to_string()))
            .collect(),
        store: file.creds_store.map(String::from),
    });
    let names: BTreeSet<_> = routes.by_registry.values().chain(&routes.store).collect();
    names
        .into_iter()
        .filter(|name| !name.is_empty() && !name.contains('/'))
        .map(|name| {
            let program = format!("docker-credential-{name}");
            Arc::new(Helper { suffix: name.clone(), program, routes: routes.clone() }) as _
        })
        .collect()
}

fn registry_named(server: &str) -> String {
    match host_of_key(server) {
        "index.docker.io" => DOCKER_HUB.into(),
        registry => registry.into(),
    }
}

struct Routes {
    by_registry: BTreeMap<String, String>,
    store: Option<String>,
}

struct Helper {
    suffix: String,
    program: String,
    routes: Arc<Routes>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperOutput {
    #[serde(default, alias = "username")]
    username: Secret,
    #[serde(alias = "secret")]
    secret: Secret,
}

impl Helper {
    async fn get(&self, registry: &str) -> Result<Option<Login>, ProviderError> {
        let server = if registry == DOCKER_HUB { HUB_SERVER } else { registry };
        // It stays in our process group, so that it can ask for a passphrase at the terminal.
        let output = exec::run(Command::new(&self.program).arg("get"), server.as_bytes()).await?;
        if output.stdout().trim_ascii() == NOT_FOUND {
            return Ok(None);
        }
        let HelperOutput { username, secret } = output.succeeded()?.json("a helper's answer")?;
        Ok(match (username.expose(), secret.expose()) {
            (_, b"") => None,
            (b"<token>", _) => Some(Login::IdentityToken(secret)),
            _ => Some(Login::Basic { username, password: secret }),
        })
    }
}

impl Provider for Helper {
    fn name(&self) -> &str {
        &self.program
    }

    fn identity(&self) -> ProviderIdentity {
        ambient_identity(self.program.as_bytes())
    }

    fn covers(&self, repository: &str) -> bool {
        let Routes { by_registry, store } = &*self.routes;
        by_registry.get(registry_of(repository)).or(store.as_ref()) == Some(&self.suffix)
    }

    fn issue<'a>(&'a self, repository: &'a str) -> BoxFuture<'a, Result<Issued, ProviderError>> {
        Box::pin(async move {
            let registry = registry_of(repository);
            let login = self.get(registry).await?;
            let logins = login.map(|login| (registry.to_owned(), login)).into_iter().collect();
            Ok(Issued { logins, reuse: Reuse::Registry, lifetime: LIFETIME })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_goes_to_its_own_helper_or_else_to_the_store() {
        let helpers = docker_helpers(
            br#"{"credsStore": "store", "credHelpers": {"a.test": "own", "file.test": "",
                "path.test": "../x", "https://index.docker.io/v1/": "hub"}}"#,
        );
        for (repository, expected) in [
            ("a.test/app", &["docker-credential-own"][..]),
            ("a.test:5000/app", &["docker-credential-store"]),
            ("docker.io/library/nginx", &["docker-credential-hub"]),
            ("file.test/app", &[]),
            ("path.test/app", &[]),
        ] {
            let covering = helpers.iter().filter(|helper| helper.covers(repository));
            assert_eq!(covering.map(|helper| helper.name()).collect::<Vec<_>>(), expected);
        }
    }
}
