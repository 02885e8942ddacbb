//! The name under which the registry endpoint serves one repository, as one pod would read it.
//!
//! `NAMESPACE/ACCOUNT[_SECRET...]/IMAGE`, such as `shop/default_pull/registry.example.com/shop/api`.
//!
//! It holds names only, and is no secret: every request is checked against RBAC for its namespace.
//! Nothing is kept for it, so it works on every replica, and after its pod has gone.

use std::str::FromStr;

use crate::{
    credentials::{PodScope, is_namespace_name, is_object_name},
    image::{Failure, Reason, Repository, split_port},
    support::excerpt,
};

/// Follows the account of a pod that has no pull secrets, and does not take its account's.
const NO_SECRETS: &str = "__none";
// A path has no colon or capital. No host has an underscore, so these two cannot be mistaken.
const PORT: &str = ".port_";
const HEX_HOST: &str = "host.hex_";
/// Clients take a name of 255 characters, some of them with the endpoint's host.
const USABLE_LENGTH: usize = 190;

/// One identity, and one repository.
#[derive(Debug, PartialEq)]
pub struct ProxyPath {
    pub scope: PodScope,
    pub repository: Repository,
}

impl ProxyPath {
    /// `None` for an account that cannot exist. `accepted` is the `NAMESPACE/NAME` of the Secret
    /// that opened the image, or empty if it needed none: where the pod lists too many for one
    /// path, the others are left out.
    pub fn spell(
        scope: &PodScope,
        repository: &Repository,
        accepted: Option<&str>,
    ) -> Option<String> {
        if !is_path_component(&scope.service_account) {
            return None;
        }
        // No Secret can have any other name, so it would add no login.
        let secrets = scope.pull_secrets.iter().map(String::as_str);
        let mut secrets = Vec::from_iter(secrets.filter(|name| is_path_component(name)));
        let image = spell_image(repository);
        let path = |secrets: &[&str]| {
            let PodScope { namespace, service_account: account, .. } = scope;
            match secrets {
                [] if scope.inherits_pull_secrets => format!("{namespace}/{account}/{image}"),
                [] => format!("{namespace}/{account}{NO_SECRETS}/{image}"),
                _ => format!("{namespace}/{account}_{}/{image}", secrets.join("_")),
            }
        };
        let whole = path(&secrets);
        let Some(accepted) = accepted.filter(|_| whole.len() > USABLE_LENGTH) else {
            return Some(whole);
        };
        secrets.retain(|name| accepted.rsplit('/').next() == Some(*name));
        Some(path(&secrets))
    }
}

impl FromStr for ProxyPath {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        parse(text).ok_or_else(|| {
            Reason::InvalidReference.because(format!(
                "\"{}\" is no binding's proxy_path, which is NAMESPACE/ACCOUNT[_SECRET...]/IMAGE",
                excerpt(text)
            ))
        })
    }
}

fn parse(text: &str) -> Option<ProxyPath> {
    let (namespace, rest) = text.split_once('/')?;
    let (identity, image) = rest.split_once('/')?;
    let without_secrets = identity.strip_suffix(NO_SECRETS);
    let names = Vec::from_iter(without_secrets.unwrap_or(identity).split('_').map(str::to_owned));
    if !is_namespace_name(namespace) || !names.iter().all(|name| is_object_name(name)) {
        return None;
    }
    let (account, secrets) = names.split_first()?;
    let scope = PodScope::new(namespace.to_owned(), account.clone(), secrets.to_vec());
    Some(ProxyPath {
        scope: if without_secrets.is_some() { scope.for_existing_pod() } else { scope },
        repository: parse_image(image)?,
    })
}

/// As the pod wrote it, since CRI-O does not take a short name for Docker Hub's.
fn spell_image(repository: &Repository) -> String {
    if let Some(short) = repository.short_name() {
        return short.to_owned();
    }
    let (registry, path) = (repository.registry(), repository.path());
    match split_port(registry) {
        (host, None) if is_path_component(host) => format!("{host}/{path}"),
        (host, Some(port)) if is_path_component(host) => format!("{host}{PORT}{port}/{path}"),
        _ => format!("{HEX_HOST}{}/{path}", hex::encode(registry)),
    }
}

fn parse_image(text: &str) -> Option<Repository> {
    let Some((first, path)) = text.split_once('/') else { return text.parse().ok() };
    let registry = match first.strip_prefix(HEX_HOST) {
        Some(encoded) => String::from_utf8(hex::decode(encoded).ok()?).ok()?,
        None => first.replace(PORT, ":"),
    };
    format!("{registry}/{path}").parse().ok()
}

fn is_path_component(name: &str) -> bool {
    name.split('.').all(is_object_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(secrets: &[&str]) -> PodScope {
        let secrets = secrets.iter().map(|name| (*name).to_owned()).collect();
        PodScope::new("shop".to_owned(), "web.v1".to_owned(), secrets)
    }

    #[test]
    fn a_path_is_a_valid_name_that_gives_back_its_identity_and_repository() {
        let images = [
            "nginx",
            "my.port_5000",
            "localhost_5000/app",
            "docker.io/library/nginx",
            "localhost/app",
            "reg:5000/a/manifests/b",
            "Reg.Example/app",
            "[::1]:5000/app",
        ];
        for image in images {
            let repository: Repository = image.parse().unwrap();
            for scope in [scope(&[]), scope(&[]).for_existing_pod(), scope(&["a.b", "none"])] {
                let path = ProxyPath::spell(&scope, &repository, None).unwrap();
                format!("endpoint.example/{path}").parse::<Repository>().expect(&path);
                let parsed: ProxyPath = path.parse().unwrap();
                assert_eq!(parsed.repository.short_name(), repository.short_name(), "{path}");
                assert_eq!(parsed, ProxyPath { scope, repository: repository.clone() });
            }
        }
    }

    #[test]
    fn a_secret_that_cannot_exist_does_not_bring_in_the_accounts() {
        let path = ProxyPath::spell(&scope(&["a_b", "../c"]), &"app".parse().unwrap(), None);
        assert_eq!(path.unwrap(), "shop/web.v1__none/app");
    }

    #[test]
    fn too_many_secrets_are_cut_to_the_one_that_was_accepted() {
        let names = ["a", "b", "c"].map(|letter| letter.repeat(70));
        let scope = scope(&names.each_ref().map(String::as_str));
        let spell = |accepted| ProxyPath::spell(&scope, &"app".parse().unwrap(), accepted).unwrap();
        let accepted = format!("shop/{}", names[1]);
        assert_eq!(spell(Some(&accepted)), format!("shop/web.v1_{}/app", names[1]));
        assert_eq!(spell(Some("")), "shop/web.v1__none/app");
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "shop/web", "shop//app", "../web/app", "shop/web_/app", "shop/web/a/../b"]
        {
            assert!(text.parse::<ProxyPath>().is_err(), "{text}");
        }
    }
}
