//! The arguments of `imgmeta scan`.

use std::ffi::OsString;

use clap::{Args, value_parser};

use super::{Common, FilterArgs};

const AFTER_HELP: &str = "\
Example: imgmeta scan -A -- trivy image {}

The command gets a login for the reference in DOCKER_CONFIG and REGISTRY_AUTH_FILE, and these variables:
  IMGMETA_SCAN_DIGEST     the digest
  IMGMETA_SCAN_IMAGE      the image's own name, with that digest
  IMGMETA_SCAN_WORKLOADS  NAMESPACE/KIND/NAME of the workloads that use it, one a line
  IMGMETA_SCAN_BINDINGS   a JSON file with their bindings

Exits with 6 if the command failed for an image, and else with 5 if an image could not be read.";

/// The arguments of `imgmeta scan`.
#[derive(Args)]
#[command(after_help = AFTER_HELP, mut_arg("output", |flag| flag.hide(true)))]
pub struct ScanArgs {
    #[command(flatten)]
    pub filter: FilterArgs,
    /// How many commands to run at once
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u16).range(1..=256), default_value = "1")]
    pub jobs: u16,
    /// Keep running, and scan each new digest
    #[arg(short, long)]
    pub watch: bool,
    /// The command; {} stands for the image's reference, also inside a word
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    /// HOST:PORT or https://HOST:PORT of the daemon's --http-listen, which has --serve-images
    #[arg(
        long,
        env = "IMGMETA_HTTP_ADDR",
        value_name = "ADDRESS",
        help_heading = "Asking a daemon"
    )]
    pub http_addr: Option<String>,
    #[command(flatten)]
    pub common: Common,
}
