//! The kubelet's exec credential plugins.

mod config;
mod tokens;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

pub use config::load;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokens::TokenAttributes;
use tokio::process::Command;
use zeroize::Zeroizing;

use super::{environment::IDENTITY_VARIABLES, exec};
use crate::{
    credentials::{
        Account, AccountProvider, AccountTerms, Issued, Login, Pattern, Provider, ProviderError,
        ProviderIdentity, Reuse,
    },
    support::Secret,
    sync::{Capacity, FairQueue, Permit, Priority, budget::Tenant},
};

/// Plugins share the daemon's memory limit, so a burst of new images must not start one each.
const MAX_RUNS: usize = 8;
/// A namespace gets half, so that one whose runs hang holds up no other.
const MAX_RUNS_OF_NAMESPACE: usize = MAX_RUNS / 2;
const MAX_CACHE_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

struct Plugin {
    name: String,
    identity: ProviderIdentity,
    program: PathBuf,
    args: Vec<String>,
    env: Vec<(String, String)>,
    /// Otherwise it finds the node's identity, as it does when the kubelet runs it.
    may_act_as_daemon: bool,
    api_version: String,
    match_images: Vec<Pattern>,
    default_cache_duration: Duration,
    /// By namespace. The daemon's own runs count as those of one more.
    runs: Arc<FairQueue<Option<Tenant>>>,
}

/// A plugin that acts as each pod's ServiceAccount.
struct TokenPlugin {
    plugin: Plugin,
    attributes: TokenAttributes,
    terms: AccountTerms,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    api_version: &'a str,
    kind: &'static str,
    image: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    service_account_token: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    service_account_annotations: Option<&'a BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    api_version: String,
    kind: String,
    #[serde(default)]
    cache_key_type: String,
    cache_duration: Option<String>,
    auth: Option<BTreeMap<String, Auth>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    username: Secret,
    password: Secret,
}

/// The queue of a plugin's runs. One that only ever runs as the daemon needs no shares.
fn run_queue(acts_as_accounts: bool) -> Arc<FairQueue<Option<Tenant>>> {
    let per_namespace = if acts_as_accounts { MAX_RUNS_OF_NAMESPACE } else { MAX_RUNS };
    Arc::new(FairQueue::new(Capacity::new(MAX_RUNS, per_namespace)))
}

impl Plugin {
    fn request<'a>(&'a self, image: &'a str) -> Request<'a> {
        Request {
            api_version: &self.api_version,
            kind: "CredentialProviderRequest",
            image,
            service_account_token: None,
            service_account_annotations: None,
        }
    }

    async fn queue_for_run(&self, namespace: Option<&str>) -> Permit<Option<Tenant>> {
        self.runs.acquire(namespace.map(Tenant::of), Priority::Foreground).await
    }

    async fn run(&self, request: Request<'_>) -> Result<Issued, ProviderError> {
        let input = serde_json::to_vec(&request)
            .map_err(|error| ProviderError::Failed(error.to_string()))?;
        let mut input = Zeroizing::new(input);
        input.push(b'\n');
        let mut command = Command::new(&self.program);
        if !self.may_act_as_daemon {
            for name in IDENTITY_VARIABLES {
                command.env_remove(name);
            }
        }
        command.args(&self.args).envs(self.env.iter().cloned()).process_group(0);
        let output = exec::run(&mut command, &input).await?;
        let response = output.succeeded()?.json("a CredentialProviderResponse")?;
        self.accept(response).map_err(ProviderError::Failed)
    }

    fn accept(&self, response: Response) -> Result<Issued, String> {
        if response.kind != "CredentialProviderResponse" || response.api_version != self.api_version
        {
            let version = &self.api_version;
            return Err(format!("the output is not a CredentialProviderResponse of {version}"));
        }
        let reuse = match response.cache_key_type.as_str() {
            "Image" => Reuse::Repository,
            "Registry" => Reuse::Registry,
            "Global" => Reuse::Global,
            _ => return Err("cacheKeyType is not Image, Registry or Global".into()),
        };
        let lifetime = match response.cache_duration.as_deref() {
            None => self.default_cache_duration,
            // Plugins subtract the time from an expiry, which may have passed.
            Some(text) if text.starts_with('-') => Duration::ZERO,
            Some(text) => cache_duration(text).ok_or("cacheDuration is not a duration")?,
        };
        let auth = response.auth.into_iter().flatten();
        Ok(Issued {
            logins: auth.map(|(key, auth)| (key, auth.login())).collect(),
            reuse,
            lifetime,
        })
    }
}

impl Auth {
    fn login(self) -> Login {
        let Self { username, password } = self;
        if username.expose().is_empty() || password.expose().is_empty() {
            return Login::Anonymous;
        }
        Login::basic(username.expose(), password)
    }
}

impl Provider for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn identity(&self) -> ProviderIdentity {
        self.identity.clone()
    }

    fn covers(&self, repository: &str) -> bool {
        self.match_images.iter().any(|pattern| pattern.matches(repository))
    }

    fn issue<'a>(&'a self, repository: &'a str) -> BoxFuture<'a, Result<Issued, ProviderError>> {
        Box::pin(async move {
            let _permit = self.queue_for_run(None).await;
            self.run(self.request(repository)).await
        })
    }
}

impl Provider for TokenPlugin {
    fn name(&self) -> &str {
        self.plugin.name()
    }

    fn identity(&self) -> ProviderIdentity {
        self.plugin.identity()
    }

    fn covers(&self, repository: &str) -> bool {
        self.plugin.covers(repository)
    }

    fn issue<'a>(&'a self, repository: &'a str) -> BoxFuture<'a, Result<Issued, ProviderError>> {
        self.plugin.issue(repository)
    }

    fn for_accounts(&self) -> Option<&dyn AccountProvider> {
        Some(self)
    }
}

impl AccountProvider for TokenPlugin {
    fn terms(&self) -> &AccountTerms {
        &self.terms
    }

    fn objection(&self, annotations: &BTreeMap<String, String>) -> Option<String> {
        let absent = self.attributes.required_keys().find(|key| !annotations.contains_key(*key))?;
        Some(format!("has no annotation {absent}"))
    }

    fn issue_as<'a>(
        &'a self,
        account: &'a Account,
        repository: &'a str,
    ) -> BoxFuture<'a, Result<Issued, ProviderError>> {
        Box::pin(async move {
            let _permit = self.plugin.queue_for_run(Some(&account.namespace)).await;
            let token = account.token(&self.attributes.audience).await?;
            let text = token.text();
            let request = Request {
                service_account_token: Some(&text),
                service_account_annotations: Some(&account.annotations)
                    .filter(|all| !all.is_empty()),
                ..self.plugin.request(repository)
            };
            let mut issued = self.plugin.run(request).await?;
            if self.attributes.is_cached_by_token() {
                issued.lifetime = issued.lifetime.min(token.time_left());
            } else if issued
                .logins
                .iter()
                .any(|(_, login)| login.parts()[2] == token.value.expose())
            {
                let problem = "it gave the token as a password, which needs cacheType: Token";
                return Err(ProviderError::Failed(problem.to_owned()));
            }
            Ok(issued)
        })
    }
}

fn cache_duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).ok().map(|duration| duration.min(MAX_CACHE_DURATION))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_writes_them() {
        for (text, nanos) in [
            ("0", 0),
            ("0s", 0),
            ("6h0m0s", 21_600_000_000_000),
            ("1.5h", 5_400_000_000_000),
            ("5h59m59.123456789s", 21_599_123_456_789),
            ("1.5ms", 1_500_000),
            ("250µs", 250_000),
        ] {
            assert_eq!(cache_duration(text), Some(Duration::from_nanos(nanos)), "{text}");
        }
        assert_eq!(cache_duration("2562047h"), Some(MAX_CACHE_DURATION));
        assert_eq!(cache_duration("12"), None);
    }
}
