//! Utilities that know nothing of images or Kubernetes.

mod clock;
pub mod documents;
pub mod go_json;
pub mod json;
mod key;
mod lifecycle;
pub mod proxy;
pub mod reload;
pub mod resident;
mod retry_after;
mod secret;
mod text;
pub mod tls;

pub use clock::{Moment, by, jittered};
pub use key::{Key, bounded_cache};
pub use lifecycle::Lifecycle;
pub use retry_after::retry_after;
pub use secret::Secret;
pub use text::{excerpt, is_unprintable, printable, root_cause, without_bom};
