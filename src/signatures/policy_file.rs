//! Reads `--trust-policy`, with the keys and the trusted root that it names. Each error names its line.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::Deserialize;
use serde_saphyr::Spanned;
use tokio::sync::watch::Receiver;

use super::{
    Evidence, Signer, SignerFields, TrustPolicy, TrustRule, pattern::ImagePattern,
    policy::PolicyRule,
};
use crate::{
    image::{Repository, predicate_type},
    metrics,
    support::{
        documents::to_utf8,
        excerpt,
        reload::{self, Files},
    },
};

type Texts = Vec<Spanned<String>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct PolicyYaml {
    #[serde(default)]
    unmatched: Unmatched,
    trusted_root: Option<Spanned<String>>,
    rules: Vec<Spanned<RuleYaml>>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Unmatched {
    #[default]
    Deny,
    Allow,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct RuleYaml {
    name: Option<String>,
    images: Texts,
    #[serde(default)]
    except: Texts,
    #[serde(default = "Namespaces::all")]
    namespaces: Namespaces,
    #[serde(default)]
    signers: Vec<Spanned<SignerYaml>>,
    #[serde(default)]
    attestations: Texts,
    repository: Option<Spanned<String>>,
    #[serde(default)]
    allow_unsigned: bool,
}

/// Only leaving the list out means everywhere. An empty one may be a template that came out wrong.
#[derive(Deserialize)]
#[serde(from = "Texts")]
struct Namespaces(Option<Texts>);

impl Namespaces {
    fn all() -> Self {
        Self(None)
    }
}

impl From<Texts> for Namespaces {
    fn from(listed: Texts) -> Self {
        Self(Some(listed))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct SignerYaml {
    key: Option<Spanned<String>>,
    identity: String,
    identity_regexp: Option<Spanned<String>>,
    issuer: String,
    issuer_regexp: Option<Spanned<String>>,
    insecure_ignore_tlog: bool,
    insecure_ignore_sct: bool,
}

/// The policy now, and again whenever it or a file that it names changes. A bad one changes nothing.
pub fn follow_policy(path: PathBuf) -> Result<Receiver<Arc<TrustPolicy>>, String> {
    reload::follow_with_includes(path, |path, files| {
        let policy = read_policy(path, files);
        metrics::trust_policy_read(policy.is_ok());
        policy
    })
}

fn read_policy(path: &Path, files: &mut Files) -> Result<TrustPolicy, String> {
    let yaml = parse_yaml(&text_of(files, path)?)?;
    let folder = path.parent().unwrap_or(Path::new(""));
    PolicyReader { files, folder, trusted_root: None }.policy(yaml)
}

fn parse_yaml(text: &str) -> Result<PolicyYaml, String> {
    let mut options = serde_saphyr::Options::default();
    // A snippet could quote a private key that was pasted by mistake.
    options.with_snippet = false;
    let documents: Result<Vec<PolicyYaml>, _> =
        serde_saphyr::from_str_multiple_with_options(text, options);
    let mut documents = documents.map_err(|error| {
        // The parser's own words are for programmers.
        excerpt(&error.to_string())
            .replace(", set DuplicateKeyPolicy in Options if acceptable", "")
            .replace("sequence start", "a list")
    })?;
    match (documents.pop(), documents.is_empty()) {
        (Some(only), true) => Ok(only),
        (Some(_), false) => Err("it holds several documents; put every rule in one".to_owned()),
        (None, _) => Err("it is empty".to_owned()),
    }
}

struct PolicyReader<'a> {
    files: &'a mut Files,
    folder: &'a Path,
    trusted_root: Option<Arc<str>>,
}

impl PolicyReader<'_> {
    fn policy(mut self, yaml: PolicyYaml) -> Result<TrustPolicy, String> {
        if let Some(root) = &yaml.trusted_root {
            self.trusted_root = Some(self.inline_or_file(root, "{")?.into());
            self.validate(root, Vec::new())?;
        }
        if yaml.rules.is_empty() {
            return Err("`rules` is empty".to_owned());
        }
        let rules = yaml.rules.iter().map(|rule| self.rule(rule)).collect::<Result<_, _>>()?;
        let allows_unmatched = yaml.unmatched == Unmatched::Allow;
        Ok(TrustPolicy { rules, allows_unmatched, trusted_root: self.trusted_root })
    }

    fn rule(&mut self, yaml: &Spanned<RuleYaml>) -> Result<PolicyRule, String> {
        let rule = &yaml.value;
        let namespaces = rule.namespaces.0.as_deref();
        if rule.images.is_empty() || namespaces.is_some_and(<[_]>::is_empty) {
            return Err(at(
                yaml,
                "the rule's `images` or `namespaces` is empty, so it matches nothing",
            ));
        }
        let demands_more = !rule.attestations.is_empty() || rule.repository.is_some();
        let demand = match (rule.allow_unsigned, rule.signers.is_empty()) {
            (false, false) => Some(Arc::new(self.demand(yaml)?)),
            (true, true) if !demands_more => None,
            _ => {
                return Err(at(
                    yaml,
                    "a rule has either `signers`, or `allowUnsigned: true` alone",
                ));
            }
        };
        let namespaces = namespaces.unwrap_or_default().iter().map(namespace);
        Ok(PolicyRule {
            images: patterns(&rule.images)?,
            except: patterns(&rule.except)?,
            namespaces: namespaces.collect::<Result<_, _>>()?,
            demand,
        })
    }

    fn demand(&mut self, yaml: &Spanned<RuleYaml>) -> Result<TrustRule, String> {
        let rule = &yaml.value;
        let mut signers = Vec::new();
        for stated in &rule.signers {
            signers.extend(self.signers(stated)?);
        }
        let mut demand = TrustRule::new(signers, self.trusted_root.clone());
        demand.name = match &rule.name {
            Some(name) => format!("the rule \"{}\"", excerpt(name)),
            None => format!("the rule on line {}", yaml.referenced.line()),
        };
        for name in &rule.attestations {
            let uri = predicate_type(&name.value).map_err(|cause| at(name, cause))?;
            demand.evidence.push(Evidence::Attestation(uri.to_owned()));
        }
        if let Some(name) = &rule.repository {
            let repository = name.value.parse::<Repository>().map_err(|error| at(name, error))?;
            demand.repository = Some(repository);
        }
        Ok(demand)
    }

    /// Several, if its `key` holds several.
    fn signers(&mut self, yaml: &Spanned<SignerYaml>) -> Result<Vec<Signer>, String> {
        let stated = &yaml.value;
        let key = stated.key.as_ref().map(|key| self.inline_or_file(key, "-----"));
        let fields = SignerFields {
            key: key.transpose()?.unwrap_or_default(),
            identity: stated.identity.clone(),
            identity_regexp: anchored(stated.identity_regexp.as_ref())?,
            issuer: stated.issuer.clone(),
            issuer_regexp: anchored(stated.issuer_regexp.as_ref())?,
            ignores_tlog: stated.insecure_ignore_tlog,
            ignores_sct: stated.insecure_ignore_sct,
        };
        let signers = Signer::try_from(fields).map_err(|cause| at(yaml, cause))?.one_for_each_key();
        self.validate(yaml, signers.clone())?;
        Ok(signers)
    }

    fn validate<T>(&self, place: &Spanned<T>, signers: Vec<Signer>) -> Result<(), String> {
        let rule = TrustRule::new(signers, self.trusted_root.clone());
        rule.validate().map_err(|failure| at(place, failure))
    }

    /// The value itself if it begins with `start`, and otherwise the file that it names.
    fn inline_or_file(&mut self, value: &Spanned<String>, start: &str) -> Result<String, String> {
        let text = value.value.trim();
        if text.starts_with(start) || text.contains('\n') {
            return Ok(text.to_owned());
        }
        if text.contains("://") {
            return Err(at(value, "only a file can be named; `cosign public-key` exports a key"));
        }
        let path = self.folder.join(text);
        text_of(self.files, &path)
            .map_err(|cause| at(value, format!("{}: {cause}", path.display())))
    }
}

fn text_of(files: &mut Files, path: &Path) -> Result<String, String> {
    let bytes = files.read(path).map_err(|error| error.to_string())?;
    String::from_utf8(to_utf8(bytes))
        .map_err(|_| "it is not UTF-8 or UTF-16; save it as UTF-8".to_owned())
}

fn patterns(texts: &Texts) -> Result<Vec<ImagePattern>, String> {
    texts.iter().map(|text| text.value.parse().map_err(|cause: &str| at(text, cause))).collect()
}

fn namespace(text: &Spanned<String>) -> Result<String, String> {
    let is_allowed = |b: u8| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'*');
    if text.value.is_empty() || !text.value.bytes().all(is_allowed) {
        return Err(at(text, "a namespace is lower-case letters, digits, '-' and '*'"));
    }
    Ok(text.value.clone())
}

/// `.*@example.com` would also match `me@example.com.evil.test`, so both ends must be stated.
fn anchored(regexp: Option<&Spanned<String>>) -> Result<String, String> {
    match regexp {
        None => Ok(String::new()),
        Some(text) if text.value.starts_with('^') && text.value.ends_with('$') => {
            Ok(format!("^(?:{})$", text.value))
        }
        Some(text) => Err(at(
            text,
            "a regular expression must begin with ^ and end with $, or it matches any name that \
             contains it; write .* where anything may follow",
        )),
    }
}

fn at<T>(place: &Spanned<T>, cause: impl Display) -> String {
    format!("line {}: {cause}", place.referenced.line())
}
