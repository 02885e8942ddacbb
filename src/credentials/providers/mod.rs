//! What issues logins: kubelet plugins and clouds, and the command line's helpers.

#[cfg(any(feature = "aws", feature = "azure", feature = "google"))]
mod cloud;
mod docker_helper;
mod environment;
mod exec;
mod plugin;

use std::{path::PathBuf, sync::Arc};

pub use docker_helper::docker_helpers;

use super::Provider;

/// Which providers the operator turned on.
#[derive(clap::Args, Debug, Default)]
#[group(id = "providers")]
pub struct Settings {
    /// Let plugins and clouds act as each pod's own ServiceAccount, with tokens that the daemon requests
    #[arg(long)]
    pub service_account_tokens: bool,
    /// The kubelet's CredentialProviderConfig: a file, or a folder of them
    #[arg(long, value_name = "PATH")]
    image_credential_provider_config: Option<PathBuf>,
    /// The folder that holds the kubelet's credential plugins
    #[arg(long, value_name = "DIR")]
    image_credential_provider_bin_dir: Option<PathBuf>,
    /// Use an AWS identity for the ECR images that match, such as 123456789012.dkr.ecr.*.amazonaws.com
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    aws_registry: Vec<String>,
    /// Use an Azure identity for the images that match, such as acme.azurecr.io
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    azure_registry: Vec<String>,
    /// The node's azure.json
    #[arg(long, value_name = "FILE")]
    azure_config: Option<PathBuf>,
    /// Use a Google identity for the images that match, such as *-docker.pkg.dev/acme/
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    google_registry: Vec<String>,
}

/// The configured providers in the order to try, or every bad setting. Contacts nothing.
/// `may_act_as_daemon` says, by name, which plugins are shown the daemon's own cloud identity.
pub fn build(
    settings: &Settings,
    http: &reqwest::Client,
    api_audiences: &[String],
    may_act_as_daemon: impl Fn(&str) -> bool,
) -> Result<Vec<Arc<dyn Provider>>, Vec<String>> {
    let mut problems = Vec::new();
    let plugins =
        (&settings.image_credential_provider_config, &settings.image_credential_provider_bin_dir);
    let mut providers = match plugins {
        (Some(config), Some(bin_dir)) => {
            let api_audiences = settings.service_account_tokens.then_some(api_audiences);
            plugin::load(config, bin_dir, api_audiences, may_act_as_daemon, &mut problems)
        }
        (None, None) => Vec::new(),
        _ => {
            let flags =
                "--image-credential-provider-config and --image-credential-provider-bin-dir";
            problems.push(format!("{flags} must be set together"));
            Vec::new()
        }
    };
    if settings.azure_config.is_some() && settings.azure_registry.is_empty() {
        problems.push("--azure-config needs --azure-registry".into());
    }
    for (name, patterns, is_built_in) in [
        ("aws", &settings.aws_registry, cfg!(feature = "aws")),
        ("azure", &settings.azure_registry, cfg!(feature = "azure")),
        ("google", &settings.google_registry, cfg!(feature = "google")),
    ] {
        if !patterns.is_empty() && !is_built_in {
            problems.push(format!("--{name}-registry: this build lacks the `{name}` feature"));
        }
    }
    providers.extend(cloud::load(settings, http, &mut problems));
    if problems.is_empty() { Ok(providers) } else { Err(problems) }
}

#[cfg(not(any(feature = "aws", feature = "azure", feature = "google")))]
mod cloud {
    use super::{Arc, Provider, Settings};

    pub fn load(_: &Settings, _: &reqwest::Client, _: &mut [String]) -> Vec<Arc<dyn Provider>> {
        Vec::new()
    }
}

/// The `host[:port]` of `host[:port]/path`.
fn registry_of(repository: &str) -> &str {
    repository.split_once('/').map_or(repository, |(registry, _)| registry)
}
