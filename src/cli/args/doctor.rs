//! The flags of the one command that asks the cluster alone.

use std::path::PathBuf;

use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};

/// The flags of `imgmeta doctor`.
#[derive(Args)]
pub struct DoctorArgs {
    /// Where to try a dry-run pod [default: the first namespace that takes part]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// That pod's image [default: that of a pod that runs there, else the daemon's own]
    #[arg(long)]
    pub image: Option<String>,
    /// The kubeconfig to use [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE", value_parser = OsStringValueParser::new().map(PathBuf::from))]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}
