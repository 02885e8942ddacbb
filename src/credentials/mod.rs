//! Which credentials a look-up may try, and in what order.

mod access;
mod account;
mod acting;
mod authorized;
mod candidates;
mod claims;
mod credential;
mod docker_config;
mod keyring;
mod keyrings;
mod login;
mod pattern;
mod provider;
pub mod providers;
mod pull_secret;
mod scope;
mod sources;
mod store;
#[cfg(test)]
mod tests;

pub use access::{Access, Subject};
pub use account::{Account, TokenError, TokenIssuer};
pub use authorized::{Authorities, Authority, Authorized, MadeBy, Principal, namespace_tenant};
pub use candidates::{Candidates, Step};
pub use claims::Claims;
pub use credential::{Credential, Fingerprinter, Material, Origin};
pub use docker_config::{Dialect, DockerConfig, KeyRules};
pub use keyring::Keyring;
pub use keyrings::{Keyrings, ListedSecret, MAX_PULL_SECRETS, SecretFault};
pub use login::Login;
pub use pattern::{Pattern, host_matches};
pub use provider::{
    AccountProvider, AccountTerms, Issued, OwnIdentity, Provider, ProviderError, ProviderIdentity,
    Reuse,
};
pub use pull_secret::{PULL_SECRET_TYPES, PullSecret, StoredSecret};
pub use scope::{PodScope, Scope, is_namespace_name, is_object_name};
pub use sources::{DOCKER_CONFIG_SOURCE, EVERY_NAMESPACE, Sources};
pub use store::{
    DenialGrace, IssuedToken, Read, ReadPurpose, Reading, SecretStore, StoreError, StoredAccount,
    TokenSource,
};
