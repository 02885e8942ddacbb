//! The kubelet's exec credential plugins.

mod config;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

pub use config::load;
use futures::future::BoxFuture;
use serde::Deserialize;
use tokio::{process::Command, sync::Semaphore};

use super::exec;
use crate::{
    credentials::{Login, Minted, Pattern, Provider, ProviderError, Reuse},
    support::Secret,
};

/// Plugins share the daemon's memory limit, so a burst of new images must not start one each.
const MAX_RUNS: usize = 8;
const MAX_CACHE_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

struct Plugin {
    name: String,
    identity: Vec<u8>,
    program: PathBuf,
    args: Vec<String>,
    env: Vec<(String, String)>,
    api_version: String,
    match_images: Vec<Pattern>,
    default_cache_duration: Duration,
    runs: Semaphore,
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

impl Plugin {
    async fn run(&self, repository: &str) -> Result<Minted, ProviderError> {
        let request = serde_json::json!({
            "apiVersion": self.api_version,
            "kind": "CredentialProviderRequest",
            "image": repository,
        });
        let mut command = Command::new(&self.program);
        command.args(&self.args).envs(self.env.iter().cloned()).process_group(0);
        let _permit = self.runs.acquire().await;
        let output = exec::run(&mut command, format!("{request}\n").as_bytes()).await?;
        let response = output.succeeded()?.json("a CredentialProviderResponse")?;
        self.accept(response).map_err(ProviderError::Failed)
    }

    fn accept(&self, response: Response) -> Result<Minted, String> {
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
        Ok(Minted {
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

    fn identity(&self) -> &[u8] {
        &self.identity
    }

    fn covers(&self, repository: &str) -> bool {
        self.match_images.iter().any(|pattern| pattern.matches(repository))
    }

    fn mint<'a>(&'a self, repository: &'a str) -> BoxFuture<'a, Result<Minted, ProviderError>> {
        Box::pin(self.run(repository))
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
