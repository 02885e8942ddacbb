//! The checks that have the API server call the daemon. Each is a dry run, and stores nothing.

use serde_json::{Value, json};

use super::{
    objects::{AnyObject, Deployment, Hook, SeenPod, SeenSpec},
    release::{Release, list, unreachable},
    report::Finding,
};
use crate::{
    cli::Error,
    cluster::{ApiReply, UserClient},
    image::{Fact, Reason},
};

/// No registry is asked about it, since a repository's name has no capitals.
const INVALID_IMAGE: &str = "imgmeta-doctor/INVALID";
const CALL_FAILED: &str = "failed calling webhook";
const UNANSWERED: &str = "the daemon may not know the token in the webhook's path: run `helm upgrade`, \
                          and give the replicas two minutes to read it; if pods are only slow, \
                          raise admission.timeoutSeconds";

/// Words of the API server's error, and the mend for that cause.
const NETWORK_MENDS: [(&[&str], &str); 5] = [
    (
        &["certificate has expired"],
        "renew the certificate: run `helm upgrade`, or replace the Secret in tls.secret",
    ),
    (
        &["x509", "tls:"],
        "set admission.caBundle to the roots of a certificate for the Service's name, and run `helm upgrade`",
    ),
    (
        &["Address is not allowed"],
        "the control plane cannot reach the pod network: set hostNetwork=true",
    ),
    (
        &["no endpoints", "connection refused", "\" not found"],
        "get a replica ready, and run `helm upgrade` to restore the Service",
    ),
    (
        &["could not find the requested resource"],
        "the daemon is older than the chart: set imgmeta.image.tag to the chart's version",
    ),
];
const BLOCKED_MEND: &str = "let the control plane reach http.containerPort through the firewall and \
                            networkPolicy.httpFrom; if it cannot reach pods at all, set hostNetwork=true";

/// A webhook on `Ignore` hides why a call failed. So the chart has one on `Fail`, with no token,
/// which gets nothing but this ConfigMap.
pub async fn connection(client: &UserClient, release: &Release) -> Result<Finding, Error> {
    let Some(hook) = release.hooks.iter().find(|hook| hook.name.starts_with("doctor.")) else {
        return Ok(Finding::Skipped("the chart's webhook for this check is not registered".into()));
    };
    let path = format!("/api/v1/namespaces/{}/configmaps?dryRun=All", release.namespace);
    let probe = json!({"metadata": metadata(hook)});
    Ok(match client.create::<AnyObject>(&path, &probe).await.map_err(unreachable)?.outcome {
        Ok(_) => {
            Finding::Sound("the API server reaches the daemon, and trusts its certificate".into())
        }
        Err(refusal) => failed_call(release, refusal.message).unwrap_or_else(Finding::Skipped),
    })
}

/// Gives the message back unless it tells of a failed call to this release.
fn failed_call(release: &Release, message: String) -> Result<Finding, String> {
    let is_named = |hook: &Hook| message.contains(&format!("{CALL_FAILED} \"{}\"", hook.name));
    if !release.hooks.iter().any(is_named) {
        return Err(message);
    }
    let is_cause = |words: &[&str]| words.iter().any(|word| message.contains(word));
    let known = NETWORK_MENDS.iter().find(|(words, _)| is_cause(words));
    let mend = known.map_or(BLOCKED_MEND, |(_, mend)| *mend);
    Ok(Finding::fault(message, mend))
}

/// Sends dry-run pods to one namespace.
pub struct PodProbe<'a> {
    pub client: &'a UserClient,
    pub release: &'a Release,
    pub deployment: &'a Deployment,
    pub namespace: &'a str,
}

impl PodProbe<'_> {
    /// Whether a sound pod comes back with its digest. It pulls as one that runs there does.
    pub async fn mutation(&self, hook: &Hook, image: Option<&str>) -> Result<Finding, Error> {
        let namespace = self.namespace;
        let running = self.running_spec().await?;
        let first_image = |spec: &SeenSpec| Some(spec.containers.first()?.image.clone());
        let known_to_pull = image.map(str::to_owned).or_else(|| first_image(&running));
        let own = first_image(&self.deployment.spec.template.spec).unwrap_or_default();
        let image = known_to_pull.as_deref().unwrap_or(&own);

        let reply = self.create(pod(hook, image, &running)).await?;
        let problem = match reply.outcome {
            Ok(pod) if pod.metadata.annotations.contains_key(Fact::Digests.annotation()) => {
                return Ok(Finding::Sound(format!(
                    "a pod of {image} in {namespace} gets its digest"
                )));
            }
            Ok(pod) if pod.metadata.annotations.contains_key(Fact::Admitted.annotation()) => {
                reply.warnings.join("; ")
            }
            Ok(_) => {
                let what = format!("a pod in {namespace} is admitted without the daemon's answer");
                return Ok(Finding::fault(what, UNANSWERED));
            }
            Err(refusal) if self.is_our_refusal(&refusal.message) => refusal.message,
            Err(refusal) => return Ok(self.other_refusal(refusal.message)),
        };
        let reason = Reason::ALL.iter().copied().find(|reason| problem.contains(reason.as_str()));
        let is_image_at_fault =
            matches!(reason, Some(Reason::CredentialsRejected | Reason::ImageNotFound));
        if is_image_at_fault && known_to_pull.is_none() {
            return Ok(Finding::Skipped(format!(
                "no pod runs in {namespace}, and it cannot pull {image}: name another with --image"
            )));
        }
        if reason.is_some_and(Reason::is_unverified) && known_to_pull.is_none() {
            return Ok(Finding::Skipped(format!(
                "no pod runs in {namespace}, and its trust policy refuses {image}: name another with --image"
            )));
        }
        let mend = match reason {
            _ if is_image_at_fault => format!(
                "`imgmeta explain -n {namespace} {image}` shows what was tried; \
                 if nodes have credentials of their own, give the daemon the same"
            ),
            Some(reason) => mend_for(reason).to_owned(),
            None => UNANSWERED.to_owned(),
        };
        Ok(Finding::fault(format!("a pod of {image} in {namespace} is not read: {problem}"), mend))
    }

    /// Whether a pod that no node could start is refused or warned of.
    pub async fn validation(&self, hook: &Hook) -> Result<Finding, Error> {
        let namespace = self.namespace;
        let reply = self.create(pod(hook, INVALID_IMAGE, &SeenSpec::default())).await?;
        let names_it = |text: &String| text.contains(Reason::InvalidReference.as_str());
        let must_refuse =
            hook.route() != "warn" && self.deployment.flag("--admit").any(|it| it == "pullable");
        Ok(match reply.outcome {
            Err(refusal) if self.is_our_refusal(&refusal.message) && names_it(&refusal.message) => {
                Finding::Sound(format!("a pod with a bad image is refused in {namespace}"))
            }
            Err(refusal) if self.is_our_refusal(&refusal.message) => {
                Finding::fault(refusal.message, UNANSWERED)
            }
            // The API server's own policies come before any validating webhook.
            Err(refusal) if names_it(&refusal.message) => Finding::Sound(format!(
                "a pod with a bad image is refused in {namespace}, by a policy that reads the facts"
            )),
            Err(refusal) => self.other_refusal(refusal.message),
            Ok(_) if !must_refuse && reply.warnings.iter().any(names_it) => {
                Finding::Sound(format!("a pod with a bad image gets a warning in {namespace}"))
            }
            Ok(_) => Finding::fault(
                format!("a pod with a bad image is admitted in {namespace}, unjudged"),
                UNANSWERED,
            ),
        })
    }

    async fn running_spec(&self) -> Result<SeenSpec, Error> {
        let path = format!(
            "/api/v1/namespaces/{}/pods?fieldSelector=status.phase%3DRunning&limit=20",
            self.namespace
        );
        let is_pulled = |spec: &SeenSpec| {
            spec.containers.first().is_some_and(|it| it.image_pull_policy != "Never")
        };
        let pods = list::<SeenPod>(self.client, &path).await?;
        Ok(pods.into_iter().map(|pod| pod.spec).find(is_pulled).unwrap_or_default())
    }

    async fn create(&self, pod: Value) -> Result<ApiReply<AnyObject>, Error> {
        let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", self.namespace);
        self.client.create(&path, &pod).await.map_err(unreachable)
    }

    fn is_our_refusal(&self, message: &str) -> bool {
        self.release.hooks.iter().any(|hook| message.contains(&format!("\"{}\" denied", hook.name)))
    }

    fn other_refusal(&self, message: String) -> Finding {
        failed_call(self.release, message).unwrap_or_else(|message| {
            Finding::Skipped(format!("something else refuses the dry-run pod: {message}"))
        })
    }
}

fn mend_for(reason: Reason) -> &'static str {
    match reason {
        Reason::NamespaceNotAllowed | Reason::SecretUnreadable => {
            "add the namespace to imgmeta.namespaces"
        }
        Reason::RegistryNotAllowed => "allow the registry or its address in imgmeta.registries",
        Reason::TlsFailed => {
            "give the daemon the registry's CA, or list it in imgmeta.registries.plainHTTP"
        }
        Reason::RegistryUnavailable => {
            "let the daemon reach the registry: check networkPolicy.egress, DNS and the proxy"
        }
        Reason::ClusterUnavailable => {
            "let the daemon reach the API server: check networkPolicy.egress"
        }
        Reason::RateLimited => "give the namespace a pull secret, or the daemon a mirror",
        Reason::ProviderFailed => "the daemon's log says why its plugin or cloud identity failed",
        Reason::Overloaded => "add replicas, or raise imgmeta.resources.limits.memory",
        _ => "the daemon works, and this image is at fault: name another with --image",
    }
}

/// With the labels that `hook` asks of an object.
fn metadata(hook: &Hook) -> Value {
    json!({"generateName": "imgmeta-doctor-", "labels": hook.object_selector.example()})
}

/// It fits the restricted Pod Security profile, and a quota that demands requests and limits.
fn pod(hook: &Hook, image: &str, pulls_as: &SeenSpec) -> Value {
    let secrets = pulls_as.image_pull_secrets.iter().map(|secret| json!({"name": secret.name}));
    json!({"metadata": metadata(hook), "spec": {
        "serviceAccountName": pulls_as.service_account_name,
        "imagePullSecrets": Value::from_iter(secrets),
        "containers": [{
            "name": "doctor",
            "image": image,
            "command": ["true"],
            "resources": {"limits": {"cpu": "100m", "memory": "64Mi"}},
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65532,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }],
    }})
}
