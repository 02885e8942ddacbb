//! The command line.

mod doctor;
mod fleet;
mod policy;
mod scan;
mod shared;
mod signatures;
mod update;
mod workload;

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};
pub use doctor::DoctorArgs;
pub use fleet::{FilterArgs, ImagesArgs, KeepArgs, ReportArgs, SecretsArgs, SelectionArgs};
use policy::PolicyArgs;
pub use policy::{LevelArg, rule_message};
pub use scan::ScanArgs;
use shared::Freshness;
pub use shared::{Common, Daemon, Format, IdentityArgs, LookupArgs, SubjectArgs};
pub use signatures::{DocumentArgs, SignerArgs, VerifyArgs};
pub use update::UpdateArgs;
pub use workload::WorkloadArgs;

use crate::app::config::{Config, duration};

const EXIT_CODES: &str = "Exit codes: 0 success, 1 other failure, 2 bad usage or input, 3 not found, 4 refused, 5 unavailable, 6 not verified, listed by --check, a fault found by doctor, or a command that failed in scan.";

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
    Ask(Box<ClientCommand>),
    /// Check an installation of the chart from end to end, and name the mend for each fault
    Doctor(DoctorArgs),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
}

/// Every command that asks a daemon, or the API in its own process.
#[derive(Subcommand)]
pub enum ClientCommand {
    /// Show an image's entrypoint, user, environment and labels
    Get(GetArgs),
    /// Show the digest that a reference names
    Digest(LookupArgs),
    /// Show which credentials are tried for an image, and what comes of each
    Explain(ExplainArgs),
    /// Show what each container of a Pod or workload manifest will run
    Pod(PodArgs),
    /// Show what a cluster runs: drift, images that will not pull, root users, old builds
    Images(ImagesArgs),
    /// Run a command, such as a scanner, once for each digest that a cluster names or runs
    Scan(ScanArgs),
    /// Show each pull secret: who depends on it, whether it works and when it expires
    Secrets(SecretsArgs),
    /// List every digest that a registry's retention job must not delete
    Keep(KeepArgs),
    /// Sum up a cluster's images and what needs action, as text, JSON or one HTML page
    Report(ReportArgs),
    /// List the images of the workloads that a daemon watches
    Bindings(BindingsArgs),
    /// List a repository's tags, or pick one by a policy
    Tags(TagsArgs),
    /// Find newer images for manifests, kustomizations and Helm values, and edit the files
    Update(UpdateArgs),
    /// Print a tag's digest, or a policy's choice, each time it changes
    Watch(WatchArgs),
    /// List the signatures, SBOMs and attestations attached to an image
    Referrers(ReferrersArgs),
    /// Print an image's SBOM, unwrapped, wherever it is attached
    Sbom(DocumentArgs),
    /// Print an image's build provenance, unwrapped, wherever it is attached
    Provenance(DocumentArgs),
    /// Check an image's Sigstore signatures against a key, an identity or the trust policy
    Verify(VerifyArgs),
    /// Write an artifact's content to standard output
    Artifact(ArtifactArgs),
    /// Tell a daemon that a tag or repository has been pushed to
    Invalidate(SubjectArgs),
}

impl ClientCommand {
    pub fn common(&mut self) -> &mut Common {
        match self {
            Self::Pod(PodArgs { common, .. })
            | Self::Update(UpdateArgs { common, .. })
            | Self::Images(ImagesArgs { common, .. })
            | Self::Scan(ScanArgs { common, .. })
            | Self::Secrets(SecretsArgs { common, .. })
            | Self::Keep(KeepArgs { common, .. })
            | Self::Report(ReportArgs { common, .. })
            | Self::Bindings(BindingsArgs { common, .. }) => common,
            Self::Explain(ExplainArgs { subject, .. })
            | Self::Watch(WatchArgs { subject, .. })
            | Self::Invalidate(subject) => &mut subject.common,
            Self::Get(GetArgs { lookup, .. })
            | Self::Tags(TagsArgs { lookup, .. })
            | Self::Referrers(ReferrersArgs { lookup, .. })
            | Self::Artifact(ArtifactArgs { lookup, .. })
            | Self::Sbom(DocumentArgs { lookup, .. })
            | Self::Provenance(DocumentArgs { lookup, .. })
            | Self::Verify(VerifyArgs { lookup, .. })
            | Self::Digest(lookup) => &mut lookup.subject.common,
        }
    }

    /// As in kubectl, an empty `--kubeconfig`, `--context` or `--namespace` is unset.
    pub fn unset_empty_flags(&mut self) {
        let common = self.common();
        common.kubeconfig.take_if(|file| file.as_os_str().is_empty());
        common.context.take_if(|name| name.is_empty());
        let identity = match self {
            Self::Pod(PodArgs { namespace, .. })
            | Self::Update(UpdateArgs { namespace, .. })
            | Self::Images(ImagesArgs {
                filter: FilterArgs { selection: SelectionArgs { namespace, .. }, .. },
                ..
            })
            | Self::Scan(ScanArgs {
                filter: FilterArgs { selection: SelectionArgs { namespace, .. }, .. },
                ..
            })
            | Self::Secrets(SecretsArgs { selection: SelectionArgs { namespace, .. }, .. })
            | Self::Keep(KeepArgs { selection: SelectionArgs { namespace, .. }, .. })
            | Self::Report(ReportArgs { selection: SelectionArgs { namespace, .. }, .. })
            | Self::Bindings(BindingsArgs { namespace, .. }) => {
                namespace.take_if(|name| name.is_empty());
                return;
            }
            Self::Explain(ExplainArgs { subject, .. })
            | Self::Watch(WatchArgs { subject, .. })
            | Self::Invalidate(subject) => &mut subject.identity,
            Self::Get(GetArgs { lookup, .. })
            | Self::Tags(TagsArgs { lookup, .. })
            | Self::Referrers(ReferrersArgs { lookup, .. })
            | Self::Artifact(ArtifactArgs { lookup, .. })
            | Self::Sbom(DocumentArgs { lookup, .. })
            | Self::Provenance(DocumentArgs { lookup, .. })
            | Self::Verify(VerifyArgs { lookup, .. })
            | Self::Digest(lookup) => &mut lookup.subject.identity,
        };
        // The question is still a pod's, so the user's own logins must not answer it.
        if identity.namespace.take_if(|name| name.is_empty()).is_some() {
            identity.service_account.get_or_insert_default();
        }
    }
}

/// The arguments of `imgmeta get`.
#[derive(Args)]
pub struct GetArgs {
    #[command(flatten)]
    pub lookup: LookupArgs,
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

/// Which of the registry's documents to print as it is.
#[derive(Clone, Copy, ValueEnum)]
pub enum Raw {
    Config,
    Manifest,
}

/// The arguments of `imgmeta explain`.
#[derive(Args)]
pub struct ExplainArgs {
    /// List the candidates without contacting a registry or provider
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub subject: SubjectArgs,
}

/// The arguments of `imgmeta pod`.
#[derive(Args)]
pub struct PodArgs {
    /// A YAML or JSON file, a folder of them, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "FILE", required = true, num_args = 1..)]
    pub files: Vec<PathBuf>,
    /// Read the folders within a folder too
    #[arg(short = 'R', long)]
    pub recursive: bool,
    /// The namespace of objects that name none
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Pass over containers that set their own command
    #[arg(long)]
    pub skip_with_command: bool,
    /// Resolve digests without reading configs
    #[arg(long, conflicts_with = "all_platforms")]
    pub digests_only: bool,
    /// Show the config of each platform that the pod may land on
    #[arg(long)]
    pub all_platforms: bool,
    /// Fail an image if the registry lacks one of its layers; costs a request for each
    #[arg(long, conflicts_with = "digests_only")]
    pub check_layers: bool,
    #[command(flatten)]
    pub freshness: Freshness,
    #[command(flatten)]
    pub common: Common,
}

/// The arguments of `imgmeta bindings`.
#[derive(Args)]
pub struct BindingsArgs {
    /// Only this namespace [default: all; as a plugin or with --context, the context's]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// List every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Keep printing changes
    #[arg(short, long)]
    pub watch: bool,
    #[command(flatten)]
    pub common: Common,
}

/// The arguments of `imgmeta tags`.
#[derive(Args)]
pub struct TagsArgs {
    #[command(flatten)]
    pub lookup: LookupArgs,
    #[command(flatten, next_help_heading = "Policy")]
    pub policy: PolicyArgs,
    /// Also print this many of the next best tags
    #[arg(
        long,
        value_name = "COUNT",
        default_value_t = 0,
        requires = "rule",
        help_heading = "Policy"
    )]
    pub runners_up: u8,
}

/// The arguments of `imgmeta watch`.
#[derive(Args)]
pub struct WatchArgs {
    /// How often to ask the registry
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "1m")]
    pub interval: Duration,
    #[command(flatten)]
    pub subject: SubjectArgs,
    #[command(flatten, next_help_heading = "Policy")]
    pub policy: PolicyArgs,
}

/// The arguments of `imgmeta referrers`.
#[derive(Args)]
pub struct ReferrersArgs {
    /// Only this artifact type
    #[arg(long, value_name = "TYPE")]
    pub artifact_type: Option<String>,
    #[command(flatten)]
    pub lookup: LookupArgs,
}

/// The arguments of `imgmeta artifact`.
#[derive(Args)]
pub struct ArtifactArgs {
    /// The most content to accept, up to 16MiB
    #[arg(long, value_name = "SIZE", default_value = "16MiB")]
    pub max_bytes: bytesize::ByteSize,
    #[command(flatten)]
    pub lookup: LookupArgs,
}
