//! The variables that give the daemon a cloud identity of its own.

use std::env;

use crate::{credentials::ProviderIdentity, support::Key};

/// What the clouds' SDKs read to choose an identity. Without these they use the machine's.
pub const IDENTITY_VARIABLES: [&str; 18] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_PROFILE",
    "AWS_ROLE_ARN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_CLIENT_CERTIFICATE_PATH",
    "AZURE_CLIENT_ID",
    "AZURE_CLIENT_SECRET",
    "AZURE_FEDERATED_TOKEN_FILE",
    "AZURE_TENANT_ID",
    "GOOGLE_APPLICATION_CREDENTIALS",
];

/// Stands for whichever identity a provider finds where the daemon runs. It outlasts a restart,
/// unless the provider's `settings` or one of the variables has changed.
pub fn ambient_identity(settings: &[u8]) -> ProviderIdentity {
    let values = IDENTITY_VARIABLES.map(|name| env::var_os(name).unwrap_or_default());
    let mut parts = vec![settings];
    parts.extend(values.iter().map(|value| value.as_encoded_bytes()));
    ProviderIdentity::Ambient(Key::of(&parts))
}
