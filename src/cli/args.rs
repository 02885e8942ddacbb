//! The command line.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::{
    app::config::{Config, Reach, duration},
    model::proto::{self, tag_policy},
};

const EXIT_CODES: &str = "Exit codes: 0 success, 1 other failure, 2 bad usage or input, 3 not found, 4 refused, 5 unavailable.";

/// Tells what is in a container image, read with the credentials that a pod would pull with.
#[derive(Parser)]
#[command(name = "imgmeta", version, after_help = EXIT_CODES)]
pub enum Command {
    /// Run the daemon
    #[command(
        after_help = "Each flag also reads IMGMETA_<FLAG>: --max-stale is IMGMETA_MAX_STALE."
    )]
    Serve(Box<Config>),
    #[command(flatten)]
    Ask(Box<Query>),
}

#[derive(Subcommand)]
pub enum Query {
    /// Show an image's entrypoint, user, environment and labels
    Get(Get),
    /// Show the digest that a reference names
    Digest(Lookup),
    /// Show which credentials are tried for an image, and what comes of each
    Explain(Explain),
    /// Show what each container of a Pod or workload manifest will run
    Pod(Pod),
    /// List the images of the workloads that a daemon watches
    Bindings(Bindings),
    /// List a repository's tags, or pick one by a policy
    Tags(Tags),
    /// Print a tag's digest, or a policy's choice, each time it changes
    Watch(Watch),
    /// List the signatures, SBOMs and attestations attached to an image
    Referrers(Referrers),
    /// Write an artifact's content to standard output
    Artifact(Artifact),
    /// Tell a daemon that a tag or repository has been pushed to
    Invalidate(Subject),
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    pub lookup: Lookup,
    /// os/architecture[/variant] [default: linux/amd64, else linux/arm64, else any]
    #[arg(long, help_heading = None)]
    pub platform: Option<String>,
    /// Show every platform; each costs a pull
    #[arg(long, help_heading = None, conflicts_with = "raw")]
    pub all_platforms: bool,
    /// Print the registry's exact bytes instead
    #[arg(long, help_heading = None, value_name = "PART", conflicts_with = "output")]
    pub raw: Option<Raw>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Raw {
    Config,
    Manifest,
}

#[derive(Args)]
pub struct Explain {
    /// List the candidates without contacting a registry or provider
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub subject: Subject,
}

#[derive(Args)]
pub struct Pod {
    /// YAML or JSON, with any number of documents; - is standard input
    #[arg(short, long = "filename", value_name = "FILE")]
    pub file: PathBuf,
    /// The namespace of objects that name none [default: default]
    #[arg(short, long)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Bindings {
    /// Only this namespace [default: all]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Keep printing changes
    #[arg(short, long)]
    pub watch: bool,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Tags {
    #[command(flatten)]
    pub lookup: Lookup,
    #[command(flatten, next_help_heading = "Policy")]
    pub policy: Policy,
}

#[derive(Args)]
pub struct Watch {
    /// How often to ask the registry
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "1m")]
    pub interval: Duration,
    #[command(flatten)]
    pub subject: Subject,
    #[command(flatten, next_help_heading = "Policy")]
    pub policy: Policy,
}

#[derive(Args)]
pub struct Referrers {
    /// Only this artifact type
    #[arg(long, value_name = "TYPE")]
    pub artifact_type: Option<String>,
    #[command(flatten)]
    pub lookup: Lookup,
}

#[derive(Args)]
pub struct Artifact {
    /// The most content to accept, up to 16MiB
    #[arg(long, value_name = "SIZE", default_value = "16MiB")]
    pub max_bytes: bytesize::ByteSize,
    #[command(flatten)]
    pub lookup: Lookup,
}

#[derive(Args)]
pub struct Lookup {
    /// The oldest cached answer to accept; 0s asks the registry again
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_age: Option<Duration>,
    /// The oldest answer to accept while the registry is unavailable
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_stale: Option<Duration>,
    #[command(flatten)]
    pub subject: Subject,
}

#[derive(Args)]
pub struct Subject {
    /// As written in a pod spec; a repository where the command takes one
    pub image: String,
    #[command(flatten)]
    pub common: Common,
    #[command(flatten, next_help_heading = "Identity")]
    pub identity: Identity,
}

#[derive(Args)]
pub struct Identity {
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
    /// Act as this existing workload
    #[arg(long, value_name = "KIND/NAME", conflicts_with_all = ["service_account", "pull_secret"])]
    pub workload: Option<String>,
}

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
    #[command(flatten, next_help_heading = "Without a daemon")]
    pub reach: Reach,
    /// The cluster to read pull secrets from
    #[arg(long, value_name = "FILE", conflicts_with = "addr")]
    pub kubeconfig: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Args)]
pub struct Daemon {
    /// HOST:PORT, https://HOST:PORT or unix:PATH [default: resolve in this process]
    #[arg(long, env = "IMGMETA_ADDR", value_name = "ADDRESS")]
    pub addr: Option<String>,
    /// PEM roots for the daemon's certificate [default: the system's]
    #[arg(long, env = "IMGMETA_SERVER_CA_FILE", value_name = "FILE", requires = "addr")]
    pub server_ca_file: Option<PathBuf>,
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

#[derive(Args)]
pub struct Policy {
    /// The highest version in a range such as '>=1.2 <2'
    #[arg(long, value_name = "RANGE", group = "rule")]
    semver: Option<String>,
    /// The last tag in this alphabetical order
    #[arg(long, value_name = "ORDER", group = "rule")]
    alphabetical: Option<Order>,
    /// The last tag in this numerical order
    #[arg(long, value_name = "ORDER", group = "rule")]
    numerical: Option<Order>,
    /// The last tag in this order of build time
    #[arg(long, value_name = "ORDER", group = "rule")]
    created: Option<Order>,
    /// Consider only tags that match this regular expression
    #[arg(long, value_name = "REGEX", requires = "rule")]
    pattern: Option<String>,
    /// Compare this template over the pattern's groups, such as '$ts'
    #[arg(long, value_name = "TEMPLATE", requires = "pattern")]
    extract: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    #[value(alias = "ascending")]
    Asc,
    #[value(alias = "descending")]
    Desc,
}

impl Policy {
    pub fn message(&self) -> Option<proto::TagPolicy> {
        let order = |order: Option<Order>| match order? {
            Order::Asc => Some(i32::from(tag_policy::Order::Ascending)),
            Order::Desc => Some(i32::from(tag_policy::Order::Descending)),
        };
        let rule = (self.semver.clone().map(tag_policy::Rule::Semver))
            .or(order(self.alphabetical).map(tag_policy::Rule::Alphabetical))
            .or(order(self.numerical).map(tag_policy::Rule::Numerical))
            .or(order(self.created).map(tag_policy::Rule::Created))?;
        let (pattern, extract) =
            (self.pattern.clone().unwrap_or_default(), self.extract.clone().unwrap_or_default());
        Some(proto::TagPolicy { pattern, extract, rule: Some(rule) })
    }
}

impl Lookup {
    pub fn freshness(&self) -> Option<proto::Freshness> {
        let message = |duration: Option<Duration>| duration?.try_into().ok();
        Some(proto::Freshness {
            max_age: message(self.max_age),
            max_stale: message(self.max_stale),
        })
    }
}
