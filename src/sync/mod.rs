//! Ways to share work and resources between tasks. Each is generic, and knows nothing of images.

pub mod budget;
mod single_flight;
mod weak_map;

pub use single_flight::{SingleFlight, Ticket};
pub use weak_map::WeakMap;
