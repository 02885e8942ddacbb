//! Reads a node's `CredentialProviderConfig`. Unknown fields pass, so a newer kubelet's file works.

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::Deserialize;
use serde_json::json;

use super::{Plugin, TokenPlugin, cache_duration, run_queue, tokens::TokenAttributes};
use crate::{
    credentials::{
        AccountTerms, OwnIdentity, Pattern, Provider, ProviderIdentity,
        providers::environment::ambient_identity,
    },
    support::{excerpt, without_bom},
};

/// What `--source-namespace` calls the other sources.
const RESERVED_NAMES: [&str; 5] = ["docker-config", "static", "aws", "azure", "google"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PluginFile {
    api_version: String,
    kind: String,
    providers: Vec<PluginEntry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PluginEntry {
    name: String,
    api_version: String,
    match_images: Vec<String>,
    default_cache_duration: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
    token_attributes: Option<TokenAttributes>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: Option<String>,
}

/// `api_audiences` is `None` without `--service-account-tokens`.
pub fn load(
    config: &Path,
    bin_dir: &Path,
    api_audiences: Option<&[String]>,
    may_act_as_daemon: impl Fn(&str) -> bool,
    problems: &mut Vec<String>,
) -> Vec<Arc<dyn Provider>> {
    let mut report = |path: &Path, problem: String| {
        problems.push(format!("--image-credential-provider-config: {}: {problem}", path.display()));
    };
    let paths = files(config).map_err(|error| report(config, error.to_string()));
    let mut names = HashSet::new();
    let mut plugins = Vec::new();
    for path in paths.unwrap_or_default() {
        for entry in read(&path).map_err(|problem| report(&path, problem)).unwrap_or_default() {
            let name = excerpt(&entry.name);
            if !names.insert(entry.name.clone()) {
                report(&path, format!("provider {name} is listed twice"));
            } else {
                let may_act_as_daemon = may_act_as_daemon(&entry.name);
                match entry.into_plugin(bin_dir, api_audiences, may_act_as_daemon) {
                    Ok(plugin) => plugins.push(plugin),
                    Err(problem) => report(&path, format!("provider {name}: {problem}")),
                }
            }
        }
    }
    plugins
}

fn files(config: &Path) -> io::Result<Vec<PathBuf>> {
    if !config.is_dir() {
        return Ok(vec![config.to_owned()]);
    }
    let mut paths = Vec::new();
    for entry in fs::read_dir(config)? {
        let path = entry?.path();
        let extension = path.extension().and_then(|extension| extension.to_str());
        if matches!(extension, Some("json" | "yaml" | "yml")) && !path.is_dir() {
            paths.push(path);
        }
    }
    if paths.is_empty() {
        return Err(io::Error::other("holds no .json, .yaml or .yml file"));
    }
    paths.sort();
    Ok(paths)
}

fn read(path: &Path) -> Result<Vec<PluginEntry>, String> {
    let bytes = fs::read(path).map_err(|error| error.to_string())?;
    // A snippet could show a secret from `env`.
    let options = serde_saphyr::options! { with_snippet: false };
    let file: PluginFile = serde_saphyr::from_slice_with_options(without_bom(&bytes), options)
        .map_err(|error| excerpt(&error.to_string()))?;
    if file.kind != "CredentialProviderConfig"
        || !is_version_of("kubelet.config.k8s.io/", &file.api_version)
    {
        return Err("is not a CredentialProviderConfig of kubelet.config.k8s.io/v1".into());
    }
    if file.providers.is_empty() {
        return Err("lists no provider".into());
    }
    Ok(file.providers)
}

fn is_version_of(group: &str, api_version: &str) -> bool {
    matches!(api_version.strip_prefix(group), Some("v1" | "v1beta1" | "v1alpha1"))
}

impl PluginEntry {
    fn into_plugin(
        self,
        bin_dir: &Path,
        api_audiences: Option<&[String]>,
        may_act_as_daemon: bool,
    ) -> Result<Arc<dyn Provider>, String> {
        if matches!(self.name.as_str(), "" | "." | "..") || self.name.contains(['/', ' ']) {
            return Err("the name must be a file name without spaces".into());
        }
        if RESERVED_NAMES.contains(&self.name.as_str()) {
            return Err("the name is that of a built-in source".into());
        }
        if !is_version_of("credentialprovider.kubelet.k8s.io/", &self.api_version) {
            return Err(format!("apiVersion {:?} is not supported", self.api_version));
        }
        if self.match_images.is_empty() {
            return Err("matchImages is empty".into());
        }
        let parse = |text: &String| {
            Pattern::parse(text).ok_or_else(|| format!("matchImages: {text:?} is not a pattern"))
        };
        let mut program = bin_dir.join(&self.name);
        match (&self.token_attributes, api_audiences) {
            // It never runs, so it need not be installed.
            (Some(_), None) => tracing::warn!(
                plugin = excerpt(&self.name),
                "skipping a credential plugin that has tokenAttributes: set --service-account-tokens \
                 to run it as each pod's ServiceAccount, or remove that block to run it as the daemon"
            ),
            (Some(attributes), Some(api_audiences)) => {
                attributes.check(&self.api_version, api_audiences)?;
                program = executable(program)?;
            }
            (None, _) => program = executable(program)?,
        }
        let args = self.args.unwrap_or_default();
        let env = self.env.into_iter().flatten();
        let env: Vec<_> = env.map(|one| (one.name, one.value.unwrap_or_default())).collect();
        let audience = self.token_attributes.as_ref().map(|attributes| &attributes.audience);
        let settings = json!([program.to_string_lossy(), args, env, audience, may_act_as_daemon]);
        let plugin = Plugin {
            match_images: self.match_images.iter().map(parse).collect::<Result<_, _>>()?,
            default_cache_duration: cache_duration(&self.default_cache_duration)
                .ok_or("defaultCacheDuration is not a duration of zero or more")?,
            program,
            identity: ambient_identity(settings.to_string().as_bytes()),
            name: self.name,
            args,
            env,
            may_act_as_daemon,
            api_version: self.api_version,
            runs: run_queue(self.token_attributes.is_some()),
        };
        let Some(attributes) = self.token_attributes else { return Ok(Arc::new(plugin)) };
        let terms = terms(&attributes, plugin.identity());
        Ok(Arc::new(TokenPlugin { plugin, attributes, terms }))
    }
}

fn terms(attributes: &TokenAttributes, identity: ProviderIdentity) -> AccountTerms {
    AccountTerms {
        annotation_keys: attributes.keys().cloned().collect(),
        // A plugin may ignore the token, and use the identity of its machine.
        identity,
        own_identity: match attributes.require_service_account {
            true => OwnIdentity::Never,
            false => OwnIdentity::WithoutPod,
        },
    }
}

fn executable(path: PathBuf) -> Result<PathBuf, String> {
    match fs::metadata(&path) {
        Ok(file) if file.is_file() && file.permissions().mode() & 0o111 != 0 => Ok(path),
        Ok(_) => Err(format!("{} is not an executable file", path.display())),
        Err(error) => Err(format!("{}: {error}", path.display())),
    }
}
