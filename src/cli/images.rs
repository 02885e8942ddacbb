//! `imgmeta images`: the inventory, from a daemon or made on the spot.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{Instant, sleep};
use tonic::Status;
use tonic_types::StatusExt;

use super::{
    Error,
    args::{self, Format, Workload},
    bindings,
    document::{self, Layout},
    in_process::Work,
    output, render,
    session::Session,
    target::{Concern, Target},
};
use crate::model::proto::{Binding, BindingFilter, BindingStatus, ListBindingsResponse};

/// How long to wait while no more images are read, unless `--timeout` says.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

/// What the daemon's filter cannot say: one workload, or any of several states.
struct Choice {
    workload: Option<Workload>,
    drifted: bool,
    failing: bool,
    outdated: bool,
}

impl Choice {
    fn covers(&self, binding: &Binding) -> bool {
        self.workload.as_ref().is_none_or(|workload| workload.owns(binding))
    }

    fn lists(&self, binding: &Binding) -> bool {
        !(self.drifted || self.failing || self.outdated)
            || (self.drifted && binding.drifted)
            || (self.failing && binding.failure.is_some())
            || (self.outdated && binding.newer.is_some())
    }

    /// Why a binding that is not listed may belong there all the same.
    fn doubt(&self, binding: &Binding) -> Option<String> {
        let hides_drift = self.drifted && binding.digest.is_empty() && !binding.running.is_empty();
        let failure = (binding.policy_failure.as_ref().filter(|_| self.outdated))
            .or(binding.failure.as_ref().filter(|_| hides_drift))?;
        let (namespace, workload) = (bindings::namespace(binding), bindings::workload(binding));
        let (container, cause) = (bindings::container(binding), render::describe(failure));
        Some(format!("{namespace}/{workload}, {container}, could not be checked: {cause}"))
    }
}

pub async fn run(args: args::Images) -> Result<(), Error> {
    let args::Images { workload, drifted, failing, outdated, common, check, .. } = args;
    let choice = Choice { workload, drifted, failing, outdated };
    let (format, target) = (common.output, Target::of(&common, Concern::Inventory));
    if target.address.is_none() && target.cluster()?.is_none() {
        let advice = "there is no kubeconfig: set KUBECONFIG, or pass --kubeconfig or --addr";
        return Err(Error::Usage(advice.to_owned()));
    }
    let namespace = target.listed_namespace(args.namespace.as_deref(), args.all_namespaces)?;
    let waits = check || target.address.is_none();
    let patience = if waits { common.timeout.unwrap_or(PATIENCE) } else { Duration::ZERO };
    let mut session = Session::open(common, &target, Work::Inventory(&namespace)).await?;

    let image = args.image.unwrap_or_default();
    let unread = wait_for_reads(&mut session, &namespace, &image, &choice, patience).await?;
    // A pinned reference is what people have at hand.
    let digest = args.digest.as_deref().and_then(|text| text.rsplit('@').next());
    let filter =
        BindingFilter { image, digest: digest.unwrap_or_default().into(), ..Default::default() };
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
    if list.bindings.iter().any(|binding| binding.status() == BindingStatus::Unspecified) {
        return Err(Error::Other("this daemon has no inventory: upgrade it".to_owned()));
    }
    let passed_over = list.bindings.extract_if(.., |binding| !choice.lists(binding));
    list.warnings.extend(passed_over.filter_map(|binding| choice.doubt(&binding)));
    list.warnings.extend((unread > 0).then(|| format!("images not read yet: {unread}")));

    output::warnings(&list.warnings);
    let printed = print(&list, &namespace, format);
    // The verdict outranks a closed pipe.
    match (check, list.bindings.is_empty(), list.warnings.is_empty()) {
        (true, false, _) => Err(Error::Listed),
        (true, true, false) => Err(Status::unavailable("the check is incomplete").into()),
        _ => printed,
    }
}

/// Waits until every image has been tried, or none has for `patience`. Returns how many are left.
async fn wait_for_reads(
    session: &mut Session,
    namespace: &str,
    image: &str,
    choice: &Choice,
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
        let is_awaited =
            |binding: &&Binding| choice.covers(binding) && bindings::is_pending(binding);
        let left = pending.iter().filter(is_awaited).count() as u64;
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
        return document::print("ListBindingsResponse", list, format, Layout::Alone);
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
