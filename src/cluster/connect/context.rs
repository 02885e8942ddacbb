//! One context of a kubeconfig, found by kubectl's rules.

use std::{
    env, fmt, fs,
    path::{Path, PathBuf},
};

use http::Uri;
use kube::{
    Config,
    config::{self, KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use crate::support::{excerpt, root_cause};

#[derive(Clone)]
pub struct Context {
    kubeconfig: Kubeconfig,
    name: String,
    entry: config::Context,
}

impl Context {
    /// In `file`, else the files of `KUBECONFIG`, else `~/.kube/config`: the context `name`, else the
    /// current one. `None` where there is no kubeconfig. Runs no credential plugin.
    #[allow(dead_code)]
    pub fn find(file: Option<&Path>, name: Option<&str>) -> Result<Option<Self>, String> {
        let files = file.map_or_else(usual_files, |file| vec![file.to_owned()]);
        if files.is_empty() && name.is_none() {
            return Ok(None);
        }
        let mut merged = Kubeconfig::default();
        for file in &files {
            merged = merge(merged, file).map_err(|error| format!("{}: {error}", file.display()))?;
        }
        Self::select(merged, name).map(Some)
    }

    pub(super) fn current(file: &Path) -> Result<Self, String> {
        Self::select(merge(Kubeconfig::default(), file)?, None)
    }

    fn select(kubeconfig: Kubeconfig, name: Option<&str>) -> Result<Self, String> {
        let name = name.or(kubeconfig.current_context.as_deref());
        let name = name.ok_or("the kubeconfig has no current-context")?.to_owned();
        let named = kubeconfig.contexts.iter().find(|context| context.name == name);
        let entry = named.and_then(|named| named.context.clone());
        let entry = entry.ok_or(format!("the kubeconfig has no context \"{}\"", excerpt(&name)))?;
        Ok(Self { kubeconfig, name, entry })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    #[allow(dead_code)]
    pub fn namespace(&self) -> &str {
        self.entry.namespace.as_deref().filter(|name| !name.is_empty()).unwrap_or("default")
    }

    pub(super) async fn config(&self) -> Result<Config, String> {
        let options = KubeConfigOptions { context: Some(self.name.clone()), ..Default::default() };
        let config = Config::from_custom_kubeconfig(self.kubeconfig.clone(), &options).await;
        let mut config = config.map_err(|error| root_cause(&error))?;
        // kube lets NO_PROXY cancel even the cluster's own proxy, which client-go does not.
        config.proxy_url = self.proxy()?.or(config.proxy_url);
        Ok(config)
    }

    /// The cluster's `proxy-url`.
    pub(super) fn proxy(&self) -> Result<Option<Uri>, String> {
        let named = self.kubeconfig.clusters.iter().find(|named| named.name == self.entry.cluster);
        let url = named.and_then(|named| named.cluster.as_ref()?.proxy_url.as_deref());
        let url = url.filter(|url| !url.is_empty());
        url.map(str::parse).transpose().map_err(|_| "proxy-url is not a URL".to_owned())
    }

    /// The user's bearer token, where it has a fixed one.
    pub(super) fn token(&self) -> Option<String> {
        let name = self.entry.user.as_ref()?;
        let named = self.kubeconfig.auth_infos.iter().find(|named| named.name == *name)?;
        let user = named.auth_info.as_ref()?;
        match &user.token_file {
            Some(file) => fs::read_to_string(file).ok(),
            None => Some(serde_json::to_value(user).ok()?["token"].as_str()?.to_owned()),
        }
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

/// The first to set a value wins.
fn merge(earlier: Kubeconfig, file: &Path) -> Result<Kubeconfig, String> {
    let merged = Kubeconfig::read_from(file).and_then(|mut later| {
        // kubectl writes an empty one into a file that has none.
        later.current_context.take_if(|name| name.is_empty());
        earlier.merge(later)
    });
    merged.map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, _) => cause.to_string(),
        // The parser's own message quotes the lines around the fault, which may hold a token.
        _ => "it is not a valid kubeconfig".to_owned(),
    })
}
