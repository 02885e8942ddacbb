//! From a command's filters to the bindings that meet them.

use std::{collections::HashSet, time::Duration};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{Instant, sleep};
use tonic::Status;
use tonic_types::StatusExt;

use super::{
    base::BaseImage,
    choice::{self, Criterion, Evidence, Judgement, could_not_be_checked},
    evidence, levels,
    workloads::WorkloadLister,
};
use crate::{
    cli::{
        Error,
        args::{Common, FilterArgs, LevelArg, SelectionArgs, WorkloadArgs},
        output, render,
        session::ApiClient,
        target::{Concern, Destination},
    },
    image::{Digest, Name, Reason},
    proto::{
        Binding, BindingDetails, BindingFilter, BindingStatus, ListBindingsResponse, WorkloadRef,
    },
};

const POLL: Duration = Duration::from_millis(100);

/// Which bindings a command wants.
pub struct BindingQuery {
    /// Empty is all.
    pub namespace: String,
    /// The part that the daemon applies.
    pub filter: BindingFilter,
    pub details: BindingDetails,
    /// A binding must meet one of them, if there are any.
    pub criteria: Vec<Criterion>,
    pub base: Option<Name>,
    level: Option<LevelArg>,
    workload: Option<WorkloadArgs>,
    selector: Option<String>,
    target: Destination,
}

/// The workloads that a query names or selects, with all that they own.
struct Covered<'a> {
    named: Option<&'a WorkloadArgs>,
    labelled: Option<HashSet<WorkloadRef>>,
}

impl Covered<'_> {
    fn has(&self, binding: &Binding) -> bool {
        let workloads = || binding.workload.iter().chain(&binding.owners);
        self.named.is_none_or(|named| workloads().any(|one| named.names(one)))
            && self.labelled.as_ref().is_none_or(|all| workloads().any(|one| all.contains(one)))
    }
}

impl BindingQuery {
    /// Every binding of the selected workloads, and where to ask for them.
    pub fn of_all(selection: SelectionArgs, common: &Common) -> Result<(Destination, Self), Error> {
        let target = Destination::of(common, Concern::Inventory);
        if target.address.is_none() && target.cluster()?.is_none() {
            let advice = "there is no kubeconfig: set KUBECONFIG, or pass --kubeconfig or --addr";
            return Err(Error::Usage(advice.to_owned()));
        }
        let SelectionArgs { namespace, all_namespaces, selector } = selection;
        let query = Self {
            namespace: target.listed_namespace(namespace.as_deref(), all_namespaces)?,
            filter: BindingFilter::default(),
            details: BindingDetails::default(),
            criteria: Vec::new(),
            base: None,
            level: None,
            workload: None,
            selector: selector.filter(|selector| !selector.trim().is_empty()),
            target: target.clone(),
        };
        Ok((target, query))
    }

    pub fn new(flags: FilterArgs, common: &Common) -> Result<(Destination, Self), Error> {
        let (target, mut query) = Self::of_all(flags.selection, common)?;
        let asked = [
            (flags.failing, Criterion::Failing),
            (flags.drifted, Criterion::Drifted),
            (flags.outdated, Criterion::Outdated),
            (flags.root, Criterion::Root),
            (flags.unsigned, Criterion::Unsigned),
            (flags.no_sbom, Criterion::NoSbom),
            (!flags.missing_platform.is_empty(), Criterion::MissingPlatform),
        ];
        query.criteria.extend(asked.into_iter().filter(|(is_on, _)| *is_on).map(|(_, it)| it));
        query.criteria.extend(flags.older_than.map(Criterion::OlderThan));
        query.filter.image = flags.image.unwrap_or_default();
        // A pinned reference is what people have at hand.
        let digest = flags.digest.as_deref().and_then(|text| text.rsplit('@').next());
        query.filter.digest = digest.unwrap_or_default().to_owned();
        query.details.platforms = flags.missing_platform.iter().map(ToString::to_string).collect();
        query.details.layers = flags.base.is_some();
        query.base = flags.base;
        query.level = flags.level;
        query.workload = flags.workload;
        Ok((target, query))
    }

    /// The one digest that the flags name, if they do.
    pub fn digest(&self) -> Option<Digest> {
        let pin = || self.filter.image.split_once('@')?.1.parse().ok();
        self.filter.digest.parse().ok().or_else(pin)
    }

    /// Whether it leaves out some bindings that the daemon's filter lets through.
    pub fn is_narrowed_here(&self) -> bool {
        let Self { criteria, base, workload, selector, .. } = self;
        !criteria.is_empty() || base.is_some() || workload.is_some() || selector.is_some()
    }

    /// The bindings that meet it, with a warning for each that might. It waits for images to be
    /// read until none has been for `timeout`.
    pub async fn list(
        &self,
        session: &ApiClient,
        timeout: Duration,
    ) -> Result<ListBindingsResponse, Error> {
        let mut list = self.list_unjudged(session, timeout).await?;
        if let Some(level) = self.level {
            levels::apply(session, level, &mut list.bindings).await?;
        }
        let is_unjudged =
            |one: &Binding| one.verification.is_none() && one.status() != BindingStatus::Pending;
        if self.criteria.contains(&Criterion::Unsigned) && list.bindings.iter().any(is_unjudged) {
            let advice = "--unsigned needs --trust-policy, here or on the daemon that is asked";
            return Err(Error::Usage(advice.to_owned()));
        }
        let evidence = evidence::gather(session, &self.criteria, &list.bindings).await?;
        let base = match &self.base {
            Some(name) => Some(BaseImage::read(session, name, &list.bindings).await?),
            None => None,
        };
        for binding in std::mem::take(&mut list.bindings) {
            let on_base = base
                .as_ref()
                .map_or(Judgement::Listed, |base| base.judge(&binding).unless_drifted(&binding));
            match self.judge(&binding, &evidence).and(on_base) {
                Judgement::Listed => list.bindings.push(binding),
                // One warning counts all that are only unread.
                Judgement::Unchecked(_)
                    if binding.status() == BindingStatus::Pending
                        && binding.policy_failure.is_none() => {}
                Judgement::Unchecked(cause) => {
                    list.warnings.push(could_not_be_checked(&binding, &cause))
                }
                Judgement::Passed => {}
            }
        }
        Ok(list)
    }

    pub fn judge(&self, binding: &Binding, evidence: &Evidence) -> Judgement {
        if self.criteria.is_empty() {
            return Judgement::Listed;
        }
        Judgement::any(self.criteria.iter().map(|criterion| criterion.judge(binding, evidence)))
    }

    /// The same before the criteria and the base are applied.
    pub async fn list_unjudged(
        &self,
        session: &ApiClient,
        timeout: Duration,
    ) -> Result<ListBindingsResponse, Error> {
        let covered = self.covered().await?;
        let unread = self.wait_for_reads(session, &covered, timeout).await?;
        let (filter, details) = (self.filter.clone(), self.details.clone());
        let mut list = session.detailed_bindings(&self.namespace, Some(filter), details).await?;
        list.bindings.retain(|binding| covered.has(binding));
        if let Some(workload) = &self.workload
            && self.filter == BindingFilter::default()
            && self.selector.is_none()
            && list.bindings.is_empty()
        {
            output::warnings(&list.warnings);
            let text = format!(
                "{workload} is not in {}, has finished, or is listed under its owner",
                self.place()
            );
            return Err(Status::not_found(text).into());
        }
        if covered.labelled.as_ref().is_some_and(HashSet::is_empty) {
            list.warnings.push(format!("--selector matches no workload in {}", self.place()));
        }
        if !self.filter.digest.is_empty() || self.filter.image != self.unpinned() {
            list.warnings.extend(self.unknown_digests(session, &covered, &list.bindings).await?);
        }
        // A workload may have been created since the wait.
        let pending = list.bindings.iter().filter(|one| one.status() == BindingStatus::Pending);
        let unread = unread.max(pending.count() as u64);
        if unread > 0 {
            list.warnings.push(format!("images not read yet: {unread}"));
        }
        Ok(list)
    }

    pub fn place(&self) -> String {
        match self.namespace.as_str() {
            "" => "any namespace".to_owned(),
            namespace => format!("namespace {namespace}"),
        }
    }

    async fn covered(&self) -> Result<Covered<'_>, Error> {
        let mut covered = Covered { named: self.workload.as_ref(), labelled: None };
        if let Some(selector) = &self.selector {
            let lister =
                WorkloadLister::connect(&self.target, &self.namespace, "--selector").await?;
            covered.labelled = Some(lister.labelled(selector).await?);
        }
        Ok(covered)
    }

    /// Whether a binding has a digest is known only once it has been read.
    fn unpinned(&self) -> &str {
        self.filter.image.split('@').next().unwrap_or_default()
    }

    fn with_status(&self, status: BindingStatus) -> Option<BindingFilter> {
        let image = self.unpinned().to_owned();
        Some(BindingFilter { image, status: status.into(), ..Default::default() })
    }

    /// A warning for each binding that is not among `found` only because its digest is unknown.
    async fn unknown_digests(
        &self,
        session: &ApiClient,
        covered: &Covered<'_>,
        found: &[Binding],
    ) -> Result<Vec<String>, Error> {
        let filter = self.with_status(BindingStatus::Failing);
        let mut failing = session.bindings(&self.namespace, filter).await?.bindings;
        failing.retain(|binding| {
            let names_nothing = matches!(
                choice::reason(binding),
                Some(Reason::ImageNotFound | Reason::InvalidReference)
            );
            let is_same = |other: &Binding| {
                other.workload == binding.workload && other.container == binding.container
            };
            covered.has(binding) && !names_nothing && !found.iter().any(is_same)
        });
        let warning = |binding: &Binding| {
            Some(could_not_be_checked(binding, &render::describe(binding.failure.as_ref()?)))
        };
        Ok(failing.iter().filter_map(warning).collect())
    }

    /// Waits until every image has been tried, or none has for `timeout`. Returns how many are left.
    async fn wait_for_reads(
        &self,
        session: &ApiClient,
        covered: &Covered<'_>,
        timeout: Duration,
    ) -> Result<u64, Error> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}")
            .map_err(|error| Error::Other(error.to_string()))?;
        // It draws only on a terminal.
        let bar =
            if timeout.is_zero() { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
        let bar = bar.with_finish(ProgressFinish::AndClear).with_message("Listing workloads");
        bar.enable_steady_tick(POLL);
        let mut total = 0;
        let mut fewest = u64::MAX;
        let mut progressed = Instant::now();
        loop {
            let began = Instant::now();
            let filter = self.with_status(BindingStatus::Pending);
            let pending = match session.bindings(&self.namespace, filter).await {
                // A large cluster is still being listed.
                Err(Error::Call(status))
                    if status.get_details_retry_info().is_some()
                        && progressed.elapsed() < timeout =>
                {
                    sleep(POLL).await;
                    continue;
                }
                list => list?.bindings,
            };
            let left = pending.iter().filter(|binding| covered.has(binding)).count() as u64;
            if left < fewest {
                (fewest, progressed) = (left, Instant::now());
            }
            if left == 0 || progressed.elapsed() >= timeout {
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
}
