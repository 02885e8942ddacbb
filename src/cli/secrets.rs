//! `imgmeta secrets`: each pull secret, with who depends on it and whether it works.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use serde::Serialize;

use super::{
    Error,
    args::{Format, SecretsArgs},
    bindings,
    document::{self, Layout},
    images::{self, BindingQuery},
    in_process::Work,
    output, render,
    session::ApiClient,
};
use crate::{
    cluster::UNKNOWN_NODES,
    image::Reason,
    proto::{Binding, PullSecretState as State, PullSecretUse},
};

/// The pull secrets of some bindings.
#[derive(Serialize)]
pub struct SecretList {
    pub secrets: Vec<SecretSummary>,
    /// Why the list may be incomplete.
    pub warnings: Vec<String>,
}

/// What one pull secret comes to, over all the images that it is listed for.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretSummary {
    pub namespace: String,
    pub name: String,
    pub status: SecretStatus,
    pub message: String,
    #[serde(serialize_with = "crate::proto::json::time")]
    pub expires: Option<prost_types::Timestamp>,
    /// Those that pull with it, or try to. For a hidden or unused one, those that list it.
    pub workloads: BTreeSet<String>,
    /// Those of them that are refused that image.
    pub failing_workloads: BTreeSet<String>,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum SecretStatus {
    Missing,
    Invalid,
    Expired,
    Rejected,
    Accepted,
    Unknown,
    Hidden,
    Unused,
}

pub async fn run(args: SecretsArgs) -> Result<(), Error> {
    let SecretsArgs { selection, failing, expires_within, check, common } = args;
    let (target, mut query) = BindingQuery::of_all(selection, &common)?;
    query.details.pull_secrets = true;
    let format = common.output;
    let timeout = common.timeout.unwrap_or(images::TIMEOUT);
    let session = ApiClient::open(common, &target, Work::Inventory(&query.namespace)).await?;
    let bindings = query.list_unjudged(&session, timeout).await?;
    let mut list = SecretList::of(&bindings.bindings);
    let gaps = bindings.warnings.into_iter().filter(|warning| !warning.starts_with(UNKNOWN_NODES));
    list.warnings.splice(..0, gaps);

    if failing || check || expires_within.is_some() {
        let wants_failing = failing || check;
        list.secrets.retain(|secret| {
            (wants_failing && secret.is_failing())
                || expires_within.is_some_and(|span| secret.expires_within(span))
        });
    }
    output::first_warnings(&list.warnings);
    let printed = print(&list, &query, format);
    if check {
        images::conclude(!list.secrets.is_empty(), &list.warnings)?;
    }
    printed
}

impl SecretList {
    /// `bindings` must have been listed with their pull secrets.
    pub fn of(bindings: &[Binding]) -> Self {
        let mut uses: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let mut warnings = BTreeSet::new();
        for binding in bindings {
            let namespace = bindings::namespace(binding);
            // A workload that is not tracked names no image, and no Secret.
            if binding.image.is_empty()
                && let Some(failure) = &binding.failure
            {
                warnings.insert(format!("in {namespace}, {}", failure.message));
            }
            for one in &binding.pull_secrets {
                if one.name.is_empty() {
                    warnings.insert(format!(
                        "pull secrets in {namespace} are unknown: {}",
                        one.message
                    ));
                } else {
                    uses.entry((namespace.clone(), &one.name)).or_default().push((binding, one));
                }
            }
        }
        let summarise = |((namespace, name), uses): ((String, &String), Vec<_>)| {
            SecretSummary::of(namespace, name.clone(), &uses)
        };
        let secrets = Vec::from_iter(uses.into_iter().map(summarise));
        let unknown = secrets.iter().filter(|secret| secret.status == SecretStatus::Unknown);
        warnings.extend(unknown.map(|SecretSummary { namespace, name, message, .. }| {
            format!("{namespace}/{name} could not be checked: {message}")
        }));
        Self { secrets, warnings: warnings.into_iter().collect() }
    }
}

impl SecretSummary {
    fn of(namespace: String, name: String, uses: &[(&Binding, &PullSecretUse)]) -> Self {
        let works = uses.iter().any(|(_, one)| one.state() == State::Accepted);
        let judge = |&(binding, one): &(&Binding, &PullSecretUse)| {
            let status = match one.state() {
                State::Missing => SecretStatus::Missing,
                State::Invalid => SecretStatus::Invalid,
                // A login for one repository is rightly refused at another, whose own comes next.
                State::Rejected if works && !is_refused(binding) => SecretStatus::Unused,
                State::Rejected => SecretStatus::Rejected,
                State::Accepted => SecretStatus::Accepted,
                State::Unspecified => SecretStatus::Unknown,
                State::Hidden => SecretStatus::Hidden,
                State::Unmatched => SecretStatus::Unused,
            };
            (status, one.message.clone())
        };
        let judged = Vec::from_iter(uses.iter().map(judge));
        // That it serves one workload must not cover up that another needs it and never gets it.
        let is_needed = |(binding, one): &&(&Binding, &PullSecretUse)| {
            one.state() == State::Hidden && is_refused(binding)
        };
        let needed = uses.iter().find(is_needed);
        let (status, message) =
            judged.iter().min().cloned().unwrap_or((SecretStatus::Unused, String::new()));
        let (status, message) = match needed {
            Some((binding, one)) if status == SecretStatus::Accepted => {
                (status, format!("{} never tries it: {}", bindings::workload(binding), one.message))
            }
            Some(hidden) if status > SecretStatus::Accepted => judge(hidden),
            _ => (status, message),
        };
        let mut summary = Self {
            namespace,
            name,
            status,
            message,
            expires: None,
            workloads: BTreeSet::new(),
            failing_workloads: BTreeSet::new(),
        };
        let mut ends = Vec::new();
        for (&(binding, one), (own, _)) in uses.iter().zip(&judged) {
            if *own >= SecretStatus::Hidden && *own != status && !is_refused(binding) {
                continue;
            }
            if *own != SecretStatus::Unused || status == SecretStatus::Unused {
                ends.extend(one.expires);
                summary.workloads.insert(bindings::workload(binding));
            }
            if !matches!(own, SecretStatus::Unused | SecretStatus::Accepted) && is_refused(binding)
            {
                summary.failing_workloads.insert(bindings::workload(binding));
            }
        }
        summary.expires = ends.into_iter().min_by_key(|end| end.seconds);
        if status == SecretStatus::Unused {
            "it has no login for any image of the workloads that list it"
                .clone_into(&mut summary.message);
        } else if summary.expires_within(Duration::ZERO) {
            summary.status = SecretStatus::Expired;
            "its token says that it has ended".clone_into(&mut summary.message);
        }
        summary
    }

    /// One that is hidden from a workload fails if that cannot pull, even if it serves others.
    pub fn is_failing(&self) -> bool {
        self.status < SecretStatus::Accepted
            || (matches!(self.status, SecretStatus::Accepted | SecretStatus::Hidden)
                && !self.failing_workloads.is_empty())
    }

    pub fn expires_within(&self, span: Duration) -> bool {
        self.time_left().is_some_and(|left| left <= span)
    }

    fn time_left(&self) -> Option<Duration> {
        let end = SystemTime::try_from(self.expires?).ok()?;
        Some(end.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Such as `in 3d`.
    pub fn expiry_text(&self) -> String {
        match self.time_left() {
            None => String::new(),
            Some(Duration::ZERO) => "expired".to_owned(),
            Some(left) => format!("in {}", render::short_duration(left)),
        }
    }
}

fn is_refused(binding: &Binding) -> bool {
    matches!(
        images::reason(binding),
        Some(Reason::CredentialsRejected | Reason::MalformedCredentials)
    )
}

fn print(list: &SecretList, query: &BindingQuery, format: Format) -> Result<(), Error> {
    let has_namespace = query.namespace.is_empty();
    if format == Format::Name {
        return list.secrets.iter().try_for_each(|secret| {
            let namespace = if has_namespace { Some(secret.namespace.as_str()) } else { None };
            output::object_name("secret", &secret.name, namespace)
        });
    }
    if !format.is_text() {
        return document::print(list, format, Layout::Alone);
    }
    if list.secrets.is_empty() {
        output::note("note", &format!("nothing to list in {}", query.place()));
        return Ok(());
    }
    let first = usize::from(!has_namespace);
    let header = &["NAMESPACE", "SECRET", "STATUS", "EXPIRES", "USED BY", "MESSAGE"][first..];
    let row = |secret: &SecretSummary| {
        let (expires, most) = match format {
            Format::Wide => {
                (secret.expires.map(|at| at.to_string()).unwrap_or_default(), usize::MAX)
            }
            _ => (secret.expiry_text(), 1),
        };
        let cells = [
            secret.namespace.clone(),
            secret.name.clone(),
            format!("{:?}", secret.status),
            expires,
            render::first_few(&secret.workloads, most),
            secret.message.clone(),
        ];
        cells.into_iter().skip(first)
    };
    match format {
        Format::Wide => output::table(header, list.secrets.iter().map(row)),
        _ => output::fitted_table(header, list.secrets.iter().map(row), &["MESSAGE"]),
    }
}
