//! What needs action, and what could not be checked, each counted by kind.

use std::time::Duration;

use serde::Serialize;

use super::advice::{self, Advice, Severity};
use crate::{
    cli::{
        bindings,
        images::{BindingQuery, Criterion, Evidence, Judgement},
        keep::{Purpose, Retention},
        render,
        secrets::{SecretStatus, SecretSummary},
    },
    image::Reason,
    proto::Binding,
};

const EXPIRY_WARNING_DAYS: u64 = 14;
/// Of a finding whose every case is in one of the tables.
const MAX_EXAMPLES: usize = 3;
/// Of anything else.
const MAX_LISTED: usize = 50;

/// One kind of trouble, with all its cases.
#[derive(Serialize)]
pub struct Finding {
    pub id: String,
    pub severity: Severity,
    pub title: String,
    pub count: usize,
    pub mend: &'static str,
    /// Lists every case.
    pub command: String,
    pub examples: Vec<Example>,
    #[serde(skip)]
    words: (&'static str, String),
}

/// One case of a finding or a gap.
#[derive(Serialize)]
pub struct Example {
    pub name: String,
    pub detail: String,
}

/// One thing that could not be checked, with all its cases.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gap {
    pub title: String,
    pub count: usize,
    pub examples: Vec<Example>,
    pub may_hide_urgent: bool,
}

/// Collects a report's findings and gaps.
pub struct Findings<'a> {
    query: &'a BindingQuery,
    /// The flags that make a command cover what the report does.
    scope: String,
    findings: Vec<Finding>,
    gaps: Vec<Gap>,
}

impl<'a> Findings<'a> {
    pub fn new(query: &'a BindingQuery, selector: Option<&str>) -> Self {
        let mut scope = match query.namespace.as_str() {
            "" => "-A".to_owned(),
            namespace => format!("-n {namespace}"),
        };
        if let Some(selector) = selector {
            scope += &format!(" -l '{}'", selector.replace('\'', r"'\''"));
        }
        Self { query, scope, findings: Vec::new(), gaps: Vec::new() }
    }

    /// Gives the IDs of the findings that it adds to.
    pub fn judge_binding(&mut self, binding: &Binding, evidence: &Evidence) -> Vec<String> {
        let query = self.query;
        let name = self.name(&bindings::namespace(binding), &bindings::workload(binding));
        let name = format!("{name}, {}", bindings::container(binding));
        // That it fails, or may, is said once, and not again for all that is therefore unknown.
        let is_explained = binding.failure.is_some();
        let mut ids = Vec::new();
        for &criterion in &query.criteria {
            let is_failing = criterion == Criterion::Failing;
            match criterion.judge(binding, evidence) {
                Judgement::Listed => {
                    let advice = match &binding.failure {
                        Some(failure) if is_failing => {
                            advice::for_failure(Reason::named(&failure.reason))
                        }
                        _ => advice::for_criterion(criterion, &query.details.platforms),
                    };
                    let example =
                        Example { name: name.clone(), detail: detail(criterion, binding) };
                    ids.push(self.add(advice, example, MAX_EXAMPLES));
                }
                Judgement::Unchecked(detail) if is_failing || !is_explained => {
                    let example = Example { name: name.clone(), detail };
                    self.add_gap(advice::topic(criterion), example, is_failing);
                }
                Judgement::Unchecked(_) | Judgement::Passed => {}
            }
        }
        ids
    }

    /// The same for a pull secret.
    pub fn judge_secret(&mut self, secret: &SecretSummary) -> Vec<String> {
        let used_by = format!("for {}", render::first_few(&secret.workloads, 2));
        let (advice, detail) = if secret.is_failing() {
            (advice::for_secret(secret.status), used_by)
        } else if secret.status != SecretStatus::Unused
            && secret.expires_within(Duration::from_secs(EXPIRY_WARNING_DAYS * 86_400))
        {
            let detail = format!("expires {}, {used_by}", secret.expiry_text());
            (advice::for_expiring_secret(EXPIRY_WARNING_DAYS), detail)
        } else {
            return Vec::new();
        };
        let name = self.name(&secret.namespace, &secret.name);
        vec![self.add(advice, Example { name, detail }, MAX_EXAMPLES)]
    }

    /// Gives the number of digests to keep, if that is known.
    pub fn judge_retention(&mut self, retention: &Result<Retention, String>) -> Option<usize> {
        const TOPIC: &str = "Digests to keep";
        let retention = match retention {
            Ok(retention) => retention,
            Err(cause) => {
                self.add_gap(TOPIC, Example::of(cause), false);
                return None;
            }
        };
        // A template's missing image is a failing container already.
        for gone in retention.gone.iter().filter(|gone| !gone.purposes.contains(&Purpose::Template))
        {
            let is_running = gone.purposes.contains(&Purpose::Running);
            let how = if is_running { "running in" } else { "a rollback of" };
            let detail = format!("{how} {}", render::first_few(&gone.workloads, 2));
            let example = Example { name: gone.image.clone(), detail };
            self.add(advice::for_gone_image(), example, MAX_LISTED);
        }
        retention.unknown.iter().for_each(|cause| self.add_gap(TOPIC, Example::of(cause), false));
        if retention.unknown.is_empty() { Some(retention.digests.len()) } else { None }
    }

    pub fn note_list_gaps(&mut self, warnings: &[String]) {
        warnings.iter().for_each(|cause| self.add_gap("The inventory", Example::of(cause), true));
    }

    pub fn note_secret_gaps(&mut self, warnings: &[String]) {
        warnings.iter().for_each(|cause| self.add_gap("Pull secrets", Example::of(cause), true));
    }

    pub fn finish(mut self) -> (Vec<Finding>, Vec<Gap>) {
        for finding in &mut self.findings {
            let (noun, complaint) = &finding.words;
            finding.title = format!("{} {complaint}", render::counted(finding.count, noun));
        }
        self.findings.sort_by_key(|finding| (finding.severity, std::cmp::Reverse(finding.count)));
        self.gaps.sort_by_key(|gap| !gap.may_hide_urgent);
        (self.findings, self.gaps)
    }

    fn name(&self, namespace: &str, name: &str) -> String {
        if self.query.namespace.is_empty() {
            format!("{namespace}/{name}")
        } else {
            name.to_owned()
        }
    }

    fn add(&mut self, advice: Advice, example: Example, most: usize) -> String {
        let Advice { severity, id, noun, complaint, mend, command } = advice;
        if let Some(finding) = self.findings.iter_mut().find(|finding| finding.id == id) {
            finding.count += 1;
            if finding.examples.len() < most {
                finding.examples.push(example);
            }
            return id;
        }
        self.findings.push(Finding {
            id: id.clone(),
            severity,
            title: String::new(),
            count: 1,
            mend,
            command: format!("imgmeta {command} {}", self.scope),
            examples: vec![example],
            words: (noun, complaint),
        });
        id
    }

    fn add_gap(&mut self, title: &str, example: Example, may_hide_urgent: bool) {
        let Some(gap) = self.gaps.iter_mut().find(|gap| gap.title == title) else {
            let title = title.to_owned();
            return self.gaps.push(Gap {
                title,
                count: 1,
                examples: vec![example],
                may_hide_urgent,
            });
        };
        gap.count += 1;
        if gap.examples.len() < MAX_LISTED {
            gap.examples.push(example);
        }
    }
}

impl Example {
    fn of(cause: &str) -> Self {
        Self { name: String::new(), detail: cause.to_owned() }
    }
}

/// What shows that a binding meets a criterion.
fn detail(criterion: Criterion, binding: &Binding) -> String {
    let image = bindings::image_to_share(binding);
    match (criterion, &binding.newer) {
        (Criterion::OlderThan(_), _) => {
            let age = bindings::age(binding).map(render::short_duration).unwrap_or_default();
            format!("{image}, {age} old")
        }
        (Criterion::Outdated, Some(newer)) => format!("{image} could be {}", newer.tag),
        _ => image.to_owned(),
    }
}
