//! Ways to share work and resources between tasks. Each is generic, and knows nothing of images.

mod adaptive_limit;
pub mod budget;
mod fair_queue;
mod refresh_cache;
mod single_flight;
mod tenant_queues;
mod weak_map;

pub use adaptive_limit::{AdaptiveLimit, Load, Sample};
pub use fair_queue::{Capacity, FairQueue, NoPermit, Permit, Priority};
pub use refresh_cache::{
    Cached, Lifetime, Loaded, RefreshCache, RefreshSettings, Refreshable, Stopping,
};
pub use single_flight::{SingleFlight, Ticket};
pub use tenant_queues::{Position, TenantQueues};
pub use weak_map::WeakMap;
