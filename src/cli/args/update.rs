//! The arguments of `imgmeta update`.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::{Common, Format, LevelArg, shared::formats};
use crate::app::config::duration;

const COMMENTS: &str = "A comment beside a value gives it its own policy: '# imgmeta: patch', '# imgmeta: semver:~1.4' or '# imgmeta: ignore'.";

/// The arguments of `imgmeta update`.
#[derive(Args)]
#[command(after_help = COMMENTS, mut_arg("output", formats(&[("markdown", Format::Markdown)])))]
pub struct UpdateArgs {
    /// YAML or JSON files, or folders to search for them
    #[arg(value_name = "PATH", required = true)]
    pub paths: Vec<PathBuf>,
    /// Leave out this file or folder, such as a vendored chart; may be repeated
    #[arg(long, value_name = "PATH")]
    pub skip: Vec<PathBuf>,
    /// How far to move an image that no annotation or comment gives a policy
    #[arg(long, default_value = "minor")]
    pub level: LevelArg,
    /// Pass over tags that match this regular expression; may be repeated
    #[arg(long, value_name = "REGEX")]
    pub exclude: Vec<String>,
    /// Pass over tags that are younger than this, such as 3d
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub min_age: Option<Duration>,
    /// Add a digest to each image that has none
    #[arg(long)]
    pub pin: bool,
    /// Edit the files
    #[arg(long)]
    pub write: bool,
    /// Print a patch in place of the table
    #[arg(long, conflicts_with = "output")]
    pub diff: bool,
    /// Exit with 6 if there is an update
    #[arg(long)]
    pub check: bool,
    /// Use this Docker config [default without a cluster: your own, with its credential helpers]
    #[arg(long, value_name = "FILE", conflicts_with = "namespace")]
    pub docker_config: Option<PathBuf>,
    /// Act as each workload, with this namespace for those that name none
    #[arg(short, long)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub common: Common,
}
