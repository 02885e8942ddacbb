//! The daemon's own identity in a cloud, lent only to the registries that the operator names.

#[cfg(feature = "aws")]
mod aws;
#[cfg(feature = "azure")]
mod azure;
#[cfg(feature = "azure")]
mod azure_identity;
#[cfg(feature = "aws")]
mod ecr;
#[cfg(feature = "google")]
mod google;
#[cfg(any(feature = "aws", feature = "google"))]
mod reqsign;
mod transport;

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures::future::BoxFuture;
use transport::Transport;

use super::{Settings, registry_of, unnamed_identity};
use crate::credentials::{Login, Minted, Pattern, Provider, ProviderError, Reuse};

/// No cloud issues a registry token for longer.
const MAX_LIFETIME: Duration = Duration::from_secs(12 * 3600);

trait Cloud: Send + Sync + 'static {
    const NAME: &str;

    /// The role or account, where the settings name one.
    fn principal(&self) -> Option<String>;

    /// Whether a pattern's host could be one of this cloud's registries.
    fn may_host(_glob: &str) -> bool {
        true
    }

    fn hosts(_registry: &str) -> bool {
        true
    }

    /// A login for `registry`, and how long it lasts.
    fn login(
        &self,
        transport: &Transport,
        registry: &str,
    ) -> impl Future<Output = Result<(Login, Duration), ProviderError>> + Send;
}

pub fn load(
    settings: &Settings,
    http: &reqwest::Client,
    problems: &mut Vec<String>,
) -> Vec<Arc<dyn Provider>> {
    let clouds = [
        #[cfg(feature = "aws")]
        enable(&settings.aws_registry, http, problems, || Ok(aws::Aws)),
        #[cfg(feature = "azure")]
        enable(&settings.azure_registry, http, problems, || {
            azure::Azure::new(settings.azure_config.clone())
        }),
        #[cfg(feature = "google")]
        enable(&settings.google_registry, http, problems, google::Google::new),
    ];
    clouds.into_iter().flatten().collect()
}

fn enable<C: Cloud>(
    patterns: &[String],
    http: &reqwest::Client,
    problems: &mut Vec<String>,
    cloud: impl FnOnce() -> Result<C, String>,
) -> Option<Arc<dyn Provider>> {
    if patterns.is_empty() {
        return None;
    }
    let mut report = |problem| problems.push(format!("--{}-registry: {problem}", C::NAME));
    let patterns = patterns.iter().filter_map(|text| pattern::<C>(text).map_err(&mut report).ok());
    let patterns = patterns.collect();
    let cloud = cloud().map_err(&mut report).ok()?;
    let transport = Transport::new(http.clone()).map_err(&mut report).ok()?;
    let identity = cloud.principal().map_or_else(unnamed_identity, String::into_bytes);
    Some(Arc::new(Scoped { cloud, patterns, identity, transport }))
}

fn pattern<C: Cloud>(text: &str) -> Result<Pattern, String> {
    let pattern = Pattern::parse(text)
        .filter(|pattern| pattern.as_str() == text && !pattern.authority().is_empty())
        .filter(|pattern| !text.contains("://") && !text[pattern.authority().len()..].contains('*'))
        .ok_or_else(|| format!("{text:?} is not HOST[:PORT][/PATH], with * only in the host"))?;
    if pattern.authority().rsplit('.').take(2).any(|label| label.contains('*')) {
        return Err(format!("{text:?} also matches domains that anyone can register"));
    }
    if !C::may_host(pattern.authority()) {
        return Err(format!("{text:?} matches no registry of this cloud"));
    }
    Ok(pattern)
}

struct Scoped<C> {
    cloud: C,
    patterns: Vec<Pattern>,
    identity: Vec<u8>,
    transport: Transport,
}

impl<C: Cloud> Provider for Scoped<C> {
    fn name(&self) -> &str {
        C::NAME
    }

    fn identity(&self) -> &[u8] {
        &self.identity
    }

    fn covers(&self, repository: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(repository))
            && C::hosts(registry_of(repository))
    }

    fn mint<'a>(&'a self, repository: &'a str) -> BoxFuture<'a, Result<Minted, ProviderError>> {
        Box::pin(async move {
            let registry = registry_of(repository);
            let (login, lifetime) = self.cloud.login(&self.transport, registry).await?;
            Ok(Minted {
                logins: vec![(registry.to_owned(), login)],
                reuse: Reuse::Registry,
                lifetime: lifetime.min(MAX_LIFETIME),
            })
        })
    }
}

/// An empty variable counts as unset, since charts often render one.
fn env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The time left until `unix_seconds`.
fn until(unix_seconds: f64) -> Duration {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Duration::try_from_secs_f64(unix_seconds).unwrap_or_default().saturating_sub(now)
}
