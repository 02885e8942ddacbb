//! The gRPC server: caller checks, message conversion and status mapping.

mod batched;
mod bindings;
mod call;
mod caller;
mod connection;
mod convert;
mod listener;
mod pod;
mod prompt;
mod reply;
mod router;
mod service;
mod status;
mod streams;
mod tls;
mod unary;

use std::sync::Arc;

pub use caller::{Authentication, Proof};
pub use connection::Connection;
pub use listener::{Address, Listener, socket_address};
pub use router::{Router, SERVICE_NAME};
pub use status::code;
pub use tls::Tls;
use tokio::sync::Semaphore;

use crate::{cluster::Cluster, lifecycle::Lifecycle, resolver::Resolver, warm::Warmer};

#[derive(Clone)]
pub struct Service {
    pub resolver: Arc<Resolver>,
    /// `None` without a cluster.
    pub workloads: Option<Workloads>,
    /// `None` on a listener that only the daemon's own pod can reach.
    pub authentication: Option<Arc<Authentication>>,
    pub lifecycle: Lifecycle,
    /// One permit per open stream.
    pub streams: Arc<Semaphore>,
}

#[derive(Clone)]
pub struct Workloads {
    pub cluster: Arc<Cluster>,
    pub warmer: Arc<Warmer>,
}
