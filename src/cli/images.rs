//! `imgmeta images`: the inventory, from a daemon or made on the spot.

mod base;
mod choice;
mod evidence;
mod levels;
mod query;
mod workloads;

use std::{collections::HashSet, time::Duration};

pub use choice::{Criterion, Evidence, Judgement, reason};
pub use evidence::gather;
pub use query::BindingQuery;
use tonic::Status;
pub use workloads::WorkloadLister;

use super::{
    Error,
    args::{Format, ImagesArgs},
    bindings,
    document::{self, Layout},
    in_process::Work,
    output, render,
    session::ApiClient,
};
use crate::{
    cluster::UNKNOWN_NODES,
    proto::{Binding, ListBindingsResponse, WorkloadRef},
};

/// How long to wait while no more images are read, unless `--timeout` says.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub async fn run(args: ImagesArgs) -> Result<(), Error> {
    let ImagesArgs { filter, check, common } = args;
    let (target, query) = BindingQuery::new(filter, &common)?;
    let format = common.output;
    let timeout = common.timeout.unwrap_or(TIMEOUT);
    let session = ApiClient::open(common, &target, Work::Inventory(&query.namespace)).await?;
    let waits = check || session.is_in_process();
    let mut list = query.list(&session, if waits { timeout } else { Duration::ZERO }).await?;

    output::first_warnings(&list.warnings);
    let printed = print(&list, &query, format);
    let needs_nodes = query.criteria.iter().any(|criterion| criterion.needs_nodes());
    list.warnings.retain(|warning| needs_nodes || !warning.starts_with(UNKNOWN_NODES));
    // The verdict outranks a closed pipe.
    if check {
        conclude(!list.bindings.is_empty(), &list.warnings)?;
    }
    printed
}

/// The outcome of a `--check`.
pub fn conclude(has_listed: bool, gaps: &[String]) -> Result<(), Error> {
    match (has_listed, gaps) {
        (true, _) => Err(Error::Listed),
        (false, []) => Ok(()),
        (false, _) => Err(Status::unavailable("the check is incomplete").into()),
    }
}

type Column = (&'static str, fn(&Binding) -> String);

const NEWER: Column = ("NEWER", newer);
const PLATFORMS: Column = ("PLATFORMS", |binding| binding.platforms.join(","));
const USER: Column = ("USER", |binding| binding.user.clone());
const BASE: Column = ("BASE", |binding| binding.base_name.clone());

fn print(list: &ListBindingsResponse, query: &BindingQuery, format: Format) -> Result<(), Error> {
    if format == Format::Name {
        return print_names(&list.bindings, query.namespace.is_empty());
    }
    if !format.is_text() {
        return document::print(list, format, Layout::Alone);
    }
    if list.bindings.is_empty() {
        output::note("note", &format!("nothing to list in {}", query.place()));
        return Ok(());
    }
    let columns = columns(query, format);
    let header: Vec<_> = columns.iter().map(|(title, _)| *title).collect();
    let rows =
        list.bindings.iter().map(|binding| columns.iter().map(move |(_, cell)| cell(binding)));
    if format == Format::Wide {
        return output::table(&header, rows);
    }
    output::fitted_table(&header, rows, &["DIGEST", "CONTAINER"])
}

/// The usual ones, or else those that answer what was asked.
fn columns(query: &BindingQuery, format: Format) -> Vec<Column> {
    let mut columns: Vec<Column> = vec![
        ("NAMESPACE", bindings::namespace),
        ("WORKLOAD", bindings::workload),
        ("CONTAINER", bindings::container),
        ("IMAGE", |binding| binding.image.clone()),
    ];
    if !query.namespace.is_empty() {
        columns.remove(0);
    }
    let answer = |criterion: &Criterion| -> Option<Column> {
        match criterion {
            Criterion::Root => Some(USER),
            Criterion::Unsigned => Some(("SIGNED", signed)),
            Criterion::OlderThan(_) => Some(("AGE", age)),
            Criterion::MissingPlatform => Some(PLATFORMS),
            _ => None,
        }
    };
    let mut answers = Vec::from_iter(query.criteria.iter().filter_map(answer));
    let has_usual = answers.len() < query.criteria.len();
    if query.base.is_some() {
        answers.push(BASE);
    }
    if format == Format::Wide {
        answers = vec![
            ("RUNNING", running),
            PLATFORMS,
            USER,
            ("CREATED", |binding| binding.created.map(|at| at.to_string()).unwrap_or_default()),
            BASE,
            ("CREDENTIAL", bindings::credential),
            ("MESSAGE", message),
        ];
    }
    if has_usual || answers.is_empty() || format == Format::Wide {
        let usual: [Column; 4] = [
            ("DIGEST", |binding| bindings::short(&binding.digest)),
            ("STATUS", bindings::status),
            ("PODS", pods),
            NEWER,
        ];
        columns.extend(usual);
    }
    columns.extend(answers);
    columns
}

/// Each workload once, as words for kubectl.
fn print_names(bindings: &[Binding], has_namespace: bool) -> Result<(), Error> {
    let mut seen = HashSet::new();
    let workloads = bindings.iter().filter_map(|binding| binding.workload.as_ref());
    for WorkloadRef { namespace, kind, name } in workloads.filter(|own| seen.insert(*own)) {
        let resource = format!("{}.{}", kind.to_ascii_lowercase(), workloads::group_of(kind));
        let namespace = if has_namespace { Some(namespace.as_str()) } else { None };
        output::object_name(resource.trim_end_matches('.'), name, namespace)?;
    }
    Ok(())
}

fn age(binding: &Binding) -> String {
    bindings::age(binding).map(render::short_duration).unwrap_or_default()
}

/// The failure's words are too long for any but the wide table.
fn signed(binding: &Binding) -> String {
    let Some(verification) = &binding.verification else { return String::new() };
    let reason = verification.failure.as_ref().map(|failure| failure.reason.clone());
    reason.unwrap_or_else(|| render::verification(verification))
}

fn pods(binding: &Binding) -> String {
    let count: i64 = binding.running.iter().map(|running| i64::from(running.count)).sum();
    format!("{count}{}", if binding.drifted { ",Drifted" } else { "" })
}

fn running(binding: &Binding) -> String {
    let each = binding.running.iter();
    let each =
        each.map(|running| format!("{}={}", bindings::short(&running.digest), running.count));
    each.collect::<Vec<_>>().join(",")
}

fn newer(binding: &Binding) -> String {
    match (&binding.newer, &binding.policy_failure) {
        (Some(newer), _) => newer.tag.clone(),
        (None, Some(failure)) => format!("({})", failure.reason),
        (None, None) => String::new(),
    }
}

fn message(binding: &Binding) -> String {
    let unverified = binding.verification.iter().flat_map(|it| &it.failure);
    let unverified = unverified.filter(|_| binding.failure.is_none());
    let failures = binding.failure.iter().chain(&binding.policy_failure).chain(unverified);
    let texts = failures.map(|failure| failure.message.clone());
    texts.chain(render::caveats(binding.provenance.as_ref())).collect::<Vec<_>>().join("; ")
}
