//! Which credentials a look-up may try, and in what order.

mod login;
mod pattern;
mod provider;
pub mod providers;

pub use login::Login;
pub use pattern::{Pattern, host_matches};
pub use provider::{Minted, Provider, ProviderError, Reuse};
