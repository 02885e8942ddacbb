//! Which daemon, cluster and namespace a command is about.
//!
//! kubectl's rules apply where a command cannot work without a cluster, or asks for them. No other
//! command changes its meaning because a kubeconfig happens to be there.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{Error, args::Common};
use crate::cluster::{Context, Location};

const DEFAULT_DAEMON: &str = "127.0.0.1:50051";
const DEFAULT_NAMESPACE: &str = "default";
const SERVICE_ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// What a command is about, which decides whether it needs a cluster.
#[derive(Clone, Copy, PartialEq)]
pub enum Concern {
    /// An image, read with a Docker config.
    Image,
    /// An image, read as a pod or workload.
    ImageOfPod,
    /// Manifests, whose pull secrets are read only if there is a cluster.
    Manifests,
    /// The workloads of a cluster.
    Inventory,
    /// What only a daemon has.
    Daemon,
}

/// The daemon or cluster that a command asks.
#[derive(Clone)]
pub struct Destination {
    /// `None` runs the API in this process.
    pub address: Option<String>,
    kubeconfig: Option<PathBuf>,
    context: Option<String>,
    follows_kubectl: bool,
    /// The kubectl plugin asks the cluster's own daemon, where it has one.
    seeks_daemon: bool,
}

impl Destination {
    pub fn of(common: &Common, concern: Concern) -> Self {
        let (kubeconfig, context) = (common.kubeconfig.clone(), common.context.clone());
        let address =
            common.daemon.addr.clone().filter(|address| !address.is_empty() && !common.no_daemon);
        let is_typed = address.is_some() && !common.daemon.is_from_environment;
        let names_cluster = kubeconfig.is_some() || context.is_some();
        let is_named = address.is_some() && (is_typed || !names_cluster);
        let seeks_daemon =
            common.is_plugin && !common.no_daemon && !is_named && concern != Concern::Image;
        let address = match concern {
            Concern::Daemon => address.or_else(|| Some(DEFAULT_DAEMON.to_owned())),
            _ => address.filter(|_| is_named),
        };
        let follows_kubectl = match concern {
            Concern::Image => false,
            Concern::Inventory => true,
            Concern::ImageOfPod if address.is_none() => true,
            _ => common.is_plugin || names_cluster,
        };
        Self { address, kubeconfig, context, follows_kubectl, seeks_daemon }
    }

    /// The cluster, if its daemon is to be sought.
    pub fn cluster_with_daemon(&self) -> Result<Option<Location>, Error> {
        if self.seeks_daemon { self.cluster() } else { Ok(None) }
    }

    /// Empty unless the command asks a context's cluster, which a daemon at `--addr` may not be in.
    pub fn context_name(&self) -> String {
        match self.cluster() {
            Ok(Some(Location::Context(context))) if self.address.is_none() => {
                context.name().to_owned()
            }
            _ => String::new(),
        }
    }

    pub fn cluster(&self) -> Result<Option<Location>, Error> {
        if !self.follows_kubectl && self.kubeconfig.is_none() {
            return Ok(None);
        }
        kubectl_cluster(self.kubeconfig.as_deref(), self.context.as_deref())
    }

    /// The namespace of a command that names none.
    pub fn namespace(&self) -> Result<String, Error> {
        if !self.follows_kubectl {
            return Ok(DEFAULT_NAMESPACE.to_owned());
        }
        let name = match self.cluster()? {
            Some(Location::Context(context)) => Some(context.namespace().to_owned()),
            Some(Location::InCluster { service_account_dir: dir, .. }) => {
                fs::read_to_string(dir.join("namespace")).ok().map(|name| name.trim().to_owned())
            }
            _ => None,
        };
        Ok(name.unwrap_or_else(|| DEFAULT_NAMESPACE.to_owned()))
    }

    /// The namespace to list. An empty one is all.
    pub fn listed_namespace(&self, named: Option<&str>, all: bool) -> Result<String, Error> {
        match named {
            _ if all => Ok(String::new()),
            Some(name) => Ok(name.to_owned()),
            None if self.follows_kubectl => self.namespace(),
            None => Ok(String::new()),
        }
    }
}

/// The cluster that kubectl would ask, given these two flags.
pub fn kubectl_cluster(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<Option<Location>, Error> {
    let context = Context::find(kubeconfig, context).map_err(Error::Usage)?;
    let of_context = context.map(|context| Location::Context(Box::new(context)));
    Ok(of_context.or_else(|| Location::in_cluster(Path::new(SERVICE_ACCOUNT_DIR))))
}
