//! What the API server last said of Secrets, ServiceAccounts and callers, and when to ask again.

mod cache;
mod entries;
mod objects;
mod read;
mod renewal;
mod turns;

pub use cache::{Patience, ReadCache, Wish};
pub use entries::{Held, Source};
pub use objects::{Need, ObjectCache, Reading, qualified};
pub use read::{Read, ReadSettings};
pub use turns::Turns;
