//! `imgmeta images`: the inventory, from a daemon or made on the spot.

mod choice;

use std::time::Duration;

use choice::{BindingChoice, Judgement, could_not_be_checked};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{Instant, sleep};
use tonic::Status;
use tonic_types::StatusExt;

use super::{
    Error,
    args::{self, Format},
    bindings,
    document::{self, Layout},
    in_process::Work,
    output, render,
    session::ApiClient,
    target::{Concern, Destination},
};
use crate::{
    cluster::UNKNOWN_NODES,
    image::Reason,
    proto::{
        Binding, BindingFilter, BindingStatus, ExplainRequest, Identity, ListBindingsResponse,
        identity::Source,
    },
};

/// How long to wait while no more images are read, unless `--timeout` says.
const TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

pub async fn run(args: args::ImagesArgs) -> Result<(), Error> {
    let args::ImagesArgs { workload, drifted, failing, outdated, common, check, .. } = args;
    let choice = BindingChoice { workload, drifted, failing, outdated };
    let (format, target) = (common.output, Destination::of(&common, Concern::Inventory));
    if target.address.is_none() && target.cluster()?.is_none() {
        let advice = "there is no kubeconfig: set KUBECONFIG, or pass --kubeconfig or --addr";
        return Err(Error::Usage(advice.to_owned()));
    }
    let namespace = target.listed_namespace(args.namespace.as_deref(), args.all_namespaces)?;
    let waits = check || target.address.is_none();
    let patience = if waits { common.timeout.unwrap_or(TIMEOUT) } else { Duration::ZERO };
    let mut session = ApiClient::open(common, &target, Work::Inventory(&namespace)).await?;

    let image = args.image.unwrap_or_default();
    // Whether a binding has a digest is known only once it has been read.
    let unpinned = image.split('@').next().unwrap_or_default().to_owned();
    let unread = wait_for_reads(&mut session, &namespace, &unpinned, &choice, patience).await?;
    // A pinned reference is what people have at hand.
    let digest = args.digest.as_deref().and_then(|text| text.rsplit('@').next());
    let filter =
        BindingFilter { image, digest: digest.unwrap_or_default().into(), ..Default::default() };
    let seeks_digest = !filter.digest.is_empty() || filter.image != unpinned;
    let is_whole = filter == BindingFilter::default();
    let mut list = session.bindings(&namespace, Some(filter)).await?;
    list.bindings.retain(|binding| choice.covers(binding));
    if let Some(workload) =
        choice.workload.as_ref().filter(|_| is_whole && list.bindings.is_empty())
    {
        output::warnings(&list.warnings);
        let text =
            format!("{workload} is not in {}, or its owner stands for it", place(&namespace));
        return Err(Status::not_found(text).into());
    }
    if seeks_digest {
        let unknown = unknown_digests(&mut session, &namespace, unpinned, &choice, &list.bindings);
        list.warnings.extend(unknown.await?);
    }
    // A workload may have been created since the wait.
    let pending = list.bindings.iter().filter(|one| one.status() == BindingStatus::Pending);
    let unread = unread.max(pending.count() as u64);
    for binding in std::mem::take(&mut list.bindings) {
        let may_use_node_login = failing && may_use_node_login(&mut session, &binding).await?;
        match choice.judge(&binding, may_use_node_login) {
            Judgement::Listed => list.bindings.push(binding),
            Judgement::Unchecked(cause) => {
                list.warnings.push(could_not_be_checked(&binding, &cause))
            }
            Judgement::Passed => {}
        }
    }
    if unread > 0 {
        list.warnings.push(format!("images not read yet: {unread}"));
    }

    output::warnings(&list.warnings);
    let printed = print(&list, &namespace, format);
    // Only --failing rests on the nodes' platforms.
    list.warnings.retain(|warning| failing || !warning.starts_with(UNKNOWN_NODES));
    // The verdict outranks a closed pipe.
    match (check, list.bindings.is_empty(), list.warnings.is_empty()) {
        (true, false, _) => Err(Error::Listed),
        (true, true, false) => Err(Status::unavailable("the check is incomplete").into()),
        _ => printed,
    }
}

/// Whether the image was refused for want of any login at all, though its pods run. Their nodes may
/// have one of their own, as they do for their cloud's registry.
async fn may_use_node_login(session: &mut ApiClient, binding: &Binding) -> Result<bool, Error> {
    if choice::reason(binding) != Some(Reason::CredentialsRejected) || binding.running.is_empty() {
        return Ok(false);
    }
    let identity = Some(Identity { source: binding.workload.clone().map(Source::Workload) });
    let request = session.request(ExplainRequest {
        image: binding.image.clone(),
        identity,
        dry_run: true,
    })?;
    // A caller may be allowed to list bindings and nothing else.
    let Ok(explained) = session.client.explain(request).await else { return Ok(false) };
    let explained = explained.into_inner();
    let mut credentials =
        explained.attempts.iter().filter_map(|attempt| attempt.credential.as_ref());
    // A warning names a Secret that was meant for the image, but is missing or does not match.
    Ok(explained.warnings.is_empty()
        && credentials.all(|credential| credential.kind == "anonymous"))
}

/// A warning for each binding that is not among `found` only because its digest is unknown.
async fn unknown_digests(
    session: &mut ApiClient,
    namespace: &str,
    image: String,
    choice: &BindingChoice,
    found: &[Binding],
) -> Result<Vec<String>, Error> {
    let filter =
        BindingFilter { image, status: BindingStatus::Failing.into(), ..Default::default() };
    let mut failing = session.bindings(namespace, Some(filter)).await?.bindings;
    failing.retain(|binding| {
        let names_nothing = matches!(
            choice::reason(binding),
            Some(Reason::ImageNotFound | Reason::InvalidReference)
        );
        choice.covers(binding) && !names_nothing && !found.contains(binding)
    });
    let warning = |binding: &Binding| {
        Some(could_not_be_checked(binding, &render::describe(binding.failure.as_ref()?)))
    };
    Ok(failing.iter().filter_map(warning).collect())
}

/// Waits until every image has been tried, or none has for `patience`. Returns how many are left.
async fn wait_for_reads(
    session: &mut ApiClient,
    namespace: &str,
    image: &str,
    choice: &BindingChoice,
    patience: Duration,
) -> Result<u64, Error> {
    let status = BindingStatus::Pending.into();
    let filter = BindingFilter { image: image.to_owned(), status, ..Default::default() };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}")
        .map_err(|error| Error::Other(error.to_string()))?;
    // It draws only on a terminal.
    let bar = if patience.is_zero() { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
    let bar = bar.with_finish(ProgressFinish::AndClear).with_message("Listing workloads");
    bar.enable_steady_tick(POLL);
    let (mut total, mut fewest, mut progressed) = (0, u64::MAX, Instant::now());
    loop {
        let began = Instant::now();
        let pending = match session.bindings(namespace, Some(filter.clone())).await {
            // A large cluster is still being listed.
            Err(Error::Call(status))
                if status.get_details_retry_info().is_some() && progressed.elapsed() < patience =>
            {
                sleep(POLL).await;
                continue;
            }
            list => list?.bindings,
        };
        let left = pending.iter().filter(|binding| choice.covers(binding)).count() as u64;
        if left < fewest {
            (fewest, progressed) = (left, Instant::now());
        }
        if left == 0 || progressed.elapsed() >= patience {
            return Ok(left);
        }
        total = left.max(total);
        bar.set_length(total);
        bar.set_position(total - left);
        bar.set_message("Reading images");
        bar.set_style(style.clone());
        // Asking takes no more than half of the time, however large the list.
        sleep(POLL.max(began.elapsed())).await;
    }
}

fn place(namespace: &str) -> String {
    if namespace.is_empty() { "any namespace".to_owned() } else { format!("namespace {namespace}") }
}

type Column = (&'static str, fn(&Binding) -> String);

fn print(list: &ListBindingsResponse, namespace: &str, format: Format) -> Result<(), Error> {
    if !format.is_text() {
        return document::print(list, format, Layout::Alone);
    }
    if list.bindings.is_empty() {
        output::note("note", &format!("nothing to list in {}", place(namespace)));
        return Ok(());
    }
    let mut columns: Vec<Column> = vec![
        ("NAMESPACE", bindings::namespace),
        ("WORKLOAD", bindings::workload),
        ("CONTAINER", bindings::container),
        ("IMAGE", |binding| binding.image.clone()),
        ("DIGEST", |binding| bindings::short(&binding.digest)),
        ("STATUS", bindings::status),
        ("PODS", pods),
        ("NEWER", newer),
    ];
    let wide: [Column; 6] = [
        ("RUNNING", running),
        ("PLATFORMS", |binding| binding.platforms.join(",")),
        ("USER", |binding| binding.user.clone()),
        ("CREATED", |binding| binding.created.map(|at| at.to_string()).unwrap_or_default()),
        ("CREDENTIAL", bindings::credential),
        ("MESSAGE", message),
    ];
    columns.extend(wide.into_iter().filter(|_| format == Format::Wide));
    let columns = &columns[usize::from(!namespace.is_empty())..];
    let header: Vec<_> = columns.iter().map(|(title, _)| *title).collect();
    let row = |binding| columns.iter().map(move |(_, cell)| cell(binding));
    output::table(&header, list.bindings.iter().map(row))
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
    let failures = binding.failure.iter().chain(&binding.policy_failure);
    let texts = failures.map(|failure| failure.message.clone());
    texts.chain(render::caveats(binding.provenance.as_ref())).collect::<Vec<_>>().join("; ")
}
