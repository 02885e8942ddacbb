//! What a report says of each kind of finding: how pressing it is, and how to mend it.

use serde::Serialize;

use crate::{
    cli::{images::Criterion, render, secrets::SecretStatus},
    image::Reason,
};

/// The most pressing comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A new pod, or a rollback, would fail.
    Urgent,
    Soon,
    Suggested,
}

/// The words for one kind of finding.
pub struct Advice {
    pub severity: Severity,
    /// Names the finding to programs, and in a table.
    pub id: String,
    /// What is counted, in the singular.
    pub noun: &'static str,
    /// Follows the count and the noun, be they one or many.
    pub complaint: String,
    pub mend: &'static str,
    /// The words after `imgmeta` that list them all.
    pub command: String,
}

fn advice(
    severity: Severity,
    [id, noun, mend]: [&'static str; 3],
    complaint: impl Into<String>,
    command: impl Into<String>,
) -> Advice {
    Advice {
        severity,
        id: id.into(),
        noun,
        complaint: complaint.into(),
        mend,
        command: command.into(),
    }
}

pub fn for_failure(reason: Option<Reason>) -> Advice {
    let (id, complaint, mend) = match reason {
        Some(Reason::CredentialsRejected | Reason::MalformedCredentials) => (
            "no-access",
            "whose registry would refuse the pull",
            "Renew the pull secret, or add one for that registry. `imgmeta explain --workload KIND/NAME IMAGE` shows each login that was tried.",
        ),
        Some(Reason::ImageNotFound) => (
            "not-found",
            "whose image is not there",
            "Correct the name or push the tag again. Pods that run now will not come back on another node.",
        ),
        Some(Reason::PlatformNotFound) => (
            "wrong-platform",
            "with no image for the nodes",
            "Build the image for the nodes' platform, or set a nodeSelector on kubernetes.io/arch.",
        ),
        Some(Reason::RunsAsRoot) => (
            "root-refused",
            "that the kubelet would refuse as root",
            "runAsNonRoot is set. Set runAsUser to an ID other than 0, or build the image with a numeric USER.",
        ),
        _ => (
            "cannot-start",
            "that a new pod could not start",
            "Correct the image or the container as each message says.",
        ),
    };
    advice(Severity::Urgent, [id, "container", mend], complaint, "images --failing")
}

/// `platforms` are those that were asked about.
pub fn for_criterion(criterion: Criterion, platforms: &[String]) -> Advice {
    use Severity::{Soon, Suggested};

    let (severity, id, complaint, flag, mend): (_, _, String, String, _) = match criterion {
        Criterion::Failing => return for_failure(None),
        Criterion::Drifted => (
            Soon,
            "drifted",
            "running something other than the tag names now".into(),
            "--drifted".into(),
            "The next pod may run different code. Roll the workload with `kubectl rollout restart`, and deploy by digest or by tags that never move.",
        ),
        Criterion::Root => (
            Soon,
            "root",
            "set to run as root".into(),
            "--root".into(),
            "Set runAsUser and runAsNonRoot in the securityContext, or build the image with a numeric USER.",
        ),
        Criterion::Unsigned => (
            Soon,
            "unsigned",
            "whose image does not meet the trust policy".into(),
            "--unsigned".into(),
            "Sign the image with `cosign sign`, or give it a rule. Under `--admit signed` its next pod would be refused.",
        ),
        Criterion::OlderThan(limit) => (
            Soon,
            "old",
            format!(
                "with an image built over {} ago",
                render::short_duration(limit).replace('d', " days")
            ),
            format!("--older-than {}", render::short_duration(limit)),
            "Rebuild on a current base image, or move to a newer release, to take in the fixes since then.",
        ),
        Criterion::Outdated => (
            Suggested,
            "outdated",
            "with a newer version".into(),
            "--outdated".into(),
            "Move to the tag that the workload's policy prefers. `imgmeta update` edits the manifests.",
        ),
        Criterion::MissingPlatform => (
            Suggested,
            "missing-platform",
            format!("in the way of {} nodes", platforms.join(" or ")),
            format!("--missing-platform {}", platforms.join(",")),
            "Before you add such nodes, build for that platform too, or keep these pods off them with a nodeSelector.",
        ),
        Criterion::NoSbom => (
            Suggested,
            "no-sbom",
            "whose image has no SBOM".into(),
            "--no-sbom".into(),
            "Build with `docker buildx build --sbom=true`, or attach one with `cosign attest`.",
        ),
    };
    advice(severity, [id, "container", mend], complaint, format!("images {flag}"))
}

/// For a secret that is failing.
pub fn for_secret(status: SecretStatus) -> Advice {
    let (id, complaint, mend) = match status {
        SecretStatus::Missing => (
            "secret-missing",
            "listed but missing",
            "Create it with `kubectl create secret docker-registry`, or take its name out of imagePullSecrets.",
        ),
        SecretStatus::Invalid => (
            "secret-invalid",
            "that the kubelet cannot use",
            "Create it again with `kubectl create secret docker-registry`, which gives it the right type and form.",
        ),
        SecretStatus::Hidden | SecretStatus::Accepted => (
            "secret-hidden",
            "that a failing workload never tries",
            "A pod's own imagePullSecrets replace its ServiceAccount's. List the Secret in the pod too.",
        ),
        SecretStatus::Expired => ("secret-expired", "past expiry", RENEW),
        _ => ("secret-rejected", "rejected by a registry", RENEW),
    };
    advice(Severity::Urgent, [id, "pull secret", mend], complaint, "secrets --failing")
}

const RENEW: &str =
    "Issue a new token at the registry, and put it in the Secret. Running pods need no restart.";

pub fn for_expiring_secret(days: u64) -> Advice {
    let (complaint, command) =
        (format!("expiring within {days} days"), format!("secrets --expires-within {days}d"));
    advice(Severity::Soon, ["secret-expiring", "pull secret", RENEW], complaint, command)
}

pub fn for_gone_image() -> Advice {
    let mend = "A pod runs it, or `kubectl rollout undo` would go back to it. Push it again, and have the registry's retention job spare what `imgmeta keep` lists.";
    let complaint = "deleted from the registry though still needed";
    advice(Severity::Soon, ["deleted", "image", mend], complaint, "keep --check")
}

/// What it is that could not be checked.
pub fn topic(criterion: Criterion) -> &'static str {
    match criterion {
        Criterion::Failing => "Whether a new pod would start",
        Criterion::Drifted => "Drift",
        Criterion::Outdated => "Newer versions",
        Criterion::Root => "Whether the user is root",
        Criterion::Unsigned => "Whether the image meets the trust policy",
        Criterion::OlderThan(_) => "Age",
        Criterion::MissingPlatform => "Platforms",
        Criterion::NoSbom => "SBOMs and signatures",
    }
}
