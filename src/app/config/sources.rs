//! The flags for the daemon's own credentials.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::values::{namespace, positive_duration};
use crate::credentials::{EVERY_NAMESPACE, KeyRules, providers};

/// The flags that say which credentials are the daemon's own.
#[derive(Args, Debug)]
pub struct SourceFlags {
    /// A Docker config to try after the pod's pull secrets
    #[arg(long, value_name = "FILE")]
    pub docker_config: Option<PathBuf>,
    /// Allow a source only in the namespaces so named, or with SOURCE=* in all [default: in a cluster, a cloud in none; any other in all]
    #[arg(long, value_name = "SOURCE=NAMESPACE", value_delimiter = ',', value_parser = source_namespace)]
    pub source_namespace: Vec<(String, String)>,
    /// How long a plugin or cloud may take to give a token
    #[arg(long, value_name = "DURATION", value_parser = positive_duration, default_value = "5s")]
    pub provider_timeout: Duration,
    #[command(flatten)]
    pub providers: providers::Settings,
    /// Set by the other commands, when they use their user's logins.
    #[arg(skip)]
    pub key_rules: KeyRules,
}

fn source_namespace(text: &str) -> Result<(String, String), &'static str> {
    let (source, name) =
        text.split_once('=').ok_or("expected SOURCE=NAMESPACE, such as aws=payments")?;
    let name = if name == EVERY_NAMESPACE { name.to_owned() } else { namespace(name)? };
    Ok((source.to_owned(), name))
}
