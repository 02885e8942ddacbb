//! The arguments of the commands that ask about a whole cluster.

use std::time::Duration;

use clap::Args;

use super::{Common, Format, LevelArg, WorkloadArgs, shared::formats};
use crate::image::{Name, Platform};

const NAME: &[(&str, Format)] = &[("name", Format::Name)];

/// Which workloads a command is about.
#[derive(Args)]
pub struct SelectionArgs {
    /// The namespace to list [default: the context's]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// List every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only workloads with these labels, such as app=web or 'tier in (api,db)'
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<String>,
}

/// Which of their images it is about.
#[derive(Args)]
pub struct FilterArgs {
    /// Only this workload, such as deploy/web
    #[arg(value_name = "KIND/NAME")]
    pub workload: Option<WorkloadArgs>,
    #[command(flatten)]
    pub selection: SelectionArgs,
    /// Those whose pods run something other than the reference names now
    #[arg(long)]
    pub drifted: bool,
    /// Those that a new pod could not pull or run
    #[arg(long)]
    pub failing: bool,
    /// Those whose imgmeta/policy annotation, or else --level, prefers another image
    #[arg(long)]
    pub outdated: bool,
    /// Look this far for a newer tag where no annotation gives a policy
    #[arg(long)]
    pub level: Option<LevelArg>,
    /// Those that run as root, on any platform that their pods may land on
    #[arg(long)]
    pub root: bool,
    /// Those that do not verify by the trust policy: --trust-policy, or the daemon's
    #[arg(long)]
    pub unsigned: bool,
    /// Those that were built longer ago than this, such as 90d
    #[arg(long, value_name = "AGE", value_parser = age)]
    pub older_than: Option<Duration>,
    /// Those that have no SBOM attached
    #[arg(long)]
    pub no_sbom: bool,
    /// Those that could land on nodes of this platform, and not run there
    #[arg(long, value_name = "PLATFORM", value_parser = node_platform, value_delimiter = ',')]
    pub missing_platform: Vec<Platform>,
    /// Only those that name or run this digest
    #[arg(long)]
    pub digest: Option<String>,
    /// Only this repository, or image with its tag
    #[arg(long)]
    pub image: Option<String>,
    /// Only those that are built on this image, or on any of this repository
    #[arg(long, value_name = "IMAGE", value_parser = Name::parse)]
    pub base: Option<Name>,
}

/// The arguments of `imgmeta images`.
#[derive(Args)]
#[command(
    after_help = "Several flags that begin \"Those\" list what meets any of them. Each that begins \"Only\" narrows the list.",
    mut_arg("output", formats(NAME))
)]
pub struct ImagesArgs {
    #[command(flatten)]
    pub filter: FilterArgs,
    /// Exit with 6 if anything is listed, and with 5 if something could not be checked
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub common: Common,
}

/// The arguments of `imgmeta secrets`.
#[derive(Args)]
#[command(mut_arg("output", formats(NAME)))]
pub struct SecretsArgs {
    #[command(flatten)]
    pub selection: SelectionArgs,
    /// Those that are missing, invalid, expired or rejected, or hidden from a workload that needs them
    #[arg(long)]
    pub failing: bool,
    /// Those whose token says that it ends within this time, such as 14d
    #[arg(long, value_name = "DURATION", value_parser = age)]
    pub expires_within: Option<Duration>,
    /// As --failing, and exit with 6 if anything is listed, or with 5 if something could not be checked
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub common: Common,
}

/// The arguments of `imgmeta keep`.
#[derive(Args)]
#[command(
    after_help = "If any part is unknown, or nothing is to be kept, it prints nothing and fails.",
    mut_arg("output", formats(NAME)),
    mut_arg("namespace", |flag| flag.help("Only this namespace [default: all]"))
)]
pub struct KeepArgs {
    /// Only images of these registries, or under these paths, such as registry.example.com/team
    #[arg(value_name = "REGISTRY[/PATH]", value_parser = registry_path)]
    pub prefixes: Vec<String>,
    #[command(flatten)]
    pub selection: SelectionArgs,
    /// Exit with 6 if something that is needed has been deleted already
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub common: Common,
}

/// The arguments of `imgmeta report`.
#[derive(Args)]
#[command(mut_arg("output", formats(&[("html", Format::Html)])))]
pub struct ReportArgs {
    #[command(flatten)]
    pub selection: SelectionArgs,
    /// The age from which an image counts as old
    #[arg(long, value_name = "AGE", value_parser = age, default_value = "90d")]
    pub older_than: Duration,
    /// The nodes that you might add
    #[arg(long, value_name = "PLATFORM", value_parser = node_platform, value_delimiter = ',', default_value = "linux/arm64")]
    pub missing_platform: Vec<Platform>,
    /// Leave out SBOMs, signatures and digests to keep, which take several requests for each image
    #[arg(long)]
    pub quick: bool,
    /// Exit with 6 if anything must be mended now, and with 5 if that could not be checked
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub common: Common,
}

/// Every image lacks a misspelt one.
fn node_platform(text: &str) -> Result<Platform, String> {
    const ARCHITECTURES: [&str; 9] =
        ["amd64", "arm64", "arm", "386", "ppc64le", "s390x", "riscv64", "loong64", "mips64le"];
    let platform = text.parse::<Platform>().map_err(|error| error.to_string())?;
    if ["linux", "windows"].contains(&platform.os())
        && ARCHITECTURES.contains(&platform.architecture())
    {
        return Ok(platform);
    }
    Err(format!("a node has linux or windows, on one of {}", ARCHITECTURES.join(", ")))
}

/// As repositories are spelled once they are normalised.
fn registry_path(text: &str) -> Result<String, String> {
    let path = text.trim_end_matches('/');
    // Two more parts make any host a whole name, and keep Docker Hub's from gaining `library`.
    let Ok(Name::Repository(within)) = Name::parse(&format!("{path}/a/b")) else {
        return Err(
            "expected a registry's host or a path in it, with no scheme, tag or digest".into()
        );
    };
    if within.short_name().is_some() {
        return Err(format!("begin with the registry's host, as in docker.io/{path}"));
    }
    Ok(within.as_str().strip_suffix("/a/b").unwrap_or_default().to_owned())
}

/// Unlike a timeout, it may be years. A month is `M`, so `3m` is taken for a slip.
fn age(text: &str) -> Result<Duration, String> {
    if text.strip_suffix('m').is_some_and(|count| count.parse::<u64>().is_ok()) {
        return Err(format!("write {text}inutes or {text}onths"));
    }
    humantime::parse_duration(text)
        .map_err(|error| format!("{error}; expected an age such as 90d, 12w or 1y"))
}
