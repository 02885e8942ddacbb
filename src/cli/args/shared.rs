//! The flags that several commands take.

use std::{path::PathBuf, time::Duration};

use clap::{
    Arg, Args, ValueEnum,
    builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser},
};

use super::WorkloadArgs;
use crate::{
    app::config::{ReachFlags, duration},
    proto,
};

/// An image, whom to read it as, and how fresh the answer must be.
#[derive(Args)]
pub struct LookupArgs {
    #[command(flatten)]
    pub freshness: Freshness,
    #[command(flatten)]
    pub subject: SubjectArgs,
}

/// How old an answer may be.
#[derive(Args)]
pub struct Freshness {
    /// The oldest cached answer to accept; 0s asks the registry again
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_age: Option<Duration>,
    /// The oldest answer to accept while the registry is unavailable
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_stale: Option<Duration>,
}

impl Freshness {
    pub fn message(&self) -> Option<proto::Freshness> {
        let message = |duration: Option<Duration>| duration?.try_into().ok();
        Some(proto::Freshness {
            max_age: message(self.max_age),
            max_stale: message(self.max_stale),
        })
    }
}

/// An image, and whom to read it as.
#[derive(Args)]
pub struct SubjectArgs {
    /// As written in a pod spec; a repository where the command takes one
    pub image: String,
    #[command(flatten)]
    pub common: Common,
    #[command(flatten, next_help_heading = "Identity")]
    pub identity: IdentityArgs,
}

/// Whose credentials to use.
#[derive(Args)]
pub struct IdentityArgs {
    /// Use this Docker config [default without --addr: your own, with its credential helpers]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["namespace", "service_account", "pull_secret", "workload"])]
    pub docker_config: Option<PathBuf>,
    /// Act as a pod in this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// That pod's ServiceAccount
    #[arg(long, value_name = "NAME")]
    pub service_account: Option<String>,
    /// That pod's pull secrets, in order
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub pull_secret: Vec<String>,
    /// Act as this existing workload, such as deploy/web
    #[arg(long, value_name = "KIND/NAME", conflicts_with_all = ["service_account", "pull_secret"])]
    pub workload: Option<WorkloadArgs>,
}

/// The flags that every such command takes.
#[derive(Args)]
pub struct Common {
    /// How to print the answer
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
    /// How long to wait for an answer
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    #[command(flatten, next_help_heading = "Asking a daemon")]
    pub daemon: Daemon,
    /// Work in this process, even as a kubectl plugin or with IMGMETA_ADDR
    #[arg(long, help_heading = "Without a daemon")]
    pub no_daemon: bool,
    #[command(flatten, next_help_heading = "Without a daemon")]
    pub reach: ReachFlags,
    /// The nodes' own logins, such as OpenShift's global pull secret, in place of yours
    #[arg(long, value_name = "FILE", help_heading = "Without a daemon")]
    pub node_auth_file: Option<PathBuf>,
    /// The kubeconfig to use [default where a cluster is needed: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE", help_heading = "Cluster", value_parser = OsStringValueParser::new().map(PathBuf::from))]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, with its namespace
    #[arg(long, value_name = "NAME", help_heading = "Cluster")]
    pub context: Option<String>,
    #[arg(skip)]
    pub is_plugin: bool,
}

/// How a result is printed.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    /// Text, with more columns in a list of images
    Wide,
    Json,
    Yaml,
    /// Only `update` offers it.
    #[value(skip)]
    Markdown,
    #[value(skip)]
    Name,
    #[value(skip)]
    Html,
}

impl Format {
    pub fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::Wide)
    }
}

/// Makes a command's `--output` take `own` formats beside those of every command.
pub fn formats(own: &'static [(&'static str, Format)]) -> impl FnOnce(Arg) -> Arg {
    let usual = Format::value_variants().iter().filter_map(Format::to_possible_value);
    let names = PossibleValuesParser::new(usual.chain(own.iter().map(|(name, _)| (*name).into())));
    let parse = move |text: String| match own.iter().find(|(name, _)| *name == text) {
        Some((_, format)) => Ok(*format),
        None => Format::from_str(&text, false),
    };
    move |flag| flag.value_parser(names.try_map(parse))
}

/// How to reach a daemon.
#[derive(Args)]
pub struct Daemon {
    /// HOST:PORT, https://HOST:PORT or unix:PATH [default: as a kubectl plugin, the cluster's daemon; else none]
    #[arg(long, env = "IMGMETA_ADDR", value_name = "ADDRESS")]
    pub addr: Option<String>,
    /// Whether `addr` is only IMGMETA_ADDR, which gives way to a flag that names a cluster.
    #[arg(skip)]
    pub is_from_environment: bool,
    /// PEM roots for the daemon's certificate [default: the system's]
    #[arg(long, env = "IMGMETA_SERVER_CA_FILE", value_name = "FILE", requires = "addr")]
    pub server_ca_file: Option<PathBuf>,
    /// The name in the daemon's certificate, as behind a port-forward [default: the host of --addr]
    #[arg(long, env = "IMGMETA_SERVER_NAME", value_name = "NAME", requires = "addr")]
    pub server_name: Option<String>,
    /// A ServiceAccount token, reread for every call
    #[arg(long, env = "IMGMETA_TOKEN_FILE", value_name = "FILE", requires = "addr")]
    pub token_file: Option<PathBuf>,
    /// A client certificate
    #[arg(long, env = "IMGMETA_CLIENT_CERT_FILE", value_name = "FILE", requires_all = ["addr", "client_key_file"])]
    pub client_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(
        long,
        env = "IMGMETA_CLIENT_KEY_FILE",
        value_name = "FILE",
        requires = "client_cert_file"
    )]
    pub client_key_file: Option<PathBuf>,
}
