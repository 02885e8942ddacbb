//! Utilities that know nothing of images or Kubernetes.

pub mod budget;
mod clock;
pub mod documents;
pub mod go_json;
pub mod json;
mod key;
mod lifecycle;
pub mod proxy;
pub mod reload;
pub mod resident;
mod secret;
mod singleflight;
mod text;
pub mod tls;
mod weak_map;

pub use clock::{Moment, by, jittered};
pub use key::{ENTRY_OVERHEAD, Key, bounded_cache};
pub use lifecycle::Lifecycle;
pub use secret::Secret;
pub use singleflight::{SingleFlight, Ticket};
pub use text::{excerpt, is_unprintable, printable, root_cause, without_bom};
pub use weak_map::WeakMap;
