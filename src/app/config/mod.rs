//! The flags of `imgmeta serve`. `docs/configuration.md` explains them at length.

mod callers;
mod cluster;
mod help;
mod http;
mod registries;
mod sources;
mod values;

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use callers::CallerFlags;
use clap::{Args, Command, FromArgMatches, ValueEnum, builder::BoolishValueParser, value_parser};
use cluster::ClusterFlags;
pub use registries::ReachFlags;
use registries::RegistryFlags;
use sources::SourceFlags;
pub use values::duration;
use values::{COUNTS, host_and_port, positive_duration, size_of_at_least};

use crate::{
    server::{Address, socket_address},
    support::Secret,
};

/// Every flag of `imgmeta serve`.
#[derive(Args, Debug)]
#[command(mut_args = help::common_first)]
pub struct Config {
    #[command(flatten, next_help_heading = "Listeners")]
    pub listeners: ListenerFlags,
    #[command(flatten, next_help_heading = "HTTP")]
    pub http: http::HttpFlags,
    #[command(flatten, next_help_heading = "Cluster")]
    pub cluster: ClusterFlags,
    #[command(flatten, next_help_heading = "Cache")]
    pub cache: CacheFlags,
    #[command(flatten, next_help_heading = "Registries")]
    pub registries: RegistryFlags,
    #[command(flatten, next_help_heading = "Load")]
    pub load: LoadFlags,
    #[command(flatten, next_help_heading = "The daemon's own credentials")]
    pub sources: SourceFlags,
    #[command(flatten, next_help_heading = "Caller authentication")]
    pub callers: CallerFlags,
    #[command(flatten, next_help_heading = "Shared tier")]
    pub valkey: ValkeyFlags,
}

/// The flags that say where the daemon listens, and how it stops and logs.
#[derive(Args, Debug)]
pub struct ListenerFlags {
    /// gRPC address, or unix:PATH
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', default_value = "127.0.0.1:50051")]
    pub listen: Vec<Address>,
    /// Address of /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDRESS", value_parser = socket_address, default_value = "127.0.0.1:9464")]
    pub admin_listen: SocketAddr,
    /// How long to keep serving, unready, after SIGTERM
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "0s")]
    pub shutdown_delay: Duration,
    /// How long calls in flight may take to finish
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "20s")]
    pub drain_timeout: Duration,
    /// Format of the log, on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
}

/// How a line of the log is written.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// The flags that say what is cached, and for how long.
#[derive(Args, Debug)]
pub struct CacheFlags {
    /// How long an answer is reused before the registry is asked again
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5m")]
    pub ttl: Duration,
    /// The oldest answer given during an outage
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "1h")]
    pub max_stale: Duration,
    /// How long a refusal is remembered
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5s")]
    pub negative_ttl: Duration,
    /// The most memory that the daemon uses [default: the cgroup's limit]
    #[arg(long, value_name = "SIZE", value_parser = size_of_at_least::<32>)]
    pub memory_limit: Option<ByteSize>,
    /// The most memory that the cache uses [default: 9/16 of --memory-limit up to 512MiB, else 64MiB]
    #[arg(long, value_name = "SIZE")]
    pub cache_size: Option<ByteSize>,
    /// Keep the cache in this folder too, so that a restart pulls nothing again
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// The most space that --cache-dir uses
    #[arg(long, value_name = "SIZE", value_parser = size_of_at_least::<32>, default_value = "1GiB")]
    pub cache_dir_size: ByteSize,
    /// Static entries for preloaded images
    #[arg(long, value_name = "FILE")]
    pub static_images: Option<PathBuf>,
}

/// The flags that say how much work is taken on at once.
#[derive(Args, Debug)]
pub struct LoadFlags {
    /// Fetches under way per registry
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(COUNTS), default_value = "128")]
    pub registry_concurrency: u32,
    /// The share of those that one namespace may hold
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(COUNTS), default_value = "16")]
    pub namespace_concurrency: u32,
    /// Look-ups waiting on one registry, or for one namespace
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(COUNTS), default_value = "4096")]
    pub max_pending: u32,
    /// Calls in flight
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(COUNTS), default_value = "16384")]
    pub max_calls: u32,
    /// Open streams
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(COUNTS), default_value = "8192")]
    pub max_streams: u32,
}

/// The flags that say which shared tier is used.
#[derive(Args, Debug)]
pub struct ValkeyFlags {
    /// redis[s]://HOST, redis[s]+cluster://HOST,HOST or redis[s]+sentinel://HOST,HOST/MASTER
    // Parsed later, since clap would quote a bad one with its password.
    #[arg(long, value_name = "URL", requires = "cache_key_file", value_parser = |url: &str| Ok::<_, Infallible>(Secret::new(url)))]
    pub valkey_url: Option<Secret>,
    /// At least 32 random bytes, the same on every replica
    #[arg(long, value_name = "FILE")]
    pub cache_key_file: Option<PathBuf>,
    /// The other replicas' gRPC listeners, which are told of push events and invalidations
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', requires = "cache_key_file", value_parser = host_and_port)]
    pub replicas: Vec<String>,
    /// Valkey's password
    #[arg(long, value_name = "FILE", requires = "valkey_url")]
    pub valkey_password_file: Option<PathBuf>,
    /// PEM roots for Valkey's certificate [default: the system's]
    #[arg(long, value_name = "FILE", requires = "valkey_url")]
    pub valkey_ca_file: Option<PathBuf>,
    /// After this, a Valkey operation counts as a miss
    #[arg(long, value_name = "DURATION", value_parser = positive_duration, default_value = "100ms")]
    pub valkey_timeout: Duration,
}

impl Config {
    /// Every default, whatever the environment says.
    pub fn defaults() -> Result<Self, clap::Error> {
        let command = Self::augment_args(Command::new("imgmeta")).mut_args(|flag| flag.env(None));
        Self::from_arg_matches(&command.try_get_matches_from(["imgmeta"])?)
    }

    /// Lets `IMGMETA_MAX_STALE` stand for `--max-stale`, and so for every flag of `command`.
    pub fn with_environment(command: Command) -> Command {
        command.mut_args(|flag| {
            let Some(long) = flag.get_long() else { return flag };
            let variable: &'static str =
                format!("IMGMETA_{}", long.to_ascii_uppercase().replace('-', "_")).leak();
            let flag = if flag.get_action().takes_values() {
                flag
            } else {
                flag.value_parser(BoolishValueParser::new())
            };
            flag.env(variable).hide_env(true)
        })
    }

    /// A record is of use while it is fresh, may be served stale, or is a remembered refusal.
    pub fn retention(&self) -> Duration {
        self.cache
            .ttl
            .max(self.cache.max_stale)
            .max(self.cache.negative_ttl)
            .max(Duration::from_secs(1))
    }
}
