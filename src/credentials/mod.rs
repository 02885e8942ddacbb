//! Which credentials a look-up may try, and in what order.

mod access;
mod credential;
mod docker_config;
mod keyring;
mod keyrings;
mod login;
mod minter;
mod pattern;
mod provider;
pub mod providers;
mod reads;
mod scope;
mod sources;
mod store;
#[cfg(test)]
mod tests;

pub use access::{Access, Subject};
pub use credential::{Credential, Fingerprinter, Material, Origin};
pub use docker_config::{Dialect, DockerConfig};
pub use keyring::Keyring;
pub use keyrings::{Keyrings, Reading, Settings};
pub use login::Login;
pub use pattern::{Pattern, host_matches};
pub use provider::{Minted, Provider, ProviderError, Reuse};
pub use scope::{PodScope, Scope, is_namespace_name, is_object_name};
pub use sources::{Borrower, DOCKER_CONFIG_SOURCE, Sources};
pub use store::{PULL_SECRET_TYPES, SecretStore, StoreError, Stored, StoredSecret};
