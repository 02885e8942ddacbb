//! One context of a kubeconfig, found by kubectl's rules.

use std::{
    env, fmt, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use http::Uri;
use kube::{
    Config,
    config::{
        self, AuthInfo, Cluster, KubeConfigOptions, Kubeconfig, NamedAuthInfo, NamedCluster,
        NamedContext,
    },
};
use rustls::RootCertStore;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::tidy;
use crate::{
    credentials::Claims,
    support::{documents, excerpt},
};

/// A context with its cluster and user. The kubeconfig's other entries are never decoded.
#[derive(Clone)]
pub struct Context {
    name: String,
    names: Names,
    cluster: Option<Cluster>,
    user: AuthInfo,
}

/// What a context's own entry holds.
#[derive(Clone, Default, serde::Deserialize)]
#[serde(default)]
struct Names {
    cluster: String,
    user: String,
    namespace: Option<String>,
}

/// One YAML document of a kubeconfig.
struct Document {
    file: PathBuf,
    content: Value,
}

impl Context {
    /// In `file`, else the files of `KUBECONFIG`, else `~/.kube/config`: the context `name`, else the
    /// current one. `None` where there is no kubeconfig. Runs no credential plugin.
    pub fn find(file: Option<&Path>, name: Option<&str>) -> Result<Option<Self>, String> {
        let files = file.map_or_else(usual_files, |file| vec![file.to_owned()]);
        let name = name.filter(|name| !name.is_empty());
        if files.is_empty() && name.is_none() {
            return Ok(None);
        }
        let mut documents = Vec::new();
        for file in &files {
            documents.extend(read(file).map_err(|error| format!("{}: {error}", file.display()))?);
        }
        Self::select(&documents, name).map(Some)
    }

    pub(super) fn current(file: &Path) -> Result<Self, String> {
        Self::select(&read(file)?, None)
    }

    fn select(documents: &[Document], name: Option<&str>) -> Result<Self, String> {
        let mut current =
            documents.iter().filter_map(|one| one.content["current-context"].as_str());
        let name = name.or_else(|| current.find(|name| !name.is_empty()));
        let name = name.ok_or("the kubeconfig has no current-context")?;
        let names: Names = entry(documents, "context", name)?
            .ok_or_else(|| format!("the kubeconfig has no context \"{}\"", excerpt(name)))?;
        Ok(Self {
            name: name.to_owned(),
            cluster: entry(documents, "cluster", &names.cluster)?,
            user: entry(documents, "user", &names.user)?.unwrap_or_default(),
            names,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn namespace(&self) -> &str {
        self.names.namespace.as_deref().unwrap_or("default")
    }

    pub(super) async fn config(&self) -> Result<Config, String> {
        if self.cluster.is_none() {
            let name = excerpt(&self.names.cluster);
            return Err(format!("the kubeconfig has no cluster \"{name}\""));
        }
        self.check_oidc_token()?;
        // Each of the three entries has the empty name.
        let context = config::Context { user: Some(String::new()), ..Default::default() };
        let kubeconfig = Kubeconfig {
            current_context: Some(String::new()),
            contexts: vec![NamedContext { context: Some(context), ..Default::default() }],
            clusters: vec![NamedCluster { cluster: self.cluster.clone(), ..Default::default() }],
            auth_infos: vec![NamedAuthInfo {
                auth_info: Some(self.user.clone()),
                ..Default::default()
            }],
            ..Default::default()
        };
        let config =
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
        let mut config = config.map_err(|error| excerpt(&error.to_string()))?;
        if config.cluster_url.scheme().is_none() {
            return Err("the cluster's server must begin with https://".to_owned());
        }
        // Go passes over the certificates of a bundle that it cannot read.
        let is_readable = |root: &Vec<u8>| RootCertStore::empty().add(root[..].into()).is_ok();
        if let Some(roots) = config.root_cert.as_mut().filter(|roots| roots.iter().any(is_readable))
        {
            roots.retain(is_readable);
        }
        // kube lets NO_PROXY cancel even the cluster's own proxy, which client-go does not.
        config.proxy_url = self.proxy()?.or(config.proxy_url);
        Ok(config)
    }

    /// The cluster's `proxy-url`.
    pub(super) fn proxy(&self) -> Result<Option<Uri>, String> {
        let url = self.cluster.as_ref().and_then(|cluster| cluster.proxy_url.as_deref());
        url.map(str::parse).transpose().map_err(|_| "proxy-url is not a URL".to_owned())
    }

    /// The user's bearer token, where it has a fixed one.
    pub(super) fn token(&self) -> Option<String> {
        match &self.user.token_file {
            Some(file) => fs::read_to_string(file).ok(),
            None => Some(serde_json::to_value(&self.user).ok()?["token"].as_str()?.to_owned()),
        }
    }

    /// Renewal is left to kubectl, which saves the new refresh token. Many issuers accept each only
    /// once, so renewing it here would end the user's login.
    fn check_oidc_token(&self) -> Result<(), String> {
        let provider = self.user.auth_provider.as_ref().filter(|provider| provider.name == "oidc");
        let Some(provider) = provider else { return Ok(()) };
        let has_expired = |token: &String| {
            Claims::of(token.as_bytes()).and_then(|claims| claims.time_left())
                == Some(Duration::ZERO)
        };
        if provider.config.get("id-token").is_none_or(has_expired) {
            return Err(format!(
                "the OIDC id-token of user \"{}\" has expired or is missing; any kubectl command that reaches the cluster renews it",
                excerpt(&self.names.user)
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({:?})", self.name)
    }
}

fn usual_files() -> Vec<PathBuf> {
    let mut files = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    files.retain(|file| file.exists());
    files
}

fn read(file: &Path) -> Result<Vec<Document>, String> {
    let contents = documents::parse(fs::read(file).map_err(|error| error.to_string())?)?;
    if !contents.iter().all(|content| content.is_object() || content.is_null()) {
        return Err("it is not a kubeconfig".to_owned());
    }
    Ok(contents.into_iter().map(|content| Document { file: file.to_owned(), content }).collect())
}

/// The first `context`, `cluster` or `user` of this name.
fn entry<T: DeserializeOwned>(
    documents: &[Document],
    kind: &str,
    name: &str,
) -> Result<Option<T>, String> {
    let found = documents.iter().find_map(|Document { file, content }| {
        let named =
            content[format!("{kind}s")].as_array()?.iter().find(|one| one["name"] == name)?;
        Some((file, named[kind].as_object().cloned().unwrap_or_default()))
    });
    let Some((file, fields)) = found else { return Ok(None) };
    let fields = tidy::entry(fields, file.parent().unwrap_or(file));
    // The decoder's own message quotes the value, which may be a token.
    serde_path_to_error::deserialize(Value::Object(fields)).map(Some).map_err(|error| {
        let field = excerpt(&error.path().to_string());
        format!("{field} of {kind} \"{}\" in {} is invalid", excerpt(name), file.display())
    })
}
