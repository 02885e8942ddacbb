//! Google Artifact Registry and GCR, with Application Default Credentials.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use reqsign_google::{
    Credential, ServiceAccountTokenCredentialProvider, StaticCredentialProvider,
    VmMetadataCredentialProvider,
};
use serde::Deserialize;

use super::{
    AnnotationMap, Cloud, CloudClients, env,
    google_accounts::{self, Federation},
    reqsign::Attempt,
    until,
};
use crate::{
    credentials::{Account, Login, ProviderError},
    support::{Secret, without_bom},
};

const USERNAME: &str = "oauth2accesstoken";

/// Logins for Artifact Registry and Container Registry.
pub struct Google {
    /// Read for each token, so that a rotated key is picked up. `None` means the metadata server.
    file: Option<PathBuf>,
    principal: Option<String>,
    federation: Federation,
}

/// The fields of a credentials file that reqsign leaves to its caller.
#[derive(Deserialize)]
struct Outline {
    client_email: Option<String>,
    service_account_impersonation_url: Option<String>,
    token_uri: Option<String>,
}

fn outline(path: &Path, read: io::Result<Vec<u8>>) -> Result<(Outline, String), String> {
    let bytes = read.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = String::from_utf8_lossy(without_bom(&bytes)).into_owned();
    match serde_json::from_str(&text) {
        Ok(outline) => Ok((outline, text)),
        Err(_) => Err(format!("{} is not a Google credentials file", path.display())),
    }
}

impl Google {
    pub fn new() -> Result<Self, String> {
        let file = env("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from).or_else(|| {
            let gcloud = ".config/gcloud/application_default_credentials.json";
            Some(std::env::home_dir()?.join(gcloud)).filter(|path| path.exists())
        });
        let mut principal = None;
        if let Some(path) = &file {
            let (outline, _) = outline(path, std::fs::read(path))?;
            principal = outline.service_account_impersonation_url.or(outline.client_email);
        }
        Ok(Self { file, principal, federation: Federation::default() })
    }

    async fn credential(&self, attempt: &Attempt) -> Result<Option<Credential>, ProviderError> {
        let Some(path) = &self.file else {
            return attempt.ask("metadata server", VmMetadataCredentialProvider::new()).await;
        };
        let (outline, text) =
            outline(path, tokio::fs::read(path).await).map_err(ProviderError::Failed)?;
        let credential =
            attempt.ask("credentials file", StaticCredentialProvider::new(text)).await?;
        let Some(Credential { service_account: Some(key), token: None, .. }) = credential else {
            return Ok(credential);
        };
        // Registries take the key itself as a password too, but this way it never leaves the pod.
        let mut exchange = ServiceAccountTokenCredentialProvider::new(key);
        if let Some(uri) = outline.token_uri {
            exchange = exchange
                .with_token_uri(uri)
                .map_err(|error| ProviderError::Failed(format!("JSON key: {error}")))?;
        }
        attempt.ask("JSON key", exchange).await
    }
}

impl Cloud for Google {
    const NAME: &str = "google";
    const ANNOTATIONS: &[&str] = &google_accounts::ANNOTATIONS;

    fn knows(annotations: &AnnotationMap) -> bool {
        google_accounts::takes_part(annotations)
    }

    fn principal(&self) -> Option<String> {
        self.principal.clone()
    }

    async fn login(
        &self,
        transport: &CloudClients,
        _registry: &str,
    ) -> Result<(Login, Duration), ProviderError> {
        let credential = self.credential(&Attempt::new(transport, Default::default())).await?;
        let token = credential
            .and_then(|credential| credential.token)
            .filter(|token| !token.access_token.is_empty())
            .ok_or_else(|| ProviderError::Failed("Google gave no access token".into()))?;
        let lifetime = token.expires_at.map(|time| until(time.as_second() as f64));
        Ok((Login::basic(USERNAME, Secret::new(token.access_token)), lifetime.unwrap_or_default()))
    }

    async fn login_as(
        &self,
        transport: &CloudClients,
        _registry: &str,
        account: &Account,
    ) -> Result<(Login, Duration), ProviderError> {
        let (token, lifetime) = self.federation.access_token(transport, account).await?;
        Ok((Login::basic(USERNAME, token), lifetime))
    }
}
