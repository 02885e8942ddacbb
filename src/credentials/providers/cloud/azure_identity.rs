//! Which Azure identity the environment and `azure.json` describe. The environment wins.

use std::path::{Path, PathBuf};

use serde::{Deserialize, de::DeserializeOwned};

use crate::support::without_bom;

/// Not `Debug`: it may hold a client secret.
pub enum AzureIdentity {
    /// A managed identity: the one so named, by client or resource ID, or else the machine's own.
    Managed(Option<String>),
    Application(Application),
}

/// An application in Microsoft Entra ID, and how it proves itself.
pub struct Application {
    /// `None` where nothing names the cloud.
    pub authority: Option<String>,
    pub tenant: String,
    pub client: String,
    pub proof: ClientCredential,
}

/// Where ServiceAccounts sign in.
pub struct Directory {
    pub authority: Option<String>,
    /// For an account that names none.
    pub tenant: Option<String>,
}

/// A federated token, or a client secret.
pub enum ClientCredential {
    Token(String),
    TokenFile(PathBuf),
    Secret(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IdentityFile {
    cloud: Option<String>,
    #[serde(alias = "tenantID")]
    tenant_id: Option<String>,
    #[serde(alias = "aadClientID")]
    aad_client_id: Option<String>,
    aad_client_secret: Option<String>,
    aad_client_cert_path: Option<String>,
    aad_federated_token_file: Option<String>,
    use_federated_workload_identity_extension: bool,
    use_managed_identity_extension: bool,
    #[serde(rename = "userAssignedIdentityID", alias = "userAssignedIdentityId")]
    user_assigned_identity_id: Option<String>,
}

impl Directory {
    pub fn discover(
        config: Option<&Path>,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let file: IdentityFile = config.map(read).transpose()?.unwrap_or_default();
        Ok(Self {
            authority: authority(file.cloud.as_deref().unwrap_or_default(), &env)?,
            tenant: env("AZURE_TENANT_ID").or(file.tenant_id.filter(|id| !id.is_empty())),
        })
    }
}

impl AzureIdentity {
    pub fn discover(
        config: Option<&Path>,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let file: IdentityFile = config.map(read).transpose()?.unwrap_or_default();
        let setting = |name, value: Option<String>| env(name).or(value.filter(|v| !v.is_empty()));
        let token_file = file
            .aad_federated_token_file
            .filter(|_| file.use_federated_workload_identity_extension);

        // AKS writes the placeholder "msi" as the secret, so the managed identity comes before it.
        let proof = if let Some(path) = setting("AZURE_FEDERATED_TOKEN_FILE", token_file) {
            ClientCredential::TokenFile(path.into())
        } else if file.use_managed_identity_extension && env("AZURE_CLIENT_SECRET").is_none() {
            return Ok(Self::Managed(setting("AZURE_CLIENT_ID", file.user_assigned_identity_id)));
        } else if let Some(secret) = setting("AZURE_CLIENT_SECRET", file.aad_client_secret) {
            ClientCredential::Secret(secret)
        } else if setting("AZURE_CLIENT_CERTIFICATE_PATH", file.aad_client_cert_path).is_some() {
            return Err("a service principal needs a secret: certificates are not supported".into());
        } else if let Some(path) = config {
            return Err(format!("{} names no identity", path.display()));
        } else {
            return Ok(Self::Managed(env("AZURE_CLIENT_ID")));
        };
        Ok(Self::Application(Application {
            authority: authority(file.cloud.as_deref().unwrap_or_default(), &env)?,
            tenant: setting("AZURE_TENANT_ID", file.tenant_id)
                .ok_or("set AZURE_TENANT_ID, or tenantId in azure.json")?,
            client: setting("AZURE_CLIENT_ID", file.aad_client_id)
                .ok_or("set AZURE_CLIENT_ID, or aadClientId in azure.json")?,
            proof,
        }))
    }
}

const PUBLIC: &str = "https://login.microsoftonline.com";
const CHINA: &str = "https://login.chinacloudapi.cn";
const US_GOVERNMENT: &str = "https://login.microsoftonline.us";

impl Application {
    /// Where nothing names the cloud, the registry's domain does.
    pub fn token_url(&self, registry: &str) -> String {
        let authority = match &self.authority {
            Some(authority) => authority.trim_end_matches('/'),
            None if registry.ends_with(".azurecr.cn") => CHINA,
            None if registry.ends_with(".azurecr.us") => US_GOVERNMENT,
            None => PUBLIC,
        };
        format!("{authority}/{}/oauth2/v2.0/token", self.tenant)
    }
}

fn authority(cloud: &str, env: impl Fn(&str) -> Option<String>) -> Result<Option<String>, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Environment {
        active_directory_endpoint: String,
    }
    let authority = match (env("AZURE_AUTHORITY_HOST"), env("AZURE_ENVIRONMENT_FILEPATH")) {
        (Some(host), _) if host.contains("://") => host,
        (Some(host), _) => format!("https://{host}"),
        (_, Some(path)) => read::<Environment>(path.as_ref())?.active_directory_endpoint,
        _ => match cloud.to_ascii_lowercase().as_str() {
            "" => return Ok(None),
            "azurepubliccloud" | "azurecloud" => PUBLIC.into(),
            "azurechinacloud" => CHINA.into(),
            "azureusgovernmentcloud" | "azureusgovernment" => US_GOVERNMENT.into(),
            _ => return Err(format!("cloud {cloud:?} is unknown: set AZURE_AUTHORITY_HOST")),
        },
    };
    if !authority.starts_with("https://") {
        return Err("the Entra authority must use HTTPS".into());
    }
    Ok(Some(authority))
}

/// YAML or JSON, as the kubelet's plugin takes it.
fn read<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let name = path.display();
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
    // Serde's own message could quote the secret.
    serde_saphyr::from_slice(without_bom(&bytes)).map_err(|error| match error.location() {
        Some(at) => format!("{name} is malformed at line {}, column {}", at.line(), at.column()),
        None => format!("{name} is malformed"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn discover(json: &str, env: &[(&str, &str)]) -> Result<AzureIdentity, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json).unwrap();
        let env = |name: &str| env.iter().find(|(n, _)| *n == name).map(|(_, v)| v.to_string());
        AzureIdentity::discover(Some(file.path()), env)
    }

    #[test]
    fn the_authority_follows_the_variable_then_the_cloud_then_the_registry() {
        for (cloud, host, registry, expected) in [
            ("", None, "a.azurecr.io", PUBLIC),
            ("", None, "a.azurecr.cn", CHINA),
            ("", None, "a.azurecr.us", US_GOVERNMENT),
            ("AzureChinaCloud", None, "a.azurecr.io", CHINA),
            ("AZUREUSGOVERNMENTCLOUD", None, "a.azurecr.io", US_GOVERNMENT),
            ("Other", Some("https://login.test/"), "a.azurecr.cn", "https://login.test"),
        ] {
            let json = format!(
                r#"{{"cloud": "{cloud}", "tenantId": "t", "aadClientId": "c", "aadClientSecret": "s"}}"#
            );
            let env = host.map(|host| ("AZURE_AUTHORITY_HOST", host));
            let Ok(AzureIdentity::Application(app)) = discover(&json, env.as_slice()) else {
                panic!("{json}")
            };
            assert_eq!(app.token_url(registry), format!("{expected}/t/oauth2/v2.0/token"));
        }
    }

    #[test]
    fn the_file_may_be_yaml() {
        let yaml =
            "\u{feff}# the node's\r\ntenantId: t\r\naadClientId: c\r\naadClientSecret: 0123\r\n";
        let Ok(AzureIdentity::Application(app)) = discover(yaml, &[]) else { panic!("{yaml}") };
        assert!(matches!(app.proof, ClientCredential::Secret(secret) if secret == "0123"));
        let error = discover("tenantId: t\naadClientSecret: [hunter2\n", &[]).err().unwrap();
        assert!(error.contains("malformed at line") && !error.contains("hunter2"), "{error}");
    }

    #[test]
    fn an_incomplete_identity_says_what_is_missing() {
        let plain = [("AZURE_AUTHORITY_HOST", "http://login.test")];
        for (json, env, expected) in [
            ("{}", &[][..], "names no identity"),
            (r#"{"aadClientSecret": "hunter2"}"#, &[], "AZURE_TENANT_ID"),
            (r#"{"aadClientSecret": "hunter2", "tenantId": "t"}"#, &[], "AZURE_CLIENT_ID"),
            (r#"{"aadClientSecret": "hunter2", "cloud": "Other"}"#, &[], "AZURE_AUTHORITY_HOST"),
            (r#"{"aadClientSecret": "hunter2"}"#, &plain, "must use HTTPS"),
            (r#"{"aadClientCertPath": "a.pfx"}"#, &[], "certificates are not supported"),
            (r#""hunter2""#, &[], "malformed at line 1"),
        ] {
            let error = discover(json, env).err().unwrap();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
