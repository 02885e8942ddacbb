//! The flags for the daemon's own credentials.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::values::{namespace, positive_duration};
use crate::credentials::{EVERY_NAMESPACE, KeyRules, providers};

#[derive(Args, Debug)]
pub struct Sources {
    /// A Docker config to try after the pod's pull secrets
    #[arg(long, value_name = "FILE")]
    pub docker_config: Option<PathBuf>,
    /// Lend a source only to the namespaces so named, or with SOURCE=* to all [default: in a cluster, a cloud to none; any other to all]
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
