//! Each operation once, with its caller checks, limits and metrics. Transports only translate.
//!
//! A transport calls [`Api::begin`] before it reads a request, and then one operation.

mod admission;
mod attachments;
mod bindings;
mod call;
mod caller;
mod checks;
mod connections;
mod convert;
mod distribution;
pub mod gatekeeper;
mod images;
mod limit;
mod memory;
mod overload;
mod parsing;
mod pod;
mod proxy_path;
pub mod push;
mod streams;
mod tags;
mod tokens;

use std::sync::Arc;

pub use call::{Call, report};
pub use caller::*;
use checks::CallerChecks;
pub use connections::{Arrival, Connections, Peer, Port};
use limit::Limit;
pub use memory::ReplyMemory;
pub use overload::turned_away;
pub use parsing::SMALL_REQUEST_BYTES;
pub use streams::Replies;
pub use tokens::TokenFile;

use crate::{
    cluster::{Cluster, Reviewer},
    credentials::Authority,
    image::{Failure, Reason},
    inventory::Inventory,
    resolver::Resolver,
    support::Lifecycle,
    sync::budget::Budget,
};

/// How many calls and streams may be open at once.
#[derive(Clone, Copy, Debug)]
pub struct CallLimits {
    pub calls: usize,
    pub streams: usize,
}

/// Every field is private, so that no transport reaches the resolver except through an operation.
pub struct Api {
    checks: CallerChecks,
    resolver: Arc<Resolver>,
    /// `None` without a cluster.
    workloads: Option<Workloads>,
    lifecycle: Lifecycle,
    budget: Arc<Budget>,
    connections: Arc<Connections>,
    calls: Limit,
    streams: Limit,
}

/// What the operations on workloads need, which only a daemon with a cluster has.
pub struct Workloads {
    pub cluster: Arc<Cluster>,
    pub inventory: Arc<Inventory>,
    /// Tells an operator from another ServiceAccount that claims to be one.
    pub operators: Reviewer,
}

impl Api {
    pub fn new(
        limits: CallLimits,
        budget: Arc<Budget>,
        authority: Authority,
        resolver: Arc<Resolver>,
        workloads: Option<Workloads>,
        lifecycle: Lifecycle,
    ) -> Arc<Self> {
        let cluster = workloads.as_ref().map(|workloads| workloads.cluster.clone());
        Arc::new(Self {
            checks: CallerChecks::new(authority, resolver.clone(), cluster),
            resolver,
            workloads,
            lifecycle,
            connections: Connections::new(budget.clone()),
            budget,
            calls: Limit::new("calls in flight (--max-calls)", limits.calls),
            streams: Limit::new("open streams (--max-streams)", limits.streams),
        })
    }

    pub fn connections(&self) -> Arc<Connections> {
        self.connections.clone()
    }

    /// From the first signal on, while calls are still served.
    pub fn is_stopping(&self) -> bool {
        !self.lifecycle.is_ready()
    }

    /// Whether calls about workloads would still have to wait for the first list of them.
    pub fn is_listing(&self) -> bool {
        self.workloads.as_ref().is_some_and(|workloads| workloads.cluster.is_listing())
    }

    /// Brings the gauges up to date.
    pub fn report_metrics(&self) {
        crate::metrics::memory(self.budget.usage());
        self.connections.report_metrics();
        self.resolver.report_metrics();
        if let Some(workloads) = &self.workloads {
            workloads.cluster.report_metrics();
            workloads.inventory.report_metrics();
        }
    }

    fn workloads(&self) -> Result<&Workloads, Failure> {
        self.workloads.as_ref().ok_or_else(no_cluster)
    }
}

fn no_cluster() -> Failure {
    Reason::NoCluster.because("workloads need a cluster: run in one or set --kubeconfig")
}
