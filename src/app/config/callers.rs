//! The flags of TLS and caller authentication.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::values::duration;

/// The flags that say how callers prove who they are.
#[derive(Args, Debug)]
pub struct CallerFlags {
    /// Certificate chain for every TCP listener
    #[arg(long, value_name = "FILE", requires = "tls_key_file")]
    pub tls_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    pub tls_key_file: Option<PathBuf>,
    /// Accept ServiceAccount tokens for these audiences
    #[arg(long, value_name = "AUDIENCE", value_delimiter = ',', requires = "tls_cert_file", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub token_audience: Vec<String>,
    /// Accept the kubectl plugin's logins that are made for this name, the Service's
    #[arg(long, value_name = "NAME", requires = "token_audience", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub kubectl_audience: Option<String>,
    /// Accept client certificates from this CA
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    pub client_ca_file: Option<PathBuf>,
    /// Tokens that open every metric, one a line
    #[arg(long, value_name = "FILE")]
    pub metrics_token_file: Option<PathBuf>,
    /// How long a review of a caller is reused
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "10s")]
    pub auth_ttl: Duration,
}
