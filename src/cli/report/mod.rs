//! `imgmeta report`: the whole fleet, as a summary, as JSON or as one page.

mod advice;
mod charts;
mod findings;
mod html;
mod model;
mod rows;
mod summary;

use advice::Severity;
use model::{Report, ReportInput};

use super::{
    Error,
    args::{Format, ReportArgs},
    document::{self, Layout},
    images::{self, BindingQuery, Criterion, WorkloadLister},
    in_process::Work,
    keep::{Retention, RetentionQuery},
    output,
    secrets::SecretList,
    session::ApiClient,
    target::Destination,
};

pub async fn run(args: ReportArgs) -> Result<(), Error> {
    let ReportArgs { selection, older_than, missing_platform, quick, check, common } = args;
    let selector = selection.selector.clone().filter(|selector| !selector.trim().is_empty());
    let (target, mut query) = BindingQuery::of_all(selection, &common)?;
    query.details.pull_secrets = true;
    query.details.platforms = missing_platform.iter().map(ToString::to_string).collect();
    query.criteria = vec![
        Criterion::Failing,
        Criterion::Drifted,
        Criterion::Root,
        Criterion::OlderThan(older_than),
        Criterion::Outdated,
        Criterion::MissingPlatform,
    ];
    if !quick {
        query.criteria.push(Criterion::NoSbom);
    }
    let format = common.output;
    let timeout = common.timeout.unwrap_or(images::TIMEOUT);
    let session = ApiClient::open(common, &target, Work::Inventory(&query.namespace)).await?;

    let list = query.list_unjudged(&session, timeout).await?;
    if list.bindings.iter().any(|binding| binding.verification.is_some()) {
        query.criteria.push(Criterion::Unsigned);
    }
    let evidence = images::gather(&session, &query.criteria, &list.bindings).await?;
    let retention = match quick {
        true => Err("--quick leaves it out".to_owned()),
        false => {
            let retention = retention(&session, &target, &query.namespace, selector.as_deref());
            retention.await.map_err(|error| error.to_string())
        }
    };
    let report = Report::of(ReportInput {
        cluster: target.context_name(),
        secrets: SecretList::of(&list.bindings),
        query: &query,
        selector,
        list,
        evidence,
        retention,
    });

    let printed = match format {
        Format::Html => output::raw(html::page(&report)?.as_bytes()),
        Format::Text | Format::Wide => {
            let width = output::terminal_width().unwrap_or(usize::MAX);
            summary::lines(&report, width).iter().try_for_each(|line| output::line(line))
        }
        _ => document::print(&report, format, Layout::Alone),
    };
    if check {
        let is_urgent = report.findings.iter().any(|one| one.severity == Severity::Urgent);
        let gaps = report.unchecked.iter().filter(|gap| gap.may_hide_urgent);
        images::conclude(is_urgent, &Vec::from_iter(gaps.map(|gap| gap.title.clone())))?;
    }
    printed
}

/// Nothing is deleted by a report, so the daemon's usual freshness will do.
async fn retention(
    session: &ApiClient,
    target: &Destination,
    namespace: &str,
    selector: Option<&str>,
) -> Result<Retention, Error> {
    let lister = WorkloadLister::connect(target, namespace, "this part").await?;
    RetentionQuery { selector, prefixes: &[], freshness: None }.run(session, &lister).await
}
