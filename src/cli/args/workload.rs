//! `KIND/NAME`, as kubectl takes it.

use std::str::FromStr;

use crate::{cluster::Kind, proto};

/// A workload, as `KIND/NAME`.
#[derive(Clone, Debug)]
pub struct WorkloadArgs {
    kind: Kind,
    name: String,
}

impl FromStr for WorkloadArgs {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').ok_or("expected KIND/NAME, such as deploy/web")?;
        // `kubectl get -o name` prints deployment.apps/web.
        let bare = kind.strip_suffix(".apps").or(kind.strip_suffix(".batch")).unwrap_or(kind);
        let kind = match &*bare.to_ascii_lowercase() {
            "cj" => Kind::CronJob,
            "deploy" => Kind::Deployment,
            "ds" => Kind::DaemonSet,
            "po" => Kind::Pod,
            "rs" => Kind::ReplicaSet,
            "sts" => Kind::StatefulSet,
            whole => Kind::of_workload(whole).ok_or_else(|| {
                format!("the kind is not one of {}", Kind::WORKLOADS.map(Kind::name).join(", "))
            })?,
        };
        Ok(Self { kind, name: name.to_owned() })
    }
}

impl WorkloadArgs {
    pub fn within(&self, namespace: String) -> proto::WorkloadRef {
        proto::WorkloadRef { namespace, kind: self.kind.name().to_owned(), name: self.name.clone() }
    }

    pub fn names(&self, workload: &proto::WorkloadRef) -> bool {
        workload.kind == self.kind.name() && workload.name == self.name
    }
}

impl std::fmt::Display for WorkloadArgs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.kind.name(), self.name)
    }
}
