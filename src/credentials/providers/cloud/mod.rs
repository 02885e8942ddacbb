//! A cloud identity, the daemon's or a ServiceAccount's, for the registries that the operator names.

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
#[cfg(feature = "google")]
mod google_accounts;
#[cfg(any(feature = "aws", feature = "google"))]
mod reqsign;
mod transport;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use transport::CloudClients;

use super::{Settings, environment::ambient_identity, registry_of};
use crate::credentials::{
    Account, AccountProvider, AccountTerms, Issued, Login, OwnIdentity, Pattern, Provider,
    ProviderError, ProviderIdentity, Reuse,
};

/// No cloud issues a registry token for longer.
const MAX_LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// So that a change to a role's trust policy takes effect, however long its token would last.
const MAX_ACCOUNT_LIFETIME: Duration = Duration::from_secs(3600);

type AnnotationMap = BTreeMap<String, String>;

trait Cloud: Send + Sync + 'static {
    const NAME: &str;
    /// Those of a ServiceAccount that are read.
    const ANNOTATIONS: &[&str];

    /// Whether a ServiceAccount has an identity in this cloud. The first annotation is the usual sign.
    fn knows(annotations: &AnnotationMap) -> bool {
        annotation(annotations, Self::ANNOTATIONS[0]).is_some()
    }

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
        transport: &CloudClients,
        registry: &str,
    ) -> impl Future<Output = Result<(Login, Duration), ProviderError>> + Send;

    /// The same as `account`, with nothing of the daemon's own identity.
    fn login_as(
        &self,
        transport: &CloudClients,
        registry: &str,
        account: &Account,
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
    let transport = CloudClients::new(http.clone()).map_err(&mut report).ok()?;
    let identity = cloud.principal().map_or_else(|| ambient_identity(b""), ProviderIdentity::Named);
    let terms = AccountTerms {
        annotation_keys: C::ANNOTATIONS.iter().map(|key| (*key).to_owned()).collect(),
        // The account and its annotations say it all.
        identity: ProviderIdentity::Named(String::new()),
        own_identity: OwnIdentity::WhenAllowed,
    };
    Some(Arc::new(Scoped { cloud, patterns, identity, terms, transport }))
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
    identity: ProviderIdentity,
    terms: AccountTerms,
    transport: CloudClients,
}

impl<C: Cloud> Provider for Scoped<C> {
    fn name(&self) -> &str {
        C::NAME
    }

    fn identity(&self) -> ProviderIdentity {
        self.identity.clone()
    }

    fn covers(&self, repository: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(repository))
            && C::hosts(registry_of(repository))
    }

    fn issue<'a>(&'a self, repository: &'a str) -> BoxFuture<'a, Result<Issued, ProviderError>> {
        Box::pin(async move {
            let registry = registry_of(repository);
            let (login, lifetime) = self.cloud.login(&self.transport, registry).await?;
            Ok(issued(registry, login, lifetime.min(MAX_LIFETIME)))
        })
    }

    fn for_accounts(&self) -> Option<&dyn AccountProvider> {
        Some(self)
    }
}

impl<C: Cloud> AccountProvider for Scoped<C> {
    fn terms(&self) -> &AccountTerms {
        &self.terms
    }

    fn objection(&self, annotations: &AnnotationMap) -> Option<String> {
        (!C::knows(annotations)).then(|| format!("has no annotation {}", C::ANNOTATIONS[0]))
    }

    fn issue_as<'a>(
        &'a self,
        account: &'a Account,
        repository: &'a str,
    ) -> BoxFuture<'a, Result<Issued, ProviderError>> {
        Box::pin(async move {
            let registry = registry_of(repository);
            let (login, lifetime) = self.cloud.login_as(&self.transport, registry, account).await?;
            Ok(issued(registry, login, lifetime.min(MAX_ACCOUNT_LIFETIME)))
        })
    }
}

fn issued(registry: &str, login: Login, lifetime: Duration) -> Issued {
    Issued { logins: vec![(registry.to_owned(), login)], reuse: Reuse::Registry, lifetime }
}

/// An empty value counts as unset, since charts often render one.
fn annotation<'a>(annotations: &'a AnnotationMap, key: &str) -> Option<&'a str> {
    annotations.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

/// Tenants write annotations, so each is held to its `form` before it enters a request.
fn checked<'a>(
    account: &'a Account,
    key: &str,
    form: &str,
    is_valid: impl Fn(&str) -> bool,
) -> Result<Option<&'a str>, ProviderError> {
    match annotation(&account.annotations, key) {
        Some(value) if value.len() > 2048 || !is_valid(value) => {
            Err(ProviderError::Failed(format!("the annotation {key} is not {form}")))
        }
        value => Ok(value),
    }
}

/// An empty variable counts as unset, since charts often render one.
fn env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The time left until `unix_seconds`.
#[cfg(any(feature = "aws", feature = "google"))]
fn until(unix_seconds: f64) -> Duration {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    Duration::try_from_secs_f64(unix_seconds).unwrap_or_default().saturating_sub(now)
}
