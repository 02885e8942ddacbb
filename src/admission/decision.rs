//! The outcome of admission, and how much of it each webhook tells the API server.

use super::{Facts, ObjectKind, Rules, Webhook, patch::Operation};
use crate::{
    image::{
        Digest, Failure,
        pod::{PodImage, Role},
    },
    support::{excerpt, printable},
};

/// The API server cuts warnings short once they add up to 4,096 characters.
const MAX_WARNINGS: usize = 32;
pub const MAX_REFUSALS: usize = 8;

/// All that admission found, whichever webhook asked. [`Decision::into_response`] is what gets sent.
pub struct Decision {
    pub patch: Vec<Operation>,
    pub refusals: Vec<PodRefusal>,
    /// Those of the images that were looked up. Only [`Webhook::Mutate`] has any.
    pub facts: Facts,
    /// What the pod's author can do nothing about, such as a slow registry. It is only logged.
    pub notes: Vec<String>,
    /// About the patch, so they go wherever it does.
    patch_warnings: Vec<String>,
    /// About the pod, so they wait until the other webhooks have had their turn.
    warnings: Vec<String>,
    webhook: Webhook,
    kind: ObjectKind,
    is_unchecked: bool,
}

/// One reason why the rules do not let a pod in.
pub struct PodRefusal {
    pub subject: PodPart,
    pub failure: Failure,
    /// Set for a replacement of a pod that has run. Refusing it would turn a fault into an outage.
    pub is_waived: bool,
}

/// What a warning or a refusal is about.
#[derive(Clone)]
pub struct PodPart {
    /// Such as `container web`.
    pub label: String,
    /// Its image, or the pod's images, fit for a log.
    pub image: String,
}

/// The reply to a review.
#[derive(Default)]
pub struct AdmissionResponse {
    pub patch: Vec<Operation>,
    pub warnings: Vec<String>,
    /// Why the pod is refused, if it is.
    pub refusal: Option<String>,
}

impl Decision {
    pub fn new(webhook: Webhook, kind: ObjectKind) -> Self {
        Self {
            patch: Vec::new(),
            refusals: Vec::new(),
            facts: Facts::default(),
            notes: Vec::new(),
            patch_warnings: Vec::new(),
            warnings: Vec::new(),
            webhook,
            kind,
            is_unchecked: false,
        }
    }

    /// The decision on a pod that could not even be parsed.
    pub fn for_unread(
        rules: &Rules,
        webhook: Webhook,
        kind: ObjectKind,
        failure: &Failure,
    ) -> Self {
        let mut decision = Self::new(webhook, kind);
        decision.judge_unverified(rules, PodPart::of_pod([]), failure, false);
        decision
    }

    /// The `result` under which a pod is counted.
    pub fn outcome(&self) -> &'static str {
        let judges = self.webhook.judges();
        if self.refusals.iter().any(|refusal| self.is_enforced(refusal)) {
            "denied"
        } else if judges && !self.refusals.is_empty() {
            "would_deny"
        } else if judges && self.is_unchecked {
            "unchecked"
        } else if self.is_patched() && !self.patch.is_empty() {
            "patched"
        } else {
            "unchanged"
        }
    }

    /// Whether the pod is really refused for this.
    pub fn is_enforced(&self, refusal: &PodRefusal) -> bool {
        self.webhook.refuses() && self.kind == ObjectKind::Pod && !refusal.is_waived
    }

    pub fn into_response(self) -> AdmissionResponse {
        let enforced = self.refusals.iter().filter(|refusal| self.is_enforced(refusal));
        let enforced: Vec<_> = enforced.map(PodRefusal::describe).collect();
        if !enforced.is_empty() {
            return AdmissionResponse {
                refusal: Some(enforced.join("\n")),
                ..AdmissionResponse::default()
            };
        }
        let mut warnings = Vec::new();
        if self.webhook.judges() && self.webhook != Webhook::Audit {
            warnings.extend(self.refusals.iter().map(|refusal| self.warning_for(refusal)));
            warnings.extend_from_slice(&self.warnings);
        }
        if !self.is_patched() {
            return AdmissionResponse { warnings, ..AdmissionResponse::default() };
        }
        warnings.extend(self.patch_warnings);
        AdmissionResponse { patch: self.patch, warnings, refusal: None }
    }

    pub fn warn(&mut self, subject: &PodPart, text: &str) {
        add_warning(&mut self.warnings, subject, text);
    }

    pub(super) fn warn_of_patch(&mut self, subject: &PodPart, text: &str) {
        add_warning(&mut self.patch_warnings, subject, text);
    }

    pub fn refuse(&mut self, subject: PodPart, failure: Failure, is_waived: bool) {
        // Counted apart, so that waived ones cannot crowd out one that counts.
        let alike = self.refusals.iter().filter(|other| other.is_waived == is_waived);
        if alike.count() < MAX_REFUSALS {
            self.refusals.push(PodRefusal { subject, failure, is_waived });
        }
    }

    /// Refuses the pod for `failure`, or admits it with a warning.
    pub(super) fn judge(
        &mut self,
        rules: &Rules,
        subject: PodPart,
        failure: &Failure,
        is_waived: bool,
    ) {
        let reason = failure.reason;
        match self.kind {
            // The outage may be over before the workload has a pod.
            ObjectKind::Template if reason.is_transient() => {
                self.notes.push(failure.message.clone())
            }
            _ if rules.refuse(reason) => self.refuse(subject, failure.clone(), is_waived),
            ObjectKind::Template => self.warn(&subject, &format!("{}: {failure}", reason.as_str())),
            ObjectKind::Pod => {
                self.is_unchecked = true;
                self.warn(&subject, &format!("admitted unchecked: {}: {failure}", reason.as_str()));
            }
        }
    }

    /// The same where `failure` also leaves it open whether an image is signed as it must be.
    pub(super) fn judge_unverified(
        &mut self,
        rules: &Rules,
        subject: PodPart,
        failure: &Failure,
        is_waived: bool,
    ) {
        let may_pass = self.kind == ObjectKind::Template && failure.reason.is_transient();
        if rules.refuse_unverified(failure.reason) && !may_pass {
            return self.refuse(subject, failure.clone(), is_waived);
        }
        self.judge(rules, subject, failure, is_waived);
    }

    fn is_patched(&self) -> bool {
        self.webhook.patches() && self.kind == ObjectKind::Pod
    }

    fn warning_for(&self, refusal: &PodRefusal) -> String {
        let consequence = match self.kind {
            ObjectKind::Template => "its pods would be refused",
            ObjectKind::Pod if refusal.is_waived => "admitted only because this revision has run",
            ObjectKind::Pod => "would be refused",
        };
        format!("imgmeta: {consequence}: {}", refusal.describe())
    }
}

impl PodRefusal {
    fn describe(&self) -> String {
        let Failure { reason, message, .. } = &self.failure;
        format!("{}: {}: {}", self.subject.label, reason.as_str(), printable(message))
    }
}

impl PodPart {
    pub(super) fn of(image: &PodImage) -> Self {
        let kind = if image.role == Role::Volume { "volume" } else { "container" };
        Self { label: format!("{kind} {}", excerpt(image.name)), image: loggable(image.image) }
    }

    pub fn of_pod<'a>(images: impl IntoIterator<Item = PodImage<'a>>) -> Self {
        let images = images.into_iter().take(MAX_REFUSALS).map(|named| loggable(named.image));
        Self { label: "the pod".to_owned(), image: images.collect::<Vec<_>>().join(" ") }
    }
}

/// `user:password@host/app` is a common slip, so only a digest may follow an `@`.
fn loggable(image: &str) -> String {
    match image.split_once('@') {
        Some((_, rest)) if rest.parse::<Digest>().is_err() => "(invalid)".to_owned(),
        _ => excerpt(image),
    }
}

fn add_warning(warnings: &mut Vec<String>, subject: &PodPart, text: &str) {
    let warning = format!("imgmeta: {}: {}", subject.label, printable(text));
    if warnings.len() < MAX_WARNINGS && !warnings.contains(&warning) {
        warnings.push(warning);
    }
}
